//! What the driver and the limits say of a process.

use hsatrace_trace::Process;
use serde::{Deserialize, Serialize};

use super::Observation;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resources {}

/// The counters at the start of a watch.
pub struct Start;

impl Start {
    pub fn read(_process: &Process) -> Self {
        Self
    }

    pub fn finish(self) -> Resources {
        Resources {}
    }
}

/// A sentence for each fact that bears on the hang of this job.
pub fn remarks(_job: &[&Observation]) -> Vec<String> {
    Vec::new()
}
