//! The host, its GPUs and processes, and what befell them.

use std::{collections::BTreeSet, time::UNIX_EPOCH};

use hsatrace_trace::{
    Agent, Call, Exit, GpuEvent, Library, Owner, Process, Session, State, ThreadSample, Verdict,
    ranks, text::cut,
};

use super::{Shared, calls::Role};
use crate::{failure::Progress, registry::Registry, rows::ProcessRow, spill::Event};

/// The most that we keep of any text that a record gives.
pub const MAX_TEXT: usize = 200;
const MAX_THREADS: usize = 64;
const MAX_LIBRARIES: usize = 16;
const MAX_VERDICTS: usize = 16;
const MAX_NOTICES: usize = 16;

#[derive(Default)]
pub struct Context {
    pub host: Option<String>,
    /// What to add to a time for one that other hosts' files can be compared with, if the file says.
    pub wall_offset_ns: u64,
    pub notices: Vec<String>,
    pub verdicts: Vec<Verdict>,
    /// The threads that waited for a CPU, with their processes.
    pub threads: Registry<(usize, u32), (usize, u32), { 1 << 15 }>,
    pub processes: Registry<u32, ProcessFacts, { 1 << 15 }>,
    /// Each GPU's name and index, by `gpu_id`.
    gpus: Registry<u32, (Option<String>, Option<u32>), 1024>,
    pub incidents: Registry<(u32, &'static str), Incident, 4096>,
}

#[derive(Default)]
pub struct ProcessFacts {
    pub owner: Owner,
    pub row: ProcessRow,
    claim: ranks::Claim,
    pub libraries: Vec<Library>,
    pub progress: Progress,
    /// The threads that launched kernels.
    pub launchers: Vec<u32>,
    /// The functions that threads never returned from.
    pub unfinished: Vec<usize>,
    /// In the whole trace: all its calls, its own waits for the GPU, and what it launched.
    pub calls: u64,
    pub syncs: u64,
    pub has_launches: bool,
    pub has_graphs: bool,
}

/// The events of one kind that a GPU's driver reported.
pub struct Incident {
    pub gpu_id: u32,
    pub event: &'static str,
    pub count: u64,
    pub first_ns: u64,
    pub pid: Option<u32>,
}

impl Context {
    #[inline]
    pub fn process(&mut self, owner: Owner) -> Option<usize> {
        let row = || ProcessRow { pid: owner.pid, ..ProcessRow::default() };
        self.processes.recent_id(owner.process, || ProcessFacts {
            owner,
            row: row(),
            ..Default::default()
        })
    }

    pub fn session(&mut self, session: &Session) {
        self.host = session.host.clone();
        self.notices =
            session.notices.iter().take(MAX_NOTICES).map(|it| cut(it, 2 * MAX_TEXT)).collect();
        let start =
            session.start_time.as_ref().and_then(|time| humantime::parse_rfc3339(time).ok());
        let since_epoch = start.and_then(|start| start.duration_since(UNIX_EPOCH).ok());
        self.wall_offset_ns =
            since_epoch.map_or(0, |it| (it.as_nanos() as u64).wrapping_sub(session.start_ns));
    }

    pub fn verdict(&mut self, verdict: &Verdict) -> Option<()> {
        (self.verdicts.len() < MAX_VERDICTS).then(|| self.verdicts.push(verdict.clone()))
    }

    pub fn thread_sample(&mut self, sample: &ThreadSample, shared: &mut Shared) -> Option<()> {
        let key = (self.process(sample.owner)?, sample.tid);
        let Some(time) = shared.clock.selected(sample.start_ns, sample.end_ns) else {
            return Some(());
        };
        let share = |ns| ns as f64 / sample.end_ns.saturating_sub(sample.start_ns) as f64;
        let detail = Event::thread_detail(share(sample.running_ns), share(sample.runnable_ns));
        shared.spill.push(Event::THREAD, key.0, self.threads.id(&key, || key)?, time, detail);
        Some(())
    }

    pub fn describe(&mut self, process: &Process) -> Option<()> {
        let id = self.process(process.owner)?;
        let facts = &mut self.processes[id];
        facts.row.rank = process.rank;
        facts.row.world_size = process.world_size;
        facts.claim = ranks::Claim::of(process);
        facts.row.job = process.job.as_deref().map(kept);
        facts.row.job_verified = process.job_verified;
        facts.row.label = process.label.as_deref().map(kept);
        facts.row.command = Some(kept(&process.command.join(" "))).filter(|text| !text.is_empty());
        let library = |library: &Library| Library {
            path: kept(library.path.rsplit('/').next().unwrap_or_default()),
            version: library.version.as_deref().map(kept),
            build_id: library.build_id.as_deref().map(kept),
        };
        facts.libraries = process.libraries.iter().take(MAX_LIBRARIES).map(library).collect();
        Some(())
    }

    pub fn agent(&mut self, agent: &Agent) -> Option<()> {
        let Some(gpu_id) = agent.gpu_id else { return Some(()) };
        let name = agent.product.as_ref().or(agent.name.as_ref());
        self.gpus.id(&gpu_id, || (name.map(|name| kept(name)), agent.gpu_index)).map(drop)
    }

    /// A GPU's name and index.
    pub fn gpu(&self, gpu_id: Option<u32>) -> Option<&(Option<String>, Option<u32>)> {
        Some(&self.gpus[self.gpus.find(&gpu_id?)?])
    }

    /// Takes the rank from those of these processes that inherited one together.
    pub fn disown_ranks(&mut self, workers: BTreeSet<usize>) {
        for id in ranks::heirs(workers, |&id| self.processes[id].claim.clone()) {
            let row = &mut self.processes[id].row;
            (row.rank, row.world_size) = (None, None);
        }
    }

    /// Gives the process.
    pub fn exit(&mut self, exit: &Exit) -> Option<usize> {
        let id = self.process(exit.owner)?;
        self.processes[id].claim.life_ns.end = exit.time_ns;
        Some(id)
    }

    pub fn incident(&mut self, event: &GpuEvent, shared: &mut Shared) -> Option<()> {
        // The other events, such as migrations, are routine.
        let name =
            ["fault", "reset", "eviction", "throttle"].into_iter().find(|n| *n == event.event);
        let (Some(name), Some(at)) = (name, shared.clock.clip(event.time_ns, event.time_ns)) else {
            return Some(());
        };
        let (gpu_id, pid) = (event.gpu_id, event.owner.map(|owner| owner.pid));
        let new = || Incident { gpu_id, event: name, count: 0, first_ns: at.0, pid };
        let id = self.incidents.id(&(gpu_id, name), new)?;
        if self.incidents[id].count == 0 {
            shared.spill.push(Event::INCIDENT, 0, id, at, 0);
        }
        self.incidents[id].count += 1;
        Some(())
    }
}

impl ProcessFacts {
    #[inline]
    pub fn launched(&mut self, tid: Option<u32>, submit_ns: Option<u64>) {
        self.progress.launched(submit_ns);
        if let Some(tid) = tid
            && !self.launchers.contains(&tid)
            && self.launchers.len() < MAX_THREADS
        {
            self.launchers.push(tid);
        }
    }

    #[inline]
    pub fn called(&mut self, call: &Call, function: usize, role: Role) {
        self.calls += 1;
        self.syncs += u64::from(role == Role::Sync && call.parent.is_none());
        self.has_launches |= role == Role::Launch;
        self.has_graphs |= role == Role::GraphLaunch;
        let is_open = call.state == State::Unfinished && call.parent.is_none();
        if is_open && self.unfinished.len() < MAX_THREADS && !self.unfinished.contains(&function) {
            self.unfinished.push(function);
        }
    }
}

pub fn kept(text: &str) -> String {
    cut(text, MAX_TEXT)
}
