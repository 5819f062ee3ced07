//! Which of Python's locks a thread waits for, and which thread holds it.

use std::time::Instant;

use rustc_hash::FxHashMap;

use super::{Python, Stack, layout::field, objects::Kind};
use crate::{
    process::Memory,
    stack::{meter::Meter, threads::Sleep},
};

/// The GIL's last holder, whether it is locked, and where its mutexes and conditions are.
const GIL_HOLDER: u64 = 8;
const GIL_LOCKED: u64 = 16;
const GIL_FUTEXES: std::ops::Range<u64> = 32..208;
const RLOCK_OWNER: u64 = 24;
const MAX_ENTERED: usize = 1 << 16;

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
    /// By thread: the lock, and the sleep on it.
    awaited: FxHashMap<u32, (u64, Sleep)>,
    /// By lock, the thread that is in a `with` statement of it. `None` if several are.
    entered: FxHashMap<u64, Option<u32>>,
    /// By lock, once it has been asked for.
    holders: FxHashMap<u64, Option<u32>>,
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
            if let Some(only) = self.entered.get_mut(&lock) {
                only.take_if(|only| *only != tid);
            } else if self.entered.len() < MAX_ENTERED {
                self.entered.insert(lock, Some(tid));
            }
        }
        let Some((sleep, futex)) = sleep.and_then(|it| Some((it, it.futex()?))) else { return };
        if let Some(gil) = python.gil_around(memory, futex) {
            let holder = python.gil_holder(memory, gil).filter(|&holder| holder != tid);
            self.known.insert(tid, Wait::Gil { holder });
        } else if let Some(lock) = python.objects.awaited(memory, stack, futex) {
            self.awaited.insert(tid, (lock, sleep));
        }
    }

    /// It is asked once all the threads have been noted, and names no holder after `end`.
    pub fn wait(&mut self, python: &mut Python, tid: u32, end: Instant) -> Option<Wait> {
        let Some(&(lock, sleep)) = self.awaited.get(&tid) else {
            return self.known.get(&tid).copied();
        };
        // The two threads were read at different times, so both are looked at again.
        let holder = *self.holders.entry(lock).or_insert_with(|| {
            let only = self.entered.get(&lock).copied().flatten();
            python.holder(&Meter::until(end).on(python.memory()), lock, only)
        });
        let still_waits = || Sleep::of(python.target.pid, tid).is_ok_and(|now| now == Some(sleep));
        Some(Wait::Lock { holder: holder.filter(|_| still_waits()) })
    }
}

impl Python<'_> {
    /// `only` is the one thread that was seen in a `with` statement of the lock.
    fn holder(&mut self, memory: &impl Memory, lock: u64, only: Option<u32>) -> Option<u32> {
        let is_plain = self.objects.kind(memory, lock)? == Kind::Lock;
        // An `RLock` records a `pthread_t`, which a new thread gets once the owner has ended, or
        // after a fork. So its owner too must be in such a statement.
        let holder =
            if is_plain { only } else { self.tids.get(field(memory, lock, RLOCK_OWNER)?) }?;
        let stack = self.stack(memory, holder);
        let (index, _) = *self.objects.entered(memory, &stack).iter().find(|it| it.1 == lock)?;
        (!is_plain || !self.objects.may_release(memory, &stack.calls[..=index])).then_some(holder)
    }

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
