//! Joins each dispatch to its time and to the stack that launched it, and adds up those that are
//! alike. The three may come in any order, so the latest dispatches are held.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::BuildHasher,
};

use hsatrace_trace::{Dispatch, LaunchSample};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::registry::Recent;

const HELD: usize = 1 << 17;
const MAX_SAMPLES: usize = 1 << 18;
/// From this many cells on, a new one has no position; from twice as many no context; and so on.
const CELLS: usize = 1 << 16;
/// Further from a barrier, or from another kernel, dispatches are taken to be alike.
const MAX_POSITION: u32 = 1 << 14;
const MAX_REPEATS: u32 = 1024;
/// From this length on, samples tell how long one dispatch took.
const LONG_NS: f64 = 4e6;

/// What is known of a dispatch without its stack. Each field tells less than those before it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Likeness {
    /// 0 for a short one, and then one more for each factor of four.
    pub length: u8,
    /// A hash of its grid and workgroup.
    pub shape: u32,
    /// A hash of the different kernel before it, and of how many have followed that.
    pub context: u32,
    /// How many dispatches there have been since a barrier.
    pub position: u32,
}

impl Likeness {
    pub const COARSEST: usize = 3;

    /// Without its last `fields`.
    pub fn coarser(self, fields: usize) -> Self {
        let kept = |value, place| if fields < place { value } else { 0 };
        let (position, context) = (kept(self.position, 1), kept(self.context, 2));
        Self { length: self.length, shape: kept(self.shape, 3), context, position }
    }
}

/// Some dispatches of one site.
#[derive(Clone, Copy, Default)]
pub struct Cell {
    pub dispatches: f64,
    /// The sum of their samples' weights.
    pub weight: f64,
    pub measured_ns: f64,
    /// Their time at the head of their queue: if they came to it idle, and if not.
    pub first_ns: f64,
    pub other_ns: f64,
}

struct Held {
    site: u32,
    likeness: Likeness,
    cell: Cell,
    process: usize,
    correlation: Option<u64>,
    /// Its queue's row, and its index.
    packet: (usize, u64),
    path: Option<u32>,
}

struct Sample {
    end: u64,
    path: u32,
    weight: f64,
}

/// The packets that a queue has just had. `None` is a barrier.
#[derive(Default)]
struct Sequence {
    site: Option<usize>,
    before: Option<usize>,
    repeats: u32,
    position: u32,
}

impl Sequence {
    fn push(&mut self, site: Option<usize>) {
        if site != self.site {
            (self.before, self.site, self.repeats) = (self.site, site, 0);
        }
        self.repeats = MAX_REPEATS.min(self.repeats + 1);
        self.position = site.map_or(0, |_| MAX_POSITION.min(self.position + 1));
    }
}

#[derive(Default)]
pub struct Launches {
    /// If not, nothing is kept.
    pub is_on: bool,
    /// By site, likeness and path.
    pub cells: FxHashMap<(u32, Likeness, Option<u32>), Cell>,
    /// The processes of which only some launches have stacks.
    pub sampled: FxHashSet<usize>,
    /// By a queue's row: the index of its oldest unfinished kernel, and the path that launched that.
    pub heads: FxHashMap<usize, (u64, Option<u32>)>,
    held: VecDeque<Held>,
    /// How many have left `held`.
    settled: u32,
    /// The paths of the latest calls, by process and correlation.
    calls: Recent<(usize, u64), u32, { 2 * HELD }>,
    /// By their queue's row and their first index.
    samples: BTreeMap<(usize, u64), Sample>,
    sequences: FxHashMap<usize, Sequence>,
}

impl Launches {
    pub fn called(&mut self, process: usize, correlation: u64, path: u32) {
        self.calls.insert((process, correlation), path);
    }

    pub fn sample(
        &mut self,
        process: usize,
        queue: usize,
        of: &LaunchSample,
        path: u32,
    ) -> Option<()> {
        self.sampled.insert(process);
        let (end, weight) = (of.index.saturating_add(of.packets), of.weight.clamp(1.0, 1e9));
        let sample = Sample { end, path, weight };
        (self.samples.len() < MAX_SAMPLES)
            .then(|| _ = self.samples.insert((queue, of.index), sample))
    }

    #[inline]
    pub fn barrier(&mut self, queue: usize) {
        if self.is_on {
            self.sequences.entry(queue).or_default().push(None);
        }
    }

    /// Takes a dispatch, with its measured time. Gives the number that its samples are added by, unless
    /// it is not `is_selected`.
    pub fn dispatch(
        &mut self,
        (process, queue, site): (usize, usize, usize),
        of: &Dispatch,
        is_selected: bool,
        measured_ns: u64,
    ) -> Option<u32> {
        let sequence = self.sequences.entry(queue).or_default();
        sequence.push(Some(site));
        let (packet, correlation) = ((queue, of.packet.index), of.packet.correlation);
        let likeness = Likeness {
            length: 0,
            shape: FxBuildHasher.hash_one((of.grid, of.workgroup)) as u32,
            context: FxBuildHasher.hash_one((sequence.before, sequence.repeats)) as u32,
            position: sequence.position,
        };
        if !is_selected {
            // Before the selection, its sample would only take up room.
            self.held.is_empty().then(|| self.take_sample(packet));
            return None;
        }
        if self.held.len() == HELD {
            self.settle_oldest();
        }
        let cell = Cell { dispatches: 1.0, measured_ns: measured_ns as f64, ..Cell::default() };
        let path = correlation.and_then(|call| self.calls.get(&(process, call)));
        self.held.push_back(Held {
            site: site as u32,
            likeness,
            cell,
            process,
            correlation,
            packet,
            path,
        });
        Some(self.settled.wrapping_add(self.held.len() as u32 - 1))
    }

    /// Adds time at the head of its queue to a dispatch, or to its site if it is not held.
    pub fn headed(&mut self, number: Option<u32>, site: usize, ns: u64, is_first: bool) {
        let held = number.and_then(|it| self.held.get_mut(it.wrapping_sub(self.settled) as usize));
        let cell = match held {
            Some(held) => &mut held.cell,
            None => self.cells.entry((site as u32, Likeness::default(), None)).or_default(),
        };
        *if is_first { &mut cell.first_ns } else { &mut cell.other_ns } += ns as f64;
    }

    pub fn finish(&mut self) {
        while !self.held.is_empty() {
            self.settle_oldest();
        }
    }

    /// The path and weight of a packet's sample. One that begins later corrects a batch around it.
    fn take_sample(&mut self, packet @ (queue, index): (usize, u64)) -> Option<(u32, f64)> {
        let mut found = None;
        let is_done = |_: &_, sample: &mut Sample| {
            found = (sample.end > index).then_some((sample.path, sample.weight)).or(found);
            sample.end.saturating_sub(1) <= index
        };
        self.samples.extract_if((queue, 0)..=packet, is_done).for_each(drop);
        found
    }

    fn settle_oldest(&mut self) {
        let Some(Held { site, mut likeness, cell, process, correlation, packet, path }) =
            self.held.pop_front()
        else {
            return;
        };
        self.settled = self.settled.wrapping_add(1);
        let called = path.or_else(|| self.calls.get(&(process, correlation?))).map(|it| (it, 1.0));
        let (path, weight) = called.or_else(|| self.take_sample(packet)).unzip();
        if let Some(head) = self.heads.get_mut(&packet.0).filter(|it| it.0 == packet.1) {
            head.1 = path;
        }
        let times_long = (cell.measured_ns + cell.first_ns + cell.other_ns) / LONG_NS;
        likeness.length = (times_long as u64).checked_ilog(4).map_or(0, |power| power as u8 + 1);
        // Likeness serves only to divide what has no stack.
        let fields = if self.sampled.contains(&process) { 0 } else { Likeness::COARSEST };
        let keys = (fields..=Likeness::COARSEST)
            .map(|fields| (fields, (site, likeness.coarser(fields), path)));
        let mut keys = keys.filter(|(fields, key)| {
            self.cells.len() < CELLS * (fields + 1) || self.cells.contains_key(key)
        });
        let key = keys.next().map_or((site, Likeness::default(), None), |it| it.1);
        let sum = self.cells.entry(key).or_default();
        sum.dispatches += cell.dispatches;
        sum.weight += weight.unwrap_or(0.0);
        sum.measured_ns += cell.measured_ns;
        sum.first_ns += cell.first_ns;
        sum.other_ns += cell.other_ns;
    }
}
