//! The report's estimates of kernel time, for an export to draw.

use std::io;

use hsatrace_trace::{Owner, Record};

use crate::{Analysis, Selection, report::shares, timeline};

/// Estimates one file's kernels as a report does, and takes no other records.
pub struct Estimator(Analysis);

/// What an [`Estimator`] found.
#[derive(Default)]
pub struct Estimates {
    /// Those that have an estimate.
    pub kernels: Vec<KernelEstimate>,
    /// Whether a report would give no share for some of them.
    pub is_thin: bool,
}

/// The dispatches of one kernel, on one queue, that have a window and no stamps.
pub struct KernelEstimate {
    /// Their process.
    pub owner: Owner,
    /// Their queue.
    pub queue: u64,
    /// The kernel's symbol, if it has one.
    pub symbol: Option<String>,
    /// How many there are.
    pub dispatches: u64,
    /// How long they ran.
    pub time_ns: f64,
    /// The time between the first and the last of each run of samples that saw one.
    pub certain_ns: f64,
}

impl Estimator {
    /// Counts only the selected time.
    pub fn new(selection: Selection) -> Self {
        Self(Analysis::new(selection))
    }

    /// Takes the next record.
    #[inline]
    pub fn push(&mut self, record: &Record) {
        use Record::{Barrier, Coverage, Dispatch, End, Exit, Loss, QueueSample, Session};
        if let Session(_) | End(_) | Exit(_) | Coverage(_) | Loss(_) | Dispatch(_) | Barrier(_)
        | QueueSample(_) = record
        {
            self.0.push(record);
        }
    }

    /// It fails only if the temporary file did.
    pub fn finish(self) -> io::Result<Estimates> {
        let mut analysis = self.0;
        analysis.end_records();
        let estimates = timeline::estimate(&mut analysis)?;
        let Analysis { context, queues, .. } = &analysis;
        let sites = queues
            .sites
            .iter()
            .zip(estimates)
            .filter(|(site, _)| site.tally.estimated > 0 || site.tally.estimated_ns > 0.0);
        let kernels = sites.map(|(site, estimate)| KernelEstimate {
            owner: context.processes[queues.queues[site.queue].process].owner,
            queue: queues.queues[site.queue].id,
            symbol: queues.kernels.names[site.kernel].symbol.clone(),
            dispatches: site.bounds.windows,
            time_ns: site.tally.estimated_ns,
            certain_ns: estimate.certain_ns,
        });
        Ok(Estimates {
            kernels: kernels.collect(),
            is_thin: shares::fill(&mut analysis.kernel_rows()) > 0,
        })
    }
}
