//! Reports and diffs of made-up traces, whose right values are known.

mod changes;
mod faults;
mod figures;
mod hostile;

use hsatrace_analysis::{
    Analysis, Finding, Part, Selection,
    report::Report,
    synthetic::{Fault, Job, View},
};
use hsatrace_trace::Record;

const VIEWS: [View; 3] = [View::Measured, View::Probed, View::Polled];
const STEPS: u64 = 150;

fn job(view: View, fault: Option<Fault>) -> Job {
    Job { view, fault, ..Job::default() }
}

fn selected(records: impl IntoIterator<Item = Record>, selection: Selection) -> Part {
    let mut analysis = Analysis::new(selection);
    records.into_iter().for_each(|record| analysis.push(&record));
    analysis.finish().expect("a temporary file")
}

fn part(records: impl IntoIterator<Item = Record>) -> Part {
    selected(records, Selection::default())
}

fn report(records: impl IntoIterator<Item = Record>) -> Report {
    Report::new([part(records)])
}

fn ids(findings: &[Finding]) -> Vec<&str> {
    findings.iter().map(|finding| finding.id).collect()
}

#[track_caller]
fn assert_near(value: Option<f64>, expected: f64, tolerance: f64) {
    assert!(
        value.is_some_and(|value| (value - expected).abs() <= tolerance),
        "{value:?} is not {expected}"
    );
}

fn ms(ns: Option<u64>) -> Option<f64> {
    ns.map(|ns| ns as f64 / 1e6)
}
