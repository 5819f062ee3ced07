//! Compares the processes of each job. It does no I/O, so one machine's are judged as many are.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use super::{Cause, Launch, Observation, State, blame::blame, chain::Chain, jobs, ranks};
use crate::process::rccl::MAX_RANKS;

/// Observations, with the suspects and the absent ranks marked.
pub struct Verdict {
    /// By job and rank.
    pub observations: Vec<Observation>,
    /// Each with what its waits show.
    jobs: Vec<(jobs::Run, Vec<String>)>,
    pub unseen: Unseen,
}

/// What was asked about, and has no observation.
#[derive(Default)]
pub struct Unseen {
    pub exited: Vec<u32>,
    /// A phrase for each thing that could not be read. With any, there is no verdict.
    pub gaps: Vec<String>,
}

/// The processes of one job.
pub struct Job<'a> {
    /// The first is the one that the others are compared with: the largest of those that wait in
    /// a collective, or else the largest.
    pub groups: Vec<Group<'a>>,
    /// The cause and the victims, by who waits for whom. Empty where only queues can be compared.
    pub blame: &'a [String],
    /// See [`jobs::Run`].
    is_whole: bool,
}

/// Processes that are doing the same. There is at least one.
pub struct Group<'a> {
    pub members: Vec<&'a Observation>,
    pub key: GroupKey<'a>,
}

/// A kernel's name and grid.
pub type Shape<'a> = (&'a str, Option<[u32; 3]>);

/// What the members of a [`Group`] have in common.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupKey<'a> {
    pub state: State,
    pub is_suspect: bool,
    pub cause: Option<Cause>,
    /// The kernel that it waits in, or else the call. Only a collective's grid is compared, since
    /// each rank has its own data.
    pub kernel: Option<Shape<'a>>,
    /// The collectives before that one, latest first, as far back as every rank's are known.
    pub history: Vec<Shape<'a>>,
    /// How many collectives it has finished, where that is known of every rank.
    pub collectives: Option<u64>,
}

impl Verdict {
    pub fn new(mut all: Vec<Observation>, unseen: Unseen) -> Self {
        for seen in &mut all {
            seen.suspect = false;
            if seen.state == State::Absent {
                seen.state = State::Idle;
            }
        }
        ranks::forget(&mut all);
        jobs::drop_helpers(&mut all);
        jobs::disown_ranks(&mut all);
        all.sort_by_cached_key(order);
        let runs = jobs::split(&mut all);
        let mut runs = ranks::regroup(&all, runs);
        runs.iter().for_each(|run| ranks::assign(&mut all, &run.places));
        sort_again(&mut all, &mut runs);
        let jobs = runs.into_iter().map(|run| {
            let blame = judge(&mut all, &run);
            (run, blame)
        });
        Self { jobs: jobs.collect(), observations: all, unseen }
    }

    pub fn has_hang(&self) -> bool {
        self.observations.iter().any(|seen| seen.state == State::Waiting)
    }

    /// Whether some process may hang, and nothing shows for certain that it does.
    pub fn is_unsure(&self) -> bool {
        self.observations.iter().any(|seen| seen.state == State::Unknown)
    }

    /// Whether all of every job was seen.
    pub fn is_whole(&self) -> bool {
        self.unseen.gaps.is_empty()
            && self
                .observations
                .iter()
                .all(|seen| seen.state != State::Unreadable && seen.unread_thread().is_none())
            && self.jobs().iter().all(|job| job.missing_ranks().is_empty())
    }

    /// The jobs, with those that hang last.
    pub fn jobs<'a>(&'a self) -> Vec<Job<'a>> {
        let job = |(run, blame): &'a (_, Vec<_>)| Job::new(&self.observations, run, blame);
        let mut jobs: Vec<_> = self.jobs.iter().map(job).collect();
        jobs.sort_by_key(Job::hangs);
        jobs
    }
}

fn order(Observation { host, process, .. }: &Observation) -> impl Ord + use<> {
    (process.job.clone(), process.rank, host.clone(), process.owner.pid)
}

/// Puts the processes that have just got their ranks in order.
fn sort_again(all: &mut [Observation], runs: &mut [jobs::Run]) {
    let (mut old, mut new) = (Vec::from_iter(0..all.len()), vec![0; all.len()]);
    old.sort_by_cached_key(|&place| order(&all[place]));
    all.sort_by_cached_key(order);
    old.into_iter().enumerate().for_each(|(now, then)| new[then] = now);
    for run in runs {
        run.places.iter_mut().for_each(|place| *place = new[*place]);
        run.places.sort_unstable();
    }
}

/// Marks a job's suspects and absent ranks, and gives what its waits show.
fn judge(all: &mut [Observation], run: &jobs::Run) -> Vec<String> {
    let job = Job::new(all, run, &[]);
    if !job.hangs() {
        return Vec::new();
    }
    let missing = job.missing_ranks();
    let Some(chain) = Chain::follow(all, &run.places, missing.is_empty()) else {
        compare(all, run);
        return Vec::new();
    };
    let blame = blame(all, &chain, &missing);
    for place in blame.suspects {
        let seen = &mut all[place];
        seen.suspect = true;
        if seen.state == State::Idle {
            seen.state = State::Absent;
        }
    }
    blame.sentences
}

/// The same by queues alone. Where ranks wait in a collective, the suspects are those outside it,
/// or else those whose collective differs. Otherwise they are all that wait.
fn compare(all: &mut [Observation], run: &jobs::Run) {
    let is_missed = run.places.iter().any(|&place| all[place].cause() == Some(Cause::Collective));
    for &place in &run.places {
        let seen = &mut all[place];
        if is_missed && seen.state == State::Idle && seen.is_rank() {
            seen.state = State::Absent;
        }
    }
    let job = Job::new(all, run, &[]);
    let is_outside = |seen: &Observation| {
        seen.cause() != Some(Cause::Collective)
            && ![State::Idle, State::Unreadable].contains(&seen.state)
    };
    let has_outsider = job.members().any(is_outside);
    let usual =
        BTreeSet::from_iter(job.groups[0].members.iter().map(|&seen| std::ptr::from_ref(seen)));
    let is_suspect = |seen: &Observation| match seen.cause() {
        Some(Cause::Unsure) => false,
        cause if !is_missed => cause.is_some(),
        _ if has_outsider => is_outside(seen),
        cause => cause.is_some() && !usual.contains(&std::ptr::from_ref(seen)),
    };
    let suspects = Vec::from_iter(run.places.iter().filter(|&&place| is_suspect(&all[place])));
    suspects.into_iter().for_each(|&place| all[place].suspect = true);
}

impl<'a> Job<'a> {
    fn new(all: &'a [Observation], run: &jobs::Run, blame: &'a [String]) -> Self {
        let members = Vec::from_iter(run.places.iter().map(|&place| &all[place]));
        let in_collective =
            || members.iter().filter(|seen| seen.cause() == Some(Cause::Collective));
        let depth =
            in_collective().filter_map(|seen| Some(seen.blocker()?.collectives.len())).min();
        let is_counted = members.iter().all(|seen| seen.collectives_retired().is_some());
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for &seen in &members {
            alike.entry(GroupKey::of(seen, depth.unwrap_or(0), is_counted)).or_default().push(seen);
        }
        let mut groups: Vec<_> =
            alike.into_iter().map(|(key, members)| Group { members, key }).collect();
        // Of two groups of one size, the one that is behind is the suspect.
        groups.sort_by_key(|Group { members, key }| {
            let is_in_collective = key.cause == Some(Cause::Collective);
            let rank = members[0].process.rank;
            let is_read = key.state != State::Unreadable;
            let weight = (is_in_collective, is_read, members.len(), key.collectives);
            (Reverse(weight), key.state, rank)
        });
        Self { groups, blame, is_whole: run.is_whole }
    }

    pub fn hangs(&self) -> bool {
        self.groups.iter().any(|group| matches!(group.key.state, State::Waiting | State::Unknown))
    }

    /// The ranks below its `world_size` that no process has.
    pub fn missing_ranks(&self) -> Vec<u32> {
        let seen: BTreeSet<_> = self.members().filter_map(|seen| Some(seen.place()?.0)).collect();
        let size = self.members().find_map(|seen| seen.place()?.1).filter(|&it| it <= MAX_RANKS);
        // Outside a step, as many heirs of rank 0 as there are ranks are the whole world.
        let is_heir = |seen: &&Observation| {
            seen.inherited.is_some_and(|place| place.0 == 0) && seen.process.job_step.is_none()
        };
        let heirs = self.members().filter(is_heir).count();
        let size =
            size.filter(|&size| !self.is_whole && (seen.len() > 1 || size as usize != heirs));
        (0..size.unwrap_or(0)).filter(|rank| !seen.contains(rank)).collect()
    }

    pub fn members(&self) -> impl Iterator<Item = &'a Observation> {
        self.groups.iter().flat_map(|group| group.members.iter().copied())
    }
}

impl<'a> GroupKey<'a> {
    fn of(seen: &'a Observation, depth: usize, is_counted: bool) -> Self {
        let (state, cause, blocker) = (seen.state, seen.cause(), seen.blocker());
        let is_in_collective = cause == Some(Cause::Collective);
        let shape = |launch: &'a Launch| (launch.name(), launch.grid.filter(|_| is_in_collective));
        let earlier = blocker.filter(|_| is_in_collective).map(|queue| &queue.collectives[..]);
        let is_compared = is_counted && (is_in_collective || state == State::Absent);
        Self {
            state,
            is_suspect: seen.suspect,
            cause,
            kernel: blocker
                .and_then(|queue| queue.oldest.as_ref().or(queue.suspect())?.launch())
                .map(shape)
                .or(seen.stays_in().filter(|_| blocker.is_none()).map(|call| (call, None))),
            history: earlier.unwrap_or_default().iter().rev().take(depth).map(shape).collect(),
            collectives: seen.collectives_retired().filter(|_| is_compared),
        }
    }
}
