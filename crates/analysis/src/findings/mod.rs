//! Findings. Each names a cause, its cost, the evidence and what to try. A healthy run has none.

mod faults;
mod gpu;
mod growth;
mod loops;
mod ranks;

use std::fmt::{self, Write};

use hsatrace_trace::text::{counted, duration, short_names};
pub use ranks::stragglers;
use serde::Serialize;

use crate::{
    Analysis,
    profile::Profile,
    registry::merged,
    timeline::{Timeline, occupancy::Blame},
    words::{NAME_IN_SENTENCE, paragraph},
};

/// Something that the user should know.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Finding {
    /// Its kind, such as `idle-gaps`.
    pub id: &'static str,
    /// For people.
    pub text: String,
    /// The time that it cost, if that can be told.
    pub cost_ns: Option<u64>,
    /// The kernel that it is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub symbol: Option<String>,
    /// The function, event or library that it is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Whom it is about.
    #[serde(flatten)]
    pub subject: Subject,
    /// Where to look for it: a time from the trace's start, and a length.
    #[serde(skip)]
    pub(crate) moment: Option<(u64, u64)>,
    /// Its place in the list. For a cost, that is its share of the steady time.
    #[serde(skip)]
    pub(crate) weight: f64,
}

/// A process, a GPU, or both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[expect(missing_docs, reason = "the fields are those of the records")]
pub struct Subject {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_id: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_index: Option<u32>,
}

impl Subject {
    /// Starts a sentence.
    pub(crate) fn process(&self) -> String {
        match (self.rank, self.pid) {
            (Some(rank), Some(pid)) => format!("Rank {rank} (pid {pid})"),
            (_, pid) => format!("Process {}", pid.unwrap_or_default()),
        }
    }

    /// Starts a sentence.
    fn gpu(&self) -> String {
        let gpu = self.gpu_id.map_or("The GPU".into(), |id| format!("GPU {id}"));
        match (self.gpu_index, self.rank) {
            (Some(index), Some(rank)) => format!("{gpu} (index {index}, rank {rank})"),
            (Some(index), None) => format!("{gpu} (index {index})"),
            (None, Some(rank)) => format!("{gpu} (rank {rank})"),
            (None, None) => gpu,
        }
    }
}

/// Weights above any share of the time: faults come first, and a straggler before its symptoms.
const CRASH: f64 = 5.0;
const GPU_FAULT: f64 = 4.0;
const HANG: f64 = 3.0;
const STRAGGLER: f64 = 2.0;

/// All that is known of one file.
pub struct Evidence<'a> {
    pub analysis: &'a Analysis,
    pub timeline: &'a Timeline,
    short_names: Vec<String>,
}

impl<'a> Evidence<'a> {
    pub fn new(analysis: &'a Analysis, timeline: &'a Timeline) -> Self {
        let names: Vec<_> = analysis.queues.kernels.names.iter().map(|name| name.shown()).collect();
        Self { analysis, timeline, short_names: short_names(&names, NAME_IN_SENTENCE) }
    }

    pub fn kernel(&self, id: usize) -> &str {
        &self.short_names[id]
    }

    fn function(&self, id: usize) -> &str {
        &self.analysis.calls.functions[id].row.name
    }

    pub fn subject(&self, process: usize, gpu_id: Option<u32>) -> Subject {
        let row = &self.analysis.context.processes[process].row;
        let gpu_index = self.analysis.context.gpu(gpu_id).and_then(|gpu| gpu.1);
        Subject { rank: row.rank, pid: Some(row.pid), gpu_id, gpu_index }
    }

    /// Such as `in hipMalloc within "load"`, or nothing.
    pub fn place(&self, Blame { function, marker }: Blame) -> String {
        let function = function.map(|id| self.function(id as usize));
        match (function, marker.map(|id| &self.analysis.markers.families[id as usize].row.text)) {
            (Some(function), Some(marker)) => format!("in {function} within \"{marker}\""),
            (Some(function), None) => format!("in {function}"),
            (None, Some(marker)) => format!("in the marker \"{marker}\""),
            (None, None) => String::new(),
        }
    }

    fn moment(&self, time: u64, ns: u64) -> (u64, u64) {
        (self.analysis.shared.clock.offset(time), ns)
    }

    /// A time as `--from` takes it.
    fn when(&self, time: u64) -> String {
        format!("{:.3} s", self.analysis.shared.clock.offset(time) as f64 / 1e9)
    }
}

pub fn of_file(evidence: &Evidence, profiles: &[Profile]) -> Vec<Finding> {
    let mut findings = faults::all(evidence);
    let hangs = findings.iter().filter(|finding| finding.id == "hang");
    let hung: Vec<_> = hangs.map(|finding| finding.subject.gpu_id).collect();
    // How a hung GPU's time divides says nothing of the job's speed.
    let shares = gpu::all(evidence, profiles).into_iter();
    findings.extend(shares.filter(|finding| !hung.contains(&finding.subject.gpu_id)));
    findings.extend(loops::all(evidence));
    findings.extend(growth::all(evidence));
    findings
}

/// Puts the gravest first. What holds for many ranks is said once, of the worst.
pub fn ranked(mut findings: Vec<Finding>) -> Vec<Finding> {
    findings.sort_by(|a, b| b.weight.total_cmp(&a.weight));
    let key = |(place, finding, _): &(usize, Finding, u64)| {
        let stands_alone =
            ["crash", "failed-calls", "straggler", "unknown-result"].contains(&finding.id);
        // Ranks that hang in different kernels are the clue to why.
        let kernel = finding.symbol.clone().filter(|_| finding.id == "hang");
        (finding.id, finding.name.clone().or(kernel), stands_alone.then_some(*place))
    };
    let findings = findings.into_iter().enumerate().map(|(place, finding)| (place, finding, 0));
    let findings = merged(findings, key, |worst, _| worst.2 += 1).into_iter();
    let told = findings.map(|(_, mut finding, others)| {
        if others > 0 {
            let others = counted(others, "other process or GPU", "other processes or GPUs");
            finding.text += &format!(" This also holds for {others}.");
        }
        finding
    });
    told.collect()
}

pub fn write_findings(out: &mut impl Write, findings: &[Finding]) -> fmt::Result {
    writeln!(out, "\n{}", if findings.is_empty() { "No findings." } else { "Findings" })?;
    for (number, Finding { id, text, cost_ns, .. }) in (1..).zip(findings) {
        let cost = cost_ns.map(|ns| format!(" ({})", duration(ns))).unwrap_or_default();
        writeln!(out, "{number:>2}. {id}{cost}")?;
        paragraph(out, "    ", text)?;
    }
    Ok(())
}
