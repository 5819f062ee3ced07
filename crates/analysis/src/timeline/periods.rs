//! The times in which a process is judged.

use crate::{Analysis, Basis, collect::gaps::Need, windows::Windows};

#[derive(Default)]
pub struct Periods {
    /// Empty if it has no steps. None of it is blind.
    pub steady: Windows,
    /// When its GPUs' work was not watched.
    pub blind: Windows,
}

impl Periods {
    /// How much of `start..end` was watched, and how much is in steady steps.
    #[inline]
    pub fn parts(&self, (start, end): (u64, u64)) -> (f64, f64) {
        let watched = end - start - self.blind.overlap(start, end);
        (watched as f64, self.steady.overlap(start, end) as f64)
    }

    /// How much of it counts: the steady steps if there are any, and else all that was watched.
    #[inline]
    pub fn usual(&self, (start, end): (u64, u64)) -> f64 {
        match self.steady.total() {
            0 => (end - start - self.blind.overlap(start, end)) as f64,
            _ => self.steady.overlap(start, end) as f64,
        }
    }

    #[inline]
    pub fn is_usual(&self, time: u64) -> bool {
        if self.steady.total() == 0 {
            !self.blind.contains(time)
        } else {
            self.steady.contains(time)
        }
    }
}

/// For each process, when its queues were not sampled.
pub fn unsampled(Analysis { context, queues, gaps, .. }: &Analysis) -> Vec<Windows> {
    let mut firsts = vec![None::<u64>; context.processes.len()];
    for queue in queues.queues.iter() {
        let first = &mut firsts[queue.process];
        *first = first.iter().copied().chain(queue.join.since_ns).min();
    }
    let needs =
        if gaps.has_regions { &[Need::Samples, Need::Doorbells][..] } else { &[Need::Samples] };
    let windows = |(first, owner): (Option<u64>, _)| match first {
        Some(first) => gaps.blind_for(owner, needs).chain([(0, first)]).collect(),
        None => Windows::default(),
    };
    firsts.into_iter().zip(context.processes.iter().map(|it| it.owner)).map(windows).collect()
}

/// When a process whose times have this basis lacked what they rest on.
pub fn blind(
    analysis: &Analysis,
    process: usize,
    basis: Option<Basis>,
    unsampled: &Windows,
) -> Windows {
    let (gaps, owner) = (&analysis.gaps, analysis.context.processes[process].owner);
    match basis {
        Some(Basis::Sampled) => {
            gaps.blind_for(owner, &[Need::Dispatches]).chain(unsampled.iter()).collect()
        }
        _ => gaps.blind_for(owner, &[Need::Dispatches, Need::Doorbells]).collect(),
    }
}
