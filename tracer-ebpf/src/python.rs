//! Copies the head of each of a thread's Python frames. They do not change while the thread is in a
//! C call. What they mean differs by version, and is left to the collector.

use tracer_common::{
    maps::{CODE_BUCKETS, PythonLayout, PythonThread},
    wire::{Message, PythonFrame, PythonStart, kind},
};

use crate::{
    helpers::{Flow, at_most, read_bytes, read_into, repeat, word},
    maps::{self, PYTHONS, shared},
    task::Task,
    thread::Thread,
};

/// More than Python's default limit on recursion allows.
const MAX_FRAMES: u32 = 2048;
const MAX_STATES: u32 = 2048;
const BATCH_FRAMES: usize = 26;
/// From 3.14, the low bits of a reference are flags.
pub const TAGS: u64 = 3;

/// How far a walk has got.
#[repr(C)]
pub struct Cursor {
    /// The thread's state. It is kept from one walk to the next.
    pub state: u64,
    interpreter: u64,
    pub c_frame: u64,
    pub frame: u64,
    /// A frame that has been passed. Meeting it again shows a cycle.
    passed: u64,
    pub steps: u64,
}

impl Cursor {
    /// Moves to the caller's frame, unless there is none or the chain has come round.
    #[inline(always)]
    pub fn advance(&mut self, previous: u64) -> Flow {
        if self.steps & self.steps.wrapping_sub(1) == 0 {
            self.passed = self.frame;
        }
        (self.frame, self.steps) = (previous, self.steps + 1);
        if previous == 0 || previous == self.passed { Flow::Stop } else { Flow::Continue }
    }
}

#[repr(C)]
pub struct Batch {
    head: Message<PythonStart>,
    frames: [PythonFrame; BATCH_FRAMES],
}

/// For the state of the thread `pthread`.
pub struct Search<'a> {
    pub cursor: &'a mut Cursor,
    pub layout: &'a PythonLayout,
    pub pthread: u64,
}

struct Walk<'a> {
    thread: &'a mut Thread,
    layout: &'a mut PythonLayout,
}

/// Sends the thread's frames, and then the lead thread's, for which autograd's threads work.
///
/// The lead is the main thread if that launches, or else the first other that launches from Python.
#[inline(never)]
pub fn send(thread: &mut Thread, time_ns: u64) {
    let Some(layout) = shared(PYTHONS.get_ptr_mut(thread.process)) else { return };
    let (pthread, main) = (Task::current().pthread(), Task::current().leader().pthread());
    let mut own = Search { cursor: &mut thread.python, layout, pthread };
    if !enter_state(&mut own) {
        find_state(&mut own);
    }
    let Cursor { state, interpreter, frame, .. } = thread.python;
    copy_frames(&mut Walk { thread, layout }, time_ns, false);

    let (cursor, mut lead) = (&mut thread.python, layout.lead.pthread);
    (cursor.state, cursor.interpreter) = (layout.lead.state, layout.lead.interpreter);
    let has_lead = pthread != main && enter_state(&mut Search { cursor, layout, pthread: lead });
    if !has_lead && frame != 0 {
        layout.lead = PythonThread { state, interpreter, pthread };
    }
    if !has_lead && pthread != main {
        lead = main;
        find_state(&mut Search { cursor, layout, pthread: main });
    }
    if pthread != main && pthread != lead {
        copy_frames(&mut Walk { thread, layout }, time_ns, true);
    }
    (thread.python.state, thread.python.interpreter) = (state, interpreter);
}

/// Moves to the thread's innermost frame, which is 0 if it has none.
#[inline(never)]
pub fn find_state(of: &mut Search) {
    let cursor = &mut *of.cursor;
    (cursor.interpreter, cursor.frame) = (word(of.layout.interpreters, 0), 0);
    cursor.state = word(cursor.interpreter, of.layout.interpreter_states);
    repeat(MAX_STATES, of, search);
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
    repeat(MAX_FRAMES, walk, copy_frame);
    flush(walk.thread.python_draft());
}

/// Moves to the innermost frame of the cursor's state, if that is this thread's and has one.
#[inline(never)]
fn enter_state(Search { cursor, layout, pthread }: &mut Search) -> bool {
    (cursor.c_frame, cursor.frame, cursor.steps) = (0, 0, 0);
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

extern "C" fn search(_: u64, of: &mut Search) -> Flow {
    if of.cursor.interpreter == 0 || enter_state(of) {
        return Flow::Stop;
    }
    let (cursor, layout) = (&mut *of.cursor, of.layout);
    if cursor.state == 0 {
        cursor.interpreter = word(cursor.interpreter, layout.interpreter_next);
        cursor.state = word(cursor.interpreter, layout.interpreter_states);
    } else {
        cursor.state = word(cursor.state, layout.state_next);
    }
    Flow::Continue
}

extern "C" fn copy_frame(_: u64, Walk { thread, layout }: &mut Walk) -> Flow {
    let address = thread.python.frame;
    let batch = thread.python_draft();
    let frame = &mut batch.frames[at_most(batch.head.header.count as usize, BATCH_FRAMES - 1)];
    if !read_bytes(bytemuck::bytes_of_mut(&mut frame.head), layout.frame_bytes as usize, address) {
        return Flow::Stop;
    }
    let (code, previous) = (field(frame, layout.frame_code), field(frame, layout.frame_previous));
    let code = code & !TAGS;
    let hash = code.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    let bucket = &mut layout.recent_codes[hash as usize % CODE_BUCKETS];
    if bucket[0] != code {
        *bucket = [code, bucket[0]];
    }
    frame.address = address;
    read_into(&mut frame.stamp, code.wrapping_add(layout.code_stamp.into()));
    batch.head.header.count += 1;
    if batch.head.header.count as usize >= BATCH_FRAMES && !flush(batch) {
        return Flow::Stop;
    }
    thread.python.advance(previous)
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
