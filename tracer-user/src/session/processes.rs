//! The process table with its sources: what each report of a process, a library or a worker means
//! for the table.

use std::{io, sync::mpsc};

use hsatrace_trace::{
    GpuFault, Loss, Record, ThreadSample,
    gaps::{CoverageKind, LossKind},
};
use tracer_common::maps::ADDED_BY_COLLECTOR;

use super::Config;
use crate::{
    catalog::{Family, Tier, Trace},
    correlate::{Gpus, Span, TickConverter},
    discover::{Origin, ProcessTable},
    host::{clock::now_ns, kfd_child, monitor},
    inspect::{Command, Event, Start, Workers, postmortem::Job},
    poll::read_dump,
    probe::{Bpf, Mmaps, NewCode, OpenWatcher},
};

pub struct Processes {
    pub config: Config,
    pub table: ProcessTable,
    pub workers: Workers,
    pub gpus: Gpus,
    /// `None` without probes.
    pub bpf: Option<Bpf>,
    pub mmaps: Option<Mmaps>,
    pub opens: Option<OpenWatcher>,
    /// For targets that are chosen by a selector.
    pub scanner: Option<mpsc::SyncSender<NewCode>>,
    /// How many programs have been numbered without BPF.
    pub numbered: u32,
    /// Why the last process that is left out was.
    pub untraced: Option<String>,
}

impl Processes {
    pub fn probes_everything(&self) -> bool {
        let Config { tuning, is_profile, .. } = &self.config;
        self.workers.config.attacher.is_some() && tuning.probe_filter.is_none() && !is_profile
    }

    /// Adds a process that the BPF programs did not report, unless it is known. Gives its number.
    pub fn add(&mut self, pid: u32, origin: Origin) -> Option<u32> {
        let known = self.table.number_of(pid).filter(|_| !matches!(origin, Origin::Exec { .. }));
        if known.is_some() || pid == std::process::id() {
            return known;
        }
        self.numbered += 1;
        let number = self.bpf.as_mut().map(|bpf| bpf.maps.add_target(pid));
        let number = number.unwrap_or(Ok(self.numbered | ADDED_BY_COLLECTOR));
        let number = number.inspect_err(|error| self.unreadable(pid, error)).ok()?;
        self.table.add(pid, number, origin, now_ns());
        Some(number)
    }

    fn unreadable(&mut self, pid: u32, error: &io::Error) {
        self.warn_untraced(&format!("pid {pid} cannot be read, and is not traced: {error}"));
    }

    pub fn warn_untraced(&mut self, cause: &str) {
        log::warn!("{cause}");
        self.table.cover(CoverageKind::Process, false, now_ns(), cause);
        self.untraced = Some(cause.into());
    }

    /// Takes the forks, execs, exits, code loads and opens of a GPU so far.
    pub fn take_control(&mut self) {
        let pids = self.opens.iter().flat_map(|opens| opens.take(&mut self.table.out));
        let mut opens: Vec<_> = pids.map(|pid| (pid, now_ns())).collect();
        if let Some(bpf) = &mut self.bpf {
            bpf.take_control(&mut self.table);
            opens.append(&mut bpf.pending.opens);
        }
        // A process outside our pid namespace has the pid 0.
        for (pid, time_ns) in opens.into_iter().filter(|it| it.0 != 0 && !kfd_child::is_one(it.0)) {
            if let Some(number) = self.add(pid, Origin::Found { is_rocm: true }) {
                self.opened(number, time_ns);
            }
        }
    }

    /// As [`ProcessTable::opened`]. From here on, a crash of the program is of interest.
    fn opened(&mut self, number: u32, time_ns: u64) -> bool {
        let tracee = self.table.tracees.get(&number);
        if let Some(tracee) = tracee.filter(|it| it.has_rocm() && it.opened_ns.is_none()) {
            self.workers.postmortem(&tracee.program, Job::Prepare);
        }
        self.table.opened(number, time_ns)
    }

    /// Takes the mappings so far. For a program that is gone before its worker has looked, they are
    /// the only sign that it used ROCm.
    pub fn take_mappings(&mut self) {
        let mapped = self.mmaps.as_mut().map(Mmaps::take).unwrap_or_default();
        // Second, so that the fork or exec behind each mapping is known.
        self.take_control();
        let attacher = self.workers.config.attacher.as_ref().filter(|_| self.probes_everything());
        for code in mapped.code.into_iter().filter(|code| code.pid != 0 && code.inode != 0) {
            let programs = self.table.tracees.values_mut().filter(|it| it.program.pid == code.pid);
            let earlier = programs.filter(|it| it.since_ns() <= code.time_ns);
            if let Some((attacher, family)) = attacher.zip(Family::suggested_by(&code.path))
                && let Some(tracee) = earlier.max_by_key(|it| it.owner().process)
            {
                let (selection, in_libc) = (&attacher.selection, attacher.has_ioctls_in_libc);
                tracee.expect(&selection.served_by(family));
                tracee.expect(selection.served_by_ioctls().filter(|_| in_libc).as_slice());
            }
            match self.scanner.as_ref().filter(|_| self.table.number_of(code.pid).is_none()) {
                Some(scanner) => _ = scanner.try_send(code),
                None => self.workers.send(code.pid, Command::Scan),
            }
        }
        if mapped.has_overflowed && attacher.is_some() {
            // Live programs can be scanned again. Which libraries the ended ones had is lost.
            self.workers.send_to_all(|| Command::Scan);
            let ended = self.table.tracees.values_mut().filter(|it| it.exit.is_some());
            for tracee in ended.filter(|it| !it.has_rocm()) {
                let cause = "it ended while the tracer was too far behind to learn its libraries";
                tracee.cover(CoverageKind::Library, false, tracee.since_ns(), cause);
            }
        }
    }

    pub fn take_gpu_event(&mut self, event: monitor::Event) {
        match event {
            monitor::Event::Agents { agents, clocks, is_new_topology } => {
                self.gpus.agents.retain(|_| !is_new_topology);
                self.gpus.add(agents, &mut self.table.out);
                self.gpus.clocks = clocks;
            }
            monitor::Event::Closed => self.gpus.clocks = None,
            monitor::Event::Unwatched => self.workers.send_to_all(|| Command::WatchGpus),
            monitor::Event::Gpu(subject, event) => self.table.gpu_event(&subject, event, now_ns()),
            monitor::Event::Record(record) => self.table.out.push(record),
        }
    }

    /// Takes an event of a program's worker. Gives it back if it is for another part of the collector.
    pub fn take_event(&mut self, number: u32, event: Event, is_attached: bool) -> Option<Event> {
        let (tracee, now_ns) = (self.table.tracees.get_mut(&number)?, now_ns());
        let (pid, since_ns) = (tracee.program.pid, tracee.since_ns());
        let dispatches = &mut tracee.correlator.dispatches;
        match event {
            Event::Described(seen) => self.table.described(number, seen.map(|it| *it)),
            Event::Gone(error) => {
                error.inspect(|error| self.unreadable(pid, error));
                self.table.gone(number, now_ns);
            }
            Event::Title(title) => tracee.update(|record| record.label = Some(title)),
            Event::Libraries(all) => tracee.update(|record| record.libraries = all),
            Event::Probed { traces, sees_loads, late_from_ns, time_ns } => {
                if traces.contains(&Trace::Dispatch) {
                    dispatches.set_probed(true, sees_loads);
                }
                tracee.note_served(&traces);
                let from_ns = late_from_ns?;
                let cause = "the library was loaded before its probes were in place";
                traces.iter().for_each(|&it| tracee.cover(it, false, from_ns, cause));
                let cause = "the probes are in place";
                traces.iter().for_each(|&it| tracee.cover(it, true, time_ns, cause));
            }
            Event::Unprobed { traces, cause } => {
                tracee.note_served(&traces);
                traces.iter().for_each(|&it| tracee.cover(it, false, since_ns, &cause));
            }
            Event::Tiers { shed, sees_loads } => {
                if self.config.has(Trace::Dispatch) {
                    dispatches.set_probed(!shed.contains(&Tier::Doorbells), sees_loads);
                }
                tracee.correlator.tiers_changed(&shed, &self.config.trace, now_ns, &mut tracee.out);
            }
            Event::Released => {
                dispatches.set_probed(false, false);
                self.bpf.as_mut()?.restart_walks(number, dispatches);
                for trace in [Trace::Hsa, Trace::Hip, Trace::Marker, Trace::Rccl, Trace::Memory] {
                    tracee.cover(trace, false, now_ns, "no rule picks it any more");
                }
            }
            Event::Queues { found, is_old } => {
                for queue in &found {
                    if queue.head.is_profiled() && dispatches.is_new(queue.head.id) {
                        self.gpus.expect_stamps(queue.gpu_id);
                        // The attach waits for the first reading, which the first stamps need.
                        (!is_attached).then(|| self.gpus.to_host_ns(queue.gpu_id, 0));
                    }
                    // A newer queue is followed from packet 0, which may have rung with no probe.
                    if is_old
                        && dispatches.sees_doorbells
                        && dispatches.is_new(queue.head.id)
                        && let Some(bpf) = &mut self.bpf
                    {
                        bpf.maps.begin_walks(number, queue);
                    }
                    let (gpu, id) = (self.gpus.get(Some(queue.gpu_id)), Some(queue.head.id));
                    if dispatches.add_found(queue, gpu, is_old, &mut tracee.out) && is_attached {
                        let loss =
                            LossKind::Dispatch.because("the queue was found after the attach");
                        let (owner, end_ns) = (Some(tracee.record.owner), Some(now_ns));
                        tracee.out.push(Record::Loss(Loss { owner, queue: id, end_ns, ..loss }));
                    }
                }
            }
            Event::Threads(samples) => {
                let owner = tracee.owner();
                let record = |it| Record::ThreadSample(ThreadSample { owner, ..it });
                tracee.out.extend(samples.into_iter().map(record));
            }
            Event::OpenedGpu { has_own_mounts } => {
                self.take_control();
                let is_unreported = self.opened(number, now_ns);
                let opens = self.opens.as_mut().filter(|_| is_unreported)?;
                opens.note_unreported(has_own_mounts, &mut self.table.out);
            }
            Event::Unread(None) => tracee.cover(CoverageKind::Library, true, now_ns, "it was read"),
            Event::Unread(Some(cause)) => {
                log::warn!("{cause}");
                tracee.cover(CoverageKind::Library, false, now_ns, &cause);
            }
            Event::Code(answer) => dispatches.namer.answer(answer, now_ns),
            Event::GpuFault(fault) => {
                tracee.out.push(Record::GpuFault(GpuFault { owner: tracee.record.owner, ..fault }))
            }
            Event::Examined(stacks) => tracee.examined(stacks),
            Event::Ready => (tracee.is_ready, dispatches.awaits_search) = (true, false),
            Event::Child(pid) => _ = self.add(pid, Origin::Found { is_rocm: false }),
            Event::Replaced(_) if tracee.exit.is_some() => {}
            Event::Replaced(target) => {
                let span = Span { start_ns: since_ns, end_ns: now_ns };
                let new = self.add(pid, Origin::Exec { old: number, by_leader: true, span })?;
                self.workers.starts.insert(new, Start { target: Some(target), ..Start::default() });
            }
            Event::Kfd(_) | Event::Mapped | Event::DispatchLog { .. } => return Some(event),
        }
        None
    }

    /// Keeps BPF ready for each program's death, and takes the dumps from before `horizon_ns`.
    pub fn follow_deaths(&mut self, horizon_ns: u64) {
        let Self { table, workers, bpf, .. } = self;
        for (&number, tracee) in &mut table.tracees {
            if let Some(list) = tracee.correlator.dispatches.changed_list() {
                bpf.as_ref().inspect(|bpf| bpf.maps.targets.set_queues(number, list));
                if tracee.has_queues() {
                    workers.postmortem(&tracee.program, Job::FindEvent);
                }
            }
            let mut has_failed = std::mem::take(&mut tracee.correlator.calls.effects.has_run_out);
            if let Some(dump) = tracee.take_dump(horizon_ns) {
                tracee.correlator.dispatches.take_dump(read_dump(&dump), &mut tracee.out);
                has_failed |= tracee.has_rocm();
                match tracee.has_rocm() {
                    true => workers.postmortem(&tracee.program, Job::Examine(dump)),
                    false => tracee.examined(None),
                }
            }
            has_failed.then(|| workers.config.gpus.read(monitor::Urgency::Now));
        }
    }

    /// The tracer was held up in `span`. Says what searches may have missed then.
    pub fn note_hold_up(&mut self, span: Span, has_no_samples: bool) {
        let is_scanning = self.scanner.is_some() && self.opens.is_none();
        let polls =
            !self.probes_everything() || self.table.tracees.values().any(|it| it.is_polled());
        for tracee in self.table.tracees.values_mut().filter(|_| has_no_samples) {
            tracee.correlator.dispatches.interrupt_samples(&mut tracee.out);
        }
        let missed = [
            (CoverageKind::Process, is_scanning || self.workers.config.finds_children),
            (CoverageKind::Queue, polls && self.config.has(Trace::Dispatch)),
            (CoverageKind::QueueSample, has_no_samples),
        ];
        for (kind, _) in missed.into_iter().filter(|it| it.1) {
            self.table.cover(kind, false, span.start_ns, "the tracer was held up");
            self.table.cover(kind, true, span.end_ns, "the tracer ran again");
        }
        // A process that could not be read is still not watched.
        if let Some(cause) = &self.untraced {
            self.table.cover(CoverageKind::Process, false, span.end_ns, cause);
        }
    }

    /// Once a second.
    pub fn tick(&mut self, now_ns: u64) {
        for tracee in self.table.tracees.values_mut() {
            let dispatches = &mut tracee.correlator.dispatches;
            // A long kernel's start needs a reading of the clock from about then.
            let busy = dispatches.queues.values().filter(|it| it.is_profiled() && it.has_work());
            busy.filter_map(|queue| queue.gpu.id).for_each(|id| self.gpus.expect_stamps(id));
            dispatches.report_missed_queues(now_ns, false, &mut tracee.out);
        }
        let Some(opens) = &mut self.opens else { return };
        if opens.check(self.bpf.as_mut().map(|bpf| &mut bpf.hooks), &mut self.table.out) {
            self.workers.config.gpus.unless_own(monitor::GpuMonitor::watch_own);
        }
        self.take_control();
        // Without BPF, no exit will be reported.
        self.table.expire_opens(now_ns, self.bpf.is_none());
    }
}
