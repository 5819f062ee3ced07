//! Findings. Each names a cause, its cost, the evidence and what to try. A healthy run has none.

mod faults;
mod gpu;
mod growth;
mod idle;
mod loops;
mod mismatch;
mod stragglers;

use std::fmt::{self, Write};

use hsatrace_trace::{
    Frame,
    text::{counted, duration},
};
use serde::Serialize;

use crate::{
    evidence::{Evidence, Subject},
    profile::Profile,
    ranks::{Group, Member},
    registry::merged,
    words::paragraph,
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
    /// The line of the program that is most to blame.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frame: Option<Frame>,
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

/// Weights above any share of the time: faults come first, and a straggler before its symptoms.
const CRASH: f64 = 5.0;
const GPU_FAULT: f64 = 4.0;
const MISMATCH: f64 = 3.5;
const HANG: f64 = 3.0;
const STRAGGLER: f64 = 2.0;

pub fn of_file(evidence: &Evidence, profiles: &[Profile]) -> Vec<Finding> {
    let mut findings = faults::all(evidence);
    let hangs = findings.iter().filter(|finding| finding.id == "hang");
    let hung: Vec<_> = hangs.map(|finding| finding.subject.gpu_id).collect();
    // How a hung GPU's time divides says nothing of the job's speed.
    let (shares, loops) = (gpu::all(evidence, profiles).into_iter(), loops::all(evidence));
    // A copy in every step is the same time, and has a name.
    let is_told = |finding: &Finding| {
        let is_its =
            |it: &Finding| it.id == "copy-in-loop" && it.subject.pid == finding.subject.pid;
        finding.id == "exposed-copies" && loops.iter().any(is_its)
    };
    findings.extend(shares.filter(|it| !hung.contains(&it.subject.gpu_id) && !is_told(it)));
    findings.extend(loops);
    findings.extend(growth::all(evidence));
    findings
}

/// What only the ranks together show.
pub fn of_ranks(members: &[Member]) -> Vec<Finding> {
    let groups = Group::all(members);
    [mismatch::mismatches(&groups), stragglers::stragglers(&groups)].concat()
}

/// Ends each `exposed-communication` with the advice that fits what is known of the ranks.
pub fn advise(findings: &mut [Finding], has_all_ranks: bool) {
    let advice = match findings.iter().any(|it| it.id == "straggler" && it.weight >= STRAGGLER) {
        true => " Deal with the straggler first: the wait for it is a part of this.",
        false if has_all_ranks => " Overlap them with compute, or send fewer and larger ones.",
        false => {
            " Overlap them with compute, send fewer and larger ones, or give `report` every rank's trace to find a late one."
        }
    };
    for finding in findings.iter_mut().filter(|it| it.id == "exposed-communication") {
        finding.text += advice;
    }
}

/// Puts the gravest first. What holds for many ranks is said once, of the worst.
pub fn ranked(mut findings: Vec<Finding>) -> Vec<Finding> {
    findings.sort_by(|a, b| b.weight.total_cmp(&a.weight));
    let key = |(place, finding, _): &(usize, Finding, u64)| {
        let stands_alone =
            ["collective-mismatch", "crash", "failed-calls", "straggler", "unknown-result"]
                .contains(&finding.id);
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
