//! Sampled stacks: where some launches came from, and where a thread was while its GPU was idle.

use serde::{Deserialize, Serialize};

use super::Owner;

/// The stack that sent some packets, one after the other, to a queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LaunchSample {
    /// Its process.
    #[serde(flatten)]
    pub owner: Owner,
    /// The thread that rang the doorbell.
    pub tid: u32,
    /// When it did.
    pub time_ns: u64,
    /// The packets' [`Queue`](super::Queue).
    pub queue: u64,
    /// The index of the first.
    pub index: u64,
    /// How many. A graph's launch sends several.
    pub packets: u64,
    /// Its [`Stack`](super::Stack).
    pub stack: u32,
    /// One over the chance that this launch had of being sampled.
    pub weight: f64,
}

/// A run of samples that found a launching thread in one place, and no work on its GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct IdleSample {
    /// Its process.
    #[serde(flatten)]
    pub owner: Owner,
    /// The thread.
    pub tid: u32,
    /// The GPU, on which the process had no packet pending.
    pub gpu_id: u32,
    /// The time of the first sample.
    pub start_ns: u64,
    /// The time of the sample after the last.
    pub end_ns: u64,
    /// The idle time that it stands for.
    pub idle_ns: u64,
    /// Its [`Stack`](super::Stack), unless that could not be read.
    pub stack: Option<u32>,
    /// False for a main thread that stands in while no thread is known to use the GPU.
    pub launches: bool,
}
