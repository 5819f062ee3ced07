//! Counts each kernel's dispatches by the stack that launched them.

use std::{collections::VecDeque, mem};

use hsatrace_trace::{Call, Packet, Stack, Timing};
use serde::Serialize;

use super::lanes::Texts;
use crate::registry::{Recent, Registry};

/// How far apart a call and its dispatches may stand among their kind, in either order.
const NEARBY: usize = 100_000;
const MAX_FRAMES: usize = 128;

/// A process, and a call's correlation.
type CallId = (u32, u64);

/// `Flame` in `web/types.d.ts`.
#[derive(Default, Serialize)]
pub struct Flame {
    frames: Texts,
    paths: Registry<Path, Path, { 1 << 14 }>,
    leaves: Registry<(usize, usize), Leaf, { 1 << 16 }>,
    /// Dispatches that have no stack, or for which a table had no room.
    stackless: u64,
    /// The path of each of the file's stacks, by process and stack.
    #[serde(skip)]
    stacks: Registry<(u32, u32), usize, { 1 << 17 }>,
    /// The paths of the latest calls.
    #[serde(skip)]
    calls: Recent<CallId, usize, NEARBY>,
    /// Dispatches whose calls may be yet to come.
    #[serde(skip)]
    waiting: VecDeque<Launch>,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
struct Path {
    /// Innermost first.
    frames: Vec<u32>,
    cut: bool,
}

#[derive(Default, Serialize)]
struct Leaf {
    path: usize,
    kernel: usize,
    dispatches: u64,
    /// Those with the GPU's stamps. Only they have time.
    measured: u64,
    time_ns: f64,
}

struct Launch {
    call: CallId,
    kernel: usize,
    measured_ns: Option<u64>,
}

impl Flame {
    pub fn stack(&mut self, stack: &Stack) {
        let frames = stack.frames.iter().take(MAX_FRAMES).map(|frame| {
            let file = frame.file.as_deref().and_then(|path| path.rsplit('/').next());
            match (&frame.function, file) {
                (Some(function), _) => self.frames.id(function),
                (None, Some(file)) => self.frames.id(&format!("{file}+{}", frame.offset)),
                (None, None) => self.frames.id(&frame.offset.to_string()),
            }
        });
        let path =
            Path { frames: frames.collect(), cut: stack.cut || stack.frames.len() > MAX_FRAMES };
        if let Some(path) = self.paths.id(&path, || path.clone()) {
            self.stacks.id(&(stack.owner.process, stack.stack), || path);
        }
    }

    #[inline]
    pub fn call(&mut self, call: &Call) {
        let process = call.owner.process;
        let Some(id) = call.stack.and_then(|stack| self.stacks.find(&(process, stack))) else {
            return;
        };
        self.calls.insert((process, call.correlation), self.stacks[id]);
    }

    pub fn dispatch(&mut self, packet: &Packet, kernel: Option<usize>) {
        let Some((correlation, kernel)) = packet.correlation.zip(kernel) else {
            return self.stackless += 1;
        };
        let stamps =
            packet.start_ns.zip(packet.end_ns).filter(|_| packet.timing == Timing::Measured);
        let measured_ns = stamps.map(|(start, end)| end.saturating_sub(start));
        let launch = Launch { call: (packet.owner.process, correlation), kernel, measured_ns };
        if self.count(&launch).is_none() {
            self.waiting.push_back(launch);
        }
        self.settle(NEARBY);
    }

    pub fn end_file(&mut self) {
        self.settle(0);
        drop((mem::take(&mut self.stacks), mem::take(&mut self.calls)));
    }

    /// Stops waiting for all but the last few.
    fn settle(&mut self, few: usize) {
        while self.waiting.len() > few
            && let Some(launch) = self.waiting.pop_front()
        {
            self.stackless += u64::from(self.count(&launch).is_none());
        }
    }

    fn count(&mut self, launch: &Launch) -> Option<()> {
        let (path, kernel) = (self.calls.get(&launch.call)?, launch.kernel);
        let leaf = self.leaves.row(&(path, kernel), || Leaf { path, kernel, ..Leaf::default() })?;
        leaf.dispatches += 1;
        leaf.measured += u64::from(launch.measured_ns.is_some());
        leaf.time_ns += launch.measured_ns.unwrap_or(0) as f64;
        Some(())
    }
}
