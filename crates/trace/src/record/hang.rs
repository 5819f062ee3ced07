//! What the daemon found when it looked into a hang, as `hsatrace stuck` would.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Frame;

/// The cause of a hang.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    /// When the watch ended.
    pub time_ns: u64,
    /// The pids of the processes that it names as the cause.
    pub suspects: Vec<u32>,
    /// For people: the sentences, and then the stacks that matter. Each item is a line.
    pub text: Vec<String>,
}

/// Threads that had one stack, in one process or in several.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ThreadGroup {
    /// That of its [`Verdict`].
    pub time_ns: u64,
    /// The process of each thread.
    pub pids: Vec<u32>,
    /// The threads, in the same order.
    pub tids: Vec<u32>,
    /// For people: whose they are, and what they wait for.
    pub title: String,
    /// Innermost first.
    pub frames: Arc<[Frame]>,
    /// Whether outer frames are missing.
    pub cut: bool,
}
