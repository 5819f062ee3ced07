//! The maps that the collector reads, and removes old entries from.

use std::{io, sync::Arc};

use aya::{
    Ebpf,
    maps::{Array, HashMap, MapData, PerCpuHashMap},
};
use bytemuck::cast;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tracer_common::maps::{
    ADDED_BY_COLLECTOR, Count, CountKey, Counter, LossCount, LossKey, Lost, PythonLayout, QueueKey,
    QueueList, QueueState, Spent, Window,
};

use super::take_map;
use crate::process::queues::Found;

/// `BPF_NOEXIST`.
const IF_ABSENT: u64 = 1;

/// aya takes arrays of numbers as they are, so the shared structs pass through those.
pub struct Maps {
    pub targets: TargetMaps,
    queues: HashMap<MapData, [u64; 2], [u64; 8]>,
    counts: PerCpuHashMap<MapData, u32, [u64; 3]>,
    losses: HashMap<MapData, u64, [u64; 3]>,
    counters: Array<MapData, u64>,
    processes_added: u32,
    losses_seen: u64,
    reported: FxHashMap<LossKey, LossCount>,
}

/// The maps that workers use too.
#[derive(Clone)]
pub struct TargetMaps(Arc<Mutex<ByTarget>>);

struct ByTarget {
    numbers: HashMap<MapData, u32, u32>,
    unloads: HashMap<MapData, u32, u64>,
    pythons: HashMap<MapData, u32, [u64; size_of::<PythonLayout>() / 8]>,
    queue_lists: HashMap<MapData, u32, [u64; size_of::<QueueList>() / 8]>,
    fault_events: HashMap<MapData, u32, u64>,
    windows: HashMap<MapData, u32, [u64; 3]>,
    spent: HashMap<MapData, u32, [u64; 3]>,
}

impl TargetMaps {
    pub fn number_of(&self, pid: u32) -> Option<u32> {
        self.0.lock().numbers.get(&pid, 0).ok()
    }

    /// Each target's pid and number.
    pub fn all(&self) -> Vec<(u32, u32)> {
        self.0.lock().numbers.iter().flatten().collect()
    }

    /// When a process last began to unload code, or 0 for never.
    pub fn last_unload_ns(&self, process: u32) -> u64 {
        self.0.lock().unloads.get(&process, 0).unwrap_or(0)
    }

    /// Has a process's Python frames copied with its stacks.
    pub fn set_python(&self, process: u32, layout: PythonLayout) -> io::Result<()> {
        self.0
            .lock()
            .pythons
            .insert(process, cast::<_, [u64; _]>(layout), 0)
            .map_err(io::Error::other)
    }

    /// Has a process's queues copied as it dies. If that fails, its last poll stands in.
    pub fn set_queues(&self, process: u32, list: QueueList) {
        let _ = self.0.lock().queue_lists.insert(process, cast::<_, [u64; _]>(list), 0);
    }

    /// The same for its stack, and for the event at this address unless that is 0.
    pub fn set_fault_event(&self, process: u32, address: u64) {
        let _ = self.0.lock().fault_events.insert(process, address, 0);
    }

    pub fn set_window(&self, process: u32, window: Window) -> io::Result<()> {
        let (mut maps, window): (_, [u64; 3]) = (self.0.lock(), cast(window));
        let _ = maps.spent.insert(process, [0; 3], IF_ABSENT);
        maps.windows.insert(process, window, 0).map_err(io::Error::other)
    }

    /// Removes what is kept by a process's number.
    pub fn forget(&self, process: u32) {
        let maps = &mut *self.0.lock();
        let _ = (maps.unloads.remove(&process), maps.pythons.remove(&process));
        let _ = (maps.windows.remove(&process), maps.spent.remove(&process));
        let _ = (maps.queue_lists.remove(&process), maps.fault_events.remove(&process));
    }

    /// What the sampling of a process's launches has taken so far, unless it has been forgotten.
    pub fn spent(&self, process: u32) -> Option<Spent> {
        self.0.lock().spent.get(&process, 0).ok().map(cast)
    }
}

impl Maps {
    pub(super) fn take(ebpf: &mut Ebpf) -> io::Result<Self> {
        let mut losses: HashMap<_, u64, _> = take_map(ebpf, "LOSSES")?;
        for what in Lost::ALL {
            let spare = LossKey { what: what as u16, ..LossKey::default() };
            losses.insert(cast::<_, u64>(spare), [0; 3], 0).map_err(io::Error::other)?;
        }
        let by_target = ByTarget {
            numbers: take_map(ebpf, "TARGETS")?,
            unloads: take_map(ebpf, "UNLOADS")?,
            pythons: take_map(ebpf, "PYTHONS")?,
            queue_lists: take_map(ebpf, "QUEUE_LISTS")?,
            fault_events: take_map(ebpf, "FAULT_EVENTS")?,
            windows: take_map(ebpf, "WINDOWS")?,
            spent: take_map(ebpf, "SPENT")?,
        };
        Ok(Self {
            targets: TargetMaps(Arc::new(Mutex::new(by_target))),
            queues: take_map(ebpf, "QUEUES")?,
            counts: take_map(ebpf, "COUNTS")?,
            counters: take_map(ebpf, "COUNTERS")?,
            losses,
            processes_added: 0,
            losses_seen: 0,
            reported: FxHashMap::default(),
        })
    }

    /// Makes `pid` a target, unless a fork has, and gives its number.
    pub fn add_target(&mut self, pid: u32) -> io::Result<u32> {
        self.processes_added += 1;
        let number = self.processes_added | ADDED_BY_COLLECTOR;
        let added = self.targets.0.lock().numbers.insert(pid, number, IF_ABSENT);
        added
            .map(|()| number)
            .or_else(|error| self.targets.number_of(pid).ok_or(io::Error::other(error)))
    }

    pub fn queue(&self, process: u32, id: u64) -> Option<QueueState> {
        self.queues.get(&[process.into(), id], 0).ok().map(cast)
    }

    /// Makes the first walk of a queue begin where a search saw its read index. By its first
    /// doorbell, the GPU may have consumed some of the batch.
    pub fn begin_walks(&mut self, process: u32, queue: &Found) {
        let Found { address, head, doorbell, .. } = *queue;
        let (cursor, ring, size) =
            (head.read_index.min(head.write_index), head.ring, head.size.into());
        let state = QueueState { cursor, address, ring, doorbell, size, ..QueueState::default() };
        // It fails if a doorbell came first.
        let _ =
            self.queues.insert([process.into(), head.id], cast::<_, [u64; 8]>(state), IF_ABSENT);
    }

    pub fn queues(&self) -> Vec<(QueueKey, QueueState)> {
        self.queues.iter().flatten().map(|(key, state)| (cast(key), cast(state))).collect()
    }

    /// Removes a queue, and gives what was known of it.
    pub fn take_queue(&mut self, process: u32, id: u64) -> Option<QueueState> {
        self.queue(process, id).inspect(|_| _ = self.queues.remove(&[process.into(), id]))
    }

    /// Removes all that is left of a process that has ended.
    pub fn forget_process(&mut self, pid: u32, process: u32) {
        if self.targets.number_of(pid) == Some(process) {
            let _ = self.targets.0.lock().numbers.remove(&pid);
        }
        self.targets.forget(process);
        for (key, _) in self.reported.extract_if(|key, _| key.process == process) {
            let _ = self.losses.remove(&cast(key));
        }
    }

    /// What has been lost since the last call.
    pub fn new_losses(&mut self) -> Vec<(LossKey, LossCount)> {
        let total = self.counters.get(&(Counter::Losses as u32), 0).unwrap_or(0);
        if std::mem::replace(&mut self.losses_seen, total) == total {
            return Vec::new();
        }
        let new = self.losses.iter().flatten().filter_map(|(key, now)| {
            let (key, now): (LossKey, LossCount) = (cast(key), cast(now));
            let before = self.reported.insert(key, now).unwrap_or_default();
            let first_ns = now.first_ns.max(before.last_ns);
            (now.count > before.count)
                .then_some((key, LossCount { count: now.count - before.count, first_ns, ..now }))
        });
        new.collect()
    }

    /// The calls that were counted in BPF, one item for each bucket and CPU.
    pub fn counts(&self) -> impl Iterator<Item = (CountKey, Count)> {
        let by_cpu = |(key, counts): (u32, aya::maps::PerCpuValues<[u64; 3]>)| {
            counts.iter().map(|&count| (cast(key), cast(count))).collect::<Vec<_>>()
        };
        self.counts.iter().flatten().flat_map(by_cpu)
    }
}
