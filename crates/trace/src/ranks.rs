//! A process's rank, and which ranks are nobody's. It is read from the environment, which children
//! inherit: workers that Ray or `mp.spawn` start all show their launcher's.

use std::{collections::BTreeMap, ops::Range};

use crate::Process;

/// The variables of a rank and of the number of ranks. Launchers start one another, as `srun`
/// does `torchrun`, so the innermost comes first.
const RANK_VARIABLES: [(&str, &str); 5] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
];

/// The rank and the number of ranks, from the variables that `number` gives. Slurm calls a batch
/// script task 0 of all that the job asked for, though none of those has been started.
pub fn in_environment(
    number: impl Fn(&str) -> Option<u32>,
    step: Option<&str>,
) -> (Option<u32>, Option<u32>) {
    let is_task = step.is_none_or(|step| step.parse::<u32>().is_ok());
    let slurms = is_task.then_some(("SLURM_PROCID", "SLURM_NTASKS"));
    let mut launchers = RANK_VARIABLES.into_iter().chain(slurms);
    let launcher = launchers.find(|(rank, _)| number(rank).is_some());
    launcher.map_or((None, None), |(rank, size)| (number(rank), number(size)))
}

/// What is compared of a process that uses a GPU.
#[derive(Clone, Debug, Default)]
pub struct Claim {
    pid: u32,
    ppid: Option<u32>,
    rank: Option<(u32, Option<u32>)>,
    step: Option<(String, Option<String>)>,
    /// A rank that is started again after a failure shares nothing with its last process.
    pub life_ns: Range<u64>,
}

impl Claim {
    /// That of a process that has not ended.
    pub fn of(process: &Process) -> Self {
        Self {
            pid: process.owner.pid,
            ppid: process.ppid,
            rank: process.rank.map(|rank| (rank, process.world_size)),
            step: process.job.clone().map(|job| (job, process.job_step.clone())),
            life_ns: process.start_ns.unwrap_or(0)..u64::MAX,
        }
    }

    fn meets(&self, other: &Self) -> bool {
        self.life_ns.start < other.life_ns.end && other.life_ns.start < self.life_ns.end
    }
}

/// Those of one machine's GPU processes that share their rank with another.
pub fn heirs<T>(workers: impl IntoIterator<Item = T>, claim: impl Fn(&T) -> Claim) -> Vec<T> {
    let workers: Vec<_> = workers.into_iter().collect();
    let claims: Vec<_> = workers.iter().map(claim).collect();
    workers.into_iter().zip(inherited(&claims)).filter_map(|(it, is)| is.then_some(it)).collect()
}

/// For each, whether it shares its rank with another.
fn inherited(claims: &[Claim]) -> Vec<bool> {
    let among_siblings = shared(claims, |claim| Some((claim.rank?, claim.ppid?, &claim.step)));
    let mut in_family = shared(claims, |claim| Some((claim.rank?, claim.step.as_ref()?)));
    let by_pid: BTreeMap<_, _> = claims.iter().zip(0..).map(|(it, at)| (it.pid, at)).collect();
    let mut dealt = BTreeMap::new();
    for (place, claim) in claims.iter().enumerate().filter(|(_, claim)| claim.rank.is_some()) {
        let parent = claim.ppid.and_then(|ppid| by_pid.get(&ppid));
        if let Some(&parent) = parent
            && claims[parent].rank == claim.rank
            && claims[parent].meets(claim)
        {
            (in_family[place], in_family[parent]) = (true, true);
        }
        let (first, differs) = dealt.entry(claim.ppid).or_insert((claim.rank, false));
        *differs |= *first != claim.rank && claim.ppid.is_some();
    }
    // A parent whose children have different ranks gave each its own.
    let is_dealt = |claim: &Claim| dealt.get(&claim.ppid).is_some_and(|dealt| dealt.1);
    let is_inherited = |(at, claim)| among_siblings[at] || in_family[at] && !is_dealt(claim);
    claims.iter().enumerate().map(is_inherited).collect()
}

/// Takes the rank from each that shares it. They all run now, on one machine.
pub fn disown<'a>(processes: impl IntoIterator<Item = &'a mut Process>) {
    for process in heirs(processes, |process| Claim::of(process)) {
        (process.rank, process.world_size) = (None, None);
    }
}

/// For each, whether another process had its key at the same time.
fn shared<'a, K: Ord>(claims: &'a [Claim], key: impl Fn(&'a Claim) -> Option<K>) -> Vec<bool> {
    let keyed = claims.iter().zip(0..).filter_map(|(claim, at)| Some((key(claim)?, claim, at)));
    let mut keyed: Vec<(K, &Claim, usize)> = keyed.collect();
    keyed.sort_by(|a, b| (&a.0, a.1.life_ns.start).cmp(&(&b.0, b.1.life_ns.start)));
    let mut is_shared = vec![false; claims.len()];
    for group in keyed.chunk_by(|a, b| a.0 == b.0) {
        let mut last_to_end = &group[0];
        for next in &group[1..] {
            if next.1.pid != last_to_end.1.pid && next.1.meets(last_to_end.1) {
                (is_shared[next.2], is_shared[last_to_end.2]) = (true, true);
            }
            last_to_end = std::cmp::max_by_key(last_to_end, next, |it| it.1.life_ns.end);
        }
    }
    is_shared
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each is a pid, its parent and its rank.
    fn claims(job: Option<&str>, family: &[(u32, u32, u32)]) -> Vec<Claim> {
        let claim = |&(pid, ppid, rank)| Claim {
            pid,
            ppid: Some(ppid),
            rank: Some((rank, None)),
            step: job.map(|job| (job.into(), None)),
            life_ns: 0..u64::MAX,
        };
        family.iter().map(claim).collect()
    }

    #[test]
    fn workers_lose_their_launchers_rank_and_ranks_that_were_dealt_stay() {
        let lost = |job, family| inherited(&claims(job, family));
        assert_eq!(lost(None, &[(2, 1, 0), (3, 1, 0), (5, 4, 0)]), [true, true, false]);
        assert_eq!(lost(Some("7"), &[(2, 1, 0), (5, 4, 0)]), [true, true]);
        assert_eq!(lost(None, &[(2, 1, 0), (3, 2, 0)]), [true, true]);
        assert_eq!(lost(Some("7"), &[(2, 1, 0), (3, 1, 1), (4, 2, 0)]), [false, false, true]);
        let two_runs = [(2, 1, 0), (3, 1, 1), (5, 4, 0), (6, 4, 1)];
        assert_eq!(lost(Some("7"), &two_runs), [false; 4]);
    }

    #[test]
    fn a_restart_or_an_exec_shares_nothing() {
        let mut restarted = claims(Some("7"), &[(2, 1, 0), (3, 1, 0)]);
        (restarted[0].life_ns.end, restarted[1].life_ns.start) = (10, 10);
        assert_eq!(inherited(&restarted), [false; 2]);
        assert_eq!(inherited(&claims(Some("7"), &[(2, 1, 0), (2, 1, 0)])), [false; 2]);
    }
}
