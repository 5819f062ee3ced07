//! A thread's chain of Python frames, as addresses and positions that are not yet named.

use rustc_hash::FxHashSet;

use super::layout::{Layout, field};
use crate::process::Memory;

/// In 3.11: whether the evaluator was called for this frame.
const IS_ENTRY: u64 = 68;
/// In 3.9 and 3.10: the byte that says whether a frame runs, and its value if so.
const RUNS: [(u64, u8); 2] = [(116, 1), (108, 0)];
/// In 3.10: a frame's generator, and its number of values, which is -1 while it is evaluated.
const GENERATOR: u64 = 88;
const VALUE_COUNT: u64 = 80;
/// The outermost C frame is part of the thread's state, which is smaller than this.
const STATE_BYTES: u64 = 512;
const OWNED_BY_GENERATOR: u8 = 1;
/// From 3.12, each call of the evaluator links in a frame of its own, which is on the native stack.
const OWNED_BY_EVALUATOR: u8 = 3;
/// From 3.14, the low bits of a reference are flags.
pub(super) const TAGS: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Raw {
    pub frame: u64,
    /// The address of its code object.
    pub code: u64,
    /// From 3.11 the address of its instruction, and before that its offset in the bytecode.
    pub position: u64,
    pub is_generator: bool,
    /// An address in the native frame that runs it. Python 3.9 has none.
    pub anchor: Option<u64>,
}

/// Adds the frames of the thread state at `state`, innermost first. `None` if the chain breaks,
/// or has more links than `links`, from which they are taken.
///
/// It gives false for a chain that ends as one does that has changed under the read. Greenlets and
/// tracing make such chains too.
pub(super) fn walk(
    memory: &impl Memory,
    layout: &Layout,
    state: u64,
    links: &mut usize,
    frames: &mut Vec<Raw>,
) -> Option<bool> {
    let word = |base, offset| field::<u64>(memory, base, offset);
    let (fields, minor) = (layout.frame, layout.minor);
    let mut c_frame = layout.state.c_frame.and_then(|(offset, _)| word(state, offset));
    let mut next = word(if layout.is_in_c_frame() { c_frame? } else { state }, layout.state.frame)?;
    let (mut seen, mut anchored) = (FxHashSet::default(), frames.len());
    while next != 0 {
        let frame = next;
        *links = links.checked_sub(1)?;
        seen.insert(frame).then_some(())?;
        next = word(frame, fields.previous)?;
        let owner = if minor >= 11 { field(memory, frame, fields.owner)? } else { 0 };
        if minor >= 12 && owner == OWNED_BY_EVALUATOR {
            frames[anchored..].iter_mut().for_each(|raw| raw.anchor = Some(frame));
            anchored = frames.len();
            continue;
        }
        (owner < OWNED_BY_EVALUATOR).then_some(())?;
        let position = match minor {
            // It is -1 until the first instruction.
            9 | 10 => (field::<i32>(memory, frame, fields.position)?.max(0) as u64) << (minor - 9),
            _ => word(frame, fields.position)?,
        };
        let is_generator = match minor {
            10 => word(frame, GENERATOR)? != 0,
            _ => owner == OWNED_BY_GENERATOR,
        };
        let outer = c_frame.zip(layout.state.c_frame).and_then(|(at, (_, link))| word(at, link));
        // `throw` links in the generators that it passes through, and calls no evaluator for them.
        let thrown_into = frames.last().filter(|inner| is_generator && inner.is_generator);
        let thrown_into = thrown_into.filter(|_| match minor {
            10 => field(memory, frame, VALUE_COUNT).is_some_and(|count: i32| count >= 0),
            11 => outer.and_then(|outer| word(outer, layout.state.frame)) != Some(next),
            _ => false,
        });
        let is_entry = thrown_into.is_none()
            && (minor < 11 || minor == 11 && field::<u8>(memory, frame, IS_ENTRY)? != 0);
        let anchor = thrown_into.map_or(c_frame.filter(|_| minor < 12), |inner| inner.anchor);
        let code = word(frame, fields.code)? & !TAGS;
        frames.push(Raw { frame, code, position, is_generator, anchor });
        if is_entry {
            // A copy of a deep native stack ends before the outer C frames do.
            (c_frame, anchored) = (outer.or(c_frame), frames.len());
        }
    }
    // The outermost frame was entered from native code.
    (anchored == frames.len()).then_some(())?;
    let is_at_root = c_frame.is_some_and(|at| at.wrapping_sub(state) < STATE_BYTES);
    // A frame that has returned or yielded has no link to its caller.
    let runs = |raw: &Raw| {
        let (offset, value) = RUNS[usize::from(minor - 9)];
        field(memory, raw.frame, offset) == Some(value)
    };
    Some(match minor {
        9 => frames.last().is_none_or(runs),
        10 => is_at_root && frames.last().is_none_or(runs),
        11 => is_at_root,
        12 => is_at_root || !frames.is_empty(),
        _ => true,
    })
}
