//! The thread that is ready for a program's death. Its memory and perhaps its container are gone by
//! the time that a dump is read, so its files are opened, and its Python found, beforehand.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed, mpsc},
    thread,
    time::{Duration, Instant},
};

use hsatrace_trace::GpuFault;

use super::{Config, Event};
use crate::{
    host::{clock::now_ns, processes},
    process::{
        Dump, Memory, Program,
        agents::{self, Place},
        faults, maps,
    },
    stack::{Pages, Profiler},
};

/// The driver reports a fault before the runtime's thread has woken for it. The event is read for
/// this long, this often.
const WAKING: (Duration, Duration) = (Duration::from_millis(50), Duration::from_millis(1));

pub enum Job {
    /// Its code has changed.
    Prepare,
    /// It has a new queue, so ROCr has been started, perhaps anew.
    FindEvent,
    ReadFault,
    Examine(Arc<Dump>),
}

struct Examiner<'a> {
    program: &'a Program,
    config: &'a Config,
    profiler: Profiler<'a>,
    /// The address of ROCr's event for faults, and the nodes by ROCr's numbers.
    event: Option<(u64, Vec<Place>)>,
    is_prepared: bool,
    has_python: bool,
    has_faulted: bool,
}

/// Runs until `jobs` is closed.
pub fn serve(program: &Program, config: &Config, jobs: &mpsc::Receiver<Job>) {
    let mut examiner = program.wait().map(|target| {
        let (event, is_prepared, has_python, has_faulted) = Default::default();
        let profiler = Profiler::new(target);
        Examiner { program, config, profiler, event, is_prepared, has_python, has_faulted }
    });
    while let Ok(first) = jobs.recv() {
        let mut batch = Vec::from_iter([first].into_iter().chain(jobs.try_iter()));
        batch.dedup_by_key(|job| std::mem::discriminant(job));
        for job in batch {
            match (&mut examiner, job) {
                (Some(examiner), job) => examiner.run(job),
                (None, _) => (config.send)(program.number, Event::Examined(None)),
            }
        }
    }
    // The collector may have forgotten the program before the last of these was set.
    config.targets.iter().for_each(|maps| maps.forget(program.number));
}

impl Examiner<'_> {
    fn run(&mut self, job: Job) {
        let target = self.profiler.target;
        match job {
            Job::Prepare => self.prepare(),
            Job::FindEvent => {
                self.find_event();
                self.prepare_once();
            }
            Job::ReadFault => {
                self.find_event();
                let began = Instant::now();
                while !self.tell_fault(target, now_ns()) && began.elapsed() < WAKING.0 {
                    thread::sleep(WAKING.1);
                }
            }
            Job::Examine(dump) => {
                self.tell_fault(&*dump, dump.time_ns);
                let has_stack = dump.death.fatal.registers.sp != 0;
                let stacks = (self.is_prepared && has_stack).then(|| self.profiler.of_dump(&dump));
                (self.config.send)(self.program.number, Event::Examined(stacks));
            }
        }
    }

    fn prepare_once(&mut self) {
        if !self.is_prepared {
            self.prepare();
        }
    }

    fn prepare(&mut self) {
        let Some(maps) = &self.config.targets else { return };
        self.profiler.prepare();
        self.is_prepared = true;
        if let Some(layout) = self.profiler.python_layout().filter(|_| !self.has_python) {
            // Where other stacks are taken, the worker has done this, and BPF keeps state in it.
            self.has_python =
                self.config.takes_stacks || maps.set_python(self.program.number, layout).is_ok();
        }
        self.find_event();
    }

    fn find_event(&mut self) {
        let (target, variable) = (self.profiler.target, self.program.loader_state.load(Relaxed));
        let is_there = |it: &(u64, _)| faults::is_at(target, it.0) || target.has_lost_memory();
        self.event = self.event.take().filter(is_there).or_else(|| {
            processes::uses_gpu(target.pid).ok()?.then_some(())?;
            let address = faults::find(&Pages::of(target), &maps::read(target).ok()?, variable)?;
            Some((address, agents::nodes(target).unwrap_or_default()))
        });
        if let Some(maps) = &self.config.targets {
            maps.set_fault_event(self.program.number, self.event.as_ref().map_or(0, |it| it.0));
        }
    }

    /// Gives whether a fault has been told. The runtime's event holds only the first.
    fn tell_fault(&mut self, memory: &impl Memory, time_ns: u64) -> bool {
        let event = self.event.as_ref().filter(|_| !self.has_faulted);
        if let Some(fault) =
            event.and_then(|(address, nodes)| faults::read(memory, *address, nodes))
        {
            (self.config.send)(self.program.number, Event::GpuFault(GpuFault { time_ns, ..fault }));
            self.has_faulted = true;
        }
        self.has_faulted
    }
}
