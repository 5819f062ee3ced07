//! RCCL's calls, and the kernels that they launched.
//!
//! A kernel names the HIP call that launched it, whose parent is the RCCL call. Inside a group,
//! that is `ncclGroupEnd`. These records come in any order, so each call is settled only once many
//! newer ones have come.

use std::{collections::VecDeque, mem};

use hsatrace_trace::{Call, Domain, Value};
use rustc_hash::FxHashMap;

use super::{calls::Role, clock::Clock, context::kept};
use crate::{
    Basis, Group,
    registry::Registry,
    rows::{CollectiveRow, sum_all},
};

const MAX_UNSETTLED: usize = 1 << 16;
/// How many collectives are kept to be matched across ranks: of one process, and of one file.
pub const MAX_MATCHED: usize = 1 << 15;
const MAX_ALL_MATCHED: usize = 1 << 18;

/// A process and a correlation.
type Key = (usize, u64);

#[derive(Default)]
pub struct Collectives {
    pub rows: Registry<(String, Option<u64>), CollectiveRow, 1024>,
    pub communicators: Registry<Communicator, Communicator, 4096>,
    /// The first of each process, in the order of their records.
    pub runs: Vec<Run>,
    pub operations: Vec<Operation>,
    /// By process: how many of those two it has, and when the first that had no room came.
    kept: FxHashMap<usize, [usize; 2]>,
    pub full_ns: FxHashMap<usize, u64>,
    calls: FxHashMap<Key, Unsettled>,
    order: VecDeque<Key>,
    /// By process and thread.
    groups: Registry<(usize, u32), Group<Option<Moves>>, 4096>,
}

/// A process's place in a communicator, as far as it is known.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Communicator {
    pub process: usize,
    /// The same on each of its ranks.
    pub id: Option<String>,
    pub rank: Option<u64>,
    pub size: Option<u64>,
}

/// A dispatch of a kernel that communicates.
#[derive(Clone, Copy)]
pub struct Run {
    pub queue: usize,
    pub kernel: usize,
    /// From when it started, or samples first saw it, to when it had ended.
    pub time: (u64, u64),
    /// Measured or sampled.
    pub length_ns: u64,
    pub is_measured: bool,
    pub has_ended: bool,
    pub launched_ns: Option<u64>,
    pub has_operation: bool,
}

/// What finds a [`Run`] and its call again.
#[derive(Clone, Copy)]
pub struct RunId {
    place: Option<u32>,
    correlation: Option<u64>,
}

/// A call of a collective.
pub struct Operation {
    pub communicator: usize,
    pub row: usize,
    pub bytes: Option<u64>,
    /// Its number in its communicator, which PyTorch's profiler gives.
    pub sequence: Option<u64>,
    pub called_ns: u64,
    pub run: Option<usize>,
}

#[derive(Default)]
struct Unsettled {
    parent: Option<u64>,
    moves: Option<Moves>,
    kernels: u64,
    unmeasured: u64,
    time_ns: f64,
    run: Option<u32>,
}

/// What the kernels of one call serve. They are credited to the first operation of a group.
#[derive(Clone, Copy)]
struct Moves {
    row: usize,
    operation: Option<usize>,
    bytes: f64,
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
        if let Some(parent) = call.parent.filter(|_| role == Role::Launch) {
            // In an import, a call comes before those that it made, and so is settled before them.
            let earlier = self.calls.get_mut(&(process, parent)).and_then(|it| it.moves.as_mut());
            let moves = earlier.map(|moves| Moves { bytes: mem::take(&mut moves.bytes), ..*moves });
            let launch = self.unsettled((process, call.correlation));
            (launch.parent, launch.moves) = (Some(parent), moves);
        }
        if call.function.domain != Domain::Rccl || !clock.at(call.start_ns) {
            return Some(());
        }
        let id = self.groups.id(&(process, call.tid), Group::default)?;
        let mut group = mem::take(&mut self.groups[id]);
        let mut taken = Some(());
        let launched = group.launched_by(call, |sum| {
            taken = self.operation(process, call).map(|moves| {
                sum.get_or_insert(Moves { bytes: 0.0, ..moves }).bytes += moves.bytes;
            });
        });
        if let Some(moves) = launched {
            self.unsettled((process, call.correlation)).moves = Some(moves);
        }
        self.groups[id] = group;
        taken
    }

    fn operation(&mut self, process: usize, call: &Call) -> Option<Moves> {
        let (size, bytes) = (call.unsigned_arg("world_size"), call.unsigned_arg("bytes"));
        let key = (kept(&call.function.name), size);
        let row = self.rows.id(&key, || CollectiveRow::new(key.0.clone(), size))?;
        self.rows[row].calls += 1;
        self.rows[row].bytes = sum_all(self.rows[row].bytes, bytes);
        let id = match call.arg("comm_id") {
            Some(Value::Address(hash)) => Some(hash.to_string()),
            Some(Value::Text(name)) => Some(kept(name)),
            _ => None,
        };
        let place = Communicator { process, id, rank: call.unsigned_arg("rank"), size };
        let communicator = self.communicators.id(&place, || place.clone())?;
        let (sequence, called_ns) = (call.unsigned_arg("sequence"), call.start_ns);
        let operation = self.has_room(process, 0, called_ns).then(|| {
            self.operations.push(Operation {
                communicator,
                row,
                bytes,
                sequence,
                called_ns,
                run: None,
            });
            self.operations.len() - 1
        });
        Some(Moves { row, operation, bytes: bytes.map_or(f64::NAN, |bytes| bytes as f64) })
    }

    /// Counts one more of a process's operations (0) or runs (1), if it may have one.
    fn has_room(&mut self, process: usize, list: usize, time_ns: u64) -> bool {
        let (count, all) = (
            &mut self.kept.entry(process).or_default()[list],
            [self.operations.len(), self.runs.len()][list],
        );
        *count += 1;
        let has_room = *count <= MAX_MATCHED && all < MAX_ALL_MATCHED;
        if !has_room {
            self.full_ns.entry(process).or_insert(time_ns);
        }
        has_room
    }

    pub fn ran(&mut self, process: usize, correlation: Option<u64>, run: Run) -> RunId {
        let place = self.has_room(process, 1, run.time.0).then(|| {
            self.runs.push(run);
            self.runs.len() as u32 - 1
        });
        if let Some(correlation) = correlation {
            let call = self.unsettled((process, correlation));
            call.kernels += 1;
            call.unmeasured += u64::from(!run.is_measured);
            call.time_ns += run.length_ns as f64;
            call.run = call.run.or(place);
        }
        RunId { place, correlation }
    }

    pub fn sampled(
        &mut self,
        process: usize,
        id: RunId,
        (start, end): (u64, u64),
        is_measured: bool,
    ) {
        let ns = if is_measured { 0 } else { end - start };
        if let Some(run) = id.place.map(|place| &mut self.runs[place as usize]) {
            (run.time.0, run.length_ns) = (run.time.0.min(start), run.length_ns.saturating_add(ns));
        }
        if let Some(correlation) = id.correlation.filter(|_| !is_measured) {
            self.unsettled((process, correlation)).time_ns += ns as f64;
        }
    }

    pub fn finish(&mut self) {
        while !self.order.is_empty() {
            self.settle_oldest();
        }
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
        if let Some(Moves { row, operation, bytes }) = call.moves {
            let basis = if call.unmeasured == 0 { Basis::Measured } else { Basis::Sampled };
            self.rows[row].add_kernels(bytes, call.time_ns, Some(basis));
            let (operation, run) = (operation?, call.run? as usize);
            self.operations[operation].run.get_or_insert(run);
            self.runs[run].has_operation = true;
        } else {
            let parent = self.calls.get_mut(&(key.0, call.parent?))?;
            parent.kernels += call.kernels;
            parent.unmeasured += call.unmeasured;
            parent.time_ns += call.time_ns;
            parent.run = parent.run.or(call.run);
        }
        Some(())
    }
}
