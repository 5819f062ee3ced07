//! Reads who holds each GPU's memory: with the gauges, and sooner when that may have changed.

use std::time::Instant;

use hsatrace_trace::Record;

use super::{Event, Urgency, health::Watch};
use crate::host::usage;

/// How many times as long as a reading the rest after it is, if the next is urgent and if not.
const RESTS: (u32, u32) = (10, 500);

#[derive(Default)]
pub struct Accounts {
    wanted: Option<Urgency>,
    /// When the last reading began and ended.
    last: Option<(Instant, Instant)>,
    /// The GPUs that it found holders on, or `None` before the first.
    held: Option<Vec<u32>>,
}

impl Accounts {
    pub fn want(&mut self, urgency: Urgency) {
        self.wanted = self.wanted.max(Some(urgency));
    }

    /// When the next reading is due, if one is wanted.
    pub fn due_at(&self) -> Option<Instant> {
        let rest = if self.wanted? == Urgency::Now { RESTS.0 } else { RESTS.1 };
        Some(self.last.map_or_else(Instant::now, |(began, ended)| ended + (ended - began) * rest))
    }

    pub fn read_if_due(&mut self, watch: &Watch) {
        if self.due_at().is_none_or(|at| at > Instant::now()) {
            return;
        }
        let began = Instant::now();
        let samples = usage::holders(watch.root, watch.gpus.iter().filter_map(|gpu| gpu.gpu_id));
        (self.wanted, self.last) = (None, Some((began, Instant::now())));
        let Some(samples) = samples else { return };
        let held = samples.iter().filter(|it| !it.holders.is_empty()).map(|it| it.gpu_id).collect();
        let before = self.held.replace(held);
        for sample in samples {
            // A GPU that nobody uses is told of once.
            if !sample.holders.is_empty()
                || before.as_ref().is_none_or(|it| it.contains(&sample.gpu_id))
            {
                (watch.options.send)(Event::Record(Record::VramSample(sample)));
            }
        }
    }
}
