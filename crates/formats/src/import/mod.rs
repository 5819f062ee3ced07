//! Other tools' traces as records: rocprofv3's JSON, CSV and rocpd, and Kineto's JSON.

mod assembly;
mod csv;
mod files;
mod json;
mod kineto;
mod overruns;
mod rocpd;
mod rocprofv3_json;
mod sheet;
mod unmeasured;

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use assembly::Assembly;
pub use files::{files_of, runs};

use crate::{
    Records,
    error::{Error, Result, refuse},
};

/// Reads a file, which is told by its content and may be gzipped, or every run in a directory.
///
/// One of rocprofv3's CSV files brings in the others of its set. All the input is read before this
/// returns, and waits in a temporary file if it is large.
pub fn open(path: &Path) -> Result<Records> {
    let mut assembly = Assembly::default();
    if path.is_dir() {
        for run in runs(&[path.to_owned()], &mut |_| {})? {
            read(&run, &mut assembly).map_err(|error| in_file(&run, &error))?;
        }
    } else {
        read(path, &mut assembly)?;
    }
    assembly.finish()
}

const SQLITE: &[u8] = b"SQLite format 3\0";
/// The endings of other files of AMD's profilers, and their formats.
const NOT_READ: [(&str, &str); 4] = [
    ("pftrace", "Perfetto's"),
    ("proto", "Perfetto's"),
    ("otf2", "the OTF2"),
    ("att", "a thread trace's"),
];

/// Why a file that has the ending of a trace is none, if that shows at a first look.
fn stray(path: &Path) -> Option<String> {
    let (mut input, gzipped) = unpacked(path).ok()?;
    if input.fill_buf().ok()?.starts_with(SQLITE) {
        return rocpd::open(path)
            .err()
            .filter(|error| !gzipped && matches!(error, Error::Invalid(_)))
            .map(|it| it.to_string());
    }
    let is_trace = match input.fill_buf().ok()?.trim_ascii_start().starts_with(b"{") {
        true => json::is_trace(input),
        false => sheet::Sheet::open(input).is_ok_and(|sheet| sheet.has("kernel_name")),
    };
    (!is_trace).then(|| "it is no trace".to_owned())
}

fn read(path: &Path, assembly: &mut Assembly) -> Result<()> {
    let (mut input, gzipped) = unpacked(path)?;
    let start = input.fill_buf()?;
    if start.starts_with(SQLITE) {
        if !gzipped {
            return rocpd::read(path, assembly);
        }
        let mut copy = tempfile::NamedTempFile::new()?;
        io::copy(&mut input, &mut copy)?;
        return rocpd::read(copy.path(), assembly);
    }
    let not_read = NOT_READ.iter().find(|row| path.extension().is_some_and(|it| it == row.0));
    match start.trim_ascii_start().first() {
        None if start.is_empty() => refuse!("the file is empty"),
        Some(b'{') => json::read(input, assembly),
        _ if let Some((_, format)) = not_read => {
            refuse!("{format} format is not read: {WHAT_IS_READ}")
        }
        _ => csv::read(path, input, assembly),
    }
}

/// A file's content without any byte order mark, and whether it was gzipped.
fn unpacked(path: &Path) -> io::Result<(impl BufRead + use<>, bool)> {
    let mut file = BufReader::new(File::open(path)?);
    let gzipped = file.fill_buf()?.starts_with(&[0x1f, 0x8b]);
    let content: Box<dyn Read> =
        if gzipped { Box::new(flate2::bufread::MultiGzDecoder::new(file)) } else { Box::new(file) };
    let mut content = BufReader::with_capacity(64 << 10, content);
    let mark = "\u{feff}".as_bytes();
    if content.fill_buf()?.starts_with(mark) {
        content.consume(mark.len());
    }
    Ok((content, gzipped))
}

/// Names the file of an error, where that is not the one that the user named.
pub(crate) fn in_file(path: &Path, error: &Error) -> Error {
    Error::Invalid(format!("{}: {error}", path.display()))
}

const WHAT_IS_READ: &str =
    "hsatrace reads its own traces, rocprofv3's JSON, rocpd and CSV (UTF-8), and Kineto's JSON";
