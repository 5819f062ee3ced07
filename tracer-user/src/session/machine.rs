//! The GPUs themselves: which there are, their clocks, and their gauges and events.

use std::{
    collections::VecDeque,
    path::{Path, PathBuf},
    sync::{Arc, PoisonError, RwLock, mpsc},
    thread,
    time::{Duration, Instant},
};

use hsatrace_trace::{Agent, AgentType, Coverage, Loss, Owner, Record};

use super::{
    Config, Trace,
    inbox::{Message, Sender},
};
use crate::{
    correlate::TickConverter,
    host::{
        self,
        clock::now_ns,
        gauges,
        gpu_clock::{GpuClocks, Timelines},
        patience::{self, Source},
        smi,
    },
    probe,
};

/// The driver keeps only a few events, so they are read often.
const EVENTS_EVERY: Duration = Duration::from_millis(50);
const CLOCKS_EVERY: Duration = Duration::from_millis(250);
const GAUGES_EVERY: Duration = Duration::from_secs(1);
/// A session of the whole machine does each of these so many times less often.
const SLOWER: u32 = 5;
/// How long the attach waits for the devices to answer.
const OPENING: Duration = Duration::from_secs(1);
/// How long the end waits for the last events.
const CLOSING: Duration = Duration::from_millis(250);
/// An event that comes later than this after a process's end is of another with its pid.
const LATE_EVENT_NS: u64 = 2_000_000_000;

/// A copy, so that a driver that is resetting a GPU holds up no poll.
type SharedClocks = Arc<RwLock<Timelines>>;

#[derive(Default)]
pub struct Machine {
    pub agents: Vec<Agent>,
    /// Whether the devices are under our own root, and not only under a target's.
    pub is_ours: bool,
    clocks: SharedClocks,
    watching: Option<Watching>,
    /// The processes that ended last, with when. A fault ends a process before its event is read.
    departed: VecDeque<(Owner, u64)>,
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
        let agents = patience::ask(source, move || host::agents(&its_root));
        let agents = agents.unwrap_or_else(|error| Err(error.into()));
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

        (self.is_ours, self.clocks) = (root == Path::new("/"), SharedClocks::default());
        let ((_going_on, ended), (opened, progress)) = (mpsc::channel(), mpsc::channel());
        let gpus = agents.into_iter().filter(|agent| agent.agent_type == AgentType::Gpu).collect();
        let (clocks, wants_health) = (
            (config.has(Trace::Dispatch) || config.has(Trace::Memory)).then(|| self.clocks.clone()),
            config.has(Trace::Gpu),
        );
        let slower = if config.policy.is_some() { SLOWER } else { 1 };
        let watch = Watch {
            root: root.to_owned(),
            gpus,
            clocks,
            wants_health,
            slower,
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

    /// Closes the devices, once their last events are in the inbox.
    pub fn release(&mut self) {
        self.clocks = SharedClocks::default();
        if let Some(progress) = self.watching.take().map(|watching| watching.progress) {
            while progress.recv_timeout(CLOSING).is_ok() {}
        }
    }

    /// Notes a process's end. Gives whether the devices were being reached through its root.
    pub fn loses_root_with(&mut self, owner: Owner, now_ns: u64) -> bool {
        while self.departed.pop_front_if(|(_, end_ns)| *end_ns + LATE_EVENT_NS < now_ns).is_some() {
        }
        self.departed.push_back((owner, now_ns));
        !self.is_ours && self.watching.as_ref().is_some_and(|watching| !watching.root.exists())
    }

    /// The process that had this pid until a moment ago.
    pub fn departed(&self, pid: u32) -> Option<Owner> {
        let last = self.departed.iter().rfind(|(owner, _)| owner.pid == pid)?;
        (now_ns() <= last.1 + LATE_EVENT_NS).then_some(last.0)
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
        self.clocks.read().unwrap_or_else(PoisonError::into_inner).to_host_ns(gpu_id, ticks)
    }
}

struct Watch {
    root: PathBuf,
    gpus: Vec<Agent>,
    clocks: Option<SharedClocks>,
    wants_health: bool,
    slower: u32,
    inbox: Sender,
}

impl Watch {
    fn run(self, opened: &mpsc::Sender<()>, ended: &mpsc::Receiver<()>) {
        let mut clocks = self.clocks.is_some().then(|| GpuClocks::open(&self.root, &self.gpus));
        clocks.iter().for_each(|clocks| self.publish(clocks));
        let mut events = self.wants_health.then(|| self.open_events()).flatten();
        if self.wants_health
            && self.gpus.iter().all(|gpu| gauges::sample(&self.root, gpu).is_none())
        {
            self.uncover("gpu_sample", "the driver has no gauges in sysfs".into());
        }
        let _ = opened.send(());
        let (mut clocks_at, mut gauges_at) = (Instant::now() + CLOCKS_EVERY, Instant::now());
        loop {
            let now = Instant::now();
            if let Some(clocks) = clocks.as_mut().filter(|_| now >= clocks_at) {
                clocks.refresh();
                self.publish(clocks);
                clocks_at = now + CLOCKS_EVERY * self.slower;
            }
            if self.wants_health && now >= gauges_at {
                for sample in self.gpus.iter().filter_map(|gpu| gauges::sample(&self.root, gpu)) {
                    self.inbox.send(Message::Record(Record::GpuSample(sample)));
                }
                gauges_at = now + GAUGES_EVERY * self.slower;
            }
            let rest = if events.is_some() { EVENTS_EVERY } else { CLOCKS_EVERY };
            let has_ended =
                ended.recv_timeout(rest * self.slower) != Err(mpsc::RecvTimeoutError::Timeout);
            if let Some(events) = &mut events {
                self.pass_on(events);
            }
            if has_ended {
                return;
            }
        }
    }

    fn publish(&self, clocks: &GpuClocks) {
        if let Some(shared) = &self.clocks {
            *shared.write().unwrap_or_else(PoisonError::into_inner) = clocks.timelines();
        }
    }

    fn uncover(&self, what: &str, cause: String) {
        log::debug!("{cause}");
        let (what, time_ns) = (what.into(), now_ns());
        let coverage = Coverage { owner: None, time_ns, what, covered: false, cause };
        self.inbox.send(Message::Record(Record::Coverage(coverage)));
    }

    fn open_events(&self) -> Option<smi::Events> {
        let events = smi::Events::open(&self.root, &self.gpus);
        let cause = match &events {
            Err(error) => format!("the driver's stream of events cannot be opened: {error}"),
            Ok(_) if probe::has_privileges() && host::has_host_pids() => return events.ok(),
            Ok(_) => {
                "a process's faults, evictions and migrations need root, and the host's pids".into()
            }
        };
        self.uncover("gpu_event", cause);
        events.ok()
    }

    fn pass_on(&self, events: &mut smi::Events) {
        // In a pid namespace, the driver's number for a process may be ours for another.
        let events_read = events.read().into_iter();
        for (pid, event) in events_read.filter(|(pid, _)| pid.is_none() || host::has_host_pids()) {
            self.inbox.send(Message::GpuEvent(pid, event));
        }
        for gpu_id in events.take_overflowed() {
            let cause = format!("the driver's buffer for GPU {gpu_id} was full");
            let loss =
                Loss { end_ns: Some(now_ns()), what: "gpu_event".into(), cause, ..Loss::default() };
            self.inbox.send(Message::Record(Record::Loss(loss)));
        }
    }
}
