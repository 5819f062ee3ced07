//! The lines of the daemon's audit log, as JSON and as Parquet tables.

mod parquet;

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use hsatrace_trace::Process;
use serde::{Deserialize, Serialize};

pub use self::parquet::{Accounting, Tables};
use crate::error::{Result, refuse};

/// The log's version, which changes only if a reader of the last version would misread a line.
pub const FORMAT_VERSION: u32 = 1;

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
    #[serde(default)]
    pub incidents: Vec<IncidentEntry>,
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
pub struct IncidentEntry {
    pub time: String,
    pub cause: String,
    pub kernel: Option<String>,
    pub line: Option<String>,
    /// From the daemon's directory. `None` if the rate limit refused one.
    pub file: Option<String>,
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
}

impl Line {
    /// Returns `None` if the line is damaged, and an error if it is of a later version.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Versioned {
            format_version: u32,
        }
        match serde_json::from_slice(bytes) {
            Ok(Versioned { format_version }) if format_version > FORMAT_VERSION => refuse!(
                "it has format version {format_version}, and this hsatrace reads up to version \
                 {FORMAT_VERSION}: upgrade hsatrace"
            ),
            _ => Ok(serde_json::from_slice(bytes).ok()),
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        hsatrace_trace::text::write_json_line(&mut bytes, self).expect("keys are strings");
        bytes
    }
}

pub fn rfc3339(time: SystemTime) -> String {
    humantime::format_rfc3339_nanos(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

pub fn time(text: &str) -> Option<SystemTime> {
    humantime::parse_rfc3339(text).ok()
}
