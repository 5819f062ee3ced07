//! A process that a signal killed: where its thread was, and what its GPUs were running.

use hsatrace_trace::{
    Death, FrameKind, HeadState, LastLook,
    text::{counted, duration, signal_name},
};

use super::{DEATH, Evidence, Finding, MOST, running};
use crate::{collect::fates::Fate, failure, frames, words};

pub fn crash(evidence: &Evidence, process: usize, fate: &Fate) -> Option<Finding> {
    let ((time, signal), death) = (fate.killed()?, fate.death.as_deref());
    let facts = &evidence.analysis.context.processes[process];
    let own = || evidence.analysis.queues.queues.iter().filter(|queue| queue.process == process);
    if own().next().is_none() && facts.calls == 0 && death.is_none_or(|it| it.tid.is_none()) {
        return None;
    }
    let look = death.and_then(failure::running);
    let subject = evidence.subject(process, look.and_then(|it| it.gpu_id));
    let signal = signal.map_or("a signal".into(), signal_name);
    let mut text = format!("{} died of {signal} at {}", subject.process(), evidence.when(time));
    let mut listed = Vec::new();
    let kernels = |ids: Vec<&usize>| Vec::from_iter(ids.into_iter().map(|&id| evidence.kernel(id)));
    match death {
        Some(death) => text += &(thread(death) + &queues(evidence, process, death, fate)),
        None => {
            text += ". The trace does not show its last moment.";
            listed.push(("Not seen to end", kernels(own().flat_map(|it| &it.in_flight).collect())));
        }
    }
    // Kernels go on retiring while a core is dumped.
    if death.is_none_or(|it| it.queues.iter().all(|look| look.pending == 0)) {
        listed.push((
            "Last retired",
            kernels(own().flat_map(|it| it.retired.iter().flatten()).collect()),
        ));
    }
    let functions = facts.unfinished.iter().map(|&id| evidence.function(id));
    listed.push(("Calls that never returned", functions.collect()));
    for (title, names) in listed.into_iter().filter(|it| !it.1.is_empty()) {
        text += &format!(
            " {title}: {}.",
            words::some_of(names.into_iter().map(String::from), MOST, "; ")
        );
    }
    Some(Finding {
        id: "crash",
        text,
        symbol: look.and_then(|it| it.symbol.clone()),
        frame: death.filter(|it| it.from_outside != Some(true)).and_then(failure::line).cloned(),
        stack: death.map(|it| it.frames.clone()).unwrap_or_default(),
        moment: Some(evidence.moment(time, 0)),
        subject,
        weight: DEATH,
        ..Finding::default()
    })
}

/// The end of the first sentence, and where the process was.
fn thread(death: &Death) -> String {
    let mut text = match (death.from_outside, death.address) {
        (Some(true), _) => ", which was sent to it from outside.".into(),
        (_, Some(address)) => format!(", on the address {address}."),
        _ => ".".into(),
    };
    let Some(tid) = death.tid else { return text };
    let (own, innermost) = (frames::line(&death.frames), death.frames.first());
    // abort() and raise() say nothing of who called them.
    let native = death.frames.iter().take_while(|it| it.kind != FrameKind::Python);
    let inner = native.enumerate().find(|it| !frames::is_of_system(it.1));
    let inner =
        inner.or(innermost.filter(|_| death.address.is_some() || own.is_none()).map(|it| (0, it)));
    let places = own.map(|place| &death.frames[place]).into_iter();
    let places = places.chain(inner.filter(|it| own.is_none_or(|own| it.0 < own)).map(|it| it.1));
    text += &match &*Vec::from_iter(places.map(words::line)).join(", inside ") {
        "" => format!(" The stack of thread {tid} could not be read."),
        places => format!(" Thread {tid} was in {places}."),
    };
    text + &main_thread(death)
}

pub fn main_thread(death: &Death) -> String {
    let line = frames::line(&death.main_frames).map(|place| words::line(&death.main_frames[place]));
    line.map(|line| format!(" The main thread was in {line}.")).unwrap_or_default()
}

fn queues(evidence: &Evidence, process: usize, death: &Death, fate: &Fate) -> String {
    let (exact, stale): (Vec<_>, Vec<_>) = death.queues.iter().partition(|it| it.at_signal);
    let in_flight = |looks: &[&LastLook]| {
        let busy =
            looks.iter().filter(|it| !matches!(it.head, HeadState::Idle | HeadState::Barrier));
        let describe = |look: &&LastLook| {
            let mut text = running::described(evidence, process, look);
            text.extend(look.gpu_id.map(|id| format!(", on GPU {id}")));
            let behind = Some(look.pending.saturating_sub(1)).filter(|&count| count > 0);
            text.extend(
                behind.map(|it| format!(", with {} behind it", counted(it, "packet", "packets"))),
            );
            text
        };
        Some(words::some_of(busy.map(describe), MOST, "; ")).filter(|it| !it.is_empty())
    };
    let known = |looks: &[_]| counted(looks.len() as u64, "known queue", "known queues");
    let mut text = match in_flight(&exact) {
        Some(kernels) => format!(" Kernels in flight as the signal came: {kernels}."),
        None if !exact.is_empty() => {
            format!(" No kernel was running on its {} as the signal came.", known(&exact))
        }
        None if stale.is_empty() => " None of its queues was known.".into(),
        None => String::new(),
    };
    if let Some(seen_ns) = stale.iter().map(|it| it.time_ns).min() {
        let end_ns =
            fate.exit.as_ref().filter(|_| exact.is_empty()).map_or(death.time_ns, |it| it.time_ns);
        text += &format!(
            " The last look at {} was {} before its end, so what ran there as it died is not known. {}.",
            if exact.is_empty() {
                "its queues".into()
            } else {
                format!("{} of its queues", stale.len())
            },
            duration(end_ns.saturating_sub(seen_ns)),
            in_flight(&stale)
                .map_or("No kernel ran then".into(), |it| format!("In flight then: {it}")),
        );
    }
    text
}
