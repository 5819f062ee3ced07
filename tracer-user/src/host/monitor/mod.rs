//! The GPUs themselves: which there are, their clocks, and their gauges and events.

mod clocks;
mod health;
mod requests;
mod vram;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    time::Duration,
};

pub use clocks::Clocks;
use health::Watch;
use hsatrace_trace::{Agent, AgentType, GpuEvent, Record};
use parking_lot::Mutex;
pub use requests::Urgency;

use super::{
    spawn,
    timeout::{Source, read_with_timeout},
    topology,
    usage::Client,
};

const CLOCKS_EVERY: Duration = Duration::from_millis(250);
/// How long the devices may take to open, and to give their last events.
const OPENING: Duration = Duration::from_secs(1);
const CLOSING: Duration = Duration::from_millis(250);

pub enum Event {
    /// These agents are watched from now on. With `is_new_topology`, earlier ones are gone.
    Agents { agents: Vec<Agent>, clocks: Option<Clocks>, is_new_topology: bool },
    /// The devices have been closed.
    Closed,
    /// No others will be opened in their place, unless under a target's root.
    Unwatched,
    /// An event of the driver.
    Gpu(Subject, GpuEvent),
    /// A gauge, a loss or a change of coverage.
    Record(Record),
}

/// Whom an event of the driver names.
pub enum Subject {
    Nobody,
    HostPid(u32),
    /// With the processes that the driver listed then.
    AnyPid(u32, Arc<[Client]>),
}

pub struct Options {
    /// Whether gauges and events are read.
    pub wants_health: bool,
    /// How many times less often than usual everything is read.
    pub slower: u32,
    /// Whether to try the events again until they can be read, and to report every change.
    pub is_lasting: bool,
    pub send: Box<dyn Fn(Event) + Send + Sync>,
}

/// Watching and closing can block, so the collector's loop calls only [`Self::unless_own`] and
/// [`Self::read`].
pub struct GpuMonitor {
    options: Options,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    watching: Option<Watching>,
    is_over: bool,
}

/// Dropping it ends the thread, which passes on the last events and closes the devices.
struct Watching {
    root: PathBuf,
    going_on: requests::Sender,
    /// Has a message once the devices are open, and is closed when they are.
    progress: mpsc::Receiver<()>,
}

impl GpuMonitor {
    pub fn new(options: Options) -> Arc<Self> {
        Arc::new(Self { options, state: Mutex::default() })
    }

    /// Does `work` on another thread, unless the GPUs under our own root are watched already.
    pub fn unless_own(self: &Arc<Self>, work: fn(&Arc<Self>)) {
        let (monitor, is_own) = (self.clone(), |it: &Watching| it.root == Path::new("/"));
        if !self.state.try_lock().is_some_and(|state| state.watching.as_ref().is_some_and(is_own)) {
            let _ = spawn("gpus", move || work(&monitor));
        }
    }

    /// Has it read who holds the GPUs' memory, unless the devices are being opened or closed.
    pub fn read(&self, urgency: Urgency) {
        if let Some(State { watching: Some(watching), .. }) = self.state.try_lock().as_deref() {
            watching.going_on.send(urgency);
        }
    }

    /// Starts to watch the GPUs under `pid`'s `root`, unless some are watched, or our root has any.
    pub fn watch(self: &Arc<Self>, pid: u32, root: &Path) {
        let is_wanted = || root == Path::new("/") || topology::generation("/".as_ref()).is_none();
        if self.state.lock().watching.is_none() && is_wanted() {
            self.start(pid, root, false);
        }
    }

    /// Watches the GPUs under our own root as soon as there are any, rather than under a target's.
    pub fn watch_own(self: &Arc<Self>) {
        let root = Path::new("/");
        self.close_if(|watched| watched != root && topology::generation(root).is_some());
        self.watch(std::process::id(), root);
    }

    fn start(self: &Arc<Self>, pid: u32, root: &Path, is_new_topology: bool) -> Option<()> {
        let (root, its_root) = (root.to_owned(), root.to_owned());
        let read = move || (topology::generation(&its_root), topology::agents(&its_root));
        let (generation, agents) = read_with_timeout(Source::Process(pid), read).ok()?;
        let agents = agents.inspect_err(|error| log::debug!("{error:#}")).ok()?;
        let mut state = self.state.lock();
        (!agents.is_empty() && !state.is_over && state.watching.is_none()).then_some(())?;

        let gpus: Vec<_> =
            agents.iter().filter(|it| it.agent_type == AgentType::Gpu).cloned().collect();
        let clocks = Clocks::start(root.clone(), gpus.clone(), CLOCKS_EVERY * self.options.slower);
        (self.options.send)(Event::Agents { agents, clocks, is_new_topology });
        let ((going_on, ended), (opened, progress)) = (requests::channel().ok()?, mpsc::channel());
        let (monitor, its_root) = (self.clone(), root.clone());
        let run = move || {
            let watch = Watch { root: &its_root, gpus, generation, options: &monitor.options };
            let has_changed = watch.run(opened, &ended) && monitor.close_if(|it| it == its_root);
            if has_changed && monitor.start(pid, &its_root, true).is_none() {
                (monitor.options.send)(Event::Unwatched);
            }
        };
        spawn("gpus", run).ok()?;
        let _ = progress.recv_timeout(OPENING);
        state.watching = Some(Watching { root, going_on, progress });
        Some(())
    }

    /// Closes devices under the root of a process that has ended, since they would keep its
    /// container's mounts.
    pub fn close_orphaned(self: &Arc<Self>) {
        self.close_if(|root| !root.exists()).then(|| (self.options.send)(Event::Unwatched));
    }

    /// Closes the devices for good, once their last events have been sent.
    pub fn close(&self) {
        self.state.lock().is_over = true;
        self.close_if(|_| true);
    }

    fn close_if(&self, is_due: impl FnOnce(&Path) -> bool) -> bool {
        let root =
            self.state.lock().watching.as_ref().map(|it| it.root.clone()).filter(|it| is_due(it));
        let mut state = self.state.lock();
        let Some(watching) = state.watching.take_if(|it| Some(&it.root) == root.as_ref()) else {
            return false;
        };
        // Under the lock, so that it comes before the next `Agents`.
        (self.options.send)(Event::Closed);
        drop((state, watching.going_on));
        while watching.progress.recv_timeout(CLOSING).is_ok() {}
        true
    }
}
