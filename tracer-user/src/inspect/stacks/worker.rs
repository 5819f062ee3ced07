//! The thread that unwinds, names and numbers one process's stacks.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread,
};

use hsatrace_trace::{Owner, Stack, Value};
use rustc_hash::FxHashMap;

use crate::process::Program;
use crate::process::Target;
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
        thread::Builder::new().name("unwinder".into()).spawn(move || {
            let Some(mut namer) = program.wait().map(|it| Namer::new(owner, it.clone())) else {
                return;
            };
            for job in asked {
                if shared.must_prepare.swap(false, Relaxed) {
                    namer.unwinder.prepare();
                }
                let Some(job) = job else { continue };
                shared.waiting_bytes.fetch_sub(job.stack.len() + JOB_BYTES, Relaxed);
                if answer.send((job.correlation, namer.name(&job))).is_err() {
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

struct Namer {
    owner: Owner,
    unwinder: Unwinder,
    /// The unwinder's generation that the caches are of.
    generation: u32,
    known: FxHashMap<Unwound, Arc<Interned>>,
    known_bytes: usize,
    host_functions: FxHashMap<u64, Value>,
    last_number: u32,
}

impl Namer {
    fn new(owner: Owner, target: Arc<Target>) -> Self {
        let (unwinder, (known, host_functions)) = (Unwinder::new(target), Default::default());
        Self {
            owner,
            unwinder,
            generation: 0,
            known,
            known_bytes: 0,
            host_functions,
            last_number: 0,
        }
    }

    fn name(&mut self, job: &Job) -> Named {
        let unwound = self.unwinder.unwind(job.registers, &job.stack);
        if self.generation != self.unwinder.generation()
            || self.known_bytes > MAX_KNOWN_BYTES
            || self.host_functions.len() > MAX_HOST_FUNCTIONS
        {
            (self.generation, self.known_bytes) = (self.unwinder.generation(), 0);
            (self.known, self.host_functions) = Default::default();
        }
        let stack = self.known.get(&unwound).cloned().unwrap_or_else(|| self.intern(unwound));
        let host_function = job.host_function.map(|address| {
            let mut name = || self.unwinder.symbol_at(address).map(|name| Value::Text(name.into()));
            self.host_functions.entry(address).or_insert_with(|| name().unwrap_or_default()).clone()
        });
        Named { stack, host_function }
    }

    fn intern(&mut self, unwound: Unwound) -> Arc<Interned> {
        let frames: Vec<_> = unwound.addresses.iter().map(|&at| self.unwinder.frame(at)).collect();
        let texts = frames.iter().flat_map(|frame| [&frame.function, &frame.file]).flatten();
        self.known_bytes += size_of_val(&frames[..]) + texts.map(String::len).sum::<usize>();
        self.last_number = self.last_number.wrapping_add(1);
        let record = Stack { owner: self.owner, stack: self.last_number, frames, cut: unwound.cut };
        let interned = Arc::new(Interned { record, is_emitted: false.into() });
        self.known.insert(unwound, interned.clone());
        interned
    }
}
