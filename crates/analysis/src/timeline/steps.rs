//! A process's steps, and which of them are steady.

use super::cadence::Anchor;
use crate::{tally::median, windows::Windows};

/// A step this many times the median is a pause, unless such steps are common.
const PAUSE: f64 = 10.0;
/// First steps this many times the median are warm-up.
const WARM_UP: f64 = 2.0;
/// How many step times a report gives at most.
const MAX_POINTS: usize = 2000;

/// Collects the starts of steps. Of very many, it keeps every `stride`th.
pub struct Starts {
    pub anchor: Anchor,
    stride: u64,
    seen: u64,
    times: Vec<u64>,
}

impl Starts {
    pub fn new(anchor: Anchor, expected: u64, room: u64) -> Self {
        Self { anchor, stride: expected.div_ceil(room).max(1), seen: 0, times: Vec::new() }
    }

    pub fn saw(&mut self, time: u64) {
        if self.seen.is_multiple_of(self.stride) {
            self.times.push(time);
        }
        self.seen += 1;
    }

    pub fn into_steps(self, blind: &Windows) -> Option<Steps> {
        let stride = self.stride as f64;
        let all: Vec<_> = self.times.windows(2).map(|pair| (pair[0], pair[1])).collect();
        let length = |&(start, end): &(u64, u64)| (end - start) as f64;
        let mean =
            |steps: &[(u64, u64)]| steps.iter().map(length).sum::<f64>() / steps.len() as f64;
        // Steps shorter than the time between two polls seem to take no time, or all of it.
        let typical = |steps: &[(u64, u64)]| {
            let is_resolved =
                steps.iter().filter(|step| step.0 == step.1).count() * 10 <= steps.len();
            if is_resolved { median(steps.iter().map(length)) } else { Some(mean(steps)) }
        };
        let usual = typical(&all)?;
        let is_pause = |step: &(u64, u64)| length(step) > PAUSE * usual;
        let warm = all.iter().position(|step| length(step) <= WARM_UP * usual)?;
        let pauses = all[warm..].iter().filter(|step| is_pause(step)).count();
        let pauses_are_rare = pauses <= 2.max(all.len() / 100);
        let is_steady = |step: &(u64, u64)| {
            !(pauses_are_rare && is_pause(step)) && blind.overlap(step.0, step.1) == 0
        };
        let steady: Vec<_> = all[warm..].iter().copied().filter(is_steady).collect();
        let median_ns =
            typical(&steady).filter(|&median| median > 0.0 && steady.len() >= 2)? / stride;
        let (mean_ns, spans) = (mean(&steady), steady.len() as f64);
        let squares: f64 = steady.iter().map(|step| (length(step) - mean_ns).powi(2)).sum();
        let point = |steps: &[(u64, u64)]| (steps[0].0, (mean(steps) / stride) as u64);
        Some(Steps {
            anchor: self.anchor,
            count: self.seen,
            steady_count: spans * stride,
            median_ns,
            mean_variance: squares / (spans - 1.0) / spans / stride.powi(2),
            points: all.chunks(all.len().div_ceil(MAX_POINTS)).map(point).collect(),
            steady_spans: steady.iter().filter(|step| step.0 < step.1).count() as f64,
            steady: steady.into_iter().collect(),
            starts: self.times,
        })
    }
}

pub struct Steps {
    pub anchor: Anchor,
    pub count: u64,
    pub steady_count: f64,
    pub median_ns: f64,
    /// The variance of the mean steady step.
    pub mean_variance: f64,
    /// When steps began, and how long they took.
    pub points: Vec<(u64, u64)>,
    pub steady: Windows,
    /// How many values [`Steps::span_at`] has in the steady time.
    pub steady_spans: f64,
    starts: Vec<u64>,
}

impl Steps {
    /// A number for the step, or stride of steps, that holds this time.
    pub fn span_at(&self, time: u64) -> usize {
        self.starts.partition_point(|&start| start <= time)
    }
}
