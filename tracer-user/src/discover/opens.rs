//! Reports each process that opens a GPU, however briefly, in a `coverage` record of its GPU use.
//!
//! A process that is gone before it can be opened is known by its [`AnyExit`]. An open, a worker's
//! report of it and an exit come in any order, and each can come twice. To report an open only
//! once, a flag is kept: on the tracee while it lives, and then on its exit.

use std::collections::VecDeque;

use hsatrace_trace::{Exit, Owner, Process, Record, gaps::CoverageKind};
use tracer_common::wire;

use super::{ProcessTable, exit_of};
use crate::{correlate::MILLISECOND, process::c_text};

/// How long an open and an exit wait for each other.
const TIMEOUT_NS: u64 = 5000 * MILLISECOND;
/// Several last threads can each report the exit. A pid does not come round again this soon.
const SAME_EXIT_NS: u64 = 1000 * MILLISECOND;
/// As many as fanotify queues.
const MAX_EXITS: usize = 16_384;

/// The end of any process of the machine.
#[derive(Clone, Copy, Default)]
pub struct AnyExit {
    pub pid: u32,
    pub uid: u32,
    pub exit: wire::AnyExit,
    pub time_ns: u64,
    pub is_open_reported: bool,
}

impl AnyExit {
    fn describe(&self, process: &mut Process) {
        process.uid = process.uid.or(Some(self.uid));
        process.ppid = process.ppid.or(Some(self.exit.end.parent_pid).filter(|&ppid| ppid != 0));
        if process.command.is_empty() {
            process.command = vec![c_text(bytemuck::bytes_of(&self.exit.name))];
        }
    }
}

#[derive(Default)]
pub struct Opens {
    exits: VecDeque<AnyExit>,
    /// The pid and time of each open by a process that was ending, and whose exit is yet to come.
    awaited: Vec<(u32, u64)>,
}

impl Opens {
    /// Marks the open of the last process that ended with `pid`, at `since_ns` or later, as
    /// reported. Gives its exit as it was before.
    fn claim(&mut self, pid: u32, since_ns: u64) -> Option<AnyExit> {
        let is_its = |exit: &&mut AnyExit| exit.pid == pid && exit.time_ns >= since_ns;
        let mut its = self.exits.iter_mut().rev().filter(is_its).peekable();
        let mut last = **its.peek()?;
        for twin in its.take_while(|twin| twin.time_ns + SAME_EXIT_NS > last.time_ns) {
            last.is_open_reported |= std::mem::replace(&mut twin.is_open_reported, true);
        }
        Some(last)
    }
}

fn opened(owner: Owner, time_ns: u64) -> Record {
    Record::Coverage(CoverageKind::GpuUse.record(Some(owner), time_ns, true, "it has opened a GPU"))
}

impl ProcessTable {
    /// The program has opened a GPU. Returns true if it began during the session, and no
    /// earlier open of it is known.
    pub fn opened(&mut self, number: u32, time_ns: u64) -> bool {
        let Some(tracee) = self.tracees.get_mut(&number) else { return false };
        let is_first = tracee.opened_ns.is_none() && tracee.record.start_ns > Some(self.start_ns);
        tracee.opened_ns.get_or_insert(time_ns);
        self.confirm_open(number);
        is_first
    }

    /// Reports a program's open, once it is known to be the program that we take it for.
    pub(super) fn confirm_open(&mut self, number: u32) -> Option<()> {
        // A child of ours holds our own descriptor.
        let tracee = self.tracees.get_mut(&number).filter(|it| it.is_described)?;
        let is_due = !tracee.is_open_reported && tracee.record.ppid != Some(self.own_pid);
        let (time_ns, pid) = (tracee.opened_ns.filter(|_| is_due)?, tracee.owner().pid);
        tracee.is_open_reported = true;
        self.opens.awaited.retain(|open| open.0 != pid);
        let exit = self.opens.claim(pid, tracee.record.start_ns.unwrap_or(0));
        if let Some(exit) = &exit {
            tracee.update(|record| exit.describe(record));
        }
        if !exit.is_some_and(|exit| exit.is_open_reported) {
            tracee.out.push(opened(tracee.owner(), time_ns));
            tracee.flush(&mut self.out);
        }
        Some(())
    }

    pub(super) fn opened_by_gone(&mut self, pid: u32, time_ns: u64) {
        match self.opens.claim(pid, 0) {
            Some(exit) if exit.is_open_reported => {}
            Some(exit) => self.report_gone(pid, time_ns, Some(&exit)),
            None if self.opens.awaited.iter().any(|open| open.0 == pid) => {}
            None => self.opens.awaited.push((pid, time_ns)),
        }
    }

    pub fn any_exit(&mut self, mut exit: AnyExit) {
        let tracee = self.number_of(exit.pid).and_then(|number| self.tracees.get_mut(&number));
        if let Some(tracee) =
            tracee.filter(|it| it.is_described && it.record.start_ns <= Some(exit.time_ns))
        {
            exit.is_open_reported = tracee.is_open_reported;
            tracee.update(|record| exit.describe(record));
        }
        if let Some(place) = self.opens.awaited.iter().position(|open| open.0 == exit.pid) {
            let (pid, opened_ns) = self.opens.awaited.swap_remove(place);
            exit.is_open_reported = true;
            self.report_gone(pid, opened_ns, Some(&exit));
        }
        if self.opens.exits.len() == MAX_EXITS {
            self.opens.exits.pop_front();
        }
        self.opens.exits.push_back(exit);
    }

    fn report_gone(&mut self, pid: u32, opened_ns: u64, exit: Option<&AnyExit>) {
        let owner = self.new_owner(pid);
        let mut process = Process { owner, ..Process::default() };
        exit.inspect(|exit| exit.describe(&mut process));
        let end_ns = exit.map_or(opened_ns, |exit| exit.time_ns);
        let exit = Exit { owner, ..exit_of(end_ns, exit.map(|it| it.exit.end.status.into())) };
        let (process, open) = (Box::new(process), opened(owner, opened_ns.min(end_ns)));
        self.out.extend([Record::Process(process), open, Record::Exit(exit)]);
    }

    /// Forgets old exits, and reports the opens whose exits are overdue, or with `is_last` all.
    pub fn expire_opens(&mut self, now_ns: u64, is_last: bool) {
        let old_ns = now_ns.saturating_sub(TIMEOUT_NS);
        while self.opens.exits.pop_front_if(|first| first.time_ns < old_ns).is_some() {}
        let overdue: Vec<_> =
            self.opens.awaited.extract_if(.., |open| is_last || open.1 < old_ns).collect();
        overdue.into_iter().for_each(|(pid, time_ns)| self.report_gone(pid, time_ns, None));
    }
}
