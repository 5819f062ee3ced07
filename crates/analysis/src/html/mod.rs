//! The report as one HTML page that needs nothing else.
//!
//! A [`Page`] sees the same records as the analysis. It keeps only what a [`Report`] lacks: spans
//! for the timeline, and their stacks. The scripts in `web/` draw them.

mod document;
mod flame;
mod lanes;
mod spans;
mod timeline;

use std::{
    collections::BTreeSet,
    io::{self, Write},
};

use hsatrace_trace::{Record, text::short_names};
use serde_json::json;

use self::{flame::Stacks, timeline::Timeline};
use crate::{
    Selection,
    collect::kernels::Kernels,
    report::{Report, tables},
};

/// The width of a kernel's name in a table, or on a slice.
const SHORT_NAME: usize = 72;

/// Gathers a page from the records of one or more files, in bounded memory.
pub struct Page {
    selection: Selection,
    kernels: Kernels,
    timeline: Timeline,
    stacks: Stacks,
}

impl Page {
    /// A page of the selected time.
    pub fn new(selection: Selection) -> Self {
        let (kernels, timeline, stacks) = Default::default();
        Self { selection, kernels, timeline, stacks }
    }

    /// The records that follow are those of this file.
    pub fn begin_file(&mut self, name: &str) {
        self.stacks.begin_file();
        self.timeline.begin_file(name, self.selection);
    }

    /// Takes the next record.
    pub fn push(&mut self, record: &Record) {
        match record {
            Record::Dispatch(dispatch) => {
                self.timeline.dispatch(dispatch, self.kernels.id(dispatch.kernel.as_ref()))
            }
            Record::Call(call) => {
                self.timeline.call(call, self.stacks.path(call.owner, call.stack))
            }
            Record::Stack(stack) => self.stacks.add(stack),
            Record::LaunchSample(sample) => {
                self.timeline.launch(sample, self.stacks.path(sample.owner, Some(sample.stack)))
            }
            Record::IdleSample(sample) => {
                let path = self.stacks.path(sample.owner, sample.stack);
                self.timeline.idle(sample, &self.stacks.line(path), path)
            }
            other => self.timeline.take(other),
        }
    }

    /// Writes the page, given the report of the same records.
    pub fn write(self, report: &Report, out: &mut dyn Write) -> io::Result<()> {
        let (mut timeline, spans) = self.timeline.finish();
        // The report has left out the ranks that were only inherited.
        let ranks: BTreeSet<_> = report.processes.iter().map(|row| (row.pid, row.rank)).collect();
        for group in timeline.groups.iter_mut() {
            group.rank =
                group.rank.filter(|_| ranks.contains(&(group.pid.unwrap_or(0), group.rank)));
        }
        let names: Vec<_> = self.kernels.names.iter().map(|name| name.shown()).collect();
        let kernels = self.kernels.names.iter().zip(short_names(&names, SHORT_NAME));
        let kernels = kernels.map(|(name, short)| {
            json!({
                "symbol": name.symbol,
                "name": name.shown(),
                "short": short,
                "communication": name.communication,
            })
        });
        let data = Data {
            version: env!("CARGO_PKG_VERSION"),
            report,
            moments: report.findings.iter().map(|finding| finding.moment).collect(),
            steps: tables::steps(&report.steps),
            runtime_waits: tables::runtime_waits(&report.calls),
            kernels: kernels.collect(),
            timeline,
            about_sites: tables::about_sites(report),
            flame: self.stacks.data(&report.flame, &self.kernels),
        };
        document::write(out, &report.text(15).to_string(), &data, &spans)
    }
}

/// `Data` in `web/types.d.ts`.
#[derive(serde::Serialize)]
struct Data<'a> {
    version: &'static str,
    report: &'a Report,
    moments: Vec<Option<(u64, u64)>>,
    steps: Option<String>,
    runtime_waits: Option<String>,
    kernels: Vec<serde_json::Value>,
    timeline: lanes::Legend,
    about_sites: Option<String>,
    flame: serde_json::Value,
}
