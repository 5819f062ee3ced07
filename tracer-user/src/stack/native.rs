//! Unwinds a native stack, from a copy of it or from the thread's own memory.

use std::ops::Range;

use super::{MAX_FRAMES, Registers, Unwinder, depth, module::Loaded, remember, rule::Rule};
use crate::process::Memory;

/// A stack of 8 MiB holds this many frames of 64 bytes.
pub(super) const MAX_DEPTH: usize = 1 << 17;
const MAX_FUNCTION_BYTES: u64 = 256 << 10;
/// How far up a frame of unknown size its return address is sought.
const SEARCH_BYTES: u64 = 64 << 10;
/// How far up a rival to that is sought. From a signal's own stack, the thread's can be terabytes.
const RIVAL_BYTES: u64 = 8 << 20;
const CALL: u8 = 0xe8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Native {
    /// A caller's is the last byte of its call.
    pub address: u64,
    /// Its variables lie between this and its caller's.
    pub sp: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Walk {
    /// Innermost first.
    pub frames: Vec<Native>,
    /// Whether unwinding stopped before the thread's first frame.
    pub cut: bool,
}

impl Walk {
    pub const NONE: Self = Self { frames: Vec::new(), cut: true };
}

/// How the caller of a function with a frame pointer is found where `rbp` is not known.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Guess {
    Never,
    /// From the function's code.
    Depth,
    /// From its code, or else from the stack.
    Search,
}

impl Unwinder {
    pub(super) fn walk(&mut self, registers: Registers, stack: &impl Memory) -> Walk {
        // A thread that the kernel has started for the process has no registers of its own.
        if registers.ip == 0 { Walk::NONE } else { self.whole(registers, stack, Guess::Search) }
    }

    /// The same, for no more frames than a copy gives.
    pub(super) fn walk_top(&mut self, registers: Registers, stack: &impl Memory) -> Walk {
        self.follow(registers, stack, MAX_FRAMES, Guess::Search)
    }

    fn whole(&mut self, registers: Registers, stack: &impl Memory, guess: Guess) -> Walk {
        self.follow(registers, stack, MAX_DEPTH, guess)
    }

    /// Up to `limit` frames.
    pub(super) fn follow(
        &mut self,
        mut now: Registers,
        stack: &impl Memory,
        limit: usize,
        guess: Guess,
    ) -> Walk {
        let mut frames = Vec::with_capacity(32);
        while frames.len() < limit {
            let address = now.ip.wrapping_sub(now.is_return_address.into());
            frames.push(Native { address, sp: now.sp });
            let step = match self.rule(address) {
                Some(Rule::Outermost) => return Walk { frames, cut: false },
                Some(Rule::Step(step)) => step,
                None => break,
            };
            let caller = |bp| {
                let caller = step.caller(Registers { bp, ..now }, |at| stack.read(at));
                caller.filter(|caller| caller.sp > now.sp && caller.ip != 0)
            };
            let caller = match step.above_bp().filter(|_| now.bp.is_none() && guess != Guess::Never)
            {
                None => caller(now.bp),
                Some(above) => {
                    let from_slot = |slot: u64| caller(slot.checked_add(8)?.checked_sub(above));
                    match self.depth(address) {
                        Some(depth) => now
                            .sp
                            .checked_add(depth)
                            .and_then(from_slot)
                            .filter(|caller| self.rule(caller.ip.wrapping_sub(1)).is_some()),
                        None if guess == Guess::Search => {
                            self.search(address, now.sp, stack, from_slot)
                        }
                        None => None,
                    }
                }
            };
            let Some(caller) = caller else { break };
            now = caller;
        }
        Walk { frames, cut: true }
    }

    fn depth(&mut self, address: u64) -> Option<u64> {
        if let Some(&depth) = self.depths.get(&address) {
            return depth;
        }
        let depth = self.loaded(address).and_then(|loaded| {
            let (function, code) = loaded.code_around(address)?;
            // A cold part is entered with a frame, of which its code says nothing.
            let Rule::Step(first) = loaded.rule(function.start)? else { return None };
            first.above_bp().is_none().then(|| depth::at(&code, function.start, address))?
        });
        remember(&mut self.depths, address, depth)
    }

    /// The caller of a function whose frame varies in size. Earlier calls have left their return
    /// addresses in that frame, so one counts only if it follows a call of this very function,
    /// leads to the thread's first frame, and is the only one that does. A function that can
    /// be entered in another way gets none, since any outer call might then be the one.
    fn search(
        &mut self,
        address: u64,
        sp: u64,
        stack: &impl Memory,
        from_slot: impl Fn(u64) -> Option<Registers>,
    ) -> Option<Registers> {
        let loaded = self.loaded(address)?.clone();
        let (start, code) = (loaded.function(address)?.start, loaded.code());
        let follows_call = |ip: u64| {
            code.iter().any(|range| range.contains(&ip))
                && loaded.read(ip.wrapping_sub(5)).is_some_and(
                    |[opcode, distance @ ..]: [u8; 5]| {
                        opcode == CALL
                            && ip.wrapping_add_signed(i32::from_le_bytes(distance).into()) == start
                    },
                )
        };
        let (mut found, mut end) =
            (None::<(Registers, Walk, u64)>, sp.saturating_add(SEARCH_BYTES));
        for slot in (sp..u64::MAX).step_by(8) {
            if slot >= end {
                break;
            }
            let caller = stack.read(slot).filter(|&ip| follows_call(ip));
            let Some(caller) = caller.and_then(|_| from_slot(slot)) else { continue };
            if let Some((first, rest, _)) = &found {
                let Some(above) = rest.frames.iter().position(|it| it.sp >= caller.sp) else {
                    break;
                };
                // An outer call of the same function, as of libffi's around a callback, is no rival
                // if its frame has the very size that we have found.
                if let [.., outer, its_caller] = rest.frames[..=above]
                    && (its_caller.sp, caller.sp - outer.sp) == (caller.sp, first.sp - sp)
                {
                    continue;
                }
            }
            let rest = self.whole(caller, stack, Guess::Depth);
            if !rest.cut {
                // A rival may be anywhere in the stack.
                end = Some(rest.frames.last()?.sp).filter(|end| end - sp <= RIVAL_BYTES)?;
                found.replace((caller, rest, slot)).is_none().then_some(())?;
            } else if self.is_opaque(rest.frames.last()?.address) {
                // It may lead to the first frame too, through code that cannot be followed.
                return None;
            }
        }
        let (.., slot) = found?;
        let is_direct = match self.direct.get(&start) {
            Some(&known) => known,
            None => remember(&mut self.direct, start, loaded.is_only_called_directly(start)),
        };
        // It is read again, which fails if a meter has run out and so hidden a rival.
        from_slot(slot).filter(|_| is_direct)
    }

    /// Whether an address is in code that has no unwind entry.
    fn is_opaque(&mut self, address: u64) -> bool {
        self.rule(address).is_none()
            && (self.find(address).is_some()
                || self.generated.iter().any(|it| it.contains(&address)))
    }

    /// The frames of `new` that the thread was also in at `old`.
    pub(super) fn shared(&mut self, old: &Walk, mut new: Walk) -> Walk {
        let Some(reach) = old.frames.last().map(|frame| frame.sp) else { return Walk::NONE };
        let is_shared = |frame: &Native| {
            let same = old.frames.binary_search_by_key(&frame.sp, |old| old.sp);
            same.is_ok_and(|same| old.frames[same] == *frame) || old.cut && frame.sp > reach
        };
        if let Some(last) = new.frames.iter().rposition(|frame| !is_shared(frame)) {
            // It may be at another place in the same function.
            let top = new.frames.get(last + 1).map_or(u64::MAX, |caller| caller.sp);
            let (before, now) =
                (old.frames.iter().rfind(|it| it.sp < top), new.frames[last].address);
            let function = self.loaded(now).and_then(|loaded| loaded.function(now));
            let stays =
                function.zip(before).is_some_and(|(it, before)| it.contains(&before.address));
            new.frames.drain(..last + usize::from(!stays));
        }
        if new.frames.is_empty() { Walk::NONE } else { new }
    }
}

impl Loaded {
    /// The function that holds an address, and its instructions.
    pub fn code_around(&self, address: u64) -> Option<(Range<u64>, Vec<u8>)> {
        let function = self.function(address)?;
        let bytes =
            function.end.checked_sub(function.start).filter(|&it| it <= MAX_FUNCTION_BYTES)?;
        let code = self.read_many(function.start, bytes as usize)?;
        Some((function, code))
    }
}
