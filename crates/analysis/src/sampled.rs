//! Sampled kernel time by process, for the statistics of an export.

use hsatrace_trace::{Owner, Record};

use crate::{Analysis, Basis, Selection, tally::Tally};

/// Joins one file's queue samples to its kernels as a report does, and does nothing else.
pub struct SampledTimes(Analysis);

/// A kernel on one queue.
pub struct SampledKernel {
    /// Its process.
    pub owner: Owner,
    /// Its demangled name, if it has one.
    pub kernel: Option<String>,
    /// How often it ran.
    pub dispatches: u64,
    /// How long it headed its queue.
    pub time_ns: u64,
}

impl SampledTimes {
    /// Counts only the selected time.
    pub fn new(selection: Selection) -> Self {
        let mut analysis = Analysis::new(selection);
        analysis.shared.spill.off = true;
        Self(analysis)
    }

    /// Takes the next record.
    pub fn push(&mut self, record: &Record) {
        use Record::{Barrier, Dispatch, QueueSample, Session};
        if matches!(record, Session(_) | Dispatch(_) | Barrier(_) | QueueSample(_)) {
            self.0.push(record);
        }
    }

    /// The kernels of each process for which samples are the better evidence.
    pub fn finish(self) -> Vec<SampledKernel> {
        let Analysis { mut shared, context, mut queues, .. } = self.0;
        queues.finish(&mut shared);
        let mut totals = vec![Tally::default(); context.processes.len()];
        for site in queues.sites.iter() {
            totals[queues.queues[site.queue].process] += site.tally;
        }
        let kernels = queues.sites.iter().filter_map(|site| {
            let process = queues.queues[site.queue].process;
            let ran = site.tally.dispatches > 0 || site.tally.samples > 0.0;
            (ran && totals[process].basis() == Some(Basis::Sampled)).then(|| SampledKernel {
                owner: context.processes[process].owner,
                kernel: queues.kernels.names[site.kernel].kernel.clone(),
                dispatches: site.tally.dispatches,
                time_ns: site.tally.sampled_ns as u64,
            })
        });
        kernels.collect()
    }
}
