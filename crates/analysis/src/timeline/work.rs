//! What an event means to the occupancy of its GPU.

use super::{
    host::Host,
    occupancy::{Activity, Blame, Gap, Longest, Occupancy},
};
use crate::{
    Analysis, Basis,
    collect::{calls::Role, queues::LAUNCH_LATENCY_NS},
    spill::Event,
};

/// From this length on, a gap is charged to what the host was in.
const BLAMED_NS: u64 = 500_000;

#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub event: &'a Event,
    pub activity: Activity,
    /// The kernel that waits.
    pub kernel: Option<usize>,
    /// The share of its time for which a sampled kernel ran, after its wait to be fetched.
    pub running: f64,
}

impl Work<'_> {
    /// The time for which it holds the GPU, unless it does not count. `last_ns` is the end of the
    /// GPU's last kernel.
    #[inline]
    pub fn time(&self, occupancy: &Occupancy, last_ns: u64) -> Option<(u64, u64)> {
        let Event { start, end, kind, .. } = *self.event;
        let between_kernels =
            || (occupancy.extent.is_some() && start < last_ns).then(|| (start, end.min(last_ns)));
        match (kind, occupancy.basis) {
            (Event::MEASURED, Some(Basis::Measured)) => Some((start, end)),
            // It is too short for a sample, but shows that the host was at work.
            (Event::MEASURED | Event::UNMEASURED, _) => Some((start, start)),
            (Event::SAMPLED, Some(Basis::Sampled)) => Some((start, end)),
            (Event::BLOCKED | Event::UNSAMPLED, Some(Basis::Sampled)) => between_kernels(),
            (Event::QUEUED, Some(Basis::Measured)) | (Event::COPY, Some(_)) => between_kernels(),
            _ => None,
        }
    }

    /// Counts the gap before it, and gives that if it is long enough to charge.
    #[inline]
    pub fn end_gap(
        &self,
        time: (u64, u64),
        line: Option<u32>,
        occupancy: &mut Occupancy,
        host: &Host,
        analysis: &Analysis,
    ) -> Option<(Blame, (u64, u64))> {
        let is_stamped =
            self.event.kind == Event::MEASURED && occupancy.basis == Some(Basis::Measured);
        let launched_ns =
            self.event.launched_ns().filter(|_| is_stamped || self.event.kind == Event::COPY);
        occupancy.knows_queues |= is_stamped && launched_ns.is_some();
        // A wait to be fetched is a part of the gap before, as it is for a measured kernel.
        let (start, mut end) = occupancy.work((self.started(time), time.1), &host.periods)?;
        if let Some(given) =
            launched_ns.filter(|&ns| ns <= start || end.saturating_sub(ns) > LAUNCH_LATENCY_NS)
        {
            let kernel = is_stamped.then(|| analysis.queues.sites[self.event.id as usize].kernel);
            occupancy.fill(
                Activity::Waiting,
                (given.max(start), end),
                Longest { kernel, ..Longest::default() },
                &host.periods,
            );
            end = Some(given).filter(|&given| given > start)?;
        }
        let is_long = end - start >= BLAMED_NS;
        let blame = if is_long { host.blame((start, end)) } else { Blame::default() };
        let gap = Gap { start, ns: end - start, blame, line };
        match blame.function.map(|id| analysis.calls.functions[id as usize].role) {
            // Its copy has no stamps to say how long it ran.
            Some(Role::Copy) if !analysis.memory.measures_copies() => occupancy.fill(
                Activity::Copy,
                (start, end),
                Longest { gap, kernel: None },
                &host.periods,
            ),
            _ => occupancy.starve(gap, &host.periods),
        }
        is_long.then_some((blame, (start, end)))
    }

    #[inline]
    pub fn add(&self, time: (u64, u64), occupancy: &mut Occupancy, Host { periods, .. }: &Host) {
        let Event { kind, start, detail, .. } = *self.event;
        match kind {
            Event::UNSAMPLED => occupancy.skip(time, periods),
            // A barrier is often seen once, on its way through the queue.
            Event::BLOCKED if detail < 2 => {}
            Event::BLOCKED | Event::QUEUED | Event::COPY => {
                let cause = Longest { kernel: self.kernel, ..Longest::default() };
                occupancy.fill(self.activity, time, cause, periods);
            }
            _ => {
                occupancy.kernel(time, periods);
                if time.0 < time.1 {
                    occupancy.cover(self.activity, (self.started(time), time.1), periods);
                }
                if kind != Event::SAMPLED && self.event.has_run() {
                    occupancy.whole.dispatches += u64::from(!periods.blind.contains(start));
                    occupancy.steady.dispatches += u64::from(periods.steady.contains(start));
                }
            }
        }
    }

    #[inline]
    fn started(&self, (start, end): (u64, u64)) -> u64 {
        start.saturating_add(((end - start) as f64 * (1.0 - self.running)) as u64).min(end)
    }
}
