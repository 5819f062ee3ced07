//! Emits a queue's settled packets as records, and the gaps between them as losses.

use std::sync::Arc;

use hsatrace_trace::{
    Address, Barrier, Dispatch, Kernel, Loss, Packet, Record, Source, gaps::LossKind,
};
use tracer_common::aql::{self, PacketKind};

use super::{Held, LATE_DOORBELL_NS, Lost, MILLISECOND, Producer, Tracker};
use crate::correlate::BUFFER_FULL;

/// More than the largest ring. Beyond it, packets are emitted as far as they are known.
pub(super) const MAX_HELD: usize = 160_000;
/// Beyond this, those that have ended wait no longer for a late doorbell.
const MAX_HELD_FOR_DOORBELLS: usize = 30_000;
/// Time for a signal to be read, and a later packet's stamps to tighten a bound.
const AFTER_END_NS: u64 = 10 * MILLISECOND;

/// When packets are to be emitted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Horizon {
    /// All that happened before this has been seen.
    pub now_ns: u64,
    /// A packet that was seen before this, and is still held, is announced.
    pub announce_ns: u64,
    /// Whether doorbells are probed, so that a polled packet's may yet be seen.
    pub expects_doorbells: bool,
}

/// Why no more will be seen of a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// We stopped watching.
    Detached,
    /// It was destroyed, or its process ended. Its last write index may be unknown.
    Gone { is_tail_known: bool },
}

impl Tracker {
    /// Emits the packets that are settled.
    pub fn settle(&mut self, horizon: Horizon, out: &mut Vec<Record>) {
        while self.is_front_settled(horizon) {
            self.emit_front(out);
        }
        let from = self.place(self.announced_below).unwrap_or_else(|place| place);
        let is_due = |held: &&Held| held.seen_ns < horizon.announce_ns && !held.awaits_name();
        for held in self.held.range(from..).take_while(is_due) {
            out.extend(self.so_far(held).map(|record| Record::Begun(Box::new(record))));
            self.announced_below = held.index + 1;
        }
        self.report_unknown(out);
    }

    /// The record of a packet that is held, as far as it is known.
    pub fn peek(&self, index: u64) -> Option<Record> {
        self.so_far(&self.held[self.place(index).ok()?])
    }

    fn so_far(&self, held: &Held) -> Option<Record> {
        self.record(held, held.kernel.clone(), held.own.map(|own| own.producer))
    }

    fn is_front_settled(&mut self, horizon: Horizon) -> bool {
        let Some(front) = self.held.front() else { return false };
        if self.held.len() > MAX_HELD {
            return true;
        }
        if front.awaits_name() {
            return false;
        }
        let age = horizon.now_ns.saturating_sub(front.seen_ns);
        let is_placed =
            front.index < self.final_below || front.index == self.next && front.packet.is_some();
        let may_be_rung = front.own.is_none() && horizon.expects_doorbells;
        let may_tighten = may_be_rung || front.index < self.progress.stamped_below;
        front.times.has_ended_for(if may_tighten { AFTER_END_NS } else { 0 }, horizon.now_ns)
            && (age > LATE_DOORBELL_NS
                || is_placed
                    && (!may_be_rung
                        || self.held.len() > MAX_HELD_FOR_DOORBELLS
                        || self.claims.is_settled(&self.held)))
    }

    fn emit_front(&mut self, out: &mut Vec<Record>) {
        let (producer, rung_ns) = self.claims.claim_front(&self.held).unzip();
        let Some(front) = self.held.front().filter(|front| front.packet.is_some()) else {
            self.held.pop_front();
            return;
        };
        let (index, seen_ns) = (front.index, front.seen_ns);
        self.report_gap(index, Some(seen_ns), out);
        let Some(held) = self.held.front_mut() else { return };
        self.progress.raise_start(held);
        // A walk stops at a slot that the GPU is just consuming, so a poll or a later doorbell may
        // have been the first to read a packet of this doorbell's batch.
        held.submit_ns = held.submit_ns.into_iter().chain(rung_ns).min();
        (self.next, self.last_emitted_ns) = (index + 1, Some(seen_ns));
        self.has_silent_doorbells |= held.submit_ns.is_none()
            && index >= self.claims.watched_from
            && !self.claims.may_have_lost(seen_ns);
        if let Some(is_barrier) = held.is_refound_barrier() {
            let lost = if is_barrier { &mut self.lost_barriers } else { &mut self.lost_others };
            lost.accounted += u64::from(lost.accounted < lost.count);
        }
        let kernel = held.kernel.take();
        match self.record(&self.held[0], kernel, producer) {
            Some(record) => out.push(record),
            None => self.unknown_packets += u64::from(self.held[0].is(PacketKind::Unknown)),
        }
        self.held.pop_front();
    }

    /// Counts the indexes from `next` to `end` as lost.
    fn report_gap(&mut self, end: u64, end_ns: Option<u64>, out: &mut Vec<Record>) {
        let mut left = end.saturating_sub(self.next);
        if left == 0 {
            return;
        }
        self.next = end;
        let mut account = |lost: &mut Lost, is_barrier| {
            let mut count = lost.count.saturating_sub(lost.accounted);
            if count > 0 {
                let refound =
                    self.held.iter().filter(|it| it.is_refound_barrier() == Some(is_barrier));
                count = count.saturating_sub(refound.count() as u64).min(left);
            }
            (lost.accounted, left) = (lost.accounted + count, left - count);
            count
        };
        let barriers = account(&mut self.lost_barriers, true);
        account(&mut self.lost_others, false);
        let cause = if self.claims.lost_until_ns > 0 {
            BUFFER_FULL
        } else if self.is_gone && self.held.is_empty() {
            "the queue ended before they were read; some of these may have been barriers"
        } else {
            "the ring was written again before it was read; some of these may have been barriers"
        };
        for (what, count) in [(LossKind::Dispatch, left), (LossKind::Barrier, barriers)] {
            out.extend((count > 0).then(|| self.loss(what.because(cause), Some(count), end_ns)));
        }
    }

    /// Says that the slots below `end` which were never taken may have held packets.
    pub fn report_hidden(&mut self, end: u64, now_ns: u64, out: &mut Vec<Record>) {
        if self.claims.watched_from < end && self.lacks(end - 1) {
            let cause = "the read index had not passed the last slots, so they could not be told from unpublished ones";
            out.push(self.loss(LossKind::Dispatch.because(cause), None, Some(now_ns)));
        }
    }

    fn report_unknown(&mut self, out: &mut Vec<Record>) {
        let count = std::mem::take(&mut self.unknown_packets);
        let cause = "packets of a type that hsatrace does not know";
        out.extend(
            (count > 0).then(|| self.loss(LossKind::Packet.because(cause), Some(count), None)),
        );
    }

    fn loss(&self, loss: Loss, count: Option<u64>, end_ns: Option<u64>) -> Record {
        let start_ns = self.last_emitted_ns.filter(|&start| end_ns.is_some_and(|end| start <= end));
        let (owner, queue) = (Some(self.owner), Some(self.id));
        Record::Loss(Loss { owner, queue, start_ns, end_ns, count, ..loss })
    }

    /// Emits all that is held, and counts what is missing.
    pub fn end(mut self, ending: Ending, now_ns: u64, out: &mut Vec<Record>) {
        self.is_gone = ending != Ending::Detached;
        self.claims.is_cut_short = !self.is_gone;
        self.published_below = self.published_below.max(self.progress.read_index);
        while let Some(front) = self.held.front() {
            // A slot that was reserved and never published is no loss.
            self.report_gap(front.index.min(self.published_below), Some(now_ns), out);
            self.next = self.next.max(self.held.front().map_or(0, |front| front.index));
            self.published_below = self.published_below.max(self.next + 1);
            self.emit_front(out);
        }
        self.report_gap(self.published_below, Some(now_ns), out);
        self.report_unknown(out);
        if ending == (Ending::Gone { is_tail_known: false }) {
            out.push(self.loss(LossKind::queue_tail(), None, Some(now_ns)));
        }
    }

    #[inline(always)]
    fn record(
        &self,
        held: &Held,
        kernel: Option<Arc<Kernel>>,
        producer: Option<Producer>,
    ) -> Option<Record> {
        let body = held.packet.as_ref()?;
        let mut packet = Packet {
            owner: self.owner,
            tid: producer.map(|producer| producer.tid),
            gpu_id: self.gpu_id,
            queue: self.id,
            index: held.index,
            stream: producer.and_then(|producer| producer.stream).map(Address),
            correlation: producer.and_then(|producer| producer.correlation),
            source: if held.submit_ns.is_some() || held.is_walked {
                Source::Probe
            } else {
                Source::Poll
            },
            recovered: aql::Packet::is_invalid(body.header),
            submit_ns: held.submit_ns,
            ..Packet::default()
        };
        held.times.fill(&mut packet, producer.and_then(|producer| producer.called_ns));
        match body.kind() {
            PacketKind::Dispatch | PacketKind::ExtendedDispatch => {
                Some(Record::Dispatch(Dispatch {
                    packet,
                    kernel,
                    grid: body.grid_items(),
                    workgroup: Some(body.workgroup.map(u32::from)),
                    lds_bytes: Some(body.lds_bytes),
                    scratch_bytes: Some(body.scratch_bytes),
                }))
            }
            PacketKind::Barrier | PacketKind::BarrierValue => Some(Record::Barrier(Barrier {
                packet,
                waits_on: body.waits_on().map(Address).collect(),
            })),
            PacketKind::Pm4 | PacketKind::Unknown => None,
        }
    }
}

impl Held {
    fn is(&self, kind: PacketKind) -> bool {
        self.packet.as_ref().is_some_and(|packet| packet.kind() == kind)
    }

    pub(super) fn awaits_name(&self) -> bool {
        self.awaited_names > 0 && self.kernel.is_none()
    }

    /// For a packet that is no dispatch, and whose walk was lost: whether it is a barrier.
    fn is_refound_barrier(&self) -> Option<bool> {
        self.packet.filter(|it| !self.is_walked && !it.has_kernel()).map(|it| it.is_barrier())
    }
}
