//! Ids of tasks, as the collector's pid namespace sees them.

use aya_ebpf::helpers::generated as kernel;

use crate::{
    helpers::{member, opaque},
    maps::setting,
};

/// The kernel's `MAX_PID_NS_LEVEL`, and the size of its `struct upid`.
const MAX_LEVELS: u32 = 32;
const UPID_BYTES: u32 = 16;

/// The address of a `task_struct`.
#[derive(Clone, Copy)]
pub struct Task(pub u64);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: it takes no arguments.
        Self(unsafe { kernel::bpf_get_current_task() })
    }

    #[inline(always)]
    pub fn leader(self) -> Self {
        Self(member(self.0, setting(|s| &s.layout.task_group_leader)))
    }

    /// glibc's `pthread_t`, which is the address that `fs` holds.
    #[inline(always)]
    pub fn pthread(self) -> u64 {
        member(self.0, setting(|s| &s.layout.task_fsbase))
    }

    /// Its process's id, or 0 if the collector cannot see it.
    #[inline(always)]
    pub fn pid(self) -> u32 {
        if setting(|s| &s.pid_namespace) == 0 {
            return member(self.0, setting(|s| &s.layout.task_tgid));
        }
        self.leader().tid()
    }

    /// Its id in the first namespace.
    #[inline(always)]
    pub fn global_tid(self) -> u32 {
        member(self.0, setting(|s| &s.layout.task_pid))
    }

    /// Its own id, or 0 if the collector cannot see it.
    #[inline(never)]
    pub fn tid(self) -> u32 {
        let namespace = setting(|s| &s.pid_namespace);
        if namespace == 0 {
            return self.global_tid();
        }
        let pid: u64 = member(self.0, setting(|s| &s.layout.task_thread_pid));
        let deepest: u32 = member(pid, setting(|s| &s.layout.pid_level));
        for level in 1..MAX_LEVELS + 1 {
            if opaque(level) > deepest {
                break;
            }
            let upid = setting(|s| &s.layout.pid_numbers) + level * UPID_BYTES;
            let inode: u32 =
                member(member(pid, upid + 8), setting(|s| &s.layout.pid_namespace_inum));
            if inode == namespace {
                return member(pid, upid);
            }
        }
        0
    }
}
