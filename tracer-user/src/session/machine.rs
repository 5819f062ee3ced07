//! The GPUs themselves: which there are, their clocks, and their gauges and events.

use std::{
    collections::VecDeque,
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
    time::Duration,
};

use hsatrace_trace::{Agent, AgentType, Record};

use super::{Config, Trace, clocks::Clocks, event_owner::Candidate, health::Watch, inbox::Sender};
use crate::{
    correlate::TickConverter,
    host::{
        self,
        clock::now_ns,
        timeout::{Source, read_with_timeout},
        topology,
    },
};

const CLOCKS_EVERY: Duration = Duration::from_millis(250);
/// A session of the whole machine reads the GPUs so many times less often.
const SLOWER: u32 = 5;
/// How long the attach waits for the devices to answer.
const OPENING: Duration = Duration::from_secs(1);
/// How long the end waits for the last events.
const CLOSING: Duration = Duration::from_millis(250);
/// An event that comes later than this after a process's end is of another with its pid.
const LATE_EVENT_NS: u64 = 2_000_000_000;

#[derive(Default)]
pub struct Machine {
    pub agents: Vec<Agent>,
    /// Whether the devices are under our own root, and not only under a target's.
    pub is_ours: bool,
    clocks: Option<Clocks>,
    watching: Option<Watching>,
    /// The processes that ended last, with when. A fault ends a process before its event is read.
    departed: VecDeque<(Candidate, u64)>,
}

/// Dropping it ends the thread, which passes on the last events and closes the devices.
struct Watching {
    root: PathBuf,
    _going_on: mpsc::Sender<()>,
    /// Has a message once the devices are open, and is closed when they are.
    progress: mpsc::Receiver<()>,
}

impl Machine {
    /// Starts to watch the GPUs under `root`, if there are any and none are watched yet.
    pub fn watch(&mut self, root: &Path, config: &Config, inbox: &Sender, out: &mut Vec<Record>) {
        if self.watching.is_some() {
            return;
        }
        let (its_root, source) = (root.to_owned(), Source::Process(pid_of(root)));
        let read = read_with_timeout(source, move || {
            (topology::generation(&its_root), host::agents(&its_root))
        });
        let (generation, agents) = read.unwrap_or_else(|error| (None, Err(error.into())));
        let agents = agents.inspect_err(|error| log::debug!("{error:#}")).unwrap_or_default();
        if agents.is_empty() {
            return;
        }
        let is_new = |agent: &&Agent| {
            !self
                .agents
                .iter()
                .any(|known| (known.node, known.gpu_id) == (agent.node, agent.gpu_id))
        };
        let new: Vec<_> = agents.iter().filter(is_new).cloned().collect();
        out.extend(new.iter().map(|agent| Record::Agent(Box::new(agent.clone()))));
        self.agents.extend(new);

        self.is_ours = root == Path::new("/");
        let ((_going_on, ended), (opened, progress)) = (mpsc::channel(), mpsc::channel());
        let gpus: Vec<_> =
            agents.into_iter().filter(|agent| agent.agent_type == AgentType::Gpu).collect();
        let slower = if config.policy.is_some() { SLOWER } else { 1 };
        self.clocks = Clocks::start(root.to_owned(), gpus.clone(), CLOCKS_EVERY * slower);
        let wants_health = config.has(Trace::Gpu);
        let watch = Watch {
            root: root.to_owned(),
            gpus,
            generation,
            wants_health,
            slower,
            is_lasting: config.policy.is_some(),
            inbox: inbox.clone(),
        };
        if thread::Builder::new()
            .name("gpus".into())
            .spawn(move || watch.run(&opened, &ended))
            .is_ok()
        {
            let _ = progress.recv_timeout(OPENING);
            self.watching = Some(Watching { root: root.to_owned(), _going_on, progress });
        }
    }

    /// Watches the GPUs under our own root as soon as there are any, rather than under a target's.
    pub fn watch_own(&mut self, config: &Config, inbox: &Sender, out: &mut Vec<Record>) {
        if !self.is_ours && topology::generation(Path::new("/")).is_some() {
            self.release();
        }
        self.watch(Path::new("/"), config, inbox, out);
    }

    /// Forgets the GPUs, and watches those that there are now.
    pub fn watch_anew(&mut self, config: &Config, inbox: &Sender, out: &mut Vec<Record>) {
        let Some(root) = self.watching.as_ref().map(|watching| watching.root.clone()) else {
            return;
        };
        self.release();
        self.agents.clear();
        self.watch(&root, config, inbox, out);
    }

    /// Closes the devices, once their last events are in the inbox.
    pub fn release(&mut self) {
        self.clocks = None;
        if let Some(progress) = self.watching.take().map(|watching| watching.progress) {
            while progress.recv_timeout(CLOSING).is_ok() {}
        }
    }

    /// Notes a process's end. Gives whether the devices were being reached through its root.
    pub fn loses_root_with(&mut self, ended: Candidate, now_ns: u64) -> bool {
        while self.departed.pop_front_if(|(_, end_ns)| *end_ns + LATE_EVENT_NS < now_ns).is_some() {
        }
        self.departed.push_back((ended, now_ns));
        !self.is_ours && self.watching.as_ref().is_some_and(|watching| !watching.root.exists())
    }

    /// The processes that ended a moment ago.
    pub fn departed(&self) -> impl Iterator<Item = Candidate> {
        let now_ns = now_ns();
        self.departed.iter().filter(move |it| now_ns <= it.1 + LATE_EVENT_NS).map(|it| it.0)
    }

    /// Has a GPU's clock read ahead of its stamps.
    pub fn expect_stamps(&self, gpu_id: u32) {
        self.to_host_ns(gpu_id, 0);
    }

    pub fn agent(&self, gpu_id: Option<u32>) -> Option<&Agent> {
        self.agents.iter().find(|agent| gpu_id.is_some() && agent.gpu_id == gpu_id)
    }

    /// A GPU's id, with its `gfx_target_version`.
    pub fn gpu(&self, gpu_id: Option<u32>) -> (Option<u32>, Option<u64>) {
        (
            gpu_id,
            self.agent(gpu_id)
                .and_then(|agent| agent.properties.get("gfx_target_version").copied()),
        )
    }
}

/// The pid in `/proc/PID/root`, or ours.
fn pid_of(root: &Path) -> u32 {
    root.iter().find_map(|part| part.to_str()?.parse().ok()).unwrap_or_else(std::process::id)
}

impl TickConverter for Machine {
    fn to_host_ns(&self, gpu_id: u32, ticks: u64) -> Option<u64> {
        self.clocks.as_ref()?.with(gpu_id, |timeline| timeline.to_host_ns(ticks))
    }
}
