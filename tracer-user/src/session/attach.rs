//! From a configuration to a collector that is attached to its first targets.

use std::{fs, io, path::Path, time::Duration};

use hsatrace_trace::{FORMAT_VERSION, Record, Session};

use super::{
    Config, Error, Targets, Trace,
    collector::Collector,
    command::{self, Held},
    driver::Driver,
    finder,
    inbox::Inbox,
    kernel::Kernel,
    machine::Machine,
    openers::Openers,
    outlet::Outlet,
    pace::Pacer,
    roster::{Origin, Roster},
    scout::{Brief, Order},
    shedding::Costs,
    targets::*,
};
use crate::{
    host::{self, clock, processes, selector::Selector},
    probe::{self, Links, Mmaps, Probes},
    process::Target,
};

/// How long the attach waits for a process whose files do not answer.
const READY_NS: u64 = 20_000_000_000;
/// Without probes, a search is the only way to find a new queue before its ring laps.
const SEARCH_PERIOD: Duration = Duration::from_millis(10);
const SEARCH_PERIOD_WITH_PROBES: Duration = Duration::from_millis(100);

pub fn attach(config: Config, outlet: Outlet) -> Result<(Collector, Option<Held>), Error> {
    config.check()?;
    check_machine()?;
    let selector =
        selector(&config.targets).map_err(|error| Error::Config(format!("{error:#}")))?;
    let pids = match &config.targets {
        Targets::Pids(pids) => pids.iter().map(|&pid| process_of(pid)).collect::<Result<_, _>>()?,
        _ => Vec::new(),
    };
    if config.probes && !crate::host::has_privileges() {
        return Err(Error::ProbesNotPermitted);
    }
    // Forked before anything is opened, so that it holds nothing of ours while it waits.
    let held = match &config.targets {
        Targets::Command(words) => Some((Held::new(words)?, words.clone())),
        _ => None,
    };
    raise_descriptor_limit();
    let mut collector = Collector::new(config, selector.is_none(), outlet)?;
    for pid in pids {
        collector.adopt_tree(pid)?;
    }
    if let Some((held, words)) = &held {
        let has_probes = collector.roster.brief().attacher.is_some();
        let files = if has_probes { command::linked_files(words) } else { Vec::new() };
        let tables = collector.kernel.as_mut().map(|kernel| &mut kernel.tables);
        let number =
            collector.roster.adopt(held.pid, Origin::Earlier, Order::Expect(files), tables)?;
        collector.roster.traced.entry(number).and_modify(|traced| traced.is_placeholder = true);
    }
    if let Some(selector) = selector {
        collector.adopt_selected(selector)?;
    }
    collector.await_scouts();
    Ok((collector, held.map(|held| held.0)))
}

/// Each CPU takes a descriptor, and each process a dozen.
fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

impl Collector {
    fn new(config: Config, is_tree: bool, outlet: Outlet) -> Result<Self, Error> {
        let (inbox, follows) = (Inbox::new()?, is_tree && config.children);
        let options = probe::Options {
            selection: config.selection(),
            buffer_bytes: config.buffer_bytes.next_power_of_two() as u32,
            count_only: config.count_only,
            follow_children: follows,
            whole_machine: config.policy.is_some(),
            reports_opens: config.policy.is_some(),
            ..probe::Options::default()
        };
        let (mut attacher, mut kernel, mut refusal) = (None, None, None);
        match config.probes.then(|| Probes::load(&options)) {
            Some(Ok(Probes { attacher: loaded, functions, rings, tables, hooks })) => {
                kernel = Some(Kernel::new(rings, tables, hooks, functions));
                attacher = loaded.map_err(|error| refusal = Some(error)).ok();
            }
            Some(Err(error)) => refusal = Some(error),
            None => {}
        }
        let hooks_ioctls = kernel.as_ref().is_some_and(|kernel| kernel.hooks.ioctls.is_some());
        let is_of_use = config.has(Trace::Dispatch) || config.has(Trace::Kfd) && hooks_ioctls;
        if let Some(error) = refusal.take_if(|_| config.count_only || !is_of_use) {
            return Err(Error::KernelTooOld(error));
        }
        let has_probes = attacher.is_some();
        let brief = Brief {
            inbox: inbox.sender.clone(),
            attacher,
            finds_queues: config.has(Trace::Dispatch),
            finds_children: follows && kernel.is_none(),
            finds_execs: kernel.is_none(),
            period: if has_probes && !options.whole_machine {
                SEARCH_PERIOD_WITH_PROBES
            } else {
                SEARCH_PERIOD
            },
            is_whole_machine: options.whole_machine,
        };
        // Taken after the programs have loaded, which is no part of the time that was watched.
        let start_ns = clock::now_ns();
        let session = Session {
            format_version: FORMAT_VERSION,
            tool_version: crate::VERSION.into(),
            id: fs::read_to_string("/proc/sys/kernel/random/uuid")?.trim().to_owned(),
            host: host::host_name(),
            boot_id: host::boot_id(),
            options: config.options(),
            start_ns,
            start_time: Some(clock::rfc3339(start_ns)),
        };
        let roster = Roster::new(brief, config.clone());
        let mut collector = Self {
            costs: match options.whole_machine {
                true => Costs::default(),
                false => Costs::new(roster.brief().clone()),
            },
            roster,
            regions: super::regions::Regions::new(&config, start_ns),
            pacer: Pacer::new(&config, has_probes || hooks_ioctls),
            mmaps: (has_probes || options.whole_machine)
                .then(|| {
                    Mmaps::open()
                        .inspect_err(|error| {
                            log::warn!("new libraries are found by polling, so their first calls are missed: {error}")
                        })
                        .ok()
                })
                .flatten(),
            out: vec![Record::Session(Box::new(session)), Record::Clock(clock::pair())],
            machine: Machine::default(),
            stacks: (config.stacks && has_probes).then(Default::default),
            finder: None,
            openers: Openers::default(),
            driver: Driver::default(),
            is_attached: false,
            stop: None,
            wants_flush: false,
            config,
            inbox,
            kernel,
            outlet,
            start_ns,
        };
        collector.machine.watch(
            Path::new("/"),
            &collector.config,
            &collector.inbox.sender,
            &mut collector.out,
        );
        collector.explain_limits(refusal);
        if let Some(policy) = collector.config.policy.clone() {
            collector.follow(policy);
            collector.follow_driver();
        }
        Ok(collector)
    }

    /// Says what this kernel makes dearer, or impossible.
    fn explain_limits(&mut self, refusal: Option<io::Error>) {
        if let Some(error) = refusal {
            let cause = format!(
                "this kernel cannot run the probes, which need Linux 5.17 or later with BTF ({error})"
            );
            let hooks_ioctls = self.drains_events();
            let calls = if hooks_ioctls { "no calls but ioctls" } else { "no calls" };
            log::warn!("{cause}; dispatches are polled instead, and {calls} are traced");
            let is_watched = |trace: &Trace| match trace {
                Trace::Dispatch | Trace::Gpu => true,
                Trace::Kfd => hooks_ioctls,
                _ => false,
            };
            for trace in self.config.trace.clone().iter().filter(|trace| !is_watched(trace)) {
                self.uncover(&trace.to_string(), &cause);
            }
        }
        let attacher = self.roster.brief().attacher.as_ref();
        if attacher.is_some_and(|it| it.has_ioctls_in_libc && it.links != Links::ForAll) {
            log::info!(
                "amdgpu cannot be hooked here, so ioctls are probed in each target's libc, and any that bypass its ioctl() are not seen"
            );
        }
        match self.roster.brief().attacher.as_ref().map(|attacher| attacher.links) {
            Some(Links::ForAll) => log::info!(
                "this kernel cannot attach probes by process, so other users of the same libraries also pay a trap; Linux 6.10 can"
            ),
            Some(Links::Perf) => {
                let cause = "this kernel lacks uprobe_multi (Linux 6.6), so only the main functions are probed unless --calls names others";
                log::info!(
                    "{cause}; each probe also takes about 80 ms to remove, so the exit is slow"
                );
                if self.config.calls.is_empty() {
                    self.uncover("other functions", cause);
                }
            }
            _ => {}
        }
    }

    fn adopt_tree(&mut self, pid: u32) -> Result<(), Error> {
        Target::open(pid).map_err(|error| refusal(pid, error))?;
        let tables = self.kernel.as_mut().map(|kernel| &mut kernel.tables);
        self.roster
            .adopt(pid, Origin::Earlier, Order::Look, tables)
            .map_err(|error| refusal(pid, error))?;
        let mut parents = if self.config.children { vec![pid] } else { Vec::new() };
        while let Some(parent) = parents.pop() {
            for child in
                processes::children(parent).into_iter().filter(|&child| child != std::process::id())
            {
                self.adopt_or_warn(child, Origin::Earlier);
                parents.push(child);
            }
        }
        Ok(())
    }

    fn adopt_selected(&mut self, selector: Selector) -> io::Result<()> {
        let scan = host::scan::Scan::of(&selector);
        if let Some(cause) = scan.blind_spot() {
            log::warn!("{cause}");
            self.uncover("process", &cause);
        }
        scan.log_claimants();
        scan.pids.iter().for_each(|&pid| self.adopt_or_warn(pid, Origin::Earlier));
        if scan.pids.is_empty() && scan.denied.is_empty() && self.config.policy.is_none() {
            log::info!("no such process uses a GPU yet; watching for one");
        }
        let pace = if self.config.policy.is_some() { finder::SLOW } else { finder::QUICK };
        self.finder = Some(finder::start(selector, scan, pace, self.inbox.sender.clone())?);
        Ok(())
    }

    fn await_scouts(&mut self) {
        let (first, limit_ns): (Vec<_>, _) =
            (self.roster.traced.keys().copied().collect(), clock::now_ns() + READY_NS);
        let unready = |roster: &Roster| {
            roster
                .live()
                .find(|(number, traced)| first.contains(number) && !traced.is_ready)
                .map(|(_, traced)| traced.owner().pid)
        };
        while let Some(pid) = unready(&self.roster) {
            if clock::now_ns() > limit_ns {
                let cause = format!("pid {pid} is slow to read, and may not be traced yet");
                log::warn!("{cause}");
                self.uncover("process", &cause);
                break;
            }
            self.wait(limit_ns);
        }
        for traced in
            self.roster.traced.values_mut().filter(|traced| !traced.record.libraries.is_empty())
        {
            traced.announce(&mut self.out);
        }
        let lacks_rocm = |traced: &super::traced::Traced| {
            traced.record.libraries.is_empty() && traced.queues.poller.queues.is_empty()
        };
        if matches!(self.config.targets, Targets::Pids(_))
            && self.roster.traced.values().all(lacks_rocm)
        {
            log::info!("the target has no ROCm runtime loaded yet; watching for one");
        }
        self.is_attached = true;
    }
}
