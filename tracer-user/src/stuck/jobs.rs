//! Which processes work together.

use std::collections::{BTreeMap, BTreeSet};

use super::Observation;

/// What the processes of one job share.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Key<'a> {
    /// Ranks may be spread over machines and pods.
    Ranks {
        job: Option<&'a str>,
        namespace: Option<&'a str>,
        uid: Option<u32>,
        size: Option<u32>,
    },
    Job(&'a str),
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

fn key(seen: &Observation) -> Key<'_> {
    let process = &seen.process;
    let (job, namespace) = (process.job.as_deref(), process.namespace.as_deref());
    match (process.rank, job, process.pod.as_deref()) {
        (Some(_), ..) => Key::Ranks { job, namespace, uid: process.uid, size: process.world_size },
        (None, Some(job), _) => Key::Job(job),
        (None, None, Some(pod)) => Key::Pod(namespace, pod),
        (None, None, None) => siblings(seen),
    }
}

/// The places in `all` of each job's processes.
pub fn split(all: &[Observation]) -> Vec<Vec<usize>> {
    let group = |places: Vec<usize>, key: fn(&Observation) -> Key| {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        places
            .into_iter()
            .for_each(|place| groups.entry(key(&all[place])).or_default().push(place));
        groups.into_values().collect::<Vec<_>>()
    };
    // Without a job id, two runs of one user look like one, until a rank turns up twice.
    let apart = |places: Vec<usize>| {
        let mut ranks = BTreeSet::new();
        let members = places.iter().map(|&place| &all[place]);
        let is_several = members
            .filter(|seen| seen.process.job.is_none() && !seen.queues.is_empty())
            .any(|seen| seen.process.rank.is_some_and(|rank| !ranks.insert(rank)));
        if is_several { group(places, siblings) } else { vec![places] }
    };
    group((0..all.len()).collect(), key).into_iter().flat_map(apart).collect()
}

/// Drops the processes that have no queue, and are the child or the parent of one that has. Data
/// loaders and launchers hold `/dev/kfd` and a rank's variables, and take no part in collectives.
pub fn drop_helpers(all: &mut Vec<Observation>) {
    let workers = all.iter().filter(|seen| !seen.queues.is_empty());
    let (pids, parents): (BTreeSet<_>, BTreeSet<_>) = workers
        .map(|Observation { host, process, .. }| {
            ((host.clone(), Some(process.owner.pid)), (host.clone(), process.ppid))
        })
        .unzip();
    all.retain(|Observation { host, process, queues, .. }| {
        !queues.is_empty()
            || !pids.contains(&(host.clone(), process.ppid))
                && !parents.contains(&(host.clone(), Some(process.owner.pid)))
    });
}
