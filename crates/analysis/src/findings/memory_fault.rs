//! A GPU's memory fault: the kernel that was running, the address, and what lies there.

use hsatrace_trace::{
    Access, Address, Frame, GpuFault, LastLook,
    text::{bytes, duration, signal_name},
};
use serde::Serialize;

use super::{DEATH, Evidence, Finding, GPU_FAULT, MOST, crash, running};
use crate::{
    collect::{
        fates::Fate,
        gaps::Need,
        memory::{Allocation, Freed, Origin},
    },
    failure::{self, SEEN_WITHIN_NS},
    words,
};

/// The driver gives only the start of the page.
const PAGE: u64 = 4096;
/// The runtime rounds an allocation up to this at most, so an overrun first faults within it.
const GRANULE: u64 = 2 << 20;
/// The lowest addresses are never mapped.
const NULL_BYTES: u64 = 1 << 20;

/// The fields are the JSON's, which the manual describes.
#[derive(Clone, Debug, Default, Serialize)]
pub struct FaultFacts {
    address: Option<Address>,
    access: Option<Access>,
    place: Option<Place>,
    buffer: Option<Address>,
    buffer_bytes: Option<u64>,
    grid: Option<[u32; 3]>,
    workgroup: Option<[u32; 3]>,
    launched: Option<Frame>,
    allocated: Option<Frame>,
    freed: Option<Frame>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Place {
    Live,
    PastEnd,
    Freed,
    Nothing,
}

struct Buffer<'a> {
    address: u64,
    allocation: Option<&'a Allocation>,
    freed: Option<&'a Freed>,
}

pub fn fault(evidence: &Evidence, process: usize, fate: &Fate) -> Option<Finding> {
    let (gpu_id, time) = fate.faulted()?;
    let suspects = suspects(evidence, process, fate, gpu_id, time);
    let only = if let Some([only]) = suspects.as_deref() { Some(only) } else { None };
    let subject = evidence.subject(process, gpu_id.or(only.and_then(|it| it.gpu_id)));
    let mut facts = FaultFacts {
        grid: only.and_then(|it| it.grid),
        workgroup: only.and_then(|it| it.workgroup),
        launched: only.and_then(|it| running::launcher(evidence, process, it)).cloned(),
        ..FaultFacts::default()
    };
    let (whose, gpu) = (subject.process(), subject.gpu().replacen("The", "a", 1));
    let mut text = format!("{whose} had a memory fault on {gpu} by {}", evidence.when(time));
    text.extend(fate.killed().map(|(killed_ns, signal)| {
        let later = Some(killed_ns.saturating_sub(time)).filter(|&ns| ns > SEEN_WITHIN_NS);
        let later = later.map(|ns| format!(" {} later", duration(ns))).unwrap_or_default();
        format!(", and died of {}{later}", signal.map_or("a signal".into(), signal_name))
    }));
    let exit = fate.exit.as_ref().filter(|it| it.code.is_some() && failure::is_failure(it));
    text.extend(exit.map(|it| format!(", and {}", failure::ending(it))));
    let has_died = fate.killed().is_some() || exit.is_some();
    let kernels = suspects.iter().flatten().map(|it| running::described(evidence, process, it));
    let kernels = words::some_of(kernels, MOST, "; ");
    text += &match suspects.as_deref() {
        None => ". Which kernel was running is not known.".into(),
        Some([]) => {
            ". No kernel was running on its known queues there, so it may have been a copy.".into()
        }
        Some([_]) => format!(". Running then: {kernels}."),
        Some(_) => format!(". Any of these may have caused it, as all were running: {kernels}."),
    };
    if suspects.is_none() && has_died {
        text += &crash::last_work(evidence, process, fate);
    }
    text += &match fate.fault {
        Some(fault) => address(evidence, process, GpuFault { time_ns: time, ..fault }, &mut facts),
        None => " `dmesg` has the address.".into(),
    };
    let death = fate.death.as_deref().filter(|it| it.from_outside != Some(true));
    if facts.launched.is_none() {
        text.extend(death.map(crash::main_thread));
    }
    if !evidence.analysis.stacks.has_calls {
        text += " `hsatrace record --stacks` gives the lines that launched, allocated and freed.";
    }
    Some(Finding {
        id: "gpu-event",
        name: Some("fault".into()),
        text,
        symbol: only.and_then(|it| it.symbol.clone()),
        frame: facts.launched.as_ref().or(death.and_then(failure::line_at_fault)).cloned(),
        fault: Some(Box::new(facts)),
        moment: Some(evidence.moment(time, 0)),
        subject,
        weight: if has_died { DEATH } else { GPU_FAULT },
        ..Finding::default()
    })
}

/// What may have been running on the GPU. The driver stops a process's queues at a fault, so any
/// later look shows that. `None` if there was none, or the queues moved on.
fn suspects(
    evidence: &Evidence,
    process: usize,
    fate: &Fate,
    gpu_id: Option<u32>,
    time: u64,
) -> Option<Vec<LastLook>> {
    let queues = &evidence.analysis.queues;
    let own = queues.queues.iter().enumerate().filter(|it| it.1.process == process);
    let own = Vec::from_iter(own.filter(|it| gpu_id.is_none() || it.1.gpu_id == gpu_id));
    let has_moved = own.iter().any(|(_, it)| {
        it.ended_ns > time.saturating_add(SEEN_WITHIN_NS)
            || it.unfinished.is_some_and(|it| it.sent_ns > time)
    });
    (!own.is_empty() && !has_moved && !queues.distrusted.contains(&process)).then_some(())?;
    if let Some(death) = &fate.death {
        let mut looks = death.queues.iter().filter(|it| gpu_id.is_none() || it.gpu_id == gpu_id);
        looks.all(|it| it.at_signal || it.time_ns >= time).then_some(())?;
        return Some(failure::suspects(death, gpu_id).cloned().collect());
    }
    let end_ns = fate.exit.as_ref().map_or(evidence.analysis.shared.clock.latest, |it| it.time_ns);
    let heads = own.iter().filter_map(|it| running::unfinished(evidence, it.0));
    let mut busy =
        own.iter().filter_map(|it| Some((it.1.unfinished?.index, it.1.progress))).peekable();
    let is_sampled = busy.peek().is_some()
        && busy.all(|(index, it)| it.head == Some(index) && it.sampled_ns >= time);
    (is_sampled || end_ns > time.saturating_add(SEEN_WITHIN_NS)).then(|| heads.collect())
}

/// Says what the GPU did, and what lies there.
fn address(evidence: &Evidence, process: usize, fault: GpuFault, facts: &mut FaultFacts) -> String {
    let (GpuFault { address: page, access, time_ns, .. }, analysis) = (fault, evidence.analysis);
    (facts.address, facts.access) = (Some(page), access);
    let mut text = match access {
        Some(Access::Read) => format!(" The GPU read from the page at {page}"),
        Some(Access::Write) => format!(" The GPU wrote to the page at {page}"),
        Some(Access::Execute) => format!(" The GPU ran code in the page at {page}"),
        Some(Access::Ecc) => return format!(" The hardware failed: ECC found an error at {page}."),
        _ => format!(" The GPU touched the page at {page}"),
    };
    let mut near = near(evidence, process, page.0, time_ns).into_iter();
    if let Some((place, buffer)) = near.next() {
        let line = |origin: Option<Origin>| evidence.line(origin?.path).cloned();
        (facts.place, facts.buffer) = (Some(place), Some(Address(buffer.address)));
        facts.buffer_bytes = buffer.allocation.map(|it| it.bytes);
        facts.allocated = buffer.allocation.and_then(|it| line(it.origin));
        facts.freed = buffer.freed.and_then(|it| line(it.origin));
        text += &format!(", which is {}.", buffer.told(evidence, place, page.0));
        text.extend(
            near.map(|(place, it)| format!(" It is also {}.", it.told(evidence, place, page.0))),
        );
        return text;
    }
    let owner = analysis.context.processes[process].owner;
    let has_gap =
        analysis.gaps.blind_for(owner, &[Need::Memory]).any(|it| it.0 > 0 && it.0 < time_ns);
    let has_allocations = analysis.memory.pools.iter().any(|pool| pool.process == process);
    let is_whole = has_allocations && !has_gap && analysis.memory.forgotten_ns < time_ns;
    facts.place = (page.0 < NULL_BYTES || is_whole).then_some(Place::Nothing);
    text + match page.0 {
        ..NULL_BYTES => ". Nothing is ever there: look for a null pointer.",
        _ if is_whole => {
            ". Nothing that was allocated during the trace is there, or ends just before."
        }
        _ => ". What is there is not known, since the trace lacks allocations.",
    }
}

/// The buffers that explain a fault, the likelier first.
fn near<'a>(
    evidence: &Evidence<'a>,
    process: usize,
    page: u64,
    time_ns: u64,
) -> Vec<(Place, Buffer<'a>)> {
    let memory = &evidence.analysis.memory;
    let is_below = |address: u64| address < page.saturating_add(PAGE);
    let end = |address: u64, allocation: &Allocation| address.saturating_add(allocation.bytes);
    let held = memory.held_at(process, time_ns).filter(|it| is_below(it.0));
    let held = held.max_by_key(|&(address, it)| (end(address, it), it.time_ns));
    let held = held.filter(|&(address, it)| end(address, it).saturating_add(GRANULE) > page);
    let is_live = held.is_some_and(|(address, it)| end(address, it) > page);
    let place = if is_live { Place::Live } else { Place::PastEnd };
    let live =
        held.map(|(address, it)| (place, Buffer { address, allocation: Some(it), freed: None }));

    let holds = |it: &&Freed| match &it.allocation {
        Some(allocation) => end(it.address, allocation) > page,
        None => it.address >= page,
    };
    let frees =
        memory.freed.iter().rev().filter(|it| it.process == process && it.time_ns <= time_ns);
    let freed = frees.filter(|it| is_below(it.address) && !is_live).find(holds);
    let is_overrun_likelier =
        held.zip(freed).is_some_and(|((_, it), freed)| it.time_ns > freed.time_ns);
    let freed = freed.map(|it| {
        (
            Place::Freed,
            Buffer { address: it.address, allocation: it.allocation.as_ref(), freed: Some(it) },
        )
    });
    (if is_overrun_likelier { [live, freed] } else { [freed, live] })
        .into_iter()
        .flatten()
        .collect()
}

impl Buffer<'_> {
    fn told(&self, evidence: &Evidence, place: Place, page: u64) -> String {
        let size = self.allocation.map_or(0, |it| it.bytes);
        let position = match (place, page.saturating_sub(self.address)) {
            (Place::PastEnd, offset) if offset <= size => "just past the end of".into(),
            (Place::PastEnd, offset) => format!("{} past the end of", bytes(offset - size)),
            (_, 0) => "at the start of".into(),
            (_, offset) => format!("{} into", bytes(offset)),
        };
        let state = if place == Place::Freed { "freed" } else { "live" };
        let of_size =
            self.allocation.map(|it| format!(" of {}", bytes(it.bytes))).unwrap_or_default();
        let event = |verb, time_ns, origin: Option<Origin>| {
            let line = origin.and_then(|it| evidence.line(it.path));
            let line = line.map(|it| format!(" in {}", words::line(it))).unwrap_or_default();
            match evidence.analysis.shared.clock.is_before_start(time_ns) {
                true => format!("{verb} before the trace"),
                false => format!("{verb} at {}{line}", evidence.when(time_ns)),
            }
        };
        let (time_ns, origin) = self.allocation.map_or((0, None), |it| (it.time_ns, it.origin));
        let freed = self.freed.map(|it| format!(" and {}", event("freed", it.time_ns, it.origin)));
        format!(
            "{position} a {state} buffer{of_size} at {}, {}{}",
            Address(self.address),
            event("allocated", time_ns, origin),
            freed.unwrap_or_default()
        )
    }
}
