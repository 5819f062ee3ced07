//! The JSON of Kineto, PyTorch's profiler.

mod event;
mod stacks;

use event::{Category, Collective, Event};
use hsatrace_trace::{
    Address, Agent, Args, Direction, Dispatch, Domain, Kernel, MemoryCopy, Owner, Packet, Process,
    Value,
};
use rustc_hash::FxHashMap;
use serde::Deserialize;
use stacks::Nesting;

use super::{
    assembly::{Assembly, HostEvent, known},
    json::{Held, Short},
};
use crate::{
    error::{Result, refuse},
    kineto::DATATYPES,
    spill::{Pack, Sorter},
};

/// Kineto copies the grid of these launches, which is in work-items already.
const COUNT_ITEMS: [&str; 2] = ["hipExtModuleLaunchKernel", "hipHccModuleLaunchKernel"];

/// What we read of a file.
#[derive(Default)]
pub(super) struct Trace {
    /// By correlation, a call before its GPU work.
    events: Option<Sorter>,
    nesting: Option<Nesting>,
    /// That of the first host event. GPU work names no process, and is taken to be its.
    first_pid: Option<u32>,
    is_rocprof_v1: bool,
    pub devices: Short<Device>,
    pub job: Option<Job>,
    pub epoch_ns: Option<u64>,
    pub host: Option<String>,
    /// Whether it is an export of hsatrace.
    pub is_ours: bool,
}

impl Trace {
    pub fn take(&mut self, event: Event) -> Result<()> {
        self.is_rocprof_v1 |= event.is_rocprof_v1;
        if event.category.is_frame() || event.category == Category::CudaRuntime {
            self.nesting.get_or_insert_default().add(&event)?;
        }
        if event.category == Category::Other || event.category.is_frame() {
            return Ok(());
        }
        self.first_pid = self.first_pid.or(event.pid);
        let key = [event.correlation.unwrap_or(0), event.category.is_gpu_work().into(), 0, 0];
        let events = self.events.get_or_insert_with(|| Sorter::new(4 << 20));
        Ok(events.push(key, |out| event.pack(out))?)
    }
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

pub(super) fn add(trace: Trace, assembly: &mut Assembly) -> Result<()> {
    let Trace {
        events,
        nesting,
        first_pid,
        is_rocprof_v1,
        devices: Short(devices),
        job,
        epoch_ns,
        host,
        is_ours,
    } = trace;
    if is_rocprof_v1 {
        refuse!("it is the JSON of rocprof v1, which is not read: name the CSV file beside it");
    }
    let Some(events) = events else { return Ok(()) };
    let Job { rank, world_size } = job.unwrap_or_default();
    (assembly.tool, assembly.host, assembly.epoch_ns) = ("kineto", host, epoch_ns);
    let mut owners = FxHashMap::<u32, Owner>::default();
    let mut place = |event: &Event, assembly: &mut Assembly| {
        let Event { tid, correlation, measured, times: Some(times), .. } = *event else {
            refuse!("an event of {:.80} has no `ts` that is a time", event.name)
        };
        let pid = event.pid.or(first_pid).unwrap_or(0);
        let process = || Process { rank, world_size, ..Process::default() };
        let owner =
            owners.get(&pid).map_or_else(|| assembly.process(pid, process()), |o| Ok(*o))?;
        owners.insert(pid, owner);
        Ok(HostEvent { owner, tid, correlation, parent: None, stack: None, times, measured })
    };
    let (stacks, mut numbers) = nesting.unwrap_or_default().finish(assembly)?;
    // The latest host event waits for its GPU work, which may give it a parent.
    let (mut events, mut held) = (events.finish()?, None::<(Event, HostEvent)>);
    while let Some((_, mut event)) = events.next::<Event>()? {
        let mut placed = place(&event, assembly)?;
        if !event.category.is_gpu_work() {
            placed.stack = numbers.find([event.correlation.unwrap_or(0), 0, 0, 0])?;
            held.replace((event, placed)).map_or(Ok(()), |it| add_host_event(it, assembly))?;
            continue;
        }
        // An export of ours has its grids in workgroups, and its own events for RCCL's calls.
        if !is_ours {
            let launch = held
                .as_mut()
                .filter(|(it, _)| it.correlation.is_some() && it.correlation == event.correlation);
            if launch.as_ref().is_some_and(|(it, _)| COUNT_ITEMS.contains(&&*it.name)) {
                event.grid = event.plain_grid;
            }
            if let Some(collective) = event.collective.take() {
                add_collective(collective, &placed, launch.map(|it| &mut it.1), assembly)?;
            }
        }
        add_gpu_work(&event, &placed, &devices, assembly)?;
    }
    for (number, (pid, frames)) in (0..).zip(stacks) {
        assembly.stacks.extend(owners.get(&pid).map(|&owner| (owner, number, frames)));
    }
    held.map_or(Ok(()), |it| add_host_event(it, assembly))
}

fn add_host_event((event, placed): (Event, HostEvent), assembly: &mut Assembly) -> Result<()> {
    let domain = match event.category {
        Category::UserAnnotation => return assembly.marker(placed, Some(&event.name), None),
        Category::HsaApi => Domain::Hsa,
        Category::RcclApi => Domain::Rccl,
        Category::KfdApi => Domain::Kfd,
        _ if event.name.trim_start_matches('_').starts_with("cu") => Domain::Cuda,
        _ => Domain::Hip,
    };
    assembly.call(placed, domain, &event.name)
}

/// Adds a call with no length just before the kernel's launch, as its parent, or else in its place.
fn add_collective(
    of: Collective,
    kernel: &HostEvent,
    launch: Option<&mut HostEvent>,
    assembly: &mut Assembly,
) -> Result<()> {
    let call = match &launch {
        Some(launch) => HostEvent { correlation: None, ..**launch },
        None => HostEvent { tid: 0, ..*kernel },
    };
    let call = HostEvent {
        times: [call.times[0].saturating_sub(1); 2],
        measured: false,
        parent: None,
        stack: None,
        ..call
    };
    let datatype = DATATYPES.iter().find(|row| Some(row.0) == of.dtype.as_deref());
    let bytes = datatype.and_then(|row| of.count?.checked_mul(row.2));
    let number = |value: Option<u64>| value.map_or(Value::Unknown, Value::Unsigned);
    let text = |value: Option<String>| value.map_or(Value::Unknown, |it| Value::Text(it.into()));
    let arguments = [
        ("count", number(of.count)),
        ("out_count", number(of.out_count)),
        ("datatype", text(datatype.map(|row| row.1.to_owned()).or(of.dtype))),
        ("bytes", number(bytes)),
        ("world_size", number(of.group_size)),
        ("comm_id", text(of.group)),
        ("sequence", number(of.sequence)),
    ];
    let (params, mut args) = (arguments.each_ref().map(|it| it.0), Args::default());
    arguments.into_iter().for_each(|(_, value)| args.push(value));
    let correlation = assembly.call_with(call, Domain::Rccl, &of.name, &params, args)?;
    if let Some(launch) = launch {
        launch.parent.get_or_insert(correlation);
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
