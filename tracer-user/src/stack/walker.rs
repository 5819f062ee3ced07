//! The whole stack of each thread of a process, with no thread stopped.

use std::{
    collections::BTreeSet,
    io,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use hsatrace_trace::Frame;

use super::{
    Unwinder,
    join::{Interpreter, Motion},
    kernel,
    meter::Meter,
    names::Names,
    native::Walk,
    pages::Pages,
    python::{Locks, Python, Reads, Stack, Wait},
    threads::{self, Sampler, Sleep, Syscall},
};
use crate::{host::Stat, process::Target};

/// Further threads are listed with no stack.
const MAX_THREADS: usize = 4096;
/// Each sampler's ring takes locked memory, of which a user has little.
const MAX_SAMPLERS: usize = 16;
/// A running thread's Python frames cannot be read at one instant, nor at that of its sample. So
/// it is given the frames that it was in at each of this many samples, and of the reads between.
const SAMPLES: u32 = 6;
const READS_BETWEEN: u32 = 3;
/// A sample that is cut within so few frames is taken again, so many times at most.
const STUB_FRAMES: usize = 8;
const MAX_RETAKES: u32 = 16;
const PAUSE: Duration = Duration::from_millis(1);

/// One thread at one instant.
pub struct Snapshot {
    pub tid: u32,
    pub name: Option<String>,
    /// The letter of `ps`: `R` runs, `S` and `D` sleep, `T` and `t` are stopped.
    pub state: Option<char>,
    /// The system call that it sleeps in.
    pub syscall: Option<Syscall>,
    /// Its native stack alone. The error is `QuotaExceeded` if a bound kept it from being read.
    pub native: io::Result<Walk>,
    /// If it sleeps: how often it has been given a CPU.
    pub turns: Option<u64>,
    /// Innermost first. Like threads share them.
    pub frames: Arc<[Frame]>,
    /// Whether outer frames are missing, or those of Python.
    pub cut: bool,
    pub wait: Option<Wait>,
}

/// Reads the stacks of one process, as often as it is asked. It reads files, so it may block.
pub struct Walker<'a> {
    target: &'a Target,
    unwinder: Unwinder,
    python: Option<Python<'a>>,
    notices: BTreeSet<String>,
    /// These two are of one call of [`Self::threads`].
    names: Names,
    locks: Locks,
}

/// A thread that has not been found asleep.
struct Running {
    tid: u32,
    meter: Meter,
    sampler: Option<Sampler>,
    /// The last sample, or why there is none.
    sample: Option<io::Result<Walk>>,
    samples: u32,
    retakes: u32,
    /// What all the samples have in common.
    native: Option<Walk>,
    python: Reads,
}

impl Running {
    fn new(tid: u32, end: Instant) -> Self {
        let (sampler, sample, samples, retakes, native, python) = Default::default();
        Self { tid, meter: Meter::until(end), sampler, sample, samples, retakes, native, python }
    }
}

impl<'a> Walker<'a> {
    pub fn new(target: &'a Arc<Target>) -> Self {
        let mut unwinder = Unwinder::new(target.clone());
        let (mut notices, names, locks): (BTreeSet<_>, _, _) = Default::default();
        let python = Python::find(target, &mut unwinder).map_err(|why| notices.insert(why));
        Self { target, unwinder, python: python.ok().flatten(), notices, names, locks }
    }

    /// What the stacks that were read so far lack, and why.
    pub fn notices(&self) -> Vec<String> {
        self.notices.iter().cloned().collect()
    }

    /// The main thread comes first. One that has gone is left out, and one that has neither slept
    /// nor been sampled by `deadline` has no native frames. All reading stops at `end`.
    pub fn threads(&mut self, tids: &[u32], deadline: Instant, end: Instant) -> Vec<Snapshot> {
        (self.names, self.locks) = Default::default();
        self.notices.extend(self.python.as_mut().and_then(|python| python.refresh().err()));
        let (tids, further) = tids.split_at(tids.len().min(MAX_THREADS));
        let unseen = tids.iter().map(|&tid| Running::new(tid, end));
        let (mut unseen, mut seen): (Vec<_>, _) = (unseen.collect(), Vec::new());
        while !unseen.is_empty() {
            let (is_last, mut place) = (Instant::now() >= deadline, 0);
            unseen.retain_mut(|thread| {
                if Instant::now() >= end {
                    seen.extend(self.unread(thread.tid));
                    return false;
                }
                match self.asleep(thread.tid, &thread.meter) {
                    Ok(Some(snapshot)) => {
                        seen.push(snapshot);
                        return false;
                    }
                    Ok(None) if place < MAX_SAMPLERS && self.sample(thread) => {}
                    Ok(None) if is_last => {}
                    Ok(None) => {
                        place += 1;
                        return true;
                    }
                    Err(error) => thread.sample = Some(Err(error)),
                }
                seen.extend(self.conclude(thread));
                false
            });
            if !unseen.is_empty() {
                thread::sleep(PAUSE);
            }
        }
        if let Some(python) = &mut self.python {
            for thread in &mut seen {
                thread.wait = self.locks.wait(python, thread.tid, end);
            }
        }
        seen.extend(further.iter().filter_map(|&tid| self.unread(tid)));
        seen.sort_by_key(|thread| (thread.tid != self.target.pid, thread.tid));
        seen
    }

    /// A thread that is past a bound. `None` if it has gone.
    fn unread(&mut self, tid: u32) -> Option<Snapshot> {
        let (pid, why) = (self.target.pid, io::ErrorKind::QuotaExceeded.into());
        let stat = Stat::of(pid, &format!("task/{tid}/stat"))?;
        let syscall = Sleep::of(pid, tid).ok().flatten().and_then(|sleep| sleep.syscall);
        self.note_too_long();
        Some(Snapshot { syscall, ..self.snapshot(tid, &stat, Err(why), Arc::default(), true) })
    }

    fn note_too_long(&mut self) {
        self.notices.insert("its stacks take too long to read, so some are cut".into());
    }

    /// `None` if the thread runs, or has moved while it was read.
    fn asleep(&mut self, tid: u32, meter: &Meter) -> io::Result<Option<Snapshot>> {
        let (pid, mut earlier) = (self.target.pid, None);
        for _ in 0..3 {
            let turns = threads::turns(pid, tid);
            let Some(sleep) = Sleep::of(pid, tid)? else { break };
            let stat = Stat::of(pid, &format!("task/{tid}/stat")).ok_or(io::ErrorKind::NotFound)?;
            let kernel = kernel::frames(pid, tid, stat.field(3), sleep.syscall);
            let memory =
                self.python.as_ref().map_or_else(|| Pages::of(self.target), Python::memory);
            let memory = meter.on(memory);
            let native = self.unwinder.walk(sleep.registers(), &memory);
            let is_late = native.cut && meter.is_spent();
            let python = self.python.as_mut().map(|it| it.stack(&memory, tid)).unwrap_or_default();
            let now = (sleep, native, python);
            // One that has woken meanwhile may be back in the same call, from another place.
            if turns.is_some() && threads::turns(pid, tid) == turns
                || earlier.as_ref() == Some(&now) && Sleep::of(pid, tid)? == Some(sleep)
            {
                let (_, native, stack) = now;
                let (frames, cut) = self.name(kernel, &native, &stack, Motion::Asleep, meter);
                if let Some(python) = &mut self.python {
                    self.locks.note(python, &memory, tid, &stack, Some(sleep));
                }
                let native =
                    if is_late { Err(io::ErrorKind::QuotaExceeded.into()) } else { Ok(native) };
                return Ok(Some(Snapshot {
                    syscall: sleep.syscall,
                    turns,
                    ..self.snapshot(tid, &stat, native, frames, cut)
                }));
            }
            earlier = Some(now);
        }
        Ok(None)
    }

    /// Takes a running thread's next sample if that is there, and says whether it has enough.
    fn sample(&mut self, thread: &mut Running) -> bool {
        if let Some(sampler) = &mut thread.sampler {
            let Some(sample) = sampler.take() else { return false };
            let walk = self.unwinder.walk(sample.registers, &sample);
            // A stub of the PLT or of libffi cannot be unwound, and the thread soon leaves it.
            if walk.cut && walk.frames.len() <= STUB_FRAMES && thread.retakes < MAX_RETAKES {
                thread.retakes += 1;
                if let Ok(sampler) = Sampler::open(thread.tid) {
                    thread.sampler = Some(sampler);
                    return false;
                }
            }
            thread.native = Some(match &thread.native {
                Some(old) => self.unwinder.shared(old, walk.clone()),
                None => walk.clone(),
            });
            (thread.sample, thread.sampler) = (Some(Ok(walk)), None);
        }
        self.read_python(thread, READS_BETWEEN);
        if thread.sample.is_some() {
            thread.samples += 1;
            if thread.samples == SAMPLES || self.python.is_none() || thread.python.are_outside() {
                return true;
            }
        }
        if !matches!(thread.sample, Some(Err(_))) {
            match Sampler::open(thread.tid) {
                Ok(sampler) => thread.sampler = Some(sampler),
                Err(error) => (thread.sample, thread.native) = (Some(Err(error)), None),
            }
        }
        false
    }

    fn read_python(&mut self, thread: &mut Running, times: u32) {
        let Some(python) = &mut self.python else { return };
        for _ in 0..times {
            thread.python.add(|| python.stack(&thread.meter.on(python.memory()), thread.tid));
        }
    }

    /// `None` if the thread has gone.
    fn conclude(&mut self, thread: &mut Running) -> Option<Snapshot> {
        let (tid, lacking) = (thread.tid, SAMPLES - thread.samples);
        let stat = Stat::of(self.target.pid, &format!("task/{tid}/stat"))?;
        if !thread.python.are_outside() {
            self.read_python(thread, lacking * READS_BETWEEN);
        }
        let is_steady = lacking == 0 && !thread.python.has_moved();
        let (stack, meter) = (std::mem::take(&mut thread.python).agreed(), &thread.meter);
        let sample = thread.sample.take().unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into()));
        let native =
            if stack.calls.is_empty() { sample.as_ref().ok() } else { thread.native.as_ref() };
        let motion = if is_steady { Motion::InNativeCode } else { Motion::InPython };
        let (frames, cut) =
            self.name(Vec::new(), native.unwrap_or(&Walk::NONE), &stack, motion, meter);
        if let Some(python) = &mut self.python {
            self.locks.note(python, &meter.on(python.memory()), tid, &stack, None);
        }
        Some(self.snapshot(tid, &stat, sample, frames, cut))
    }

    fn name(
        &mut self,
        kernel: Vec<Frame>,
        native: &Walk,
        stack: &Stack,
        motion: Motion,
        meter: &Meter,
    ) -> (Arc<[Frame]>, bool) {
        if meter.is_spent() {
            self.note_too_long();
        } else if stack.is_broken {
            self.notices
                .insert("some of its Python frames cannot be read, and are left out".into());
        }
        let (none, python) = (Interpreter::default(), self.python.as_ref());
        let is_hidden = |address| python.is_some_and(|it| it.is_own(&mut self.unwinder, address));
        let (places, cut) =
            python.map_or(&none, |it| &it.interpreter).join(native, stack, motion, is_hidden);
        let (frames, is_short) = self.names.of(&mut self.unwinder, kernel, places);
        (frames, cut || is_short || meter.is_spent())
    }

    fn snapshot(
        &mut self,
        tid: u32,
        stat: &Stat,
        mut native: io::Result<Walk>,
        frames: Arc<[Frame]>,
        cut: bool,
    ) -> Snapshot {
        native.iter_mut().for_each(|walk| self.names.keep(walk));
        let (name, state) = (stat.name().map(String::from), stat.field(3));
        Snapshot { tid, name, state, syscall: None, native, turns: None, frames, cut, wait: None }
    }
}
