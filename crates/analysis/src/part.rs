//! What one file says, as rows that a report can add up.

use std::io;

use hsatrace_trace::{
    Library, Loss,
    gaps::{LossKind, Lost},
};

use crate::{
    Analysis, Finding,
    evidence::Evidence,
    findings,
    profile::Profile,
    report::{GpuRow, KernelRow, Load, LongGaps, LossRow, MemoryRow, ProcessRow, Report, Steps},
    tally::percent,
    timeline::{
        self, Timeline,
        cadence::Anchor,
        occupancy::{LONG_NS, Shares},
    },
};

/// The analysis of one file, for [`Report::new`] or [`Diff::new`](crate::diff::Diff::new).
pub struct Part {
    /// Its rows, not yet merged or in order.
    pub(crate) rows: Report,
    pub(crate) profiles: Vec<Profile>,
    pub(crate) libraries: Vec<Library>,
}

impl Analysis {
    /// Ends the analysis. It fails only if the temporary file did.
    pub fn finish(mut self) -> io::Result<Part> {
        self.queues.finish(&mut self.shared);
        self.gaps.finish(&self.shared.clock);
        let timeline = timeline::sweep(&mut self)?;
        self.context.disown_ranks(timeline.workers.iter().map(|worker| worker.process).collect());
        Ok(Part::new(self, timeline))
    }
}

impl Report {
    /// The report of a job, from the analysis of each of its files.
    pub fn new(parts: impl IntoIterator<Item = Part>) -> Self {
        let (mut report, mut profiles) = (Self { complete: true, ..Self::default() }, Vec::new());
        for part in parts {
            report.add(part.rows);
            profiles.extend(part.profiles);
        }
        report.finish(&profiles);
        report
    }
}

impl Part {
    fn new(analysis: Analysis, timeline: Timeline) -> Self {
        let evidence = Evidence::new(&analysis, &timeline);
        let profiles = Profile::all(&evidence);
        let findings: Vec<Finding> = findings::of_file(&evidence, &profiles);
        let (processes, gpus) = (processes(&evidence, &profiles), gpus(&evidence));
        let (kernels, memory) = (kernels(&analysis), memory(&evidence));
        let Analysis { shared, context, calls, markers, mut gaps, complete, left_out, .. } =
            analysis;
        let (start, end) = shared.clock.extent();
        if left_out > 0 {
            let loss =
                LossKind::Any.because("they are in the trace, but past a limit of the report");
            gaps.tally.add_loss(&Loss { count: Some(left_out), ..loss });
        }
        let loss_row = |lost: &Lost| LossRow {
            what: lost.what.clone(),
            count: lost.count(),
            cause: lost.cause.clone(),
        };
        let rows = Report {
            duration_ns: end - start,
            complete,
            findings,
            gpus,
            steps: Steps::default(),
            processes,
            kernels,
            calls: calls.functions.into_rows().into_iter().map(|function| function.row).collect(),
            markers: markers.families.into_rows().into_iter().map(|family| family.row).collect(),
            copies: analysis.memory.copies.into_rows(),
            memory,
            collectives: shared.collectives.finish(),
            lost: gaps.tally.lost().iter().map(loss_row).collect(),
            not_watched: gaps.unwatched.into_rows(),
        };
        let libraries = context.processes.into_rows().into_iter().flat_map(|of| of.libraries);
        Self { rows, profiles, libraries: libraries.collect() }
    }

    /// The length of the selected part of the trace.
    pub fn duration_ns(&self) -> u64 {
        self.rows.duration_ns
    }
}

fn processes(evidence: &Evidence, profiles: &[Profile]) -> Vec<ProcessRow> {
    let Evidence { analysis, timeline, .. } = evidence;
    let host = &analysis.context.host;
    let row = |row: &ProcessRow| ProcessRow { host: host.clone(), ..row.clone() };
    let mut rows: Vec<_> = analysis.context.processes.iter().map(|of| row(&of.row)).collect();
    for (row, steps) in rows.iter_mut().zip(&timeline.hosts) {
        let Some(steps) = &steps.steps else { continue };
        let offset = |&(start, ns): &(u64, u64)| (analysis.shared.clock.offset(start), ns);
        row.steps = Steps {
            count: steps.count,
            median_ns: Some(steps.median_ns as u64),
            steady: steps.steady_count as u64,
            marked_by: Some(match steps.anchor {
                Anchor::Site(site) => evidence.kernel(analysis.queues.sites[site].kernel).into(),
                Anchor::Marker(id) => {
                    format!("the marker \"{}\"", analysis.markers.families[id].row.text)
                }
            }),
            times: steps.points.iter().map(offset).collect(),
            ..Steps::default()
        };
    }
    for (worker, profile) in timeline.workers.iter().zip(profiles) {
        let (row, collectives) = (&mut rows[worker.process], profile.cost(true));
        row.dispatches += worker.tally.dispatches;
        let share = profile.basis.and(percent(collectives.time_ns, profile.shares.span_ns));
        row.communication_percent =
            row.communication_percent.into_iter().chain(share).reduce(f64::max);
        if let Some(pace) = profile.steps {
            *row.steps.dispatches.get_or_insert(0.0) +=
                profile.shares.dispatches as f64 / pace.steps;
            *row.steps.collectives.get_or_insert(0.0) += collectives.dispatches / pace.steps;
        }
    }
    rows
}

fn gpus(Evidence { analysis, timeline, .. }: &Evidence) -> Vec<GpuRow> {
    let context = &analysis.context;
    let used =
        timeline.gpus.iter().filter(|gpu| gpu.tally.dispatches > 0 || gpu.tally.samples > 0.0);
    let rows = used.map(|gpu| {
        let occupancy = timeline.occupancy(gpu);
        let load = |shares: &Shares| Load {
            busy_percent: occupancy.basis.and(percent(shares.busy_ns, shares.span_ns)),
            exposed_communication_percent: occupancy
                .basis
                .and(percent(shares.exposed_ns(), shares.span_ns)),
        };
        let long_gaps = LongGaps {
            count: occupancy.whole.long.count,
            time_ns: occupancy.whole.long.ns as u64,
            longest_ns: occupancy.longest.first().map(|gap| gap.ns).filter(|&ns| ns >= LONG_NS),
        };
        let (name, gpu_index) = context.gpu(gpu.gpu_id).cloned().unwrap_or_default();
        GpuRow {
            gpu_id: gpu.gpu_id,
            gpu_index,
            host: context.host.clone(),
            name,
            rank: context.processes[timeline.workers[gpu.lead].process].row.rank,
            dispatches: gpu.tally.dispatches,
            basis: occupancy.basis,
            whole: load(&occupancy.whole),
            steady: load(&occupancy.steady),
            long_gaps: occupancy.basis.and(occupancy.extent).and(Some(long_gaps)),
        }
    });
    rows.collect()
}

fn kernels(Analysis { queues, .. }: &Analysis) -> Vec<KernelRow> {
    let rows = queues.kernels.names.iter().map(|name| KernelRow {
        symbol: name.symbol.clone(),
        kernel: name.kernel.clone(),
        communication: name.communication,
        ..KernelRow::default()
    });
    let mut rows: Vec<_> = rows.collect();
    queues.sites.iter().for_each(|site| rows[site.kernel].tally += site.tally);
    rows
}

fn memory(Evidence { analysis, timeline, .. }: &Evidence) -> Vec<MemoryRow> {
    let rows = analysis.memory.pools.iter().zip(&timeline.levels).map(|(pool, level)| {
        let ProcessRow { pid, rank, .. } = analysis.context.processes[pool.process].row;
        MemoryRow {
            pid,
            rank,
            gpu_id: pool.gpu_id,
            space: pool.space,
            allocations: pool.allocations,
            frees: pool.frees,
            allocated_bytes: pool.allocated_bytes as u64,
            peak_change_bytes: level.peak,
            change_bytes: level.bytes,
            over_time: level.points.clone(),
        }
    });
    // A pool has no points if only totals were asked for.
    rows.filter(|row| !row.over_time.is_empty()).collect()
}
