//! What the collector does with each message from another thread.

use std::io;

use hsatrace_trace::{GpuEvent, Record};

use super::{
    Trace,
    collector::Collector,
    event_owner::{Candidate, Named},
    inbox::{Message, News},
    roster::Origin,
    scout::Order,
    traced::Traced,
};
use crate::host::clock::now_ns;

impl Collector {
    pub fn receive(&mut self, message: Message) {
        match message {
            Message::News(number, news) => self.hear(number, news),
            Message::Adopt(pid) => {
                self.adopt_or_warn(pid, Origin::Found { since_ns: self.start_ns })
            }
            Message::Exhausted => self.finder = None,
            Message::GpuEvent(named, event) => self.note_gpu_event(&named, event),
            Message::NewTopology => {
                self.machine.watch_anew(&self.config, &self.inbox.sender, &mut self.out)
            }
            Message::Record(record) => self.out.push(record),
            Message::Policy(policy) => self.follow(policy),
            Message::Flush => self.wants_flush = true,
            Message::Stop(reason) => _ = self.stop.get_or_insert(reason),
        }
    }

    fn note_gpu_event(&mut self, named: &Named, event: GpuEvent) {
        let traced = self.roster.traced.values().map(Traced::candidate);
        let ours: Vec<_> = traced.chain(self.machine.departed()).collect();
        let Some(owner) = named.owner(event.gpu_id, &ours) else { return };
        for traced in self.roster.traced.values_mut().filter(|it| Some(it.owner()) == owner) {
            traced.announce(&mut self.out);
        }
        self.out.push(Record::GpuEvent(GpuEvent { owner, ..event }));
    }

    /// Devices under a target's root must not outlive it, since they would keep its container's
    /// mounts. Another target's root then takes its place.
    pub fn leave_root_of(&mut self, ended: Candidate, now_ns: u64) {
        if self.machine.loses_root_with(ended, now_ns) {
            self.machine.release();
            let with_rocm =
                self.roster.live().filter(|(_, traced)| !traced.record.libraries.is_empty());
            for target in with_rocm.filter_map(|(_, traced)| traced.target()) {
                self.machine.watch(
                    &target.path("root"),
                    &self.config,
                    &self.inbox.sender,
                    &mut self.out,
                );
            }
        }
    }

    /// Takes the GPUs' last events, among which may be the fault that ended the last target.
    pub fn leave_gpus(&mut self) {
        self.machine.release();
        for message in self.inbox.take() {
            if matches!(message, Message::GpuEvent(..) | Message::Record(_)) {
                self.receive(message);
            }
        }
    }

    /// Adopts a process that the user did not name, and that may well have gone.
    pub fn adopt_or_warn(&mut self, pid: u32, origin: Origin) {
        if pid == std::process::id() {
            return;
        }
        let tables = self.kernel.as_mut().map(|kernel| &mut kernel.tables);
        if let Err(error) = self.roster.adopt(pid, origin, Order::Look, tables)
            && error.kind() != io::ErrorKind::NotFound
            && error.raw_os_error() != Some(libc::ESRCH)
        {
            let cause = format!("pid {pid} cannot be read, and is not traced: {error}");
            log::warn!("{cause}");
            self.uncover("process", &cause);
        }
    }

    /// Says that something is not watched in any process.
    pub fn uncover(&mut self, what: &str, cause: &str) {
        let coverage = hsatrace_trace::Coverage {
            owner: None,
            time_ns: now_ns(),
            what: what.into(),
            covered: false,
            cause: cause.into(),
        };
        self.out.push(Record::Coverage(coverage));
    }

    fn hear(&mut self, number: u32, news: News) {
        let may_stay_unprobed =
            self.roster.brief().attacher.is_none() || self.config.policy.is_some();
        let Some(traced) = self.roster.traced.get_mut(&number) else { return };
        let (out, pid, Some(target)) =
            (&mut self.out, traced.owner().pid, traced.target().cloned())
        else {
            return;
        };
        match news {
            News::Kfd(file) => {
                traced.kfd = Some(file);
                if let Some(known) = self.kernel.as_mut().map(|kernel| &mut kernel.kfd_files) {
                    known.extend((!known.contains(&file)).then_some(file));
                }
            }
            News::Libraries { all, loader_state } => {
                traced.set_libraries(all, out);
                self.machine.watch(&target.path("root"), &self.config, &self.inbox.sender, out);
                let poller = &mut traced.queues.poller;
                poller.code.loader_state = loader_state;
                if may_stay_unprobed && self.config.has(Trace::Dispatch) {
                    poller.code.read_all(&target, &mut poller.names);
                }
            }
            News::Probed { traces, sees_loads, late_from_ns, time_ns } => {
                traced.note_served(&traces);
                if let Some(from_ns) = late_from_ns {
                    traced.cover(
                        &traces,
                        false,
                        from_ns,
                        "the library was loaded before its probes were in place",
                        out,
                    );
                    traced.cover(&traces, true, time_ns, "the probes are in place", out);
                }
                if let Some(kernel) =
                    self.kernel.as_ref().filter(|_| traces.contains(&Trace::Dispatch))
                {
                    traced.queues.set_probed(true, sees_loads, &kernel.tables);
                }
            }
            News::Tiers { shed, sees_loads } => {
                if let Some(kernel) = &self.kernel {
                    traced.tiers_changed(
                        &shed,
                        sees_loads,
                        &self.config.trace,
                        &kernel.tables,
                        out,
                    );
                }
            }
            News::Unprobed { traces, cause } => {
                traced.note_served(&traces);
                if !target.has_lost_memory() {
                    log::warn!("pid {pid}: {cause}");
                }
                traced.cover(&traces, false, traced.queues.poller.ids.since_ns, &cause, out);
            }
            News::Queues { found, is_first_search } => {
                self.machine.watch(&target.path("root"), &self.config, &self.inbox.sender, out);
                traced.follow_title(out);
                traced.announce(out);
                if traced.queues.found(
                    &found,
                    is_first_search,
                    self.is_attached,
                    &self.machine,
                    out,
                ) {
                    self.pacer.next_poll_ns = 0;
                }
            }
            News::Opened => self.found_opener(number),
            News::Released => {
                if let Some(kernel) = &mut self.kernel {
                    traced.queues.set_probed(false, false, &kernel.tables);
                    traced.queues.restart_walks(&mut kernel.tables);
                }
                let calls = [Trace::Hsa, Trace::Hip, Trace::Marker, Trace::Rccl, Trace::Memory];
                traced.cover(&calls, false, now_ns(), "no rule picks it any more", out);
            }
            News::Code => self.stacks.iter_mut().for_each(|stacks| stacks.prepare(traced)),
            News::Unread(None) => traced.cover(&["library"], true, now_ns(), "it was read", out),
            News::Unread(Some(cause)) => {
                log::warn!("{cause}");
                traced.cover(&["library"], false, now_ns(), &cause, out);
            }
            News::Ready => traced.is_ready = true,
            News::Replaced => {
                let span_ns = [traced.queues.poller.ids.since_ns, now_ns()];
                self.adopt_or_warn(pid, Origin::Exec { old: number, by_leader: true, span_ns });
            }
        }
    }
}
