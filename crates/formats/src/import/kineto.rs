//! The JSON of Kineto, PyTorch's profiler. Its operators and Python frames have no record here.

use hsatrace_trace::{
    Address, Agent, Direction, Dispatch, Domain, Kernel, MemoryCopy, Owner, Packet, Process,
};
use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::Value;

use super::{
    assembly::{Assembly, HostEvent, Times, known},
    json::{Held, Item, Loose, Short, Spilled},
};
use crate::{
    error::{Result, refuse},
    spill::{Key, Pack, Sorter, pack_fields, pack_variants},
};

/// What we read of a file.
#[derive(Default)]
pub(super) struct Trace {
    pub events: Spilled<Event>,
    pub devices: Short<Device>,
    pub job: Option<Job>,
    pub epoch_ns: Option<u64>,
    pub host: Option<String>,
    pub through_roctracer: bool,
}

#[derive(Clone, Copy, Default, Deserialize)]
pub(super) struct Job {
    rank: Option<u32>,
    world_size: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Device {
    name: Option<String>,
    total_global_mem: Option<u64>,
    num_sms: Option<u32>,
}

impl Held for Device {
    fn heap_bytes(&self) -> usize {
        self.name.as_ref().map_or(0, String::len)
    }
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Category {
    #[serde(alias = "cuda_driver", alias = "Runtime")]
    CudaRuntime,
    UserAnnotation,
    #[serde(alias = "Kernel", alias = "gpu_memset", alias = "Memset")]
    Kernel,
    #[serde(alias = "Memcpy")]
    GpuMemcpy,
    // Only an export of ours has these three.
    HsaApi,
    RcclApi,
    KfdApi,
    #[default]
    #[serde(other)]
    Other,
}

/// An event as it is written. Which type a field has depends on the category.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Written {
    ph: String,
    cat: Category,
    name: String,
    pid: Loose,
    tid: Loose,
    ts: Loose,
    dur: Loose,
    args: Option<Arguments>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    correlation: Loose,
    device: Loose,
    stream: Loose,
    grid: Loose,
    block: Loose,
    bytes: Loose,
    #[serde(rename = "shared memory")]
    shared_memory: Loose,
    /// In an export of ours: the process of GPU work, and what its times are.
    host_pid: Loose,
    timing: Loose,
}

#[derive(Default, Deserialize)]
#[serde(from = "Written")]
pub(super) struct Event {
    category: Category,
    name: String,
    /// The process, which Kineto does not give for GPU work.
    pid: Option<u32>,
    tid: u32,
    times: Option<Times>,
    measured: bool,
    correlation: Option<u64>,
    device: Option<u32>,
    stream: Option<u64>,
    grid: Option<[u32; 3]>,
    /// The grid as it is written.
    plain_grid: Option<[u32; 3]>,
    workgroup: Option<[u32; 3]>,
    bytes: Option<u64>,
    lds_bytes: Option<u32>,
}

pack_variants!(Category);
pack_fields!(Event: category name pid tid times measured correlation device stream grid plain_grid workgroup
    bytes lds_bytes);

impl Category {
    fn is_gpu_work(self) -> bool {
        matches!(self, Self::Kernel | Self::GpuMemcpy)
    }
}

impl Item for Event {
    /// Host events go first, since they tell whose the GPU work is.
    fn order(&self) -> Option<Key> {
        let key = [self.category.is_gpu_work().into(), self.correlation.unwrap_or(0), 0, 0];
        (self.category != Category::Other).then_some(key)
    }
}

fn number<T: TryFrom<u64>>(value: &Value) -> Option<T> {
    value.as_u64().or_else(|| value.as_str()?.parse().ok())?.try_into().ok()
}

/// Microseconds as nanoseconds. The fraction is scaled apart, since the product would be rounded.
fn nanoseconds(value: &Value) -> Option<u64> {
    let micros = value.as_f64().or_else(|| value.as_str()?.parse().ok()).filter(|&us| us >= 0.0)?;
    (micros as u64).checked_mul(1000)?.checked_add((micros.fract() * 1000.0).round() as u64)
}

impl From<Written> for Event {
    fn from(event: Written) -> Self {
        let args = event.args.unwrap_or_default();
        let on_gpu = event.cat.is_gpu_work();
        let start = nanoseconds(&event.ts);
        let length = nanoseconds(&event.dur).filter(|_| event.ph == "X");
        let block = <[u32; 3]>::deserialize(&*args.block).ok();
        // In workgroups, of which the last may be a fraction.
        let grid = <[f64; 3]>::deserialize(&*args.grid).ok().zip(block).map(|(grid, block)| {
            std::array::from_fn(|axis| (grid[axis] * f64::from(block[axis])).round() as u32)
        });
        Self {
            category: if ["X", "B"].contains(&&*event.ph) { event.cat } else { Category::Other },
            name: event.name,
            pid: number(if on_gpu { &args.host_pid } else { &event.pid }),
            tid: event.tid.as_i64().map_or(number(&event.tid).unwrap_or(0), |tid| tid as u32),
            times: start.map(|start| [start, start.saturating_add(length.unwrap_or(0))]),
            measured: length.is_some() && args.timing.as_str().is_none_or(|t| t == "measured"),
            correlation: number(&args.correlation).and_then(known),
            device: number(&args.device),
            stream: number(&args.stream).or(number(&event.tid)),
            grid,
            plain_grid: Deserialize::deserialize(&*args.grid).ok(),
            workgroup: block,
            bytes: number(&args.bytes),
            lds_bytes: number(&args.shared_memory),
        }
    }
}

pub(super) fn add(trace: Trace, assembly: &mut Assembly) -> Result<()> {
    let Trace { mut events, devices: Short(devices), job, epoch_ns, host, through_roctracer } =
        trace;
    let Job { rank, world_size } = job.unwrap_or_default();
    (assembly.tool, assembly.host, assembly.epoch_ns) = ("kineto", host, epoch_ns);
    let mut owners = FxHashMap::<u32, Owner>::default();
    let mut first_pid = None;
    let mut place = |event: &Event, assembly: &mut Assembly| {
        let Event { tid, correlation, measured, times: Some(times), .. } = *event else {
            refuse!("an event of {:.80} has no `ts` that is a time", event.name)
        };
        let pid = event.pid.or(first_pid).unwrap_or(0);
        first_pid.get_or_insert(pid);
        let process = || Process { rank, world_size, ..Process::default() };
        let owner =
            owners.get(&pid).map_or_else(|| assembly.process(pid, process()), |o| Ok(*o))?;
        owners.insert(pid, owner);
        Ok(HostEvent { owner, tid, correlation, parent: None, times, measured })
    };
    // With roctracer, Kineto copies the grid of these launches, which is in work-items already.
    let counts_items = ["hipExtModuleLaunchKernel", "hipHccModuleLaunchKernel"];
    let launch = |event: &Event| [event.correlation.unwrap_or(0), 0, 0, 0];
    let mut such_launches = Sorter::new(4 << 20);
    let mut next = events.next()?;
    while let Some(event) = next.take_if(|event| !event.category.is_gpu_work()) {
        if through_roctracer && counts_items.contains(&&*event.name) {
            such_launches.push(launch(&event), |out| true.pack(out))?;
        }
        let host = place(&event, assembly)?;
        match event.category {
            Category::UserAnnotation => assembly.marker(host, Some(&event.name), None)?,
            Category::HsaApi => assembly.call(host, Domain::Hsa, &event.name)?,
            Category::RcclApi => assembly.call(host, Domain::Rccl, &event.name)?,
            Category::KfdApi => assembly.call(host, Domain::Kfd, &event.name)?,
            _ => assembly.call(host, Domain::Hip, &event.name)?,
        }
        next = events.next()?;
    }
    let mut such_launches = such_launches.finish()?;
    while let Some(mut event) = next {
        if such_launches.find::<bool>(launch(&event))?.is_some() {
            event.grid = event.plain_grid;
        }
        add_gpu_work(&event, &place(&event, assembly)?, &devices, assembly)?;
        next = events.next()?;
    }
    Ok(())
}

fn add_gpu_work(
    event: &Event,
    &HostEvent { owner, correlation, times, measured, .. }: &HostEvent,
    devices: &[Device],
    assembly: &mut Assembly,
) -> Result<()> {
    let gpu_id = match event.device {
        Some(node) if assembly.has_agent(node) => assembly.gpu(node)?,
        Some(node) => assembly.agent(agent(node, devices))?,
        None => None,
    };
    let stream = event.stream.map(Address);
    if event.category == Category::Kernel {
        let queue = event.stream.unwrap_or(0);
        let dispatch = Dispatch {
            packet: Packet { owner, gpu_id, queue, stream, correlation, ..Packet::default() },
            kernel: assembly.kernel(owner, &event.name, || Ok(Kernel::default()))?,
            grid: event.grid,
            workgroup: event.workgroup,
            lds_bytes: event.lds_bytes,
            scratch_bytes: None,
        };
        return assembly.dispatch(dispatch, times, measured);
    }
    let (direction, src_gpu_id, dst_gpu_id) = match event.name.split(' ').nth(1) {
        Some("HtoH") => (Some(Direction::HostToHost), None, None),
        Some("HtoD") => (Some(Direction::HostToDevice), None, gpu_id),
        Some("DtoH") => (Some(Direction::DeviceToHost), gpu_id, None),
        Some("DtoD") => (Some(Direction::DeviceToDevice), gpu_id, gpu_id),
        Some("PtoP") => (Some(Direction::DeviceToDevice), gpu_id, None),
        _ => (None, None, None),
    };
    let copy = MemoryCopy { owner, correlation, stream, bytes: event.bytes, ..Default::default() };
    assembly.copy(MemoryCopy { direction, src_gpu_id, dst_gpu_id, ..copy }, times, measured)
}

/// On ROCm an event names its GPU by KFD node and `deviceProperties` by HIP's ordinal, so the two
/// cannot be joined. A property is known only if all the devices agree on it.
fn agent(node: u32, devices: &[Device]) -> Agent {
    fn shared<T: PartialEq>(devices: &[Device], get: fn(&Device) -> Option<T>) -> Option<T> {
        let first = get(devices.first()?);
        devices.iter().all(|device| get(device) == first).then_some(first)?
    }
    Agent {
        node,
        gpu_id: Some(node),
        product: shared(devices, |device| device.name.clone()).and_then(known),
        compute_units: shared(devices, |device| device.num_sms),
        vram_bytes: shared(devices, |device| device.total_global_mem),
        ..Agent::default()
    }
}
