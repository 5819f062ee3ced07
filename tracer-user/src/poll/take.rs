//! Copies packets out of a ring that is being written and consumed.

use std::ops::Range;

use tracer_common::aql::{Packet, QueueHead};

use crate::target::Memory;

/// The most that one poll takes from a ring, to bound its time and memory.
const MAX_PACKETS: u64 = 1 << 17;

/// The packets from `first` that are published, retired or waiting. The caller reads the indexes
/// again afterwards, and keeps only those that were still intact.
pub fn published(memory: &impl Memory, head: &QueueHead, first: u64) -> Option<Vec<Packet>> {
    let end = head.end_of_slots().min(first.saturating_add(MAX_PACKETS));
    // A waiting slot has a whole body only once its header has been seen, so those are read twice.
    let first_waiting = head.read_index.clamp(first, end.max(first));
    let waiting = slots(memory, head, first_waiting..end)?;
    let count = waiting.iter().take_while(|packet| !Packet::is_invalid(packet.header)).count();
    let mut packets = slots(memory, head, first..first_waiting + count as u64)?;
    for (packet, earlier) in packets[(first_waiting - first) as usize..].iter_mut().zip(waiting) {
        packet.header = earlier.header;
    }
    Some(packets)
}

/// The slots of these packets, whatever they hold. There are no more than the ring has.
pub fn slots(memory: &impl Memory, head: &QueueHead, indexes: Range<u64>) -> Option<Vec<Packet>> {
    let mut packets = vec![Packet::default(); indexes.end.saturating_sub(indexes.start) as usize];
    let to_wrap = u64::from(head.size) - indexes.start % u64::from(head.size);
    let count = packets.len().min(to_wrap as usize);
    let (before, after) = packets.split_at_mut(count);
    memory.read_into(head.slot(indexes.start), bytemuck::cast_slice_mut(before))?;
    memory.read_into(head.ring, bytemuck::cast_slice_mut(after))?;
    Some(packets)
}
