//! One rank's collectives in one communicator, in the order in which it called them.

use std::{collections::BTreeMap, sync::Arc};

use hsatrace_trace::Frame;
use rustc_hash::FxHashMap;

use crate::{
    Basis, Operation,
    collect::{collectives::Run, gaps::Need},
    evidence::{Evidence, Subject},
    profile::Profile,
    step_rules::{JobKey, name_hash},
    timeline::Spent,
    windows::Windows,
};

/// PyTorch's collectives over lists of tensors, whose sizes may differ by rank.
const UNEVEN: [&str; 3] = ["all_gather", "allgather", "reduce_scatter"];

#[derive(Default)]
pub struct Member {
    pub subject: Subject,
    pub job: JobKey,
    pub communicator: Option<String>,
    pub size: Option<u64>,
    pub host: Option<String>,
    /// Its other kernels, which tell its role, and the share of their time that each takes.
    pub kernels: FxHashMap<u64, f32>,
    /// The longest stretch of them in which none can have been missed.
    pub arrivals: Vec<Arrival>,
    /// When its trace and its steady steps began, on the clock of the arrivals.
    pub origin_ns: u64,
    pub steady_ns: u64,
    /// What its [`Profile`] says.
    pub basis: Option<Basis>,
    pub span_ns: f64,
    pub step_ns: Option<f64>,
    pub communication_ns: f64,
    pub culprit: Option<String>,
    /// Its idle time between kernels, by line.
    pub idle_lines: Vec<(Frame, f64)>,
    pub runnable_ns: f64,
    /// The time that a sample stands for, if its GPU's time is sampled, and else 0.
    pub period_ns: f64,
    pub knows_queues: bool,
}

/// A rank's part in a collective.
#[derive(Clone, Default)]
pub struct Arrival {
    /// When it ended, or else was called: by the wall clock, if the file has that.
    pub end_ns: u64,
    /// How long the rank was in it, if it is known and no rank can leave before the last has come.
    pub length_ns: Option<f32>,
    pub is_measured: bool,
    /// How long before its start it was launched.
    pub queued_ns: Option<f32>,
    /// What the GPU had done when it started.
    pub spent: Spent,
    pub call: Option<Call>,
}

#[derive(Clone)]
pub struct Call {
    pub name: Arc<str>,
    pub operation: Option<Operation>,
    pub bytes: Option<u64>,
    pub sequence: Option<u64>,
}

impl Arrival {
    /// Whether two ranks cannot have made these calls for one collective.
    pub fn differs(&self, other: &Self) -> bool {
        let Some((a, b)) = self.call.as_ref().zip(other.call.as_ref()) else { return false };
        let sizes =
            a.bytes.zip(b.bytes).filter(|_| a.operation.is_some_and(Operation::has_one_size));
        a.operation != b.operation || sizes.is_some_and(|(a, b)| a != b)
    }
}

/// The arrivals of a member, and whose they are.
#[derive(Default)]
struct List {
    worker: Option<usize>,
    arrivals: Vec<Arrival>,
}

impl Member {
    /// Collectives that no call explains, such as those of a graph, are a member for each GPU.
    pub fn all(evidence: &Evidence, profiles: &[Profile]) -> Vec<Self> {
        let (collectives, timeline) = (&evidence.analysis.shared.collectives, evidence.timeline);
        let names: Vec<_> = collectives
            .rows
            .iter()
            .map(|row| (Arc::<str>::from(&*row.name), Operation::of(&row.name)))
            .collect();
        let (mut called, mut others) = (BTreeMap::<_, List>::new(), BTreeMap::<_, List>::new());
        for of in &collectives.operations {
            let ((name, operation), bytes, sequence) =
                (names[of.row].clone(), of.bytes, of.sequence);
            let bytes = bytes.filter(|_| !UNEVEN.contains(&&*name));
            if operation.is_some_and(Operation::is_point_to_point) {
                continue;
            }
            let (list, waits) = (
                called.entry(of.communicator).or_default(),
                operation.is_some_and(Operation::waits_for_all),
            );
            let uncalled = Arrival { end_ns: of.called_ns, ..Arrival::default() };
            let arrival = of.run.map_or(uncalled, |run| arrival(evidence, run, waits));
            list.arrivals
                .push(Arrival { call: Some(Call { name, operation, bytes, sequence }), ..arrival });
            list.worker =
                list.worker.or(of.run.map(|run| timeline.worker_of[collectives.runs[run].queue]));
        }
        let kernels = evidence.analysis.queues.kernels.names.iter();
        let waits: Vec<_> = kernels
            .map(|it| it.communication && Operation::of(it.shown()) != Some(Operation::Broadcast))
            .collect();
        let mut runs: Vec<_> =
            collectives.runs.iter().zip(0..).filter(|(run, _)| !run.has_operation).collect();
        runs.sort_by_key(|(run, _)| run.time.1);
        for (run, id) in runs {
            let worker = timeline.worker_of[run.queue];
            let list =
                others.entry(worker).or_insert(List { worker: Some(worker), arrivals: Vec::new() });
            list.arrivals.push(arrival(evidence, id, waits[run.kernel]));
        }
        let called = called.into_iter().map(|(id, list)| {
            let place = &collectives.communicators[id];
            let member = Self::new(evidence, profiles, place.process, list);
            Self { communicator: place.id.clone(), size: place.size, ..member }
        });
        let others = others
            .into_iter()
            .map(|(id, list)| Self::new(evidence, profiles, timeline.workers[id].process, list));
        called.chain(others).filter(|member| !member.arrivals.is_empty()).collect()
    }

    fn new(evidence: &Evidence, profiles: &[Profile], process: usize, list: List) -> Self {
        let Evidence { analysis, timeline, .. } = evidence;
        let (facts, host) = (&analysis.context.processes[process], &timeline.hosts[process]);
        let needs = if list.arrivals[0].call.is_some() { &[Need::Collectives][..] } else { &[] };
        let full = analysis.shared.collectives.full_ns.get(&process).map(|&ns| (ns, u64::MAX));
        let blind: Windows = analysis
            .gaps
            .blind_for(facts.owner, needs)
            .chain(host.periods.blind.iter())
            .chain(full)
            .collect();
        let stretches = list
            .arrivals
            .chunk_by(|a, b| !blind.touches(a.end_ns.min(b.end_ns), a.end_ns.max(b.end_ns)));
        let watched =
            stretches.filter(|it| !blind.contains(it[0].end_ns)).max_by_key(|it| it.len());
        let wall = |ns: u64| ns.wrapping_add(analysis.context.wall_offset_ns);
        let (start, _) = analysis.shared.clock.extent();
        let member = Self {
            subject: evidence.subject(process, None),
            job: facts.row.job_key(),
            host: analysis.context.host.clone(),
            arrivals: watched
                .unwrap_or_default()
                .iter()
                .map(|it| Arrival { end_ns: wall(it.end_ns), ..it.clone() })
                .collect(),
            origin_ns: wall(start.saturating_sub(analysis.shared.clock.offset(start))),
            steady_ns: host.periods.steady.extent().map_or(0, |(start, _)| wall(start)),
            step_ns: host.steps.as_ref().map(|steps| steps.median_ns),
            ..Self::default()
        };
        let Some((profile, worker)) = list.worker.map(|id| (&profiles[id], &timeline.workers[id]))
        else {
            return member;
        };
        let kernels = profile.kernels.iter().filter(|(name, _)| !name.communication);
        let compute_ns = profile.cost(false).time_ns.max(1.0);
        let culprit = profile.culprits.iter().max_by(|a, b| a.1.total_cmp(&b.1));
        Self {
            subject: profile.subject,
            kernels: kernels
                .map(|(name, cost)| (name_hash(name.shown()), (cost.time_ns / compute_ns) as f32))
                .collect(),
            basis: profile.basis,
            span_ns: profile.shares.span_ns,
            communication_ns: profile.cost(true).time_ns,
            culprit: culprit.map(|(place, _)| place.clone()),
            idle_lines: (profile.idle_lines.iter())
                .filter_map(|(line, time)| Some((line.clone()?, time.stalled_ns + time.brief_ns)))
                .collect(),
            runnable_ns: profile.starvation.map_or(0.0, |it| it.runnable_ns),
            period_ns: if profile.basis == Some(Basis::Sampled) {
                worker.tally.period_ns()
            } else {
                0.0
            },
            knows_queues: worker.occupancy.knows_queues,
            ..member
        }
    }

    pub fn has_calls(&self) -> bool {
        self.arrivals[0].call.is_some()
    }

    /// The mean time from one collective to the next, if there are enough to tell.
    pub fn spacing_ns(&self) -> Option<f64> {
        let (first, last, count) =
            (self.arrivals.first()?, self.arrivals.last()?, self.arrivals.len());
        (count >= 4).then(|| last.end_ns.abs_diff(first.end_ns) as f64 / (count - 1) as f64)
    }
}

fn arrival(
    Evidence { analysis, timeline, .. }: &Evidence,
    run: usize,
    waits_for_all: bool,
) -> Arrival {
    let Run { queue, time, length_ns, is_measured, has_ended, launched_ns, .. } =
        analysis.shared.collectives.runs[run];
    let is_timed =
        is_measured || has_ended && analysis.queues.queues[queue].join.since_ns.is_some();
    Arrival {
        end_ns: time.1,
        length_ns: (is_timed && waits_for_all).then_some(length_ns as f32),
        is_measured,
        queued_ns: launched_ns.map(|launched| time.0.saturating_sub(launched) as f32),
        spent: timeline.before_runs[run],
        call: None,
    }
}
