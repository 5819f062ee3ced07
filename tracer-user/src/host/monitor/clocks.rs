//! Reads each GPU's clock for as long as its stamps keep coming, so that an idle GPU can sleep.
//!
//! The reads have a thread of their own, so that a driver that is resetting a GPU holds up no poll.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use hsatrace_trace::Agent;
use parking_lot::{Condvar, Mutex};

use crate::host::{self, gpu_clock::GpuClock, timeline::Timeline};

/// How long a clock is read after its last use.
const LINGER: Duration = Duration::from_secs(5);
/// How long a clock's first readings are waited for. They take under a millisecond.
const FIRST_READINGS: Duration = Duration::from_millis(100);

/// Dropping it ends the thread.
pub struct Clocks(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// By `gpu_id`.
    wanted: BTreeMap<u32, Wanted>,
    is_over: bool,
}

#[derive(Default)]
struct Wanted {
    /// `None` until it has been read, and `Some(None)` if it cannot be.
    timeline: Option<Option<Timeline>>,
    was_awaited: bool,
    /// When the thread first found it unused.
    unused_since: Option<Instant>,
}

impl Clocks {
    pub fn start(root: PathBuf, gpus: Vec<Agent>, period: Duration) -> Option<Self> {
        let clocks = Self(Arc::default());
        let shared = clocks.0.clone();
        let read = move || {
            let open = |gpu_id| {
                let clock =
                    GpuClock::open(&root, gpus.iter().find(|it| it.gpu_id == Some(gpu_id))?);
                clock.inspect_err(|error| log::warn!("kernels on GPU {gpu_id} get no measured times, since its clock cannot be read: {error}")).ok()
            };
            read_wanted(&shared, open, period)
        };
        host::spawn("clocks", read).ok().map(|_| clocks)
    }

    /// Has a GPU's clock read from now on, ahead of its stamps.
    pub fn expect_stamps(&self, gpu_id: u32) {
        self.0.state.lock().wanted.entry(gpu_id).or_default().unused_since = None;
        self.0.changed.notify_all();
    }

    pub fn to_host_ns(&self, gpu_id: u32, ticks: u64) -> Option<u64> {
        let mut state = self.0.state.lock();
        let wanted = state.wanted.entry(gpu_id).or_default();
        if wanted.timeline.is_none() && !std::mem::replace(&mut wanted.was_awaited, true) {
            self.0.changed.notify_all();
            let is_unread = |state: &mut State| {
                state.wanted.get(&gpu_id).is_some_and(|it| it.timeline.is_none())
            };
            self.0.changed.wait_while_for(&mut state, is_unread, FIRST_READINGS);
        }
        let wanted = state.wanted.get_mut(&gpu_id)?;
        wanted.unused_since = None;
        wanted.timeline.as_ref()?.as_ref()?.to_host_ns(ticks)
    }
}

impl Drop for Clocks {
    fn drop(&mut self) {
        self.0.state.lock().is_over = true;
        self.0.changed.notify_all();
    }
}

fn read_wanted(shared: &Shared, open: impl Fn(u32) -> Option<GpuClock>, period: Duration) {
    let mut clocks = BTreeMap::new();
    loop {
        let is_quiet =
            |it: &mut State| !it.is_over && it.wanted.values().all(|it| it.timeline.is_some());
        let mut state = shared.state.lock();
        shared.changed.wait_while_for(&mut state, is_quiet, period);
        if state.is_over {
            return;
        }
        state
            .wanted
            .retain(|_, it| it.unused_since.get_or_insert_with(Instant::now).elapsed() < LINGER);
        // Those that are waited for come first.
        let mut due: Vec<_> =
            state.wanted.iter().map(|(&id, it)| (it.timeline.is_some(), id)).collect();
        due.sort_unstable();
        drop(state);
        clocks.retain(|&gpu_id, _| due.contains(&(true, gpu_id)));
        for (_, gpu_id) in due {
            let clock = clocks.entry(gpu_id).or_insert_with(|| open(gpu_id));
            clock.iter_mut().for_each(GpuClock::refresh);
            let timeline = Some(clock.as_ref().map(|clock| clock.timeline.clone()));
            shared
                .state
                .lock()
                .wanted
                .entry(gpu_id)
                .and_modify(|wanted| wanted.timeline = timeline);
            shared.changed.notify_all();
        }
    }
}
