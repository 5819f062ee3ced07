//! Chrome's trace events in Kineto's dialect, for Holistic Trace Analysis and TraceLens.

mod collectives;
mod events;

use std::{
    io::{self, Write},
    path::Path,
};

use events::{File, ProcessWriter};
use hsatrace_trace::AgentType;
use rustc_hash::FxHashSet;
use serde_json::json;

use super::{
    Request, create,
    line::Line,
    subjects::{Subject, Subjects},
    timeline::{self, Order, Timeline},
};
use crate::error::Result;

/// Writes one file of all the processes.
pub fn chrome(request: Request<'_>, out: &mut dyn Write) -> Result<Vec<String>> {
    let (subjects, mut timeline) = timeline::load(request, Order::ProcessWithFlows)?;
    let members: Vec<_> = subjects.all.iter().filter(|subject| subject.events > 0).collect();
    let mut ranks = members.iter().filter(|s| !s.is_machine).map(|s| s.process.rank);
    let rank = ranks.next().flatten().filter(|&first| ranks.all(|rank| rank == Some(first)));
    let mut warnings = subjects.warnings();
    warnings.extend(subjects.clock_warning());
    write_file(out, &subjects, &members, rank, &warnings, &mut timeline)?;
    Ok(warnings)
}

/// Writes a file for each rank.
pub fn chrome_by_rank(request: Request<'_>, directory: &Path) -> Result<Vec<String>> {
    let (subjects, mut timeline) = timeline::load(request, Order::ProcessWithFlows)?;
    let mut warnings = subjects.warnings();
    let drawn = || subjects.all.iter().filter(|subject| subject.events > 0 && !subject.is_machine);
    let real_ranks: FxHashSet<_> = drawn().filter_map(|subject| subject.process.rank).collect();
    let mut spare_ranks = (0..).filter(|rank| !real_ranks.contains(rank));
    let mut written = FxHashSet::default();
    while let Some(first) = timeline.next_subject(&subjects) {
        if first.is_machine {
            while timeline.next(first)?.is_some() {}
            continue;
        }
        let members: Vec<_> = drawn().filter(|s| s.rank_leader == first.rank_leader).collect();
        let mut notes = subjects.notes(members.iter().copied());
        // Readers keep one file of each rank, so every file needs a rank that no other has.
        let rank = first.process.rank.filter(|&rank| written.insert(rank)).unwrap_or_else(|| {
            let spare = spare_ranks.next().unwrap_or(u32::MAX);
            let title = first.title(&subjects.traces[first.trace]);
            notes.push(format!("{title} has no rank of its own, and is written as rank {spare}"));
            warnings.extend(notes.last().cloned());
            spare
        });
        let mut out = create(&directory.join(format!("rank-{rank}.json")))?;
        write_file(&mut out, &subjects, &members, Some(rank), &notes, &mut timeline)?;
        out.flush()?;
    }
    warnings.extend(subjects.clock_warning());
    Ok(warnings)
}

/// Writes the slices of `members`, which are the timeline's next.
fn write_file(
    out: &mut dyn Write,
    subjects: &Subjects,
    members: &[&Subject],
    rank: Option<u32>,
    notes: &[String],
    timeline: &mut Timeline<'_>,
) -> io::Result<()> {
    let mut line = Line::default();
    line.raw("{\"schemaVersion\": 1,\n");
    if let Some(rank) = rank {
        // Holistic Trace Analysis looks for the rank with this very space.
        let world_size = members.iter().find_map(|subject| subject.process.world_size);
        line.number("\"distributedInfo\": {\"rank\": ", rank);
        line.known(", \"world_size\": ", world_size).raw("},\n");
    }
    let trace = members.first().map(|first| &subjects.traces[first.trace]);
    let agents = trace.iter().flat_map(|trace| trace.agents.values());
    let devices = agents.filter(|agent| agent.agent_type == AgentType::Gpu).map(|gpu| {
        let (name, memory, units) = (&gpu.product, gpu.vram_bytes, gpu.compute_units);
        json!({"id": gpu.node, "name": name, "totalGlobalMem": memory, "numSms": units})
    });
    line.json("\"deviceProperties\": ", &devices.collect::<Vec<_>>());
    line.known(",\n\"host_name\": ", trace.and_then(|trace| trace.session.host.as_ref()));
    line.known(",\n\"baseTimeNanoseconds\": ", subjects.epoch_ns());
    line.json(",\n\"hsatraceNotes\": ", notes).raw(",\n\"traceEvents\": [");

    let processes = members.iter().filter(|subject| !subject.is_machine).count();
    let pids = members.iter().map(|subject| subject.unique_pid.into()).collect();
    let mut file = File::new(line, subjects, pids);
    for _ in members {
        let Some(subject) = timeline.next_subject(subjects) else { break };
        // A flow's id is its correlation, so two processes in a file must not share one.
        let correlation_base = if processes > 1 { (subject.number as u64) << 40 } else { 0 };
        let mut process = ProcessWriter::start(&mut file, subject, correlation_base);
        while let Some((slice, flows)) = timeline.next_with_flows(subject)? {
            process.add(&mut file, &slice, !flows.is_empty());
            file.line.send(out)?;
        }
    }
    file.line.raw("\n]}\n").send(out)
}
