//! Which thread a `pthread_t` is.

use std::collections::BTreeMap;

use crate::host::processes;

/// glibc's record of a thread is larger, and has its list of robust mutexes well within this.
const PTHREAD_BYTES: u64 = 2048;
/// The word that `pthread_join` waits on is this near that list. Another mapping, such as a
/// semaphore of `multiprocessing`, can begin 1.5 KiB above it.
const JOIN_BYTES: u64 = 1024;

/// Our thread ids, by an address inside each thread's `pthread_t`.
///
/// Python has a thread's id only from 3.11, of its own pid namespace, and in some releases out of
/// date after a fork. But glibc gives the kernel a list of robust mutexes, whose head is in there.
#[derive(Default)]
pub struct Tids(BTreeMap<u64, u32>);

impl Tids {
    pub fn of(pid: u32) -> Self {
        let head = |tid: u32| {
            let (mut head, mut bytes) = (0u64, 0usize);
            // SAFETY: the call writes one word to each.
            let result = unsafe {
                libc::syscall(libc::SYS_get_robust_list, tid, &raw mut head, &raw mut bytes)
            };
            (result == 0 && head != 0).then_some((head, tid))
        };
        Self(processes::threads(pid).into_iter().filter_map(head).collect())
    }

    pub fn get(&self, pthread: u64) -> Option<u32> {
        self.0.range(pthread..pthread.saturating_add(PTHREAD_BYTES)).next().map(|(_, &tid)| tid)
    }

    /// The thread that is joined by a wait on this futex.
    pub fn joined_at(&self, futex: u64) -> Option<u32> {
        let near = futex.saturating_sub(JOIN_BYTES)..futex.saturating_add(JOIN_BYTES);
        self.0.range(near).next().map(|(_, &tid)| tid)
    }
}
