//! Traces as other tools' files.
//!
//! Each function returns its warnings, a sentence each. Those that take a directory fill one that
//! exists. Parquet keeps the records as they are, pprof and folded have the report's flame graph, and
//! the others draw from one timeline.

mod caveats;
mod chrome;
mod ctf;
mod estimates;
mod flows;
mod folded;
mod lanes;
mod line;
mod parquet;
mod perfetto;
mod pprof;
mod rocprofv3;
mod slice;
mod stacks;
mod subjects;
mod timeline;

use std::{fs::File, io::BufWriter, path::Path};

pub use hsatrace_analysis::Selection;
use hsatrace_trace::Record;

pub use self::{
    chrome::{chrome, chrome_by_rank},
    ctf::ctf,
    folded::folded,
    parquet::{parquet, wider_parquet},
    perfetto::perfetto,
    pprof::pprof,
    rocprofv3::{csv, json, rocpd},
};
use crate::{Records, error::Result};

/// What to export.
pub struct Request<'a> {
    /// The traces, each opened when its turn comes.
    pub inputs: &'a mut dyn Iterator<Item = Result<Records>>,
    /// What overlaps this is exported, whole.
    pub window: Selection,
    /// Once all is read, is told now and then how many events are written, and of how many.
    pub progress: &'a dyn Fn(u64, u64),
}

fn in_window(window: Selection, origin_ns: u64, record: &Record, span: slice::Span) -> bool {
    let at = |offset| origin_ns.saturating_add(offset);
    // What was said of coverage before the window still holds in it.
    let end_ns = span.end_ns.filter(|_| !matches!(record, Record::Coverage(_)));
    window.from_ns.is_none_or(|from| end_ns.is_none_or(|end| end >= at(from)))
        && window.to_ns.is_none_or(|to| span.start_ns < at(to))
}

fn create(path: &Path) -> Result<BufWriter<File>> {
    Ok(BufWriter::with_capacity(1 << 17, File::create_new(path)?))
}

/// Text from a trace as part of a file's name or an identifier.
fn plain_name(text: &str, also_allowed: &str) -> String {
    let allowed = |c: char| c.is_ascii_alphanumeric() || also_allowed.contains(c);
    text.chars().take(100).map(|c| if allowed(c) { c } else { '_' }).collect()
}
