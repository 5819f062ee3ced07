//! Allocations that outlive their steps.

use std::collections::BTreeMap;

use hsatrace_trace::text::{bytes, counted};

use super::{Evidence, Finding};
use crate::{collect::gaps::Need, words};

/// Growth is steady if each of this many slices of the time adds to it. Loading a model adds only
/// to the first, and a buffer that is replaced only to the last.
const SLICES: u64 = 4;

#[derive(Default)]
struct Survivors {
    count: u64,
    bytes: f64,
    slices: [bool; SLICES as usize],
    /// Their bytes, by the function and the line that made them.
    origins: BTreeMap<Option<(u32, Option<u32>)>, f64>,
}

pub fn all(evidence: &Evidence) -> Vec<Finding> {
    let Evidence { analysis, timeline, .. } = evidence;
    let mut spans = vec![None; timeline.hosts.len()];
    for worker in &timeline.workers {
        spans[worker.process] = spans[worker.process].or(worker.occupancy.extent);
    }
    let span = |process: usize| {
        let steady = timeline.hosts[process].periods.steady.extent();
        let (start, end) = steady.or(spans[process]).unwrap_or(analysis.shared.clock.extent());
        // What is older than a gap in the watch may have been freed in it.
        let blind =
            analysis.gaps.blind_for(analysis.context.processes[process].owner, &[Need::Memory]);
        (blind.map(|(_, end)| end).fold(start, u64::max), end)
    };
    let spans: Vec<_> = (0..spans.len()).map(span).collect();
    let mut pools = BTreeMap::<usize, Survivors>::new();
    for (&(process, _), allocation) in &analysis.memory.live {
        let (start, end) = spans[process];
        if (start..end).contains(&allocation.time_ns) {
            let survivors = pools.entry(allocation.pool as usize).or_default();
            survivors.count += 1;
            survivors.bytes += allocation.bytes as f64;
            let slice = (allocation.time_ns - start) / (end - start).div_ceil(SLICES);
            survivors.slices[slice as usize] = true;
            let origin =
                allocation.origin.map(|it| (it.function, analysis.stacks.paths.line(it.path)));
            *survivors.origins.entry(origin).or_default() += allocation.bytes as f64;
        }
    }
    let growing = pools.into_iter().filter(|(pool, survivors)| {
        // New buffers may only have replaced older ones, whose sizes we never saw.
        let replaced = analysis.memory.pools[*pool].older_frees;
        survivors.slices.iter().all(|&added| added) && survivors.count > 2 * replaced
    });
    growing
        .map(|(pool, of)| finding(evidence, pool, &of, spans[analysis.memory.pools[pool].process]))
        .collect()
}

fn finding(evidence: &Evidence, pool: usize, survivors: &Survivors, span: (u64, u64)) -> Finding {
    let memory = &evidence.analysis.memory;
    let (process, gpu_id) = (memory.pools[pool].process, memory.pools[pool].gpu_id);
    let subject = evidence.subject(process, gpu_id);
    let growth = match &evidence.timeline.hosts[process].steps {
        Some(steps) => {
            let watched = steps.steady.overlap(span.0, span.1) as f64 / steps.steady.total() as f64;
            bytes((survivors.bytes / (watched * steps.steady_count).max(1.0)) as u64) + " a step"
        }
        None => bytes((survivors.bytes * 1e9 / (span.1 - span.0) as f64) as u64) + " a second",
    };
    let origin =
        survivors.origins.iter().max_by(|a, b| a.1.total_cmp(b.1)).and_then(|most| *most.0);
    let name = origin.map(|origin| evidence.function(origin.0 as usize).to_owned());
    let frame = origin.and_then(|origin| Some(evidence.analysis.stacks.frame(origin.1?).clone()));
    let made = match (&name, &frame) {
        (Some(name), Some(frame)) => format!(" Most came from {name}, in {}.", words::line(frame)),
        (Some(name), None) => format!(" Most came from {name}."),
        (None, _) => String::new(),
    };
    let text = format!(
        "{} grows by {growth}{}: {} of {} in all, made from {} to {}, were never freed.{made} Look \
         for a list or a cache that keeps them.",
        subject.process(),
        gpu_id.map(|id| format!(" on GPU {id}")).unwrap_or_default(),
        counted(survivors.count, "allocation", "allocations"),
        bytes(survivors.bytes as u64),
        evidence.when(span.0),
        evidence.when(span.1),
    );
    // A leak ends the job sooner or later, so it ranks with a large cost, and by its size.
    let weight = 0.5 + survivors.bytes / 1e15;
    Finding { id: "memory-growth", text, name, frame, subject, weight, ..Finding::default() }
}
