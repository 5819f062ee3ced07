//! Records about the recording itself.

use serde::{Deserialize, Serialize};

use super::Owner;
use crate::gaps::CoverageKind;

/// The first record of a trace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Session {
    /// The version of the file format.
    pub format_version: u32,
    /// The version of hsatrace, or the name of the tool whose file was imported.
    pub tool_version: String,
    /// A UUID.
    pub id: String,
    /// The host name.
    pub host: Option<String>,
    /// Tells one boot of the host, and so one origin of its clock, from another.
    pub boot_id: Option<String>,
    /// What was asked for, by option name.
    pub options: serde_json::Map<String, serde_json::Value>,
    /// When recording began.
    pub start_ns: u64,
    /// The same on the wall clock, in RFC 3339.
    pub start_time: Option<String>,
    /// When the first targets were being watched in full. Until then, records may be missing.
    pub attached_ns: Option<u64>,
    /// What an importer had to change in another tool's file, for people.
    #[serde(default)]
    pub notices: Vec<String>,
}

/// The last record. A trace without one was cut short.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct End {
    /// When recording stopped.
    pub time_ns: u64,
    /// Why: `duration`, `signal`, `targets-exited` and so on.
    pub reason: String,
}

/// One instant on both clocks. It is repeated, since the wall clock can step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Clock {
    /// On the trace's clock.
    pub time_ns: u64,
    /// On the wall clock, in RFC 3339.
    pub time: String,
}

/// From now on something is, or is not, being watched.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Coverage {
    /// The process, or `None` for all of them.
    #[serde(flatten)]
    pub owner: Option<Owner>,
    /// When the change took effect.
    pub time_ns: u64,
    /// A word of `--trace`, or a function's name.
    pub what: String,
    /// Whether it is watched from now on.
    pub covered: bool,
    /// Why, for people.
    pub cause: String,
}

impl Coverage {
    /// The `what` that stops being covered once a GPU has passed a packet that was still running.
    pub const READ_INDEX: &str = "read_index";

    /// The process whose samples, from now on, do not show the packet that runs.
    pub fn distrusted(&self) -> Option<Owner> {
        self.owner.filter(|_| !self.covered && CoverageKind::of(self) == CoverageKind::ReadIndex)
    }
}

/// Records that should be in the trace and are not.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Loss {
    /// The process, if known.
    #[serde(flatten)]
    pub owner: Option<Owner>,
    /// The queue, if packets of one were lost.
    pub queue: Option<u64>,
    /// Nothing was lost before this.
    pub start_ns: Option<u64>,
    /// Nothing was lost after this.
    pub end_ns: Option<u64>,
    /// The kind of record lost.
    pub what: String,
    /// How many, if that is known.
    pub count: Option<u64>,
    /// Why, for people.
    pub cause: String,
}

impl Loss {
    /// The `what` of a loss that a [`Reader`](crate::Reader) found in the file, which may be of
    /// any kinds.
    pub const ANY_KIND: &str = "any";
}
