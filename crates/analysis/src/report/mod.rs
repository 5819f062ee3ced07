//! The report: a value that is JSON as it stands, and text through [`Report::text`].

pub(crate) mod tables;
pub(crate) mod text;

use std::{cmp::Reverse, mem};

use serde::Serialize;

pub use crate::rows::*;
use crate::{Basis, Finding, findings, profile::Profile, registry::merged, tally::percent};

/// Shares of kernel time are given only if the untimed kernels have at most this many of the
/// dispatches.
const UNTIMED: f64 = 0.1;

/// Where a job's time went. Each table is in order, largest first.
#[derive(Debug, Default, Serialize)]
#[expect(missing_docs, reason = "the fields are the JSON's, which the manual describes")]
pub struct Report {
    pub duration_ns: u64,
    pub complete: bool,
    pub findings: Vec<Finding>,
    pub gpus: Vec<GpuRow>,
    pub steps: Steps,
    pub processes: Vec<ProcessRow>,
    pub kernels: Vec<KernelRow>,
    pub calls: Vec<CallRow>,
    pub markers: Vec<MarkerRow>,
    pub copies: Vec<CopyRow>,
    pub memory: Vec<MemoryRow>,
    pub collectives: Vec<CollectiveRow>,
    pub lost: Vec<LossRow>,
    pub not_watched: Vec<UnwatchedRow>,
}

impl Report {
    /// Compares the ranks, and puts every table in order, once all files have been added.
    pub(crate) fn finish(&mut self, profiles: &[Profile]) {
        self.findings.extend(findings::stragglers(profiles));
        self.findings = findings::ranked(mem::take(&mut self.findings));
        self.time_kernels();
        self.sort();
        let stepping = self.processes.iter().filter(|process| process.steps.count > 0);
        let busiest = stepping.min_by_key(|process| Reverse(process.dispatches));
        self.steps = busiest.map(|process| process.steps.clone()).unwrap_or_default();
    }

    /// Adds the rows of one file.
    pub(crate) fn add(&mut self, more: Self) {
        fn merge<T, K: std::hash::Hash + Eq>(
            rows: &mut Vec<T>,
            more: Vec<T>,
            key: impl Fn(&T) -> K,
            add: impl Fn(&mut T, T),
        ) {
            *rows = merged(mem::take(rows).into_iter().chain(more), key, add);
        }
        self.duration_ns = self.duration_ns.max(more.duration_ns);
        self.complete &= more.complete;
        self.findings.extend(more.findings);
        self.gpus.extend(more.gpus);
        self.processes.extend(more.processes);
        self.memory.extend(more.memory);
        merge(&mut self.kernels, more.kernels, |r| r.symbol.clone(), |sum, r| sum.tally += r.tally);
        merge(&mut self.calls, more.calls, |r| (r.domain, r.name.clone()), CallRow::add);
        merge(
            &mut self.markers,
            more.markers,
            |r| r.text.clone(),
            |sum, r| sum.add(r.count, r.time_ns),
        );
        merge(&mut self.copies, more.copies, |r| r.direction, CopyRow::add);
        let collective = |r: &CollectiveRow| (r.name.clone(), r.world_size);
        merge(&mut self.collectives, more.collectives, collective, CollectiveRow::add);
        let add = |sum: &mut LossRow, r: LossRow| sum.count = sum_all(sum.count, r.count);
        merge(&mut self.lost, more.lost, |r| (r.what.clone(), r.cause.clone()), add);
        let add = |sum: &mut UnwatchedRow, r: UnwatchedRow| {
            sum.longest_ns = sum.longest_ns.max(r.longest_ns)
        };
        merge(&mut self.not_watched, more.not_watched, |r| (r.what.clone(), r.cause.clone()), add);
    }

    fn time_kernels(&mut self) {
        self.kernels.retain(|row| row.tally.dispatches > 0 || row.tally.sampled_ns > 0.0);
        let (mut total_ns, mut untimed, mut dispatches) = (0.0, 0, 0);
        for row in &mut self.kernels {
            row.dispatches = row.tally.dispatches;
            row.basis = row.tally.basis();
            row.time_ns = row.basis.map(|basis| row.tally.time_ns(basis) as u64);
            row.samples =
                (row.basis == Some(Basis::Sampled)).then(|| row.tally.samples.round() as u64);
            total_ns += row.time_ns.unwrap_or(0) as f64;
            dispatches += row.dispatches;
            untimed += if row.basis.is_none() { row.dispatches } else { 0 };
        }
        if untimed as f64 <= UNTIMED * dispatches as f64 {
            for row in &mut self.kernels {
                row.time_percent = row.time_ns.and_then(|ns| percent(ns as f64, total_ns));
            }
        }
        for row in self.collectives.iter_mut().filter(|row| row.time_ns.is_none()) {
            row.basis = None;
        }
    }

    fn sort(&mut self) {
        self.calls.retain(|row| row.calls > 0);
        self.gpus.sort_by_key(|row| (row.rank, row.host.clone(), row.gpu_index, row.gpu_id));
        self.processes.sort_by_key(|row| (row.rank, row.host.clone(), row.pid));
        self.kernels.sort_by_key(|row| Reverse((row.time_ns, row.dispatches)));
        self.calls.sort_by_key(|row| Reverse((row.time_ns, row.calls)));
        self.markers.sort_by_key(|row| Reverse((row.time_ns, row.count)));
        self.copies.sort_by_key(|row| Reverse((row.bytes, row.copies)));
        self.memory.sort_by_key(|row| Reverse(row.allocated_bytes));
        self.collectives.sort_by_key(|row| Reverse((row.time_ns, row.bytes)));
    }
}
