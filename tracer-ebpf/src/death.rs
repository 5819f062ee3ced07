//! Copies what tells why a target dies, as the fatal signal is delivered: its queues, the runtime's
//! record of a GPU fault, and the dying thread's stack with all that names its Python frames.
//!
//! It runs with interrupts off, so it is bounded in bytes and in time, and takes only pages that
//! are present.

use aya_ebpf::{
    bindings::{BPF_ANY, BPF_NOEXIST, BPF_RB_AVAIL_DATA},
    macros::raw_tracepoint,
    programs::RawTracePointContext,
};
use tracer_common::{
    aql::{FaultEvent, Packet},
    maps::{CODE_BUCKETS, MAX_LISTED_QUEUES, PythonLayout, QueueKey},
    wire::{
        CHUNK_BYTES, DUMPED_OBJECT_BYTES, DUMPED_SLOTS, Death, Delivery, Header, Message,
        QueueCopy, Region, StackStart, kind,
    },
};

use crate::{
    helpers::{Flow, at_most, member, now_ns, read_bytes, read_into, repeat, user_registers, word},
    life::{SIGNAL_GROUP_EXIT, number_of},
    maps::{
        AT_ONCE, CONTROL, CONTROL_BYTES, COPIERS, DYING, FAULT_EVENTS, HANDLED, PYTHONS,
        QUEUE_LISTS, QUEUES, QUIETLY, setting, shared,
    },
    python::{Cursor, Search, TAGS, find_state},
    task::Task,
};

const SIGKILL: u32 = 9;
/// By number, the signals that dump core: QUIT to FPE, SEGV, XCPU, XFSZ and SYS. Any other that is
/// fatal reaches each thread as SIGKILL.
const DUMPING: u64 = 0b11_1111 << 3 | 1 << 11 | 0b11 << 24 | 1 << 31;
const SIG_DFL: u64 = 0;
/// The `si_code` of `kill`. That of `raise` is lower, and that of a fault is higher.
const SI_USER: i32 = 0;
/// A handler that prints a stack with symbols can take seconds.
const HANDLER_NS: u64 = 60_000_000_000;
/// A container's first process ignores the signals that it has no handler for.
const SIGNAL_UNKILLABLE: u32 = 0x40;

const MAX_BYTES: u64 = 1 << 20;
/// The queues leave the rest of `MAX_BYTES` to the stacks.
const QUEUES_BYTES: u64 = MAX_BYTES / 2;
/// For the queues, and again for the stacks. Only a ring or a stack in a GPU's memory comes near it.
const TIMEOUT_NS: u64 = 10_000_000;
const MAX_PIECES: u32 = 33;
const STACK_BYTES: u64 = (MAX_PIECES as u64 - 1) * CHUNK_BYTES as u64;
/// How many queues that are newer than the list are sought among those that the doorbell probe saw.
const NEWER_QUEUES: u32 = 32;
const MAX_FRAMES: u32 = 512;

/// These are the same in all versions of Python.
const TYPE: u32 = 8;
const SIZE: u32 = 16;
const TYPE_NAME: u32 = 24;
/// Enough for the head of a state or a type, and for a type's name.
const HEAD_BYTES: u64 = 512;
/// Enough for the head of a string or of bytes.
const OBJECT_BYTES: u64 = 80;
/// The most bytes for each item of `PythonLayout::code_parts`. Of bytecode, only the size is needed.
const ITEM_BYTES: [u64; 5] = [4, 4, 1, 1, 0];

/// Room to work in.
#[repr(C)]
pub struct Copier {
    region: Region,
    end: u64,
    room: u64,
    deadline_ns: u64,
    queue: Message<QueueCopy>,
    death: Message<Death>,
    python: Cursor,
    last_code: u64,
}

#[raw_tracepoint]
fn signalled(context: RawTracePointContext) -> i32 {
    let signal = context.arg::<u64>(0) as u32;
    if (DUMPING | 1 << SIGKILL) >> (signal & 63) & 1 != 0
        && let Some(process) = number_of(Task::current().pid())
        && let Some(copier) = shared(COPIERS.get_ptr_mut(0))
    {
        copier.region.header = Header { process, kind: kind::REGION, ..Header::default() };
        if is_fatal(copier, signal, context.arg(1), context.arg(2))
            && DYING.insert(process, 0, BPF_NOEXIST.into()).is_ok()
        {
            send_state(copier);
        }
    }
    0
}

/// Fills in the fatal delivery, or notes one that goes to a handler.
#[inline(never)]
fn is_fatal(copier: &mut Copier, signal: u32, info: u64, action: u64) -> bool {
    let (task, fatal) = (Task::current(), &mut copier.death.body.fatal);
    let group = member(task.0, setting(|s| &s.layout.task_signal));
    let flags: u32 = member(group, setting(|s| &s.layout.signal_flags));
    if signal == SIGKILL {
        // An exit or an exec also ends the other threads so.
        let status: u32 = member(group, setting(|s| &s.layout.signal_group_exit_code));
        *fatal = Delivery { signal: status & 0x7f, ..Delivery::default() };
        return flags & SIGNAL_GROUP_EXIT != 0 && fatal.signal != 0;
    }
    let user = user_registers();
    fatal.registers = StackStart { ip: user.rip, sp: user.rsp, bp: user.rbp };
    (fatal.signal, fatal.code, fatal.datum) = (signal, member(info, 8), member(info, 16));
    (fatal.call, fatal.tid, fatal.pthread) = (user.orig_rax as i32, task.tid(), task.pthread());
    fatal.time_ns = now_ns();
    if member::<u64>(action, 0) == SIG_DFL {
        return flags & SIGNAL_UNKILLABLE == 0;
    }
    // One handler may pass its signal on to another.
    if fatal.code > SI_USER || handled(copier).is_none() {
        let (process, fatal) = (copier.region.header.process, &copier.death.body.fatal);
        let _ = HANDLED.insert([process, fatal.tid], fatal, BPF_ANY.into());
        let _ = HANDLED.insert([process, 0], fatal, BPF_ANY.into());
    }
    false
}

/// The delivery whose handler may have raised the present signal. Any thread can take that of `kill`.
#[inline(always)]
fn handled(copier: &Copier) -> Option<&'static mut Delivery> {
    let present = &copier.death.body.fatal;
    let tid = if present.code == SI_USER { 0 } else { present.tid };
    shared(HANDLED.get_ptr_mut([copier.region.header.process, tid]))
        .filter(|it| present.time_ns.wrapping_sub(it.time_ns) < HANDLER_NS)
}

#[inline(never)]
fn send_state(copier: &mut Copier) {
    let (task, process) = (Task::current(), copier.region.header.process);
    copier.death.header = Header { time_ns: now_ns(), tid: task.tid(), ..copier.region.header };
    copier.death.header.kind = kind::DEATH;
    (copier.death.body.handled, copier.death.body.states) = Default::default();
    (copier.death.body.is_cut, copier.queue.body.slots) = (0, DUMPED_SLOTS.0);
    (copier.room, copier.deadline_ns) = (QUEUES_BYTES, now_ns() + TIMEOUT_NS);
    repeat(MAX_LISTED_QUEUES as u32, &mut &mut *copier, send_listed_queue);
    repeat(NEWER_QUEUES, &mut &mut *copier, send_newer_queue);
    copier.room += MAX_BYTES - QUEUES_BYTES;
    copier.deadline_ns = now_ns() + TIMEOUT_NS;
    if let Some(&mut event) = shared(FAULT_EVENTS.get_ptr_mut(process)) {
        copy(copier, event, size_of::<FaultEvent>() as u64);
        if copier.death.body.fatal.registers.sp != 0 {
            send_stacks(copier);
        }
    }
    // If this does not fit, the last poll stands in.
    let _ = CONTROL.output::<Message<Death>>(&copier.death, AT_ONCE);
}

extern "C" fn send_listed_queue(place: u64, copier: &mut &mut Copier) -> Flow {
    let Some(list) = shared(QUEUE_LISTS.get_ptr_mut(copier.region.header.process)) else {
        return Flow::Stop;
    };
    copier.queue.body.slots = list.slots;
    match list.addresses[at_most(place as u32 as usize, MAX_LISTED_QUEUES - 1)] {
        0 => return Flow::Stop,
        address => send_queue(copier, address),
    }
    Flow::Continue
}

extern "C" fn send_newer_queue(place: u64, copier: &mut &mut Copier) -> Flow {
    let process = copier.region.header.process;
    let first = shared(QUEUE_LISTS.get_ptr_mut(process)).map_or(0, |list| list.next_id);
    let key = QueueKey { process: process.into(), id: first.wrapping_add((place as u32).into()) };
    if let Some(state) = shared(QUEUES.get_ptr_mut(key)) {
        send_queue(copier, state.address);
    }
    Flow::Continue
}

#[inline(never)]
fn send_queue(copier: &mut Copier, address: u64) {
    if !may_send(copier, 0) {
        return;
    }
    let Message { header, body } = &mut copier.queue;
    *header = Header { time_ns: now_ns(), kind: kind::QUEUE_COPY, ..copier.region.header };
    if !read_into(&mut body.head, address) || !body.head.is_plausible() {
        return;
    }
    let (packets, head, slot_bytes) = (body.packets(), &body.head, size_of::<Packet>() as u64);
    let (ring, first) = (head.ring, head.slot(packets.start));
    let bytes = packets.end.saturating_sub(packets.start) * slot_bytes;
    let to_wrap =
        bytes.min(ring.wrapping_add(u64::from(head.size) * slot_bytes).wrapping_sub(first));
    copy(copier, first, to_wrap);
    copy(copier, ring, bytes - to_wrap);
    if read_into(&mut copier.queue.body.later, address) {
        // The collector makes room meanwhile, for ranks that die together.
        let _ = CONTROL.output::<Message<QueueCopy>>(&copier.queue, AT_ONCE);
    }
}

#[inline(never)]
fn send_stacks(copier: &mut Copier) {
    if let Some(handled) = handled(copier) {
        copier.death.body.handled = *handled;
    }
    let (own, other) = (copier.death.body.fatal.pthread, copier.death.body.handled.pthread);
    // A handler may run on a stack of its own.
    send_stack(copier, copier.death.body.fatal.registers.sp, own);
    send_stack(copier, copier.death.body.handled.registers.sp, other);
    let Some(layout) = shared(PYTHONS.get_ptr_mut(copier.region.header.process)) else { return };
    copier.death.body.states[0] = send_python(copier, layout, own);
    if other != own && other != 0 {
        copier.death.body.states[1] = send_python(copier, layout, other);
    }
    let main = Task::current().leader().pthread();
    if main != own && main != other {
        copier.death.body.states[2] = send_python(copier, layout, main);
    }
    // A stack that lacks one of these is marked as cut by itself.
    let is_cut = copier.death.body.is_cut;
    repeat(2 * CODE_BUCKETS as u32, &mut (&mut *copier, &*layout), send_recent_code);
    copier.death.body.is_cut = is_cut;
}

/// A thread's `pthread_t` is at the top of its stack, except for the main thread's.
#[inline(always)]
fn send_stack(copier: &mut Copier, sp: u64, pthread: u64) {
    copy(copier, sp, pthread.wrapping_sub(sp).min(STACK_BYTES));
}

/// Gives the thread's state, or 0 if it is not in Python.
#[inline(never)]
fn send_python(copier: &mut Copier, layout: &PythonLayout, pthread: u64) -> u64 {
    find_state(&mut Search { cursor: &mut copier.python, layout, pthread });
    if copier.python.frame == 0 {
        return 0;
    }
    copy(copier, copier.python.state, HEAD_BYTES);
    copy(copier, copier.python.c_frame, OBJECT_BYTES);
    copier.last_code = 0;
    repeat(MAX_FRAMES, &mut (&mut *copier, layout), send_frame);
    copier.python.state
}

extern "C" fn send_frame(_: u64, (copier, layout): &mut (&mut Copier, &PythonLayout)) -> Flow {
    let frame = copier.python.frame;
    copy(copier, frame, layout.frame_bytes.into());
    let code = word(frame, layout.frame_code) & !TAGS;
    if core::mem::replace(&mut copier.last_code, code) != code {
        send_code(copier, layout, code);
    }
    copier.python.advance(word(frame, layout.frame_previous))
}

/// It leaves the ring to the stacks of ranks that die together.
extern "C" fn send_recent_code(
    place: u64,
    (copier, layout): &mut (&mut Copier, &PythonLayout),
) -> Flow {
    if CONTROL.query(BPF_RB_AVAIL_DATA.into()) > u64::from(CONTROL_BYTES / 4) {
        return Flow::Stop;
    }
    let code = layout.recent_codes[place as usize / 2 % CODE_BUCKETS][place as usize % 2];
    if code != 0 {
        send_code(copier, layout, code);
    }
    Flow::Continue
}

#[inline(always)]
fn send_code(copier: &mut Copier, layout: &PythonLayout, code: u64) {
    send_object(copier, code, layout.code_bytes.into());
    for (&offset, item_bytes) in layout.code_parts.iter().zip(ITEM_BYTES) {
        let part = if offset == 0 { 0 } else { word(code, offset) };
        let items = word(part, SIZE).min(DUMPED_OBJECT_BYTES);
        send_object(copier, part, (OBJECT_BYTES + items * item_bytes).min(DUMPED_OBJECT_BYTES));
    }
}

/// Later frames have the same types as the first.
#[inline(never)]
fn send_object(copier: &mut Copier, object: u64, bytes: u64) {
    copy(copier, object, bytes);
    if copier.python.steps == 0 {
        let its_type = word(object, TYPE);
        copy(copier, its_type, HEAD_BYTES);
        copy(copier, word(its_type, TYPE_NAME), HEAD_BYTES);
    }
}

/// A quarter of the ring is left to the forks and exits of other processes.
#[inline(always)]
fn may_send(copier: &mut Copier, bytes: u64) -> bool {
    let may = copier.room >= bytes
        && CONTROL.query(BPF_RB_AVAIL_DATA.into()) < u64::from(CONTROL_BYTES / 4 * 3)
        && now_ns() < copier.deadline_ns;
    copier.death.body.is_cut |= u64::from(!may);
    may
}

/// Sends what can be read of a range, unless its address is 0.
#[inline(never)]
fn copy(mut copier: &mut Copier, address: u64, bytes: u64) {
    (copier.region.address, copier.end) = (address, address.saturating_add(bytes));
    if address != 0 {
        repeat(MAX_PIECES, &mut copier, send_piece);
    }
}

extern "C" fn send_piece(_: u64, copier: &mut &mut Copier) -> Flow {
    const HEAD: usize = size_of::<Region>() - CHUNK_BYTES;
    let address = copier.region.address;
    let to_next_page = CHUNK_BYTES as u64 - address % CHUNK_BYTES as u64;
    let bytes = copier.end.saturating_sub(address).min(to_next_page);
    if bytes == 0 || !may_send(copier, HEAD as u64 + bytes) {
        return Flow::Stop;
    }
    copier.room -= HEAD as u64 + bytes;
    let region = &mut copier.region;
    if read_bytes(&mut region.bytes, bytes as usize, region.address) {
        let size = at_most(HEAD + bytes as usize, size_of::<Region>());
        let _ = CONTROL.output::<[u8]>(&bytemuck::bytes_of(region)[..size], QUIETLY);
    }
    region.address += bytes;
    Flow::Continue
}
