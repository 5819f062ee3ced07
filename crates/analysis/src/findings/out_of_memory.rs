//! A process that ran out of memory: what it asked for, and who and which lines held the rest.

use std::collections::BTreeMap;

use hsatrace_trace::{
    Frame, Holder, Space, VramSample,
    text::{bytes, counted, duration},
};
use serde::Serialize;

use super::{DEATH, Evidence, Finding, RECOVERED, SUSPICION};
use crate::{
    collect::{
        fates::{Fate, Shortage},
        gaps::Need,
        memory::Allocation,
    },
    failure::{self, Outcome},
    words,
};

/// The runtime holds a little on each GPU. It is less than this share of what a program's own holds.
const IDLE_SHARE: u64 = 32;
const LINES_TOLD: usize = 4;
const LINES_KEPT: usize = 64;
/// A line grows if the last half of the time added this share of what it holds.
const GROWING: f64 = 0.25;

/// The fields of these two are the JSON's, which the manual describes.
#[derive(Clone, Debug, Serialize)]
pub struct MemoryFacts {
    pub(super) outcome: Outcome,
    evidence: &'static str,
    bytes: Option<u64>,
    gpu_bytes: Option<u64>,
    holders: Vec<Holder>,
    earlier_bytes: Option<u64>,
    lines: Vec<Line>,
}

#[derive(Clone, Debug, Default, Serialize)]
struct Line {
    frame: Option<Frame>,
    call: Option<String>,
    allocations: u64,
    bytes: u64,
    growth_bytes: u64,
}

impl MemoryFacts {
    fn new(outcome: Outcome, evidence: &'static str) -> Self {
        let (bytes, gpu_bytes, holders, earlier_bytes, lines) = Default::default();
        Self { outcome, evidence, bytes, gpu_bytes, holders, earlier_bytes, lines }
    }
}

pub fn finding(evidence: &Evidence, process: usize, fate: Option<&Fate>) -> Option<Finding> {
    let shortage = evidence.analysis.fates.shortages.get(&process);
    let killed = || fate.and_then(|fate| by_linux(evidence, process, fate));
    let failed = || shortage.map(|it| failed_allocation(evidence, process, it, fate));
    let finding = killed().or_else(failed).or_else(|| nearly_full(evidence, process, fate?))?;
    Some(Finding { id: "out-of-memory", ..finding })
}

fn by_linux(evidence: &Evidence, process: usize, fate: &Fate) -> Option<Finding> {
    let death = fate.death.as_ref().filter(|it| it.oom_killed == Some(true))?;
    let subject = evidence.subject(process, None);
    let text = format!(
        "{} was killed at {} by Linux's out-of-memory killer. The host's memory had run out, or \
         that of its job or container, and not the GPU's. `dmesg` says which, and who held it.",
        subject.process(),
        evidence.when(death.time_ns)
    );
    let (moment, memory) =
        (evidence.moment(death.time_ns, 0), MemoryFacts::new(Outcome::Died, "oom-killer"));
    Some(Finding {
        text,
        subject,
        moment: Some(moment),
        memory: Some(memory.into()),
        weight: DEATH,
        ..Finding::default()
    })
}

/// For a process whose calls were not watched, a full GPU is the only sign.
fn nearly_full(evidence: &Evidence, process: usize, fate: &Fate) -> Option<Finding> {
    let (analysis, full) = (evidence.analysis, fate.fullness.as_ref()?);
    let facts = &analysis.context.processes[process];
    let (killed, exit) = (fate.killed(), fate.exit.as_ref());
    let time = killed.map(|it| it.0).or(exit.map(|it| it.time_ns))?;
    let is_blind =
        analysis.gaps.blind_for(facts.owner, &[Need::Calls, Need::Memory]).any(|it| it.1 >= time);
    let has_allocations = analysis.gaps.has_all_of_hip || facts.progress.allocated_ns > 0;
    let was_watched = has_allocations && facts.calls > 0 && !is_blind;
    (!was_watched && fate.faulted().is_none()).then_some(())?;
    let subject = evidence.subject(process, Some(full.gpu_id));
    let text = format!(
        "{} {} at {}, and may have run out of memory: {full}. Its allocations were not watched, so \
         see its log. `hsatrace record --stacks` gives the size that fails, and the lines that hold \
         the rest.",
        subject.process(),
        exit.map_or("died".into(), failure::ending),
        evidence.when(time),
    );
    let (gpu_bytes, holders) = (Some(full.gpu_bytes), full.holders.clone());
    let memory = MemoryFacts { gpu_bytes, holders, ..MemoryFacts::new(Outcome::Died, "full-gpu") };
    // What is known of a crash comes before a guess.
    let weight = if killed.is_none() { DEATH } else { SUSPICION };
    let moment = Some(evidence.moment(time, 0));
    Some(Finding {
        text,
        subject,
        moment,
        memory: Some(memory.into()),
        weight,
        ..Finding::default()
    })
}

fn failed_allocation(
    evidence: &Evidence,
    process: usize,
    failed: &Shortage,
    fate: Option<&Fate>,
) -> Finding {
    let (analysis, &Shortage { time_ns, origin, .. }) = (evidence.analysis, failed);
    let (facts, name) =
        (&analysis.context.processes[process], evidence.function(origin.function as usize));
    let exit =
        fate.and_then(|it| it.exit.clone().or_else(|| it.death.as_deref().map(failure::exit_of)));
    let outcome = facts.progress.outcome(time_ns, exit.as_ref());
    let pool = Pool::of(evidence, process, failed, name.contains("Host"));
    let subject = evidence.subject(process, pool.gpu_id);
    let mut memory =
        MemoryFacts { bytes: failed.bytes, ..MemoryFacts::new(outcome, "failed-call") };

    let what = match (pool.is_host, pool.gpu_id) {
        (true, _) => "pinned host memory".into(),
        (false, Some(id)) if pool.is_sure => format!("memory on GPU {id}"),
        (false, Some(id)) => format!("GPU memory, probably on GPU {id},"),
        (false, None) => "GPU memory".into(),
    };
    let mut text =
        format!("{} ran out of {what} at {}: {name}", subject.process(), evidence.when(time_ns));
    text.extend(failed.bytes.map(|size| format!(" of {}", bytes(size))));
    text += " failed";
    let caller = evidence.line(origin.path);
    text.extend(caller.map(|it| format!(" in {}", words::line(it))));
    text.extend((failed.count > 1).then(|| format!(", the last of {} that did", failed.count)));
    let later = |ns: u64| duration(ns.saturating_sub(time_ns));
    text += &match (outcome, &exit) {
        (Outcome::Recovered, Some(exit)) if failure::is_failure(exit) => format!(
            ". It {}went on. It {} {} later.",
            pool.released(failed),
            failure::ending(exit),
            later(exit.time_ns)
        ),
        (Outcome::Recovered, _) => format!(". It {}went on.", pool.released(failed)),
        (_, Some(exit)) => format!(". It {} {} later.", failure::ending(exit), later(exit.time_ns)),
        (_, None) => format!(
            ". It did no more in the {} until the trace ended.",
            later(analysis.shared.clock.extent().1)
        ),
    };
    text += &pool.holders(failed, &mut memory);
    text += &pool.own(time_ns, &mut memory);
    let frame = memory.lines.first().and_then(|it| it.frame.as_ref()).or(caller).cloned();
    Finding {
        text,
        name: Some(name.into()),
        frame,
        memory: Some(Box::new(memory)),
        moment: Some(evidence.moment(time_ns, 0)),
        subject,
        weight: if outcome == Outcome::Recovered { RECOVERED } else { DEATH },
        ..Finding::default()
    }
}

/// One process's memory in the place that ran out.
struct Pool<'a> {
    evidence: &'a Evidence<'a>,
    process: usize,
    pid: u32,
    is_host: bool,
    gpu_id: Option<u32>,
    /// Whether it can have been no other GPU.
    is_sure: bool,
}

impl<'a> Pool<'a> {
    /// Unless the driver's refusal was seen, the GPU is known only if the process uses just one.
    fn of(evidence: &'a Evidence, process: usize, failed: &Shortage, is_host: bool) -> Self {
        let (analysis, samples) = (evidence.analysis, failed.samples.values().map(AsRef::as_ref));
        let pid = analysis.context.processes[process].owner.pid;
        let sampled = samples.chain(analysis.fates.vram.firsts());
        let sampled = sampled.filter_map(|it| Some((held_by(it, pid)?, it.gpu_id)));
        let pools = analysis.memory.pools.iter().filter(|it| it.process == process);
        let traced = pools.filter_map(|it| Some((it.allocated_bytes as u64, it.gpu_id?)));
        let held = Vec::from_iter(sampled.chain(traced));
        let (most, gpu_id) = held.iter().copied().max().unzip();
        let other = held.iter().filter(|it| Some(it.1) != gpu_id).map(|it| it.0).max();
        let only = gpu_id.filter(|_| other <= most.map(|bytes| bytes / IDLE_SHARE));
        let (gpu_id, is_sure) =
            (failed.gpu_id.or(only), failed.gpu_id.is_some() || other.is_none());
        Self { evidence, process, pid, is_host, gpu_id: gpu_id.filter(|_| !is_host), is_sure }
    }

    fn has(&self, allocation: &Allocation) -> bool {
        let pool = &self.evidence.analysis.memory.pools[allocation.pool as usize];
        let is_elsewhere = pool.gpu_id.zip(self.gpu_id).is_some_and(|(one, other)| one != other);
        (pool.space == Some(Space::Host)) == self.is_host && !is_elsewhere
    }

    fn held_at(&self, time_ns: u64) -> impl Iterator<Item = &Allocation> {
        let all = self.evidence.analysis.memory.held_at(self.process, time_ns);
        all.map(|it| it.1).filter(|it| self.has(it))
    }

    /// Such as `freed 3.00 GiB, and `: what it gave back before it next allocated.
    fn released(&self, failed: &Shortage) -> String {
        let memory = &self.evidence.analysis.memory;
        let frees = memory.freed.iter().filter(|it| it.process == self.process);
        let live = memory.live.iter().filter(|it| it.0.0 == self.process).map(|it| it.1);
        let made = live.chain(frees.clone().flat_map(|it| &it.allocation)).map(|it| it.time_ns);
        let next_ns = made.filter(|&ns| ns > failed.time_ns).min().unwrap_or(u64::MAX);
        let between = frees.filter(|it| (failed.time_ns..next_ns).contains(&it.time_ns));
        match total(between.flat_map(|it| &it.allocation).filter(|it| self.has(it))) {
            0 => "caught the error, and ".into(),
            freed => format!("caught the error, freed {}, and ", bytes(freed)),
        }
    }

    fn holders(&self, failed: &Shortage, memory: &mut MemoryFacts) -> String {
        let Some(gpu_id) = self.gpu_id else { return String::new() };
        memory.gpu_bytes = self.evidence.analysis.fates.vram.size(gpu_id);
        let size =
            memory.gpu_bytes.map(|it| format!(" The GPU has {}.", bytes(it))).unwrap_or_default();
        let Some(sample) = failed.samples.get(&gpu_id) else {
            return size + " What other processes held is not known.";
        };
        memory.holders = sample.holders.clone();
        let side = if sample.time_ns < failed.time_ns { "before" } else { "after" };
        let when = format!("{} {side}", duration(sample.time_ns.abs_diff(failed.time_ns)));
        size + &match &*failure::listed(sample.holders.iter().filter(|it| it.pid != self.pid)) {
            "" => format!(" No other process held any of it, {when}."),
            others => format!(" Other processes held, {when}: {others}."),
        }
    }

    /// What the process held before the trace, and by line since.
    fn own(&self, time_ns: u64, memory: &mut MemoryFacts) -> String {
        let (analysis, mut text) = (self.evidence.analysis, String::new());
        let first = analysis.fates.vram.firsts().find(|it| Some(it.gpu_id) == self.gpu_id);
        let unseen =
            |it: &VramSample| held_by(it, self.pid)?.checked_sub(total(self.held_at(it.time_ns)));
        memory.earlier_bytes = first.filter(|it| it.time_ns < time_ns).and_then(unseen);
        if let Some(earlier) = memory.earlier_bytes {
            text += &format!(" This one already held {} when the trace began", bytes(earlier));
            let frees = analysis.memory.freed.iter().filter(|it| it.process == self.process);
            let older = frees.filter(|it| it.allocation.is_none() && it.time_ns <= time_ns).count();
            text.extend((older > 0).then(|| format!(", and has freed {older} of those buffers")));
            text += ".";
        }
        if analysis.memory.forgotten_ns > time_ns {
            return text + " For its allocations then, give `report` a --to just after.";
        }
        let (lines, half_ns) = self.lines(time_ns);
        let told = |line: &Line| {
            let place = line.frame.as_ref().map(words::line).or(line.call.clone());
            let count = counted(line.allocations, "allocation", "allocations");
            let growth = Some(line.growth_bytes).filter(|_| line.is_growing());
            let growth =
                growth.map(|it| format!(", up {} in the last {}", bytes(it), duration(half_ns)));
            let place = place.unwrap_or("unknown calls".into());
            format!("{place} {} in {count}{}", bytes(line.bytes), growth.unwrap_or_default())
        };
        if !lines.is_empty() {
            let all = bytes(lines.iter().map(|it| it.bytes).fold(0, u64::saturating_add));
            let told = words::some_of(lines.iter().map(told), LINES_TOLD, "; ");
            text += &format!(" Its traced allocations held {all}: {told}.");
        }
        if !analysis.stacks.has_calls {
            text += " `hsatrace record --stacks` gives the lines.";
        }
        memory.lines = lines.into_iter().take(LINES_KEPT).collect();
        text
    }

    /// Largest and fastest-growing first, with the time over which growth is taken: the last half of
    /// that since its first allocation.
    fn lines(&self, time_ns: u64) -> (Vec<Line>, u64) {
        let analysis = self.evidence.analysis;
        let first_ns = self.held_at(time_ns).map(|it| it.time_ns).min().unwrap_or(time_ns);
        let first_ns = first_ns.max(analysis.shared.clock.extent().0).min(time_ns);
        let middle_ns = first_ns.midpoint(time_ns).max(analysis.memory.forgotten_ns);
        let key = |it: &Allocation| {
            let line = it.origin.and_then(|it| analysis.stacks.paths.line(it.path));
            (line, it.origin.filter(|_| line.is_none()).map(|it| it.function))
        };
        let mut lines = BTreeMap::<_, Line>::new();
        for allocation in self.held_at(time_ns) {
            let line = lines.entry(key(allocation)).or_insert_with_key(|&(line, function)| Line {
                frame: line.map(|id| analysis.stacks.frame(id).clone()),
                call: function.map(|id| self.evidence.function(id as usize).into()),
                ..Line::default()
            });
            line.allocations += 1;
            line.bytes = line.bytes.saturating_add(allocation.bytes);
            // One buffer that is made and freed in each step does not grow.
            line.growth_bytes = if line.allocations > 1 { line.bytes } else { 0 };
        }
        for allocation in self.held_at(middle_ns) {
            let line = lines.entry(key(allocation));
            line.and_modify(|it| {
                it.growth_bytes = it.growth_bytes.saturating_sub(allocation.bytes)
            });
        }
        let mut lines = Vec::from_iter(lines.into_values());
        lines.sort_by_key(|it| std::cmp::Reverse(it.bytes.saturating_add(it.growth_bytes)));
        (lines, time_ns - middle_ns)
    }
}

impl Line {
    fn is_growing(&self) -> bool {
        self.growth_bytes > 0 && self.growth_bytes as f64 >= GROWING * self.bytes as f64
    }
}

fn held_by(sample: &VramSample, pid: u32) -> Option<u64> {
    Some(sample.holders.iter().find(|it| it.pid == pid)?.bytes)
}

fn total<'a>(allocations: impl Iterator<Item = &'a Allocation>) -> u64 {
    allocations.fold(0, |sum, it| sum.saturating_add(it.bytes))
}
