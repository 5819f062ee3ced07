//! Under `--max-overhead`: which of a process's probes are off, and the records that say so.

use std::collections::BTreeSet;

use hsatrace_trace::{Record, gaps::CoverageKind};

use super::{Activity, Correlator, Overhead, Span};
use crate::catalog::{Tier, Trace, Traps};

#[derive(Default)]
pub struct Shedding {
    pub overhead: Overhead,
    /// The tiers that the trace says are off.
    pub shed: BTreeSet<Tier>,
    /// The process's packets and CPU time, up to the last review.
    packets: u64,
    cpu_ns: u64,
}

/// One review of what the probes cost.
pub struct Review<'a> {
    pub window: Span,
    pub trap_ns: Traps<f64>,
    pub max_percent: Option<f64>,
    pub traces: &'a BTreeSet<Trace>,
}

impl Correlator {
    /// Gives the tiers that are to be off, if that has changed.
    pub fn review(
        &mut self,
        review: &Review,
        cpu_ns: impl FnOnce() -> u64,
        out: &mut Vec<Record>,
    ) -> Option<BTreeSet<Tier>> {
        let (this, Span { start_ns, end_ns: now_ns }) = (&mut self.shedding, review.window);
        let window_ns = (now_ns - start_ns).max(1);
        let shares = this.overhead.review(window_ns, review.trap_ns);
        let percent = review.max_percent.filter(|_| !shares.is_empty() || !this.shed.is_empty())?;
        let rate = |last: &mut u64, now: u64| {
            now.saturating_sub(std::mem::replace(last, now)) as f64 / window_ns as f64
        };
        let packets = self.dispatches.queues.values().map(|queue| queue.written()).sum();
        let activity = Activity {
            packets_per_s: 1e9 * rate(&mut this.packets, packets),
            cores: rate(&mut this.cpu_ns, cpu_ns()).min(1.0),
        };
        let shed = this.overhead.govern(&shares, percent / 100.0, activity, now_ns)?;
        for &tier in shed.iter().filter(|&&tier| this.shed.insert(tier)) {
            let cause = format!(
                "the probes on {} were shed to keep the overhead under {percent}%",
                tier.name()
            );
            let record =
                |it: CoverageKind| it.record(Some(self.dispatches.owner), now_ns, false, &cause);
            out.extend(
                tier.covers(|it| review.traces.contains(it)).map(record).map(Record::Coverage),
            );
        }
        Some(shed)
    }

    /// The worker has brought the probes to this state.
    pub fn tiers_changed(
        &mut self,
        shed: &BTreeSet<Tier>,
        traces: &BTreeSet<Trace>,
        now_ns: u64,
        out: &mut Vec<Record>,
    ) {
        let off = &mut self.shedding.shed;
        self.calls.note_lost_exits(Span::at(now_ns));
        if off.union(shed).any(|&tier| matches!(tier, Tier::OtherCalls | Tier::Ioctls)) {
            self.calls.effects.note_gap(now_ns);
        }
        for &tier in off.clone().difference(shed) {
            off.remove(&tier);
            let is_whole = |trace: &Trace| off.iter().all(|it| !it.serves().contains(trace));
            let cause =
                format!("the probes on {} were restored, since the rate has fallen", tier.name());
            let record =
                |it: CoverageKind| it.record(Some(self.dispatches.owner), now_ns, true, &cause);
            let kinds = tier.covers(|it| traces.contains(it) && is_whole(it));
            out.extend(kinds.map(record).map(Record::Coverage));
        }
    }
}
