//! Fills in what an RCCL call is not passed: its rank, its communicator's size and id, and its group.
//!
//! The probe reads the first three in the communicator. Where the calls that made or queried the
//! communicator were seen, their values check what the probe read, and serve in its place.

use hsatrace_trace::{Call, Value, is_failure};
use rustc_hash::FxHashMap;

use super::{LossWindow, Span, number};
use crate::{catalog::Role, correlate::Entered, process::rccl::Identity};

const MAX_COMMUNICATORS: usize = 1 << 14;

/// A process's place in a communicator, as far as it is known.
#[derive(Clone, Copy, Default)]
struct Membership {
    rank: Option<u64>,
    size: Option<u64>,
}

struct Group {
    /// The correlation of its outermost `ncclGroupStart`.
    id: u64,
    depth: u64,
}

#[derive(Default)]
pub struct Collectives {
    /// What calls have reported of each communicator.
    communicators: FxHashMap<u64, Membership>,
    /// By thread.
    groups: FxHashMap<u32, Group>,
    pub(super) communicators_lost: LossWindow,
    pub(super) groups_lost: LossWindow,
}

impl Collectives {
    pub(super) fn note_lost(&mut self, role: Role, span: Span) {
        match role {
            Role::CommInit { .. } | Role::CommDestroy { .. } => self.communicators_lost.add(span),
            Role::GroupStart { .. } | Role::GroupEnd { .. } => self.groups_lost.add(span),
            _ => {}
        }
    }

    pub(super) fn called(&mut self, entered: &Entered, call: &mut Call) {
        let role = entered.function.spec.role;
        if self.communicators_lost.precedes(call.start_ns) {
            self.communicators.clear();
        }
        if self.groups_lost.precedes(call.start_ns) {
            self.groups.clear();
        }
        if let Role::GroupStart { .. } = role {
            let outermost = Group { id: call.correlation, depth: 0 };
            self.groups.entry(call.tid).or_insert(outermost).depth += 1;
        }
        self.describe(entered, call);
        if let Role::GroupEnd { .. } = role
            && let Some(group) = self.groups.get_mut(&call.tid)
        {
            group.depth -= 1;
            if group.depth == 0 {
                self.groups.remove(&call.tid);
            }
        }
        if call.result.is_some_and(|result| !is_failure(call.function.domain, result)) {
            self.learn(role, call);
        }
    }

    fn learn(&mut self, role: Role, call: &Call) -> Option<()> {
        let (comm, rank, size) = match role {
            Role::CommInit { comm, rank, world_size } => (comm, rank, world_size),
            Role::CommRank { comm, rank } => (comm, Some(rank), None),
            Role::CommCount { comm, world_size } => (comm, None, Some(world_size)),
            Role::CommDestroy { comm } => (comm, None, None),
            _ => return None,
        };
        let comm = number(call, comm)?;
        let is_query = matches!(role, Role::CommRank { .. } | Role::CommCount { .. });
        let old = self.communicators.remove(&comm).filter(|_| is_query).unwrap_or_default();
        let (rank, size) = (number(call, rank).or(old.rank), number(call, size).or(old.size));
        if rank.or(size).is_some() && self.communicators.len() < MAX_COMMUNICATORS {
            self.communicators.insert(comm, Membership { rank, size });
        }
        Some(())
    }

    pub fn describe(&self, entered: &Entered, call: &mut Call) {
        let (spec, role) = (&entered.function.spec, entered.function.spec.role);
        let value = |number: Option<u64>| number.map_or(Value::Unknown, Value::Unsigned);
        if let Role::Collective { comm, rank, world_size, comm_id, .. } = role {
            let reported = number(call, comm).and_then(|comm| self.communicators.get(&comm));
            let Membership { rank: known_rank, size: known_size } =
                reported.copied().unwrap_or_default();
            let agrees = |read: &Identity| {
                known_rank.is_none_or(|rank| rank == u64::from(read.rank))
                    && known_size.is_none_or(|size| size == u64::from(read.size))
            };
            let read = spec.communicator_slot().and_then(|_| Identity::parse(&entered.input));
            let read = read.filter(agrees);
            call.args[rank] = value(read.map(|read| read.rank.into()).or(known_rank));
            call.args[world_size] = value(read.map(|read| read.size.into()).or(known_size));
            let id = read.and_then(|read| read.id());
            call.args[comm_id] = id.map_or(Value::Unknown, Value::Address);
        }
        if let Role::Collective { group, .. }
        | Role::GroupStart { group }
        | Role::GroupEnd { group } = role
        {
            call.args[group] = value(self.groups.get(&call.tid).map(|group| group.id));
        }
    }

    pub(super) fn end_thread(&mut self, tid: u32) {
        self.groups.remove(&tid);
    }
}
