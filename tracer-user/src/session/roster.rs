//! The processes of a session, as they are adopted, call exec and end.

use std::{io, sync::Arc, thread::JoinHandle};

use hsatrace_trace::{Exit, ExitReason, Owner, Process};
use rustc_hash::FxHashMap;
use tracer_common::maps::ADDED_BY_COLLECTOR;

use super::{
    Config, Trace,
    scout::{Brief, Order, Scout, Subject},
    traced::Traced,
};
use crate::{
    host::{clock::now_ns, identity, processes},
    probe::Tables,
    process::Target,
};

/// How a process came to be traced.
#[derive(Clone, Copy)]
pub enum Origin {
    /// It was there when the session began.
    Earlier,
    /// A search found it later.
    Found { since_ns: u64 },
    /// The process with this number forked it.
    Fork { parent: u32, time_ns: u64 },
    /// The process with this number called exec, at some time in this span.
    Exec { old: u32, by_leader: bool, span_ns: [u64; 2] },
}

/// `status` is as `wait` gives it.
pub fn exit_of(time_ns: u64, status: Option<i32>) -> Exit {
    let signal = status.map(|status| status & 0x7f).filter(|&signal| signal != 0);
    let code = status.filter(|_| signal.is_none()).map(|status| status >> 8 & 0xff);
    let reason = if signal.is_some() { ExitReason::Signal } else { ExitReason::Exit };
    Exit { time_ns, reason, code, signal, ..Exit::default() }
}

pub struct Roster {
    brief: Arc<Brief>,
    /// By the number that the kernel side knows each by.
    pub traced: FxHashMap<u32, Traced>,
    /// By pid: the number of its present program, and its scout.
    current: FxHashMap<u32, (u32, Option<Scout>)>,
    /// Those that have ended, and may still have records in the ring.
    pub endings: Vec<(u32, Exit)>,
    /// Scouts that are removing their probes.
    leaving: Vec<JoinHandle<()>>,
    adopted: u32,
    pub config: Config,
}

impl Roster {
    pub fn new(brief: Brief, config: Config) -> Self {
        let (traced, current) = (FxHashMap::default(), FxHashMap::default());
        Self {
            brief: Arc::new(brief),
            traced,
            current,
            endings: Vec::new(),
            leaving: Vec::new(),
            adopted: 0,
            config,
        }
    }

    pub fn brief(&self) -> &Arc<Brief> {
        &self.brief
    }

    pub fn number_of(&self, pid: u32) -> Option<u32> {
        self.current.get(&pid).map(|current| current.0)
    }

    pub fn order(&self, pid: u32, order: Order) {
        if let Some((_, Some(scout))) = self.current.get(&pid) {
            let _ = scout.orders.send(order);
        }
    }

    /// Adopts a process that the kernel side did not tell of, and gives its number.
    pub fn adopt(
        &mut self,
        pid: u32,
        origin: Origin,
        first_order: Order,
        tables: Option<&mut Tables>,
    ) -> io::Result<u32> {
        if let Some(number) = self.number_of(pid).filter(|_| !matches!(origin, Origin::Exec { .. }))
        {
            return Ok(number);
        }
        let Some(tables) = tables else {
            let (number, target) = (self.adopted + 1, Target::open(pid)?);
            self.add(pid, number, Some(target), origin, first_order);
            return Ok(number);
        };
        let number = tables.add_target(pid)?;
        // From here on its exit is reported, unless that has begun. A process can be opened for a
        // while after its exit's tracepoint, and would then never be seen to end.
        let target = match processes::is_ending(pid) {
            true => Err(io::ErrorKind::NotFound.into()),
            false => Target::open(pid),
        };
        // One that the kernel side numbered is adopted by its own record, and needs its exit.
        if target.is_err() && number & ADDED_BY_COLLECTOR != 0 {
            tables.forget_process(pid, number);
        }
        self.add(pid, number, Some(target?), origin, first_order);
        Ok(number)
    }

    /// Adopts a process that the kernel side has numbered.
    pub fn adopt_numbered(&mut self, pid: u32, number: u32, origin: Origin, tables: &Tables) {
        if !self.traced.contains_key(&number) {
            let target = Target::open(pid).ok().filter(|_| tables.number_of(pid) == Some(number));
            self.add(pid, number, target, origin, Order::Look);
        }
    }

    pub fn new_owner(&mut self, pid: u32) -> Owner {
        self.adopted += 1;
        Owner { pid, process: self.adopted }
    }

    fn add(
        &mut self,
        pid: u32,
        number: u32,
        target: Option<Target>,
        origin: Origin,
        first_order: Order,
    ) {
        let owner = self.new_owner(pid);
        let record = Process { owner, ..self.describe(pid, target.as_ref(), origin) };
        let is_probed = self.config.policy.as_ref().is_none_or(|policy| policy.probes(&record));
        let (born_ns, is_settled) = match origin {
            Origin::Earlier => (None, true),
            Origin::Found { since_ns } => (Some(since_ns.max(record.start_ns.unwrap_or(0))), false),
            Origin::Fork { time_ns, .. } | Origin::Exec { span_ns: [time_ns, _], .. } => {
                (Some(time_ns), false)
            }
        };
        let target = target.map(Arc::new);
        let mut traced =
            Traced::new(record, number, target.clone(), born_ns.unwrap_or_else(now_ns));
        if let Origin::Fork { parent, .. } = origin
            && let Some(parent) = self.traced.get(&parent)
        {
            (traced.served, traced.awaited) = (parent.served.clone(), parent.served.clone());
        }
        traced.queues.wants_log = self.config.dispatch_log;
        traced.calls.effects.wants_markers = self.config.has(Trace::Marker);
        traced.calls.effects.wants_memory = self.config.has(Trace::Memory);
        traced.queues.poller.code.wants_hashes =
            self.config.policy.as_ref().is_some_and(|policy| policy.hashes_code);
        self.traced.insert(number, traced);

        let mut keeps_probes = false;
        if let Origin::Exec { old, by_leader, span_ns: [_, time_ns] } = origin {
            keeps_probes = by_leader && is_probed;
            self.endings.push((old, Exit { time_ns, reason: ExitReason::Exec, ..Exit::default() }));
        }
        let scout = self.current.remove(&pid).and_then(|current| current.1);
        let scout = match (
            target.map(|target| Subject { number, target, born_ns, is_settled, is_probed }),
            scout,
        ) {
            (Some(subject), Some(scout)) => {
                let _ = scout.orders.send(Order::Replace { subject, keeps_probes });
                Some(scout)
            }
            (Some(subject), None) => {
                let scout = Scout::start(self.brief.clone(), subject, first_order);
                scout.inspect_err(|error| log::warn!("pid {pid} cannot be followed: {error}")).ok()
            }
            (None, scout) => scout,
        };
        self.current.insert(pid, (number, scout));
    }

    /// `/proc` may already show a later program, or nothing. The parent then tells what it can.
    fn describe(&self, pid: u32, target: Option<&Target>, origin: Origin) -> Process {
        let seen = target
            .and_then(|target| identity::describe(pid).ok().filter(|_| !target.has_lost_memory()));
        let record_of = |number| {
            self.traced.get(&number).map(|traced| traced.record.clone()).unwrap_or_default()
        };
        match origin {
            Origin::Fork { parent, time_ns } => {
                let parent = record_of(parent);
                let ns_pid = seen.and_then(|seen| seen.ns_pid);
                Process {
                    ppid: Some(parent.owner.pid).filter(|&pid| pid != 0),
                    ns_pid,
                    start_ns: Some(time_ns),
                    ..parent
                }
            }
            Origin::Exec { old, .. } => seen.unwrap_or_else(|| Process {
                exe: None,
                command: Vec::new(),
                label: None,
                libraries: Vec::new(),
                ..record_of(old)
            }),
            Origin::Earlier | Origin::Found { .. } => seen.unwrap_or_default(),
        }
    }

    /// `status` is as `wait` gives it.
    pub fn exited(&mut self, pid: u32, number: u32, time_ns: u64, status: Option<i32>) {
        self.endings.push((number, exit_of(time_ns, status)));
        if self.number_of(pid) == Some(number) {
            self.leaving.retain(|thread| !thread.is_finished());
            self.leaving.extend(
                self.current.remove(&pid).and_then(|current| current.1).map(|scout| scout.thread),
            );
        }
    }

    /// The processes that have not ended.
    pub fn live(&self) -> impl Iterator<Item = (u32, &Traced)> {
        self.current.values().filter_map(|(number, _)| Some((*number, self.traced.get(number)?)))
    }

    /// Sends every scout home, and gives the threads that are removing probes.
    pub fn dismiss(&mut self) -> Vec<JoinHandle<()>> {
        let scouts = self.current.drain().filter_map(|(_, (_, scout))| scout);
        self.leaving.drain(..).chain(scouts.map(|scout| scout.thread)).collect()
    }
}
