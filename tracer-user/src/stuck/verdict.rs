//! Compares the processes of each job. It does no I/O, so one machine's are judged as many are.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use super::{Cause, Launch, Observation, State, jobs};

/// A larger `WORLD_SIZE` is nonsense.
const MAX_RANKS: u32 = 1 << 20;

/// Observations, with the absent ranks marked.
pub struct Verdict {
    /// By job and rank.
    pub observations: Vec<Observation>,
    jobs: Vec<jobs::Run>,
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
    pub cause: Option<Cause>,
    /// What it waits in. Only a collective's grid is compared, since each rank has its own data.
    pub kernel: Option<Shape<'a>>,
    /// The collectives before that one, latest first, as far back as every rank's are known.
    pub history: Vec<Shape<'a>>,
    /// How many collectives it has finished, where that is known of every rank.
    pub collectives: Option<u64>,
}

impl Verdict {
    pub fn new(mut all: Vec<Observation>, unseen: Unseen) -> Self {
        jobs::drop_helpers(&mut all);
        jobs::disown_ranks(&mut all);
        all.sort_by_cached_key(|Observation { host, process, .. }| {
            (process.job.clone(), process.rank, host.clone(), process.owner.pid)
        });
        let jobs = jobs::split(&mut all);
        for jobs::Run { places: job, .. } in &jobs {
            let is_missed = job.iter().any(|&place| all[place].cause() == Some(Cause::Collective));
            for &place in job {
                let seen = &mut all[place];
                let takes_part = seen.process.rank.is_some() || seen.is_worker();
                if matches!(seen.state, State::Idle | State::Absent) {
                    seen.state = if is_missed && takes_part { State::Absent } else { State::Idle };
                }
            }
        }
        Self { observations: all, jobs, unseen }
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
            && self.observations.iter().all(|seen| seen.state != State::Unreadable)
            && self.jobs().iter().all(|job| job.missing_ranks().is_empty())
    }

    /// The jobs, with those that hang last.
    pub fn jobs(&self) -> Vec<Job<'_>> {
        let members = |job: &[usize]| job.iter().map(|&place| &self.observations[place]).collect();
        let mut jobs: Vec<_> =
            self.jobs.iter().map(|job| Job::new(members(&job.places), job.is_whole)).collect();
        jobs.sort_by_key(Job::hangs);
        jobs
    }
}

impl<'a> Job<'a> {
    fn new(members: Vec<&'a Observation>, is_whole: bool) -> Self {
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
        Self { groups, is_whole }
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
            cause,
            kernel: blocker
                .and_then(|queue| queue.oldest.as_ref().or(queue.suspect())?.launch())
                .map(shape),
            history: earlier.unwrap_or_default().iter().rev().take(depth).map(shape).collect(),
            collectives: seen.collectives_retired().filter(|_| is_compared),
        }
    }
}
