//! rocprofv3's CSV files, with its statistics, and beside them what its columns cannot say.

mod rows;
mod statistics;

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    path::{Path, PathBuf},
};

use hsatrace_trace::{Timing, text::printable};

use rows::{ALLOCATION_COLUMNS, API_COLUMNS, COPY_COLUMNS, Cells, KERNEL_COLUMNS};
use statistics::Statistics;

use super::{Numbers, Table, agents};
use crate::{
    error::Result,
    export::{
        Request, create,
        line::Line,
        slice::{Slice, Work, doubt},
        subjects::{Subject, Trace},
        timeline::{self, Order, Timeline},
    },
};

/// A row for each row of a trace whose times are not measurements. A kernel's row number is also
/// its `Dispatch_Id`.
const TIMING_COLUMNS: &str = "Row Start_Timestamp Timing Earliest_Start Latest_End";

/// Writes `PID_kernel_trace.csv` and the rest of a set, for each process.
pub fn csv(request: Request<'_>, directory: &Path) -> Result<Vec<String>> {
    let (subjects, mut timeline) =
        timeline::load(request, Order::ProcessAndSection(Table::section))?;
    while let Some(subject) = timeline.next_subject(&subjects) {
        let mut set = Set {
            directory,
            subject,
            trace: &subjects.traces[subject.trace],
            numbers: Numbers::new(subject),
            line: Line::default(),
            domains: Statistics::default(),
        };
        set.write_tables(&mut timeline)?;
        let notes = subjects.notes([subject]).into_iter();
        let notes: String = notes.map(|note| format!("{}\n", printable(&note))).collect();
        if !notes.is_empty() {
            fs::write(set.path("notes.txt"), notes)?;
        }
    }
    Ok(subjects.warnings())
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

    fn write_tables(&mut self, timeline: &mut Timeline<'_>) -> Result<()> {
        self.write_agents()?;
        let mut next = timeline.next(self.subject)?;
        while let Some(table) = next.as_ref().and_then(|slice| Table::of(&slice.record)) {
            let mut files = self.open(table)?;
            while let Some(slice) = next.take_if(|slice| Table::of(&slice.record) == Some(table)) {
                self.add(&mut files, &slice)?;
                next = timeline.next(self.subject)?;
            }
            self.close(files)?;
        }
        let domains = std::mem::take(&mut self.domains);
        self.write_statistics("domain", &domains)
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
        rows::row(&mut self.line, slice, &mut self.numbers, self.subject, self.trace);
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
        if files.table == Table::KernelDispatch
            && work.is_some_and(|it| it.timing == Timing::Bounded)
        {
            files.statistics.estimate(&slice.name(), slice.span.length_ns());
        }
        let line =
            self.line.number("", files.rows).number(",", slice.span.start_ns).quoted(",", timing);
        line.raw(",").known("", work.and_then(|work| work.start_ns));
        line.raw(",").known("", work.and_then(|work| work.end_ns));
        Ok(line.raw("\n").send(file)?)
    }
}
