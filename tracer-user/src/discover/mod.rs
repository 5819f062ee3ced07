//! The process table: which programs are traced, as they fork, call exec, open a GPU and exit.
//! Events go in, and records and actions come out. Nothing here does I/O or reads a clock.
//!
//! A program has a number, which the BPF programs know it by. An exec gives its pid a new one.

mod dying;
mod event_owner;
mod opens;
#[cfg(test)]
mod tests;
mod tracee;

use std::{collections::VecDeque, sync::Arc};

use event_owner::Candidate;
use hsatrace_trace::{
    Exit, ExitReason, GpuEvent, Loss, Owner, Process, Record,
    gaps::{CoverageKind, LossKind},
};
pub use opens::AnyExit;
use opens::Opens;
use rustc_hash::{FxHashMap, FxHashSet};
pub use tracee::Tracee;
use tracer_common::maps::ADDED_BY_COLLECTOR;

use crate::{
    correlate::{MILLISECOND, NAME_TIMEOUT_NS, Span},
    host::monitor::Subject,
    process::Program,
};

/// An event that comes later than this after a process's end is of another with its pid.
const LATE_EVENT_NS: u64 = 2000 * MILLISECOND;
/// The end of a program that failed waits this long for the driver's events and accounts.
const LAST_EVENTS_NS: u64 = 30 * MILLISECOND;

/// How a program came to be traced.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Origin {
    /// It was there when the session began.
    #[default]
    Earlier,
    /// The command that we started, while it is held before its exec.
    Held,
    /// A search found it later: as a user of ROCm, or as something else, such as a child.
    Found { is_rocm: bool },
    /// The program with this number forked it.
    Fork { parent: u32, time_ns: u64 },
    /// The program with this number called exec, at some time in this span.
    Exec { old: u32, by_leader: bool, span: Span },
}

/// What the session is to do.
pub enum Action {
    /// Open the program, and have its pid's worker look at it.
    Inspect { program: Arc<Program>, keeps_probes: bool },
    /// The pid runs no traced program any more.
    StopWorker { pid: u32 },
    /// Drop all that is kept for the program.
    Forget { pid: u32, number: u32 },
    /// A program has failed: read the driver's events and accounts at once.
    ReadGpus,
    /// The driver has reported a fault of the program with this number.
    ReadFault { number: u32 },
}

#[derive(Default)]
pub struct ProcessTable {
    own_pid: u32,
    pub start_ns: u64,
    /// Whether every open of a GPU is reported to the table, and the exit of every process.
    watches_opens: bool,
    /// By number. One that has ended stays until its last records have been emitted.
    pub tracees: FxHashMap<u32, Tracee>,
    /// By pid: the number of the program that it runs now.
    current: FxHashMap<u32, u32>,
    /// The programs that ended last, with when. A fault ends a process before its event is read.
    departed: VecDeque<(Candidate, u64)>,
    opens: Opens,
    owners: u32,
    pub actions: Vec<Action>,
    /// The records that are ready for the sink.
    pub out: Vec<Record>,
}

impl ProcessTable {
    pub fn new(own_pid: u32, start_ns: u64, watches_opens: bool) -> Self {
        Self { own_pid, start_ns, watches_opens, ..Self::default() }
    }

    pub fn number_of(&self, pid: u32) -> Option<u32> {
        self.current.get(&pid).copied()
    }

    /// The programs that have not ended.
    pub fn live(&self) -> impl Iterator<Item = &Tracee> {
        self.tracees.values().filter(|it| it.exit.is_none())
    }

    pub fn has_endings(&self) -> bool {
        self.tracees.len() > self.current.len()
    }

    /// Says whether something is watched in every process, from `time_ns` on.
    pub fn cover(&mut self, kind: CoverageKind, covered: bool, time_ns: u64, cause: &str) {
        self.out.push(Record::Coverage(kind.record(None, time_ns, covered, cause)));
    }

    fn new_owner(&mut self, pid: u32) -> Owner {
        self.owners += 1;
        Owner { pid, process: self.owners }
    }

    /// Adds a program, unless it is known.
    pub fn add(&mut self, pid: u32, number: u32, origin: Origin, now_ns: u64) {
        if let Origin::Exec { old, span, .. } = origin {
            let exit = Exit { time_ns: span.end_ns, reason: ExitReason::Exec, ..Exit::default() };
            self.tracees.entry(old).and_modify(|old| _ = old.exit.get_or_insert(exit));
        }
        // The BPF programs' numbers rise, and a search can find a pid's program before they report it.
        let is_newer = |it| it & ADDED_BY_COLLECTOR == 0 && it > number;
        if self.tracees.contains_key(&number) || self.number_of(pid).is_some_and(is_newer) {
            return;
        }
        // The pid's last program has ended, whether or not that was reported.
        if let Some(last) = self.current.insert(pid, number) {
            self.exited(last, now_ns, None);
        }
        let (born_ns, source) = match origin {
            Origin::Earlier | Origin::Held => (None, None),
            Origin::Found { .. } => (Some(self.start_ns), None),
            Origin::Fork { parent, time_ns } => (Some(time_ns), Some(parent)),
            Origin::Exec { old, span, .. } => (Some(span.start_ns), Some(old)),
        };
        let keeps_probes = matches!(origin, Origin::Exec { by_leader: true, .. });
        let program = Program { pid, number, born_ns, ..Program::default() };
        let (owner, source) = (self.new_owner(pid), source.and_then(|it| self.tracees.get(&it)));
        let tracee = Tracee::new(owner, program, origin, source, now_ns);
        self.actions.push(Action::Inspect { program: tracee.program.clone(), keeps_probes });
        self.tracees.insert(number, tracee);
    }

    /// The program has been opened. `seen` is what `/proc` said of it, if it was still there.
    pub fn described(&mut self, number: u32, seen: Option<Process>) {
        let Some(tracee) = self.tracees.get_mut(&number) else { return };
        tracee.is_described = true;
        seen.into_iter().for_each(|seen| tracee.describe(seen));
        self.confirm_open(number);
    }

    /// The program had ended before it could be opened, or may not be opened.
    pub fn gone(&mut self, number: u32, now_ns: u64) {
        let Some(tracee) = self.tracees.get_mut(&number) else { return };
        tracee.is_ready = true;
        // The BPF programs report the exit of a program that they numbered. A program that the
        // collector numbered may have been past its exit already, so it is dropped here.
        if number & ADDED_BY_COLLECTOR == 0 {
            return self.described(number, None);
        }
        let (pid, opened_ns) = (tracee.owner().pid, tracee.opened_ns);
        let is_missed = tracee.origin == Origin::Found { is_rocm: true } && !self.watches_opens;
        if is_missed && !self.has_departed(pid, now_ns) {
            let cause = "a process that had loaded ROCm ended before it could be traced";
            let loss = LossKind::Process.because(cause);
            self.out.push(Record::Loss(Loss { end_ns: Some(now_ns), count: Some(1), ..loss }));
        }
        self.leave(pid, number);
        self.tracees.remove(&number);
        self.actions.push(Action::Forget { pid, number });
        opened_ns.inspect(|&time_ns| self.opened_by_gone(pid, time_ns));
    }

    /// `status` is as `wait` gives it.
    pub fn exited(&mut self, number: u32, time_ns: u64, status: Option<i32>) {
        let Some(tracee) = self.tracees.get_mut(&number) else { return };
        let pid = tracee.owner().pid;
        tracee.exit.get_or_insert(exit_of(time_ns, status));
        self.actions.extend(tracee.has_failed().then_some(Action::ReadGpus));
        self.leave(pid, number);
    }

    fn leave(&mut self, pid: u32, number: u32) {
        if self.number_of(pid) == Some(number) {
            self.current.remove(&pid);
            self.actions.push(Action::StopWorker { pid });
        }
    }

    /// Makes the table agree with the pids and numbers that the BPF programs have, after events
    /// have been lost.
    pub fn resynchronize(&mut self, targets: &[(u32, u32)], since_ns: u64, now_ns: u64) {
        self.tracees.values_mut().for_each(|it| it.correlator.dispatches.namer.doubt(since_ns));
        let mut ended: FxHashSet<_> = self.current.values().copied().collect();
        targets.iter().for_each(|(_, number)| _ = ended.remove(number));
        ended.into_iter().for_each(|number| self.exited(number, now_ns, None));
        for &(pid, number) in targets {
            self.add(pid, number, Origin::Found { is_rocm: false }, now_ns);
        }
    }

    /// Emits what is settled by `now_ns`, and announces what has gone on since before `announce_ns`.
    pub fn settle(&mut self, now_ns: u64, announce_ns: u64) {
        self.tracees.values_mut().for_each(|it| it.settle(now_ns, announce_ns, &mut self.out));
    }

    /// The programs that had ended by `now_ns`, and wait for nothing more.
    pub fn ended(&self, now_ns: u64) -> Vec<u32> {
        let ended = self.tracees.values().filter(|it| {
            let least_ns = if it.has_failed() { LAST_EVENTS_NS } else { 0 };
            let wait_ns = if it.is_busy() { NAME_TIMEOUT_NS } else { least_ns };
            it.exit.as_ref().is_some_and(|exit| exit.time_ns + wait_ns <= now_ns)
        });
        ended.map(|it| it.program.number).collect()
    }

    /// Takes a program out, for its last records to be emitted.
    pub fn remove(&mut self, number: u32, now_ns: u64) -> Option<Tracee> {
        let tracee = self.tracees.remove(&number)?;
        self.actions.push(Action::Forget { pid: tracee.owner().pid, number });
        while self.departed.pop_front_if(|it| it.1 + LATE_EVENT_NS < now_ns).is_some() {}
        self.departed.push_back((tracee.candidate(), now_ns));
        Some(tracee)
    }

    fn departed(&self, now_ns: u64) -> impl Iterator<Item = Candidate> {
        self.departed.iter().filter(move |it| now_ns <= it.1 + LATE_EVENT_NS).map(|it| it.0)
    }

    fn has_departed(&self, pid: u32, now_ns: u64) -> bool {
        let ending = self.tracees.values().filter(|it| it.is_described).map(Tracee::candidate);
        ending.chain(self.departed(now_ns)).any(|it| it.owner.pid == pid && it.has_rocm)
    }

    /// Emits an event of the driver, unless it concerns a process that is not traced.
    pub fn gpu_event(&mut self, subject: &Subject, event: GpuEvent, now_ns: u64) {
        let ours: Vec<_> =
            self.tracees.values().map(Tracee::candidate).chain(self.departed(now_ns)).collect();
        let Some(owner) = event_owner::owner(subject, event.gpu_id, &ours) else { return };
        let tracee = self.tracees.values_mut().find(|it| Some(it.owner()) == owner);
        let faulted = tracee.as_ref().filter(|_| event.event == "fault");
        self.actions.extend(faulted.map(|it| Action::ReadFault { number: it.program.number }));
        let out = tracee.map_or(&mut self.out, |tracee| &mut tracee.out);
        out.push(Record::GpuEvent(GpuEvent { owner, ..event }));
    }
}

/// `status` is as `wait` gives it.
fn exit_of(time_ns: u64, status: Option<i32>) -> Exit {
    let signal = status.map(|status| status & 0x7f).filter(|&signal| signal != 0);
    let code = status.filter(|_| signal.is_none()).map(|status| status >> 8 & 0xff);
    let reason = if signal.is_some() { ExitReason::Signal } else { ExitReason::Exit };
    Exit { time_ns, reason, code, signal, ..Exit::default() }
}
