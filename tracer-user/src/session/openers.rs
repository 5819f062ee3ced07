//! In a session of the whole machine: finds every process that opens a GPU, however briefly.
//!
//! Such a process gets a `coverage` record whose `what` is [`OPENED`]. Others are in the session
//! too, such as one that has only loaded ROCm so far. One that is gone before it can be read is
//! known by its obituary, which the kernel side writes for every process that ends.
//!
//! An open, a scout's news of it and an obituary come in any order, and each can come twice. A
//! process is told of once: `has_opened` says so while it lives, and its obituaries after that.

use std::collections::VecDeque;

use hsatrace_trace::{Coverage, Exit, Loss, Owner, Process, Record};
use tracer_common::wire::Header;

use super::{
    Policy,
    collector::Collector,
    pace::Pacer,
    roster::{Origin, exit_of},
    scout::Order,
};
use crate::{
    host::{clock::now_ns, kfd_child},
    probe::Opens,
    process::c_text,
};

/// The `what` of the `coverage` record which says that a process has opened a GPU.
pub const OPENED: &str = "gpu_use";

/// How long an open and an obituary wait for each other.
const PATIENCE_NS: u64 = 5_000_000_000;
/// Several last threads can each write an obituary. A pid does not come round again this soon.
const SAME_EXIT_NS: u64 = 1_000_000_000;
/// As many as fanotify queues.
const MAX_OBITUARIES: usize = 16_384;

#[derive(Default)]
pub struct Openers {
    /// Until then, records of new mappings wake nobody.
    pub mmaps_rest_ns: u64,
    obituaries: VecDeque<Obituary>,
    /// The pid and time of each open by a process that was ending, and has no obituary yet.
    awaited: Vec<(u32, u64)>,
}

#[derive(Clone, Copy)]
struct Obituary {
    pid: u32,
    ppid: u32,
    uid: u32,
    status: i32,
    name: [u64; 2],
    time_ns: u64,
    /// Whether its open has been told.
    is_told: bool,
}

impl Openers {
    /// Marks the open of the last process that ended with `pid`, at `since_ns` or later, as told.
    /// Gives its obituary as it was before.
    fn claim(&mut self, pid: u32, since_ns: u64) -> Option<Obituary> {
        let is_its = |obituary: &&mut Obituary| obituary.pid == pid && obituary.time_ns >= since_ns;
        let mut its = self.obituaries.iter_mut().rev().filter(is_its).peekable();
        let mut last = **its.peek()?;
        let end_ns = last.time_ns;
        for twin in its.take_while(|twin| twin.time_ns + SAME_EXIT_NS > end_ns) {
            last.is_told |= std::mem::replace(&mut twin.is_told, true);
        }
        Some(last)
    }
}

impl Obituary {
    fn describe(&self, process: &mut Process) {
        process.uid = process.uid.or(Some(self.uid));
        process.ppid = process.ppid.or(Some(self.ppid).filter(|&ppid| ppid != 0));
        if process.command.is_empty() {
            process.command = vec![c_text(bytemuck::bytes_of(&self.name))];
        }
    }
}

fn opened(owner: Owner, time_ns: u64) -> Record {
    let (what, cause) = (OPENED.into(), "it has opened a GPU".into());
    Record::Coverage(Coverage { owner: Some(owner), time_ns, what, covered: true, cause })
}

impl Collector {
    /// Takes what fanotify has.
    pub fn take_opens(&mut self) {
        let pids = self.driver.fanotify.as_ref().map(Opens::take).unwrap_or_default();
        if !pids.is_empty() {
            self.take_rare();
        }
        for pid in pids {
            match pid {
                Some(pid) => self.note_open(pid, now_ns()),
                None => self.out.push(Record::Loss(Loss {
                    end_ns: Some(now_ns()),
                    what: "process".into(),
                    cause: "processes opened a GPU faster than they could be followed".into(),
                    ..Loss::default()
                })),
            }
        }
    }

    pub fn note_open(&mut self, pid: u32, time_ns: u64) {
        // A process outside our pid namespace has the pid 0.
        if pid == 0 || pid == std::process::id() || kfd_child::is_one(pid) {
            return;
        }
        self.adopt_or_warn(pid, Origin::Found { since_ns: self.start_ns });
        if let Some(number) = self.roster.number_of(pid) {
            return self.confirm_open(number);
        }
        match self.openers.claim(pid, 0) {
            Some(obituary) if obituary.is_told => {}
            Some(obituary) => self.tell_of_gone(pid, time_ns, Some(obituary)),
            None if self.openers.awaited.iter().any(|open| open.0 == pid) => {}
            None => self.openers.awaited.push((pid, time_ns)),
        }
    }

    pub fn confirm_open(&mut self, number: u32) {
        let Some(traced) = self.roster.traced.get_mut(&number) else { return };
        // A child of ours holds our own descriptor.
        if traced.has_opened || traced.record.ppid == Some(std::process::id()) {
            return;
        }
        traced.has_opened = true;
        let (pid, start_ns) = (traced.owner().pid, traced.record.start_ns.unwrap_or(0));
        self.openers.awaited.retain(|open| open.0 != pid);
        if !self.openers.claim(pid, start_ns).is_some_and(|obituary| obituary.is_told) {
            traced.announce(&mut self.out);
            self.out.push(opened(traced.owner(), now_ns()));
        }
    }

    pub fn note_obituary(&mut self, header: &Header, [ids, name, rest]: [u64; 3]) {
        let Header { tid: pid, count: uid, time_ns, .. } = *header;
        let (ppid, status) = ((ids >> 32) as u32, ids as i32);
        let mut obituary =
            Obituary { pid, ppid, uid, status, name: [name, rest], time_ns, is_told: false };
        let number = self.roster.number_of(pid);
        let traced = number.and_then(|number| self.roster.traced.get_mut(&number));
        let traced = traced.filter(|traced| traced.record.start_ns <= Some(time_ns));
        if let Some(traced) = traced {
            obituary.is_told = traced.has_opened;
            if traced.record.uid.is_none() || traced.record.command.is_empty() {
                obituary.describe(&mut traced.record);
                traced.announce(&mut self.out);
                self.out.push(Record::Process(Box::new(traced.record.clone())));
            }
        }
        let awaited = &mut self.openers.awaited;
        if let Some(place) = awaited.iter().position(|open| open.0 == pid) {
            let (_, opened_ns) = awaited.swap_remove(place);
            obituary.is_told = true;
            self.tell_of_gone(pid, opened_ns, Some(obituary));
        }
        let obituaries = &mut self.openers.obituaries;
        if obituaries.len() == MAX_OBITUARIES {
            obituaries.pop_front();
        }
        obituaries.push_back(obituary);
    }

    fn tell_of_gone(&mut self, pid: u32, opened_ns: u64, obituary: Option<Obituary>) {
        let owner = self.roster.new_owner(pid);
        let mut process = Process { owner, ..Process::default() };
        obituary.inspect(|obituary| obituary.describe(&mut process));
        let end_ns = obituary.map_or(opened_ns, |obituary| obituary.time_ns);
        let exit = exit_of(end_ns, obituary.map(|obituary| obituary.status));
        self.out.extend([
            Record::Process(Box::new(process)),
            opened(owner, opened_ns.min(end_ns)),
            Record::Exit(Exit { owner, ..exit }),
        ]);
    }

    /// Once a second, and with `is_last` at the end.
    pub fn tidy_openers(&mut self, is_last: bool) {
        if self.config.policy.is_none() {
            return;
        }
        self.follow_driver();
        let old_ns = now_ns().saturating_sub(PATIENCE_NS);
        self.take_opens();
        self.take_rare();
        while self.openers.obituaries.pop_front_if(|first| first.time_ns < old_ns).is_some() {}
        let is_vain = |open: &mut (u32, u64)| is_last || self.kernel.is_none() || open.1 < old_ns;
        for (pid, time_ns) in self.openers.awaited.extract_if(.., is_vain).collect::<Vec<_>>() {
            self.tell_of_gone(pid, time_ns, None);
        }
    }

    /// Puts a new policy in force, for running processes too.
    pub fn follow(&mut self, policy: Policy) {
        for traced in self.roster.traced.values_mut() {
            traced.queues.poller.code.wants_hashes = policy.hashes_code;
        }
        for (_, traced) in self.roster.live() {
            self.roster.order(traced.owner().pid, Order::Probe(policy.probes(&traced.record)));
        }
        self.config.sample_rate = policy.sample_rate;
        self.pacer = Pacer::new(&self.config, self.drains_events());
        self.roster.config.policy = Some(policy.clone());
        self.config.policy = Some(policy);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_open_is_told_once_for_all_obituaries_of_one_exit_and_again_for_a_reused_pid() {
        let obituary = |pid, time_ns, is_told| Obituary {
            pid,
            ppid: 1,
            uid: 0,
            status: 0,
            name: [0; 2],
            time_ns,
            is_told,
        };
        let mut openers = Openers::default();
        let was_told = |openers: &mut Openers, pid| openers.claim(pid, 0).map(|o| o.is_told);
        openers
            .obituaries
            .extend([(7, true), (8, false), (7, false)].map(|o| obituary(o.0, 5, o.1)));
        assert!(openers.claim(8, 6).is_none());
        let told = [7, 8, 8, 9].map(|pid| was_told(&mut openers, pid));
        assert_eq!(told, [Some(true), Some(false), Some(true), None]);

        openers.obituaries.push_back(obituary(7, 5 + SAME_EXIT_NS, false));
        assert_eq!([7, 7].map(|pid| was_told(&mut openers, pid)), [Some(false), Some(true)]);
    }
}
