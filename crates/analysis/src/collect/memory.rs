//! Allocations, who made them, and copies.

use std::collections::VecDeque;

use hsatrace_trace::{self as trace, Call, Direction, MemoryCopy, MemoryOp, Space, Timing, Value};
use rustc_hash::FxHashMap;

use super::{Shared, calls::Role, clock::Clock};
use crate::{registry::Registry, rows::CopyRow, spill::Event};

const MAX_LIVE: usize = 400_000;
const MAX_FREED: usize = 1 << 16;
/// How far apart an allocation and its call may stand among their kind. A call waits for its stack.
const NEARBY: usize = 4096;
const BY_HANDLE: [&str; 2] = ["hipMemCreate", "hipMemRelease"];
/// Set in a handle, where it stands for an address.
const HANDLE: u64 = 1 << 63;

#[derive(Default)]
pub struct Memory {
    pub pools: Registry<(usize, Option<u32>, Option<Space>), Pool, { 1 << 15 }>,
    /// By process and address.
    pub live: FxHashMap<(usize, u64), Allocation>,
    /// The latest frees, oldest first.
    pub freed: VecDeque<Freed>,
    /// The time of the latest free that has made room.
    pub forgotten_ns: u64,
    /// The bytes that were allocated, by path.
    pub allocated: FxHashMap<u32, f64>,
    pub copies: Registry<Option<Direction>, CopyRow, 8>,
    pub copiers: Registry<Copier, Copier, { 1 << 15 }>,
    /// By process and correlation: calls that came before their allocations or frees, and the reverse.
    origins: VecDeque<((usize, u64), Origin)>,
    addresses: VecDeque<((usize, u64), Awaiting)>,
}

/// The address, time and size of what waits for its call.
type Awaiting = (u64, u64, u64);

/// A process, and a GPU to or from which it made measured copies.
type Copier = (usize, Option<u32>);

/// A process's memory in one place.
#[derive(Default)]
pub struct Pool {
    pub process: usize,
    pub gpu_id: Option<u32>,
    pub space: Option<Space>,
    pub allocations: u64,
    pub frees: u64,
    /// Frees of what was allocated before the trace.
    pub older_frees: u64,
    pub allocated_bytes: f64,
}

#[derive(Clone, Copy)]
pub struct Allocation {
    pub pool: u32,
    pub time_ns: u64,
    pub bytes: u64,
    pub origin: Option<Origin>,
}

pub struct Freed {
    pub process: usize,
    pub address: u64,
    pub time_ns: u64,
    pub origin: Option<Origin>,
    /// `None` if its size is not known. Its time is 0 if it was made before the trace.
    pub allocation: Option<Allocation>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Origin {
    pub function: u32,
    pub path: Option<u32>,
}

impl Memory {
    pub fn add(&mut self, process: usize, of: &trace::Memory, shared: &mut Shared) -> Option<()> {
        let time_ns = of.time_ns;
        shared.clock.saw(time_ns);
        if shared.clock.is_past_selection(time_ns) {
            return Some(());
        }
        let key = of.address.map(|address| (process, address.0));
        let old = key.and_then(|key| self.live.remove(&key));
        // What is older than the selection or the flight recorder's ring is held, and not counted.
        let is_counted = !shared.clock.is_before_selection(time_ns);
        let new = || Pool { process, gpu_id: of.gpu_id, space: of.space, ..Pool::default() };
        let id = match &old {
            Some(old) if of.op == MemoryOp::Free => old.pool as usize,
            _ => self.pools.id(&(process, of.gpu_id, of.space), new)?,
        };
        let pool = &mut self.pools[id];
        let bytes = old.map(|old| old.bytes).filter(|_| of.op == MemoryOp::Free).or(of.bytes);
        let size = bytes.unwrap_or(0);
        if is_counted && of.op == MemoryOp::Free {
            pool.frees += 1;
            pool.older_frees +=
                u64::from(old.is_none_or(|it| shared.clock.is_before_selection(it.time_ns)));
            shared.spill.push(Event::FREE, process, id, (time_ns, time_ns), size);
        } else if is_counted {
            pool.allocations += 1;
            pool.allocated_bytes += size as f64;
            shared.spill.push(Event::ALLOCATE, process, id, (time_ns, time_ns), size);
        }
        let Some(key @ (_, address)) = key else { return Some(()) };
        // A free's call is of use only for its stack.
        let is_wanted = of.op == MemoryOp::Allocate || shared.launches.is_on;
        let call = of.correlation.filter(|_| is_wanted).map(|correlation| (process, correlation));
        let origin = call.and_then(|call| take(&mut self.origins, call));
        if let (Some(call), None) = (call, origin) {
            remember(&mut self.addresses, (call, (address, time_ns, size)));
        }
        let allocation = Allocation { pool: id as u32, time_ns, bytes: size, origin };
        if of.op == MemoryOp::Free {
            let older = bytes.map(|_| Allocation { time_ns: 0, origin: None, ..allocation });
            let allocation = old.or(older);
            return self.free(Freed { process, address, time_ns, origin, allocation });
        }
        self.credit(origin.filter(|_| is_counted), size);
        self.hold(key, allocation)
    }

    fn hold(&mut self, key: (usize, u64), allocation: Allocation) -> Option<()> {
        (self.live.len() < MAX_LIVE).then(|| self.live.insert(key, allocation)).map(|_| ())
    }

    fn free(&mut self, freed: Freed) -> Option<()> {
        if self.freed.len() == MAX_FREED {
            self.forgotten_ns = self.freed.pop_front()?.time_ns.max(self.forgotten_ns);
        }
        self.freed.push_back(freed);
        Some(())
    }

    /// `hipMemCreate` gives no address, so only its call tells which release is its own.
    fn by_handle(
        &mut self,
        process: usize,
        call: &Call,
        origin: Origin,
        clock: &Clock,
    ) -> Option<()> {
        let Value::Address(handle) = call.arg("handle")? else { return None };
        let (address, time_ns) = (handle.0 | HANDLE, call.end_ns?);
        (call.result == Some(0) && !clock.is_past_selection(time_ns)).then_some(())?;
        let (old, origin) = (self.live.remove(&(process, address)), Some(origin));
        let Some(bytes) = call.unsigned_arg("size") else {
            return self.free(Freed { process, address, time_ns, origin, allocation: old });
        };
        let space = Some(Space::Device);
        let pool = self.pools.id(&(process, None, space), || Pool {
            process,
            space,
            ..Pool::default()
        })?;
        self.hold((process, address), Allocation { pool: pool as u32, time_ns, bytes, origin })
    }

    #[inline]
    pub fn called(
        &mut self,
        process: usize,
        call: &Call,
        (origin, role): (Origin, Role),
        clock: &Clock,
    ) {
        if matches!(role, Role::Allocate | Role::Free) && BY_HANDLE.contains(&&*call.function.name)
        {
            self.by_handle(process, call, origin, clock);
            return;
        }
        let is_free = matches!(role, Role::Free | Role::ToPool) && origin.path.is_some();
        if !is_free && !matches!(role, Role::Allocate | Role::FromPool) {
            return;
        }
        let Some((address, time_ns, bytes)) =
            take(&mut self.addresses, (process, call.correlation))
        else {
            return remember(&mut self.origins, ((process, call.correlation), origin));
        };
        let freed = self.freed.iter_mut().rev().take(NEARBY);
        let mut freed = freed.filter(|it| (it.process, it.address) == (process, address));
        if is_free {
            return freed
                .find(|it| it.time_ns == time_ns)
                .into_iter()
                .for_each(|it| it.origin = Some(origin));
        }
        let live = self.live.get_mut(&(process, address)).into_iter();
        let mut all = live.chain(freed.filter_map(|it| it.allocation.as_mut()));
        all.find(|it| it.time_ns == time_ns).into_iter().for_each(|it| it.origin = Some(origin));
        self.credit(Some(origin).filter(|_| !clock.is_before_selection(time_ns)), bytes);
    }

    /// What a process had allocated at a time, with each address. It is whole unless that is before
    /// `forgotten_ns`.
    pub fn held_at(
        &self,
        process: usize,
        time_ns: u64,
    ) -> impl Iterator<Item = (u64, &Allocation)> {
        let live =
            self.live.iter().filter(move |it| it.0.0 == process).map(|(key, it)| (key.1, it));
        let later =
            self.freed.iter().filter(move |it| it.process == process && it.time_ns > time_ns);
        let later = later.filter_map(|it| Some((it.address, it.allocation.as_ref()?)));
        live.chain(later).filter(move |it| it.1.time_ns <= time_ns)
    }

    fn credit(&mut self, origin: Option<Origin>, bytes: u64) {
        if let Some(path) = origin.and_then(|it| it.path) {
            *self.allocated.entry(path).or_default() += bytes as f64;
        }
    }

    /// Whether there are copies, and all have stamps.
    pub fn measures_copies(&self) -> bool {
        !self.copies.is_empty() && self.copies.iter().all(|row| row.measured == row.copies)
    }

    /// `launched_ns` is when the host had handed it over.
    pub fn copy(
        &mut self,
        process: usize,
        copy: &MemoryCopy,
        launched_ns: Option<u64>,
        shared: &mut Shared,
    ) -> Option<()> {
        let stamps = copy.start_ns.zip(copy.end_ns).filter(|_| copy.timing == Timing::Measured);
        let instant = copy.submit_ns.or(copy.end_ns).unwrap_or(shared.clock.latest);
        let (start, end) = stamps.unwrap_or((instant, instant));
        let Some(time) = shared.clock.clip(start, end) else { return Some(()) };
        let row = CopyRow::of(copy, stamps.map(|(start, end)| end.saturating_sub(start)));
        let new = || CopyRow { direction: copy.direction, bytes: Some(0), ..CopyRow::default() };
        self.copies.row(&copy.direction, new)?.add(row);
        if stamps.is_some() && copy.direction != Some(Direction::HostToHost) {
            let key = (process, copy.src_gpu_id.or(copy.dst_gpu_id));
            let launch = Event::detail(Event::launch_value(launched_ns, time.0), 0);
            shared.spill.push(Event::COPY, process, self.copiers.id(&key, || key)?, time, launch);
        }
        Some(())
    }
}

fn remember<T>(recent: &mut VecDeque<T>, item: T) {
    if recent.len() == NEARBY {
        recent.pop_front();
    }
    recent.push_back(item);
}

fn take<K: PartialEq, V>(recent: &mut VecDeque<(K, V)>, key: K) -> Option<V> {
    recent.remove(recent.iter().rposition(|item| item.0 == key)?).map(|item| item.1)
}
