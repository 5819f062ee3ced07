//! Follows the launching threads of the process that is open, on a thread of its own: reading a
//! stack can block.

use std::{
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use hsatrace_analysis::frames;
use parking_lot::Mutex;

use crate::{
    host,
    process::Target,
    stack::{Launchers, Profiler, Whereabouts},
};

const SEARCH_EVERY: Duration = Duration::from_millis(5);
const FIRST_LOOK: Duration = Duration::from_millis(200);
const MAX_THREADS: usize = 3;

/// Dropping it ends the thread.
pub struct Follower {
    pub pid: u32,
    lines: Arc<Mutex<Vec<String>>>,
}

impl Follower {
    pub fn start(pid: u32, interval: Duration) -> Self {
        let lines = Arc::new(Mutex::new(Vec::new()));
        let shared = Arc::downgrade(&lines);
        let _ = host::spawn("follower", move || follow(pid, interval, &shared));
        Self { pid, lines }
    }

    /// A line for each thread, as of the last look.
    pub fn lines(&self) -> Vec<String> {
        self.lines.lock().clone()
    }
}

fn follow(pid: u32, interval: Duration, lines: &Weak<Mutex<Vec<String>>>) -> Option<()> {
    let target = Arc::new(Target::open(pid).ok()?);
    let (mut profiler, mut launchers) = (Profiler::new(&target), Launchers::default());
    profiler.prepare();
    let mut look_at = Instant::now() + FIRST_LOOK;
    while lines.strong_count() > 0 {
        thread::sleep(SEARCH_EVERY);
        launchers.search(&mut profiler);
        if Instant::now() >= look_at {
            let role = if launchers.are_known() { "launching" } else { "main" };
            let threads = launchers.locate(&mut profiler, None).into_iter().take(MAX_THREADS);
            let now = threads.map(|it| format!("{role} thread {}", describe(it, &mut profiler)));
            let now = now.collect();
            *lines.upgrade()?.lock() = now;
            look_at = Instant::now() + interval;
        }
    }
    None
}

/// Such as `40211 sleeps in next_batch (data.py:63) < train (train.py:20)`.
fn describe(
    Whereabouts { tid, is_running, stack }: Whereabouts,
    profiler: &mut Profiler,
) -> String {
    let stack = stack.or_else(|| profiler.interrupt(tid));
    let all = stack.map(|stack| profiler.frames(&stack).0).unwrap_or_default();
    let shown = &all[frames::line(&all).unwrap_or(0)..];
    let labels = shown.iter().filter(|it| it.kind == shown[0].kind).map(frames::label);
    let (state, place) = (if is_running { "runs" } else { "sleeps" }, Vec::from_iter(labels));
    match place.is_empty() {
        true => format!("{tid} {state}, and its stack cannot be read"),
        false => format!("{tid} {state} in {}", place.join(" < ")),
    }
}
