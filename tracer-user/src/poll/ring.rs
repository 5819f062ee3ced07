//! Copies packets out of a ring that is being written and consumed.

use std::ops::Range;

use tracer_common::aql::{Packet, QueueHead};

use crate::process::Memory;

/// The most that one poll takes from a ring, to bound its time and memory.
const MAX_PACKETS: u64 = 1 << 17;

/// How far behind the GPU a read index is believed to be. HIP allows for 32.
const MAX_LAG: u64 = 1024;

/// The first packet from `from` on that has a valid header, or else the end of the slots.
///
/// Some GPUs move the read index only now and then, so this is the one that runs. The slots before
/// it have been consumed, unless a producer has yet to publish one.
pub fn front(memory: &impl Memory, head: &QueueHead, from: u64) -> u64 {
    let (mut next, mut count) = (from, 1);
    while next < head.end_of_slots() {
        let some = next..head.end_of_slots().min(next + count);
        let Some(packets) = slots(memory, head, some.clone()).filter(|_| next < from + MAX_LAG)
        else {
            return from;
        };
        if let Some(place) = packets.iter().position(|it| !Packet::is_invalid(it.header)) {
            return next + place as u64;
        }
        (next, count) = (some.end, 32);
    }
    next
}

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

#[cfg(test)]
mod tests {
    use hsatrace_trace::testing::cases;

    use super::*;

    #[test]
    fn property_the_front_is_the_first_valid_slot_wherever_the_ring_wraps() {
        for seed in cases(300) {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut head: QueueHead = bytemuck::Zeroable::zeroed();
            (head.size, head.read_index) = (1 << random.u32(..12), random.u64(..1 << 40));
            head.write_index = head.read_index + random.u64(..=2 * u64::from(head.size));
            let first = random.u64(head.read_index..=head.end_of_slots());
            let mut ring = vec![1u8; 64 * head.size as usize];
            for index in (first..head.end_of_slots()).filter(|&it| it == first || random.bool()) {
                ring[head.slot(index) as usize] = 2;
            }
            let found = front(&ring, &head, head.read_index);
            let is_far = first > head.read_index + MAX_LAG;
            assert!(found == first || is_far && found == head.read_index, "seed {seed}");
            assert_eq!(front(&Vec::new(), &head, head.read_index), head.read_index);
        }
    }
}
