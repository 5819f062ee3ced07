//! Gives each call the operators and Python functions that were open around it, as its stack.

use std::{collections::BTreeMap, io, sync::Arc};

use hsatrace_analysis::operators::{IMPORTED, begins_autograds_thread, waits_for_autograd};
use hsatrace_trace::{Frame, FrameKind};
use rustc_hash::FxHashMap;

use super::event::{Category, Event};
use crate::{
    import::assembly::Assembly,
    spill::{Pack, Sorted, Sorter},
};

const MAX_DEPTH: usize = 1024;
/// What the distinct frames and stacks may take. Later calls have none.
const MAX_BYTES: usize = 32 << 20;
const FULL: &str = "The trace has more distinct stacks than are kept, so some launches have none.";
const LINES: &str = "Kineto gives the line at which each Python function begins, and not the one that it had reached.";

/// By thread and time, a frame before what is inside it.
pub(super) struct Nesting {
    events: Sorter,
    has_frames: bool,
}

impl Default for Nesting {
    fn default() -> Self {
        Self { events: Sorter::new(4 << 20), has_frames: false }
    }
}

/// A stack's frames, innermost first.
pub(super) type Frames = Vec<Arc<Frame>>;

/// A frame, and when it ends.
type Open = (u64, Arc<Frame>);

#[derive(Default)]
struct Tables {
    /// By whether they are Python's, and their names.
    frames: FxHashMap<(bool, String), Option<Arc<Frame>>>,
    /// By process, and the addresses of their frames.
    numbers: FxHashMap<(u32, Vec<usize>), u32>,
    stacks: Vec<(u32, Frames)>,
    /// By process and start: the frames that were open in a call of `backward`. Its thread is older
    /// than autograd's, and so comes first.
    backwards: BTreeMap<(u32, u64), Vec<Open>>,
    bytes: usize,
}

impl Nesting {
    /// Takes a frame or a call.
    pub fn add(&mut self, event: &Event) -> io::Result<()> {
        let (Some([start, end]), Some(pid)) = (event.times, event.pid) else { return Ok(()) };
        let is_frame = event.category.is_frame();
        self.has_frames |= is_frame;
        let key = [u64::from(pid) << 32 | u64::from(event.tid), start, (!is_frame).into(), !end];
        self.events.push(key, |out| event.pack(out))
    }

    /// Gives each stack with its pid, and their numbers from 0 in the order of their calls'
    /// correlations.
    pub fn finish(self, assembly: &mut Assembly) -> io::Result<(Vec<(u32, Frames)>, Sorted)> {
        let (mut events, mut numbers) = (self.events.finish()?, Sorter::new(4 << 20));
        let (mut tables, mut thread, mut open) = (Tables::default(), 0, Vec::new());
        while self.has_frames
            && let Some(([its_thread, start, _, end], event)) = events.next::<Event>()?
        {
            let is_same_thread = std::mem::replace(&mut thread, its_thread) == its_thread;
            let pid = (thread >> 32) as u32;
            open.retain(|&(end, _)| is_same_thread && end > start);
            if event.category.is_frame() {
                let frame = tables.frame(event).filter(|_| open.len() < MAX_DEPTH);
                open.extend(frame.map(|frame| (!end, frame)));
                tables.note_backward((pid, start), &open);
            } else if let Some(correlation) = event.correlation.filter(|_| !open.is_empty())
                && let Some(number) = tables.number((pid, start), &open)
            {
                numbers.push([correlation, 0, 0, 0], |out| number.pack(out))?;
            }
        }
        let has_python =
            tables.stacks.iter().flat_map(|it| &it.1).any(|it| it.kind == FrameKind::Python);
        let notices = [(has_python, LINES), (tables.bytes > MAX_BYTES, FULL)];
        assembly.notices.extend(notices.iter().filter(|it| it.0).map(|it| it.1.into()));
        Ok((tables.stacks, numbers.finish()?))
    }
}

impl Tables {
    fn frame(&mut self, event: Event) -> Option<Arc<Frame>> {
        // These name objects by address, and so hardly ever come twice.
        (!event.name.starts_with("<built-in")).then_some(())?;
        let key = (event.category == Category::PythonFunction, event.name);
        if !self.frames.contains_key(&key) && self.bytes <= MAX_BYTES {
            self.bytes += 2 * key.1.len() + 2 * size_of::<Frame>();
            self.frames.insert(key.clone(), parse(key.0, &key.1).map(Arc::new));
        }
        self.frames.get(&key)?.clone()
    }

    fn note_backward(&mut self, key: (u32, u64), open: &[Open]) {
        if open.last().is_some_and(|it| waits_for_autograd(&it.1))
            && !begins_autograds_thread(&open[0].1)
            && self.bytes <= MAX_BYTES
        {
            self.bytes += 64 + size_of_val(open);
            self.backwards.insert(key, open.to_vec());
        }
    }

    /// The stack of a call on autograd's thread goes on into that of the thread that waits for it.
    fn number(&mut self, (pid, time): (u32, u64), open: &[Open]) -> Option<u32> {
        let caller = self.backwards.range((pid, 0)..=(pid, time)).next_back().map(|it| &it.1[..]);
        let waits = |it: &&[Open]| it.last().is_some_and(|it| it.0 > time);
        let caller = caller.filter(waits).filter(|_| begins_autograds_thread(&open[0].1));
        let open = [caller.unwrap_or_default(), open].concat();
        // Without all its frames, a stack may be taken for another.
        (self.bytes <= MAX_BYTES).then_some(())?;
        let key = (pid, open.iter().map(|it| Arc::as_ptr(&it.1).addr()).collect());
        Some(*self.numbers.entry(key).or_insert_with(|| {
            self.bytes += 128 + 16 * open.len();
            self.stacks.push((pid, open.iter().rev().map(|it| it.1.clone()).collect()));
            self.stacks.len() as u32 - 1
        }))
    }
}

/// A Python function is written `train.py(82): step`. Other names there, such as a module's, are no
/// frames.
fn parse(is_python: bool, name: &str) -> Option<Frame> {
    if !is_python {
        let (function, file) = (Some(name.into()), Some(IMPORTED.into()));
        return Some(Frame { function, file, ..Frame::default() });
    }
    let (place, function) = name.rsplit_once("): ")?;
    let (file, line) = place.rsplit_once('(')?;
    let (function, file, line) = (Some(function.into()), Some(file.into()), line.parse().ok());
    Some(Frame { function, file, line, kind: FrameKind::Python, ..Frame::default() })
}
