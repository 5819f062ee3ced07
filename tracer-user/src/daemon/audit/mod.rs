//! The audit log: how its lines are kept and read.
//!
//! A process that runs has a file of its own, which is replaced as it goes. When it ends, its line
//! is added to the log, and then the file is removed. So the log has each process once.

mod holdings;
mod query;
mod read;
mod store;
#[cfg(test)]
mod tests;

pub use holdings::{Group, Holder, Holdings, Shares, Timelines};
pub use hsatrace_formats::audit::{
    CodeEntry, Entry, FORMAT_VERSION, Gap, IncidentEntry, Line, State,
};
use hsatrace_formats::audit::{rfc3339, time};
use hsatrace_trace::secrets::mask_command;
pub use query::{Query, Workload};
pub use read::read;
pub use store::{LastRun, Store};

use crate::host::cgroup;

const SEGMENT_ENDING: &str = ".jsonl";
const RUNNING_ENDING: &str = ".json";
/// The daemon locks this file, and keeps its time of change fresh.
const LOCK: &str = "lock";
/// This file has the name that the daemon gives its machine.
const HOST: &str = "host";
const NOT_RUNNING: &str = "the daemon was not running";

/// A gap on this machine.
pub fn gap(start_time: Option<String>, end_time: Option<String>, cause: &str) -> Gap {
    let host = crate::host::host_name();
    Gap { format_version: FORMAT_VERSION, host, start_time, end_time, cause: cause.into() }
}

/// Masks what the first release kept, and adds what its lines only imply.
fn migrate(entry: &mut Entry) {
    let process = &mut entry.process;
    mask_command(&mut process.command);
    if let (Some(job), Some(path), None) = (&process.job, &process.cgroup, process.job_verified) {
        process.job_verified = Some(cgroup::verified_job(path) == Some(job));
    }
    entry.likely_complete |= entry.complete;
}
