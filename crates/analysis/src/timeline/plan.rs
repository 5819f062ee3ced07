//! Lays out a timeline: who works on which GPU, and when each process's steps were.

use std::io;

use super::{
    Gpu, Timeline, Worker,
    cadence::{self, Anchor},
    host::Host,
    level::Level,
    occupancy::{Occupancy, Periods},
    steps::Starts,
};
use crate::{
    Analysis,
    registry::Registry,
    spill::{Event, Events},
};

/// How many starts of steps are kept, over all processes.
const MAX_STARTS: u64 = 1 << 19;

pub fn plan(analysis: &Analysis, spill: &mut Events) -> io::Result<Timeline> {
    let (pools, (start, end)) = (analysis.memory.pools.len(), analysis.shared.clock.extent());
    let mut timeline = Timeline {
        hosts: hosts(analysis, spill)?,
        steady: vec![Default::default(); analysis.queues.sites.len()],
        levels: vec![Level::new(end - start, pools); pools],
        ran_then: vec![None; analysis.context.incidents.len()],
        ..Timeline::default()
    };
    assign_workers(analysis, &mut timeline);
    Ok(timeline)
}

fn assign_workers(analysis: &Analysis, timeline: &mut Timeline) {
    // There are no more of either than there are queues.
    let mut gpus = Registry::<_, Gpu, { usize::MAX }>::default();
    let mut workers = Registry::<_, Worker, { usize::MAX }>::default();
    let worker_of = analysis.queues.queues.iter().filter_map(|queue| {
        let (process, gpu_id) = (queue.process, queue.gpu_id);
        let gpu = gpus.id(&gpu_id, || Gpu { gpu_id, lead: workers.len(), ..Gpu::default() })?;
        workers.id(&(process, gpu), || Worker { process, gpu, ..Worker::default() })
    });
    timeline.worker_of = worker_of.collect();
    for site in analysis.queues.sites.iter() {
        let worker = &mut workers[timeline.worker_of[site.queue]];
        worker.tally += site.tally;
        gpus[worker.gpu].tally += site.tally;
    }
    for id in 0..workers.len() {
        workers[id].occupancy = Occupancy::new(&workers[id].tally);
        let (gpu, dispatches) = (&mut gpus[workers[id].gpu], workers[id].tally.dispatches);
        if dispatches > workers[gpu.lead].tally.dispatches {
            gpu.lead = id;
        }
        if 0 < dispatches && dispatches < gpu.tally.dispatches {
            gpu.shared = Some(Occupancy::new(&gpu.tally));
        }
    }
    (timeline.workers, timeline.gpus) = (workers.into_rows(), gpus.into_rows());
}

fn hosts(analysis: &Analysis, spill: &mut Events) -> io::Result<Vec<Host>> {
    let Analysis { queues, markers, context, gaps, .. } = analysis;
    let mut starts = anchors(analysis);
    if starts.iter().any(Option::is_some) {
        spill.for_each(|event| {
            let id = event.id as usize;
            let (process, anchor) = match event.kind {
                Event::MEASURED | Event::UNMEASURED => {
                    (queues.queues[queues.sites[id].queue].process, Anchor::Site(id))
                }
                Event::MARKER if event.detail == 1 => {
                    (markers.families[id].process, Anchor::Marker(id))
                }
                _ => return,
            };
            if let Some(starts) = starts[process].as_mut().filter(|of| of.anchor == anchor) {
                starts.saw(event.start);
            }
        })?;
    }
    let host = |(starts, owner): (Option<Starts>, _)| {
        let blind = gaps.blind_for(owner);
        let steps = starts.and_then(|starts| starts.into_steps(&blind));
        let steady = steps.as_ref().map(|steps| steps.steady.clone()).unwrap_or_default();
        Host::new(steps, Periods { steady, blind })
    };
    Ok(starts
        .into_iter()
        .zip(context.processes.iter().map(|facts| facts.owner))
        .map(host)
        .collect())
}

fn anchors(analysis: &Analysis) -> Vec<Option<Starts>> {
    let Analysis { queues, markers, context, .. } = analysis;
    let processes = context.processes.len();
    let mut busiest = vec![(0, 0); processes];
    for (id, queue) in queues.queues.iter().enumerate() {
        busiest[queue.process] = busiest[queue.process].max((queue.dispatches, id));
    }
    let mut candidates = vec![(Vec::new(), Vec::new()); processes];
    for (id, site) in queues.sites.iter().enumerate() {
        let process = queues.queues[site.queue].process;
        if busiest[process].1 == site.queue {
            candidates[process].0.push((id, site));
        }
    }
    for (id, family) in markers.families.iter().enumerate() {
        candidates[family.process].1.push((id, family));
    }
    let (start, end) = analysis.shared.clock.extent();
    let chosen: Vec<_> =
        candidates.iter().map(|of| cadence::choose(&of.0, &of.1, end - start)).collect();
    let room = MAX_STARTS / chosen.iter().flatten().count().max(1) as u64;
    chosen
        .into_iter()
        .map(|of| of.map(|(anchor, count)| Starts::new(anchor, count, room)))
        .collect()
}
