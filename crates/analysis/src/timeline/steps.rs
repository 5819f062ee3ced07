//! A process's steps, and which of them are steady.

use super::cadence::Anchor;
use crate::{spill::Event, tally::median, windows::Windows};

/// A step this many times the median is a pause, unless such steps are common.
const PAUSE: f64 = 10.0;
/// First steps this many times the median are warm-up.
const WARM_UP: f64 = 2.0;
/// How many step times a report gives at most.
const MAX_POINTS: usize = 2000;
/// The steps are cut into this many batches, whose means show how the pace drifts.
const BATCHES: usize = 6;
/// A step that came only once is taken to vary by this share.
const LONE_STEP_SPREAD: f64 = 0.03;

/// Collects the starts of steps. Of very many, it keeps every `stride`th.
pub struct Starts {
    pub anchor: Anchor,
    stride: u64,
    /// How often the anchor came, and how often it does in a step.
    seen: u64,
    every: u64,
    times: Vec<u64>,
    /// The end of the last range, if that is a whole step's.
    end: Option<u64>,
    /// The host runs ahead of its GPU. For each start of a range and then for `end`, this is when
    /// the kernels had ended that were launched before it, and after the one before.
    done: Vec<u64>,
    done_at_end: u64,
    /// From the first kernel's start to the last one's end.
    kernels: Option<(u64, u64)>,
}

impl Starts {
    pub fn new(anchor: Anchor, expected: u64, room: u64) -> Self {
        let every = if let Anchor::Site { every, .. } = anchor { every } else { 1 };
        let (stride, (times, end, done, kernels)) =
            (expected.div_ceil(room).max(1), Default::default());
        Self { anchor, stride, seen: 0, every, times, end, done, done_at_end: 0, kernels }
    }

    fn saw(&mut self, time: u64) {
        if self.seen.is_multiple_of(self.stride * self.every) {
            self.times.push(time);
        }
        self.seen += 1;
    }

    pub fn marker(&mut self, range: &Event) {
        if let Anchor::Markers { ids, is_whole } = &self.anchor
            && range.has(Event::BEGUN)
            && ids.binary_search(&(range.id as usize)).is_ok()
        {
            self.end = (*is_whole && range.has(Event::ENDED)).then_some(range.end);
            self.saw(range.start);
        }
    }

    /// Takes a kernel of the busiest queue.
    #[inline]
    pub fn kernel(&mut self, event: &Event) {
        // An instant must fall inside its step.
        let end = event.end.saturating_add(u64::from(event.kind == Event::UNMEASURED));
        let (_, last) = self.kernels.get_or_insert((event.start, end));
        *last = end.max(*last);
        match self.anchor {
            Anchor::Site { id, .. } if id == event.id as usize => self.saw(event.start),
            Anchor::Site { .. } => {}
            Anchor::Markers { .. } => {
                let launched = event.launched_ns().unwrap_or(event.start);
                let next = match self.times.last() {
                    Some(&last) if last <= launched => self.times.len(),
                    _ => self.times.partition_point(|&start| start <= launched),
                };
                self.done.resize(self.done.len().max(next + 1), 0);
                self.done[next] = self.done[next].max(end);
                if self.end.is_some_and(|range_end| launched < range_end) {
                    self.done_at_end = self.done_at_end.max(end);
                }
            }
        }
    }

    /// When each step began on the GPU, and when the last ended if that was seen.
    fn boundaries(&self) -> Vec<u64> {
        let end = self.end.filter(|_| self.seen.is_multiple_of(self.stride));
        let done = |place: usize| self.done.get(place).copied().unwrap_or(0);
        let starts = self.times.iter().enumerate().map(|(place, &time)| (time, done(place)));
        let on_host: Vec<_> = starts.chain(end.map(|end| (end, self.done_at_end))).collect();
        let mut latest = 0;
        let later = |&(time, done): &(u64, u64)| {
            latest = latest.max(time).max(done);
            latest
        };
        let mut on_gpu: Vec<_> = on_host.iter().map(later).collect();
        // What ran before the first step is not in the trace, so that lags as the second does.
        if let ([(first, 0), (second, _), ..], Some((began, _))) = (&on_host[..], self.kernels) {
            let lagging = first.saturating_add(on_gpu[1] - second);
            on_gpu[0] = lagging.min(began).clamp(on_gpu[0], on_gpu[1]);
        }
        on_gpu
    }

    pub fn into_steps(self, blind: &Windows) -> Option<Steps> {
        let (stride, starts) = (self.stride as f64, self.boundaries());
        let all = starts.windows(2).zip(0..).map(|(pair, place)| Step {
            place,
            start: pair[0],
            end: pair[1],
        });
        let watched: Vec<_> = all.filter(|step| !blind.touches(step.start, step.end)).collect();
        let usual = typical(&watched)?;
        let is_pause = |step: &&Step| step.ns() > PAUSE * usual;
        let warm = &watched[watched.iter().position(|step| step.ns() <= WARM_UP * usual)?..];
        let pauses_are_rare = warm.iter().filter(is_pause).count() <= 2.max(watched.len() / 100);
        let steady: Vec<_> =
            warm.iter().filter(|step| !(pauses_are_rare && is_pause(step))).copied().collect();
        let point = |steps: &[Step]| Point {
            number: steps[0].place * self.stride + 1,
            start: steps[0].start,
            ns: (mean(steps) / stride) as u64,
        };
        let is_open = starts.len() == self.times.len() && self.stride == 1;
        let open = starts
            .last()
            .zip(self.kernels)
            .filter(|(start, (_, end))| is_open && *start < end && !blind.touches(**start, *end));
        Some(Steps {
            count: self.seen.div_ceil(self.every),
            steady_count: steady.len() as f64 * stride,
            median_ns: typical(&steady).filter(|&median| median > 0.0)? / stride,
            mean_variance: variance_of_mean(&steady) / stride.powi(2),
            points: watched.chunks(watched.len().div_ceil(MAX_POINTS)).map(point).collect(),
            open: open.map(|(&start, (_, end))| (start, end - start)),
            steady_spans: steady.iter().filter(|step| step.start < step.end).count() as f64,
            steady: steady.iter().map(|step| (step.start, step.end)).collect(),
            anchor: self.anchor,
            starts,
        })
    }
}

#[derive(Clone, Copy)]
struct Step {
    place: u64,
    start: u64,
    end: u64,
}

impl Step {
    fn ns(&self) -> f64 {
        (self.end - self.start) as f64
    }
}

fn mean(steps: &[Step]) -> f64 {
    steps.iter().map(Step::ns).sum::<f64>() / steps.len() as f64
}

/// Steps shorter than the time between two polls seem to take no time, or all of it.
fn typical(steps: &[Step]) -> Option<f64> {
    let is_resolved =
        steps.iter().filter(|step| step.start == step.end).count() * 10 <= steps.len();
    if is_resolved { median(steps.iter().map(Step::ns)) } else { Some(mean(steps)) }
}

/// On a busy machine slow steps come together, so their mean is less sure than their number says.
fn variance_of_mean(steps: &[Step]) -> f64 {
    let whole = mean(steps);
    let in_batches = |length: usize| {
        let squares = steps.chunks_exact(length).map(|batch| (mean(batch) - whole).powi(2));
        let count = squares.len() as f64;
        // Few values understate their own spread, as Student's t says.
        squares.sum::<f64>() / (count - 1.0) / count * (1.0 + 4.0 / (count - 1.0))
    };
    match steps.len() {
        ..2 => (LONE_STEP_SPREAD * whole).powi(2),
        count => in_batches(1).max(in_batches((count / BATCHES).max(1))),
    }
}

/// A step, or the mean of several from this one on.
pub struct Point {
    /// From 1.
    pub number: u64,
    pub start: u64,
    pub ns: u64,
}

pub struct Steps {
    pub anchor: Anchor,
    pub count: u64,
    pub steady_count: f64,
    pub median_ns: f64,
    /// The variance of the mean steady step.
    pub mean_variance: f64,
    /// Those that were watched from start to end.
    pub points: Vec<Point>,
    /// If nothing marks the last one's end: when it began, and how long its kernels went on.
    pub open: Option<(u64, u64)>,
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
