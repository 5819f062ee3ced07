//! How a process used one GPU, in its steady steps if it has any. Ranks and runs are compared
//! by this.

use std::sync::Arc;

use crate::{
    Analysis, Basis,
    collect::kernels::KernelName,
    evidence::{Evidence, Subject},
    registry::merged,
    tally::Tally,
    timeline::occupancy::Shares,
};

pub struct Profile {
    pub subject: Subject,
    /// The job and its size, which tell ranks that work together.
    pub job: (Option<String>, Option<u32>),
    pub basis: Option<Basis>,
    pub shares: Shares,
    pub steps: Option<Pace>,
    pub kernels: Vec<(Arc<KernelName>, Cost)>,
    /// The time of gaps, by a phrase for what the host was in.
    pub culprits: Vec<(String, f64)>,
    /// The time between steady steps that belongs to none of them.
    pub paused_ns: f64,
}

#[derive(Clone, Copy)]
pub struct Pace {
    pub steps: f64,
    /// The variance of the mean step.
    pub variance: f64,
}

/// What some kernels cost.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub dispatches: f64,
    pub time_ns: f64,
    /// That of `time_ns`, between runs that are alike.
    pub variance: f64,
    /// The weakest basis of any of them.
    pub basis: Option<Basis>,
}

impl Cost {
    fn of(tally: &Tally, basis: Option<Basis>) -> Self {
        Self {
            dispatches: tally.dispatches as f64,
            time_ns: basis.map_or(0.0, |basis| tally.time_ns(basis)),
            variance: basis.map_or(0.0, |basis| tally.variance(basis)),
            basis,
        }
    }

    /// The same, for each of this many units of work.
    pub fn per(self, units: f64) -> Self {
        Self {
            dispatches: self.dispatches / units,
            time_ns: self.time_ns / units,
            variance: self.variance / units.powi(2),
            ..self
        }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            dispatches: self.dispatches + other.dispatches,
            time_ns: self.time_ns + other.time_ns,
            variance: self.variance + other.variance,
            basis: self.basis.max(other.basis),
        }
    }
}

impl Profile {
    /// One for each worker, in order.
    pub fn all(evidence: &Evidence) -> Vec<Self> {
        let Evidence { analysis: Analysis { queues, context, .. }, timeline, .. } = evidence;
        let mut kernels = vec![Vec::new(); timeline.workers.len()];
        for (site, steady) in queues.sites.iter().zip(&timeline.steady) {
            let has_steps = timeline.hosts[queues.queues[site.queue].process].steps.is_some();
            let cost = Cost::of(if has_steps { steady } else { &site.tally }, site.tally.basis());
            kernels[timeline.worker_of[site.queue]].push((site.kernel, cost));
        }
        let profiles = timeline.workers.iter().zip(kernels).map(|(worker, kernels)| {
            let (host, row) =
                (&timeline.hosts[worker.process], &context.processes[worker.process].row);
            let kernels =
                merged(kernels, |kernel| kernel.0, |sum, more| sum.1 = sum.1.plus(more.1));
            let named =
                |(kernel, cost): (usize, Cost)| (queues.kernels.names[kernel].clone(), cost);
            let culprits = host.culprits.iter().map(|(&blame, &ns)| (evidence.place(blame), ns));
            let steps = host.steps.as_ref();
            let pauses = host.periods.steady.extent().map(|(start, end)| end - start);
            Self {
                subject: evidence.subject(worker.process, timeline.gpus[worker.gpu].gpu_id),
                job: (row.job.clone(), row.world_size),
                basis: worker.occupancy.basis,
                shares: *worker.occupancy.usual(),
                steps: steps.map(|s| Pace { steps: s.steady_count, variance: s.mean_variance }),
                kernels: kernels.into_iter().map(named).collect(),
                culprits: culprits.filter(|(place, _)| !place.is_empty()).collect(),
                paused_ns: pauses.map_or(0.0, |all| (all - host.periods.steady.total()) as f64),
            }
        });
        profiles.collect()
    }

    /// The cost of its collectives, or of its other kernels.
    pub fn cost(&self, communication: bool) -> Cost {
        let kernels = self.kernels.iter().filter(|(name, _)| name.communication == communication);
        kernels.fold(Cost::default(), |sum, (_, cost)| sum.plus(*cost))
    }

    /// Its collective that took the most time.
    pub fn main_collective(&self) -> Option<&KernelName> {
        let collectives = self.kernels.iter().filter(|(name, _)| name.communication);
        collectives.max_by(|a, b| a.1.time_ns.total_cmp(&b.1.time_ns)).map(|(name, _)| &**name)
    }
}
