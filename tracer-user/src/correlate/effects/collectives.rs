//! Fills in what an RCCL call is not passed: its rank, its communicator's size, and its group.

use hsatrace_trace::{Call, Value, is_failure};
use rustc_hash::FxHashMap;

use super::{Doubt, number};
use crate::catalog::Role;

const MAX_COMMUNICATORS: usize = 1 << 14;

struct Group {
    /// The correlation of its outermost `ncclGroupStart`.
    id: u64,
    depth: u64,
}

#[derive(Default)]
pub struct Collectives {
    /// Each one's rank and size.
    communicators: FxHashMap<u64, [Option<u64>; 2]>,
    /// By thread.
    groups: FxHashMap<u32, Group>,
    pub(super) communicators_doubt: Doubt,
    pub(super) groups_doubt: Doubt,
}

impl Collectives {
    pub(super) fn note_lost(&mut self, role: Role, span_ns: [u64; 2]) {
        match role {
            Role::CommInit { .. } | Role::CommDestroy { .. } => {
                self.communicators_doubt.add(span_ns)
            }
            Role::GroupStart { .. } | Role::GroupEnd { .. } => self.groups_doubt.add(span_ns),
            _ => {}
        }
    }

    pub(super) fn called(&mut self, role: Role, call: &mut Call) {
        if self.communicators_doubt.precedes(call.start_ns) {
            self.communicators.clear();
        }
        if self.groups_doubt.precedes(call.start_ns) {
            self.groups.clear();
        }
        if let Role::GroupStart { .. } = role {
            self.groups
                .entry(call.tid)
                .or_insert(Group { id: call.correlation, depth: 0 })
                .depth += 1;
        }
        self.describe(role, call);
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
        let (comm, told) = match role {
            Role::CommInit { comm, rank, world_size } => (comm, [rank, world_size]),
            Role::CommRank { comm, rank } => (comm, [Some(rank), None]),
            Role::CommCount { comm, world_size } => (comm, [None, Some(world_size)]),
            Role::CommDestroy { comm } => (comm, [None; 2]),
            _ => return None,
        };
        let comm = number(call, comm)?;
        let known = self.communicators.remove(&comm);
        let known =
            known.filter(|_| matches!(role, Role::CommRank { .. } | Role::CommCount { .. }));
        let known = [0, 1].map(|at| number(call, told[at]).or(known.and_then(|known| known[at])));
        if known != [None; 2] && self.communicators.len() < MAX_COMMUNICATORS {
            self.communicators.insert(comm, known);
        }
        Some(())
    }

    pub fn describe(&self, role: Role, call: &mut Call) {
        let value = |number: Option<u64>| number.map_or(Value::Unknown, Value::Unsigned);
        if let Role::Collective { comm, rank, world_size, .. } = role
            && let Some(known) = number(call, comm).and_then(|comm| self.communicators.get(&comm))
        {
            [call.args[rank], call.args[world_size]] = known.map(value);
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
