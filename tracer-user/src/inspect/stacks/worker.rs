//! The thread that unwinds the copies of one process's stacks, and samples its threads between them.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    time::Duration,
};

use hsatrace_trace::{IdleSample, LaunchSample, Owner, Record, Value};

use super::{idle::IdleSampler, namer::Namer};
use crate::{
    host::{clock::now_ns, spawn},
    process::Program,
    stack::{Capture, Profiler},
};

/// The copies that may wait for a worker: a second or more of a busy program's, since that is how
/// long the symbols of a large library can take to read.
const MAX_WAITING_BYTES: usize = 64 << 20;
/// What a job is taken to cost besides its copy.
const JOB_BYTES: usize = 1024;
/// How many sampled launches the hunt for long kernels is told of.
const MAX_SAMPLED: usize = 8192;

pub struct Job {
    pub capture: Capture,
    pub subject: Subject,
}

/// What a stack is of.
pub enum Subject {
    /// `launcher` is its thread, if it launches a kernel.
    Call { correlation: u64, host_function: Option<u64>, launcher: Option<u32> },
    /// It lacks only its stack.
    Launch(LaunchSample),
}

pub struct Named {
    pub stack: u32,
    /// `None` if the call takes none.
    pub host_function: Option<Value>,
}

/// A stack's own record comes before any answer that refers to it.
pub enum Answer {
    /// With its correlation.
    Call(u64, Named),
    Idle(IdleSample),
    Record(Record),
}

/// Dropping it ends the thread.
pub struct Worker {
    /// `None` only wakes it.
    jobs: mpsc::Sender<Option<Job>>,
    answers: mpsc::Receiver<Answer>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    waiting_bytes: AtomicUsize,
    must_prepare: AtomicBool,
}

impl Job {
    fn bytes(&self) -> usize {
        let Capture { native, python, lead, .. } = &self.capture;
        native.len() + size_of_val(&python.frames[..]) + size_of_val(&lead.frames[..]) + JOB_BYTES
    }

    fn run(self, program: &Program, namer: &mut Namer, idle: &mut IdleSampler) -> Answer {
        let unnamed = namer.profiler.unwind(&self.capture);
        match self.subject {
            Subject::Call { correlation, host_function, launcher } => {
                launcher.inspect(|&tid| idle.launchers.launched(tid, None));
                let stack = namer.number(unnamed, false);
                let host_function = host_function.map(|address| namer.host_function(address));
                Answer::Call(correlation, Named { stack, host_function })
            }
            Subject::Launch(sample @ LaunchSample { tid, queue, index, packets, .. }) => {
                let gpu_id =
                    program.queues.lock().iter().find(|it| it.head.id == queue).map(|it| it.gpu_id);
                idle.launchers.launched(tid, gpu_id);
                let stack = namer.number(unnamed, true);
                let mut sampled = program.sampled.lock();
                if sampled.len() == MAX_SAMPLED {
                    sampled.pop_front();
                }
                sampled.push_back((queue, index..index.saturating_add(packets)));
                Answer::Record(Record::LaunchSample(LaunchSample { stack, ..sample }))
            }
        }
    }
}

impl Worker {
    pub fn start(owner: Owner, program: Arc<Program>, samples_idle: bool) -> io::Result<Self> {
        let ((jobs, asked), (answer, answers)) = (mpsc::channel::<Option<Job>>(), mpsc::channel());
        let worker = Self { jobs, answers, shared: Arc::default() };
        let shared = worker.shared.clone();
        spawn("unwinder", move || {
            let mut namer = Namer::new(owner, Profiler::new(program.wait()?));
            let mut idle = IdleSampler::default();
            idle.due_ns = if samples_idle { 0 } else { u64::MAX };
            samples_idle.then(crate::host::scheduling::prepare_to_sample_stacks);
            loop {
                let job = match asked
                    .recv_timeout(Duration::from_nanos(idle.due_ns.saturating_sub(now_ns())))
                {
                    Err(RecvTimeoutError::Disconnected) => return None::<()>,
                    job => job.ok().flatten(),
                };
                if shared.must_prepare.swap(false, Relaxed) {
                    namer.profiler.prepare();
                }
                let bytes = job.as_ref().map_or(0, Job::bytes);
                let done = job.map(|job| job.run(&program, &mut namer, &mut idle));
                let samples = (now_ns() >= idle.due_ns).then(|| idle.sample(&program, &mut namer));
                let stacks = namer.new.drain(..).map(|stack| Answer::Record(Record::Stack(stack)));
                let samples = samples.into_iter().flatten().map(Answer::Idle);
                stacks.chain(done).chain(samples).try_for_each(|it| answer.send(it).ok())?;
                shared.waiting_bytes.fetch_sub(bytes, Relaxed);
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
        let within = |bytes| Some(bytes + job.bytes()).filter(|&bytes| bytes <= MAX_WAITING_BYTES);
        self.shared.waiting_bytes.fetch_update(Relaxed, Relaxed, within).is_ok()
            && self.jobs.send(Some(job)).is_ok()
    }

    /// It ends at once if its process was gone before it could be opened.
    pub fn is_running(&self) -> bool {
        Arc::strong_count(&self.shared) > 1
    }

    pub fn answers(&self) -> impl Iterator<Item = Answer> {
        self.answers.try_iter()
    }
}
