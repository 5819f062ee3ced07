//! rocprofv3's CSV files, with its statistics, and beside them what its columns cannot say.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    path::{Path, PathBuf},
};

use hsatrace_trace::Record;

use super::{
    ALLOCATION, COPY, DISPATCH, MARKER, Numbers, Table, agents, call_kind, copy_nodes, memory_node,
    memory_operation,
    statistics::{self, Statistics},
};
use crate::{
    error::Result,
    export::{
        Request, create,
        line::Line,
        slice::{Slice, Work, doubt},
        subjects::{Subject, Trace},
        timeline::{self, Order},
    },
    rocprofv3::is_formula,
};

const KERNEL_COLUMNS: &str = "Kind Agent_Id Queue_Id Stream_Id Thread_Id Dispatch_Id Kernel_Id \
    Kernel_Name Correlation_Id Start_Timestamp End_Timestamp LDS_Block_Size Scratch_Size VGPR_Count \
    Accum_VGPR_Count SGPR_Count Workgroup_Size_X Workgroup_Size_Y Workgroup_Size_Z Grid_Size_X \
    Grid_Size_Y Grid_Size_Z";
const API_COLUMNS: &str =
    "Domain Function Process_Id Thread_Id Correlation_Id Start_Timestamp End_Timestamp";
const COPY_COLUMNS: &str = "Kind Direction Stream_Id Source_Agent_Id Destination_Agent_Id \
    Correlation_Id Start_Timestamp End_Timestamp";
const ALLOCATION_COLUMNS: &str =
    "Kind Operation Agent_Id Allocation_Size Address Correlation_Id Start_Timestamp End_Timestamp";
/// A row for each row of a trace whose times are not measurements. A kernel's row number is also
/// its `Dispatch_Id`.
const TIMING_COLUMNS: &str = "Row Start_Timestamp Timing Earliest_Start Latest_End";

/// Writes `PID_kernel_trace.csv` and the rest of a set, for each process.
pub fn csv(request: Request<'_>, directory: &Path) -> Result<Vec<String>> {
    let (subjects, mut timeline) =
        timeline::load(request, Order::ProcessAndSection(Table::section))?;
    let warnings = subjects.warnings();
    while let Some(subject) = timeline.next_subject(&subjects) {
        let trace = &subjects.traces[subject.trace];
        let (line, domains) = Default::default();
        let mut set =
            Set { directory, subject, trace, numbers: Numbers::new(subject), line, domains };
        set.write_agents()?;
        let mut next = timeline.next(subject)?;
        for table in Table::ALL {
            let mut files = None;
            while let Some(slice) = next.take_if(|slice| Table::of(&slice.record) == Some(table)) {
                let files = match &mut files {
                    Some(files) => files,
                    None => files.insert(set.open(table)?),
                };
                set.add(files, &slice)?;
                next = timeline.next(subject)?;
            }
            if let Some(files) = files {
                set.close(files)?;
            }
        }
        let domains = std::mem::take(&mut set.domains);
        set.write_statistics("domain", &domains)?;
        let notes = subjects.notes([subject]);
        if !notes.is_empty() {
            let lines =
                notes.iter().map(|note| format!("{}\n", hsatrace_trace::text::printable(note)));
            fs::write(set.path("notes.txt"), lines.collect::<String>())?;
        }
    }
    Ok(warnings)
}

pub(super) trait Cells {
    /// `before`, and then text as a cell that no spreadsheet runs.
    fn quoted(&mut self, before: &str, text: &str) -> &mut Self;
    fn agent(&mut self, node: Option<u32>) -> &mut Self;
}

impl Cells for Line {
    fn quoted(&mut self, before: &str, text: &str) -> &mut Self {
        self.raw(before).raw(if is_formula(text) { "\"'" } else { "\"" });
        if text.contains('"') { self.raw(&text.replace('"', "\"\"")) } else { self.raw(text) }
            .raw("\"")
    }

    fn agent(&mut self, node: Option<u32>) -> &mut Self {
        match node {
            Some(node) => self.number(",\"Agent ", node).raw("\""),
            None => self.raw(",\"\""),
        }
    }
}

/// The files of one table.
struct Files {
    table: Table,
    stem: &'static str,
    trace: BufWriter<File>,
    timing: Option<BufWriter<File>>,
    rows: u64,
    statistics: Statistics,
}

struct Set<'a> {
    directory: &'a Path,
    subject: &'a Subject,
    trace: &'a Trace,
    numbers: Numbers,
    line: Line,
    domains: Statistics,
}

impl Set<'_> {
    fn path(&self, name: &str) -> PathBuf {
        self.directory.join(format!("{}_{name}", self.subject.prefix))
    }

    fn create(&self, name: &str, columns: &str) -> Result<BufWriter<File>> {
        let mut file = create(&self.path(&format!("{name}.csv")))?;
        writeln!(file, "\"{}\"", columns.replace(' ', "\",\""))?;
        Ok(file)
    }

    fn write_agents(&mut self) -> Result<()> {
        let mut file = self.create("agent_info", agents::COLUMNS)?;
        for fields in self.trace.agents.values().map(agents::fields) {
            for (place, column) in agents::COLUMNS.split(' ').enumerate() {
                let (before, value) =
                    (if place == 0 { "" } else { "," }, &fields[&column.to_lowercase()]);
                match value.as_str() {
                    Some(text) => self.line.quoted(before, text),
                    None => self.line.json(before, value),
                };
            }
            self.line.raw("\n").send(&mut file)?;
        }
        Ok(file.flush()?)
    }

    fn write_statistics(&mut self, stem: &str, statistics: &Statistics) -> Result<()> {
        if statistics.is_empty() {
            return Ok(());
        }
        let mut file = self.create(&format!("{stem}_stats"), statistics::COLUMNS)?;
        statistics.write(&mut self.line);
        self.line.send(&mut file)?;
        Ok(file.flush()?)
    }

    fn open(&self, table: Table) -> Result<Files> {
        let (stem, columns) = match table {
            Table::KernelDispatch => ("kernel", KERNEL_COLUMNS),
            Table::MemoryCopy => (table.name(), COPY_COLUMNS),
            Table::MemoryAllocation => (table.name(), ALLOCATION_COLUMNS),
            _ => (table.name(), API_COLUMNS),
        };
        let trace = self.create(&format!("{stem}_trace"), columns)?;
        Ok(Files { table, stem, trace, timing: None, rows: 0, statistics: Statistics::default() })
    }

    fn close(&mut self, mut files: Files) -> Result<()> {
        files.trace.flush()?;
        files.timing.as_mut().map_or(Ok(()), Write::flush)?;
        if !files.statistics.is_empty() {
            self.domains.add(&files.table.name().to_uppercase(), files.statistics.sum());
        }
        self.write_statistics(files.stem, &files.statistics)
    }

    fn add(&mut self, files: &mut Files, slice: &Slice) -> Result<()> {
        files.rows += 1;
        self.row(slice);
        self.line.raw("\n").send(&mut files.trace)?;
        let Some(timing) = doubt(&slice.record) else {
            // The time that an allocation took is its call's.
            if files.table != Table::MemoryAllocation {
                files.statistics.measure(&slice.name(), slice.span.length_ns());
            }
            return Ok(());
        };
        let file = match &mut files.timing {
            Some(file) => file,
            None => {
                files.timing.insert(self.create(&format!("{}_timing", files.stem), TIMING_COLUMNS)?)
            }
        };
        let work = Work::of(&slice.record);
        let line = self.line.number("", files.rows).number(",", slice.span.start_ns).quoted(",", timing);
        line.raw(",").known("", work.and_then(|work| work.start_ns));
        line.raw(",").known("", work.and_then(|work| work.end_ns));
        Ok(line.raw("\n").send(file)?)
    }

    fn row(&mut self, slice: &Slice) {
        let Self { line, numbers, subject, trace, .. } = self;
        let pid = subject.process.owner.pid;
        let stream = |stream| subject.stream_id(stream).unwrap_or(0);
        let correlation = match &slice.record {
            Record::Dispatch(dispatch) => {
                let packet = &dispatch.packet;
                line.quoted("", DISPATCH.1)
                    .agent(trace.node(packet.gpu_id))
                    .number(",", packet.queue);
                line.number(",", stream(packet.stream)).number(",", packet.tid.unwrap_or(0));
                line.number(",", numbers.dispatch());
                line.number(",", numbers.kernel(dispatch.kernel.as_ref()))
                    .quoted(",", &slice.name());
                packet.correlation
            }
            Record::Call(call) => {
                line.quoted("", call_kind(call).1).quoted(",", &call.function.name);
                line.number(",", pid).number(",", call.tid);
                Some(call.correlation)
            }
            Record::Marker(marker) => {
                line.quoted("", MARKER.1).quoted(",", &slice.name());
                line.number(",", pid).number(",", marker.tid);
                Some(numbers.marker())
            }
            Record::Copy(copy) => {
                let [from, to] = copy_nodes(copy, trace);
                line.quoted("", COPY.1).quoted(",", &slice.name()).number(",", stream(copy.stream));
                line.agent(from).agent(to);
                copy.correlation
            }
            Record::Memory(memory) => {
                line.quoted("", ALLOCATION.1).quoted(",", memory_operation(memory));
                line.agent(memory_node(memory, trace)).number(",", memory.bytes.unwrap_or(0));
                line.raw(&format!(",\"{:#018x}\"", memory.address.unwrap_or_default().0));
                memory.correlation
            }
            _ => None,
        };
        line.number(",", correlation.unwrap_or(0));
        line.number(",", slice.span.start_ns).number(",", slice.span.closed_end_ns());
        if let Record::Dispatch(dispatch) = &slice.record {
            let kernel = dispatch.kernel.as_deref();
            let static_lds = kernel.and_then(|kernel| kernel.lds_bytes).or(dispatch.lds_bytes);
            line.number(",", u64::from(static_lds.unwrap_or(0)).next_multiple_of(512));
            line.number(",", dispatch.scratch_bytes.unwrap_or(0));
            let registers = kernel.map_or([None; 3], |k| [k.vgprs, k.accum_vgprs, k.sgprs]);
            let sizes = [dispatch.workgroup, dispatch.grid].map(Option::unwrap_or_default);
            for number in
                registers.map(|count| count.unwrap_or(0)).iter().chain(sizes.as_flattened())
            {
                line.number(",", *number);
            }
        }
    }
}
