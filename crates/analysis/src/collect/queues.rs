//! Dispatches, and the samples that time them. A sample and its packet may come in either order.

use std::{collections::VecDeque, mem};

use hsatrace_trace::{Barrier, Dispatch, Packet, QueueSample, Timing};
use rustc_hash::FxHashSet;

use super::{Shared, cadence::Cadence, kernels::Kernels};
use crate::{
    activity::{Head, Progress},
    registry::Registry,
    spill::Event,
    tally::Tally,
};

/// How many packets wait for their samples, and samples for their packets, over all queues.
const BACKLOG: usize = 1 << 19;
/// How many kernels a crash lists for each queue.
const LISTED: usize = 3;

#[derive(Default)]
pub struct Queues {
    pub kernels: Kernels,
    pub queues: Registry<(usize, u64), Queue, { 1 << 15 }>,
    pub sites: Registry<(u32, u32), Site, { 1 << 17 }>,
    /// The processes whose samples do not show the packet that runs.
    pub distrusted: FxHashSet<usize>,
}

/// A kernel on one queue.
#[derive(Default)]
pub struct Site {
    pub queue: usize,
    pub kernel: usize,
    pub tally: Tally,
    pub cadence: Cadence,
}

#[derive(Default)]
pub struct Queue {
    pub process: usize,
    pub gpu_id: Option<u32>,
    pub dispatches: u64,
    /// Kernels that were never seen to end, oldest first.
    pub in_flight: Vec<usize>,
    /// The last kernels that ended, oldest first.
    pub retired: [Option<usize>; LISTED],
    /// Up to the end of the selected time.
    pub progress: Progress,
    /// The packet that the last sample saw, and the latest to head the queue and never end.
    last_head: Option<u64>,
    stall: Option<Stall>,
    is_sampled: bool,
    /// In order of index, from the one that the last sample saw.
    packets: VecDeque<Seen>,
    /// Samples of packets that have not come yet.
    early: VecDeque<Run>,
    /// Samples of packets that were passed over. One that hung comes last.
    passed: VecDeque<Run>,
}

/// When a packet headed its queue.
#[derive(Clone, Copy)]
pub struct Stall {
    index: u64,
    /// `None` for a barrier.
    pub site: Option<usize>,
    pub time: (u64, u64),
}

impl Queue {
    /// The packet that was never seen to end, and still headed the queue at the last sample.
    pub fn stall(&self) -> Option<Stall> {
        self.stall.filter(|stall| Some(stall.index) == self.last_head)
    }
}

#[derive(Clone, Copy)]
struct Seen {
    index: u64,
    /// `None` for a barrier.
    site: Option<u32>,
    measured: bool,
    ended: bool,
    /// The call that launched it, if it is a collective.
    collective: Option<u64>,
}

#[derive(Clone, Copy)]
struct Run {
    index: u64,
    time: (u64, u64),
    samples: f64,
}

impl Queues {
    #[inline]
    pub fn id(&mut self, process: usize, queue: u64, gpu_id: Option<u32>) -> Option<usize> {
        let id =
            self.queues.recent_id((process, queue), || Queue { process, ..Queue::default() })?;
        self.queues[id].gpu_id = self.queues[id].gpu_id.or(gpu_id);
        Some(id)
    }

    #[inline]
    fn site(&mut self, queue: usize, kernel: usize) -> Option<usize> {
        self.sites.id(&(queue as u32, kernel as u32), || Site { queue, kernel, ..Site::default() })
    }

    #[inline]
    pub fn dispatch(&mut self, process: usize, of: &Dispatch, shared: &mut Shared) -> Option<()> {
        let Packet { index, correlation, submit_ns, start_ns, end_ns, timing, .. } = of.packet;
        let queue = self.id(process, of.packet.queue, of.packet.gpu_id)?;
        let kernel = self.kernels.id(of.kernel.as_ref())?;
        let site = self.site(queue, kernel)?;
        let stamps = start_ns.zip(end_ns).filter(|_| timing == Timing::Measured);
        let collective = correlation.filter(|_| self.kernels.names[kernel].communication);
        let (measured, ended) = (stamps.is_some(), end_ns.is_some());
        let seen = Seen { index, site: Some(site as u32), measured, ended, collective };
        self.arrived(queue, seen, end_ns, shared);

        // The host may be far ahead, so the end of a window tells the GPU's pace best.
        let instant = end_ns.or(submit_ns).or(start_ns);
        let (start, end) = stamps.unwrap_or([instant.unwrap_or(shared.clock.latest); 2].into());
        let Some(time) = shared.clock.clip(start, end) else { return Some(()) };
        let Site { tally, cadence, .. } = &mut self.sites[site];
        tally.dispatches += 1;
        if stamps.is_some() {
            tally.measure(time.1 - time.0);
            let queued_ns = submit_ns.map_or(0, |submit| time.0.saturating_sub(submit));
            shared.spill.push(Event::MEASURED, queue, site, time, queued_ns);
        } else if instant.is_some() {
            shared.spill.push(Event::UNMEASURED, queue, site, time, 0);
        }
        if let Some(call) = collective {
            shared.collectives.ran(process, call, stamps.map(|_| time.1 - time.0));
        }
        let queue = &mut self.queues[queue];
        cadence.saw(queue.dispatches, correlation);
        queue.dispatches += 1;
        if end_ns.is_some() {
            queue.in_flight.clear();
            queue.retired = [queue.retired[1], queue.retired[2], Some(kernel)];
        } else if queue.in_flight.len() < LISTED {
            queue.in_flight.push(kernel);
        }
        Some(())
    }

    pub fn barrier(&mut self, process: usize, of: &Barrier, shared: &mut Shared) -> Option<()> {
        let Packet { queue, gpu_id, index, end_ns, .. } = of.packet;
        let queue = self.id(process, queue, gpu_id)?;
        let ended = end_ns.is_some();
        let seen = Seen { index, site: None, measured: false, ended, collective: None };
        self.arrived(queue, seen, end_ns, shared);
        Some(())
    }

    pub fn sample(&mut self, process: usize, of: &QueueSample, shared: &mut Shared) -> Option<()> {
        let id = self.id(process, of.queue, None)?;
        let backlog = self.backlog();
        let queue = &mut self.queues[id];
        queue.is_sampled = true;
        queue.last_head = of.index;
        if !shared.clock.is_past_selection(of.start_ns) {
            queue.progress.sample(of.index, of.start_ns, of.end_ns);
        }
        let (time, Some(index)) = (shared.clock.clip(of.start_ns, of.end_ns), of.index) else {
            return Some(());
        };
        let behind = queue.packets.partition_point(|packet| packet.index < index);
        queue.packets.drain(..behind);
        let Some(time) = time else { return Some(()) };
        let selected =
            (time.1 - time.0) as f64 / of.end_ns.saturating_sub(of.start_ns).max(1) as f64;
        let run = Run { index, time, samples: f64::from(of.samples) * selected };
        match queue.packets.front().copied() {
            Some(packet) if packet.index == index => self.credit(id, Some(packet), run, shared),
            Some(_) => self.pass_over(id, run, shared),
            None => {
                queue.early.push_back(run);
                if queue.early.len() > backlog
                    && let Some(oldest) = queue.early.pop_front()
                {
                    self.credit(id, None, oldest, shared);
                }
            }
        }
        Some(())
    }

    /// Gives the samples whose packets never came to the unnamed kernel.
    pub fn finish(&mut self, shared: &mut Shared) {
        for id in 0..self.queues.len() {
            let Queue { early, passed, packets, .. } = &mut self.queues[id];
            *packets = VecDeque::new();
            for run in mem::take(passed).into_iter().chain(mem::take(early)) {
                self.credit(id, None, run, shared);
            }
        }
        for site in self.sites.iter_mut().filter(|site| self.queues[site.queue].is_sampled) {
            site.tally.watched = site.tally.dispatches;
        }
    }

    #[inline]
    fn backlog(&self) -> usize {
        (BACKLOG >> self.queues.len().next_power_of_two().trailing_zeros()).clamp(64, 1 << 16)
    }

    #[inline]
    fn arrived(&mut self, id: usize, packet: Seen, end_ns: Option<u64>, shared: &mut Shared) {
        if let Some(end_ns) = end_ns.filter(|&time| !shared.clock.is_past_selection(time)) {
            self.queues[id].progress.retire(end_ns);
        }
        let backlog = self.backlog();
        while let Some(run) = self.queues[id].early.pop_front_if(|run| run.index <= packet.index) {
            match run.index == packet.index {
                true => self.credit(id, Some(packet), run, shared),
                false => self.pass_over(id, run, shared),
            }
        }
        let Queue { packets, passed, .. } = &mut self.queues[id];
        if packets.back().is_none_or(|last| last.index < packet.index) {
            while packets.len() >= backlog {
                packets.pop_front();
            }
            packets.push_back(packet);
        }
        if passed.back().is_some_and(|run| run.index >= packet.index) {
            let first = passed.partition_point(|run| run.index < packet.index);
            let count = passed.range(first..).take_while(|run| run.index == packet.index).count();
            for run in passed.drain(first..first + count).collect::<Vec<_>>() {
                self.credit(id, Some(packet), run, shared);
            }
        }
    }

    fn pass_over(&mut self, id: usize, run: Run, shared: &mut Shared) {
        let backlog = self.backlog();
        let passed = &mut self.queues[id].passed;
        passed.push_back(run);
        if passed.len() > backlog
            && let Some(oldest) = passed.pop_front()
        {
            self.credit(id, None, oldest, shared);
        }
    }

    fn credit(&mut self, queue: usize, packet: Option<Seen>, run: Run, shared: &mut Shared) {
        let is_trusted = !self.distrusted.contains(&self.queues[queue].process);
        // A file may lack the record of any packet, so a missing one is not taken as unpublished.
        let (head, site) = match packet.filter(|_| is_trusted) {
            Some(Seen { site: Some(site), .. }) => (Head::Kernel, Some(site as usize)),
            Some(_) => (Head::Barrier, None),
            None => {
                (Head::Unknown, self.kernels.id(None).and_then(|unnamed| self.site(queue, unnamed)))
            }
        };
        if packet.is_some_and(|packet| !packet.ended) {
            let stall = &mut self.queues[queue].stall;
            let so_far = stall.filter(|stall| stall.index == run.index);
            let (start, end) = so_far.map_or(run.time, |stall| stall.time);
            let time = (start.min(run.time.0), end.max(run.time.1));
            *stall = Some(Stall { index: run.index, site, time });
        }
        let Some(site) = site.filter(|_| head.is_busy()) else {
            return shared.spill.push(Event::BLOCKED, queue, queue, run.time, 0);
        };
        let (ns, tally) = ((run.time.1 - run.time.0) as f64, &mut self.sites[site].tally);
        tally.samples += run.samples;
        tally.sampled_ns += ns;
        if !packet.is_some_and(|packet| packet.measured) {
            tally.unmeasured_ns += ns;
            if let Some(call) = packet.and_then(|packet| packet.collective).filter(|_| is_trusted) {
                shared.collectives.sampled(self.queues[queue].process, call, ns);
            }
        }
        shared.spill.push(Event::SAMPLED, queue, site, run.time, run.samples.ceil() as u64);
    }
}
