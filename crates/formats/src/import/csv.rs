//! rocprofv3's CSV files, in the dialects of ROCm 6.2 onwards and of `rocpd convert`, and the
//! kernels' files of rocprof v1 and v2.

use std::{io::BufRead, path::Path};

use hsatrace_trace::{
    Address, AgentType, Direction, Dispatch, Kernel, Memory, MemoryCopy, MemoryOp, Owner, Packet,
    Process, Space,
};
use rustc_hash::FxHashMap;
use serde_json::Value;

use super::{
    assembly::{Assembly, HostEvent, known},
    files, in_file,
    sheet::Sheet,
    unmeasured::Unmeasured,
    unpacked,
};
use crate::{
    error::{Result, refuse},
    rocprofv3,
};

/// Reads the set that `named` belongs to, or `content`, which is its own, if it is in none.
pub(super) fn read(named: &Path, content: impl BufRead, assembly: &mut Assembly) -> Result<()> {
    assembly.tool = "rocprofv3";
    let prefix = files::csv_prefix(named).map(Path::new).and_then(Path::file_name);
    let mut set = Set {
        assembly,
        pid_in_name: prefix.and_then(|name| name.to_str()?.rsplit(['_', '-']).next()?.parse().ok()),
        processes: FxHashMap::default(),
        threads: FxHashMap::default(),
        first_processes: FxHashMap::default(),
        logical_nodes: FxHashMap::default(),
        counted: FxHashMap::default(),
        unmeasured: Unmeasured::default(),
    };
    let paths = files::csv_set(named);
    if paths.is_empty() {
        return set.read(content);
    }
    for path in &paths {
        set.unmeasured = Unmeasured::beside(path)?;
        let result = unpacked(path).map_err(Into::into).and_then(|(input, _)| set.read(input));
        result.map_err(|error| if path == named { error } else { in_file(path, &error) })?;
        // A fault in a later file is told when its turn comes.
        if *path == paths[0]
            && paths[1..].iter().any(|it| set.has_other_labels(it).unwrap_or(false))
        {
            set.logical_nodes.clear();
        }
    }
    Ok(())
}

/// The maps are keyed by `Guid` too, since `rocpd convert` puts several runs in one file.
struct Set<'a> {
    assembly: &'a mut Assembly,
    pid_in_name: Option<u32>,
    processes: FxHashMap<(String, u32), Owner>,
    threads: FxHashMap<(String, u32), Owner>,
    first_processes: FxHashMap<String, Owner>,
    /// The node of each `Logical_Node_Id`, which skips the GPUs that a job was not given.
    logical_nodes: FxHashMap<u32, u32>,
    /// The dispatches that have had a counter's row: a bit for each id.
    counted: FxHashMap<(Owner, u64), u64>,
    /// Of the file being read.
    unmeasured: Unmeasured,
}

impl Set<'_> {
    fn read<R: BufRead>(&mut self, input: R) -> Result<()> {
        let mut sheet = Sheet::open(input)?;
        let add_row = match () {
            () if sheet.has("node_id") => Self::agent,
            () if sheet.has("counter_name") => {
                let notice = "Counters were collected, which runs one kernel at a time: the gaps between kernels are the profiler's.";
                self.assembly.notices.insert(notice.to_owned());
                Self::counter
            }
            () if sheet.has("kernel_name") => {
                if !sheet.has("agent_id") {
                    self.assembly.tool = "rocprof";
                }
                Self::dispatch
            }
            () if sheet.has("function") && sheet.has("domain") => Self::api_event,
            () if sheet.has("direction") => Self::copy,
            () if sheet.has("allocation_size") => Self::memory,
            () => refuse!("its columns are not those of a kernel, API, copy or allocation trace"),
        };
        while sheet.advance()? {
            sheet.check_kind()?;
            add_row(self, &mut sheet)?;
        }
        Ok(())
    }

    /// Only calls give their process. Other rows go by their thread, or else the set's process.
    fn owner(&mut self, row: &Sheet<impl BufRead>) -> Result<Owner> {
        let (guid, pid, tid) =
            (row.text("guid"), row.number("process_id")?, row.number("thread_id")?);
        let thread = (guid.clone(), tid.unwrap_or(0));
        let by_thread = self.threads.get(&thread).or(self.first_processes.get(&guid));
        if let Some(&owner) = by_thread.filter(|owner| pid.is_none_or(|pid| pid == owner.pid)) {
            return Ok(owner);
        }
        let process = (guid.clone(), pid.or(self.pid_in_name).or(tid).unwrap_or(0));
        let owner = match self.processes.get(&process) {
            Some(&owner) => owner,
            None => self.assembly.process(process.1, Process::default())?,
        };
        if self.threads.insert(thread, owner).is_none() {
            self.assembly.reserve(3 * guid.len())?;
        }
        self.processes.insert(process, owner);
        self.first_processes.entry(guid).or_insert(owner);
        Ok(owner)
    }

    /// Whether a kernel of this file is on an agent that is no GPU by its logical id. Then the
    /// labels are node ids, as `--agent-index absolute` gives them.
    fn has_other_labels(&self, path: &Path) -> Result<bool> {
        if self.logical_nodes.iter().all(|(logical, node)| logical == node) {
            return Ok(false);
        }
        let mut sheet = Sheet::open(unpacked(path)?.0)?;
        while sheet.has("kernel_name") && sheet.advance()? {
            if let Ok(label) = sheet.constant("agent_id").trim_start_matches("AGENT").trim().parse()
            {
                let node = self.logical_nodes.get(&label);
                if !self.assembly.agents().any(|it| Some(&it.node) == node && it.gpu_id.is_some()) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// The node of `Agent 4` or `4`, or of `GPU 0`, which counts GPUs only.
    fn node(&self, row: &Sheet<impl BufRead>, column: &str) -> Result<Option<u32>> {
        let label = row.constant(column);
        let (word, number) = label.split_once(' ').unwrap_or(("", &label));
        let node = |id: u32| self.logical_nodes.get(&id).copied().unwrap_or(id);
        let agent_type = match word {
            "GPU" => AgentType::Gpu,
            "CPU" => AgentType::Cpu,
            "AGENT" if let Ok(id) = number.trim().parse() => return Ok(Some(node(id))),
            // `rocpd convert` writes this for a free.
            _ if label == "\"" => return Ok(None),
            _ => return Ok(row.number(column)?.map(node)),
        };
        let Ok(place) = number.trim().parse::<u32>() else { return row.number(column) };
        let mut agents = self.assembly.agents().filter(|agent| agent.agent_type == agent_type);
        let listed = agents.nth(place as usize).filter(|agent| !agent.properties.is_empty());
        Ok(listed.map(|agent| agent.node).or((agent_type == AgentType::Gpu).then_some(place)))
    }

    fn gpu(&mut self, row: &Sheet<impl BufRead>, column: &str) -> Result<Option<u32>> {
        self.node(row, column)?.map_or(Ok(None), |node| self.assembly.gpu(node))
    }

    fn agent<R: BufRead>(&mut self, row: &mut Sheet<R>) -> Result<()> {
        let node = row.required("node_id")?;
        if let Some(logical) = row.number("logical_node_id")?
            && self.logical_nodes.insert(logical, node).is_none()
        {
            self.assembly.reserve(0)?;
        }
        let value = |name: &str| match row.number::<u64>(name) {
            Ok(Some(number)) => Value::from(number),
            _ => Value::from(row.text(name)),
        };
        let fields = row.column_names().map(|name| (name.clone(), value(name))).collect();
        rocprofv3::agent(&fields).map_or(Ok(()), |agent| self.assembly.agent(agent).map(drop))
    }

    fn api_event<R: BufRead>(&mut self, row: &mut Sheet<R>) -> Result<()> {
        let event = HostEvent {
            stack: None,
            times: row.times()?,
            owner: self.owner(row)?,
            tid: row.required("thread_id")?,
            correlation: correlation(row)?,
            parent: None,
            measured: self.unmeasured.spares(row)?,
        };
        let category = row.constant("domain");
        let name = if category.starts_with("MARKER") { Sheet::text } else { Sheet::name };
        match &*name(row, "function") {
            // `rocpd convert` may give the function in place of its text.
            function @ ("roctxMarkA" | "roctxThreadRangeA" | "roctxProcessRangeA") => {
                self.assembly.marker(event, None, Some(function))
            }
            name => self.assembly.api_event(event, &category, name),
        }
    }

    /// A dispatch has a row for each counter.
    fn counter<R: BufRead>(&mut self, row: &mut Sheet<R>) -> Result<()> {
        let (owner, id) = (self.owner(row)?, row.required::<u64>("dispatch_id")?);
        let bits = self.counted.entry((owner, id / 64)).or_default();
        match std::mem::replace(bits, *bits | 1 << (id % 64)) {
            0 => self.assembly.reserve(0).and_then(|()| self.dispatch(row)),
            before if before >> (id % 64) & 1 == 0 => self.dispatch(row),
            _ => Ok(()),
        }
    }

    fn dispatch<R: BufRead>(&mut self, row: &mut Sheet<R>) -> Result<()> {
        let (times, owner) = (row.times()?, self.owner(row)?);
        let sizes = |[x, y, z]: [&str; 3]| -> Result<_> {
            let (x, y, z) = (row.number(x)?, row.number(y)?, row.number(z)?);
            Ok(x.zip(y).zip(z).map(|((x, y), z)| [x, y, z]))
        };
        let details = || {
            Ok(Kernel {
                vgprs: row.number("vgpr_count")?,
                accum_vgprs: row.number("accum_vgpr_count")?,
                sgprs: row.number("sgpr_count")?,
                lds_bytes: row.number("lds_block_size")?,
                ..Kernel::default()
            })
        };
        let dispatch = Dispatch {
            packet: Packet {
                owner,
                tid: row.number("thread_id")?.and_then(known),
                gpu_id: self.gpu(row, if row.has("agent_id") { "agent_id" } else { "gpu_id" })?,
                queue: row.number("queue_id")?.unwrap_or(0),
                stream: row.number("stream_id")?.map(Address),
                correlation: correlation(row)?,
                ..Packet::default()
            },
            kernel: self.assembly.kernel(owner, &row.name("kernel_name"), details)?,
            grid: sizes(["grid_size_x", "grid_size_y", "grid_size_z"])?,
            workgroup: sizes(["workgroup_size_x", "workgroup_size_y", "workgroup_size_z"])?,
            // `LDS_Block_Size` leaves out the launch's dynamic LDS, so it is the kernel's figure.
            lds_bytes: row.number("group_segment_size")?,
            scratch_bytes: row.number("scratch_size")?.or(row.number("private_segment_size")?),
        };
        self.assembly.dispatch(dispatch, times, self.unmeasured.spares(row)?)
    }

    fn copy<R: BufRead>(&mut self, row: &mut Sheet<R>) -> Result<()> {
        use Direction::{DeviceToDevice, DeviceToHost, HostToDevice};
        let (times, direction) = (row.times()?, rocprofv3::direction(&row.constant("direction")));
        let mut copy = MemoryCopy {
            owner: self.owner(row)?,
            correlation: correlation(row)?,
            stream: row.number("stream_id")?.map(Address),
            direction,
            ..MemoryCopy::default()
        };
        if matches!(direction, Some(DeviceToHost | DeviceToDevice)) {
            copy.src_gpu_id = self.gpu(row, "source_agent_id")?;
        }
        if matches!(direction, Some(HostToDevice | DeviceToDevice)) {
            copy.dst_gpu_id = self.gpu(row, "destination_agent_id")?;
        }
        self.assembly.copy(copy, times, self.unmeasured.spares(row)?)
    }

    fn memory<R: BufRead>(&mut self, row: &mut Sheet<R>) -> Result<()> {
        let node = self.node(row, "agent_id")?;
        let holder =
            self.assembly.agents().find(|agent| Some(agent.node) == node).map(|a| a.gpu_id);
        let freed = row.constant("operation").ends_with("FREE");
        let memory = Memory {
            time_ns: row.times()?[1],
            owner: self.owner(row)?,
            correlation: correlation(row)?,
            op: if freed { MemoryOp::Free } else { MemoryOp::Allocate },
            space: holder.map(|gpu_id| gpu_id.map_or(Space::Host, |_| Space::Device)),
            address: row.address("address")?,
            bytes: row.number("allocation_size")?.and_then(known),
            gpu_id: holder.flatten(),
            ..Memory::default()
        };
        self.assembly.memory(memory)
    }
}

fn correlation(row: &Sheet<impl BufRead>) -> Result<Option<u64>> {
    Ok(row.number("correlation_id")?.and_then(known))
}
