//! Pairs one process's calls with their stacks, whichever is ready first.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use hsatrace_trace::{Call, Function, Loss, Owner, Record, gaps::LossKind};
use rustc_hash::FxHashMap;

use super::worker::{Job, Named, Worker};
use crate::{host::clock::now_ns, process::Program};

/// A worker that answers nothing for this long is stuck on a file, and is not waited for.
const TIMEOUT_NS: u64 = 10_000_000_000;
/// How many stacks may wait for their calls, which outside a selected region never come.
const MAX_UNCLAIMED: usize = 1 << 16;
const LOST: &str = "stacks came faster than they could be taken and unwound, or the process's files could not be read";

#[derive(Default)]
pub struct Pairs {
    owner: Owner,
    worker: Option<Worker>,
    /// By correlation: the stacks that the worker has, and the calls that are held for them.
    asked: FxHashMap<u64, Option<Call>>,
    /// The same, for those that it has given back.
    answered: FxHashMap<u64, Named>,
    /// Calls whose stacks have come.
    ready: Vec<(Call, Named)>,
    progressed_ns: u64,
    /// How many stacks have been given up, and since when.
    lost: Option<(u64, u64)>,
    /// Each function, with `host_function` as a further argument.
    extended: FxHashMap<Arc<Function>, Arc<Function>>,
}

impl Pairs {
    pub fn new(owner: Owner, program: Arc<Program>) -> Self {
        Self { owner, worker: Worker::start(owner, program).ok(), ..Self::default() }
    }

    pub fn prepare(&self) {
        self.worker.iter().for_each(Worker::prepare);
    }

    pub fn ask(&mut self, job: Job, time_ns: u64) {
        let correlation = job.correlation;
        if !self.worker.as_ref().is_some_and(|worker| worker.ask(job)) {
            return self.lose(time_ns);
        }
        if self.asked.is_empty() {
            self.progressed_ns = now_ns();
        }
        self.asked.insert(correlation, None);
    }

    pub fn lose(&mut self, time_ns: u64) {
        let (count, since_ns) = self.lost.unwrap_or((0, time_ns));
        self.lost = Some((count + 1, since_ns.min(time_ns)));
    }

    fn collect(&mut self) {
        for (correlation, named) in self.worker.iter().flat_map(Worker::answers) {
            self.progressed_ns = now_ns();
            match self.asked.remove(&correlation) {
                Some(Some(call)) => self.ready.push((call, named)),
                _ => _ = self.answered.insert(correlation, named),
            }
        }
    }

    pub fn is_busy(&mut self) -> bool {
        self.collect();
        self.worker.as_ref().is_some_and(Worker::is_running)
            && !self.asked.is_empty()
            && now_ns() < self.progressed_ns + TIMEOUT_NS
    }

    /// Emits the held calls that need wait no longer.
    pub fn release(&mut self, out: &mut Vec<Record>) {
        if self.answered.len() > MAX_UNCLAIMED {
            self.answered.clear();
        }
        if self.is_busy() { self.emit_ready(out) } else { self.emit_all(out) }
    }

    /// Emits every held call, with its stack or without.
    fn emit_all(&mut self, out: &mut Vec<Record>) {
        if !self.asked.is_empty() {
            self.worker = None;
            for call in std::mem::take(&mut self.asked).into_values() {
                self.lose(call.as_ref().map_or_else(now_ns, |call| call.start_ns));
                out.extend(call.map(Record::Call));
            }
        }
        self.emit_ready(out);
    }

    pub fn end(&mut self, out: &mut Vec<Record>) {
        self.emit_all(out);
        self.report(out);
    }

    fn emit_ready(&mut self, out: &mut Vec<Record>) {
        for (call, named) in std::mem::take(&mut self.ready) {
            self.emit(call, named, out);
        }
    }

    /// Emits a call, or holds it for its stack.
    pub fn call(&mut self, call: Call, out: &mut Vec<Record>) {
        // Here it is sure to follow the process's own record.
        self.report(out);
        if let Some(named) = self.answered.remove(&call.correlation) {
            self.emit(call, named, out);
        } else if let Some(place) = self.asked.get_mut(&call.correlation) {
            *place = Some(call);
        } else {
            out.push(Record::Call(call));
        }
    }

    fn report(&mut self, out: &mut Vec<Record>) {
        if let Some((count, since_ns)) = self.lost.take() {
            out.push(Record::Loss(Loss {
                owner: Some(self.owner),
                start_ns: Some(since_ns),
                end_ns: Some(now_ns()),
                count: Some(count),
                ..LossKind::Stack.because(LOST)
            }));
        }
    }

    fn emit(&mut self, mut call: Call, named: Named, out: &mut Vec<Record>) {
        if !named.stack.is_emitted.swap(true, Relaxed) {
            out.push(Record::Stack(named.stack.record.clone()));
        }
        call.stack = Some(named.stack.record.stack);
        if let Some(host_function) = named.host_function {
            call.args.resize(call.function.params.len());
            call.args.push(host_function);
            let extend = |plain: &Arc<Function>| {
                let params = [&plain.params[..], &["host_function".into()]].concat();
                Arc::new(Function { params, ..Function::clone(plain) })
            };
            call.function = self.extended.entry(call.function).or_insert_with_key(extend).clone();
        }
        out.push(Record::Call(call));
    }
}
