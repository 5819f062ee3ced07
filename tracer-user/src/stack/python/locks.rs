//! Which of Python's locks a thread waits for, and which thread holds it.

use rustc_hash::FxHashMap;

use super::{Python, Stack, layout::field, objects::Kind};
use crate::{process::Memory, stack::threads::Sleep};

/// The GIL's last holder, whether it is locked, and where its mutexes and conditions are.
const GIL_HOLDER: u64 = 8;
const GIL_LOCKED: u64 = 16;
const GIL_FUTEXES: std::ops::Range<u64> = 32..208;
const RLOCK_OWNER: u64 = 24;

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
