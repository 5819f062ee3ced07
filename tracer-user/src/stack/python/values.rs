//! Finds locks on the value stacks of Python's frames. Of other objects only the type is read.

use rustc_hash::FxHashSet;

use super::{
    Active, Stack,
    frames::TAGS,
    layout::field,
    objects::{Kind, Objects, SIZE},
};
use crate::process::Memory;

/// A pointer to a lock's semaphore, or from 3.13 it may be a mutex of Python's own.
const LOCK: u64 = 16;
/// A method's definition begins with its name.
const BOUND_DEFINITION: u64 = 16;
const BOUND_OBJECT: u64 = 24;
const UNBOUND_DEFINITION: u64 = 40;
const TUPLE_ITEMS: u64 = 24;
/// The kind of block that 3.9 and 3.10 push for `try` and `with`.
const SETUP_FINALLY: u32 = 122;
const MAX_BLOCKS: u32 = 20;
const MAX_VALUES: u64 = 128;
const MAX_NAMES: u64 = 4096;
/// The method by which `Condition.wait` lets go of its lock.
const RELEASE_TO_WAIT: &str = "_release_save";
const RELEASES: [&str; 3] = ["release", "release_lock", RELEASE_TO_WAIT];

fn is_lock(kind: Option<Kind>) -> bool {
    matches!(kind, Some(Kind::Lock | Kind::RLock))
}

impl Objects {
    /// The lock that a thread which sleeps on `futex` is taking.
    pub fn awaited(&mut self, memory: &impl Memory, stack: &Stack, futex: u64) -> Option<u64> {
        let innermost = stack.calls.first()?;
        // For a mutex of Python's, a thread sleeps on a semaphore that follows the mutex's address.
        if self.layout.minor >= 13
            && let Some(lock) =
                memory.read::<u64>(futex.wrapping_sub(8)).and_then(|it| it.checked_sub(LOCK))
            && is_lock(self.kind(memory, lock))
        {
            return Some(lock);
        }
        // Some of these values are left over, but only one lock has this semaphore.
        let count: u32 = field(memory, innermost.call.code.address, self.layout.code.stack_size)?;
        self.values(memory, innermost, count.into())?.into_iter().find_map(|value| {
            let is_bound = self.kind(memory, value)? == Kind::Bound;
            let lock = if is_bound { field(memory, value, BOUND_OBJECT)? } else { value };
            (is_lock(self.kind(memory, lock)) && field(memory, lock, LOCK) == Some(futex))
                .then_some(lock)
        })
    }

    /// The locks whose `with` statements a thread is in, each with the index of its frame.
    /// Such a statement keeps the lock's `__exit__` on the value stack.
    pub fn entered(&mut self, memory: &impl Memory, stack: &Stack) -> Vec<(usize, u64)> {
        let mut locks = Vec::new();
        for (index, active) in stack.calls.iter().enumerate() {
            let count = self.kept_values(memory, active).filter(|&count| count > 0);
            let values =
                count.and_then(|count| self.values(memory, active, count)).unwrap_or_default();
            for (place, &value) in values.iter().enumerate() {
                let (definition, lock) = match self.kind(memory, value) {
                    Some(Kind::Bound) => (BOUND_DEFINITION, field(memory, value, BOUND_OBJECT)),
                    Some(Kind::Unbound) => (UNBOUND_DEFINITION, values.get(place + 1).copied()),
                    _ => continue,
                };
                let name = || memory.read_text(memory.read(field(memory, value, definition)?)?, 16);
                let lock = lock.filter(|&lock| is_lock(self.kind(memory, lock)));
                locks.extend(
                    lock.filter(|_| name().is_some_and(|it| it == "__exit__"))
                        .map(|it| (index, it)),
                );
            }
        }
        locks
    }

    /// How many of a frame's values belong to the statements that it is within.
    fn kept_values(&self, memory: &impl Memory, active: &Active) -> Option<u64> {
        let (count, blocks) = match self.layout.minor {
            9 => (112, 120),
            10 => (104, 112),
            _ => return Some(active.call.kept_values.into()),
        };
        let count =
            field(memory, active.frame, count).filter(|&count: &u32| count <= MAX_BLOCKS)?;
        let blocks: Vec<[u32; 3]> =
            memory.read_many(active.frame.checked_add(blocks)?, count as usize)?;
        blocks.iter().rfind(|block| block[0] == SETUP_FINALLY).map(|&[.., level]| level.into())
    }

    /// The bottom of a frame's value stack.
    fn values(&self, memory: &impl Memory, active: &Active, count: u64) -> Option<Vec<u64>> {
        let (layout, code) = (&self.layout, active.call.code.address);
        let start = match layout.minor {
            9 | 10 => field(memory, active.frame, layout.frame.values)?,
            _ => {
                let variables: u32 = field(memory, code, layout.code.variables)?;
                active.frame.checked_add(layout.frame.values + 8 * u64::from(variables))?
            }
        };
        // The top of a large stack may be on a page that was never written.
        let values =
            (0..count.min(MAX_VALUES)).map_while(|place| field::<u64>(memory, start, 8 * place));
        Some(values.map(|value| value & !TAGS).collect())
    }

    /// Whether a thread may have let go of a lock inside its `with` statement, which is in the last
    /// of `calls`: by `release`, or by waiting on a condition that may be built on that lock.
    pub fn may_release(&mut self, memory: &impl Memory, calls: &[Active]) -> bool {
        let is_library = |active: &Active| {
            let files = ["/threading.py", "/queue.py", "/concurrent/futures/_base.py"];
            files.iter().any(|it| active.call.code.file.ends_with(it))
        };
        let mut seen = FxHashSet::default();
        calls.iter().enumerate().any(|(index, active)| {
            let code = &active.call.code;
            let releases: &[&str] = if is_library(active) {
                // Events, queues and futures wait on conditions of their own.
                let caller =
                    calls[index + 1..].iter().take(2).find(|it| it.call.code.name != "wait_for");
                if caller.is_some_and(is_library) {
                    return false;
                }
                &[RELEASE_TO_WAIT]
            } else {
                &RELEASES
            };
            seen.insert(code.address) && {
                let names = field(memory, code.address, self.layout.code.names);
                names.and_then(|names| self.has_any(memory, names, releases)) != Some(false)
            }
        })
    }

    fn has_any(&mut self, memory: &impl Memory, tuple: u64, texts: &[&str]) -> Option<bool> {
        let count = field::<u64>(memory, tuple, SIZE).filter(|&count| count <= MAX_NAMES)?;
        // A tuple has its hash before its items from 3.14.
        let start = TUPLE_ITEMS + if self.layout.minor >= 14 { 8 } else { 0 };
        let items: Vec<u64> = memory.read_many(tuple.checked_add(start)?, count as usize)?;
        items
            .into_iter()
            .try_fold(false, |has, item| Some(has || texts.contains(&&*self.text(memory, item)?)))
    }
}
