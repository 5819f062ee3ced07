//! What one process's samples and packets say of one GPU: busy time, hangs, and whether the end of
//! a queue may have hidden packets. No I/O.

use hsatrace_trace::QueueSample;
use rustc_hash::FxHashMap;

use super::spans::Spans;

/// Samples of different queues arrive out of order, but not by this many spells of work.
const MAX_SPELLS: usize = 256;
/// Packets that were seen to end this close together were seen by one poll.
const SAME_POLL_NS: u64 = 1_000_000;
/// A busy machine can keep a program from its next launch for nearly this long.
const MIN_REST_NS: u64 = 200_000_000;

#[derive(Default)]
pub struct Activity {
    queues: FxHashMap<u64, Pulse>,
    /// The latest times in which some queue had work, and those in which some queue was sampled.
    spells: [Spans; 2],
    /// When a packet was last seen to have retired.
    retired_ns: u64,
}

#[derive(Default)]
struct Pulse {
    /// The oldest unfinished packet, and since when it has been.
    head: Option<(u64, u64)>,
    sampled_ns: u64,
    worked_ns: Option<u64>,
    /// About the longest of its last few pauses.
    pause_ns: u64,
}

/// Work is pending, and none of it retires.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stall {
    pub queue: u64,
    pub index: u64,
    pub length_ns: u64,
}

impl Activity {
    /// Gives how much busy time and sampled time this adds. Queues that work at once count once.
    pub fn sample(&mut self, run: &QueueSample) -> (u64, u64) {
        let pulse = self.queues.entry(run.queue).or_default();
        pulse.sampled_ns = run.end_ns;
        if pulse.head.map(|head| head.0) != run.index {
            if pulse.head.is_some() {
                self.retired_ns = self.retired_ns.max(run.start_ns);
            }
            pulse.head = run.index.map(|index| (index, run.start_ns));
        }
        let [busy, sampled] = &mut self.spells;
        let cover = |spells: &mut Spans| {
            spells.keep_last(MAX_SPELLS);
            spells.cover(run.start_ns, run.end_ns)
        };
        (if run.index.is_some() { cover(busy) } else { 0 }, cover(sampled))
    }

    /// A packet has retired, by `end_ns` if that is known.
    pub fn retire(&mut self, queue: u64, end_ns: Option<u64>) {
        let pulse = self.queues.entry(queue).or_default();
        let time_ns = end_ns.unwrap_or(pulse.sampled_ns);
        let pause_ns = pulse.worked_ns.map_or(0, |last_ns| time_ns.saturating_sub(last_ns));
        if pause_ns > SAME_POLL_NS {
            pulse.pause_ns = pause_ns.max(pulse.pause_ns / 2);
        }
        pulse.worked_ns = pulse.worked_ns.max(Some(time_ns));
        self.retired_ns = self.retired_ns.max(end_ns.unwrap_or(0));
    }

    /// Forgets a queue that had ended by `end_ns`. Gives whether it had come to rest: it was seen empty
    /// for much longer than it used to pause, and than it then went unseen. If not, it may well have
    /// had packets after the last poll.
    pub fn end_queue(&mut self, queue: u64, end_ns: u64) -> bool {
        self.queues.remove(&queue).is_some_and(|pulse| {
            let unseen_ns = end_ns.saturating_sub(pulse.sampled_ns);
            let rest_ns = (2 * pulse.pause_ns).max(unseen_ns).max(MIN_REST_NS);
            let rests = |worked_ns| pulse.sampled_ns > worked_ns + rest_ns;
            pulse.head.is_none() && pulse.worked_ns.is_none_or(rests)
        })
    }

    /// Forgets the queues that are no longer sampled. A probed one ends without a word.
    pub fn forget_before(&mut self, time_ns: u64) {
        self.queues
            .retain(|_, pulse| pulse.sampled_ns.max(pulse.worked_ns.unwrap_or(0)) >= time_ns);
    }

    /// The queue that has waited longest, among those sampled since `fresh_ns`. Its wait counts only
    /// from when any queue last retired a packet.
    pub fn stall(&self, fresh_ns: u64) -> Option<Stall> {
        let fresh = self.queues.iter().filter(|(_, pulse)| pulse.sampled_ns >= fresh_ns);
        let waiting =
            fresh.filter_map(|(&queue, pulse)| Some((pulse.head?, queue, pulse.sampled_ns)));
        let ((index, since_ns), queue, sampled_ns) = waiting.min_by_key(|(head, ..)| head.1)?;
        let length_ns = sampled_ns.saturating_sub(since_ns.max(self.retired_ns));
        Some(Stall { queue, index, length_ns })
    }
}

#[cfg(test)]
mod tests {
    use hsatrace_trace::testing::cases;

    use super::*;

    const MS: u64 = 1_000_000;

    fn run(queue: u64, start: u64, end: u64, index: Option<u64>) -> QueueSample {
        QueueSample { queue, start_ns: start * MS, end_ns: end * MS, index, ..Default::default() }
    }

    #[test]
    fn property_busy_time_is_the_union_of_the_runs() {
        for seed in cases(200) {
            let (mut random, mut activity) = (fastrand::Rng::with_seed(seed), Activity::default());
            let (mut is_busy, mut busy_ns) = ([false; 220], 0);
            for queue in 0..random.u64(..40) {
                let (start, length) = (random.usize(..200), random.usize(..20));
                is_busy[start..start + length].fill(true);
                busy_ns +=
                    activity.sample(&run(queue, start as u64, (start + length) as u64, Some(0))).0;
            }
            assert_eq!(
                busy_ns / MS,
                is_busy.iter().filter(|&&is| is).count() as u64,
                "seed {seed}"
            );
        }
    }

    #[test]
    fn a_wait_is_no_stall_while_another_queue_moves() {
        let mut activity = Activity::default();
        activity.sample(&run(1, 0, 900, Some(5)));
        assert_eq!(activity.stall(0), Some(Stall { queue: 1, index: 5, length_ns: 900 * MS }));
        activity.retire(2, Some(800 * MS));
        assert_eq!(activity.stall(0).unwrap().length_ns, 100 * MS);
        activity.sample(&run(1, 900, 950, None));
        assert_eq!(activity.stall(0), None);
    }

    #[test]
    fn a_queue_is_at_rest_only_after_longer_than_its_own_pauses() {
        let rests = |(last_sample, end): (u64, u64)| {
            let mut activity = Activity::default();
            [0, 500, 1000].into_iter().for_each(|time| activity.retire(1, Some(time * MS)));
            activity.sample(&run(1, 1000, last_sample, None));
            activity.end_queue(1, end * MS)
        };
        let ends = [(1020, 1040), (1490, 1510), (2100, 2120), (2100, 9000)];
        assert_eq!(ends.map(rests), [false, false, true, false]);
    }
}
