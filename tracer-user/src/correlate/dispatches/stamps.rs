//! Which packet the stamps in a completion signal are of.
//!
//! Programs recycle signals without clearing them. So stamps count only if they differ from those
//! that the signal held when the packet was sent, and only for the last packet that named it.

use hsatrace_trace::{Record, gaps::CoverageKind};
use rustc_hash::FxHashMap;
use tracer_common::aql::{Signal, Stamps};

use super::{Dispatches, QueueMap};
use crate::correlate::{Gpus, MILLISECOND, PacketId, SignalReading, TickConverter};

const EARLY: &str =
    "a GPU passed a packet that was still running, so samples cannot tell which kernel runs";
/// One overdue signal may only have been used again, so samples are given up after this many.
const ENOUGH_SIGNS: u32 = 3;
/// How many signals one poll may read for a queue.
const MAX_READS: usize = 512;
/// Of packets that have not retired, only the oldest few can have ended.
const READS_AHEAD: usize = 2;
/// How long a signal is watched after its packet has retired.
const AFTER_RETIRED_NS: u64 = 80 * MILLISECOND;

/// The last packet that named a signal, while its stamps are not known.
#[derive(Clone, Copy, Debug)]
pub struct Use {
    pub packet: PacketId,
    /// The stamps when it was sent, if it was seen then. They are those of the signal's last use.
    pub before: Option<Stamps>,
    pub seen_ns: u64,
    /// Another packet may be using the signal too, so its stamps could be of either.
    pub is_shared: bool,
    /// When it was first found retired with no new stamps.
    pub overdue_ns: Option<u64>,
}

impl Use {
    /// Whether both stamps have been written since it was sent.
    fn has_new(&self, stamps: Stamps) -> bool {
        self.before.is_some_and(|before| before.start != stamps.start && before.end != stamps.end)
    }

    fn is_retired(&self, queues: &QueueMap) -> bool {
        queues.get(&self.packet.queue).is_none_or(|it| it.tracker.is_retired(self.packet.index))
    }

    /// Whether the stamps that a signal holds as the program is done with it are of this use.
    fn owns(&self, stamps: Stamps, queues: &QueueMap) -> bool {
        self.has_new(stamps) || self.before.is_none() && self.is_retired(queues)
    }
}

#[derive(Default)]
pub struct Signals {
    /// By address.
    pub uses: FxHashMap<u64, Use>,
    /// The GPUs whose read index has been seen to pass a packet that was still running.
    pub early_gpus: Vec<Option<u32>>,
    early_signs: u32,
    is_early_reported: bool,
}

impl Dispatches {
    /// Takes a packet of a profiled queue that has just been seen for the first time.
    pub(super) fn watch_signal(&mut self, handle: u64, mut new: Use, gpus: &Gpus) {
        let (address, PacketId { queue, index }) = (Signal::address(handle), new.packet);
        if let Some(same) =
            self.signals.uses.get_mut(&address).filter(|used| used.packet == new.packet)
        {
            same.before = same.before.or(new.before);
            return;
        }
        if let Some(last) = self.signals.uses.remove(&address) {
            let its_stamps = new.before.filter(|&stamps| last.owns(stamps, &self.queues));
            self.end_use(&last, its_stamps, gpus);
            // Of two queues that are polled together, either may have used it last.
            let is_unordered =
                new.before.is_none() && last.packet.queue != queue && last.seen_ns == new.seen_ns;
            new.is_shared = is_unordered
                || !last.is_retired(&self.queues) && (last.is_shared || its_stamps.is_none());
        }
        self.signals.uses.insert(address, new);
        if let Some(queue) = self.queues.get_mut(&queue) {
            queue.signals.push_back((index, address));
            queue.tracker.await_stamps(index, !new.is_shared);
        }
    }

    fn end_use(&mut self, used: &Use, stamps: Option<Stamps>, gpus: &Gpus) -> Option<()> {
        let PacketId { queue, index } = used.packet;
        let tracker = &mut self.queues.get_mut(&queue)?.tracker;
        tracker.await_stamps(index, false);
        let Stamps { start, end } =
            stamps.filter(|it| !used.is_shared && 0 < it.start && it.start <= it.end)?;
        let gpu_id = tracker.gpu_id?;
        let (start_ns, end_ns) = (gpus.to_host_ns(gpu_id, start)?, gpus.to_host_ns(gpu_id, end)?);
        let is_early = tracker.was_passed_during(index, start_ns, end_ns);
        tracker.stamp(index, Some(start_ns), Some(end_ns));
        is_early.then(|| self.distrust_read_index(Some(gpu_id), ENOUGH_SIGNS))
    }

    /// The signal held these stamps when it was destroyed.
    pub fn signal_destroyed(&mut self, address: u64, stamps: Stamps, gpus: &Gpus) {
        if let Some(last) = self.signals.uses.remove(&address) {
            self.end_use(&last, last.owns(stamps, &self.queues).then_some(stamps), gpus);
        }
    }

    /// The signals that may have changed, each with the packet that it is read for.
    pub(super) fn due_signals(&mut self) -> Vec<(u64, PacketId)> {
        let mut due = Vec::new();
        for (&id, queue) in &mut self.queues {
            let packet = |index| PacketId { queue: id, index };
            let is_open = |&(index, address): &(u64, u64)| {
                self.signals.uses.get(&address).is_some_and(|used| used.packet == packet(index))
            };
            while queue.signals.pop_front_if(|it| !is_open(it)).is_some() {}
            let mut ahead = 0;
            let open = queue.signals.iter().filter(|it| is_open(it)).take_while(|(index, _)| {
                ahead += usize::from(!queue.tracker.is_retired(*index));
                ahead <= READS_AHEAD
            });
            due.extend(open.take(MAX_READS).map(|&(index, address)| (address, packet(index))));
        }
        due
    }

    /// Every packet that was sent before the reading must have been seen, since the stamps could
    /// be of a later use.
    pub(super) fn take_signal(&mut self, reading: &SignalReading, gpus: &Gpus) -> Option<()> {
        let SignalReading { address, packet, signal: Signal { value, stamps, .. }, time_ns } =
            *reading;
        let used = self.signals.uses.get_mut(&address).filter(|used| used.packet == packet)?;
        let (is_retired, has_dropped) =
            (used.is_retired(&self.queues), value <= 0 && !used.is_shared);
        let has_ended = has_dropped || is_retired && used.has_new(stamps);
        (has_ended
            || is_retired && time_ns - *used.overdue_ns.get_or_insert(time_ns) > AFTER_RETIRED_NS)
            .then_some(())?;
        let used = self.signals.uses.remove(&address)?;
        let is_new = used.before.is_none() || used.has_new(stamps);
        self.end_use(&used, (has_ended && is_new).then_some(stamps), gpus);
        let tracker =
            &mut self.queues.get_mut(&packet.queue).filter(|_| used.before.is_some())?.tracker;
        if has_dropped {
            tracker.signalled_by(packet.index, time_ns);
        } else if !has_ended && !used.is_shared {
            let gpu_id = tracker.gpu_id;
            self.distrust_read_index(gpu_id, 1);
        }
        Some(())
    }

    fn distrust_read_index(&mut self, gpu_id: Option<u32>, signs: u32) {
        if !self.signals.early_gpus.contains(&gpu_id) {
            self.signals.early_gpus.push(gpu_id);
        }
        self.signals.early_signs = self.signals.early_signs.saturating_add(signs);
        let its_queues = self.queues.values_mut().filter(|queue| queue.gpu.id == gpu_id);
        its_queues.for_each(|queue| queue.tracker.distrust_read_index());
    }

    /// Says once that samples cannot be trusted, when there are enough signs of that.
    pub(super) fn report_early(&mut self, now_ns: u64, out: &mut Vec<Record>) {
        if self.signals.early_signs >= ENOUGH_SIGNS
            && !std::mem::replace(&mut self.signals.is_early_reported, true)
        {
            log::warn!("pid {}: {EARLY}", self.owner.pid);
            let coverage = CoverageKind::ReadIndex.record(Some(self.owner), now_ns, false, EARLY);
            out.push(Record::Coverage(coverage));
        }
    }
}
