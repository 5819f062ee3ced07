//! Errors, notices and diagnostics on stderr, through the `log` macros.

use std::io::Write;

use hsatrace_trace::text::printable;
use log::{Level, LevelFilter, Log, Metadata, Record};

struct Stderr;

impl Log for Stderr {
    fn enabled(&self, metadata: &Metadata) -> bool {
        ["hsatrace", "tracer"].iter().any(|ours| metadata.target().starts_with(ours))
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let label = match record.level() {
            Level::Error => "error: ",
            Level::Warn => "warning: ",
            _ => "",
        };
        // One write, so that a traced command's own output cannot split the line.
        let line = format!("hsatrace: {label}{}\n", printable(&record.args().to_string()));
        let _ = std::io::stderr().write_all(line.as_bytes());
    }

    fn flush(&self) {}
}

pub fn install(verbose: bool) {
    let _ = log::set_logger(&Stderr);
    log::set_max_level(if verbose { LevelFilter::Debug } else { LevelFilter::Info });
}
