//! A CSV table as rocprofv3 writes it, or as a spreadsheet saves it again.

use std::{
    borrow::Cow,
    io::{self, BufRead},
};

use hsatrace_trace::Address;
use rustc_hash::FxHashMap;

use super::{WHAT_IS_READ, assembly::Times};
use crate::error::{Error, Result, refuse};

const MAX_ROW_BYTES: u64 = 4 << 20;
/// How far down the header may be, below a title.
const MAX_TITLE_ROWS: u64 = 20;
/// A spreadsheet keeps 15 digits of a number, so it ends a longer one with zeros.
const SIXTEEN_DIGITS: u64 = 10u64.pow(15);
const USE_THE_ORIGINAL: &str = "use the file that rocprofv3 wrote";

pub(super) struct Sheet<R> {
    reader: csv::Reader<io::Take<R>>,
    /// By the column's name in lower case.
    columns: FxHashMap<String, usize>,
    width: usize,
    row: csv::ByteRecord,
    lines_above: u64,
    /// rocprofv3 quotes its header, and spreadsheets do not.
    saved_again: bool,
    /// The times too long for a spreadsheet, and how many of them end in zero.
    long_times: (u64, u64),
}

/// A column's name in lower case. Those of rocprof v1 and v2 become rocprofv3's.
fn column_name(cell: &str) -> String {
    let name = cell.trim().trim_matches('"').trim().to_ascii_lowercase().replace([' ', '-'], "_");
    let newer = match &*name {
        "kernelname" => "kernel_name",
        "beginns" => "start_timestamp",
        "endns" => "end_timestamp",
        "pid" => "process_id",
        "tid" => "thread_id",
        _ => return name,
    };
    newer.to_owned()
}

impl<R: BufRead> Sheet<R> {
    pub fn open(input: R) -> Result<Self> {
        let mut input = input.take(MAX_ROW_BYTES);
        for lines_above in 1..=MAX_TITLE_ROWS {
            let mut line = Vec::new();
            input.read_until(b'\n', &mut line)?;
            let line = String::from_utf8_lossy(&line);
            for delimiter in [b',', b';', b'\t', b'|'] {
                let names = || line.split(char::from(delimiter)).map(column_name);
                if names().any(|name| name == "totaldurationns") {
                    refuse!("it holds totals, not events: name a `_trace.csv` file of the run");
                }
                if !names().any(|name| name == "start_timestamp" || name == "node_id") {
                    if names().any(|name| name == "kernel_name") {
                        refuse!(
                            "it lists kernels, but not their times: run rocprofv3 --kernel-trace, or rocprof --timestamp on"
                        );
                    }
                    continue;
                }
                if line.trim_end().contains('\r') {
                    refuse!("its lines end in a bare carriage return: {USE_THE_ORIGINAL}");
                }
                let mut options = csv::ReaderBuilder::new();
                options.has_headers(false).flexible(true).delimiter(delimiter);
                return Ok(Self {
                    reader: options.from_reader(input),
                    columns: names().zip(0..).filter(|(name, _)| !name.is_empty()).collect(),
                    width: names()
                        .zip(1..)
                        .filter(|(n, _)| !n.is_empty())
                        .last()
                        .map_or(0, |n| n.1),
                    row: csv::ByteRecord::new(),
                    lines_above,
                    saved_again: !line.starts_with('"') || delimiter != b',',
                    long_times: (0, 0),
                });
            }
        }
        refuse!("this is not a trace: {WHAT_IS_READ}")
    }

    /// Moves to the next row that is not blank.
    pub fn advance(&mut self) -> Result<bool> {
        loop {
            self.reader.get_mut().set_limit(MAX_ROW_BYTES);
            let found = self.reader.read_byte_record(&mut self.row).map_err(io::Error::from)?;
            if self.reader.get_ref().limit() == 0 {
                return Err(
                    self.at_line(format!("a row passes the limit of {MAX_ROW_BYTES} bytes"))
                );
            }
            if !found {
                return self.check_precision().map(|()| false);
            }
            if self.row.as_slice().trim_ascii().is_empty() {
                continue;
            }
            let mut extra = self.row.iter().skip(self.width);
            if self.row.len() < self.width || extra.any(|cell| !cell.trim_ascii().is_empty()) {
                let (found, width) = (self.row.len(), self.width);
                return Err(self.at_line(format!("it has {found} cells, and the header {width}")));
            }
            return Ok(true);
        }
    }

    fn check_precision(&self) -> Result<()> {
        let (long, ending_in_zero) = self.long_times;
        if self.saved_again && long >= 2 && long == ending_in_zero {
            refuse!("a spreadsheet has rounded its timestamps to 15 digits: {USE_THE_ORIGINAL}");
        }
        Ok(())
    }

    fn at_line(&self, problem: String) -> Error {
        let line = self.lines_above + self.row.position().map_or(0, csv::Position::line);
        Error::Invalid(format!("line {line}: {problem}"))
    }

    pub fn has(&self, column: &str) -> bool {
        self.columns.contains_key(column)
    }

    pub fn column_names(&self) -> impl Iterator<Item = &String> {
        self.columns.keys()
    }

    /// A cell as it stands, or nothing if there is no such column.
    fn cell(&self, column: &str) -> Cow<'_, str> {
        let cell = self.columns.get(column).and_then(|&place| self.row.get(place));
        String::from_utf8_lossy(cell.unwrap_or_default())
    }

    /// A cell's text, without the apostrophe that keeps a spreadsheet from running it.
    pub fn text(&self, column: &str) -> String {
        let cell = self.cell(column);
        let cell = if self.saved_again { cell.trim() } else { &cell };
        let guarded = cell.strip_prefix('\'').filter(|rest| crate::rocprofv3::is_formula(rest));
        guarded.unwrap_or(cell).to_owned()
    }

    /// A cell that names a kernel or a function, whose only spaces are plain ones between words.
    pub fn name(&self, column: &str) -> String {
        self.text(column).trim().replace('\u{a0}', " ")
    }

    /// A cell that holds one of rocprofv3's constants.
    pub fn constant(&self, column: &str) -> String {
        self.name(column).to_ascii_uppercase()
    }

    /// Refuses a row that is no event, such as a spreadsheet's totals.
    pub fn check_kind(&self) -> Result<()> {
        let kind = self.constant("kind");
        if self.has("kind")
            && !["KERNEL_DISPATCH", "MEMORY_COPY", "MEMORY_ALLOCATION"].contains(&&*kind)
        {
            return Err(self.at_line(format!("`{kind:.40}` is no kind of event: remove the row")));
        }
        Ok(())
    }

    pub fn address(&self, column: &str) -> Result<Option<Address>> {
        let text = self.constant(column);
        match text.strip_prefix("0X").and_then(|hex| u64::from_str_radix(hex, 16).ok()) {
            Some(address) => Ok(Some(Address(address))),
            None => Ok(self.number(column)?.map(Address)),
        }
    }

    /// A whole number, or `None` for an empty cell.
    pub fn number<T: TryFrom<u64>>(&self, column: &str) -> Result<Option<T>> {
        let cell = self.cell(column);
        let text = cell.trim();
        if text.is_empty() {
            return Ok(None);
        }
        let number = whole_number(text).and_then(|number| number.try_into().ok());
        let cause = if text.contains("E+") || text.contains("e+") {
            "in scientific notation, to which spreadsheets round"
        } else {
            "not a whole number in range"
        };
        let problem = || format!("{column} is {text:.40}, {cause}: {USE_THE_ORIGINAL}");
        number.map(Some).ok_or_else(|| self.at_line(problem()))
    }

    pub fn required<T: TryFrom<u64>>(&self, column: &str) -> Result<T> {
        self.number(column)?.ok_or_else(|| self.at_line(format!("it has no {column}")))
    }

    pub fn times(&mut self) -> Result<Times> {
        let times: Times = [self.required("start_timestamp")?, self.required("end_timestamp")?];
        for time in times.into_iter().filter(|&time| time >= SIXTEEN_DIGITS) {
            self.long_times.0 += 1;
            self.long_times.1 += u64::from(time % 10 == 0);
        }
        Ok(times)
    }
}

/// Reads `1234567`, and the same with a spreadsheet's grouping of thousands or zero decimals.
fn whole_number(text: &str) -> Option<u64> {
    if let Ok(number) = text.parse() {
        return Some(number);
    }
    // Three zeros after a point or a comma are a group.
    let zeros = [".0", ",0", ".00", ",00"];
    let whole = zeros.iter().find_map(|zeros| text.strip_suffix(zeros)).unwrap_or(text);
    let groups = || whole.split([',', '.', ' ', '\'', '’', '\u{a0}', '\u{202f}']);
    let first = groups().next()?;
    let grouped = first == whole || first.len() <= 3 && groups().skip(1).all(|g| g.len() == 3);
    grouped.then(|| groups().collect::<String>().parse().ok())?
}
