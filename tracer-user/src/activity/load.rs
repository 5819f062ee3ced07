//! The figures of `ps` and `top`: rates and busy shares over a window. No I/O.

use std::{cmp::Reverse, collections::BTreeMap, ops::Range};

use hsatrace_analysis::UNNAMED;
use serde::Serialize;

use super::{BusyTime, Tracker};

/// A queue that has had no record for this long is taken to be gone.
const GONE_NS: u64 = 10_000_000_000;

/// What one process does on one GPU.
#[derive(Clone, Debug, Default, Serialize)]
pub struct GpuLoad {
    pub gpu_id: u32,
    /// As amd-smi numbers it.
    pub gpu_index: Option<u32>,
    pub vram_bytes: Option<u64>,
    /// Of the dispatches that finished.
    pub dispatches_per_s: Option<f64>,
    /// Whether some packets were not read, so that the rate is an estimate.
    pub estimated: bool,
    /// The share of samples in which a kernel headed one of its queues.
    pub busy_percent: Option<f64>,
    /// The one that headed them most.
    pub top_kernel: Option<String>,
    #[serde(skip)]
    pub has_own_queue: bool,
    #[serde(skip)]
    pub queues: Vec<QueueLoad>,
    /// The busiest first.
    #[serde(skip)]
    pub kernels: Vec<KernelLoad>,
}

#[derive(Clone, Debug, Default)]
pub struct QueueLoad {
    pub queue: u64,
    pub pending: Option<u64>,
    pub dispatches_per_s: f64,
    pub busy_percent: Option<f64>,
    /// What headed it at the last sample.
    pub oldest: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct KernelLoad {
    pub kernel: String,
    pub dispatches_per_s: f64,
    /// Summed over queues, so it can pass 100.
    pub busy_percent: Option<f64>,
}

/// A kernel's work in a window.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct KernelWork {
    time_ns: u64,
    dispatches: u64,
}

/// A process's load on each GPU in `window`. The tracker advances to the window's end.
pub fn loads(tracker: &mut Tracker, window: &Range<u64>) -> Vec<GpuLoad> {
    let rate = |count: u64| count as f64 * 1e9 / (window.end - window.start) as f64;
    let share = |part: u64, whole: u64| (whole > 0).then(|| 100.0 * part as f64 / whole as f64);
    let mut gpus = BTreeMap::<u32, (GpuLoad, BTreeMap<&str, KernelWork>)>::new();
    let is_live = |seen_ns| seen_ns == 0 || seen_ns + GONE_NS > window.start;
    for (&id, queue) in tracker.queues.iter().filter(|(_, queue)| is_live(queue.seen_ns)) {
        let (gpu, kernels) = gpus.entry(queue.gpu_id).or_default();
        let (mut time, mut dispatches, mut last) =
            (BusyTime::default(), queue.lost.unwrap_or(0), None);
        for sent in queue.packets.values().filter(|sent| sent.head.is_busy()) {
            if sent.end_ns.is_some_and(|end| window.contains(&end)) {
                kernels.entry(sent.name()).or_default().dispatches += 1;
                dispatches += 1;
            }
        }
        for (sample, span) in queue.samples_until(window.end) {
            let length_ns = span.end - span.start;
            (last, time.sampled_ns) = (Some(sample), time.sampled_ns + length_ns);
            if let Some(kernel) = tracker.busy_with(sample) {
                kernels.entry(kernel).or_default().time_ns += length_ns;
                time.busy_ns += length_ns;
            }
        }
        let oldest = last.filter(|sample| sample.index.is_some());
        gpu.queues.extend((last.is_some() || dispatches > 0).then(|| QueueLoad {
            queue: id,
            pending: last.map(|sample| sample.pending),
            dispatches_per_s: rate(dispatches),
            busy_percent: share(time.busy_ns, time.sampled_ns),
            oldest: oldest.map(|sample| tracker.busy_with(sample).unwrap_or("no kernel").into()),
        }));
        *gpu.dispatches_per_s.get_or_insert(0.0) += rate(dispatches);
        gpu.estimated |= queue.lost.is_some() || tracker.has_missed_queues;
        gpu.has_own_queue |= queue.is_programs;
    }
    let owned = gpus.into_iter().map(|(gpu_id, (gpu, kernels))| {
        let kernels = kernels.into_iter().map(|(name, work)| (name.to_owned(), work));
        (GpuLoad { gpu_id, ..gpu }, Vec::from_iter(kernels))
    });
    let (gpus, times) = (Vec::from_iter(owned), tracker.advance(window.end));
    let loads = gpus.into_iter().map(|(gpu, mut kernels)| {
        let time = times.get(&gpu.gpu_id).copied().unwrap_or_default();
        kernels.sort_by_key(|&(_, work)| Reverse(work));
        let top_kernel =
            kernels.iter().map(|(name, _)| name).find(|name| *name != UNNAMED).cloned();
        let kernels = kernels.into_iter().map(|(kernel, work)| KernelLoad {
            kernel,
            dispatches_per_s: rate(work.dispatches),
            busy_percent: share(work.time_ns, time.sampled_ns),
        });
        let busy_percent = share(time.busy_ns, time.sampled_ns);
        GpuLoad { busy_percent, top_kernel, kernels: kernels.collect(), ..gpu }
    });
    loads.collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use hsatrace_trace::{Barrier, Dispatch, Kernel, Packet, Queue, QueueSample, Record};

    use super::*;

    const TENTH: u64 = 100_000_000;

    #[test]
    fn queues_that_overlap_count_once_and_barriers_and_hung_kernels_finish_nothing() {
        let mut tracker = Tracker::default();
        let heads =
            [(Some("gemm"), 0..4), (Some("add"), 2..5), (None, 0..9), (Some("hung"), 9..20)];
        for (queue, (name, tenths)) in (0..).zip(heads) {
            tracker.add(&Record::Queue(Queue { queue, gpu_id: Some(7), ..Queue::default() }));
            let (start_ns, end_ns, index) = (tenths.start * TENTH, tenths.end * TENTH, Some(0));
            let sample = QueueSample { queue, start_ns, end_ns, index, ..QueueSample::default() };
            tracker.add(&Record::QueueSample(sample));
            let end_ns = Some(end_ns).filter(|_| name != Some("hung"));
            let packet = Packet { queue, end_ns, ..Packet::default() };
            let kernel =
                name.map(|name| Arc::new(Kernel { kernel: name.into(), ..Kernel::default() }));
            tracker.add(&match kernel {
                Some(_) => Record::Dispatch(Dispatch { packet, kernel, ..Dispatch::default() }),
                None => Record::Barrier(Barrier { packet, waits_on: Vec::new() }),
            });
        }
        let mut figures = |tenths: u64| {
            let gpu = loads(&mut tracker, &((tenths - 10) * TENTH..tenths * TENTH)).remove(0);
            (gpu.dispatches_per_s, gpu.busy_percent, gpu.top_kernel)
        };
        assert_eq!(figures(10), (Some(2.0), Some(60.0), Some("gemm".into())));
        assert_eq!(figures(20), (Some(0.0), Some(100.0), Some("hung".into())));
        assert_eq!(figures(30), (Some(0.0), None, None));
    }
}
