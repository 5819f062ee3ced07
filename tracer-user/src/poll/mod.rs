//! Reads a process's queues and signals from outside, running nothing in it. Requests and
//! readings are values of `correlate`. Any of these reads can block for as long as the
//! process holds the lock on its mappings.

mod dump;
mod poller;
mod questions;
pub mod ring;
mod schedule;
#[cfg(test)]
mod tests;

pub use dump::read_dump;
pub use poller::{Poller, STALL_NS, TIMEOUT_NS};
pub use questions::{Answer, Question};
pub use schedule::{PollIntervals, Schedule};
use tracer_common::aql::{QueueHead, Signal};

use crate::{
    correlate::{
        IndexReading, IndexReadings, IndexRequest, IndexRequests, Indexes, MAX_INDEX,
        PacketReading, PacketRequest, QueueAddress, SignalReading, Span,
    },
    process::{Effort, Memory},
};

pub fn read_indexes(
    memory: &impl Memory,
    requests: &IndexRequests,
    now_ns: impl Fn() -> u64,
) -> IndexReadings {
    let signals = requests.signals.iter().filter_map(|&(address, packet)| {
        let signal = memory.read(address).filter(Signal::is_user)?;
        Some(SignalReading { address, packet, signal, time_ns: now_ns() })
    });
    let signals = signals.collect();
    let queues = requests.queues.iter().map(|request| {
        let (start_ns, indexes) = (now_ns(), indexes(memory, request));
        IndexReading { id: request.queue.id, span: Span { start_ns, end_ns: now_ns() }, indexes }
    });
    IndexReadings { signals, queues: queues.collect() }
}

fn indexes(memory: &impl Memory, request: &IndexRequest) -> Option<Indexes> {
    let mut head = read_head(memory, request.queue, request.effort)?;
    head.read_index = head.read_index.max(request.read_index).min(head.write_index);
    let mut front = request.consumed_below.clamp(head.read_index, head.write_index);
    if request.reads_headers && head.write_index <= MAX_INDEX {
        front = ring::front(memory, &head, front);
    }
    let later = (request.rechecks && front > head.read_index)
        .then(|| read_head(memory, request.queue, Effort::None));
    Some(Indexes { head, front, later_read_index: later.flatten().map(|it| it.read_index) })
}

/// `None` if the queue is gone.
pub fn read_head(memory: &impl Memory, queue: QueueAddress, effort: Effort) -> Option<QueueHead> {
    let mut head = memory.read_with(queue.descriptor, effort).filter(|head: &QueueHead| {
        head.is_plausible() && (head.id, head.ring, head.size) == (queue.id, queue.ring, queue.size)
    })?;
    // The write index is read first, so the read index can seem to have passed it.
    head.write_index = head.write_index.max(head.read_index);
    Some(head)
}

/// The packets from `first` on that are certain to have been published. Only those that the later
/// head shows to be intact count.
pub fn read_packets(
    memory: &impl Memory,
    request: &PacketRequest,
    now_ns: impl Fn() -> u64,
) -> PacketReading {
    let PacketRequest { queue, mut head, first, consumed_below, front, ahead_from } = *request;
    let published = |head: &_, first| ring::published(memory, head, first).unwrap_or_default();
    let (mut behind, mut ahead) = (Vec::new(), None);
    // A later packet would have the slot of one that the read index has not passed.
    head.write_index = head.end_of_slots();
    if first < front && consumed_below < front {
        head.read_index = front;
        behind = published(&head, ahead_from);
        (ahead, head.write_index) = (Some(front..ahead_from + behind.len() as u64), consumed_below);
    }
    head.read_index = consumed_below;
    let packets =
        (first..).zip(published(&head, first)).chain((ahead_from..).zip(behind)).collect();
    let (seen_ns, later) = (now_ns(), read_head(memory, queue, Effort::None));
    PacketReading { id: queue.id, packets, ahead, seen_ns, later }
}
