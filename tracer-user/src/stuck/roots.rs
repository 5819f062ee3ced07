//! Where a job's waits end.
//!
//! Processes and waits are the nodes of a graph: a process leads to the waits that it is in, and a
//! wait to the processes that have not joined it. What has no way out is a root of the hang.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::{
    algo::kosaraju_scc,
    graph::{DiGraph, NodeIndex},
};

use super::{Observation, State, chain::Wait, phrases::label};

pub enum Root {
    /// It waits for nobody.
    Process(usize),
    /// These waits need each other's processes, which are given for each.
    Cycle(Vec<(usize, Vec<usize>)>),
    /// Every rank that was seen has joined this wait.
    Wait(usize),
}

pub fn roots(all: &[Observation], job: &[usize], waits: &[Wait]) -> Vec<Root> {
    let node =
        |place: &usize| (waits.len() + job.binary_search(place).expect("it is of the job")) as u32;
    let edges = (0..).zip(waits).flat_map(|(id, wait)| {
        let inward = wait.waiters.iter().map(move |place| (node(place), id));
        inward.chain(wait.awaited.iter().map(move |place| (id, node(place))))
    });
    let mut graph = DiGraph::<(), ()>::new();
    (0..waits.len() + job.len()).for_each(|_| _ = graph.add_node(()));
    graph.extend_with_edges(edges);
    let root = |nodes: Vec<NodeIndex>| {
        let inside = BTreeSet::from_iter(nodes.iter().map(|node| node.index()));
        let mut next = nodes.iter().flat_map(|&node| graph.neighbors(node));
        next.all(|node| inside.contains(&node.index())).then_some(())?;
        let of_cycle = |&id: &usize| {
            let waiters =
                waits[id].waiters.iter().filter(|it| inside.contains(&(node(it) as usize)));
            (id, waiters.copied().collect())
        };
        Some(match (&nodes[..], nodes[0].index().checked_sub(waits.len())) {
            ([_], None) => Root::Wait(nodes[0].index()),
            ([only], Some(index)) => {
                let is_awaited =
                    graph.neighbors_directed(*only, petgraph::Incoming).next().is_some();
                (is_awaited || all[job[index]].state == State::Waiting)
                    .then_some(Root::Process(job[index]))?
            }
            _ => Root::Cycle(core(waits, inside.range(..waits.len()).map(of_cycle).collect())),
        })
    };
    kosaraju_scc(&graph).into_iter().filter_map(root).collect()
}

/// The waits of a cycle that need each other directly, if any do. Once a rank has skipped a
/// collective and entered the world's, every rank is in the cycle, though most only wait.
fn core(waits: &[Wait], cycle: Vec<(usize, Vec<usize>)>) -> Vec<(usize, Vec<usize>)> {
    let mut waits_of = BTreeMap::<_, Vec<_>>::new();
    for (id, waiters) in &cycle {
        waiters.iter().for_each(|&place| waits_of.entry(place).or_default().push(*id));
    }
    // By two waits: the processes that the first needs, and that are in the second.
    let mut needs = BTreeMap::<_, Vec<_>>::new();
    for &(id, _) in &cycle {
        for &place in &waits[id].awaited {
            let theirs = waits_of.get(&place).into_iter().flatten();
            theirs.for_each(|&other| needs.entry((id, other)).or_default().push(place));
        }
    }
    let mut core = BTreeMap::<_, BTreeSet<usize>>::new();
    for (&(id, other), places) in &needs {
        if needs.contains_key(&(other, id)) {
            core.entry(other).or_default().extend(places);
        }
    }
    // The stages of a pipeline each have a wait of their own, and are compared as one.
    let labels = BTreeSet::from_iter(core.keys().map(|&id| label(waits[id].place)));
    let narrow = |(id, waiters): (usize, _)| match core.get(&id) {
        Some(places) => Some((id, Vec::from_iter(places.iter().copied()))),
        None => {
            (core.is_empty() || labels.contains(&label(waits[id].place))).then_some((id, waiters))
        }
    };
    cycle.into_iter().filter_map(narrow).collect()
}
