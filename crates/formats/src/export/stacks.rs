//! The report's flame graph, for the formats that hold time by stack.

use std::time::SystemTime;

use hsatrace_analysis::{
    Analysis, Basis,
    flame::{Flame, Leaf},
    report::Report,
};
use hsatrace_trace::{
    Record,
    text::{duration, lost},
};

use super::Request;
use crate::error::Result;

pub(super) struct Stacks {
    pub flame: Flame,
    /// When the earliest trace began, and how long the longest is.
    pub start: Option<SystemTime>,
    pub duration_ns: u64,
    pub warnings: Vec<String>,
}

pub(super) fn read(request: Request<'_>) -> Result<Stacks> {
    let (mut starts, mut failure) = (Vec::new(), Ok(()));
    let parts = request.inputs.map(|records| -> Result<_> {
        let mut analysis = Analysis::new(request.window);
        for record in records? {
            let record = record?;
            if let Record::Session(session) = &record {
                starts
                    .extend(session.start_time.iter().flat_map(|it| humantime::parse_rfc3339(it)));
            }
            analysis.push(&record);
        }
        Ok(analysis.finish()?)
    });
    let report = Report::new(parts.map_while(|part| part.map_err(|it| failure = Err(it)).ok()));
    failure?;
    let from = std::time::Duration::from_nanos(request.window.from_ns.unwrap_or(0));
    let start = starts.into_iter().min().and_then(|start| start.checked_add(from));
    let (warnings, Report { flame, duration_ns, .. }) = (warnings(&report), report);
    Ok(Stacks { flame, start, duration_ns, warnings })
}

fn warnings(Report { flame, lost: losses, complete, .. }: &Report) -> Vec<String> {
    let any = |holds: fn(&Leaf) -> bool| flame.leaves().iter().any(holds);
    let has_time = any(|it| it.time_ns >= 1.0);
    let left_out = format!(
        "{} is left out, past the limit on distinct stacks",
        duration(flame.left_out_ns as u64)
    );
    let remarks = [
        (
            !has_time,
            "there is no GPU time or idle time to export: the trace has none, or none between --from and --to",
        ),
        (
            has_time && !any(|it| it.path.is_some()),
            "the trace has no stacks, so only kernels are named: make one with `hsatrace profile`",
        ),
        (
            any(|it| it.basis == Some(Basis::Sampled)),
            "some times are sampled, and so are estimates",
        ),
        (
            has_time && any(|it| it.basis.is_none()),
            "some kernels were neither measured nor sampled, and have no time",
        ),
        (flame.left_out_ns > 0.0, &left_out),
        (!complete, "the trace was cut short"),
    ];
    let losses = losses
        .iter()
        .map(|it| format!("the trace lacks {}: {}", lost(&it.what, it.count), it.cause));
    remarks.into_iter().filter(|it| it.0).map(|it| it.1.into()).chain(losses).collect()
}
