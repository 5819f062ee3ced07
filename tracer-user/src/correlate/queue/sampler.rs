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
        let Some(mut start_ns) = self.last_ns.replace(time_ns) else { return };
        let pending = waiting.end - waiting.start;
        let index = (pending > 0).then_some(waiting.start);
        // A sampler that waits for a core gets it as the launching thread goes to sleep, just after
        // a launch. So a late sample's delay goes to the sample before, which it did not bias.
        if self.run.is_none_or(|run| run.index != index) {
            start_ns = time_ns.min(start_ns + late_ns);
            self.run.iter_mut().for_each(|run| run.end_ns = start_ns);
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

    #[test]
    fn the_delay_of_a_late_sample_goes_to_the_run_before_it() {
        let (mut sampler, mut out) = (Sampler::default(), Vec::new());
        for (time_ns, late_ns, waiting) in
            [(0, 0, 0..0), (10, 3, 0..0), (70, 50, 0..1), (100, 20, 0..1), (110, 0, 1..1)]
        {
            sampler.sample(Owner::default(), 1, waiting, SampleTime { time_ns, late_ns }, &mut out);
        }
        sampler.flush(&mut out);
        let runs = out.iter().map(|record| match record {
            Record::QueueSample(run) => (run.index, run.start_ns..run.end_ns, run.samples),
            other => panic!("{other:?}"),
        });
        let expected = [(None, 3..60, 1), (Some(0), 60..100, 2), (None, 100..110, 1)];
        assert_eq!(Vec::from_iter(runs), expected);
    }
}
