//! A program that one thread is opening, while others already hold it.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{Arc, OnceLock, atomic::AtomicU64},
};

use hsatrace_trace::Process;
use parking_lot::Mutex;

use super::{Target, queues::Found};

/// One program that a pid runs, as its threads share it.
#[derive(Default)]
pub struct Program {
    pub pid: u32,
    pub number: u32,
    /// When it began, or `None` if that was before the session.
    pub born_ns: Option<u64>,
    /// `None` inside if it could not be opened.
    pub opened: OnceLock<Option<(Arc<Target>, Process)>>,
    /// The address of `_amdgpu_r_debug`, or 0.
    pub loader_state: AtomicU64,
    /// If stacks are taken: its queues, and the latest packets on each whose stacks were sampled.
    pub queues: Mutex<Vec<Found>>,
    pub sampled: Mutex<VecDeque<(u64, Range<u64>)>>,
}

impl Program {
    /// `None` until it has been opened.
    pub fn target(&self) -> Option<&Arc<Target>> {
        Some(&self.opened.get()?.as_ref()?.0)
    }

    /// Waits until it has been opened, or found gone.
    pub fn wait(&self) -> Option<&Arc<Target>> {
        Some(&self.opened.wait().as_ref()?.0)
    }
}
