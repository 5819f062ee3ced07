//! What communicators tell of a job: who is in it, and the ranks of workers that have no `RANK`.

use std::collections::{BTreeMap, BTreeSet};

use hsatrace_trace::Address;
use petgraph::unionfind::UnionFind;

use super::{Observation, communicators::Communicator, jobs::Run};

/// The members of one communicator that were seen, each with its place among the observations.
pub type Members<'a> = Vec<(usize, &'a Communicator)>;

/// The communicators of these processes. One whose ranks contradict each other is left out.
pub fn communicators<'a>(all: &'a [Observation], places: &[usize]) -> Vec<Members<'a>> {
    // Anyone can make up an id, but not another's user.
    let mut by_id = BTreeMap::<(Address, Option<u32>), Members>::new();
    for &place in places {
        for communicator in all[place].communicators() {
            by_id
                .entry((communicator.id, all[place].process.uid))
                .or_default()
                .push((place, communicator));
        }
    }
    let is_sound = |members: &Members| {
        let mut ranks = BTreeSet::new();
        members.iter().all(|(_, it)| it.size == members[0].1.size && ranks.insert(it.rank))
    };
    by_id.into_values().filter(is_sound).collect()
}

/// The ranks of a communicator that none of `members` has.
pub fn lacking(members: &Members) -> impl Iterator<Item = u32> + use<> {
    let seen = BTreeSet::from_iter(members.iter().map(|(_, it)| it.rank));
    (0..members[0].1.size.min(crate::process::rccl::MAX_RANKS))
        .filter(move |rank| !seen.contains(rank))
}

/// Forgets the ranks that [`assign`] gave, since it saw less than will be seen now.
pub fn forget(all: &mut [Observation]) {
    for seen in all.iter_mut().filter(|seen| seen.rank_from.is_some()) {
        (seen.process.rank, seen.process.world_size, seen.rank_from) = (None, None, None);
    }
}

/// Joins the runs that share a communicator. Workers that have no ranks are one run only by their
/// parent or pod, so they are split where their communicators have nobody in common.
pub fn regroup(all: &[Observation], runs: Vec<Run>) -> Vec<Run> {
    let mut joined = UnionFind::new(all.len());
    for members in communicators(all, &Vec::from_iter(0..all.len())) {
        members.iter().for_each(|member| _ = joined.union(member.0, members[0].0));
    }
    let mut is_whole = vec![false; all.len()];
    for Run { places, is_whole: is_run_whole, .. } in runs {
        let has_only_communicators = |&place: &usize| {
            all[place].place().is_none() && all[place].communicators().next().is_some()
        };
        let is_guess = places.iter().all(has_only_communicators);
        for &place in &places {
            is_whole[place] = is_run_whole;
            if !is_guess {
                joined.union(place, places[0]);
            }
        }
    }
    let mut runs = BTreeMap::<_, Vec<_>>::new();
    (0..all.len()).for_each(|place| runs.entry(joined.find_mut(place)).or_default().push(place));
    let run = |places: Vec<usize>| Run { is_whole: places.iter().all(|&it| is_whole[it]), places };
    let mut runs = Vec::from_iter(runs.into_values().map(run));
    runs.sort_by_key(|run| run.places[0]);
    runs
}

/// Where no worker of a run has a rank, they get those of the largest communicator, if all that
/// have any are in it.
pub fn assign(all: &mut [Observation], places: &[usize]) {
    if places.iter().any(|&place| all[place].process.rank.is_some()) {
        return;
    }
    let (inside, outside): (Vec<_>, Vec<_>) =
        places.iter().partition(|&&place| all[place].communicators().next().is_some());
    let mut largest = communicators(all, places);
    let Some(size) = largest.iter().map(|members| members[0].1.size).max() else { return };
    largest.retain(|members| {
        members[0].1.size == size && members.iter().map(|it| it.0).eq(inside.iter().copied())
    });
    let ranks =
        |members: &Members| Vec::from_iter(members.iter().map(|(place, it)| (*place, it.rank)));
    let Some(world) =
        largest.first().filter(|&first| largest.iter().all(|it| ranks(it) == ranks(first)))
    else {
        return;
    };
    let (mut ranks, id) = (ranks(world), world[0].1.id);
    // If one rank has yet to join, and one sibling is left, that is the one.
    let is_awaited = inside.iter().any(|&it: &usize| all[it].stays_in_rccl().is_some());
    let is_like = |&it: &usize| inside.iter().any(|&member| all[it].is_sibling_of(&all[member]));
    let late = Vec::from_iter(outside.into_iter().filter(|it| is_awaited && is_like(it)));
    if let ([late], [rank]) = (&late[..], &Vec::from_iter(lacking(world).take(2))[..]) {
        ranks.push((*late, *rank));
    }
    for (place, rank) in ranks {
        let seen = &mut all[place];
        (seen.process.rank, seen.process.world_size, seen.rank_from) =
            (Some(rank), Some(size), Some(id));
    }
}
