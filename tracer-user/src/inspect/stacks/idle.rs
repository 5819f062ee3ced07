//! Samples where a program's launching threads are while one of its GPUs has no work.
//!
//! Each sample reads the queues itself, since a join with the collector's samples would blame a gap
//! of under a millisecond on the wait for the kernel before it.

use std::collections::BTreeMap;

use hsatrace_trace::IdleSample;
use rustc_hash::FxHashMap;

use super::namer::Namer;
use crate::{
    correlate::MILLISECOND,
    host::clock::{now_ns, thread_time},
    inspect::queues::{self, Reading},
    process::Program,
    stack::{Launchers, Unnamed, Whereabouts},
};

const PERIOD_NS: u64 = 4 * MILLISECOND;
/// The period grows to this many times the CPU time of a sample.
const REST: f64 = 20.0;
/// A sample stands for the time until the next, unless the tracer was held up for longer than this.
const LONGEST_NS: u64 = 100 * MILLISECOND;
/// An interrupt costs its thread some 20 µs, so only one sample in this many makes any.
const INTERRUPT_ONE_IN: u64 = 5;

#[derive(Default)]
pub struct IdleSampler {
    pub launchers: Launchers,
    pub due_ns: u64,
    /// The last samples, each with the share of the time until the next that it stands for.
    open: Vec<(IdleSample, f64)>,
    /// By queue: its write index when it was first read.
    first_indexes: FxHashMap<u64, u64>,
    /// The mean CPU time of a sample. It changes slowly, or an expensive place would get more time.
    cost_ns: f64,
    count: u64,
}

impl IdleSampler {
    /// Takes the next samples, and gives those before them.
    pub fn sample(&mut self, program: &Program, namer: &mut Namer) -> Vec<IdleSample> {
        let (start_ns, began, target) = (now_ns(), thread_time(), namer.profiler.target);
        let close = |(sample, share): (IdleSample, f64)| {
            let ns = (start_ns - sample.start_ns).min(LONGEST_NS);
            IdleSample {
                end_ns: sample.start_ns + ns,
                idle_ns: (ns as f64 * share) as u64,
                ..sample
            }
        };
        let closed = self.open.drain(..).map(close).collect();
        let readings = queues::read(program, target);
        self.count += 1;
        let mut interrupted = FxHashMap::default();
        for gpu_id in self.gpus_in_use(&readings) {
            if readings.iter().all(|it| it.gpu_id != gpu_id || it.is_empty(target)) {
                let sample =
                    IdleSample { owner: namer.owner, gpu_id, start_ns, ..Default::default() };
                self.locate(sample, &mut interrupted, namer);
            }
        }
        self.cost_ns += ((thread_time() - began).as_nanos().min(10 * PERIOD_NS as u128) as f64
            - self.cost_ns)
            / 512.0;
        let period_ns = PERIOD_NS.max((REST * self.cost_ns) as u64);
        // Jitter keeps the samples from falling into step with the program. After one that blocked,
        // the stacks of launches get their turn.
        self.due_ns =
            (start_ns + period_ns / 2 + fastrand::u64(..=period_ns)).max(now_ns() + PERIOD_NS / 4);
        if !readings.is_empty() {
            self.launchers.search(&mut namer.profiler);
        }
        closed
    }

    /// Those that have been given work while we watched, or else the one that had most before.
    fn gpus_in_use(&mut self, readings: &[Reading]) -> Vec<u32> {
        if self.first_indexes.len() > 2 * readings.len() {
            self.first_indexes.retain(|&id, _| readings.iter().any(|it| it.head.id == id));
        }
        let mut has_moved = BTreeMap::<_, bool>::new();
        for Reading { gpu_id, head } in readings {
            let first = *self.first_indexes.entry(head.id).or_insert(head.write_index);
            *has_moved.entry(*gpu_id).or_default() |= head.write_index > first;
        }
        has_moved.retain(|_, has_moved| *has_moved);
        let busiest = readings.iter().max_by_key(|it| it.head.write_index).map(|it| it.gpu_id);
        let before = busiest.filter(|_| has_moved.is_empty());
        has_moved.into_keys().chain(before).collect()
    }

    /// `interrupted` has the threads that this sample has interrupted, for whichever GPU.
    fn locate(
        &mut self,
        sample: IdleSample,
        interrupted: &mut FxHashMap<u32, Option<Unnamed>>,
        namer: &mut Namer,
    ) {
        let launches = self.launchers.are_known();
        let threads = self.launchers.locate(&mut namer.profiler, Some(sample.gpu_id));
        let each = 1.0 / threads.len() as f64;
        for Whereabouts { tid, is_running, mut stack } in threads {
            let mut share = each;
            if is_running && stack.is_none() {
                if !self.count.is_multiple_of(INTERRUPT_ONE_IN) {
                    continue;
                }
                let taken = interrupted.entry(tid).or_insert_with(|| namer.profiler.interrupt(tid));
                (stack, share) = (taken.clone(), each * INTERRUPT_ONE_IN as f64);
            }
            let stack = stack.map(|stack| namer.number(stack, false));
            self.open.push((IdleSample { tid, stack, launches, ..sample }, share));
        }
    }
}
