//! Which of Python's locks a thread waits for, and which thread holds it.

use rustc_hash::FxHashMap;

use super::{
    Active, Python, Stack,
    frames::TAGS,
    layout::field,
    objects::{Kind, Objects, SIZE},
    tables,
};
use crate::{process::Memory, stack::threads::Sleep};

/// The GIL's last holder, whether it is locked, and where its mutexes and conditions are.
const GIL_HOLDER: u64 = 8;
const GIL_LOCKED: u64 = 16;
const GIL_FUTEXES: std::ops::Range<u64> = 32..208;
/// A pointer to a lock's semaphore, or from 3.13 it may be a mutex of Python's own.
const LOCK: u64 = 16;
const RLOCK_OWNER: u64 = 24;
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

/// What a thread waits for. A holder is given only where it is certain.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wait {
    Gil {
        holder: Option<u32>,
    },
    /// A `threading.Lock` or `RLock`.
    Lock {
        holder: Option<u32>,
    },
}

/// What the threads that were read wait for, and hold.
#[derive(Default)]
pub struct Locks {
    known: FxHashMap<u32, Wait>,
    /// A plain lock does not record its holder. By thread: the lock, and the sleep on it.
    awaited: FxHashMap<u32, (u64, Sleep)>,
    /// By lock, the threads that are in a `with` statement of it.
    entered: FxHashMap<u64, Vec<u32>>,
}

impl Locks {
    pub(in crate::stack) fn note(
        &mut self,
        python: &mut Python,
        memory: &impl Memory,
        tid: u32,
        stack: &Stack,
        sleep: Option<Sleep>,
    ) {
        for (_, lock) in python.objects.entered(memory, stack) {
            self.entered.entry(lock).or_default().push(tid);
        }
        let Some((sleep, futex)) = sleep.and_then(|it| Some((it, it.futex()?))) else { return };
        if let Some(gil) = python.gil_around(memory, futex) {
            let holder = python.gil_holder(memory, gil).filter(|&holder| holder != tid);
            self.known.insert(tid, Wait::Gil { holder });
        } else if let Some(lock) = python.objects.awaited(memory, stack, futex) {
            if python.objects.kind(memory, lock) == Some(Kind::Lock) {
                self.awaited.insert(tid, (lock, sleep));
            } else {
                let holder = field(memory, lock, RLOCK_OWNER).and_then(|it| python.tids.get(it));
                self.known.insert(tid, Wait::Lock { holder: holder.filter(|&it| it != tid) });
            }
        }
    }

    /// It is asked once all the threads have been noted.
    pub fn wait(&self, python: &mut Python, tid: u32) -> Option<Wait> {
        let Some(&(lock, sleep)) = self.awaited.get(&tid) else {
            return self.known.get(&tid).copied();
        };
        let holder = self
            .entered
            .get(&lock)
            .and_then(|all| Some(all[0]).filter(|first| all.iter().all(|it| it == first)));
        // The two threads were read at different times, so both are looked at again.
        let holder = holder.filter(|&holder| {
            let memory = python.memory();
            let stack = python.stack(&memory, holder);
            let entered = python.objects.entered(&memory, &stack);
            let within = entered.iter().find(|it| it.1 == lock).map(|it| &stack.calls[..=it.0]);
            within.is_some_and(|calls| !python.objects.may_release(&memory, calls))
                && Sleep::of(python.target.pid, tid).is_ok_and(|now| now == Some(sleep))
        });
        Some(Wait::Lock { holder })
    }
}

impl Python<'_> {
    fn gil_around(&self, memory: &impl Memory, futex: u64) -> Option<u64> {
        let layout = &self.objects.layout;
        let has_futex = |gil: &u64| GIL_FUTEXES.contains(&futex.wrapping_sub(*gil));
        if layout.minor < 12 {
            return self.runtime.checked_add(layout.interpreter.gil).filter(has_futex);
        }
        let mut gils =
            self.interpreters.iter().filter_map(|&it| field(memory, it, layout.interpreter.gil));
        gils.find(has_futex)
    }

    fn gil_holder(&self, memory: &impl Memory, gil: u64) -> Option<u32> {
        let is_locked = field(memory, gil, GIL_LOCKED) == Some(1u32);
        let state: u64 = field(memory, gil, GIL_HOLDER).filter(|_| is_locked)?;
        self.tids.get(field(memory, state, self.objects.layout.state.pthread)?)
    }
}

impl Objects {
    /// The lock that a thread which sleeps on `futex` is taking.
    fn awaited(&mut self, memory: &impl Memory, stack: &Stack, futex: u64) -> Option<u64> {
        let is_lock = |kind| matches!(kind, Some(Kind::Lock | Kind::RLock));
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

    /// The plain locks whose `with` statements a thread is in, each with the index of its frame.
    /// Such a statement keeps the lock's `__exit__` on the value stack.
    fn entered(&mut self, memory: &impl Memory, stack: &Stack) -> Vec<(usize, u64)> {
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
                let lock = lock.filter(|&lock| self.kind(memory, lock) == Some(Kind::Lock));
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
            _ => return Some(tables::kept_values(&active.call.code.handlers, active.call.offset)),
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
    fn may_release(&mut self, memory: &impl Memory, calls: &[Active]) -> bool {
        let is_in = |active: &Active, files: &[&str]| {
            files.iter().any(|it| active.call.code.file.ends_with(it))
        };
        let is_library = |active: &Active| {
            is_in(active, &["/threading.py", "/queue.py", "/concurrent/futures/_base.py"])
        };
        let waits = |active: &Active| {
            is_in(active, &["/threading.py"]) && active.call.code.name.starts_with("wait")
        };
        // Events, queues and futures have conditions of their own, and call `wait` themselves.
        let caller = calls.iter().skip(1).find(|active| active.call.code.name != "wait_for");
        if waits(&calls[0]) && !caller.is_some_and(is_library) {
            return true;
        }
        calls.iter().filter(|active| !is_library(active)).any(|active| {
            let names = field(memory, active.call.code.address, self.layout.code.names);
            names.and_then(|names| self.has_text(memory, names, "release")) != Some(false)
        })
    }

    fn has_text(&mut self, memory: &impl Memory, tuple: u64, text: &str) -> Option<bool> {
        let count = field::<u64>(memory, tuple, SIZE).filter(|&count| count <= MAX_NAMES)?;
        // A tuple has its hash before its items from 3.14.
        let start = TUPLE_ITEMS + if self.layout.minor >= 14 { 8 } else { 0 };
        let items: Vec<u64> = memory.read_many(tuple.checked_add(start)?, count as usize)?;
        items.into_iter().try_fold(false, |has, item| Some(has || self.text(memory, item)? == text))
    }
}
