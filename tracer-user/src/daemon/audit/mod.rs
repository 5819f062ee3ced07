//! The audit log: what a line holds, and how lines are kept and read.
//!
//! A process that runs has a file of its own, which is replaced as it goes. When it ends, its line
//! is added to the log, and then the file is removed. So the log has each process once.

mod holdings;
mod parquet;
mod query;
mod read;
mod store;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

pub use holdings::{Group, Holder, Holdings, Timelines};
use hsatrace_trace::{Process, secrets::mask_command};
pub use parquet::Tables;
pub use query::{Query, Workload};
pub use read::read;
use serde::{Deserialize, Serialize};
pub use store::{LastRun, Store};

use crate::host::{cgroup, identity};

/// The log's version, which changes only if a reader of the last version would misread a line.
pub const FORMAT_VERSION: u32 = 1;

const SEGMENT_ENDING: &str = ".jsonl";
const RUNNING_ENDING: &str = ".json";
/// The daemon locks this file, and keeps its time of change fresh.
const LOCK: &str = "lock";
/// This file has the name that the daemon gives its machine.
const HOST: &str = "host";
const NOT_RUNNING: &str = "the daemon was not running";
/// The two clocks are slewed alike, so a greater difference between them is a step.
const STEP: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Line {
    Process(Box<Entry>),
    Gap(Gap),
    /// A kind of line that a later release writes.
    #[serde(other)]
    Unknown,
}

/// One program that opened a GPU. `docs/daemon.md` explains each field.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub format_version: u32,
    pub id: String,
    pub host: Option<String>,
    pub boot_id: Option<String>,
    #[serde(flatten)]
    pub process: Process,
    pub user: Option<String>,
    pub state: State,
    pub boot_time: Option<String>,
    pub start_time: Option<String>,
    pub open_time: String,
    pub last_seen_time: String,
    pub end_time: Option<String>,
    pub code: Option<i32>,
    pub signal: Option<i32>,
    pub gpu_ids: Vec<u32>,
    pub peak_vram_bytes: Option<u64>,
    pub busy_ns: Option<u64>,
    pub sampled_ns: Option<u64>,
    pub dispatches: u64,
    pub hangs: u32,
    pub complete: bool,
    #[serde(default)]
    pub likely_complete: bool,
    pub kernels: BTreeMap<String, u64>,
    pub code_objects: Vec<CodeEntry>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    #[default]
    Running,
    Ended,
    /// It became another program.
    Exec,
    /// It ended while nobody was watching.
    Vanished,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CodeEntry {
    pub hash: Option<String>,
    pub uri: Option<String>,
    pub bytes: Option<u64>,
}

/// A time in which processes may have been missed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gap {
    pub format_version: u32,
    pub host: Option<String>,
    pub start_time: Option<String>,
    /// `None` if it still goes on.
    pub end_time: Option<String>,
    pub cause: String,
}

impl Entry {
    /// Notes that it was there at `now_ns`. After a step of the wall clock its earlier times move
    /// too, so that their differences stay true.
    pub fn see(&mut self, now_ns: u64, boot_time: SystemTime) {
        let was = self.boot_time().unwrap_or(boot_time);
        let step = boot_time.duration_since(was).unwrap_or_else(|back| back.duration());
        let boot_time = if step > STEP { boot_time } else { was };
        if boot_time != was {
            for text in self.start_time.iter_mut().chain([&mut self.open_time]) {
                let age = time(text).and_then(|time| time.duration_since(was).ok());
                *text = rfc3339(boot_time + age.unwrap_or_default());
            }
        }
        self.boot_time = Some(rfc3339(boot_time));
        self.last_seen_time = rfc3339(boot_time + Duration::from_nanos(now_ns));
    }

    /// A line that lacks the field has its start on both clocks.
    fn boot_time(&self) -> Option<SystemTime> {
        let by_start = || {
            time(self.start_time.as_ref()?)?
                .checked_sub(Duration::from_nanos(self.process.start_ns?))
        };
        self.boot_time.as_deref().and_then(time).or_else(by_start)
    }

    /// Its login name, or else its uid.
    pub fn user(&self) -> Option<String> {
        self.user.clone().or_else(|| Some(self.process.uid?.to_string()))
    }

    /// Its job, pod or container, and whether its user could have chosen that name.
    pub fn workload(&self) -> Option<(String, bool)> {
        identity::workload(&self.process)
    }

    /// Masks what the first release kept, and adds what its lines only imply.
    fn migrate(&mut self) {
        let process = &mut self.process;
        mask_command(&mut process.command);
        if let (Some(job), Some(path), None) = (&process.job, &process.cgroup, process.job_verified)
        {
            process.job_verified = Some(cgroup::verified_job(path) == Some(job));
        }
        self.likely_complete |= self.complete;
    }
}

impl Gap {
    pub fn new(start_time: Option<String>, end_time: Option<String>, cause: &str) -> Self {
        let host = crate::host::host_name();
        Self { format_version: FORMAT_VERSION, host, start_time, end_time, cause: cause.into() }
    }
}

impl Line {
    fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        hsatrace_trace::text::write_json_line(&mut bytes, self).expect("keys are strings");
        bytes
    }
}

fn rfc3339(time: SystemTime) -> String {
    humantime::format_rfc3339_nanos(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

fn time(text: &str) -> Option<SystemTime> {
    humantime::parse_rfc3339(text).ok()
}
