//! The thread that unwinds, names and numbers one process's stacks.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
};

use hsatrace_trace::{Owner, Stack, Value};
use rustc_hash::FxHashMap;

use crate::process::Program;
use crate::stack::{Registers, Unwinder, Unwound};

/// The copies that may wait for a worker: a second or more of a busy program's, since that is how
/// long the symbols of a large library can take to read.
const MAX_WAITING_BYTES: usize = 64 << 20;
/// What a job is taken to cost besides its copy.
const JOB_BYTES: usize = 1024;
/// The distinct stacks that are remembered, by their size. After that they get new numbers.
const MAX_KNOWN_BYTES: usize = 32 << 20;
const MAX_HOST_FUNCTIONS: usize = 1 << 14;

pub struct Job {
    pub correlation: u64,
    pub registers: Registers,
    pub stack: Vec<u8>,
    pub host_function: Option<u64>,
}

pub struct Named {
    pub stack: Arc<Interned>,
    /// `None` if the call takes none.
    pub host_function: Option<Value>,
}

pub struct Interned {
    pub record: Stack,
    /// Whether the record is in the trace yet.
    pub is_emitted: AtomicBool,
}

/// Dropping it ends the thread.
pub struct Worker {
    /// `None` only wakes it.
    jobs: mpsc::Sender<Option<Job>>,
    answers: mpsc::Receiver<(u64, Named)>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    waiting_bytes: AtomicUsize,
    must_prepare: AtomicBool,
}

impl Worker {
    pub fn start(owner: Owner, program: Arc<Program>) -> io::Result<Self> {
        let ((jobs, asked), (answer, answers)) = (mpsc::channel::<Option<Job>>(), mpsc::channel());
        let worker = Self { jobs, answers, shared: Arc::default() };
        let shared = worker.shared.clone();
        crate::host::spawn("unwinder", move || {
            let Some(target) = program.wait() else { return };
            let (mut unwinder, mut namer) =
                (Unwinder::new(target.clone()), Namer { owner, ..Namer::default() });
            for job in asked {
                if shared.must_prepare.swap(false, Relaxed) {
                    unwinder.prepare();
                }
                let Some(job) = job else { continue };
                shared.waiting_bytes.fetch_sub(job.stack.len() + JOB_BYTES, Relaxed);
                if answer.send((job.correlation, namer.name(&mut unwinder, &job))).is_err() {
                    return;
                }
            }
        })?;
        Ok(worker)
    }

    /// Has it open the process's files before anything else, while the process is still there.
    pub fn prepare(&self) {
        if !self.shared.must_prepare.swap(true, Relaxed) {
            let _ = self.jobs.send(None);
        }
    }

    /// Gives false if it is too far behind.
    pub fn ask(&self, job: Job) -> bool {
        let add = |bytes| Some(bytes + job.stack.len() + JOB_BYTES);
        let within = |bytes| add(bytes).filter(|&bytes| bytes <= MAX_WAITING_BYTES);
        self.shared.waiting_bytes.fetch_update(Relaxed, Relaxed, within).is_ok()
            && self.jobs.send(Some(job)).is_ok()
    }

    /// It ends at once if its process was gone before it could be opened.
    pub fn is_running(&self) -> bool {
        Arc::strong_count(&self.shared) > 1
    }

    /// Each with its call's correlation.
    pub fn answers(&self) -> impl Iterator<Item = (u64, Named)> {
        self.answers.try_iter()
    }
}

#[derive(Default)]
struct Namer {
    owner: Owner,
    /// The unwinder's generation that the caches are of.
    generation: u32,
    known: FxHashMap<Unwound, Arc<Interned>>,
    known_bytes: usize,
    host_functions: FxHashMap<u64, Value>,
    last_number: u32,
}

impl Namer {
    fn name(&mut self, unwinder: &mut Unwinder, job: &Job) -> Named {
        let unwound = unwinder.unwind(job.registers, &job.stack);
        if self.generation != unwinder.generation()
            || self.known_bytes > MAX_KNOWN_BYTES
            || self.host_functions.len() > MAX_HOST_FUNCTIONS
        {
            (self.generation, self.known_bytes) = (unwinder.generation(), 0);
            (self.known, self.host_functions) = Default::default();
        }
        let stack =
            self.known.get(&unwound).cloned().unwrap_or_else(|| self.intern(unwinder, unwound));
        let host_function = job.host_function.map(|address| {
            let mut name = || unwinder.symbol_at(address).map(|name| Value::Text(name.into()));
            self.host_functions.entry(address).or_insert_with(|| name().unwrap_or_default()).clone()
        });
        Named { stack, host_function }
    }

    fn intern(&mut self, unwinder: &mut Unwinder, unwound: Unwound) -> Arc<Interned> {
        let frames: Vec<_> = unwound.addresses.iter().map(|&at| unwinder.frame(at)).collect();
        let texts = frames.iter().flat_map(|frame| [&frame.function, &frame.file]).flatten();
        self.known_bytes += size_of_val(&frames[..]) + texts.map(String::len).sum::<usize>();
        self.last_number = self.last_number.wrapping_add(1);
        let record = Stack { owner: self.owner, stack: self.last_number, frames, cut: unwound.cut };
        let interned = Arc::new(Interned { record, is_emitted: false.into() });
        self.known.insert(unwound, interned.clone());
        interned
    }
}
