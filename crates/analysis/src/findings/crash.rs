//! A process that a signal killed: where its thread was, and what its GPUs were running.

use hsatrace_trace::{
    Death, FrameKind, LastLook,
    text::{counted, duration, signal_name},
};

use super::{DEATH, Evidence, Finding, KILLED, MOST, running};
use crate::{collect::fates::Fate, failure, frames, words};

const SLOW_HANDLER_NS: u64 = 1_000_000;

pub fn crash(evidence: &Evidence, process: usize, fate: &Fate) -> Option<Finding> {
    let ((time, signal), death) = (fate.killed()?, fate.death.as_deref());
    let facts = &evidence.analysis.context.processes[process];
    let own = || evidence.analysis.queues.queues.iter().filter(|queue| queue.process == process);
    if own().next().is_none() && facts.calls == 0 && death.is_none_or(|it| it.tid.is_none()) {
        return None;
    }
    let look = death.and_then(failure::running);
    let subject = evidence.subject(process, look.and_then(|it| it.gpu_id));
    let name = signal.map_or("a signal".into(), signal_name);
    let mut text = format!("{} died of {name} at {}", subject.process(), evidence.when(time));
    text += &death.map_or(". The trace does not show its last moment.".into(), thread);
    text += &last_work(evidence, process, fate);
    let is_own_doing = signal.is_none_or(failure::is_crash)
        && death.is_none_or(|it| it.from_outside != Some(true));
    Some(Finding {
        id: "crash",
        text,
        symbol: look.and_then(|it| it.symbol.clone()),
        frame: death.and_then(failure::line).cloned(),
        stack: death.map(|it| it.frames.clone()).unwrap_or_default(),
        moment: Some(evidence.moment(time, 0)),
        subject,
        weight: if is_own_doing { DEATH } else { KILLED },
        ..Finding::default()
    })
}

/// What a killed process's queues and threads were last seen at.
pub fn last_work(evidence: &Evidence, process: usize, fate: &Fate) -> String {
    let (facts, death) = (&evidence.analysis.context.processes[process], fate.death.as_deref());
    let own = || evidence.analysis.queues.queues.iter().filter(|queue| queue.process == process);
    let (mut text, mut listed) = (String::new(), Vec::new());
    let kernels = |ids: Vec<&usize>| Vec::from_iter(ids.into_iter().map(|&id| evidence.kernel(id)));
    match death {
        Some(death) => text = queues(evidence, process, death),
        None => {
            listed.push(("Not seen to end", kernels(own().flat_map(|it| &it.in_flight).collect())));
        }
    }
    // Kernels go on retiring while a core is dumped.
    if death.is_none_or(|it| it.queues.iter().all(|look| look.pending == 0)) {
        listed.push((
            "Last seen to end",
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
    text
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
    let slow = death.handler_ns.filter(|&ns| ns > SLOW_HANDLER_NS).map(duration);
    text.extend(
        slow.map(|time| format!(" Its handler then ran for {time}, while the GPU went on.")),
    );
    text + &main_thread(death)
}

pub fn main_thread(death: &Death) -> String {
    let line = failure::main_line(death).map(words::line);
    line.map(|line| format!(" The main thread was in {line}.")).unwrap_or_default()
}

fn queues(evidence: &Evidence, process: usize, death: &Death) -> String {
    let (exact, stale): (Vec<_>, Vec<_>) = death.queues.iter().partition(|it| it.at_signal);
    let in_flight = |looks: &[&LastLook]| {
        let busy = looks.iter().filter(|it| failure::may_run_kernel(it));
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
        Some(kernels) => format!(" Kernels in flight as it died: {kernels}."),
        None if !exact.is_empty() => {
            format!(" No kernel was running on its {} as it died.", known(&exact))
        }
        None if stale.is_empty() => " None of its queues was known.".into(),
        None => String::new(),
    };
    if let Some(seen_ns) =
        stale.iter().map(|it| it.time_ns).max_by_key(|ns| ns.abs_diff(death.time_ns))
    {
        // Polls go on while a core is dumped.
        let side = if seen_ns > death.time_ns { "after the signal" } else { "before its end" };
        text += &format!(
            " The last look at {} was {} {side}, so what ran there as it died is not known. {}.",
            if exact.is_empty() {
                "its queues".into()
            } else {
                format!("{} of its queues", stale.len())
            },
            duration(seen_ns.abs_diff(death.time_ns)),
            in_flight(&stale)
                .map_or("No kernel ran then".into(), |it| format!("In flight then: {it}")),
        );
    }
    text
}
