//! Copies the head of each of a thread's Python frames. They do not change while the thread is in a
//! C call. What they mean differs by version, and is left to the collector.

use tracer_common::{
    maps::{PythonLayout, PythonThread},
    wire::{Message, PythonFrame, PythonStart, kind},
};

use crate::{
    helpers::{Flow, at_most, read, read_bytes, read_into, repeat},
    maps::{self, PYTHONS, shared},
    task::Task,
    thread::Thread,
};

/// More than Python's default limit on recursion allows.
const MAX_FRAMES: u32 = 2048;
const MAX_STATES: u32 = 2048;
const BATCH_FRAMES: usize = 26;
/// From 3.14, the low bits of a reference are flags.
const TAGS: u64 = 3;

/// How far a walk has got.
#[repr(C)]
pub struct Cursor {
    /// The thread's state. It is kept from one walk to the next.
    pub state: u64,
    interpreter: u64,
    c_frame: u64,
    frame: u64,
    /// A frame that has been passed. Meeting it again shows a cycle.
    passed: u64,
    steps: u64,
}

#[repr(C)]
pub struct Batch {
    head: Message<PythonStart>,
    frames: [PythonFrame; BATCH_FRAMES],
}

struct Walk<'a> {
    thread: &'a mut Thread,
    layout: &'a mut PythonLayout,
    pthread: u64,
}

#[inline(always)]
fn word(base: u64, offset: u32) -> u64 {
    read(base.wrapping_add(offset.into())).unwrap_or(0)
}

/// Sends the thread's frames, and then the lead thread's, for which autograd's threads work.
///
/// The lead is the main thread if that launches, or else the first other that launches from Python.
#[inline(never)]
pub fn send(thread: &mut Thread, time_ns: u64) {
    let Some(layout) = shared(PYTHONS.get_ptr_mut(thread.process)) else { return };
    let (pthread, main) = (Task::current().pthread(), Task::current().leader().pthread());
    let (lead, mut walk) = (layout.lead, Walk { thread, layout, pthread });
    if !enter_state(&mut walk) {
        find_state(&mut walk);
    }
    let Cursor { state, interpreter, frame, .. } = walk.thread.python;
    copy_frames(&mut walk, time_ns, false);

    let cursor = &mut walk.thread.python;
    (cursor.state, cursor.interpreter, walk.pthread) = (lead.state, lead.interpreter, lead.pthread);
    let has_lead = pthread != main && enter_state(&mut walk);
    if !has_lead && frame != 0 {
        walk.layout.lead = PythonThread { state, interpreter, pthread };
    }
    if !has_lead && pthread != main {
        walk.pthread = main;
        find_state(&mut walk);
    }
    if pthread != main && pthread != walk.pthread {
        copy_frames(&mut walk, time_ns, true);
    }
    (walk.thread.python.state, walk.thread.python.interpreter) = (state, interpreter);
}

#[inline(never)]
fn find_state(walk: &mut Walk) {
    let cursor = &mut walk.thread.python;
    (cursor.interpreter, cursor.frame) = (word(walk.layout.interpreters, 0), 0);
    cursor.state = word(cursor.interpreter, walk.layout.interpreter_states);
    repeat(MAX_STATES, walk, search);
}

#[inline(never)]
fn copy_frames(walk: &mut Walk, time_ns: u64, is_lead: bool) {
    let Cursor { state, c_frame, frame, .. } = walk.thread.python;
    if frame == 0 {
        return;
    }
    let header = walk.thread.header(kind::PYTHON, time_ns);
    let body = PythonStart { state, c_frame, is_lead: is_lead.into() };
    walk.thread.python_draft().head = Message { header, body };
    (walk.thread.python.passed, walk.thread.python.steps) = (0, 0);
    repeat(MAX_FRAMES, walk, copy_frame);
    flush(walk.thread.python_draft());
}

/// Moves to the innermost frame of the cursor's state, if that is this thread's and has one.
#[inline(never)]
fn enter_state(Walk { thread, layout, pthread }: &mut Walk) -> bool {
    let cursor = &mut thread.python;
    (cursor.c_frame, cursor.frame) = (0, 0);
    if cursor.state == 0
        || word(cursor.state, layout.state_pthread) != *pthread
        || word(cursor.state, layout.state_interpreter) != cursor.interpreter
    {
        return false;
    }
    if layout.state_c_frame != 0 {
        cursor.c_frame = word(cursor.state, layout.state_c_frame);
    }
    let holder = if layout.is_in_c_frame != 0 { cursor.c_frame } else { cursor.state };
    cursor.frame = word(holder, layout.current_frame);
    cursor.frame != 0
}

extern "C" fn search(_: u64, walk: &mut Walk) -> Flow {
    if walk.thread.python.interpreter == 0 || enter_state(walk) {
        return Flow::Stop;
    }
    let (cursor, layout) = (&mut walk.thread.python, &*walk.layout);
    if cursor.state == 0 {
        cursor.interpreter = word(cursor.interpreter, layout.interpreter_next);
        cursor.state = word(cursor.interpreter, layout.interpreter_states);
    } else {
        cursor.state = word(cursor.state, layout.state_next);
    }
    Flow::Continue
}

extern "C" fn copy_frame(_: u64, Walk { thread, layout, .. }: &mut Walk) -> Flow {
    let address = thread.python.frame;
    let batch = thread.python_draft();
    let frame = &mut batch.frames[at_most(batch.head.header.count as usize, BATCH_FRAMES - 1)];
    if !read_bytes(bytemuck::bytes_of_mut(&mut frame.head), layout.frame_bytes as usize, address) {
        return Flow::Stop;
    }
    let (code, previous) = (field(frame, layout.frame_code), field(frame, layout.frame_previous));
    frame.address = address;
    read_into(&mut frame.stamp, (code & !TAGS).wrapping_add(layout.code_stamp.into()));
    batch.head.header.count += 1;
    if batch.head.header.count as usize >= BATCH_FRAMES && !flush(batch) {
        return Flow::Stop;
    }
    let cursor = &mut thread.python;
    if cursor.steps & cursor.steps.wrapping_sub(1) == 0 {
        cursor.passed = address;
    }
    (cursor.frame, cursor.steps) = (previous, cursor.steps + 1);
    if previous == 0 || previous == cursor.passed { Flow::Stop } else { Flow::Continue }
}

#[inline(always)]
fn field(frame: &PythonFrame, offset: u32) -> u64 {
    frame.head[at_most(offset as usize / 8, frame.head.len() - 1)]
}

/// A stack that lacks its last frames is marked as cut, so they need no count.
#[inline(never)]
fn flush(batch: &mut Batch) -> bool {
    let count = batch.head.header.count as usize;
    let size = size_of_val(&batch.head) + count * size_of::<PythonFrame>();
    let is_sent = count == 0 || maps::send(batch, size);
    batch.head.header.count = 0;
    is_sent
}
