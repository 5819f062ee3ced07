//! One traced program: its record, its calls, and what its scout has found.

use std::sync::Arc;

use hsatrace_trace::{Coverage, Exit, ExitReason, Library, Loss, Owner, Process, Record, Thread};
use rustix::fs::{AtFlags, FileType, StatxFlags, statx};
use tracer_common::wire::Header;

use super::{Trace, event_owner::Candidate, machine::Machine, queues::Queues, shedding::Load};
use crate::{
    correlate::{Calls, Entered},
    host::{
        Root, identity,
        timeout::{Source, read_with_timeout},
    },
    poll::{Backlog, SampleTime},
    probe::{Probed, Tables, Tier},
    process::{Target, agents::Runtime, c_text},
};

/// A process's record waits this long for its libraries, unless something refers to it first.
const LIBRARIES_NS: u64 = 1_000_000_000;
/// vLLM sets a worker's title twice. Ray sets it for each task, which is no use as a label.
const MAX_TITLES: u8 = 4;

/// What tells whether two descriptors are of one device, in the kernel's own numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileIdentity {
    Device(u64),
    File { file_system: u64, inode: u64 },
}

impl FileIdentity {
    /// From the file system, inode and `rdev` that the kernel side sends.
    pub fn from_words(words: &[u64]) -> Option<Self> {
        let &[file_system, inode, device] = words else { return None };
        Some(if device != 0 { Self::Device(device) } else { Self::File { file_system, inode } })
    }

    /// That of the target's own `/dev/kfd`.
    pub fn of_kfd(target: &Target) -> Option<Self> {
        let root = Root::open(&target.path("root")).ok()?;
        let file = read_with_timeout(Source::Process(target.pid), move || root.find("dev/kfd"))
            .ok()?
            .ok()?;
        let about = statx(
            file,
            "",
            AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC,
            StatxFlags::TYPE | StatxFlags::INO,
        )
        .ok()?;
        let number = |major: u32, minor: u32| u64::from(major) << 20 | u64::from(minor);
        let is_device = FileType::from_raw_mode(about.stx_mode.into()) == FileType::CharacterDevice;
        let device = if is_device { number(about.stx_rdev_major, about.stx_rdev_minor) } else { 0 };
        Self::from_words(&[number(about.stx_dev_major, about.stx_dev_minor), about.stx_ino, device])
    }
}

pub struct Traced {
    pub record: Process,
    /// Records that wait for the process's own, or `None` once that has been given.
    prelude: Option<Vec<Record>>,
    /// Our own child before its exec, which is nobody's program.
    pub is_placeholder: bool,
    /// Whether its scout's first look is over.
    pub is_ready: bool,
    /// What its libraries serve, and what it has libraries but no probes for yet.
    pub served: Vec<Trace>,
    pub awaited: Vec<Trace>,
    /// Whether it is known to have opened a GPU. Only in a session of the whole machine.
    pub has_opened: bool,
    titles: u8,
    pub kfd: Option<FileIdentity>,
    /// The last file that turned out to be another, such as a console, whose ioctls are also `K`.
    not_kfd: Option<FileIdentity>,
    pub calls: Calls,
    pub queues: Queues,
    pub load: Load,
}

impl Traced {
    pub fn new(record: Process, number: u32, target: Option<Arc<Target>>, since_ns: u64) -> Self {
        let (is_ready, mut calls) = (target.is_none(), Calls::new(record.owner));
        calls.effects.handles = target.clone().map(|target| Box::new(Runtime::new(target)) as _);
        let queues = Queues::new(record.owner, number, target, since_ns);
        Self {
            record,
            prelude: Some(Vec::new()),
            is_placeholder: false,
            is_ready,
            served: Vec::new(),
            awaited: Vec::new(),
            has_opened: false,
            titles: 0,
            kfd: None,
            not_kfd: None,
            calls,
            queues,
            load: Load::default(),
        }
    }

    pub fn owner(&self) -> Owner {
        self.record.owner
    }

    pub fn candidate(&self) -> Candidate {
        let has_rocm = self.has_opened || !self.record.libraries.is_empty();
        Candidate { owner: self.owner(), inner_pid: self.record.ns_pid, has_rocm }
    }

    pub fn target(&self) -> Option<&Arc<Target>> {
        self.queues.poller.target.as_ref()
    }

    /// Gives its record, if that has not been done. Call it before any record that refers to it.
    #[inline]
    pub fn announce(&mut self, out: &mut Vec<Record>) {
        if let Some(prelude) = self.prelude.take() {
            out.push(Record::Process(Box::new(self.record.clone())));
            out.extend(prelude);
        }
    }

    pub fn set_libraries(&mut self, libraries: Vec<Library>, out: &mut Vec<Record>) {
        let has_changed =
            std::mem::replace(&mut self.record.libraries, libraries) != self.record.libraries;
        if has_changed && self.prelude.is_none() {
            out.push(Record::Process(Box::new(self.record.clone())));
        }
    }

    /// Gives its record again if it has set a new title.
    pub fn follow_title(&mut self, out: &mut Vec<Record>) {
        if self.titles < MAX_TITLES
            && !self.record.libraries.is_empty()
            && let Some(label) = identity::label(self.owner().pid)
            && self.record.label.as_ref() != Some(&label)
            && self.target().is_some_and(|target| !target.has_lost_memory())
        {
            (self.record.label, self.titles) = (Some(label), self.titles + 1);
            out.extend(self.prelude.is_none().then(|| Record::Process(self.record.clone().into())));
        }
    }

    pub fn cover(
        &mut self,
        whats: &[impl ToString],
        covered: bool,
        time_ns: u64,
        cause: &str,
        out: &mut Vec<Record>,
    ) {
        let owner = Some(self.owner());
        let coverage = |what| Coverage { owner, time_ns, what, covered, cause: cause.into() };
        self.prelude
            .as_mut()
            .unwrap_or(out)
            .extend(whats.iter().map(ToString::to_string).map(coverage).map(Record::Coverage));
    }

    /// It has mapped a library that serves `traces`, which its scout has yet to look at.
    pub fn expect(&mut self, traces: &[Trace]) {
        let is_new = |trace: &&Trace| !self.served.contains(trace) && !self.awaited.contains(trace);
        let new: Vec<Trace> = traces.iter().filter(is_new).copied().collect();
        self.awaited.extend(new);
    }

    /// Its scout has probed a library that serves `traces`, or has said why not.
    pub fn note_served(&mut self, traces: &[Trace]) {
        self.awaited.retain(|trace| !traces.contains(trace));
        self.served.retain(|trace| !traces.contains(trace));
        self.served.extend(traces);
    }

    pub fn lose(&mut self, loss: Loss, out: &mut Vec<Record>) {
        self.announce(out);
        out.push(Record::Loss(Loss { owner: Some(self.owner()), ..loss }));
    }

    pub fn name_thread(&self, tid: u32, words: [u64; 3], out: &mut Vec<Record>) {
        out.push(Record::Thread(Thread {
            owner: self.owner(),
            tid,
            name: Some(c_text(bytemuck::bytes_of(&words))),
        }));
    }

    /// Whether an ioctl's file is KFD's. `others` are the files that are KFD's for other processes,
    /// which serve for one that is gone before we can look.
    pub fn is_kfd(&mut self, file: FileIdentity, others: &mut Vec<FileIdentity>) -> bool {
        if self.kfd != Some(file) && self.not_kfd != Some(file) {
            self.kfd = self.target().and_then(|target| FileIdentity::of_kfd(target)).or(self.kfd);
            others.extend(self.kfd.filter(|kfd| !others.contains(kfd)));
            self.not_kfd = self.kfd.and(Some(file)).filter(|&file| self.kfd != Some(file));
        }
        self.kfd.map_or_else(|| others.contains(&file), |kfd| kfd == file)
    }

    #[inline]
    pub fn enter(
        &mut self,
        function: &Arc<Probed>,
        entry: &tracer_common::wire::Entry,
        slots: &[u64],
        input: &[u8],
        out: &mut Vec<Record>,
    ) {
        let Header { time_ns: start_ns, tid, flags, .. } = entry.header;
        self.load.overhead.count(tid, Tier::of(&function.spec), function.traps.map(u64::from));
        let call = Entered {
            function: function.clone(),
            tid,
            start_ns,
            correlation: entry.correlation,
            parent: Some(entry.parent).filter(|&parent| parent != 0),
            slots: smallvec::SmallVec::from_slice(slots),
            input: input.to_vec(),
            is_announced: false,
        };
        self.calls.enter(call, flags & tracer_common::wire::Entry::ENTRY_ONLY == 0, out);
    }

    /// Gives what is settled by `now_ns`, and announces what has gone on since before `announce_ns`.
    pub fn settle(&mut self, now_ns: u64, announce_ns: u64, out: &mut Vec<Record>) {
        if !self.is_placeholder && now_ns > self.queues.poller.ids.since_ns + LIBRARIES_NS {
            self.announce(out);
        }
        self.calls.settle(now_ns, announce_ns, out);
        let given = out.len();
        self.queues.settle(now_ns, announce_ns, out);
        self.calls.effects.copies.dispatched(&out[given..]);
    }

    /// The first half of a poll.
    pub fn look(&mut self, sample: Option<SampleTime>, out: &mut Vec<Record>) -> Backlog {
        let backlog = self.queues.look(sample, out);
        if self.calls.effects.copies.awaits_signals() { Backlog::Urgent } else { backlog }
    }

    /// Looks for what allocations and copies are waiting for, once in each poll.
    pub fn poll_effects(&mut self, now_ns: u64, machine: &Machine, out: &mut Vec<Record>) {
        let effects = &mut self.calls.effects;
        if effects.allocations.awaits_scratch() {
            let scratch =
                self.queues.poller.queues.values().filter_map(|queue| queue.scratch_address());
            scratch.for_each(|address| effects.allocations.note_scratch(address));
        }
        effects.copies.poll(now_ns, &mut effects.handles, machine, out);
    }

    /// Gives all that is left. There is no `exit` if we are only detaching.
    pub fn end(
        mut self,
        exit: Option<Exit>,
        now_ns: u64,
        machine: &Machine,
        tables: Option<&mut Tables>,
        out: &mut Vec<Record>,
    ) {
        if self.is_placeholder {
            // Without probes, a quick command ends before its exec is noticed.
            let is_exit = |exit: &Exit| exit.reason != ExitReason::Exec;
            if tables.is_some() || !exit.as_ref().is_some_and(is_exit) {
                return;
            }
            (self.record.exe, self.record.command) = (None, Vec::new());
        }
        let (awaited, born_ns) =
            (std::mem::take(&mut self.awaited), self.queues.poller.ids.since_ns);
        self.cover(&awaited, false, born_ns, "it ended before its probes were in place", out);
        self.announce(out);
        let given = out.len();
        self.queues.end(exit.is_none(), now_ns, machine, tables, out);
        self.calls.effects.copies.dispatched(&out[given..]);
        self.calls.end(out);
        out.extend(exit.map(|exit| Record::Exit(Exit { owner: self.record.owner, ..exit })));
    }
}
