//! What went wrong outright: crashes, hangs, the driver's events, and calls that failed.

use std::{cmp::Reverse, collections::BTreeMap};

use hsatrace_trace::{
    status_name,
    text::{count, counted, duration, signal_name},
};

use super::{CRASH, Evidence, Finding, GPU_FAULT, HANG, Subject};
use crate::{
    activity,
    collect::{calls::Failure, context::Incident, queues::Queue, samples::Stall},
};

/// The most crashes, and kinds of failed call, that are told.
const MOST: usize = 8;
/// The threshold of [`activity::hang`].
const HANG_NS: u64 = 5_000_000_000;

pub fn all(evidence: &Evidence) -> Vec<Finding> {
    let context = &evidence.analysis.context;
    let mut deaths: Vec<_> = (0..context.processes.len())
        .filter_map(|process| Some((context.processes[process].death?, process)))
        .collect();
    // The first to die is the likeliest cause of the rest.
    deaths.sort_by_key(|&((_, time), _)| time);
    let crashes = deaths.into_iter().filter_map(|(death, process)| crash(evidence, process, death));
    let incidents = context.incidents.iter().zip(&evidence.timeline.ran_then);
    let mut failures: Vec<_> = evidence.analysis.calls.failures.iter().collect();
    failures.sort_by_key(|failure| Reverse(failure.count));
    let findings = crashes
        .take(MOST)
        .chain(hangs(evidence))
        .chain(incidents.map(|(incident, &kernel)| gpu_event(evidence, incident, kernel)))
        .chain(failures.into_iter().take(MOST).map(|failure| failed_calls(evidence, failure)));
    findings.collect()
}

fn crash(
    evidence: &Evidence,
    process: usize,
    (signal, time): (Option<i32>, u64),
) -> Option<Finding> {
    let (facts, queues) =
        (&evidence.analysis.context.processes[process], &evidence.analysis.queues);
    let own: Vec<&Queue> = queues.queues.iter().filter(|queue| queue.process == process).collect();
    if own.is_empty() && facts.calls == 0 {
        return None;
    }
    let in_flight: Vec<_> = own.iter().flat_map(|queue| &queue.in_flight).take(MOST).collect();
    let retired: Vec<_> =
        own.iter().flat_map(|queue| queue.retired.iter().flatten()).take(MOST).collect();
    let subject = evidence.subject(process, None);
    let signal = signal.map_or("a signal".into(), signal_name);
    let mut text = format!("{} died of {signal} at {}.", subject.process(), evidence.when(time));
    let kernels = |ids: &[&usize]| ids.iter().map(|&&id| evidence.kernel(id)).collect::<Vec<_>>();
    let functions = facts.unfinished.iter().take(MOST).map(|&id| evidence.function(id)).collect();
    for (title, names) in [
        ("Kernels in flight", kernels(&in_flight)),
        ("Last retired", kernels(&retired)),
        ("Calls that never returned", functions),
    ] {
        if !names.is_empty() {
            text += &format!(" {title}: {}.", names.join("; "));
        }
    }
    let symbol = in_flight.first().and_then(|&&id| queues.kernels.names[id].symbol.clone());
    let moment = Some(evidence.moment(time, 0));
    Some(Finding {
        id: "crash",
        text,
        symbol,
        moment,
        subject,
        weight: CRASH,
        ..Finding::default()
    })
}

/// A finding for each long wait on a GPU that hangs.
fn hangs(evidence: &Evidence) -> Vec<Finding> {
    let mut by_gpu = BTreeMap::<_, Vec<&Queue>>::new();
    for queue in evidence.analysis.queues.queues.iter() {
        by_gpu.entry((queue.process, queue.gpu_id)).or_default().push(queue);
    }
    let hung = by_gpu.into_values().filter(|queues| {
        activity::hang((0..).zip(queues.iter().map(|queue| queue.progress)), HANG_NS).is_some()
    });
    hung.flatten().filter_map(|queue| hang(evidence, queue)).collect()
}

fn hang(evidence: &Evidence, queue: &Queue) -> Option<Finding> {
    let queues = &evidence.analysis.queues;
    let Stall { site, time: (start, end), .. } = queue.join.stall()?;
    let ns = Some(end - start).filter(|&ns| ns >= HANG_NS)?;
    let kernel = site.map(|site| queues.sites[site].kernel);
    let subject = evidence.subject(queue.process, queue.gpu_id);
    let text = format!(
        "{} is stuck at {}, which headed its queue for {} from {} (sampled) and was never seen to \
         end. One very long kernel looks the same. If the job still runs, `hsatrace stuck` says \
         which rank differs.",
        subject.process(),
        kernel.map_or("a barrier", |id| evidence.kernel(id)),
        duration(ns),
        evidence.when(start),
    );
    Some(Finding {
        id: "hang",
        text,
        cost_ns: Some(ns),
        frame: None,
        symbol: kernel.and_then(|id| queues.kernels.names[id].symbol.clone()),
        name: None,
        moment: Some(evidence.moment(start, ns)),
        subject,
        weight: HANG,
    })
}

fn gpu_event(evidence: &Evidence, incident: &Incident, kernel: Option<usize>) -> Finding {
    let Incident { gpu_id, event, first_ns, pid, .. } = *incident;
    let (weight, advice) = match event {
        "fault" => (GPU_FAULT, "A kernel touched memory that it may not; `dmesg` has the address."),
        "reset" => (GPU_FAULT, "All work on it was lost; `dmesg` says why."),
        "eviction" => (
            0.05,
            "Queues stop while memory moves: look for too little VRAM, or pinned host memory that changes.",
        ),
        _ => (0.05, "Its clocks were lowered: check its cooling and its power limit."),
    };
    let running =
        kernel.map(|id| format!(" The last kernel to start was {}.", evidence.kernel(id)));
    let gpu_index = evidence.analysis.context.gpu(Some(gpu_id)).and_then(|gpu| gpu.1);
    let subject = Subject { gpu_id: Some(gpu_id), gpu_index, pid, rank: None };
    let text = format!(
        "{} reported {}, first at {}.{} {advice}",
        subject.gpu(),
        counted(incident.count, event, &format!("{event}s")),
        evidence.when(first_ns),
        running.unwrap_or_default(),
    );
    Finding {
        id: "gpu-event",
        text,
        symbol: kernel.and_then(|id| evidence.analysis.queues.kernels.names[id].symbol.clone()),
        name: Some(event.into()),
        moment: Some(evidence.moment(first_ns, 0)),
        subject,
        weight,
        ..Finding::default()
    }
}

fn failed_calls(evidence: &Evidence, failure: &Failure) -> Finding {
    let row = &evidence.analysis.calls.functions[failure.function].row;
    let status = status_name(row.domain, failure.status);
    let subject = evidence.subject(failure.process, None);
    let status = status.map_or(format!("status {}", failure.status), String::from);
    let calls = format!("{} of {}", count(failure.count), counted(row.calls, "call", "calls"));
    let (name, first) = (&row.name, subject.process());
    let (id, text) = if failure.is_certain {
        let text = format!(
            "{name} failed with {status} in {calls}. {first} met it first. `hsatrace dump` has \
             each call's arguments."
        );
        ("failed-calls", text)
    } else {
        let text = format!(
            "{name} is newer than the hsatrace that recorded it, and gave {} in {calls}. If it \
             returns a status, that is {status}: check its header. {first} met it first.",
            failure.status
        );
        ("unknown-result", text)
    };
    Finding { id, text, name: Some(name.clone()), subject, weight: 0.1, ..Finding::default() }
}
