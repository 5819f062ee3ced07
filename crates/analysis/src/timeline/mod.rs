//! The two passes over events in time order: one finds the steps, and one divides the time.

pub mod cadence;
pub mod host;
pub mod level;
pub mod occupancy;
mod plan;
pub mod steps;

use std::{io, mem};

use hsatrace_trace::Domain;

use self::{
    host::Host,
    level::Level,
    occupancy::{Gap, Occupancy},
};
use crate::{Analysis, Basis, collect::calls::Role, spill::Event, tally::Tally};

/// What the sweep found. Its lists are numbered as the tables of the [`Analysis`] are.
#[derive(Default)]
pub struct Timeline {
    pub hosts: Vec<Host>,
    pub workers: Vec<Worker>,
    pub gpus: Vec<Gpu>,
    /// Each queue's worker.
    pub worker_of: Vec<usize>,
    /// Each site's work in its process's steady steps.
    pub steady: Vec<Tally>,
    pub levels: Vec<Level>,
    /// The kernel that ran at the first of each row of incidents.
    pub ran_then: Vec<Option<usize>>,
}

/// A process on one GPU.
#[derive(Default)]
pub struct Worker {
    pub process: usize,
    pub gpu: usize,
    pub tally: Tally,
    pub occupancy: Occupancy,
}

#[derive(Default)]
pub struct Gpu {
    pub gpu_id: Option<u32>,
    pub tally: Tally,
    /// Its busiest worker, whose steps it goes by.
    pub lead: usize,
    /// Its own occupancy, if several workers share it.
    shared: Option<Occupancy>,
    /// The kernel that ends last of those that have begun, and when.
    running: Option<(u64, usize)>,
}

pub fn sweep(analysis: &mut Analysis) -> io::Result<Timeline> {
    let mut spill = mem::take(&mut analysis.shared.spill).finish()?;
    let mut timeline = plan::plan(analysis, &mut spill)?;
    spill.for_each(|event| match event.kind {
        Event::MEASURED | Event::UNMEASURED | Event::SAMPLED => timeline.kernel(event, analysis),
        _ => timeline.take(event, analysis),
    })?;
    let gpus = timeline.gpus.iter_mut().filter_map(|gpu| Some((gpu.shared.as_mut()?, gpu.lead)));
    let leads: Vec<_> = timeline.workers.iter().map(|worker| worker.process).collect();
    let workers = timeline.workers.iter_mut().enumerate().map(|(id, w)| (&mut w.occupancy, id));
    for (occupancy, worker) in gpus.chain(workers) {
        let Some((first, last)) = occupancy.extent else { continue };
        let (start, end) = analysis.shared.clock.span(first, last);
        occupancy.whole.span_ns = (end - start) as f64 - occupancy.blind_ns;
        occupancy.steady.span_ns = timeline.hosts[leads[worker]].periods.steady.total() as f64;
    }
    Ok(timeline)
}

impl Timeline {
    pub fn occupancy<'a>(&'a self, gpu: &'a Gpu) -> &'a Occupancy {
        gpu.shared.as_ref().unwrap_or(&self.workers[gpu.lead].occupancy)
    }

    #[inline(never)]
    fn take(&mut self, event: &Event, analysis: &Analysis) {
        let id = event.id as usize;
        match event.kind {
            Event::BLOCKED => self.occupy(self.worker_of[id], event, false),
            Event::CALL => {
                let (process, tid) = ((event.detail >> 32) as usize, event.detail as u32);
                let function = &analysis.calls.functions[id];
                let launchers = &analysis.context.processes[process].launchers;
                // The runtime's own threads wait all the time, and hold up nothing.
                let launches = match launchers.is_empty() {
                    true => function.row.domain != Domain::Kfd,
                    false => launchers.contains(&tid),
                };
                if launches {
                    self.hosts[process].open(event);
                }
                match function.role {
                    Role::Launch | Role::Other => {}
                    Role::Sync if !launches => {}
                    _ => self.hosts[process].did(Some(event.id), event),
                }
            }
            Event::MARKER => self.hosts[analysis.markers.families[id].process].open(event),
            Event::ALLOCATE | Event::FREE => {
                let (level, time) =
                    (&mut self.levels[id], analysis.shared.clock.offset(event.start));
                if event.kind == Event::FREE {
                    return level.set(time, level.bytes.saturating_sub_unsigned(event.detail));
                }
                level.set(time, level.bytes.saturating_add_unsigned(event.detail));
                self.hosts[analysis.memory.pools[id].process].did(None, event);
            }
            _ => {
                let gpu_id = Some(analysis.context.incidents[id].gpu_id);
                let gpu = self.gpus.iter().find(|gpu| gpu.gpu_id == gpu_id);
                self.ran_then[id] = gpu.and_then(|gpu| Some(gpu.running?.1));
            }
        }
    }

    #[inline]
    fn kernel(&mut self, event: &Event, analysis: &Analysis) {
        let site = &analysis.queues.sites[event.id as usize];
        let worker = self.worker_of[site.queue];
        let Worker { process, gpu, .. } = self.workers[worker];
        let running = &mut self.gpus[gpu].running;
        if running.is_none_or(|(until, _)| until <= event.end) {
            *running = Some((event.end, site.kernel));
        }
        let steady = &self.hosts[process].periods.steady;
        let tally = &mut self.steady[event.id as usize];
        if event.kind == Event::SAMPLED {
            let ns = steady.overlap(event.start, event.end) as f64;
            tally.sampled_ns += ns;
            tally.samples += event.detail as f64 * ns / (event.end - event.start).max(1) as f64;
        } else if steady.contains(event.start) {
            tally.dispatches += 1;
            if event.kind == Event::MEASURED {
                tally.measure(event.end - event.start);
            }
        }
        self.occupy(worker, event, analysis.queues.kernels.names[site.kernel].communication);
    }

    #[inline]
    fn occupy(&mut self, worker: usize, event: &Event, communication: bool) {
        let Worker { process, gpu, .. } = self.workers[worker];
        let host = &mut self.hosts[process];
        let own = &mut self.workers[worker].occupancy;
        if let Some((blame, gap)) = occupy(own, event, communication, host) {
            host.charge(blame, gap);
        }
        if let Gpu { shared: Some(shared), lead, .. } = &mut self.gpus[gpu] {
            occupy(shared, event, communication, &self.hosts[self.workers[*lead].process]);
        }
    }
}

/// Gives the gap that the event ends, if it is long enough to charge.
#[inline]
fn occupy(
    occupancy: &mut Occupancy,
    event: &Event,
    communication: bool,
    host: &Host,
) -> Option<(occupancy::Blame, (u64, u64))> {
    let (mut time, mut given) = ((event.start, event.end), event.start);
    let steady = &host.periods.steady;
    if matches!(event.kind, Event::MEASURED | Event::UNMEASURED) {
        occupancy.whole.dispatches += 1;
        occupancy.steady.dispatches += u64::from(steady.contains(event.start));
    }
    match (event.kind, occupancy.basis) {
        (Event::MEASURED, Some(Basis::Measured)) => {
            given = event.start.saturating_sub(event.detail);
            occupancy.run(time, communication, steady);
        }
        (Event::SAMPLED, Some(Basis::Sampled)) => occupancy.run(time, communication, steady),
        (Event::BLOCKED, Some(Basis::Sampled)) if occupancy.extent.is_some() => {}
        (Event::SAMPLED | Event::BLOCKED, _) => return None,
        // It is too short for a sample, but shows that the host was at work.
        _ => time.1 = time.0,
    }
    let gap = occupancy.work(time, given, &host.periods)?;
    let blame = host.blame(gap);
    occupancy.list(Gap { start: gap.0, ns: gap.1 - gap.0, blame });
    Some((blame, gap))
}
