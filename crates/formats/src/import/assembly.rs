//! Makes one trace of what the importers find, in whatever order they find it.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
    sync::Arc,
    time::{Duration, SystemTime},
};

use hsatrace_analysis::UNNAMED;
use hsatrace_trace::{
    Agent, Args, Call, Dispatch, Domain, End, Frame, Function, Kernel, Marker, MarkerType, Memory,
    MemoryCopy, Owner, Process, Queue, Record, Session, Source, Stack, State, Thread, Timing,
    text::counted,
};
use rustc_hash::FxHashMap;

use super::overruns::{self, Overruns};
use crate::{
    Records,
    error::{Result, refuse},
    names::demangle,
    rocprofv3,
    spill::RecordSorter,
};

/// The most memory that names, processes, queues and agents may take. Events do not count.
const MAX_TABLE_BYTES: usize = 96 << 20;
/// What an entry of a table is taken to cost, beside its text.
const ENTRY_BYTES: usize = 256;

/// The start and end that a file gives.
pub(super) type Times = [u64; 2];

/// Something that a thread did.
#[derive(Clone, Copy)]
pub(super) struct HostEvent {
    pub owner: Owner,
    pub tid: u32,
    pub correlation: Option<u64>,
    pub parent: Option<u64>,
    pub stack: Option<u32>,
    pub times: Times,
    /// Whether the file's times are both measurements. An export of ours says where they are not.
    pub measured: bool,
}

#[derive(Default)]
pub(super) struct Assembly {
    pub tool: &'static str,
    pub host: Option<String>,
    /// The Unix time at which the file's clock read zero.
    pub epoch_ns: Option<u64>,
    /// What whoever reads the trace must be told.
    pub notices: BTreeSet<String>,
    /// Each with its number and its frames.
    pub stacks: Vec<(Owner, u32, Vec<Arc<Frame>>)>,
    agents: BTreeMap<u32, Agent>,
    processes: Vec<Process>,
    threads: BTreeMap<(Owner, u32), String>,
    /// By the file's queue id, which two GPUs may share, and the GPU.
    queues: BTreeMap<(Owner, u64, Option<u32>), u64>,
    /// Each process's kernels, by symbol.
    kernels: Vec<FxHashMap<String, Arc<Kernel>>>,
    functions: FxHashMap<String, Arc<Function>>,
    table_bytes: usize,
    events: RecordSorter,
    overruns: Overruns,
    event_count: u64,
    span: Option<Times>,
}

impl Assembly {
    /// Counts an entry with this much text against the limit on tables.
    pub fn reserve(&mut self, text_bytes: usize) -> Result<()> {
        self.table_bytes += ENTRY_BYTES + text_bytes;
        if self.table_bytes > MAX_TABLE_BYTES {
            let limit = MAX_TABLE_BYTES >> 20;
            refuse!("its distinct names, processes and queues pass the limit of {limit} MiB");
        }
        Ok(())
    }

    /// Keeps the first agent of each node, and returns its `gpu_id`.
    pub fn agent(&mut self, agent: Agent) -> Result<Option<u32>> {
        if !self.has_agent(agent.node) {
            let texts = agent.properties.keys().chain(&agent.name).chain(&agent.product);
            self.reserve(texts.map(|text| text.len() + 64).sum())?;
        }
        Ok(self.agents.entry(agent.node).or_insert(agent).gpu_id)
    }

    /// The `gpu_id` of a node that ran GPU work. If the file has no agents, it is the node's number.
    pub fn gpu(&mut self, node: u32) -> Result<Option<u32>> {
        self.agent(Agent { node, gpu_id: Some(node), ..Agent::default() })
    }

    pub fn has_agent(&self, node: u32) -> bool {
        self.agents.contains_key(&node)
    }

    pub fn agents(&self) -> impl Iterator<Item = &Agent> {
        self.agents.values()
    }

    pub fn process(&mut self, pid: u32, process: Process) -> Result<Owner> {
        let words = process.command.iter().map(|word| size_of::<String>() + word.len());
        self.reserve(ENTRY_BYTES + words.sum::<usize>())?;
        let owner = Owner { pid, process: self.processes.len() as u32 + 1 };
        self.processes.push(Process { owner, ..process });
        self.kernels.push(FxHashMap::default());
        Ok(owner)
    }

    pub fn thread(&mut self, owner: Owner, tid: u32, name: String) -> Result<()> {
        self.reserve(name.len())?;
        self.threads.insert((owner, tid), name);
        Ok(())
    }

    /// The kernel of a symbol or name. `details` gives its other fields the first time.
    pub fn kernel(
        &mut self,
        owner: Owner,
        symbol: &str,
        details: impl FnOnce() -> Result<Kernel>,
    ) -> Result<Option<Arc<Kernel>>> {
        let symbol = symbol.trim_end_matches(" [clone .kd]");
        let symbol = symbol.strip_suffix(".kd").unwrap_or(symbol);
        let place = owner.process as usize - 1;
        if symbol.is_empty() || symbol == UNNAMED {
            return Ok(None);
        }
        if let Some(kernel) = self.kernels[place].get(symbol) {
            return Ok(Some(kernel.clone()));
        }
        let kernel = Arc::new(Kernel {
            owner,
            kernel_id: self.kernels[place].len() as u32 + 1,
            symbol: symbol.to_owned(),
            kernel: demangle(symbol),
            ..details()?
        });
        self.reserve(2 * symbol.len() + kernel.kernel.len())?;
        self.kernels[place].insert(symbol.to_owned(), kernel.clone());
        Ok(Some(kernel))
    }

    /// Adds a call, or a marker if `category` is one of rocprofv3's for those. Others are not ours.
    pub fn api_event(&mut self, event: HostEvent, category: &str, name: &str) -> Result<()> {
        match rocprofv3::domain(category) {
            Some(domain) => self.call(event, domain, name),
            None if category.starts_with("MARKER_CORE") => self.marker(event, Some(name), None),
            None => Ok(()),
        }
    }

    pub fn call(&mut self, event: HostEvent, domain: Domain, name: &str) -> Result<()> {
        self.call_with(event, domain, name, &[], Args::default()).map(drop)
    }

    /// Adds a call that has arguments, and gives its correlation.
    pub fn call_with(
        &mut self,
        event: HostEvent,
        domain: Domain,
        name: &str,
        params: &[&str],
        args: Args,
    ) -> Result<u64> {
        if self
            .functions
            .get(name)
            .is_none_or(|it| it.domain != domain || it.params.len() != params.len())
        {
            self.reserve(3 * name.len())?;
            let params = params.iter().map(|&param| param.to_owned()).collect();
            let function =
                Function { domain, name: name.to_owned(), params, ..Function::default() };
            self.functions.insert(name.to_owned(), Arc::new(function));
        }
        // A call with no id of its own gets one far above any tool's.
        let correlation = event.correlation.unwrap_or((1 << 48) + self.event_count);
        let (end_ns, state) = event.ending();
        let call = Call {
            owner: event.owner,
            tid: event.tid,
            function: self.functions[name].clone(),
            start_ns: event.times[0],
            end_ns,
            state,
            correlation,
            args,
            stack: event.stack,
            parent: event.parent.filter(|&parent| Some(parent) != event.correlation),
            ..Call::default()
        };
        self.push(event.times, &Record::Call(call)).map(|()| correlation)
    }

    /// Adds a marker. `function` is the roctx function that rocprofv3 names it by, if known.
    pub fn marker(
        &mut self,
        event: HostEvent,
        text: Option<&str>,
        function: Option<&str>,
    ) -> Result<()> {
        let (end_ns, state) = event.ending();
        let marker = Marker {
            owner: event.owner,
            tid: event.tid,
            marker: self.event_count,
            marker_type: match function {
                Some("roctxProcessRangeA" | "roctxRangeStartA") => MarkerType::ProcessRange,
                _ if end_ns == Some(event.times[0]) => MarkerType::Mark,
                _ => MarkerType::ThreadRange,
            },
            text: text.map(|text| Arc::new(text.to_owned())),
            start_ns: Some(event.times[0]),
            end_ns,
            state,
        };
        self.push(event.times, &Record::Marker(marker))
    }

    /// Adds a dispatch, which keeps `times` only if they are `measured`.
    pub fn dispatch(&mut self, mut dispatch: Dispatch, times: Times, measured: bool) -> Result<()> {
        let packet = &mut dispatch.packet;
        let key @ (owner, id, _) = (packet.owner, packet.queue, packet.gpu_id);
        if !self.queues.contains_key(&key) {
            self.reserve(0)?;
            let mut same_id = self.queues.range((owner, id, None)..=(owner, id, Some(u32::MAX)));
            let unused = (1 << 48) + self.queues.len() as u64;
            let queue = if same_id.next().is_some() { unused } else { id };
            self.queues.insert(key, queue);
        }
        (packet.queue, packet.source) = (self.queues[&key], Source::Import);
        (packet.start_ns, packet.end_ns, packet.timing) = gpu_times(times, measured);
        self.overruns.add(packet)?;
        for shape in [&mut dispatch.grid, &mut dispatch.workgroup] {
            shape.take_if(|sizes| *sizes == [0; 3]);
        }
        self.push(times, &Record::Dispatch(dispatch))
    }

    /// Adds a copy, which keeps `times` only if they are `measured`.
    pub fn copy(&mut self, mut copy: MemoryCopy, times: Times, measured: bool) -> Result<()> {
        (copy.start_ns, copy.end_ns, copy.timing) = gpu_times(times, measured);
        self.push(times, &Record::Copy(copy))
    }

    pub fn memory(&mut self, memory: Memory) -> Result<()> {
        self.push([memory.time_ns; 2], &Record::Memory(memory))
    }

    fn push(&mut self, [start, end]: Times, record: &Record) -> Result<()> {
        let end = end.max(start);
        if i64::try_from(end).is_err() {
            refuse!("{end} is not a time in nanoseconds");
        }
        // A zero stands for a time that the tool failed to take.
        if start != 0 {
            let [first, last] = self.span.unwrap_or([start, end]);
            self.span = Some([first.min(start), last.max(end)]);
        }
        self.event_count += 1;
        let key = match record {
            Record::Dispatch(dispatch) => overruns::key(&dispatch.packet, start, end),
            _ => [start, !end, 0, 0],
        };
        Ok(self.events.push(key, record)?)
    }

    pub fn finish(mut self) -> Result<Records> {
        if self.event_count == 0 {
            refuse!("it holds no dispatch, call, marker, copy or allocation");
        }
        let [start_ns, end_ns] = self.span.unwrap_or_default();
        let (overruns, mut next_starts) = self.overruns.finish()?;
        if overruns > 0 {
            self.notices.insert(format!(
                "{} to outlast later kernels of the same stream, which cannot be. Such a kernel is taken to end where the next begins.",
                counted(overruns, "kernel's stamp claims", "kernels' stamps claim")
            ));
        }
        let pids: Vec<_> = self.processes.iter().map(|p| (p.owner.pid, p.rank)).collect();
        let since_epoch = self.epoch_ns.and_then(|epoch| epoch.checked_add(start_ns));
        let start = since_epoch.map(|ns| SystemTime::UNIX_EPOCH + Duration::from_nanos(ns));
        let session = Session {
            format_version: hsatrace_trace::FORMAT_VERSION,
            tool_version: self.tool.to_owned(),
            id: rocprofv3::uuid_of((&self.host, pids, self.span, self.event_count)),
            host: self.host,
            start_ns,
            start_time: start.map(|time| humantime::format_rfc3339_nanos(time).to_string()),
            notices: self.notices.into_iter().collect(),
            ..Session::default()
        };
        let mut kernels: Vec<_> = self.kernels.into_iter().flat_map(|k| k.into_values()).collect();
        kernels.sort_by_key(|kernel| (kernel.owner.process, kernel.kernel_id));
        let tables = iter::once(Record::Session(session.into()))
            .chain(self.agents.into_values().map(|agent| Record::Agent(agent.into())))
            .chain(self.processes.into_iter().map(|process| Record::Process(process.into())))
            .chain(self.threads.into_iter().map(|((owner, tid), name)| {
                Record::Thread(Thread { owner, tid, name: Some(name) })
            }))
            .chain(self.queues.into_iter().map(|((owner, _, gpu_id), queue)| {
                Record::Queue(Queue { owner, queue, gpu_id, ..Queue::default() })
            }))
            .chain(kernels.into_iter().map(Record::Kernel))
            .chain(self.stacks.into_iter().map(|(owner, stack, frames)| {
                let frames = frames.into_iter().map(Arc::unwrap_or_clone).collect();
                Record::Stack(Stack { owner, stack, frames, cut: false })
            }));

        let mut sorted = self.events.finish()?;
        let mut next_index = FxHashMap::<(Owner, u64), u64>::default();
        let events = iter::from_fn(move || sorted.next().transpose()).map(move |event| {
            let (key, mut record) = event?;
            if let Record::Dispatch(Dispatch { packet, .. }) = &mut record {
                let next = next_index.entry((packet.owner, packet.queue)).or_default();
                (packet.index, *next) = (*next, *next + 1);
                if packet.timing == Timing::Measured {
                    packet.end_ns = next_starts.find(key)?.or(packet.end_ns);
                }
            }
            Ok(record)
        });
        let end = Record::End(End { time_ns: end_ns, reason: "imported".to_owned() });
        Ok(Box::new(tables.map(Ok).chain(events).chain([Ok(end)])))
    }
}

impl HostEvent {
    fn ending(&self) -> (Option<u64>, State) {
        let [start, end] = self.times;
        if self.measured && start <= end {
            (Some(end), State::Complete)
        } else {
            (None, State::EntryOnly)
        }
    }
}

fn gpu_times([start, end]: Times, measured: bool) -> (Option<u64>, Option<u64>, Timing) {
    if measured && 0 < start && start <= end {
        (Some(start), Some(end), Timing::Measured)
    } else {
        (None, None, Timing::None)
    }
}

/// An id that is 0 where the tool had none.
pub(super) fn known<T: Default + PartialEq>(id: T) -> Option<T> {
    (id != T::default()).then_some(id)
}
