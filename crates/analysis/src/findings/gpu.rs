//! Why a GPU is not computing: it communicates, or it waits for the host.

use hsatrace_trace::text::{count, counted, short_names};

use super::{Evidence, Finding};
use crate::{
    Basis,
    profile::Profile,
    timeline::occupancy::{GapSum, LONG_NS, Occupancy, Shares},
    words::{NAME_IN_SENTENCE, amount, if_sampled, share, time},
};

/// The shares of the time from which each is a finding.
const EXPOSED: f64 = 0.15;
const LONG_GAPS: f64 = 0.05;
const STALLS: f64 = 0.1;
const BRIEF_GAPS: f64 = 0.3;
/// Kernels that average less than this are short.
const SHORT_KERNEL_NS: f64 = 100_000.0;
/// Fewer dispatches than this show no habit.
const MIN_DISPATCHES: u64 = 30;
/// Samples show none in less than this many of the shortest stalls that they can resolve.
const MIN_SAMPLED_STALLS: f64 = 10.0;

pub fn all(evidence: &Evidence, profiles: &[Profile]) -> Vec<Finding> {
    let of_gpus = evidence.timeline.gpus.iter().flat_map(|gpu| {
        let (occupancy, lead) = (evidence.timeline.occupancy(gpu), &profiles[gpu.lead]);
        let is_known = occupancy.basis.is_some() && occupancy.whole.span_ns > 0.0;
        let findings = is_known.then(|| {
            [
                exposed(occupancy, lead),
                idle(evidence, occupancy, lead),
                launch_bound(occupancy, lead),
            ]
        });
        findings
            .into_iter()
            .flatten()
            .flatten()
            .map(|finding| Finding { subject: lead.subject, ..finding })
    });
    of_gpus.collect()
}

/// Such as `69% of the steady steps (sampled), 32.1 ms a step`.
fn of_the_time(ns: f64, occupancy: &Occupancy, lead: &Profile) -> String {
    let (share, sampled) = (share(ns, occupancy.usual().span_ns), if_sampled(occupancy.basis));
    match lead.steps {
        Some(pace) => {
            format!("{share} of the steady steps{sampled}, {} a step", time(ns / pace.steps))
        }
        None => format!("{share} of the time{sampled}"),
    }
}

fn exposed(occupancy: &Occupancy, lead: &Profile) -> Option<Finding> {
    let (ns, span) = (occupancy.usual().exposed_ns(), occupancy.usual().span_ns);
    let collective = lead.main_collective().filter(|_| ns >= EXPOSED * span)?;
    let text = format!(
        "{} runs collectives with nothing beside them for {}; the largest is {}. Overlap them with \
         compute, send fewer and larger ones, or give `report` every rank's trace to find a late one.",
        lead.subject.gpu(),
        of_the_time(ns, occupancy, lead),
        short_names(&[collective.shown()], NAME_IN_SENTENCE).concat(),
    );
    Some(Finding {
        id: "exposed-communication",
        text,
        cost_ns: Some(ns as u64),
        symbol: collective.symbol.clone(),
        weight: ns / span,
        ..Finding::default()
    })
}

fn idle(evidence: &Evidence, occupancy: &Occupancy, lead: &Profile) -> Option<Finding> {
    let (whole, usual) = (&occupancy.whole, occupancy.usual());
    let is_stalled = |of: &Shares| {
        of.long.ns >= LONG_GAPS * of.span_ns || of.stalled_ns() >= STALLS * of.span_ns
    };
    let at_least = |ns: u64| format!(" of {} ms or more", amount((ns as f64 / 1e5).round() / 10.0));
    let (gaps, size, usual_ns) = if !is_stalled(whole) && !is_stalled(usual) {
        runs_dry(occupancy).filter(|&mean_ns| mean_ns >= SHORT_KERNEL_NS)?;
        (whole.brief, " between kernels".into(), usual.brief.ns)
    } else if whole.long.ns >= whole.stalls.ns {
        (whole.long, at_least(LONG_NS.max(occupancy.stall_ns)), usual.long.ns)
    } else {
        let gaps = GapSum { count: whole.stalls.count + whole.long.count, ns: whole.stalled_ns() };
        (gaps, at_least(occupancy.stall_ns), usual.stalled_ns())
    };
    let mut text = format!(
        "{} waits for the host in {}{size}: {}, or {} of the time{}",
        lead.subject.gpu(),
        counted(gaps.count, "gap", "gaps"),
        time(gaps.ns),
        share(gaps.ns, whole.span_ns),
        if_sampled(occupancy.basis),
    );
    if lead.steps.is_some() {
        text += &format!(" and {} of the steady steps", share(usual_ns, usual.span_ns));
    }
    let longest = occupancy.longest.iter().map(|gap| {
        let place = evidence.place(gap.blame);
        format!("{} at {} {place}", time(gap.ns as f64), evidence.when(gap.start)).trim_end().into()
    });
    if !occupancy.longest.is_empty() {
        text += &format!(". The longest: {}", longest.collect::<Vec<String>>().join("; "));
    }
    text +=
        ". See what the host does then, such as loading data, compiling or saving a checkpoint.";
    let function = occupancy.longest.first().and_then(|gap| gap.blame.function);
    Some(Finding {
        id: "idle-gaps",
        text,
        cost_ns: Some(gaps.ns as u64),
        name: function.map(|id| evidence.function(id as usize).into()),
        moment: occupancy.longest.first().map(|gap| evidence.moment(gap.start, gap.ns)),
        weight: usual_ns / usual.span_ns,
        ..Finding::default()
    })
}

/// The mean time of a kernel, if the queues are often empty between them.
fn runs_dry(occupancy: &Occupancy) -> Option<f64> {
    let shares = occupancy.usual();
    let is_resolved = occupancy.basis == Some(Basis::Measured)
        || shares.span_ns >= MIN_SAMPLED_STALLS * occupancy.stall_ns as f64;
    let launching_ns = shares.span_ns - shares.stalled_ns();
    let is_dry = shares.brief.ns >= (BRIEF_GAPS * launching_ns).max(STALLS * shares.span_ns);
    (is_dry && is_resolved && shares.dispatches >= MIN_DISPATCHES)
        .then(|| shares.busy_ns / shares.dispatches as f64)
}

fn launch_bound(occupancy: &Occupancy, lead: &Profile) -> Option<Finding> {
    let shares = occupancy.usual();
    let mean_ns = runs_dry(occupancy).filter(|&mean_ns| mean_ns < SHORT_KERNEL_NS)?;
    let text = format!(
        "{} runs dry between short kernels for {}: {} dispatches average {}, with {} of waiting \
         for each. Launch them as a graph, fuse them, or give each more work.",
        lead.subject.gpu(),
        of_the_time(shares.brief.ns, occupancy, lead),
        count(shares.dispatches),
        time(mean_ns),
        time(shares.brief.ns / shares.dispatches as f64),
    );
    let (cost_ns, weight) = (Some(shares.brief.ns as u64), shares.brief.ns / shares.span_ns);
    Some(Finding { id: "launch-bound", text, cost_ns, weight, ..Finding::default() })
}
