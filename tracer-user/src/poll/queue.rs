//! One queue, as the poller follows it.

use std::{collections::VecDeque, ops::Range};

use tracer_common::aql::{Packet, PacketKind, QueueHead};

use super::{Backlog, Taken, front::Front, sampler::Sampler, take};
use crate::{
    correlate::Tracker,
    host::clock::now_ns,
    process::{Effort, Memory},
};

/// No queue takes a packet more often than this. One that seems to has been overwritten.
const FASTEST_PACKET_NS: u64 = 10;
/// Above any index that a real queue reaches, and far from overflow.
pub const MAX_INDEX: u64 = 1 << 56;

/// How long the page of its descriptor is taken to stay in memory.
const RESIDENT_NS: u64 = 10_000_000;

#[derive(Default)]
pub struct Followed {
    pub address: u64,
    pub ring: u64,
    pub size: u32,
    pub gpu_id: Option<u32>,
    pub gfx_version: Option<u64>,
    /// The address of its doorbell register.
    pub doorbell: u64,
    pub is_profiled: bool,
    /// ROCr's own queues have none.
    pub has_named_kernels: bool,
    /// Some of its packets are rung for in a way that no probe sees.
    pub has_silent_doorbells: bool,
    /// Its last indexes were read as it was destroyed.
    pub is_end_seen: bool,
    pub is_gone: bool,
    /// Its memory holds nonsense.
    pub is_broken: bool,
    /// The times before and after the last look.
    pub looked_ns: [u64; 2],
    /// When it last had work.
    pub active_ns: u64,
    /// The time that its packets have lately taken each, at the fastest.
    packet_ns: Option<u64>,
    pub(super) sampler: Sampler,
    pub(super) front: Front,
    head: Option<QueueHead>,
    resident_until_ns: u64,
    /// Whether the last look succeeded, and nothing has been taken since.
    is_fresh: bool,
    /// Each new end of the consumed packets that the tracker has yet to be told of, with a time after it.
    progress: VecDeque<(u64, u64)>,
    /// The write index when packets were last taken.
    taken_below: u64,
    /// The last run of packets that was taken from behind slots in doubt.
    taken_ahead: Range<u64>,
    /// The highest write index so far, and when.
    written: (u64, u64),
    /// Any packet that has not been taken was unsent, or still waiting, at this time.
    taken_ns: u64,
}

impl Followed {
    pub fn new(
        address: u64,
        ring: u64,
        size: u32,
        doorbell: u64,
        gpu: (Option<u32>, Option<u64>),
    ) -> Self {
        Self { address, ring, size, doorbell, gpu_id: gpu.0, gfx_version: gpu.1, ..Self::default() }
    }

    pub(super) fn begin(&mut self, first: u64, since_ns: u64) {
        (self.written, self.taken_ns, self.active_ns) = ((first, since_ns), since_ns, now_ns());
    }

    /// The highest write index so far.
    pub fn written(&self) -> u64 {
        self.written.0
    }

    /// Whether a packet headed it at the last look.
    pub fn has_work(&self) -> bool {
        self.head.is_some_and(|head| self.front.index < head.write_index)
    }

    pub fn gpu(&self) -> (Option<u32>, Option<u64>) {
        (self.gpu_id, self.gfx_version)
    }

    /// Where its scratch was at the last look.
    pub fn scratch_address(&self) -> Option<u64> {
        self.head.map(|head| head.scratch_address)
    }

    /// Whether a queue that was made at `since_ns` could have reached this index.
    pub fn could_reach(index: u64, since_ns: u64, now_ns: u64) -> bool {
        index <= now_ns.saturating_sub(since_ns) / FASTEST_PACKET_NS
    }

    /// Whether a real queue could have these indexes by now. If not, it is given up.
    #[inline]
    pub fn believes(&mut self, write_index: u64, read_index: u64, time_ns: u64) -> bool {
        let room =
            4 * u64::from(self.size) + time_ns.saturating_sub(self.written.1) / FASTEST_PACKET_NS;
        let limit = self.written.0.saturating_add(room).min(MAX_INDEX);
        self.is_broken |= write_index > limit || read_index > limit;
        self.is_gone |= self.is_broken;
        if write_index > self.written.0 && !self.is_broken {
            (self.written, self.active_ns) = ((write_index, time_ns), time_ns);
        }
        !self.is_broken
    }

    /// A new queue often takes a destroyed one's address, but never its id.
    fn read_head(&mut self, memory: &impl Memory, id: u64, time_ns: u64) -> Option<QueueHead> {
        let is_same = |head: &QueueHead| {
            head.is_plausible() && (head.id, head.ring, head.size) == (id, self.ring, self.size)
        };
        let mut effort = Effort::None;
        if self.is_gone || time_ns > self.resident_until_ns {
            (effort, self.resident_until_ns) = (Effort::Full, time_ns + RESIDENT_NS);
        }
        let head = memory.read_with(self.address, effort).filter(is_same);
        let head = head.filter(|head| self.believes(head.write_index, head.read_index, time_ns));
        self.is_gone |= head.is_none();
        // The write index is read first, so the read index can seem to have passed it.
        head.map(|mut head| {
            head.write_index = head.write_index.max(head.read_index);
            head
        })
    }

    pub(super) fn look(
        &mut self,
        memory: &impl Memory,
        id: u64,
        tracker: &Tracker,
    ) -> (Option<QueueHead>, Backlog) {
        let (before_ns, last) = (now_ns(), self.head);
        let Some(mut head) = self.read_head(memory, id, before_ns) else {
            return (None, Backlog::Urgent);
        };
        if let Some(last) = last {
            let packets = head.write_index.saturating_sub(last.write_index);
            let latest = (before_ns - self.looked_ns[0]).checked_div(packets);
            let eased = self.packet_ns.map(|ns| ns.saturating_add(ns / 16 + 1));
            self.packet_ns = latest.into_iter().chain(eased).min();
            head.read_index = head.read_index.max(last.read_index).min(head.write_index);
        }
        let consumed_below = self.front.consumed_below;
        self.front.look(memory, self.address, &head, tracker, before_ns);
        if self.front.index < head.write_index {
            self.active_ns = before_ns;
        }
        (self.head, self.is_fresh, self.is_profiled) = (Some(head), true, head.is_profiled());
        self.looked_ns = [before_ns, now_ns()];
        if last.is_none() || consumed_below < self.front.consumed_below {
            self.progress.push_back((self.front.consumed_below, self.looked_ns[1]));
        }
        let has_room = head.write_index.saturating_sub(self.taken_below) < u64::from(self.size) / 8;
        let backlog = match last.is_some_and(|last| last.write_index == head.write_index) {
            true => Backlog::Steady,
            false if self.has_named_kernels && has_room => Backlog::Growing,
            false => Backlog::Urgent,
        };
        (Some(head), backlog)
    }

    /// How long a poll may wait and still find only a quarter of the ring written.
    pub fn longest_wait_ns(&self) -> u64 {
        self.packet_ns.map_or(u64::MAX, |ns| ns.saturating_mul(u64::from(self.size) / 4))
    }

    /// Whether a slot from `first` on holds the PM4 packet that a load of code sends.
    pub(super) fn has_load(&mut self, memory: &impl Memory, id: u64, first: u64) -> bool {
        let slots = self.read_head(memory, id, now_ns()).and_then(|head| {
            take::slots(memory, &head, first.max(head.first_intact())..head.end_of_slots())
        });
        slots.iter().flatten().any(|packet| packet.kind() == PacketKind::Pm4)
    }

    /// Takes what the tracker lacks from `first` on.
    pub(super) fn take(
        &mut self,
        memory: &impl Memory,
        id: u64,
        tracker: &mut Tracker,
        first: u64,
        taken: &mut Vec<Taken>,
    ) {
        let Some(head) = self.head.filter(|_| std::mem::take(&mut self.is_fresh)) else { return };
        self.taken_below = head.write_index;
        let sent_after_ns = std::mem::replace(&mut self.taken_ns, self.looked_ns[0]);
        let first = first.max(head.first_intact());
        let mut intact_from = head.first_intact();
        if first < head.end_of_slots() {
            let packets = self.copy(memory, head, first);
            let seen_ns = now_ns();
            let later = self.read_head(memory, id, seen_ns);
            intact_from = later.map_or(u64::MAX, |later| later.first_intact()).max(intact_from);
            // The kernel of a packet that is still waiting is loaded right now.
            let retired_below =
                later.map_or(u64::MAX, |later| later.read_index.max(self.front.consumed_below));
            let fresh = packets.filter(|&(index, _)| index >= intact_from && tracker.lacks(index));
            taken.extend(fresh.map(|(index, packet)| {
                let sent_after_ns = if index < retired_below { sent_after_ns } else { seen_ns };
                Taken { queue: id, index, packet, seen_ns, sent_after_ns }
            }));
        }
        tracker.overwritten_below(intact_from.min(head.write_index));
    }

    /// The packets from `first` on that are certain, with their indexes.
    fn copy<M: Memory>(
        &mut self,
        memory: &M,
        mut head: QueueHead,
        first: u64,
    ) -> impl Iterator<Item = (u64, Packet)> + use<M> {
        let Front { index, consumed_below, .. } = self.front;
        let published = |head: &_, first| take::published(memory, head, first).unwrap_or_default();
        // The front goes back when a slot in doubt turns out to have been unpublished.
        let start = if self.taken_ahead.contains(&index) { self.taken_ahead.end } else { index };
        let mut ahead = Vec::new();
        // A later packet would have the slot of one that the read index has not passed.
        head.write_index = head.end_of_slots();
        if first < index && consumed_below < index {
            head.read_index = index;
            ahead = published(&head, start);
            (self.taken_ahead, head.write_index) =
                (index..start + ahead.len() as u64, consumed_below);
        }
        head.read_index = consumed_below;
        (first..).zip(published(&head, first)).chain((start..).zip(ahead))
    }

    /// Tells the tracker of the read indexes that looks had seen by `until_ns`.
    #[inline]
    pub fn tell_progress(&mut self, tracker: &mut Tracker, until_ns: u64) {
        while let Some((index, time_ns)) = self.progress.pop_front_if(|seen| seen.1 <= until_ns) {
            tracker.read_by(index, time_ns);
        }
    }
}

#[cfg(test)]
mod tests {
    use hsatrace_trace::{Owner, testing::cases};

    use super::*;
    use crate::correlate::Sighting;

    const SIZE: usize = 16;
    const INVALID: u8 = 1;
    const DISPATCH: u8 = 2;

    /// A batch is reserved at once and published in any order, while a GPU whose read index stays
    /// behind works through it and hangs on one kernel.
    #[test]
    fn property_a_hung_kernel_is_taken_whenever_the_polls_fall() {
        for seed in cases(2000) {
            let mut random = fastrand::Rng::with_seed(seed);
            let count = random.usize(1..SIZE);
            let (hung, mut unpublished) = (random.usize(..count), Vec::from_iter(0..count));
            random.shuffle(&mut unpublished);

            let mut head: QueueHead = bytemuck::Zeroable::zeroed();
            (head.size, head.write_index) = (SIZE as u32, count as u64);
            let mut memory = vec![INVALID; 64 * SIZE];
            let mut queue = Followed::new(memory.len() as u64, 0, head.size, 0, (None, None));
            let offset = memory.len() + QueueHead::READ_INDEX as usize + 8;
            memory.extend(bytemuck::bytes_of(&head));
            memory[offset] = QueueHead::READ_INDEX as u8;

            let mut tracker = Tracker::new(Owner::default(), 0, None, 0, 0);
            let mut poll = |memory: &Vec<u8>| {
                let (mut taken, first) = (Vec::new(), tracker.first_lacking());
                assert!(queue.look(memory, 0, &tracker).0.is_some());
                queue.take(memory, 0, &mut tracker, first, &mut taken);
                for Taken { index, packet, .. } in taken {
                    tracker.see(Sighting { index, packet: Some(packet), ..Sighting::default() });
                }
            };
            let mut running = 0;
            while running < hung || !unpublished.is_empty() {
                match random.u8(..5) {
                    0 => poll(&memory),
                    1 | 2 => {
                        unpublished.pop().into_iter().for_each(|it| memory[64 * it] = DISPATCH)
                    }
                    _ if running < hung && memory[64 * running] == DISPATCH => {
                        (memory[64 * running], running) = (INVALID, running + 1);
                    }
                    _ => {}
                }
            }
            poll(&memory);
            assert!((hung..count).all(|index| !tracker.lacks(index as u64)), "seed {seed}");
        }
    }
}
