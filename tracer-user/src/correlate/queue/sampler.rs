//! Samples which packet heads a queue, as a CPU profiler does with functions.

use std::ops::Range;

use hsatrace_trace::{Owner, QueueSample, Record};

/// A run is emitted after this long, so that a hang shows in a live view and survives a crash.
const MAX_RUN_NS: u64 = 250_000_000;

/// When a sample is taken.
#[derive(Clone, Copy, Debug)]
pub struct SampleTime {
    pub time_ns: u64,
    /// How long after it was due.
    pub late_ns: u64,
}

#[derive(Default)]
pub struct Sampler {
    run: Option<QueueSample>,
    last_ns: Option<u64>,
    /// The packet at the head for the last sample, or the next to come if the queue was idle.
    front: u64,
}

impl Sampler {
    pub fn sample(
        &mut self,
        owner: Owner,
        queue: u64,
        waiting: Range<u64>,
        SampleTime { time_ns, late_ns }: SampleTime,
        out: &mut Vec<Record>,
    ) {
        let has_moved = std::mem::replace(&mut self.front, waiting.start) != waiting.start;
        let Some(mut start_ns) = self.last_ns.replace(time_ns) else { return };
        let pending = waiting.end - waiting.start;
        let index = (pending > 0).then_some(waiting.start);
        // A sampler that waits for a core gets it as the launching thread goes to sleep, just after
        // a launch. So a late sample does not stand for its delay.
        if has_moved || self.run.is_none_or(|run| run.index != index) {
            let delay = start_ns..time_ns.min(start_ns + late_ns);
            start_ns = delay.end;
            self.add_delay(delay, time_ns - start_ns, out);
        }
        if self.run.is_some_and(|run| run.index != index || start_ns - run.start_ns >= MAX_RUN_NS) {
            self.flush(out);
        }
        let run = self.run.get_or_insert(QueueSample {
            owner,
            queue,
            start_ns,
            index,
            ..QueueSample::default()
        });
        (run.end_ns, run.samples, run.pending) = (time_ns, run.samples + 1, pending);
    }

    /// A delay goes to the run before it, unless it is longer than a sample stands for.
    fn add_delay(&mut self, delay: Range<u64>, sample_ns: u64, out: &mut Vec<Record>) {
        let Some(run) = &mut self.run else { return };
        let Range { start: start_ns, end: end_ns } = delay;
        if end_ns - start_ns <= sample_ns {
            return run.end_ns = end_ns;
        }
        let unsampled = QueueSample { start_ns, end_ns, samples: 0, ..*run };
        self.flush(out);
        out.push(Record::QueueSample(unsampled));
    }

    pub fn flush(&mut self, out: &mut Vec<Record>) {
        out.extend(self.run.take().map(Record::QueueSample));
    }

    /// Leaves a gap, since one sample cannot stand for a long time in which there were none.
    pub fn interrupt(&mut self, out: &mut Vec<Record>) {
        self.flush(out);
        self.last_ns = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs(samples: &[(u64, u64, Range<u64>)]) -> Vec<(Option<u64>, Range<u64>, u32)> {
        let (mut sampler, mut out) = (Sampler::default(), Vec::new());
        for (time_ns, late_ns, waiting) in samples.iter().cloned() {
            sampler.sample(Owner::default(), 1, waiting, SampleTime { time_ns, late_ns }, &mut out);
        }
        sampler.flush(&mut out);
        let runs = out.iter().map(|record| match record {
            Record::QueueSample(run) => (run.index, run.start_ns..run.end_ns, run.samples),
            other => panic!("{other:?}"),
        });
        runs.collect()
    }

    #[test]
    fn a_short_delay_goes_to_the_run_before_it_and_so_does_any_within_a_packet() {
        assert_eq!(
            runs(&[(0, 0, 0..0), (10, 3, 0..0), (25, 5, 0..1), (100, 65, 0..1), (110, 0, 1..1)]),
            [(None, 3..15, 1), (Some(0), 15..100, 2), (None, 100..110, 1)]
        );
    }

    #[test]
    fn a_long_delay_in_which_the_queue_moved_is_a_run_of_no_samples() {
        let start = [(0, 0, 0..0), (10, 0, 0..0)];
        for (waiting, index) in [(4..5, Some(4)), (5..5, None)] {
            assert_eq!(
                runs(&[&start[..], &[(70, 50, waiting)]].concat()),
                [(None, 0..10, 1), (None, 10..60, 0), (index, 60..70, 1)]
            );
        }
    }
}
