//! Reads what a ring holds: the packets that wait, and those that it has retired.

use std::sync::Arc;

use hsatrace_analysis::is_communication;
use hsatrace_trace::{Address, Barrier, Kernel, Owner, Source};
use rustc_hash::FxHashMap;
use tracer_common::aql::{Packet, PacketKind, QueueHead, Signal};

use super::observation::{Awaited, Launch, QueueState, Work};
use crate::{
    poll::{has_kernel, take},
    target::{Memory, queues::Found},
};

/// How many retired packets are read: a whole ring of HIP's.
const HISTORY: u64 = 16_384;
const RECENT: usize = 8;
/// How far behind an unpublished slot a published one is looked for.
const BEHIND: u64 = 256;

/// A copy of the slots around a queue's read index.
pub struct Ring {
    owner: Owner,
    found: Found,
    is_stalled: bool,
    retired: Vec<(u64, Packet)>,
    waiting: Vec<(u64, Packet)>,
    unpublished: Option<u64>,
}

/// The kernel at each address that a packet names.
pub type Kernels = FxHashMap<u64, Arc<Kernel>>;

impl Ring {
    pub fn read(memory: &impl Memory, owner: Owner, found: Found, is_stalled: bool) -> Self {
        let head = found.head;
        let first = head.first_intact().max(head.read_index.saturating_sub(HISTORY));
        let packets = take::published(memory, &head, first).unwrap_or_default();
        let later = memory.read::<QueueHead>(found.address).filter(|later| later.id == head.id);
        let intact_from = later.map_or(u64::MAX, |later| later.first_intact());
        let intact = (first..).zip(packets).filter(|&(index, _)| index >= intact_from);
        let (retired, waiting) = intact.partition(|&(index, _)| index < head.read_index);
        let mut ring = Self { owner, found, is_stalled, retired, waiting, unpublished: None };
        if is_stalled && ring.waiting.is_empty() {
            ring.look_past_invalid_head(memory);
        }
        ring
    }

    /// An unpublished slot holds the last lap's body, which must not be taken for its own. In the
    /// first lap there is none, so a body there is of a packet that the GPU has taken.
    fn look_past_invalid_head(&mut self, memory: &impl Memory) {
        let head = &self.found.head;
        let indexes = head.read_index..head.end_of_slots().min(head.read_index + BEHIND);
        let slots = take::slots(memory, head, indexes.clone()).unwrap_or_default();
        let is_own = |(index, packet): &(u64, Packet)| {
            !Packet::is_invalid(packet.header) || *index < head.size.into() && has_kernel(packet)
        };
        let was_read = !slots.is_empty();
        self.waiting = indexes.zip(slots).filter(is_own).collect();
        let has_head = self.waiting.first().is_some_and(|first| first.0 == head.read_index);
        self.unpublished = (was_read && !has_head).then_some(head.read_index);
    }

    /// The addresses of the kernels that its packets name.
    pub fn kernel_objects(&self) -> impl Iterator<Item = u64> {
        let packets = self.retired.iter().chain(&self.waiting).map(|(_, packet)| packet);
        packets.filter(|packet| has_kernel(packet)).map(|packet| packet.kernel_object)
    }

    /// `all` are the rings of its process, one of which may hold what a barrier waits for.
    pub fn state(&self, memory: &impl Memory, all: &[Self], kernels: &Kernels) -> QueueState {
        let (head, work) = (&self.found.head, |slot| self.work(slot, kernels));
        let first = self.waiting.first();
        let oldest = first.filter(|_| self.unpublished.is_none()).and_then(work);
        let signals = match &oldest {
            Some(Work::Barrier(barrier)) => &barrier.waits_on[..],
            _ => &[],
        };
        let awaited = |&signal: &Address| {
            let address = Signal::address(signal.0);
            let completes = |slot: &&(u64, Packet)| {
                Signal::address(slot.1.completion_signal) == address && address != 0
            };
            Awaited {
                signal,
                value: memory.read(address).filter(Signal::is_user).map(|signal| signal.value),
                signalled_by: all
                    .iter()
                    .find_map(|ring| ring.work(ring.waiting.iter().find(completes)?, kernels)),
            }
        };
        let mut is_collective = FxHashMap::default();
        let collectives = self.retired.iter().filter(|(_, packet)| {
            let kernel = kernels.get(&packet.kernel_object).filter(|_| has_kernel(packet));
            kernel.is_some_and(|kernel| {
                *is_collective
                    .entry(kernel.kernel_id)
                    .or_insert_with(|| is_communication(&kernel.kernel))
            })
        });
        let collectives: Vec<_> = collectives.collect();
        let is_whole = self.retired.len() as u64 == head.read_index;
        QueueState {
            queue: head.id,
            gpu_id: Some(self.found.gpu_id),
            pending: head.write_index - head.read_index,
            stalled: self.is_stalled,
            unpublished: self.unpublished,
            behind: first.filter(|_| self.unpublished.is_some()).and_then(work),
            signals: signals.iter().map(awaited).collect(),
            recent: last(self.retired.iter().filter_map(work)),
            collectives: last(collectives.iter().filter_map(|slot| work(slot)?.launch().cloned())),
            collectives_retired: is_whole.then_some(collectives.len() as u64),
            oldest,
        }
    }

    fn work(&self, &(index, body): &(u64, Packet), kernels: &Kernels) -> Option<Work> {
        let packet = hsatrace_trace::Packet {
            owner: self.owner,
            gpu_id: Some(self.found.gpu_id),
            queue: self.found.head.id,
            index,
            source: Source::Poll,
            recovered: Packet::is_invalid(body.header),
            ..Default::default()
        };
        if matches!(body.kind(), PacketKind::Barrier | PacketKind::BarrierValue) {
            let waits_on = body.waits_on().map(Address).collect();
            return Some(Work::Barrier(Barrier { packet, waits_on }));
        }
        let kernel = kernels.get(&body.kernel_object);
        has_kernel(&body).then(|| {
            Work::Dispatch(Launch {
                packet,
                kernel_id: kernel.map(|kernel| kernel.kernel_id),
                symbol: kernel.map(|kernel| kernel.symbol.clone()),
                kernel: kernel.map(|kernel| kernel.kernel.clone()),
                grid: body.grid_items(),
                workgroup: Some(body.workgroup.map(u32::from)),
                lds_bytes: Some(body.lds_bytes),
                scratch_bytes: Some(body.scratch_bytes),
            })
        })
    }
}

fn last<T>(items: impl DoubleEndedIterator<Item = T>) -> Vec<T> {
    let mut last: Vec<_> = items.rev().take(RECENT).collect();
    last.reverse();
    last
}
