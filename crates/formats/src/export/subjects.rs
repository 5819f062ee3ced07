//! The traces and processes of an export, kept apart whatever ids they share.

use std::{collections::BTreeMap, time::SystemTime};

use hsatrace_trace::{
    Address, Agent, AgentType, CodeObject, Owner, Process, Record, Session, ranks,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{caveats::Caveats, plain_name};

/// Linux gives no pid as high as this.
const FIRST_SPARE_PID: u32 = (1 << 22) + 1;
/// A stream below this is another tool's number, or one of HIP's three constants, and no address.
const FIRST_STREAM_ADDRESS: u64 = 1 << 20;

/// One input.
#[derive(Default)]
pub(super) struct Trace {
    pub session: Session,
    pub end_ns: u64,
    /// By node.
    pub agents: BTreeMap<u32, Agent>,
    nodes: FxHashMap<u32, u32>,
    /// What puts its times on the clock of the other inputs.
    pub shift_ns: u64,
    /// The number of the [`Subject`] that has its events of no process.
    pub machine: usize,
}

impl Trace {
    /// The Unix time at which its clock read zero.
    pub fn epoch_ns(&self) -> Option<u64> {
        let start = humantime::parse_rfc3339(self.session.start_time.as_ref()?).ok()?;
        let start = start.duration_since(SystemTime::UNIX_EPOCH).ok()?;
        u64::try_from(start.as_nanos()).ok()?.checked_sub(self.session.start_ns)
    }

    pub fn node(&self, gpu_id: Option<u32>) -> Option<u32> {
        self.nodes.get(&gpu_id?).copied()
    }

    pub fn cpu_node(&self) -> Option<u32> {
        self.agents.values().find(|agent| agent.agent_type == AgentType::Cpu).map(|cpu| cpu.node)
    }

    pub fn add_agent(&mut self, agent: Agent) {
        self.nodes.extend(agent.gpu_id.map(|gpu_id| (gpu_id, agent.node)));
        self.agents.insert(agent.node, agent);
    }

    /// Gives a node to a GPU whose `agent` record was lost.
    pub fn ensure_gpu(&mut self, gpu_id: Option<u32>) {
        if gpu_id.is_some() && self.node(gpu_id).is_none() {
            let node = self.agents.last_key_value().map_or(0, |(last, _)| last.wrapping_add(1));
            self.add_agent(Agent { node, gpu_id, ..Agent::default() });
        }
    }

    pub fn host(&self) -> &str {
        self.session.host.as_deref().unwrap_or("unknown-host")
    }
}

/// A process of one input, or that input's machine.
#[derive(Default)]
pub(super) struct Subject {
    pub number: usize,
    pub trace: usize,
    pub is_machine: bool,
    pub process: Process,
    /// The first subject of the same input, job and rank.
    pub rank_leader: usize,
    /// Its pid, unless another process of the export had that first.
    pub unique_pid: u32,
    /// What its files' names start with. No other subject has it.
    pub prefix: String,
    pub thread_names: FxHashMap<u32, String>,
    pub queue_gpus: FxHashMap<u64, u32>,
    pub code_objects: FxHashMap<u32, CodeObject>,
    streams: FxHashMap<Address, u64>,
    pub last_correlation: u64,
    pub events: u64,
    pub has_dispatched: bool,
    pub exit_ns: Option<u64>,
    pub caveats: Caveats,
}

impl Subject {
    pub fn describe(&mut self, record: Record) {
        match record {
            Record::Process(process) => self.process = *process,
            Record::Thread(thread) => {
                self.thread_names.extend(thread.name.map(|n| (thread.tid, n)))
            }
            Record::Queue(queue) => self.queue_gpus.extend(queue.gpu_id.map(|g| (queue.queue, g))),
            Record::CodeObject(code) => drop(self.code_objects.insert(code.code_object, code)),
            _ => {}
        }
    }

    pub fn add_stream(&mut self, stream: Option<Address>) {
        if let Some(stream) = stream.filter(|stream| stream.0 >= FIRST_STREAM_ADDRESS) {
            let next = self.streams.len() as u64 + 3;
            self.streams.entry(stream).or_insert(next);
        }
    }

    /// The small number that other tools give a stream.
    pub fn stream_id(&self, stream: Option<Address>) -> Option<u64> {
        stream.map(|stream| self.streams.get(&stream).copied().unwrap_or(stream.0))
    }

    /// `python3 (rank 2, pid 4711 on node7)`.
    pub fn title(&self, trace: &Trace) -> String {
        if self.is_machine {
            return format!("machine {}", trace.host());
        }
        let Process { label, command, exe, .. } = &self.process;
        let path = label.as_ref().or(command.first()).or(exe.as_ref());
        let program = path.and_then(|path| path.rsplit('/').next()).unwrap_or("process");
        let rank = self.process.rank.map(|rank| format!("rank {rank}, ")).unwrap_or_default();
        let host = trace.session.host.as_ref().map(|host| format!(" on {host}"));
        format!("{program} ({rank}pid {}{})", self.process.owner.pid, host.unwrap_or_default())
    }
}

#[derive(Default)]
pub(super) struct Subjects {
    pub traces: Vec<Trace>,
    pub all: Vec<Subject>,
    /// Of the input being read.
    by_owner: FxHashMap<Owner, usize>,
    by_rank: FxHashMap<(Option<String>, u32), usize>,
}

impl Subjects {
    pub fn begin_trace(&mut self) {
        self.by_owner.clear();
        self.by_rank.clear();
        self.traces.push(Trace { machine: self.all.len(), ..Trace::default() });
        self.add(None);
    }

    fn add(&mut self, process: Option<Process>) -> usize {
        let number = self.all.len();
        let rank = process.as_ref().and_then(|process| Some((process.job.clone(), process.rank?)));
        self.all.push(Subject {
            number,
            trace: self.traces.len() - 1,
            is_machine: process.is_none(),
            process: process.unwrap_or_default(),
            rank_leader: rank.map_or(number, |rank| *self.by_rank.entry(rank).or_insert(number)),
            ..Subject::default()
        });
        number
    }

    /// The machine of the input being read, and that input.
    pub fn machine(&mut self) -> (&mut Subject, &Trace) {
        let trace = &self.traces[self.traces.len() - 1];
        (&mut self.all[trace.machine], trace)
    }

    /// The subject of a record of the input being read, and that input.
    pub fn of(&mut self, record: &Record) -> (&mut Subject, &mut Trace) {
        let trace = self.traces.len() - 1;
        let number = match record.owner() {
            None => self.traces[trace].machine,
            Some(owner) if let Some(&number) = self.by_owner.get(&owner) => number,
            Some(owner) => {
                let number = self.add(Some(match record {
                    Record::Process(process) => (**process).clone(),
                    _ => Process { owner, ..Process::default() },
                }));
                *self.by_owner.entry(owner).or_insert(number)
            }
        };
        (&mut self.all[number], &mut self.traces[trace])
    }

    /// Once all is read, names each process that has events, and lines the inputs' clocks up.
    pub fn settle(&mut self) {
        self.all.chunk_by_mut(|a, b| a.trace == b.trace).for_each(disown_ranks);
        let several_hosts = self.traces.iter().any(|trace| trace.host() != self.traces[0].host());
        let (mut pids, mut uses) = (FxHashSet::default(), FxHashMap::<String, u32>::default());
        for subject in self.all.iter_mut().filter(|subject| subject.events > 0) {
            let pid = subject.process.owner.pid;
            let is_free = (1..FIRST_SPARE_PID).contains(&pid) && pids.insert(pid);
            subject.unique_pid =
                if is_free { pid } else { FIRST_SPARE_PID + subject.number as u32 };
            if !subject.is_machine {
                let host = plain_name(self.traces[subject.trace].host(), "-");
                let host = if several_hosts { format!("{host}_") } else { String::new() };
                let count = uses.entry(format!("{host}{pid}")).and_modify(|n| *n += 1).or_insert(1);
                let again = if *count > 1 { format!("again{count}.") } else { String::new() };
                subject.prefix = format!("{again}{host}{pid}");
            }
        }
        // Inputs of one boot have one clock, whatever the wall clock did between them.
        let epoch = |trace: &Trace| {
            let boot = &trace.session.boot_id;
            let first = self.traces.iter().find(|t| boot.is_some() && t.session.boot_id == *boot);
            first.unwrap_or(trace).epoch_ns()
        };
        let epochs: Vec<_> = self.traces.iter().map(epoch).collect();
        let earliest = epochs.iter().flatten().min().copied().unwrap_or(0);
        for (trace, epoch) in self.traces.iter_mut().zip(epochs) {
            trace.shift_ns = epoch.map_or(0, |epoch| (epoch - earliest).min(i64::MAX as u64));
        }
    }

    /// The Unix time at which the shared clock read zero.
    pub fn epoch_ns(&self) -> Option<u64> {
        self.traces.iter().filter(|trace| trace.shift_ns == 0).find_map(Trace::epoch_ns)
    }

    /// For a format that shows several inputs on one axis.
    pub fn clock_warning(&self) -> Option<String> {
        let apart = self.traces.iter().any(|t| t.session.host != self.traces[0].session.host);
        let warning = "the inputs come from different hosts, and not all have a wall clock, so \
                       their times cannot be lined up";
        (apart && self.traces.iter().any(|t| t.epoch_ns().is_none())).then(|| warning.to_owned())
    }

    /// What bears on these processes of one input, including what bears on its whole machine.
    pub fn notes<'a>(&'a self, processes: impl IntoIterator<Item = &'a Subject>) -> Vec<String> {
        let processes: Vec<_> = processes.into_iter().filter(|s| !s.is_machine).collect();
        let machine = processes.first().map(|first| &self.all[self.traces[first.trace].machine]);
        Caveats::merged(processes.into_iter().chain(machine).map(|s| &s.caveats)).sentences()
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Caveats::merged(self.all.iter().map(|s| &s.caveats)).sentences();
        if self.all.iter().all(|subject| subject.is_machine || subject.events == 0) {
            warnings.push(super::caveats::NO_EVENTS.to_owned());
        }
        warnings
    }
}

/// Takes the rank from the workers of one input that inherited it together.
fn disown_ranks(subjects: &mut [Subject]) {
    let workers = subjects.iter().filter(|subject| subject.has_dispatched);
    let claim = |subject: &&Subject| {
        let mut claim = ranks::Claim::of(&subject.process);
        claim.life_ns.end = subject.exit_ns.unwrap_or(u64::MAX);
        claim
    };
    let (heirs, leaders): (FxHashSet<_>, FxHashSet<_>) =
        ranks::heirs(workers, claim).iter().map(|it| (it.number, it.rank_leader)).unzip();
    for subject in subjects.iter_mut().filter(|subject| leaders.contains(&subject.rank_leader)) {
        if heirs.contains(&subject.number) || !subject.has_dispatched {
            (subject.process.rank, subject.process.world_size) = (None, None);
        }
        subject.rank_leader = subject.number;
    }
}
