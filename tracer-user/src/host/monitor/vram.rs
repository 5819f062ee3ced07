//! Reads who holds each GPU's memory: with the gauges, and sooner when that may have changed.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use hsatrace_trace::{Agent, Record};

use super::{Event, Options, Urgency};
use crate::host::{clock::thread_time, usage};

/// How many times a reading's CPU time the rest after it is, if the next is urgent and if not.
const RESTS: (u32, u32) = (10, 500);
/// A program may try a failed allocation again in a loop.
const BETWEEN_URGENT: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Accounts {
    wanted: Option<Urgency>,
    /// When the next reading may be, if it is urgent and if not.
    next: Option<(Instant, Instant)>,
    /// The GPUs that it found holders on, or `None` before the first.
    held: Option<Vec<u32>>,
}

impl Accounts {
    pub fn want(&mut self, urgency: Urgency) {
        self.wanted = self.wanted.max(Some(urgency));
    }

    /// When the next reading is due, if one is wanted.
    pub fn due_at(&self) -> Option<Instant> {
        let (wanted, (urgent, other)) =
            (self.wanted?, self.next.unwrap_or((Instant::now(), Instant::now())));
        Some(if wanted == Urgency::Now { urgent } else { other })
    }

    pub fn read_if_due(&mut self, root: &Path, gpus: &[Agent], options: &Options) {
        if self.due_at().is_none_or(|at| at > Instant::now()) {
            return;
        }
        let began = thread_time();
        let samples = usage::holders(root, gpus.iter().filter_map(|gpu| gpu.gpu_id));
        let (cost, now) = (thread_time() - began, Instant::now());
        let least =
            if self.wanted.take() == Some(Urgency::Now) { BETWEEN_URGENT } else { Duration::ZERO };
        self.next = Some((now + least.max(cost * RESTS.0), now + least.max(cost * RESTS.1)));
        let Some(samples) = samples else { return };
        let held = samples.iter().filter(|it| !it.holders.is_empty()).map(|it| it.gpu_id).collect();
        let before = self.held.replace(held);
        for sample in samples {
            // A GPU that nobody uses is told of once.
            if !sample.holders.is_empty()
                || before.as_ref().is_none_or(|it| it.contains(&sample.gpu_id))
            {
                (options.send)(Event::Record(Record::VramSample(sample)));
            }
        }
    }
}
