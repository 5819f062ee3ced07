//! How a process used one GPU, in its steady steps if it has any. Ranks and runs are compared
//! by this.

use std::sync::Arc;

use hsatrace_trace::Frame;

use crate::{
    Analysis, Basis,
    collect::kernels::KernelName,
    evidence::{Evidence, Subject},
    registry::merged,
    tally::Tally,
    timeline::{Scheduling, idle::IdleTime, occupancy::Shares, periods::Periods},
};

/// How many lines of idle time a profile keeps.
const MAX_LINES: usize = 64;

pub struct Profile {
    pub subject: Subject,
    pub basis: Option<Basis>,
    pub shares: Shares,
    pub steps: Option<Pace>,
    pub kernels: Vec<(Arc<KernelName>, Cost)>,
    /// The time of gaps, by a phrase for what the host was in.
    pub culprits: Vec<(String, f64)>,
    /// Where its launching threads were while it was idle. `None` stands for the rest.
    pub idle_lines: Vec<(Option<Frame>, IdleTime)>,
    /// The time between steady steps that belongs to none of them.
    pub paused_ns: f64,
    pub starvation: Option<Starvation>,
}

/// The launching thread that waited longest for a CPU.
#[derive(Clone, Copy)]
pub struct Starvation {
    pub tid: u32,
    pub runnable_ns: f64,
    /// The part of the GPU's wait for the host that this explains.
    pub cost_ns: f64,
}

impl Starvation {
    fn of(tid: u32, Scheduling { running_ns, runnable_ns }: Scheduling, shares: &Shares) -> Self {
        let (awake_ns, idle_ns) = (running_ns + runnable_ns, shares.starved_ns());
        // A thread that spins while its GPU works does not sleep then, but while the GPU waits.
        let asleep_ns =
            if awake_ns > 1.5 * idle_ns { (shares.span_ns - awake_ns).max(0.0) } else { 0.0 };
        let cost_ns = (idle_ns - asleep_ns).max(0.0) * runnable_ns / awake_ns;
        Self { tid, runnable_ns, cost_ns: cost_ns.min(runnable_ns) }
    }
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
        let Evidence { analysis: Analysis { queues, context, stacks, .. }, timeline, .. } =
            evidence;
        let mut kernels = vec![Vec::new(); timeline.workers.len()];
        for (site, usual) in queues.sites.iter().zip(&timeline.usual) {
            let Tally { estimated_ns, less_ns, more_ns, .. } = site.tally;
            let part = usual.estimated_ns / estimated_ns.max(1.0);
            let usual = Tally { less_ns: less_ns * part, more_ns: more_ns * part, ..*usual };
            let cost = Cost::of(&usual, site.tally.basis());
            kernels[timeline.worker_of[site.queue]].push((site.kernel, cost));
        }
        let mut longest_waits = vec![None::<(u32, Scheduling)>; context.processes.len()];
        for (&(process, tid), &time) in context.threads.iter().zip(&timeline.threads) {
            let (launchers, longest) =
                (&context.processes[process].launchers, &mut longest_waits[process]);
            if (launchers.is_empty() || launchers.contains(&tid))
                && time.runnable_ns > longest.map_or(0.0, |it| it.1.runnable_ns)
            {
                *longest = Some((tid, time));
            }
        }
        let profiles = timeline.workers.iter().zip(kernels).map(|(worker, kernels)| {
            let (host, shares) = (&timeline.hosts[worker.process], *worker.occupancy.usual());
            let kernels =
                merged(kernels, |kernel| kernel.0, |sum, more| sum.1 = sum.1.plus(more.1));
            let named =
                |(kernel, cost): (usize, Cost)| (queues.kernels.names[kernel].clone(), cost);
            let culprits = host.culprits.iter().map(|(&blame, &ns)| (evidence.place(blame), ns));
            let mut lines: Vec<_> = worker.idle.all.iter().collect();
            lines.sort_by(|a, b| b.1.ns.total_cmp(&a.1.ns).then(a.0.cmp(b.0)));
            let lines = lines.into_iter().enumerate().map(|(place, (line, time))| {
                (line.filter(|_| place < MAX_LINES).map(|id| stacks.frame(id).clone()), *time)
            });
            let steps = host.steps.as_ref();
            let Periods { steady, blind } = &host.periods;
            let watched =
                steady.extent().map_or(0, |(start, end)| end - start - blind.overlap(start, end));
            Self {
                subject: evidence.subject(worker.process, timeline.gpus[worker.gpu].gpu_id),
                basis: worker.occupancy.basis,
                shares,
                steps: steps.map(|s| Pace { steps: s.steady_count, variance: s.mean_variance }),
                kernels: kernels.into_iter().map(named).collect(),
                culprits: culprits.filter(|(place, _)| !place.is_empty()).collect(),
                idle_lines: merged(lines, |it| it.0.clone(), |sum, more| sum.1.add(more.1)),
                paused_ns: watched.saturating_sub(steady.total()) as f64,
                starvation: longest_waits[worker.process]
                    .map(|(tid, time)| Starvation::of(tid, time, &shares)),
            }
        });
        profiles.collect()
    }

    /// The cost of its collectives, or of its other kernels.
    pub fn cost(&self, communication: bool) -> Cost {
        let kernels = self.kernels.iter().filter(|(name, _)| name.communication == communication);
        kernels.fold(Cost::default(), |sum, (_, cost)| sum.plus(*cost))
    }

    /// Whether most of its idle time has a line.
    pub fn has_idle_lines(&self) -> bool {
        let signed =
            |it: &(Option<Frame>, IdleTime)| if it.0.is_some() { it.1.ns } else { -it.1.ns };
        self.idle_lines.iter().map(signed).sum::<f64>() > 0.0
    }

    /// The lines that have a tenth or more of some idle time, with their shares, largest first.
    pub fn idle_in(&self, part: fn(&IdleTime) -> f64) -> Vec<(&Frame, f64)> {
        let all_ns: f64 = self.idle_lines.iter().map(|it| part(&it.1)).sum();
        let lines =
            self.idle_lines.iter().filter_map(|it| Some((it.0.as_ref()?, part(&it.1) / all_ns)));
        let mut lines: Vec<_> = lines.filter(|it| it.1 >= 0.1).collect();
        lines.sort_by(|a, b| b.1.total_cmp(&a.1));
        lines
    }

    /// Its collective that took the most time.
    pub fn main_collective(&self) -> Option<&KernelName> {
        let collectives = self.kernels.iter().filter(|(name, _)| name.communication);
        collectives.max_by(|a, b| a.1.time_ns.total_cmp(&b.1.time_ns)).map(|(name, _)| &**name)
    }
}
