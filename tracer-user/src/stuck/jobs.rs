//! Which processes work together.

use std::collections::{BTreeMap, BTreeSet};

use hsatrace_trace::ranks::{Claim, heirs};

use super::{Observation, State};
use crate::host::slurm::whole_job;

/// What the processes of one job share. That includes a user, since anyone can claim a job.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Key<'a> {
    /// Ranks may be spread over machines and pods.
    Ranks {
        job: Option<&'a str>,
        namespace: Option<&'a str>,
        uid: Option<u32>,
        size: Option<u32>,
    },
    Job(&'a str, Option<u32>),
    Step(Option<&'a str>),
    Pod(Option<&'a str>, &'a str),
    /// Workers that one parent started, as an inference server does.
    Siblings {
        host: Option<&'a str>,
        ppid: Option<u32>,
        exe: Option<&'a str>,
    },
}

fn siblings(seen: &Observation) -> Key<'_> {
    let (host, process) = (seen.host.as_deref(), &seen.process);
    Key::Siblings { host, ppid: process.ppid, exe: process.exe.as_deref() }
}

fn step(seen: &Observation) -> Key<'_> {
    Key::Step(seen.process.job_step.as_deref())
}

fn key(seen: &Observation) -> Key<'_> {
    let process = &seen.process;
    let (job, namespace, uid) = (whole_job(process), process.namespace.as_deref(), process.uid);
    // A launcher that is a world of its own says nothing of who its workers work with.
    let place = seen.place().filter(|place| process.rank.is_some() || place.1 > Some(1));
    match (place, job, process.pod.as_deref()) {
        (Some((_, size)), ..) => Key::Ranks { job, namespace, uid, size },
        (None, Some(job), _) => Key::Job(job, uid),
        (None, None, Some(pod)) => Key::Pod(namespace, pod),
        (None, None, None) => siblings(seen),
    }
}

/// The processes of one job.
pub struct Run {
    pub places: Vec<usize>,
    /// It is one machine's part of several like runs, which cannot be told apart but lack no rank.
    pub is_whole: bool,
}

/// No two workers of a job are left with one rank.
pub fn split(all: &mut [Observation]) -> Vec<Run> {
    let group = |places: Vec<usize>, key: fn(&Observation) -> Key| {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        places.into_iter().for_each(|it| groups.entry(key(&all[it])).or_default().push(it));
        groups.into_values().collect::<Vec<_>>()
    };
    // Two runs of one user, or in one job, look like one until a rank turns up twice.
    let apart = |places: Vec<usize>, key| {
        if repeated(all, &places).is_empty() { vec![places] } else { group(places, key) }
    };
    let by_parent = |places: Vec<usize>| {
        let (process, runs) = (&all[places[0]].process, apart(places.clone(), siblings));
        let counts = Vec::from_iter(by_rank(all, &places).into_values().map(|places| places.len()));
        let is_whole = Some(counts.len() as u32) == process.world_size
            && counts.iter().all(|&count| count == counts[0]);
        // In a job, workers that each have a parent of their own inherited their ranks.
        let is_apart = process.job.is_none() || runs.iter().any(|run| run.len() > 1);
        let runs = if is_apart { runs } else { vec![places] };
        runs.into_iter().map(move |places| Run { places, is_whole })
    };
    let jobs = group((0..all.len()).collect(), key).into_iter();
    let jobs: Vec<_> = jobs.flat_map(|job| apart(job, step)).flat_map(by_parent).collect();
    for job in &jobs {
        repeated(all, &job.places).into_iter().for_each(|place| all[place].disown_rank());
    }
    jobs
}

fn by_rank(all: &[Observation], places: &[usize]) -> BTreeMap<u32, Vec<usize>> {
    let mut by_rank = BTreeMap::<_, Vec<_>>::new();
    for &place in places.iter().filter(|&&place| all[place].is_worker()) {
        all[place].process.rank.inspect(|&rank| by_rank.entry(rank).or_default().push(place));
    }
    by_rank
}

/// The workers among `places` that have the rank of another.
fn repeated(all: &[Observation], places: &[usize]) -> Vec<usize> {
    by_rank(all, places).into_values().filter(|places| places.len() > 1).flatten().collect()
}

/// Takes the rank from each machine's workers that inherited it together.
pub fn disown_ranks(all: &mut [Observation]) {
    let mut by_host = BTreeMap::<_, Vec<_>>::new();
    for seen in all.iter_mut().filter(|seen| seen.is_worker()) {
        by_host.entry(seen.host.clone()).or_default().push(seen);
    }
    for workers in by_host.into_values() {
        let heirs = heirs(workers, |seen| Claim::of(&seen.process));
        heirs.into_iter().for_each(Observation::disown_rank);
    }
}

/// Drops the processes that have no queue, and are the child or the parent of one that has. Data
/// loaders and launchers hold a rank's variables, and take no part in collectives.
pub fn drop_helpers(all: &mut Vec<Observation>) {
    let workers = || all.iter().filter(|seen| seen.is_worker());
    let on_host = |seen: &Observation, pid| (seen.host.clone(), pid);
    let pids: BTreeSet<_> = workers().map(|it| on_host(it, Some(it.process.owner.pid))).collect();
    let parents: BTreeSet<_> = workers().map(|it| on_host(it, it.process.ppid)).collect();
    let is_related = |seen: &Observation| {
        pids.contains(&on_host(seen, seen.process.ppid))
            || parents.contains(&on_host(seen, Some(seen.process.owner.pid)))
    };
    all.retain(|seen| seen.is_worker() || seen.state == State::Unreadable || !is_related(seen));
}
