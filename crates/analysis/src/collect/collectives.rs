//! RCCL's calls, and the kernels that they launched.
//!
//! A kernel names the HIP call that launched it, whose parent is the RCCL call. Inside a group,
//! that is `ncclGroupEnd`. These records come in any order, so each call is settled only once many
//! newer ones have come.

use std::collections::VecDeque;

use hsatrace_trace::{Call, Domain, Value};
use rustc_hash::FxHashMap;

use super::{calls::Role, clock::Clock, context::kept};
use crate::{
    Basis,
    registry::Registry,
    rows::{CollectiveRow, sum_all},
};

const MAX_UNSETTLED: usize = 1 << 16;

/// A process and a correlation.
type Key = (usize, u64);

#[derive(Default)]
pub struct Collectives {
    rows: Registry<(String, Option<u64>), CollectiveRow, 1024>,
    calls: FxHashMap<Key, Unsettled>,
    order: VecDeque<Key>,
    /// By process and thread.
    groups: Registry<(usize, u32), Group, 4096>,
}

#[derive(Default)]
struct Unsettled {
    parent: Option<u64>,
    /// The row, and the bytes that this call's kernels move.
    moves: Option<(usize, f64)>,
    kernels: u64,
    unmeasured: u64,
    time_ns: f64,
}

#[derive(Default)]
struct Group {
    depth: u32,
    moves: Option<(usize, f64)>,
}

impl Collectives {
    #[inline]
    pub fn called(
        &mut self,
        process: usize,
        call: &Call,
        role: Role,
        clock: &mut Clock,
    ) -> Option<()> {
        if role == Role::Launch && call.parent.is_some() {
            self.unsettled((process, call.correlation)).parent = call.parent;
        }
        if call.function.domain != Domain::Rccl
            || clock.clip(call.start_ns, call.start_ns).is_none()
        {
            return Some(());
        }
        let number = |name| match *call.arg(name)? {
            Value::Unsigned(number) => Some(number),
            Value::Signed(number) => number.try_into().ok(),
            _ => None,
        };
        let group = self.groups.row(&(process, call.tid), Group::default)?;
        match call.function.name.as_str() {
            "ncclGroupStart" => group.depth = group.depth.saturating_add(1),
            "ncclGroupEnd" => group.depth = group.depth.saturating_sub(1),
            // It ends the group, and launches nothing.
            "ncclGroupSimulateEnd" => {
                group.depth = group.depth.saturating_sub(1);
                group.moves.take_if(|_| group.depth == 0);
            }
            name if call.arg("count").or(call.arg("bytes")).is_some() && !call.failed() => {
                let (key, bytes) = ((kept(name), number("world_size")), number("bytes"));
                let id = self.rows.id(&key, || CollectiveRow::new(key.0.clone(), key.1))?;
                let row = &mut self.rows[id];
                row.calls += 1;
                row.bytes = sum_all(row.bytes, bytes);
                // One kernel serves a whole group, and is credited to its first operation.
                group.moves.get_or_insert((id, 0.0)).1 += bytes.map_or(f64::NAN, |b| b as f64);
            }
            _ => {}
        }
        if group.depth == 0 && group.moves.is_some() {
            let moves = group.moves.take();
            self.unsettled((process, call.correlation)).moves = moves;
        }
        Some(())
    }

    pub fn ran(&mut self, process: usize, correlation: u64, measured_ns: Option<u64>) {
        let call = self.unsettled((process, correlation));
        call.kernels += 1;
        call.unmeasured += u64::from(measured_ns.is_none());
        call.time_ns += measured_ns.unwrap_or(0) as f64;
    }

    pub fn sampled(&mut self, process: usize, correlation: u64, ns: f64) {
        self.unsettled((process, correlation)).time_ns += ns;
    }

    pub fn finish(mut self) -> Vec<CollectiveRow> {
        while !self.order.is_empty() {
            self.settle_oldest();
        }
        self.rows.into_rows()
    }

    fn unsettled(&mut self, key: Key) -> &mut Unsettled {
        if self.order.len() > MAX_UNSETTLED {
            self.settle_oldest();
        }
        self.calls.entry(key).or_insert_with(|| {
            self.order.push_back(key);
            Unsettled::default()
        })
    }

    /// A call returns before its parent does, so it is also settled first.
    fn settle_oldest(&mut self) -> Option<()> {
        let key = self.order.pop_front()?;
        let call = self.calls.remove(&key).filter(|call| call.kernels > 0)?;
        if let Some((row, bytes)) = call.moves {
            let basis = if call.unmeasured == 0 { Basis::Measured } else { Basis::Sampled };
            self.rows[row].add_kernels(bytes, call.time_ns, Some(basis));
        } else {
            let parent = self.calls.get_mut(&(key.0, call.parent?))?;
            parent.kernels += call.kernels;
            parent.unmeasured += call.unmeasured;
            parent.time_ns += call.time_ns;
        }
        Some(())
    }
}
