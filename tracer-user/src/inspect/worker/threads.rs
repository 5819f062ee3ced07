//! Samples how long a process's threads wait for a CPU.

use std::fs;

use hsatrace_trace::ThreadSample;
use rustc_hash::FxHashMap;

use crate::{
    correlate::MILLISECOND,
    host::{
        clock::{now_ns, thread_time},
        processes,
    },
};

const PERIOD_NS: u64 = 200 * MILLISECOND;
/// A reading is followed by a rest this many times as long, since a process can have many threads.
const REST: u64 = 500;
const MAX_THREADS: usize = 4096;
/// A thread has a sample only if it waited for one part in this many of the time.
const NOTABLE: u64 = 50;

#[derive(Default)]
pub struct ThreadSampler {
    /// The scheduler's totals at the last reading, by thread. Only `end_ns` is a time.
    totals: FxHashMap<u32, ThreadSample>,
    due_ns: u64,
}

impl ThreadSampler {
    /// What has changed since the last reading, if the next is due.
    pub fn sample(&mut self, pid: u32) -> Vec<ThreadSample> {
        if now_ns() < self.due_ns {
            return Vec::new();
        }
        let began = thread_time();
        let threads = processes::threads(pid).into_iter().take(MAX_THREADS);
        let totals = threads.filter_map(|tid| Some((tid, read(pid, tid)?))).collect();
        let before = std::mem::replace(&mut self.totals, totals);
        self.due_ns = now_ns() + PERIOD_NS.max(REST * (thread_time() - began).as_nanos() as u64);
        let change = |now: &ThreadSample| {
            let then = before.get(&now.tid)?;
            Some(ThreadSample {
                start_ns: then.end_ns,
                running_ns: now.running_ns.checked_sub(then.running_ns)?,
                runnable_ns: now.runnable_ns.checked_sub(then.runnable_ns)?,
                ..*now
            })
        };
        let changes = self.totals.values().filter_map(change);
        changes.filter(|it| it.runnable_ns > (it.end_ns - it.start_ns) / NOTABLE).collect()
    }
}

fn read(pid: u32, tid: u32) -> Option<ThreadSample> {
    let line = fs::read_to_string(format!("/proc/{pid}/task/{tid}/schedstat")).ok()?;
    let mut numbers = line.split(' ').map_while(|word| word.parse().ok());
    let (running_ns, runnable_ns) = (numbers.next()?, numbers.next()?);
    Some(ThreadSample { tid, end_ns: now_ns(), running_ns, runnable_ns, ..ThreadSample::default() })
}
