//! Reads the packets that a doorbell reveals.
//!
//! Each queue has a cursor. A doorbell walks from it to the first slot that is not yet published,
//! and takes each index with a compare-and-swap, so that one walk sends it. The slot that was rung
//! is sent in any case, as this thread's own: that is what ties packets to threads when producers
//! ring out of order.

use core::ffi::c_void;

use aya_ebpf::{
    bindings::{BPF_NOEXIST, pt_regs},
    helpers::generated as kernel,
};
use tracer_common::{
    aql::{Packet, PacketKind, QueueHead, Signal},
    cookie::{Cookie, SiteKind},
    maps::{Lost, QueueKey, QueueState},
    wire::{PacketEvent, QueueEnd, SignalEnd, kind},
};

use crate::{
    helpers::{Flow, compare_exchange, fetch_add, member, now_ns, read, read_into, repeat},
    maps::{EVENTS, QUEUES, QUIETLY, count_loss, send_message, setting, shared},
    thread::Thread,
};

/// HIP rings for at most 256 packets at once. What a walk leaves, the next one takes.
const MAX_WALK: u32 = 4096;

/// How long a HIP call may take to its doorbell, or from one to the next, if nothing holds it up.
const PROMPT_NS: u64 = 20_000;

struct Walk<'a> {
    thread: &'a mut Thread,
    state: &'a mut QueueState,
    value: u64,
    has_sent_own: bool,
}

/// The signal that is stored to at a site, if it is a doorbell.
#[inline(always)]
pub fn signal(registers: &pt_regs, cookie: Cookie) -> Option<Signal> {
    let mut handle = registers.rdi;
    if cookie.is(SiteKind::Doorbell) {
        handle = read(handle.wrapping_add_signed(cookie.argument())).unwrap_or(0);
    }
    read::<Signal>(handle).filter(Signal::is_doorbell)
}

#[inline(never)]
pub fn ring(thread: &mut Thread, registers: &pt_regs, cookie: Cookie) {
    let (Some(signal), value) = (signal(registers, cookie), registers.rsi) else { return };
    let is_readable = read_into(&mut thread.queue, signal.queue) && thread.queue.is_plausible();
    let time_ns = now_ns();
    let state = is_readable.then(|| state_of(thread, &signal, value)).flatten();
    let Some(state) = state else { return count_loss(thread.process, Lost::Queue, 0) };

    thread.event.header = thread.header(kind::PACKET, time_ns);
    let (queue, event) = (&thread.queue, &mut thread.event);
    (event.queue, event.write_index, event.read_index) =
        (queue.id, queue.write_index, queue.read_index);
    (event.correlation, event.stream) = (0, 0);
    if let Some(call) = thread.frames.outermost(registers.rsp) {
        (event.correlation, event.stream) = (call.correlation, call.stream);
        let is_held_up = call.is_hip && time_ns - call.start_ns.max(thread.rung_ns) > PROMPT_NS;
        event.header.flags = if call.has_stream { PacketEvent::STREAM } else { 0 }
            | if is_held_up { PacketEvent::HELD_UP } else { 0 };
    }

    thread.rung_ns = time_ns;

    let mut walk = Walk { thread, state, value, has_sent_own: false };
    repeat(MAX_WALK, &mut walk, step);
    // Some tools ring with an index that they have yet to reserve.
    if !walk.has_sent_own && value < walk.thread.queue.write_index {
        let flags = read_slot(walk.thread, walk.state.address, value, value);
        send(walk.thread, walk.state, flags | PacketEvent::OWN);
    }
}

#[inline(always)]
fn state_of(thread: &Thread, signal: &Signal, value: u64) -> Option<&'static mut QueueState> {
    let key = QueueKey { process: thread.process.into(), id: thread.queue.id };
    shared(QUEUES.get_ptr_mut(key).or_else(|| {
        begin_queue(&key, &thread.queue, signal, value);
        QUEUES.get_ptr_mut(key)
    }))
}

#[inline(never)]
fn begin_queue(key: &QueueKey, queue: &QueueHead, signal: &Signal, value: u64) {
    extern "C" fn mapping_offset(_task: u64, mapping: u64, offset: &mut u64) -> i64 {
        *offset = member::<u64>(mapping, setting(|s| &s.layout.vma_pgoff)) << 12;
        0
    }
    let mut state = QueueState {
        cursor: queue.read_index.min(value),
        address: signal.queue,
        ring: queue.ring,
        doorbell: signal.value as u64,
        size: queue.size.into(),
        ..QueueState::default()
    };
    // The mapping names the GPU. Taking it now serves a process that is gone before we can look.
    // SAFETY: the helper calls the function with a task, a mapping and our pointer.
    unsafe {
        let (task, offset) =
            (kernel::bpf_get_current_task_btf(), &raw mut state.doorbell_mapping_offset);
        kernel::bpf_find_vma(task, state.doorbell, mapping_offset as *mut c_void, offset.cast(), 0);
    }
    let _ = QUEUES.insert(key, state, BPF_NOEXIST.into());
}

extern "C" fn step(_: u64, walk: &mut Walk) -> Flow {
    // SAFETY: it is a field of a reference. Other threads move it.
    let cursor = unsafe { (&raw const walk.state.cursor).read_volatile() };
    let (index, end) =
        (cursor.max(walk.thread.queue.first_intact()), walk.thread.queue.end_of_slots());
    if index >= end {
        return Flow::Stop;
    }
    let mut flags = read_slot(walk.thread, walk.state.address, index, walk.value);
    if flags & UNPUBLISHED != 0 {
        return Flow::Stop;
    }
    if compare_exchange(&mut walk.state.cursor, cursor, index + 1) != cursor {
        return Flow::Continue;
    }
    if index == walk.value {
        flags |= PacketEvent::OWN;
        walk.has_sent_own = true;
    }
    send(walk.thread, walk.state, flags | PacketEvent::WALKED);
    if index + 1 < end { Flow::Continue } else { Flow::Stop }
}

/// Among the flags of [`read_slot`]: the slot still holds the last lap's body.
const UNPUBLISHED: u8 = 1 << 7;

/// Reads packet `index` into the thread's record, and gives the flags that describe it.
#[inline(never)]
fn read_slot(thread: &mut Thread, queue_address: u64, index: u64, value: u64) -> u8 {
    let (queue, event) = (&thread.queue, &mut thread.event);
    let slot = queue.slot(index);
    event.index = index;
    // Another thread's body is whole only once its header has been seen, or it has been consumed.
    // The slot that was rung is published for certain.
    let index_at = |offset| read::<u64>(queue_address + offset);
    if index != value
        && index >= queue.read_index
        && read(slot).is_none_or(Packet::is_invalid)
        && index_at(QueueHead::READ_INDEX).is_none_or(|read_index| index >= read_index)
    {
        return UNPUBLISHED;
    }
    let mut flags = 0;
    if !read_into(&mut event.packet, slot) {
        return PacketEvent::NO_BODY;
    }
    if index != value {
        // Another thread may have published it since this doorbell's time was taken.
        event.header.time_ns = now_ns();
    }
    if queue.is_profiled() && event.packet.completion_signal != 0 {
        let signal = read::<Signal>(Signal::address(event.packet.completion_signal));
        if let Some(signal) = signal.filter(|signal| signal.is_user() && signal.value > 0) {
            (event.stamps, flags) = (signal.stamps, PacketEvent::STAMPS);
        }
    }
    // This program can be preempted, so what it read counts only if the ring has not lapped since.
    let index_at = |offset| index_at(offset).unwrap_or(u64::MAX);
    if index_at(QueueHead::WRITE_INDEX) > index + u64::from(queue.size)
        && index_at(QueueHead::READ_INDEX) > index
    {
        return PacketEvent::NO_BODY;
    }
    if Packet::is_invalid(event.packet.header) { 0 } else { flags }
}

#[inline(never)]
fn send(thread: &mut Thread, state: &mut QueueState, flags: u8) {
    let event = &mut thread.event;
    event.header.flags = event.header.flags & (PacketEvent::STREAM | PacketEvent::HELD_UP) | flags;
    if EVENTS.output::<PacketEvent>(&*event, QUIETLY).is_ok() {
        return;
    }
    if flags & (PacketEvent::WALKED | PacketEvent::NO_BODY) == PacketEvent::WALKED {
        match event.packet.kind() {
            PacketKind::Dispatch | PacketKind::ExtendedDispatch => 0,
            PacketKind::Barrier | PacketKind::BarrierValue => {
                fetch_add(&mut state.lost_barriers, 1)
            }
            PacketKind::Pm4 | PacketKind::Unknown => fetch_add(&mut state.lost_others, 1),
        };
    }
    count_loss(thread.process, Lost::Packet, 0);
}

/// The last chance to read a signal's stamps. Without them its packet is bounded instead.
#[inline(never)]
pub fn end_signal(thread: &Thread, handle: u64) {
    let Some(Signal { stamps, .. }) = read(handle) else { return };
    if stamps.end != 0 {
        send_message(
            thread.header(kind::SIGNAL_END, now_ns()),
            SignalEnd { address: handle, stamps },
        );
    }
}

/// The last chance to read a queue's indexes.
#[inline(never)]
pub fn end_queue(thread: &mut Thread, address: u64) {
    if read_into(&mut thread.queue, address) && thread.queue.is_plausible() {
        let QueueHead { id, write_index, read_index, .. } = thread.queue;
        send_message(
            thread.header(kind::QUEUE_END, now_ns()),
            QueueEnd { id, write_index, read_index },
        );
    }
}
