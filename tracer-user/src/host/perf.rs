//! A software perf event, and the ring into which the kernel writes its records.

use std::{
    io,
    os::fd::{FromRawFd, OwnedFd},
    sync::atomic::{AtomicU64, Ordering},
};

use perf_event_open_sys::{bindings as perf, perf_event_open};
use rustix::mm::ProtFlags;

use super::shared_memory::SharedMemory;

pub const PAGE: usize = 4096;

pub struct PerfRing {
    pub event: OwnedFd,
    /// A control page, and then the records.
    memory: SharedMemory,
    data_bytes: usize,
}

impl PerfRing {
    /// A `tid` or `cpu` of -1 is any. `data_bytes` is a power of two, and at least a page.
    pub fn open(
        mut attributes: perf::perf_event_attr,
        tid: i32,
        cpu: i32,
        data_bytes: usize,
    ) -> io::Result<Self> {
        attributes.type_ = perf::PERF_TYPE_SOFTWARE;
        attributes.size = size_of_val(&attributes) as u32;
        // SAFETY: the attributes are whole, and a descriptor that comes back is ours.
        let event = unsafe {
            match perf_event_open(&mut attributes, tid, cpu, -1, perf::PERF_FLAG_FD_CLOEXEC.into())
            {
                ..0 => return Err(io::Error::last_os_error()),
                descriptor => OwnedFd::from_raw_fd(descriptor),
            }
        };
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        Ok(Self {
            memory: SharedMemory::map(&event, PAGE + data_bytes, protection)?,
            event,
            data_bytes,
        })
    }

    /// Consumes the records so far. Each is whole, and starts with a header word.
    pub fn drain(&mut self) -> Vec<u64> {
        let page = self.memory.pointer::<perf::perf_event_mmap_page>(0);
        // SAFETY: the head is an aligned word of the mapping, which the kernel uses atomically too.
        let head = unsafe { AtomicU64::from_ptr(&raw mut (*page).data_head) };
        // SAFETY: so is the tail.
        let tail = unsafe { AtomicU64::from_ptr(&raw mut (*page).data_tail) };
        let (start, end) = (tail.load(Ordering::Relaxed), head.load(Ordering::Acquire));
        let word = |at: u64| self.memory.read(PAGE + at as usize % self.data_bytes);
        let words = (start..end).step_by(8).map(word).collect();
        tail.store(end, Ordering::Release);
        words
    }
}
