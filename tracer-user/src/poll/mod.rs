//! Follows and samples one process's queues from outside, running nothing in it.
//!
//! A poll has two halves. [`Poller::look`] reads signals and indexes. The caller then hands over
//! every doorbell from before that, and [`Poller::catch_up`] takes the packets that no doorbell gave.
//! Several looks may share one second half.

mod code;
mod front;
mod ids;
mod queue;
mod sampler;
pub mod take;

use std::{collections::BTreeMap, sync::Arc};

pub use code::Code;
use hsatrace_trace::{Address, Owner, Queue, Record};
use ids::QueueIds;
pub use queue::{Followed, MAX_INDEX};
pub use sampler::SampleTime;
use tracer_common::aql::{Packet, PacketKind, Signal};

use crate::{
    correlate::{Ending, Names, Sighting, SignalReading, TickConverter, Work},
    host::clock::now_ns,
    process::{Memory, Target},
};

/// How often packets are taken again because code was loaded while they were being named.
const MAX_ROUNDS: usize = 4;
/// More than one poll takes from a busy process.
const USUAL_PACKETS: usize = 1024;

/// What is known of a process's GPU work, and the means to learn more.
pub struct Poller {
    owner: Owner,
    /// `None` if the process was gone before it could be opened.
    pub target: Option<Arc<Target>>,
    pub work: Work,
    pub names: Names,
    pub code: Code,
    pub queues: BTreeMap<u64, Followed>,
    pub ids: QueueIds,
    /// Whether doorbells are probed.
    pub sees_doorbells: bool,
    readings: Vec<SignalReading>,
    /// Empty between polls, and kept for its room.
    taken: Vec<Taken>,
}

/// What a look found, for the choice of whether to catch up at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backlog {
    /// No packet has come since the last look.
    #[default]
    Steady,
    /// Packets keep coming, and can be taken together a little later.
    Growing,
    /// A signal may be used again, a ring may lap, code may have been loaded, or a queue has gone.
    Urgent,
}

/// A packet that a poll took.
struct Taken {
    queue: u64,
    index: u64,
    packet: Packet,
    seen_ns: u64,
    /// Its kernel was loaded at some time from this to `seen_ns`.
    sent_after_ns: u64,
}

impl Poller {
    pub fn new(owner: Owner, target: Option<Arc<Target>>, since_ns: u64) -> Self {
        let (work, names, code) = (Work::default(), Names::new(owner), Code::default());
        let (queues, ids) = (BTreeMap::new(), QueueIds::new(since_ns));
        Self {
            owner,
            target,
            work,
            names,
            code,
            queues,
            ids,
            sees_doorbells: false,
            readings: Vec::new(),
            taken: Vec::new(),
        }
    }

    /// Follows a queue from packet `first`. Those below `watched_from` were sent before we came.
    pub fn add(
        &mut self,
        id: u64,
        mut queue: Followed,
        first: u64,
        watched_from: u64,
        out: &mut Vec<Record>,
    ) {
        let (owner, ring, size) = (self.owner, Some(Address(queue.ring)), Some(queue.size));
        let record = Queue { owner, queue: id, gpu_id: queue.gpu_id, ring, size };
        let tracker = self.work.add_queue(record, first, watched_from, out);
        if first == 0 {
            tracker.unwritten_at(0, self.ids.since_ns);
        }
        queue.begin(first, self.ids.since_ns);
        self.ids.note(id);
        self.queues.insert(id, queue);
    }

    /// Reads signals, and then indexes. With `sample`, what heads each queue is a sample.
    pub fn look(&mut self, sample: Option<SampleTime>, out: &mut Vec<Record>) -> Backlog {
        let Some(target) = self.target.as_deref() else { return Backlog::Steady };
        self.readings.clear();
        for (address, packet) in self.work.due_signals() {
            if let Some(Signal { value, stamps, .. }) = target.read(address).filter(Signal::is_user)
            {
                self.readings.push(SignalReading {
                    address,
                    packet,
                    value,
                    stamps,
                    time_ns: now_ns(),
                });
            }
        }
        let mut backlog = if self.readings.is_empty() { Backlog::Steady } else { Backlog::Urgent };
        for (&id, queue) in &mut self.queues {
            let Some(tracker) = self.work.queue(id) else { continue };
            let (head, its_backlog) = queue.look(target, id, tracker);
            backlog = backlog.max(its_backlog);
            let Some(head) = head else { continue };
            tracker.unwritten_at(head.write_index, queue.looked_ns[0]);
            if let Some(sample) = sample {
                let waiting = queue.front.sampled(sample.time_ns)..head.write_index;
                queue.sampler.sample(self.owner, id, waiting, sample, out);
            }
        }
        backlog
    }

    /// Takes what no doorbell gave, and applies what [`Self::look`] saw.
    pub fn catch_up(&mut self, clocks: &impl TickConverter, out: &mut Vec<Record>) {
        let Some(target) = self.target.clone() else { return };
        let (mut taken, polled_ns) = self.take_and_check_code(&target, out);
        self.names.advance(polled_ns, out);
        for Taken { queue, index, packet, seen_ns, sent_after_ns } in taken.drain(..) {
            let Some(followed) = self.queues.get_mut(&queue) else { continue };
            let kernel = has_kernel(&packet)
                .then(|| {
                    self.names.kernel(packet.kernel_object, sent_after_ns, followed.gpu(), out)
                })
                .flatten();
            followed.has_named_kernels |= kernel.is_some();
            let sighting =
                Sighting { index, packet: Some(packet), kernel, time_ns: seen_ns, doorbell: None };
            // A doorbell that is about to ring tells more of the signal than a poll can.
            let will_ring = self.sees_doorbells
                && !followed.has_silent_doorbells
                && !Packet::is_invalid(packet.header);
            self.work.see(
                queue,
                sighting,
                (followed.is_profiled && !will_ring).then_some(None),
                clocks,
            );
        }
        taken.shrink_to(USUAL_PACKETS);
        self.taken = taken;
        for (&id, queue) in &mut self.queues {
            if let Some(tracker) = self.work.queue(id) {
                queue.tell_progress(tracker, u64::MAX);
                queue.has_silent_doorbells = tracker.has_silent_doorbells;
            }
        }
        for reading in self.readings.drain(..) {
            self.work.read_signal(&reading, clocks);
        }
    }

    /// Takes packets, and brings the names up to a time by which no further code had been loaded.
    /// Each load sends a PM4 packet through a queue of ROCr's own, which is how that is known.
    fn take_and_check_code(&mut self, target: &Target, out: &mut Vec<Record>) -> (Vec<Taken>, u64) {
        let (mut taken, mut polled_ns) = (std::mem::take(&mut self.taken), 0);
        for round in 0..MAX_ROUNDS {
            let earlier = taken.len();
            for (&id, queue) in &mut self.queues {
                let Some(tracker) = self.work.queue(id) else { continue };
                let last = taken.iter().rfind(|packet: &&Taken| packet.queue == id);
                let first = tracker.first_lacking().max(last.map_or(0, |packet| packet.index + 1));
                if round > 0 {
                    // A kernel taken now could be of code that is loaded after this last check.
                    if queue.has_named_kernels || !queue.has_load(target, id, first) {
                        continue;
                    }
                    queue.look(target, id, tracker);
                }
                queue.take(target, id, tracker, first, &mut taken);
            }
            let loads = taken[earlier..]
                .iter()
                .filter(|taken| taken.packet.kind() == PacketKind::Pm4)
                .count();
            if round > 0 && loads == 0 {
                break;
            }
            polled_ns = self.queues.values().map(|queue| queue.looked_ns[1]).max().unwrap_or(0);
            self.names.advance(polled_ns, out);
            let kernels = taken
                .iter()
                .filter(|taken| has_kernel(&taken.packet))
                .map(|taken| taken.packet.kernel_object);
            self.code.check(target, &mut self.names, kernels, loads, round > 0, polled_ns);
            if taken.is_empty() || self.code.is_hooked() {
                break;
            }
        }
        (taken, polled_ns)
    }

    /// How many packets its present queues have had.
    pub fn packets_written(&self) -> u64 {
        self.queues.values().map(Followed::written).sum()
    }

    /// Leaves a gap in the samples.
    pub fn interrupt_samples(&mut self, out: &mut Vec<Record>) {
        self.queues.values_mut().for_each(|queue| queue.sampler.interrupt(out));
    }

    /// The queues that the last look found gone.
    pub fn gone(&self) -> Vec<u64> {
        self.queues.iter().filter(|(_, queue)| queue.is_gone).map(|(&id, _)| id).collect()
    }

    pub fn end_queue(&mut self, id: u64, is_detach: bool, now_ns: u64, out: &mut Vec<Record>) {
        let Some(mut queue) = self.queues.remove(&id) else { return };
        queue.sampler.flush(out);
        if let Some(tracker) = self.work.queue(id).filter(|_| queue.front.hides_packets(now_ns)) {
            tracker.report_hidden(queue.front.index, now_ns, out);
        }
        let is_all_rung =
            self.work.queue(id).is_some_and(|tracker| self.sees_doorbells && tracker.is_all_rung());
        let is_tail_known = !queue.is_broken && (queue.is_end_seen || is_all_rung);
        let ending = if is_detach && !queue.is_gone {
            Ending::Detached
        } else {
            Ending::Gone { is_tail_known }
        };
        self.work.end_queue(id, ending, now_ns, out);
        self.ids.note_ended(id);
    }

    /// Reports queues that came and went between two searches. Probes would have seen their packets.
    pub fn report_missed_queues(&mut self, now_ns: u64, is_last: bool, out: &mut Vec<Record>) {
        if !self.sees_doorbells {
            out.extend(self.ids.missed(self.owner, now_ns, is_last));
        }
    }
}

pub fn has_kernel(packet: &Packet) -> bool {
    matches!(packet.kind(), PacketKind::Dispatch | PacketKind::ExtendedDispatch)
}
