//! Many stacks of one process: those that BPF has copied, and glances at its threads from outside.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use hsatrace_analysis::operators;
use hsatrace_trace::Frame;
use rustc_hash::FxHashMap;
use tracer_common::maps::PythonLayout;

use super::{
    Copied, Registers, Unwinder, Walk,
    join::{Interpreter, Motion, Place},
    meter::Meter,
    pages::Pages,
    python::{Python, PythonCopy, Recent, Stack},
    threads::{self, Sampler, Sleep},
};
use crate::process::Target;

/// Python's threads come and go, and the addresses of its code objects are used again.
const REFRESH: Duration = Duration::from_millis(500);
/// One stack takes no longer to read than this, nor is a thread with no CPU waited for longer.
const PATIENCE: Duration = Duration::from_millis(50);
const ATTEMPTS: u32 = 4;
/// Soon enough that the thread has not moved on far.
const INTERRUPT_AFTER_NS: u64 = 20_000;
/// The delay and the patience without root. Such a timer fires again and again while its thread is
/// in the kernel, which it may not sample.
const UNPRIVILEGED: (u64, Duration) = (200_000, Duration::from_millis(2));
const INTERRUPT_WAIT: Duration = Duration::from_micros(100);
/// How many threads are remembered. A sampler's ring takes locked memory.
const MAX_THREADS: usize = 16;
/// The bytes of one stack's names. Escaped, they still fit in a record.
const MAX_TEXT: usize = 512 << 10;
/// A thread's own function is among this many of its outermost frames.
const ROOT_FRAMES: usize = 8;

/// A stack as BPF copied it.
pub struct Capture {
    pub registers: Registers,
    /// From `registers.sp` upwards.
    pub native: Vec<u8>,
    pub python: PythonCopy,
    /// The frames, at that moment, of another thread that runs the program's loop.
    pub lead: PythonCopy,
}

/// A stack, not yet named.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Unnamed {
    places: Vec<Place>,
    /// Whether outer frames are missing, or those of Python.
    pub cut: bool,
}

impl Unnamed {
    pub fn has_python(&self) -> bool {
        self.places.iter().any(|place| matches!(place, Place::Python(_)))
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&self.places[..])
    }
}

/// What shows of a thread without interrupting it.
pub struct Glance {
    pub is_running: bool,
    /// Of a running thread, its Python frames alone.
    pub stack: Option<Unnamed>,
}

#[derive(Default)]
struct Thread {
    /// How often it had been given a CPU when it was last found asleep, and where that was.
    sleep: Option<(u64, Unnamed)>,
    sampler: Option<Sampler>,
}

/// It reads files, so it may block.
pub struct Profiler<'a> {
    pub target: &'a Target,
    pub unwinder: Unwinder,
    pub(super) python: Option<Python<'a>>,
    recent: Recent<'a>,
    refreshed: Option<Instant>,
    /// Changes when an [`Unnamed`] will not be met again, or may have come to mean something else.
    generation: u32,
    threads: FxHashMap<u32, Thread>,
}

/// Where BPF finds the Python frames of a process, if it has any. The error is a notice.
pub fn python_layout(target: &Arc<Target>) -> Result<Option<PythonLayout>, String> {
    let python = Python::find(target, &mut Unwinder::new(target.clone()))?;
    python.map(|mut python| python.refresh().map(|()| python.probe_layout())).transpose()
}

impl<'a> Profiler<'a> {
    pub fn new(target: &'a Arc<Target>) -> Self {
        let (python, recent, refreshed, generation, threads) = Default::default();
        let unwinder = Unwinder::new(target.clone());
        Self { target, unwinder, python, recent, refreshed, generation, threads }
    }

    pub fn generation(&self) -> u32 {
        self.generation.wrapping_add(self.unwinder.generation())
    }

    /// Opens the process's files, so that stacks can still be unwound once it has gone.
    pub fn prepare(&mut self) {
        self.unwinder.prepare();
        if self.python.is_none() {
            self.python = Python::find(self.target, &mut self.unwinder).ok().flatten();
            self.refreshed = None;
        }
    }

    /// As [`python_layout`], once it has been prepared.
    pub fn python_layout(&self) -> Option<PythonLayout> {
        self.python.as_ref().map(Python::probe_layout)
    }

    fn refresh(&mut self) {
        if let Some(python) = &mut self.python
            && self.refreshed.is_none_or(|then| then.elapsed() > REFRESH)
            && !self.target.has_lost_memory()
        {
            let _ = python.refresh();
            self.refreshed = Some(Instant::now());
            self.generation = self.generation.wrapping_add(1);
        }
    }

    pub fn expect_new_threads(&mut self) {
        self.refreshed.take_if(|_| self.python.is_some());
    }

    /// Whether a thread can have the program's own code on its stack. Under Python, those of
    /// libraries cannot.
    pub fn may_be_programs(&mut self, tid: u32) -> bool {
        self.refresh();
        self.python.as_ref().is_none_or(|python| python.has_thread(tid))
    }

    /// Its frames, and whether some are missing.
    pub fn frames(&mut self, stack: &Unnamed) -> (Vec<Frame>, bool) {
        let mut room = MAX_TEXT;
        let frames = Vec::from_iter(stack.places.iter().map_while(|place| {
            let frame = place.frame(&mut self.unwinder);
            room =
                room.checked_sub(frame.function.iter().chain(&frame.file).map(String::len).sum())?;
            Some(frame)
        }));
        let cut = stack.cut || frames.len() < stack.places.len();
        (frames, cut)
    }

    pub fn unwind(&mut self, Capture { registers, native, python, lead }: &Capture) -> Unnamed {
        let has_python = !(python.frames.is_empty() && lead.frames.is_empty());
        if self.python.is_none() && has_python && self.refreshed.is_none() {
            self.prepare();
            self.refreshed = self.python.is_none().then(Instant::now);
        }
        self.refresh();
        let copied = Copied(registers.sp, native);
        let stack = self.python.as_mut().map(|it| it.copied(python, &copied, &mut self.recent));
        let walk = self.unwinder.unwind(*registers, native);
        let mut own = self.join(&walk, &stack.unwrap_or_default());
        if let Some(caller) = self.caller_of_backward(&walk, lead) {
            own.cut |= caller.is_broken;
            own.places.extend(caller.calls.into_iter().map(|active| Place::Python(active.call)));
        }
        own
    }

    /// The lead thread's frames, if it waits for a backward pass and `walk` is of one of autograd's
    /// own threads.
    fn caller_of_backward(&mut self, walk: &Walk, lead: &PythonCopy) -> Option<Stack> {
        let mut roots = walk.frames.iter().rev().take(ROOT_FRAMES);
        let is_autograds = |it: Frame| operators::begins_autograds_thread(&it);
        (!lead.frames.is_empty() && roots.any(|it| is_autograds(self.unwinder.frame(it.address))))
            .then_some(())?;
        let stack = self.python.as_mut()?.copied(lead, &Copied(0, &[]), &mut self.recent);
        operators::waits_for_autograd(&stack.calls.first()?.call.frame()).then_some(stack)
    }

    /// `None` if the thread has gone.
    pub fn glance(&mut self, tid: u32) -> Option<Glance> {
        self.refresh();
        let (pid, mut is_running) = (self.target.pid, true);
        for attempt in 0..ATTEMPTS {
            let turns = threads::turns(pid, tid);
            if let Some((_, stack)) =
                self.thread(tid).sleep.as_ref().filter(|it| Some(it.0) == turns)
            {
                return Some(Glance { is_running: false, stack: Some(stack.clone()) });
            }
            let Some(sleep) = Sleep::of(pid, tid).ok()? else {
                match attempt {
                    0 => break,
                    // It was asleep when it counted, and short sleeps come again.
                    _ => continue,
                }
            };
            is_running = false;
            let stack = self.of_sleeping(tid, sleep);
            let has_stayed = turns.filter(|_| threads::turns(pid, tid) == turns);
            if has_stayed.is_some() || !stack.cut && Sleep::of(pid, tid).ok()? == Some(sleep) {
                self.thread(tid).sleep = has_stayed.map(|turns| (turns, stack.clone()));
                return Some(Glance { is_running, stack: Some(stack) });
            }
        }
        let python = self.python.as_mut().map(|it| it.of_running(tid, &mut self.recent));
        let stack = python.filter(|it| !it.calls.is_empty()).map(|it| Unnamed {
            cut: it.is_broken,
            places: it.calls.into_iter().map(|active| Place::Python(active.call)).collect(),
        });
        Some(Glance { is_running, stack })
    }

    /// The native frames of a running thread, for which a timer interrupts it. `None` if it goes to
    /// sleep first.
    pub fn interrupt(&mut self, tid: u32) -> Option<Unnamed> {
        let (pid, began) = (self.target.pid, Instant::now());
        let is_root = rustix::process::geteuid().is_root();
        let (delay_ns, patience) =
            if is_root { (INTERRUPT_AFTER_NS, PATIENCE) } else { UNPRIVILEGED };
        let kept = self.thread(tid).sampler.take();
        let mut sampler = kept.or_else(|| Sampler::unarmed(tid, delay_ns).ok())?;
        sampler.arm().ok()?;
        let sample = loop {
            thread::sleep(INTERRUPT_WAIT);
            if let Some(sample) = sampler.take() {
                break sample;
            }
            // One that has yet to fire is closed, since its sample would be of another moment.
            (began.elapsed() < patience && Sleep::of(pid, tid).ok()?.is_none()).then_some(())?;
        };
        self.thread(tid).sampler = Some(sampler);
        let walk = self.unwinder.walk(sample.registers, &sample);
        Some(self.join(&walk, &Stack::default()))
    }

    fn thread(&mut self, tid: u32) -> &mut Thread {
        if self.threads.len() == MAX_THREADS && !self.threads.contains_key(&tid) {
            self.threads.clear();
        }
        self.threads.entry(tid).or_default()
    }

    fn of_sleeping(&mut self, tid: u32, sleep: Sleep) -> Unnamed {
        let meter = Meter::until(Instant::now() + PATIENCE);
        let pages = self.python.as_ref().map_or_else(|| Pages::of(self.target), Python::memory);
        let memory = meter.on(pages);
        let stack = self.python.as_mut().map(|it| it.of_sleeping(&memory, tid, &mut self.recent));
        let walk = self.unwinder.walk_top(sleep.registers(), &memory);
        self.join(&walk, &stack.unwrap_or_default())
    }

    pub(super) fn join(&mut self, native: &Walk, stack: &Stack) -> Unnamed {
        let (none, python) = (Interpreter::default(), self.python.as_ref());
        let is_hidden = |address| python.is_some_and(|it| it.is_own(&mut self.unwinder, address));
        let interpreter = python.map_or(&none, |it| &it.interpreter);
        let (places, cut) = interpreter.join(native, stack, Motion::Asleep, is_hidden);
        Unnamed { places, cut }
    }
}
