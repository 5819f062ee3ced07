//! `profile`'s only probe: the stacks of some doorbells, each with the packets that it was rung for.
//!
//! A stack costs several traps, so most doorbells give none. The first few of each context always
//! do, which finds the launches that are rare. A context is a kernel, the different one before it,
//! and how often it has been launched since.

use aya_ebpf::bindings::{BPF_NOEXIST, pt_regs};
use tracer_common::{
    cookie::Cookie,
    maps::{CONTEXTS, Lost, QueueKey, Window},
    wire::{Launch, kind},
};

use crate::{
    doorbell,
    helpers::{fetch_add, now_ns, random, read_into},
    maps::{RUNG, SEEN, SPENT, WINDOWS, count_loss, send_message, shared},
    stack,
    thread::Thread,
};

const STACKS_OF_NEW_CONTEXT: u64 = 2;
const MAX_REPEATS: u32 = 1024;
/// Stands for the kernel of a packet that has none.
const NO_KERNEL: u64 = 1;

/// A queue's last doorbell.
#[repr(C)]
#[derive(Default)]
pub struct Rung {
    time_ns: u64,
    /// The packets that it was taken to be rung for, and the one that it named.
    start: u64,
    write_index: u64,
    value: u64,
    kernel: u64,
    kernel_before: u64,
    repeats: u32,
    tid: u32,
    window: u64,
}

#[inline(never)]
pub fn doorbell(thread: &mut Thread, registers: &pt_regs, cookie: Cookie) {
    let Some(spent) = shared(SPENT.get_ptr_mut(thread.process)) else { return };
    fetch_add(&mut spent.traps, 1);
    let Some(window) = shared(WINDOWS.get_ptr_mut(thread.process)) else { return };
    let Some(signal) = doorbell::signal(registers, cookie) else { return };
    let value = registers.rsi;
    if !read_into(&mut thread.queue, signal.queue)
        || !thread.queue.is_plausible()
        || !read_into(&mut thread.event.packet, thread.queue.slot(value))
    {
        return;
    }
    let mut launch = Launch { queue: thread.queue.id, index: value, packets: 1, weight: 0 };
    if !is_chosen(thread, window, cookie, &mut launch) {
        return;
    }
    let began_ns = now_ns();
    if stack::send(thread, registers.rip, registers.rsp, registers.rbp)
        && !send_message(thread.header(kind::LAUNCH, began_ns), launch)
    {
        count_loss(thread.process, Lost::Stack, 0);
    }
    fetch_add(&mut spent.stacks, 1);
    fetch_add(&mut spent.stacks_ns, now_ns() - began_ns);
}

/// Gives `launch` the rest of its batch, and if it is to be sampled, its weight.
#[inline(never)]
fn is_chosen(thread: &Thread, window: &Window, cookie: Cookie, launch: &mut Launch) -> bool {
    let Some(last) = last_doorbell(thread) else { return false };
    let (write_index, packet) = (thread.queue.write_index, &thread.event.packet);
    let follows = last.window == cookie.window().into() && last.time_ns >= window.since_ns;
    let value = launch.index;
    // The last doorbell took all that had been reserved, though some packets were another thread's.
    let corrects = follows && last.tid != thread.tid && value < last.write_index;
    if corrects {
        launch.index = value.min(if value > last.value { last.value + 1 } else { last.start });
        launch.packets = value + 1 - launch.index;
    } else if follows {
        (launch.index, launch.packets) =
            (last.write_index, write_index.saturating_sub(last.write_index));
    }
    (last.start, last.value) = (launch.index, value);
    let kernel = if packet.has_kernel() { packet.kernel_object } else { NO_KERNEL };
    if !follows || kernel != last.kernel {
        (last.kernel_before, last.repeats) = (if follows { last.kernel } else { 0 }, 0);
    }
    last.repeats += u32::from(last.repeats < MAX_REPEATS);
    (last.time_ns, last.write_index, last.kernel) = (now_ns(), write_index, kernel);
    (last.tid, last.window) = (thread.tid, cookie.window().into());
    if launch.packets == 0 || launch.packets == 1 && kernel == NO_KERNEL {
        return false;
    }
    let is_certain = is_new_context(thread, last) || corrects || kernel == window.wanted;
    let one_in = if is_certain { 1 } else { window.one_in };
    launch.weight = u64::from(one_in) * u64::from(window.weight);
    (u64::from(random()) * u64::from(one_in)) >> 32 == 0
}

#[inline(never)]
fn last_doorbell(thread: &Thread) -> Option<&'static mut Rung> {
    let key = QueueKey { process: thread.process.into(), id: thread.queue.id };
    shared(RUNG.get_ptr_mut(key).or_else(|| {
        let _ = RUNG.insert(key, Rung::default(), BPF_NOEXIST.into());
        RUNG.get_ptr_mut(key)
    }))
}

#[inline(never)]
fn is_new_context(thread: &Thread, last: &Rung) -> bool {
    let mix =
        |hash: u64, word: u64| (hash.rotate_left(26) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let words = [thread.process.into(), last.kernel, last.kernel_before, last.repeats.into()];
    let place = words.into_iter().fold(0, mix) >> (64 - CONTEXTS.ilog2());
    let seen = shared(SEEN.get_ptr_mut(place as u32));
    seen.filter(|seen| **seen < STACKS_OF_NEW_CONTEXT).map(|seen| *seen += 1).is_some()
}
