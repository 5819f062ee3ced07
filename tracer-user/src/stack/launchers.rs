//! Which threads of a process give its GPUs their work, and where those threads are.
//!
//! A probe tells. Without one, it is a thread that has been found calling HIP or ROCr.

use std::time::{Duration, Instant};

use hsatrace_analysis::frames;
use rustc_hash::FxHashMap;

use super::{Profiler, Unnamed, threads};
use crate::host::processes;

const MAX_LAUNCHERS: usize = 32;
const MAX_THREADS: usize = 4096;
/// A thread that has not launched to a GPU for this much longer than another has left it to that one.
const RETIRED: Duration = Duration::from_secs(3);
/// The least time between two looks for launchers: while none is known, and afterwards.
const SEARCH: [Duration; 2] = [Duration::from_millis(4), Duration::from_millis(100)];
/// A look is followed by a rest this many times as long.
const REST: u32 = 20;

struct Launcher {
    tid: u32,
    /// `None` if it may launch to any.
    gpu_id: Option<u32>,
    seen: Instant,
}

/// Where a launching thread is.
pub struct Whereabouts {
    pub tid: u32,
    pub is_running: bool,
    /// `None` if it takes [`Profiler::interrupt`], or could not be read.
    pub stack: Option<Unnamed>,
}

#[derive(Default)]
pub struct Launchers {
    all: Vec<Launcher>,
    is_probed: bool,
    /// The threads that the search has yet to look at, and the CPU time that each had last.
    unvisited: Vec<u32>,
    cpu_ns: FxHashMap<u32, Option<u64>>,
    thread_count: usize,
    search_at: Option<Instant>,
}

impl Launchers {
    /// If not, the main thread stands in.
    pub fn are_known(&self) -> bool {
        !self.all.is_empty()
    }

    /// A probe has seen a launch.
    pub fn launched(&mut self, tid: u32, gpu_id: Option<u32>) {
        if !std::mem::replace(&mut self.is_probed, true) {
            self.all.clear();
        }
        self.note(tid, gpu_id);
    }

    fn note(&mut self, tid: u32, gpu_id: Option<u32>) {
        let seen = Instant::now();
        self.all.retain(|it| it.gpu_id != gpu_id || it.tid != tid && seen - it.seen < RETIRED);
        self.all.drain(..self.all.len().saturating_sub(MAX_LAUNCHERS - 1));
        self.all.push(Launcher { tid, gpu_id, seen });
    }

    /// Looks at one more thread, if that is due.
    pub fn search(&mut self, profiler: &mut Profiler) {
        let began = Instant::now();
        if self.is_probed || self.search_at.is_some_and(|at| began < at) {
            return;
        }
        if self.unvisited.is_empty() {
            self.list_threads(profiler);
        }
        if let Some(tid) = self.unvisited.pop()
            && let Some(glance) = profiler.glance(tid)
            && let Some(stack) =
                if glance.is_running { profiler.interrupt(tid) } else { glance.stack }
            && frames::calls_runtime(&profiler.frames(&stack).0)
        {
            self.note(tid, None);
        }
        let rest = (began.elapsed() * REST).min(SEARCH[1]);
        self.search_at = Some(began + rest.max(SEARCH[usize::from(self.are_known())]));
    }

    /// Lists those that have run since the last round, the busiest last.
    fn list_threads(&mut self, profiler: &mut Profiler) {
        let pid = profiler.target.pid;
        let tids = Vec::from_iter(processes::threads(pid).into_iter().take(MAX_THREADS));
        if std::mem::replace(&mut self.thread_count, tids.len()) < tids.len() {
            profiler.expect_new_threads();
        }
        let tids = tids.into_iter().filter(|&tid| profiler.may_be_programs(tid));
        let now: FxHashMap<_, _> = tids.map(|tid| (tid, threads::cpu_ns(pid, tid))).collect();
        let has_run =
            |(tid, ns): &(&u32, &Option<u64>)| ns.is_none() || self.cpu_ns.get(tid) != Some(ns);
        self.unvisited = now.iter().filter(has_run).map(|(&tid, _)| tid).collect();
        self.unvisited.sort_by_key(|tid| now[tid]);
        self.cpu_ns = now;
    }

    /// The threads that a GPU waits for, or with `None` any GPU. Of several, those in Python come
    /// before those of a library, such as autograd's, and those that run before those that sleep.
    pub fn locate(&mut self, profiler: &mut Profiler, gpu_id: Option<u32>) -> Vec<Whereabouts> {
        let serves = |it: &&Launcher| it.gpu_id.zip(gpu_id).is_none_or(|(its, asked)| its == asked);
        let mut tids: Vec<_> = self.all.iter().filter(serves).map(|it| it.tid).collect();
        tids.extend((!self.are_known()).then_some(profiler.target.pid));
        tids.sort_unstable();
        tids.dedup();
        let mut found = Vec::new();
        for tid in tids {
            match profiler.glance(tid) {
                Some(it) => {
                    found.push(Whereabouts { tid, is_running: it.is_running, stack: it.stack })
                }
                None => self.all.retain(|it| it.tid != tid),
            }
        }
        let rank =
            |it: &Whereabouts| (it.stack.as_ref().is_some_and(Unnamed::has_python), it.is_running);
        let best = found.iter().map(rank).max();
        found.retain(|it| Some(rank(it)) == best);
        found
    }
}
