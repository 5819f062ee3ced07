//! Rates and busy shares over a window, from dispatches and queue samples. It does no I/O.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use hsatrace_analysis::UNNAMED;
use hsatrace_trace::{Kernel, Packet, Process, QueueSample, Record, gaps::LossKind};
use serde::Serialize;

use crate::host::usage::RUNTIME_RING_PACKETS;

/// A sample can show a packet a little after the GPU stamped its end.
const KEPT_AFTER_END_NS: u64 = 100_000_000;
/// No record tells of a queue's end, so one that has long had no sample is forgotten.
const FORGOTTEN_AFTER_WINDOWS: u32 = 10;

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

pub struct Loads {
    from_ns: u64,
    /// By their number in the session.
    processes: BTreeMap<u32, Followed>,
}

#[derive(Default)]
struct Followed {
    process: Process,
    lanes: BTreeMap<u64, Lane>,
    has_missed_queues: bool,
}

/// What is known of a queue, and has not yet been left behind by the window.
#[derive(Default)]
struct Lane {
    gpu_id: u32,
    is_programs: bool,
    /// Its samples do not show the packet that runs.
    is_distrusted: bool,
    packets: BTreeMap<u64, Sent>,
    samples: Vec<QueueSample>,
    /// How many packets were lost, if any were. Some losses have no count.
    lost: Option<u64>,
    windows_unsampled: u32,
}

struct Sent {
    /// `None` for a barrier.
    kernel: Option<Option<Arc<Kernel>>>,
    end_ns: Option<u64>,
}

impl Sent {
    fn kernel(&self) -> Option<&str> {
        Some(self.kernel.as_ref()?.as_ref().map_or(UNNAMED, |kernel| &kernel.kernel))
    }
}

impl Loads {
    pub fn new(from_ns: u64) -> Self {
        Self { from_ns, processes: BTreeMap::new() }
    }

    pub fn add(&mut self, record: Record) {
        let Some(number) = record.owner().map(|owner| owner.process) else { return };
        if let Record::Process(process) = record {
            self.processes.entry(number).or_default().process = *process;
            return;
        }
        let Some(Followed { lanes, has_missed_queues, .. }) = self.processes.get_mut(&number)
        else {
            return;
        };
        let mut note = |packet: Packet, kernel: Option<Option<_>>| {
            let Some(lane) = lanes.get_mut(&packet.queue) else { return };
            lane.is_programs |= matches!(kernel, Some(Some(_)));
            lane.packets.insert(packet.index, Sent { kernel, end_ns: packet.end_ns });
        };
        match record {
            Record::Begun(begun) => self.add(*begun),
            Record::Exit(_) => _ = self.processes.remove(&number),
            Record::Dispatch(dispatch) => note(dispatch.packet, Some(dispatch.kernel)),
            Record::Barrier(barrier) => note(barrier.packet, None),
            Record::Queue(queue) => lanes.extend(queue.gpu_id.map(|gpu_id| {
                let is_programs = queue.size > Some(RUNTIME_RING_PACKETS);
                (queue.queue, Lane { gpu_id, is_programs, ..Lane::default() })
            })),
            Record::Coverage(coverage) if coverage.distrusted().is_some() => {
                lanes.values_mut().for_each(|lane| lane.is_distrusted = true);
            }
            Record::QueueSample(sample) => {
                lanes.entry(sample.queue).and_modify(|lane| lane.samples.push(sample));
            }
            Record::Loss(loss) if LossKind::of(&loss).hides_dispatches() => {
                match loss.queue.and_then(|queue| lanes.get_mut(&queue)) {
                    Some(lane) => *lane.lost.get_or_insert(0) += loss.count.unwrap_or(0),
                    None => *has_missed_queues = true,
                }
            }
            _ => {}
        }
    }

    /// The loads from the end of the last window to `until_ns`.
    pub fn take(&mut self, until_ns: u64) -> Vec<(Process, Vec<GpuLoad>)> {
        let window = self.from_ns..until_ns.max(self.from_ns + 1);
        self.from_ns = window.end;
        let take = |followed: &mut Followed| {
            let mut by_gpu = BTreeMap::<_, Vec<_>>::new();
            for (&id, lane) in &followed.lanes {
                by_gpu.entry(lane.gpu_id).or_default().push((id, lane));
            }
            let is_short = std::mem::take(&mut followed.has_missed_queues);
            let loads = by_gpu.into_iter().map(|(gpu_id, lanes)| {
                let load = gpu_load(&lanes, &window);
                GpuLoad { gpu_id, estimated: load.estimated || is_short, ..load }
            });
            let loads = loads.collect();
            followed.lanes.retain(|_, lane| lane.leave_behind(window.end));
            (followed.process.clone(), loads)
        };
        self.processes.values_mut().map(take).collect()
    }
}

impl Lane {
    /// Gives whether to keep the lane.
    fn leave_behind(&mut self, time_ns: u64) -> bool {
        self.windows_unsampled =
            if self.samples.is_empty() { self.windows_unsampled + 1 } else { 0 };
        self.samples.retain(|sample| sample.end_ns > time_ns);
        self.packets
            .retain(|_, sent| sent.end_ns.is_none_or(|end| end + KEPT_AFTER_END_NS > time_ns));
        self.lost = None;
        self.windows_unsampled < FORGOTTEN_AFTER_WINDOWS
    }

    /// The kernel that a sample saw. A packet that was lost was most likely one.
    fn kernel_of(&self, sample: &QueueSample) -> Option<&str> {
        if self.is_distrusted {
            return sample.index.map(|_| UNNAMED);
        }
        self.packets.get(&sample.index?).map_or(self.lost.map(|_| UNNAMED), Sent::kernel)
    }
}

fn gpu_load(lanes: &[(u64, &Lane)], window: &Range<u64>) -> GpuLoad {
    let rate = |count: u64| count as f64 * 1e9 / (window.end - window.start) as f64;
    let share = |part: u64, whole: u64| (whole > 0).then(|| 100.0 * part as f64 / whole as f64);
    // Each kernel's time and dispatches.
    let mut kernels = BTreeMap::<&str, (u64, u64)>::new();
    let (mut sampled, mut busy, mut queues, mut total) = (Vec::new(), Vec::new(), Vec::new(), 0);
    for &(queue, lane) in lanes {
        let (mut sampled_ns, mut busy_ns, mut dispatches) = (0, 0, lane.lost.unwrap_or(0));
        let has_ended = |sent: &&Sent| sent.end_ns.is_some_and(|end| window.contains(&end));
        for kernel in lane.packets.values().filter(has_ended).filter_map(Sent::kernel) {
            kernels.entry(kernel).or_default().1 += 1;
            dispatches += 1;
        }
        let mut last = None;
        for sample in &lane.samples {
            let span = sample.start_ns.max(window.start)..sample.end_ns.min(window.end);
            let Some(length @ 1..) = span.end.checked_sub(span.start) else { continue };
            (last, sampled_ns) = (Some(sample), sampled_ns + length);
            if let Some(kernel) = lane.kernel_of(sample) {
                kernels.entry(kernel).or_default().0 += length;
                busy_ns += length;
                busy.push(span.clone());
            }
            sampled.push(span);
        }
        total += dispatches;
        let oldest = last.filter(|sample| sample.index.is_some());
        queues.extend((last.is_some() || dispatches > 0).then(|| QueueLoad {
            queue,
            pending: last.map(|sample| sample.pending),
            dispatches_per_s: rate(dispatches),
            busy_percent: share(busy_ns, sampled_ns),
            oldest: oldest.map(|sample| lane.kernel_of(sample).unwrap_or("no kernel").to_owned()),
        }));
    }
    let sampled_ns = covered_ns(sampled);
    let mut kernels = Vec::from_iter(kernels);
    kernels.sort_by_key(|&(_, figures)| std::cmp::Reverse(figures));
    let kernels = kernels.into_iter().map(|(kernel, (time_ns, dispatches))| KernelLoad {
        kernel: kernel.to_owned(),
        dispatches_per_s: rate(dispatches),
        busy_percent: share(time_ns, sampled_ns),
    });
    let kernels: Vec<_> = kernels.collect();
    GpuLoad {
        dispatches_per_s: Some(rate(total)),
        estimated: lanes.iter().any(|(_, lane)| lane.lost.is_some()),
        busy_percent: share(covered_ns(busy), sampled_ns),
        top_kernel: kernels.iter().map(|load| &load.kernel).find(|name| *name != UNNAMED).cloned(),
        has_own_queue: lanes.iter().any(|(_, lane)| lane.is_programs),
        queues,
        kernels,
        ..GpuLoad::default()
    }
}

/// The length of the union of some spans.
fn covered_ns(mut spans: Vec<Range<u64>>) -> u64 {
    spans.sort_unstable_by_key(|span| span.start);
    let add = |(sum, end): (u64, u64), span: &Range<u64>| {
        (sum + span.end.saturating_sub(span.start.max(end)), end.max(span.end))
    };
    spans.iter().fold((0, 0), add).0
}

#[cfg(test)]
mod tests {
    use hsatrace_trace::{Barrier, Dispatch, Queue};

    use super::*;

    const TENTH: u64 = 100_000_000;

    #[test]
    fn queues_that_overlap_count_once_and_barriers_and_hung_kernels_finish_nothing() {
        let mut loads = Loads::new(0);
        loads.add(Record::Process(Box::default()));
        let heads =
            [(Some("gemm"), 0..4), (Some("add"), 2..5), (None, 0..9), (Some("hung"), 9..20)];
        for (queue, (name, tenths)) in (0..).zip(heads) {
            loads.add(Record::Queue(Queue { queue, gpu_id: Some(7), ..Queue::default() }));
            let (start_ns, end_ns, index) = (tenths.start * TENTH, tenths.end * TENTH, Some(0));
            let sample = QueueSample { queue, start_ns, end_ns, index, ..QueueSample::default() };
            loads.add(Record::QueueSample(sample));
            let end_ns = Some(end_ns).filter(|_| name != Some("hung"));
            let packet = Packet { queue, end_ns, ..Packet::default() };
            let kernel =
                name.map(|name| Arc::new(Kernel { kernel: name.into(), ..Kernel::default() }));
            loads.add(match kernel {
                Some(_) => Record::Dispatch(Dispatch { packet, kernel, ..Dispatch::default() }),
                None => Record::Barrier(Barrier { packet, waits_on: Vec::new() }),
            });
        }
        let mut figures = |tenths: u64| {
            let gpu = loads.take(tenths * TENTH).remove(0).1.remove(0);
            (gpu.dispatches_per_s, gpu.busy_percent, gpu.top_kernel)
        };
        assert_eq!(figures(10), (Some(2.0), Some(60.0), Some("gemm".into())));
        assert_eq!(figures(20), (Some(0.0), Some(100.0), Some("hung".into())));
        assert_eq!(figures(30), (Some(0.0), None, None));
    }
}
