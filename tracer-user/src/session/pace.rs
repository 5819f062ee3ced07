//! When the collector next polls, and whether that poll is a sample.

use super::{Config, Trace};
use crate::{
    correlate::MILLISECOND,
    poll::{Backlog, Poller, SampleTime},
};

const MICROSECOND: u64 = 1000;

const SHORTEST_NS: u64 = 50 * MICROSECOND;
/// Without sampling, polls only bound times and recover packets.
const UNSAMPLED_NS: u64 = 10 * MILLISECOND;
/// Polls slow down to this as queues stay idle. A sample stands for the period before it,
/// so the first busy one overstates by at most a hundredth of the idle time before it.
const IDLE_NS: u64 = 5 * MILLISECOND;
const WHOLE_MACHINE_IDLE_NS: u64 = 100 * MILLISECOND;
const IDLE_SHARE: u64 = 100;
/// With no queue to follow and no ring to drain.
const ASLEEP_NS: u64 = 250 * MILLISECOND;
/// Samples further apart than this, and than a few periods, do not stand for the time between.
const STALL_NS: u64 = 250 * MILLISECOND;

/// A wake-up is most of what a sample costs, and taking packets the rest. So while they keep
/// coming, they are taken this often.
const DEFERRED_NS: u64 = 8 * MILLISECOND;

pub struct Pacer {
    /// `None` if queues are not sampled.
    sample_period_ns: Option<u64>,
    /// `None` if there is no ring to drain.
    drain_period_ns: Option<u64>,
    /// Only some processes are probed, if any, and idle ones are to cost nearly nothing.
    is_whole_machine: bool,
    next_sample_ns: u64,
    pub last_sample_ns: u64,
    pub next_poll_ns: u64,
    /// Until then, a growing backlog may wait.
    deferred_until_ns: u64,
    /// How long a ring may go untaken.
    longest_wait_ns: u64,
    random: fastrand::Rng,
}

impl Pacer {
    pub fn new(config: &Config, has_ring: bool) -> Self {
        let sample_period_ns = 1_000_000_000u64
            .checked_div(config.sample_rate.into())
            .filter(|_| config.has(Trace::Dispatch));
        // A thread can fill about 100 bytes of the ring in a microsecond.
        let drain_period_ns =
            has_ring.then(|| config.buffer_bytes.clamp(100 * MICROSECOND, 10 * MILLISECOND));
        Self {
            sample_period_ns,
            drain_period_ns,
            is_whole_machine: config.policy.is_some(),
            next_sample_ns: 0,
            last_sample_ns: 0,
            next_poll_ns: 0,
            deferred_until_ns: 0,
            longest_wait_ns: 0,
            random: fastrand::Rng::new(),
        }
    }

    /// `None` if a poll at this time is no sample.
    pub fn sample_at(&self, time_ns: u64) -> Option<SampleTime> {
        let late_ns = self.sample_period_ns.and(time_ns.checked_sub(self.next_sample_ns))?;
        Some(SampleTime { time_ns, late_ns })
    }

    /// Whether a sample at this time comes far too late.
    pub fn has_stalled(&self, now_ns: u64) -> bool {
        self.last_sample_ns > 0 && now_ns > self.next_sample_ns + STALL_NS
    }

    /// Whether a poll that found this may leave its packets to a later one.
    pub fn may_defer(&self, backlog: Backlog, now_ns: u64) -> bool {
        backlog == Backlog::Growing && now_ns < self.deferred_until_ns
    }

    /// The first packets after a pause of every queue are taken at once, since they may be their queue's last.
    pub fn caught_up(&mut self, backlog: Backlog, now_ns: u64) {
        let wait_ns = if backlog == Backlog::Steady { 0 } else { self.longest_wait_ns / 2 };
        self.deferred_until_ns = now_ns + wait_ns.min(DEFERRED_NS);
    }

    /// Plans the next poll, after one that began at `now_ns`.
    pub fn plan<'a>(&mut self, now_ns: u64, pollers: impl Iterator<Item = &'a Poller>) {
        let (mut active_ns, mut longest_wait_ns) = (None, u64::MAX);
        let mut is_ring_fed = !self.is_whole_machine;
        for poller in pollers {
            is_ring_fed |= poller.sees_doorbells;
            for queue in poller.queues.values() {
                active_ns = active_ns.max(Some(queue.active_ns));
                if !poller.sees_doorbells || queue.has_silent_doorbells {
                    longest_wait_ns = longest_wait_ns.min(queue.longest_wait_ns());
                }
            }
        }
        let base_ns = self.sample_period_ns.unwrap_or(UNSAMPLED_NS);
        let idle_ns = if self.is_whole_machine { WHOLE_MACHINE_IDLE_NS } else { IDLE_NS };
        let period_ns = active_ns
            .map_or(ASLEEP_NS, |active_ns| {
                (now_ns.saturating_sub(active_ns) / IDLE_SHARE).min(idle_ns)
            })
            .max(base_ns);
        if self.sample_at(now_ns).is_some() || self.next_sample_ns > now_ns + 2 * period_ns {
            // Jitter keeps the samples from falling into step with the program's own rhythm.
            self.next_sample_ns = now_ns + period_ns / 2 + self.random.u64(..=period_ns);
        }
        let due_ns =
            if self.sample_period_ns.is_some() { self.next_sample_ns } else { now_ns + period_ns };
        let wait_ns = longest_wait_ns
            .min(self.drain_period_ns.filter(|_| is_ring_fed).unwrap_or(ASLEEP_NS))
            .max(SHORTEST_NS);
        (self.next_poll_ns, self.longest_wait_ns) = (due_ns.min(now_ns + wait_ns), wait_ns);
    }
}
