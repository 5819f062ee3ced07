//! Stacks, and what the host did under each: its waits, its allocations and its idle time.

use hsatrace_trace::{Call, Frame, IdleSample, Stack};
use rustc_hash::FxHashSet;

use super::{calls::Role, clock::Clock};
use crate::{
    flame::Paths,
    registry::Registry,
    spill::{Event, Spill},
};

/// The usual time from one idle sample to the next.
const IDLE_PERIOD_NS: u64 = 4_000_000;

#[derive(Default)]
pub struct Stacks {
    pub paths: Paths,
    /// The path of each stack, by process and stack.
    records: Registry<(usize, u32), u32, { 1 << 18 }>,
    /// Whether idle time was sampled, even if there was none.
    pub samples_idle: bool,
    pub idle: Registry<(usize, u32, u32, bool, Option<u32>), Idle, { 1 << 18 }>,
    /// Whether the idle time of some process rests on its main thread, for want of a launching one.
    pub has_stand_in: bool,
    /// Whether any call has a stack.
    pub has_calls: bool,
    pub callers: Registry<(usize, usize, Option<u32>), Caller, { 1 << 16 }>,
}

/// The time in which a GPU was idle, and a thread was in one stack.
pub struct Idle {
    pub process: usize,
    pub gpu_id: u32,
    tid: u32,
    launches: bool,
    pub path: Option<u32>,
    pub ns: f64,
}

/// A line's calls of one expensive function.
pub struct Caller {
    pub process: usize,
    pub function: usize,
    pub line: Option<u32>,
    pub syncs: u64,
}

impl Stacks {
    pub fn add(&mut self, process: usize, stack: &Stack) -> Option<()> {
        let path = self.paths.add(stack)?;
        self.records.id(&(process, stack.stack), || path).map(drop)
    }

    #[inline]
    pub fn path(&self, process: usize, stack: Option<u32>) -> Option<u32> {
        Some(self.records[self.records.find(&(process, stack?))?])
    }

    pub fn frame(&self, id: u32) -> &Frame {
        &self.paths.frames()[id as usize]
    }

    /// `path` is the call's.
    pub fn called(
        &mut self,
        (process, function): (usize, usize),
        (call, role): (&Call, Role),
        path: u32,
        (clock, spill): (&Clock, &mut Spill),
    ) -> Option<()> {
        self.has_calls = true;
        let time = clock.selected(call.start_ns, call.end_ns.unwrap_or(call.start_ns));
        let Some(time) = time.filter(|_| role.is_costly() && call.parent.is_none()) else {
            return Some(());
        };
        let line = self.paths.line(Some(path));
        let new = || Caller { process, function, line, syncs: 0 };
        let id = self.callers.id(&(process, function, line), new)?;
        self.callers[id].syncs += u64::from(role == Role::Sync);
        spill.push(Event::CALLER, process, id, time, 0);
        Some(())
    }

    pub fn idle(
        &mut self,
        process: usize,
        sample: &IdleSample,
        (clock, spill): (&Clock, &mut Spill),
    ) -> Option<()> {
        let IdleSample { tid, gpu_id, start_ns, end_ns, idle_ns, stack, launches, .. } = *sample;
        self.samples_idle = true;
        let Some((start, end)) = clock.selected(start_ns, end_ns) else { return Some(()) };
        let ns =
            idle_ns as f64 * (end - start) as f64 / end_ns.saturating_sub(start_ns).max(1) as f64;
        let path = self.path(process, stack);
        let new = || Idle { process, gpu_id, tid, launches, path, ns: 0.0 };
        let id = self.idle.id(&(process, gpu_id, tid, launches, path), new)?;
        self.idle[id].ns += ns;
        // The middle of its samples is the likeliest instant to lie in the gap that polls saw.
        let middle = start + (end - start).saturating_sub(IDLE_PERIOD_NS) / 2;
        spill.push(Event::IDLE, process, id, (middle, middle), ns as u64);
        Some(())
    }

    /// Takes the stacks from the samples that do not show why a GPU waited. In a `distrusted`
    /// process, a kernel may still have been running, so they are not idle time at all.
    pub fn finish(&mut self, distrusted: &FxHashSet<usize>) {
        self.samples_idle &=
            self.idle.is_empty() || self.idle.iter().any(|it| !distrusted.contains(&it.process));
        let known = self.idle.iter().filter(|it| it.launches);
        let threads: FxHashSet<_> = known.map(|it| (it.process, it.tid)).collect();
        let processes: FxHashSet<_> = threads.iter().map(|it| it.0).collect();
        for idle in self.idle.iter_mut() {
            idle.ns *= f64::from(!distrusted.contains(&idle.process));
            let has_launchers = processes.contains(&idle.process);
            self.has_stand_in |= !has_launchers;
            let is_bystander = has_launchers && !threads.contains(&(idle.process, idle.tid));
            idle.path = idle.path.filter(|_| !is_bystander && !distrusted.contains(&idle.process));
        }
    }
}
