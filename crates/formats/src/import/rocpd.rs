//! rocprofv3's rocpd database, schema 3.

use std::path::Path;

use hsatrace_trace::{
    Address, Agent, AgentType, Dispatch, Kernel, Memory, MemoryCopy, MemoryOp, Owner, Packet,
    Process, Space, ranks,
};
use rusqlite::{Connection, OpenFlags, Row, config::DbConfig, limits::Limit, types::ValueRef};
use rustc_hash::FxHashMap;
use serde_json::Value;

use super::assembly::{Assembly, HostEvent, Times, known};
use crate::{
    error::{Result, refuse},
    rocprofv3,
};

const MAX_VALUE_BYTES: i32 = 4 << 20;

/// Opens a database, and gives the suffix of each run's tables. It fails if there are none.
pub(super) fn open(path: &Path) -> Result<(Connection, Vec<String>)> {
    let database = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    database.set_limit(Limit::SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)?;
    // A view is a program, which need never end. Only the tables are read.
    database.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_VIEW, false)?;
    database.set_db_config(DbConfig::SQLITE_DBCONFIG_TRUSTED_SCHEMA, false)?;
    let suffixes = suffixes(&database, "rocpd_info_process")?;
    if !suffixes.is_empty() {
        return Ok((database, suffixes));
    }
    let has = |condition| {
        database.prepare(&format!("SELECT 1 FROM sqlite_schema WHERE {condition}"))?.exists([])
    };
    if has("name = 'rocpd_op'")? {
        refuse!(
            "it is a database of RPD (rocmProfileData), which is not read: profile with rocprofv3"
        );
    }
    if has("sql GLOB '*BeginNs*'")? {
        refuse!("it is the database of rocprof v1, which is not read: name the CSV file beside it");
    }
    refuse!("this SQLite database is not rocprofv3's rocpd: it has no rocpd_info_process table")
}

fn suffixes(database: &Connection, table: &str) -> Result<Vec<String>> {
    let query = "SELECT substr(name, length(?1) + 1) FROM sqlite_schema
        WHERE type = 'table' AND name GLOB ?1 || '*' AND name NOT GLOB '*[^0-9A-Za-z_]*'";
    Ok(database.prepare(query)?.query_map([table], |row| row.get(0))?.collect::<Result<_, _>>()?)
}

fn check_version(row: Cells<'_>) -> Result<()> {
    match row.text(0).split('.').next().unwrap_or_default() {
        "3" => Ok(()),
        major => refuse!(
            "it is rocpd of schema {major:.20}, and only schema 3 is read: make CSV files of it with `rocpd convert -f csv`"
        ),
    }
}

pub(super) fn read(path: &Path, assembly: &mut Assembly) -> Result<()> {
    let (database, runs) = open(path)?;
    for suffix in suffixes(&database, "rocpd_metadata")? {
        Tables { database: &database, suffix }.each(VERSION, check_version)?;
    }
    assembly.tool = "rocprofv3";
    for suffix in runs {
        let tables = Tables { database: &database, suffix };
        let mut run = Run { assembly, owners: FxHashMap::default(), gpus: FxHashMap::default() };
        tables.each(PROCESSES, |row| run.process(row))?;
        tables.each(THREADS, |row| run.thread(row))?;
        tables.each(AGENTS, |row| run.agent(row))?;
        tables.each(REGIONS, |row| run.region(row))?;
        tables.each(SAMPLES, |row| run.region(row))?;
        tables.each(DISPATCHES, |row| run.dispatch(row))?;
        tables.each(COPIES, |row| run.copy(row))?;
        tables.each(ALLOCATIONS, |row| run.memory(row))?;
    }
    Ok(())
}

// In these, `@` stands for the run's suffix. Joins are outer, so that no row vanishes.
const VERSION: &str =
    "SELECT CAST(value AS TEXT) FROM rocpd_metadata@ WHERE tag = 'schema_version'";
const PROCESSES: &str = "SELECT p.id, p.pid, p.ppid, p.command, p.environment, n.hostname
    FROM rocpd_info_process@ p LEFT JOIN rocpd_info_node@ n ON n.id = p.nid";
const THREADS: &str = "SELECT pid, tid, name FROM rocpd_info_thread@ WHERE name != ''";
const AGENTS: &str =
    "SELECT id, absolute_index, type, name, product_name, extdata FROM rocpd_info_agent@";

// Each of these starts with the columns that `Run::event` reads.
const REGIONS: &str = "SELECT r.pid, t.tid, e.stack_id, e.parent_stack_id, r.start, r.end,
        e.extdata, category.string, name.string
    FROM rocpd_region@ r LEFT JOIN rocpd_event@ e ON e.id = r.event_id
    LEFT JOIN rocpd_info_thread@ t ON t.id = r.tid
    LEFT JOIN rocpd_string@ category ON category.id = e.category_id
    LEFT JOIN rocpd_string@ name ON name.id = r.name_id";
const SAMPLES: &str = "SELECT k.pid, t.tid, e.stack_id, e.parent_stack_id, s.timestamp,
        s.timestamp, e.extdata, category.string, 'roctxMarkA'
    FROM rocpd_sample@ s LEFT JOIN rocpd_event@ e ON e.id = s.event_id
    LEFT JOIN rocpd_track@ k ON k.id = s.track_id LEFT JOIN rocpd_info_thread@ t ON t.id = k.tid
    LEFT JOIN rocpd_string@ category ON category.id = e.category_id
    WHERE category.string GLOB 'MARKER*'";
const DISPATCHES: &str = "SELECT d.pid, t.tid, e.stack_id, NULL, d.start, d.end, e.extdata,
        d.agent_id, d.queue_id, d.stream_id, d.grid_size_x, d.grid_size_y, d.grid_size_z,
        d.workgroup_size_x, d.workgroup_size_y, d.workgroup_size_z, d.group_segment_size,
        d.private_segment_size, coalesce(s.kernel_name, s.display_name), s.group_segment_size,
        s.private_segment_size, s.arch_vgpr_count, s.accum_vgpr_count, s.sgpr_count
    FROM rocpd_kernel_dispatch@ d LEFT JOIN rocpd_event@ e ON e.id = d.event_id
    LEFT JOIN rocpd_info_thread@ t ON t.id = d.tid
    LEFT JOIN rocpd_info_kernel_symbol@ s ON s.id = d.kernel_id";
const COPIES: &str = "SELECT c.pid, t.tid, e.stack_id, NULL, c.start, c.end, e.extdata,
        name.string, c.size, c.src_agent_id, c.dst_agent_id, c.stream_id
    FROM rocpd_memory_copy@ c LEFT JOIN rocpd_event@ e ON e.id = c.event_id
    LEFT JOIN rocpd_info_thread@ t ON t.id = c.tid
    LEFT JOIN rocpd_string@ name ON name.id = c.name_id";
const ALLOCATIONS: &str = "SELECT a.pid, t.tid, e.stack_id, NULL, a.start, a.end, e.extdata,
        a.type, a.level, a.address, a.size, a.agent_id
    FROM rocpd_memory_allocate@ a LEFT JOIN rocpd_event@ e ON e.id = a.event_id
    LEFT JOIN rocpd_info_thread@ t ON t.id = a.tid";

struct Tables<'a> {
    database: &'a Connection,
    suffix: String,
}

impl Tables<'_> {
    fn each(&self, query: &str, mut add: impl FnMut(Cells<'_>) -> Result<()>) -> Result<()> {
        let mut statement = self.database.prepare(&query.replace('@', &self.suffix))?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            add(Cells(row))?;
        }
        Ok(())
    }
}

/// A row's values. Any of them can be of any type, whatever its column was declared as.
#[derive(Clone, Copy)]
struct Cells<'a>(&'a Row<'a>);

impl<'a> Cells<'a> {
    fn number<T: TryFrom<u64>>(self, column: usize) -> Option<T> {
        (self.0.get_ref(column).ok()?.as_i64().ok()? as u64).try_into().ok()
    }

    fn sizes(self, first: usize) -> Option<[u32; 3]> {
        Some([self.number(first)?, self.number(first + 1)?, self.number(first + 2)?])
    }

    fn text(self, column: usize) -> std::borrow::Cow<'a, str> {
        match self.0.get_ref(column) {
            Ok(ValueRef::Text(bytes)) => String::from_utf8_lossy(bytes),
            _ => "".into(),
        }
    }

    fn json(self, column: usize) -> Value {
        serde_json::from_str(&self.text(column)).unwrap_or_default()
    }
}

struct Run<'a> {
    assembly: &'a mut Assembly,
    /// By row id.
    owners: FxHashMap<u64, Owner>,
    /// By row id. A CPU has `None`.
    gpus: FxHashMap<u64, Option<u32>>,
}

impl Run<'_> {
    fn process(&mut self, row: Cells<'_>) -> Result<()> {
        let environment = row.json(4);
        let number = |name: &str| environment[name].as_str()?.trim().parse().ok();
        let (rank, world_size) = ranks::in_environment(number, None);
        let process = Process {
            ppid: row.number(2).and_then(known),
            command: row.text(3).split_whitespace().map(String::from).collect(),
            rank,
            world_size,
            ..Process::default()
        };
        self.assembly.host = known(row.text(5).into_owned());
        let owner = self.assembly.process(row.number(1).unwrap_or(0), process)?;
        self.owners.extend(row.number::<u64>(0).map(|id| (id, owner)));
        Ok(())
    }

    fn thread(&mut self, row: Cells<'_>) -> Result<()> {
        let Some(tid) = row.number(1) else { return Ok(()) };
        self.assembly.thread(self.owner(row)?, tid, row.text(2).into_owned())
    }

    fn agent(&mut self, row: Cells<'_>) -> Result<()> {
        // An export of ours gives work on an unknown GPU an agent with no index.
        let Some((id, node)) = row.number(0).zip(row.number(1)) else { return Ok(()) };
        let is_gpu = row.text(2) == "GPU";
        let agent = row.json(5).as_object().and_then(rocprofv3::agent).unwrap_or_else(|| Agent {
            node,
            agent_type: if is_gpu { AgentType::Gpu } else { AgentType::Cpu },
            gpu_id: is_gpu.then_some(node),
            name: known(row.text(3).into_owned()),
            product: known(row.text(4).into_owned()),
            ..Agent::default()
        });
        self.assembly.reserve(0)?;
        self.gpus.insert(id, self.assembly.agent(agent)?);
        Ok(())
    }

    fn owner(&self, row: Cells<'_>) -> Result<Owner> {
        let Some(owner) = row.number(0).and_then(|id| self.owners.get(&id)) else {
            refuse!("a row belongs to a process that rocpd_info_process lacks")
        };
        Ok(*owner)
    }

    fn holder(&self, row: Cells<'_>, column: usize) -> Option<Option<u32>> {
        self.gpus.get(&row.number(column)?).copied()
    }

    /// What all events have, and the event's `extdata`.
    fn event(&self, row: Cells<'_>) -> Result<(HostEvent, Value)> {
        let Some(times) = row.number(4).zip(row.number(5)).map(Times::from) else {
            refuse!("a row's start or end is not a whole number")
        };
        let extra = row.json(6);
        let event = HostEvent {
            owner: self.owner(row)?,
            tid: row.number(1).unwrap_or(0),
            stack: None,
            correlation: row.number(2).and_then(known),
            parent: row.number(3).and_then(known),
            times,
            measured: extra["timing"].is_null(),
        };
        Ok((event, extra))
    }

    fn region(&mut self, row: Cells<'_>) -> Result<()> {
        let ((event, extra), category, name) = (self.event(row)?, row.text(7), row.text(8));
        if category.starts_with("MARKER_CORE") {
            let text = extra["message"].as_str().or((!name.starts_with("roctx")).then_some(&name));
            return self.assembly.marker(event, text, Some(&name));
        }
        self.assembly.api_event(event, &category, &name)
    }

    fn dispatch(&mut self, row: Cells<'_>) -> Result<()> {
        let HostEvent { owner, tid, correlation, times, measured, .. } = self.event(row)?.0;
        let details = || {
            Ok(Kernel {
                lds_bytes: row.number(19),
                scratch_bytes: row.number(20),
                vgprs: row.number(21),
                accum_vgprs: row.number(22),
                sgprs: row.number(23),
                ..Kernel::default()
            })
        };
        let dispatch = Dispatch {
            packet: Packet {
                owner,
                tid: known(tid),
                gpu_id: self.holder(row, 7).flatten(),
                queue: row.number(8).unwrap_or(0),
                stream: row.number(9).map(Address),
                correlation,
                ..Packet::default()
            },
            kernel: self.assembly.kernel(owner, &row.text(18), details)?,
            grid: row.sizes(10),
            workgroup: row.sizes(13),
            lds_bytes: row.number(16),
            scratch_bytes: row.number(17),
        };
        self.assembly.dispatch(dispatch, times, measured)
    }

    fn copy(&mut self, row: Cells<'_>) -> Result<()> {
        let HostEvent { owner, tid, correlation, times, measured, .. } = self.event(row)?.0;
        let copy = MemoryCopy {
            owner,
            tid: known(tid),
            correlation,
            direction: rocprofv3::direction(&row.text(7)),
            bytes: row.number(8).and_then(known),
            src_gpu_id: self.holder(row, 9).flatten(),
            dst_gpu_id: self.holder(row, 10).flatten(),
            stream: row.number(11).map(Address),
            ..MemoryCopy::default()
        };
        self.assembly.copy(copy, times, measured)
    }

    fn memory(&mut self, row: Cells<'_>) -> Result<()> {
        let HostEvent { owner, tid, correlation, times, .. } = self.event(row)?.0;
        let holder = self.holder(row, 11);
        let freed = ["FREE", "RECLAIM"].contains(&&*row.text(7));
        self.assembly.memory(Memory {
            owner,
            tid: known(tid),
            correlation,
            time_ns: times[1],
            op: if freed { MemoryOp::Free } else { MemoryOp::Allocate },
            space: match &*row.text(8) {
                "SCRATCH" => Some(Space::Scratch),
                _ => holder.map(|gpu_id| gpu_id.map_or(Space::Host, |_| Space::Device)),
            },
            address: row.number(9).map(Address),
            bytes: row.number(10).and_then(known),
            gpu_id: holder.flatten(),
            ..Memory::default()
        })
    }
}
