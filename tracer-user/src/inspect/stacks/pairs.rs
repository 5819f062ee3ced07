//! Pairs one process's calls with their stacks, whichever is ready first, and passes its samples on.

use std::sync::Arc;

use hsatrace_trace::{Call, Function, IdleSample, Loss, Owner, Record, gaps::LossKind};
use rustc_hash::FxHashMap;

use super::worker::{Answer, Job, Named, Subject, Worker};
use crate::{host::clock::now_ns, process::Program};

/// A worker that answers nothing for this long is stuck on a file, and is not waited for. Nor is any
/// for longer at the end.
const TIMEOUT_NS: u64 = 10_000_000_000;
/// How many stacks may wait for their calls, which outside a selected region never come.
const MAX_UNCLAIMED: usize = 1 << 16;
/// A run of idle samples is emitted once it is this long.
const RUN_NS: u64 = 200_000_000;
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
    /// How many sampled launches the worker has.
    launches: u64,
    /// Stacks and samples that have come, and the runs of idle samples that may go on.
    records: Vec<Record>,
    runs: Vec<IdleSample>,
    progressed_ns: u64,
    /// Since when the end of its process, or of the trace, has waited for it.
    pub awaited_ns: Option<u64>,
    /// How many stacks have been given up, and since when.
    lost: Option<(u64, u64)>,
    /// Each function, with `host_function` as a further argument.
    extended: FxHashMap<Arc<Function>, Arc<Function>>,
}

impl Pairs {
    pub fn new(owner: Owner, program: Arc<Program>, samples_idle: bool) -> Self {
        Self { owner, worker: Worker::start(owner, program, samples_idle).ok(), ..Self::default() }
    }

    pub fn prepare(&self) {
        self.worker.iter().for_each(Worker::prepare);
    }

    pub fn ask(&mut self, job: Job, time_ns: u64) {
        let call = match job.subject {
            Subject::Call { correlation, .. } => Some(correlation),
            Subject::Launch(_) => None,
        };
        if !self.worker.as_ref().is_some_and(|worker| worker.ask(job)) {
            return self.lose(time_ns);
        }
        if !self.has_asked() {
            self.progressed_ns = now_ns();
        }
        match call {
            Some(correlation) => _ = self.asked.insert(correlation, None),
            None => self.launches += 1,
        }
    }

    fn has_asked(&self) -> bool {
        !self.asked.is_empty() || self.launches > 0
    }

    pub fn lose(&mut self, time_ns: u64) {
        let (count, since_ns) = self.lost.unwrap_or((0, time_ns));
        self.lost = Some((count + 1, since_ns.min(time_ns)));
    }

    fn collect(&mut self) {
        for answer in self.worker.iter().flat_map(Worker::answers) {
            self.progressed_ns = now_ns();
            match answer {
                Answer::Call(correlation, named) => match self.asked.remove(&correlation) {
                    Some(Some(call)) => self.ready.push((call, named)),
                    _ => _ = self.answered.insert(correlation, named),
                },
                Answer::Idle(new) => {
                    let place = |it: &IdleSample| (it.tid, it.gpu_id, it.stack, it.launches);
                    let leads = |it: &&mut IdleSample| {
                        (it.end_ns, place(it)) == (new.start_ns, place(&new))
                            && it.end_ns - it.start_ns < RUN_NS
                    };
                    match self.runs.iter_mut().rev().find(leads) {
                        Some(run) => {
                            (run.end_ns, run.idle_ns) = (new.end_ns, run.idle_ns + new.idle_ns)
                        }
                        None => self.runs.push(new),
                    }
                }
                Answer::Record(record) => {
                    self.launches -= u64::from(matches!(record, Record::LaunchSample(_)));
                    self.records.push(record);
                }
            }
        }
    }

    /// Emits the runs that ended before `before_ns`, up to `until_ns`.
    fn emit_runs(&mut self, before_ns: u64, until_ns: u64, out: &mut Vec<Record>) {
        for run in
            self.runs.extract_if(.., |it| it.end_ns < before_ns).filter(|it| it.start_ns < until_ns)
        {
            let end_ns = run.end_ns.min(until_ns);
            let kept = (end_ns - run.start_ns) as f64 / (run.end_ns - run.start_ns).max(1) as f64;
            let idle_ns = (run.idle_ns as f64 * kept) as u64;
            out.push(Record::IdleSample(IdleSample { end_ns, idle_ns, ..run }));
        }
    }

    pub fn is_busy(&mut self) -> bool {
        self.collect();
        self.worker.as_ref().is_some_and(Worker::is_running)
            && self.has_asked()
            && now_ns() < self.progressed_ns.min(self.awaited_ns.unwrap_or(u64::MAX)) + TIMEOUT_NS
    }

    /// Emits the held calls that need wait no longer, and the samples.
    pub fn release(&mut self, out: &mut Vec<Record>) {
        if self.answered.len() > MAX_UNCLAIMED {
            self.answered.clear();
        }
        if self.is_busy() {
            self.emit_ready(out)
        } else {
            self.emit_all(out)
        }
        self.emit_runs(now_ns().saturating_sub(RUN_NS), u64::MAX, out);
        self.report(out);
    }

    /// Emits every held call, with its stack or without.
    fn emit_all(&mut self, out: &mut Vec<Record>) {
        if self.has_asked() {
            self.worker = None;
            (0..std::mem::take(&mut self.launches)).for_each(|_| self.lose(self.progressed_ns));
            for call in std::mem::take(&mut self.asked).into_values() {
                self.lose(call.as_ref().map_or_else(now_ns, |call| call.start_ns));
                out.extend(call.map(Record::Call));
            }
        }
        self.emit_ready(out);
    }

    /// The process, or the session, ended at `end_ns`.
    pub fn end(&mut self, end_ns: u64, out: &mut Vec<Record>) {
        self.collect();
        self.emit_all(out);
        self.emit_runs(u64::MAX, end_ns, out);
        self.report(out);
    }

    fn emit_ready(&mut self, out: &mut Vec<Record>) {
        out.append(&mut self.records);
        for (call, named) in std::mem::take(&mut self.ready) {
            self.emit(call, named, out);
        }
    }

    /// Emits a call, or holds it for its stack.
    pub fn call(&mut self, call: Call, out: &mut Vec<Record>) {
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
        out.append(&mut self.records);
        call.stack = Some(named.stack);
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
