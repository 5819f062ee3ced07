//! Who waits for whom in one job.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Cause, Observation, State,
    communicators::{Communicator, Pending},
    ranks::{self, Members},
    roots::{Root, roots},
};
use crate::process::rccl::{Operation, Transfer};

/// So many different collectives of one communicator are compared with all its ranks.
const MAX_COLLECTIVES: usize = 64;
/// The calls that free a communicator.
const TEARDOWN: [&str; 2] = ["ncclCommDestroy", "ncclCommAbort"];

/// Processes that wait in one operation or call. They go by their places among the observations.
pub struct Wait<'a> {
    pub place: Place<'a>,
    pub waiters: Vec<usize>,
    pub awaited: Vec<usize>,
    /// Whether it needs each of `awaited`, and not just some.
    pub is_sure: bool,
    /// How many of the ranks that it may need were not seen.
    pub unseen: usize,
    /// The ranks that have gone past it.
    pub finished: Vec<usize>,
}

#[derive(Clone, Copy)]
pub enum Place<'a> {
    Operation(&'a Communicator, &'a Pending),
    Call(&'a str),
}

pub struct Chain<'a> {
    pub waits: Vec<Wait<'a>>,
    pub roots: Vec<Root>,
}

impl<'a> Chain<'a> {
    /// `None` if no process waits for another, or if queues tell more: a process waits in a kernel
    /// that no communicator owns, or all wait in one, in operations that cannot be read.
    /// `has_all_ranks` is whether no rank of the job is known to be missing.
    pub fn follow(all: &'a [Observation], job: &[usize], has_all_ranks: bool) -> Option<Self> {
        let communicators = ranks::communicators(all, job);
        let mut waits =
            Vec::from_iter(communicators.iter().flat_map(|it| operations(all, job, it)));
        let in_operation = BTreeSet::from_iter(waits.iter().flat_map(|wait| wait.waiters.clone()));
        let is_own_cause =
            |place: usize| all[place].is_stopped() || all[place].hung_queue().is_some();
        let is_understood = |place: &usize| match all[*place].cause() {
            Some(Cause::Collective) => in_operation.contains(place),
            cause => cause != Some(Cause::Unsure),
        };
        let mut in_calls = BTreeMap::<_, Vec<_>>::new();
        for &place in job.iter().filter(|&&it| !in_operation.contains(&it) && !is_own_cause(it)) {
            if let Some(call) = all[place].stays_in_rccl() {
                in_calls.entry(call).or_default().push(place);
            }
        }
        let is_read = |&place: &usize| {
            all[place].communicators.is_some() || all[place].state == State::Unreadable
        };
        if !job.iter().all(is_understood) || !waits.is_empty() && !job.iter().all(is_read) {
            return None;
        }
        waits.extend(in_calls.into_iter().filter_map(|(name, waiters)| {
            call(all, job, has_all_ranks, &communicators, name, waiters)
        }));
        for wait in &mut waits {
            // A stopped rank's kernel runs, but nothing moves its data over the network.
            wait.awaited.extend(
                wait.waiters
                    .extract_if(.., |&mut place| is_own_cause(place))
                    .filter(|&it| all[it].is_stopped()),
            );
        }
        waits.retain(|wait| !wait.waiters.is_empty());
        let chain = Self { roots: roots(all, job, &waits), waits };
        let are_all_inside = job.iter().all(|it| in_operation.contains(it) || !all[*it].is_rank());
        let needs_queues = are_all_inside && chain.is_opaque();
        (!chain.waits.is_empty() && !needs_queues).then_some(chain)
    }

    /// Whether the hang lies between operations of one communicator that cannot be compared.
    fn is_opaque(&self) -> bool {
        let ids = BTreeSet::from_iter(self.waits.iter().map(|wait| wait.place.communicator()));
        let is_between = |root: &Root| match *root {
            Root::Process(_) => false,
            Root::Wait(id) => self.waits[id].unseen == 0,
            Root::Cycle(_) => true,
        };
        ids.len() == 1
            && self.waits.iter().any(|wait| wait.place.is_unknown())
            && self.roots.iter().all(is_between)
    }
}

impl Place<'_> {
    pub fn communicator(self) -> Option<u64> {
        match self {
            Self::Operation(communicator, _) => Some(communicator.id.0),
            Self::Call(_) => None,
        }
    }

    /// Whether it is a kernel whose arguments are not understood.
    pub fn is_unknown(self) -> bool {
        matches!(self, Self::Operation(_, Pending { operation: None, .. }))
    }
}

fn running(communicator: &Communicator) -> Option<&Pending> {
    communicator.pending.as_ref().filter(|pending| pending.running)
}

/// The waits in one communicator: one for each rank's sends and receives, and one for each
/// collective that any rank is in.
fn operations<'a>(all: &[Observation], job: &[usize], members: &Members<'a>) -> Vec<Wait<'a>> {
    let is_numbered = members.iter().filter_map(|it| running(it.1)).all(|it| it.number.is_some());
    let key = |it: &Communicator| {
        let pending = running(it).filter(|pending| pending.transfers.is_empty())?;
        Some((pending.operation, pending.bytes, pending.number.filter(|_| is_numbered)))
    };
    let by_rank = BTreeMap::from_iter(members.iter().map(|&(place, it)| (it.rank, (place, it))));
    let (mut waits, mut by_key) = (Vec::new(), BTreeMap::<_, Members>::new());
    for &(place, own) in members {
        match (key(own), running(own)) {
            (Some(key), _) => by_key.entry(key).or_default().push((place, own)),
            (None, Some(pending)) => waits.push(transfers(all, &by_rank, place, own, pending)),
            (None, None) => {}
        }
    }
    let outsiders = if by_key.is_empty() { Vec::new() } else { outsiders(all, job, members) };
    for (index, (collective, inside)) in by_key.iter().enumerate() {
        let (own, Some(pending)) = (inside[0].1, running(inside[0].1)) else { continue };
        let mut wait = Wait::new(Place::Operation(own, pending));
        wait.waiters.extend(inside.iter().map(|it| it.0));
        // Where every rank has a size of its own, the first few waits lead to all the rest.
        let others = if index < MAX_COLLECTIVES {
            members
        } else {
            &by_key.values().next().expect("it has this one")[..1]
        };
        for &(place, other) in others.iter().filter(|it| key(it.1) != Some(*collective)) {
            if other.has_finished(pending) { &mut wait.finished } else { &mut wait.awaited }
                .push(place);
        }
        wait.unseen = (own.size as usize).saturating_sub(members.len() + outsiders.len());
        wait.awaited.extend(outsiders.iter().filter(|_| index < MAX_COLLECTIVES));
        waits.push(wait);
    }
    waits
}

/// A rank waits for each peer that is not in the matching send or receive.
fn transfers<'a>(
    all: &[Observation],
    by_rank: &BTreeMap<u32, (usize, &Communicator)>,
    place: usize,
    own: &'a Communicator,
    pending: &'a Pending,
) -> Wait<'a> {
    let is_met = |transfer: &&Transfer| {
        let is_send = transfer.operation == Operation::Send;
        let operation = if is_send { Operation::Recv } else { Operation::Send };
        let peer = by_rank.get(&transfer.peer).filter(|it| !all[it.0].is_stopped());
        let answer = Transfer { operation, peer: own.rank, ..**transfer };
        peer.and_then(|it| running(it.1)).is_some_and(|it| it.transfers.contains(&answer))
    };
    let peers =
        BTreeSet::from_iter(pending.transfers.iter().filter(|it| !is_met(it)).map(|it| it.peer));
    let awaited = Vec::from_iter(peers.iter().filter_map(|peer| Some(by_rank.get(peer)?.0)));
    Wait {
        waiters: vec![place],
        unseen: peers.len() - awaited.len(),
        awaited,
        // A peer that is done with its part looks like one that has not begun.
        is_sure: peers.len() == 1
            || !matches!(pending.operation, Some(Operation::Send | Operation::Recv)),
        ..Wait::new(Place::Operation(own, pending))
    }
}

/// If a communicator is of the whole job: the ranks that were read, and do not have it.
fn outsiders(all: &[Observation], job: &[usize], members: &Members) -> Vec<usize> {
    let is_alike = |&(place, it): &(usize, &Communicator)| {
        all[place].place() == Some((it.rank, Some(it.size)))
    };
    if members.len() == members[0].1.size as usize || !members.iter().all(is_alike) {
        return Vec::new();
    }
    let lacking = BTreeSet::from_iter(ranks::lacking(members));
    let is_outside = |&place: &usize| {
        all[place].communicators.is_some()
            && all[place].process.rank.is_some_and(|it| lacking.contains(&it))
    };
    job.iter().copied().filter(is_outside).collect()
}

/// A call does not say which communicator it is for. If one of the callers' is still being set up,
/// they wait for the ranks that it lacks, and otherwise for any that is not in the call. `None` if
/// they free one that all its other ranks have freed.
fn call<'a>(
    all: &[Observation],
    job: &[usize],
    has_all_ranks: bool,
    communicators: &[Members],
    name: &'a str,
    waiters: Vec<usize>,
) -> Option<Wait<'a>> {
    let is_waiter = |place: &usize| waiters.binary_search(place).is_ok();
    let theirs =
        Vec::from_iter(communicators.iter().filter(|it| it.iter().any(|it| is_waiter(&it.0))));
    let missing = |members: &Members| members[0].1.size as usize - members.len();
    let unseen = theirs.iter().map(|it| missing(it)).max().unwrap_or(0);
    let has_room = unseen > 0 || waiters.iter().any(|&it| all[it].communicators().next().is_none());
    let is_member = |place: usize| all[place].communicators().next().is_some();
    let takes_part = |&place: &usize| {
        let seen = &all[place];
        let may_join = || {
            seen.process.rank.is_some() || waiters.iter().any(|&it| seen.is_sibling_of(&all[it]))
        };
        seen.state != State::Unreadable && (is_member(place) || has_room && may_join())
    };
    let mut others =
        Vec::from_iter(job.iter().copied().filter(|it| !is_waiter(it) && takes_part(it)));
    let partial = Vec::from_iter(theirs.iter().copied().filter(|it| missing(it) > 0));
    let late = partial.iter().find_map(|members| {
        let inside = BTreeSet::from_iter(members.iter().map(|it| it.0));
        let outside = Vec::from_iter(others.iter().copied().filter(|it| !inside.contains(it)));
        // The ranks that it lacks may be on another machine, unless these have no other place.
        let is_known = |&it: &usize| {
            if all[it].process.rank.is_some() { has_all_ranks } else { !is_member(it) }
        };
        // A caller that is outside it may be the one that it lacks, with another id.
        let fits = |outside: &Vec<usize>| {
            outside.len() == missing(members)
                && outside.iter().all(is_known)
                && waiters.iter().all(|it| inside.contains(it))
        };
        let by_rank = Some(outsiders(all, job, members)).filter(|it| !it.is_empty());
        by_rank.or(Some(outside).filter(fits))
    });
    let largest = theirs.iter().map(|members| members[0].1.size).max();
    let is_all_seen = late.is_some()
        || has_all_ranks
            && job.iter().all(|&it| all[it].state != State::Unreadable)
            && waiters.iter().all(|&it| all[it].process.world_size >= largest);
    let wait = Wait { is_sure: false, ..Wait::new(Place::Call(name)) };
    if TEARDOWN.contains(&name) && is_all_seen && !partial.is_empty() {
        let awaited = holders(&theirs, &partial, is_waiter);
        return (!awaited.is_empty()).then_some(Wait { waiters, awaited, ..wait });
    }
    let unseen = if is_all_seen { 0 } else { unseen };
    // With a rank unseen, that is likelier than one that has no part in this.
    others.retain(|_| unseen == 0 || name.contains("Init") || name.contains("Group"));
    Some(Wait { is_sure: late.is_some(), awaited: late.unwrap_or(others), unseen, waiters, ..wait })
}

/// The other ranks that still hold a communicator which the callers may be freeing. For each caller,
/// those are the `partial` ones that some ranks have freed, or else all of `theirs`.
fn holders(
    theirs: &[&Members],
    partial: &[&Members],
    is_caller: impl Fn(&usize) -> bool,
) -> Vec<usize> {
    let places = |members: &&Members| Vec::from_iter(members.iter().map(|it| it.0));
    let mut holders = BTreeSet::from_iter(partial.iter().flat_map(places));
    let has_no_partial = |place: &usize| is_caller(place) && !holders.contains(place);
    let whole = theirs.iter().map(places).filter(|it| it.iter().any(has_no_partial));
    holders.extend(Vec::from_iter(whole.flatten()));
    holders.into_iter().filter(|it| !is_caller(it)).collect()
}

impl<'a> Wait<'a> {
    fn new(place: Place<'a>) -> Self {
        let (waiters, awaited, finished) = Default::default();
        Self { place, waiters, awaited, is_sure: true, unseen: 0, finished }
    }
}
