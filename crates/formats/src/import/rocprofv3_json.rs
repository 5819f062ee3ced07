//! rocprofv3's `results.json`.

use hsatrace_trace::{
    Address, Dispatch, Kernel, Memory, MemoryCopy, MemoryOp, Owner, Packet, Process, Space,
};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Deserializer};

use super::{
    assembly::{Assembly, HostEvent, known},
    json::{Held, Item, Loose, Short, Spilled},
};
use crate::{
    error::{Result, refuse},
    rocprofv3,
    spill::{Key, pack_fields},
};

/// One process.
#[derive(Deserialize)]
pub(super) struct Run {
    metadata: Metadata,
    #[serde(default)]
    agents: Short<Loose>,
    #[serde(default)]
    strings: Strings,
    #[serde(default)]
    kernel_symbols: Spilled<Symbol>,
    buffer_records: Buffers,
}

#[derive(Deserialize)]
struct Metadata {
    pid: u32,
    #[serde(default)]
    node: Node,
    #[serde(default)]
    command: Short<String>,
    /// Only an export of ours has these two.
    rank: Option<u32>,
    world_size: Option<u32>,
}

#[derive(Default, Deserialize)]
struct Node {
    hostname: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Strings {
    buffer_records: Short<KindNames>,
    marker_api: Spilled<Message>,
}

#[derive(Deserialize)]
struct KindNames {
    kind: String,
    operations: Short<String>,
}

impl Held for KindNames {
    fn heap_bytes(&self) -> usize {
        self.kind.len() + self.operations.heap_bytes()
    }
}

/// A marker's text, by its correlation id.
#[derive(Default, Deserialize)]
struct Message {
    key: u64,
    value: String,
}

#[derive(Default, Deserialize)]
struct Symbol {
    kernel_id: u64,
    kernel_name: String,
    group_segment_size: Option<u32>,
    private_segment_size: Option<u32>,
    arch_vgpr_count: Option<u32>,
    accum_vgpr_count: Option<u32>,
    sgpr_count: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Buffers {
    kernel_dispatch: Spilled<Event>,
    hip_api: Spilled<Event>,
    hsa_api: Spilled<Event>,
    rccl_api: Spilled<Event>,
    kfd_api: Spilled<Event>,
    marker_api: Spilled<Event>,
    memory_copy: Spilled<Event>,
    memory_allocation: Spilled<Event>,
}

/// A record of any buffer.
#[derive(Default, Deserialize)]
struct Event {
    kind: usize,
    operation: i64,
    #[serde(default)]
    thread_id: u32,
    correlation_id: Correlation,
    start_timestamp: u64,
    end_timestamp: u64,
    stream_id: Option<Handle>,
    dispatch_info: Option<DispatchInfo>,
    src_agent_id: Option<Handle>,
    dst_agent_id: Option<Handle>,
    agent_id: Option<Handle>,
    #[serde(alias = "allocation_size")]
    bytes: Option<u64>,
    #[serde(default, deserialize_with = "address")]
    address: Option<Address>,
    /// In an export of ours, what the times are if they are not measurements.
    timing: Option<String>,
}

#[derive(Default, Deserialize)]
struct Correlation {
    internal: u64,
    ancestor: Option<u64>,
}

#[derive(Default, Deserialize)]
struct DispatchInfo {
    agent_id: Handle,
    queue_id: Handle,
    kernel_id: u64,
    private_segment_size: Option<u32>,
    group_segment_size: Option<u32>,
    workgroup_size: Dim3,
    grid_size: Dim3,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct Handle {
    handle: u64,
}

#[derive(Default, Deserialize)]
struct Dim3 {
    x: u32,
    y: u32,
    z: u32,
}

pack_fields!(Message: key value);
pack_fields!(Symbol: kernel_id kernel_name group_segment_size private_segment_size
    arch_vgpr_count accum_vgpr_count sgpr_count);
pack_fields!(Event: kind operation thread_id correlation_id start_timestamp end_timestamp
    stream_id dispatch_info src_agent_id dst_agent_id agent_id bytes address timing);
pack_fields!(Correlation: internal ancestor);
pack_fields!(DispatchInfo: agent_id queue_id kernel_id private_segment_size group_segment_size
    workgroup_size grid_size);
pack_fields!(Handle: handle);
pack_fields!(Dim3: x y z);

impl Item for Symbol {}

// Markers and their messages are both put in the order of correlation, to be read side by side.
impl Item for Message {
    fn order(&self) -> Option<Key> {
        Some([self.key, 0, 0, 0])
    }
}

impl Item for Event {
    fn order(&self) -> Option<Key> {
        Some([self.correlation_id.internal, 0, 0, 0])
    }
}

/// Releases give an address as a number, a handle or a hex string.
fn address<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Address>, D::Error> {
    let value = Loose::deserialize(from)?;
    let number = value.as_u64().or_else(|| value["handle"].as_u64());
    Ok(number.map(Address).or_else(|| Address::deserialize(&*value).ok()))
}

impl Run {
    pub fn add_to(mut self, assembly: &mut Assembly) -> Result<()> {
        let Metadata { pid, node, command: Short(command), rank, world_size } = self.metadata;
        (assembly.tool, assembly.host) = ("rocprofv3", node.hostname.and_then(known));
        let process = Process { command, rank, world_size, ..Process::default() };
        let mut tables = Tables {
            owner: assembly.process(pid, process)?,
            kinds: self.strings.buffer_records.0,
            messages: self.strings.marker_api,
            gpus: FxHashMap::default(),
            symbols: FxHashMap::default(),
        };
        for fields in self.agents.0 {
            let Some(handle) = fields["id"]["handle"].as_u64() else {
                refuse!("an entry of `agents` has no `id`")
            };
            if let Some(agent) = fields.as_object().and_then(rocprofv3::agent) {
                tables.gpus.insert(handle, assembly.agent(agent)?);
            }
        }
        while let Some(symbol) = self.kernel_symbols.next()? {
            assembly.reserve(symbol.kernel_name.len())?;
            tables.symbols.insert(symbol.kernel_id, symbol);
        }
        let Buffers { kernel_dispatch, hip_api, hsa_api, rccl_api, kfd_api, .. } =
            self.buffer_records;
        let Buffers { marker_api, memory_copy, memory_allocation, .. } = self.buffer_records;
        let calls = [hip_api, hsa_api, rccl_api, kfd_api, marker_api];
        for mut buffer in calls.into_iter().chain([kernel_dispatch, memory_copy, memory_allocation])
        {
            while let Some(event) = buffer.next()? {
                tables.add(&event, assembly)?;
            }
        }
        Ok(())
    }
}

/// What a process's records refer to.
struct Tables {
    owner: Owner,
    kinds: Vec<KindNames>,
    messages: Spilled<Message>,
    /// By agent handle. A CPU has `None`.
    gpus: FxHashMap<u64, Option<u32>>,
    symbols: FxHashMap<u64, Symbol>,
}

impl Tables {
    fn add(&mut self, event: &Event, assembly: &mut Assembly) -> Result<()> {
        let owner = self.owner;
        let times = [event.start_timestamp, event.end_timestamp];
        let measured = event.timing.is_none();
        let (tid, correlation) = (known(event.thread_id), known(event.correlation_id.internal));
        let stream = event.stream_id.map(|stream| Address(stream.handle));
        let agent = |id: Option<Handle>| self.gpus.get(&id?.handle).copied();
        if let Some(info) = &event.dispatch_info {
            let (gpu_id, queue) = (agent(Some(info.agent_id)).flatten(), info.queue_id.handle);
            let dispatch = Dispatch {
                packet: Packet {
                    owner,
                    tid,
                    gpu_id,
                    queue,
                    stream,
                    correlation,
                    ..Packet::default()
                },
                kernel: match self.symbols.get(&info.kernel_id) {
                    Some(s) => assembly.kernel(owner, &s.kernel_name, || Ok(s.details()))?,
                    None => None,
                },
                grid: Some(info.grid_size.sizes()),
                workgroup: Some(info.workgroup_size.sizes()),
                lds_bytes: info.group_segment_size,
                scratch_bytes: info.private_segment_size,
            };
            return assembly.dispatch(dispatch, times, measured);
        }
        let names = self.kinds.get(event.kind).and_then(|names| {
            Some((names.kind.as_str(), names.operations.0.get(event.operation as usize)?.as_str()))
        });
        let Some((kind, operation)) = names else {
            let Event { kind, operation, .. } = event;
            refuse!("`strings.buffer_records` does not name kind {kind}, operation {operation}")
        };
        let parent = event.correlation_id.ancestor.and_then(known);
        let host = HostEvent {
            owner,
            tid: event.thread_id,
            correlation,
            parent,
            stack: None,
            times,
            measured,
        };
        match kind {
            "MEMORY_COPY" => {
                let copy = MemoryCopy {
                    owner,
                    tid,
                    correlation,
                    stream,
                    bytes: event.bytes.and_then(known),
                    direction: rocprofv3::direction(operation),
                    src_gpu_id: agent(event.src_agent_id).flatten(),
                    dst_gpu_id: agent(event.dst_agent_id).flatten(),
                    ..MemoryCopy::default()
                };
                assembly.copy(copy, times, measured)
            }
            "MEMORY_ALLOCATION" => assembly.memory(Memory {
                owner,
                tid,
                correlation,
                time_ns: event.end_timestamp,
                op: if operation.ends_with("FREE") { MemoryOp::Free } else { MemoryOp::Allocate },
                space: agent(event.agent_id).map(|gpu| gpu.map_or(Space::Host, |_| Space::Device)),
                address: event.address,
                bytes: event.bytes.and_then(known),
                gpu_id: agent(event.agent_id).flatten(),
                ..Memory::default()
            }),
            _ if kind.starts_with("MARKER_CORE") => {
                let message = self.messages.find([event.correlation_id.internal, 0, 0, 0])?;
                assembly.marker(host, message.map(|m| m.value).as_deref(), Some(operation))
            }
            _ => assembly.api_event(host, kind, operation),
        }
    }
}

impl Symbol {
    fn details(&self) -> Kernel {
        Kernel {
            lds_bytes: self.group_segment_size,
            scratch_bytes: self.private_segment_size,
            vgprs: self.arch_vgpr_count,
            accum_vgprs: self.accum_vgpr_count,
            sgprs: self.sgpr_count,
            ..Kernel::default()
        }
    }
}

impl Dim3 {
    fn sizes(&self) -> [u32; 3] {
        [self.x, self.y, self.z]
    }
}
