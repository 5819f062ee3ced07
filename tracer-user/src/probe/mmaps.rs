//! Learns from perf's side-band records that a process has mapped code. It costs a system call
//! that maps code about a microsecond, and any other nothing.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd},
    ptr::{NonNull, null_mut},
    sync::atomic::{AtomicU64, Ordering},
};

use perf_event_open_sys::bindings::{self as perf, perf_event_attr, perf_event_mmap_page};
use rustix::{
    event::{Timespec, epoll},
    mm::{MapFlags, ProtFlags, mmap, munmap},
};

use crate::process::c_text;

const PAGE: usize = 4096;
const DATA_BYTES: usize = 8 * PAGE;
/// One with a path of `PATH_MAX`.
const LONGEST_RECORD: usize = PAGE + 128;

/// The records of every CPU.
pub struct Mmaps {
    buffers: Vec<Buffer>,
    ready: OwnedFd,
}

/// A process has mapped code. The inode is 0 if that is in no file.
pub struct NewCode {
    pub pid: u32,
    pub inode: u64,
    pub path: String,
    pub time_ns: u64,
}

/// What has been mapped since the last time.
#[derive(Default)]
pub struct Mapped {
    pub code: Vec<NewCode>,
    /// A buffer was so full that some may be missing.
    pub has_overflowed: bool,
}

struct Buffer {
    event: OwnedFd,
    page: NonNull<perf_event_mmap_page>,
}

// SAFETY: the mapping belongs to this value alone.
unsafe impl Send for Buffer {}

impl Mmaps {
    pub fn open() -> io::Result<Self> {
        let cpus = aya::util::online_cpus().map_err(|(_, error)| error)?;
        let buffers = cpus.into_iter().map(Buffer::open).collect::<io::Result<Vec<_>>>()?;
        let ready = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for buffer in &buffers {
            epoll::add(&ready, &buffer.event, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        Ok(Self { buffers, ready })
    }

    pub fn take(&mut self) -> Mapped {
        let mut events = Vec::with_capacity(self.buffers.len());
        let _ = epoll::wait(
            &self.ready,
            rustix::buffer::spare_capacity(&mut events),
            Some(&Timespec::default()),
        );
        let mut mapped = Mapped::default();
        self.buffers.iter_mut().for_each(|buffer| buffer.take(&mut mapped));
        mapped
    }
}

impl AsFd for Mmaps {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}

impl Buffer {
    fn open(cpu: u32) -> io::Result<Self> {
        let mut attributes = perf_event_attr {
            type_: perf::PERF_TYPE_SOFTWARE,
            size: size_of::<perf_event_attr>() as u32,
            config: perf::PERF_COUNT_SW_DUMMY.into(),
            sample_type: perf::PERF_SAMPLE_TIME.into(),
            clockid: libc::CLOCK_BOOTTIME,
            ..Default::default()
        };
        attributes.set_sample_id_all(1);
        attributes.set_use_clockid(1);
        attributes.set_mmap(1);
        attributes.set_mmap2(1);
        attributes.set_watermark(1);
        attributes.__bindgen_anon_2.wakeup_watermark = 1;
        // SAFETY: the attributes are whole, and a descriptor that comes back is ours.
        let event = unsafe {
            match perf_event_open_sys::perf_event_open(
                &mut attributes,
                -1,
                cpu as i32,
                -1,
                perf::PERF_FLAG_FD_CLOEXEC.into(),
            ) {
                ..0 => return Err(io::Error::last_os_error()),
                descriptor => OwnedFd::from_raw_fd(descriptor),
            }
        };
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: it makes a new mapping.
        let page = unsafe {
            mmap(null_mut(), PAGE + DATA_BYTES, protection, MapFlags::SHARED, &event, 0)
        }?;
        Ok(Self { event, page: NonNull::new(page.cast()).ok_or(io::ErrorKind::OutOfMemory)? })
    }

    fn take(&mut self, mapped: &mut Mapped) {
        let page = self.page.as_ptr();
        // SAFETY: both are aligned words of the mapping, which the kernel uses atomically too.
        let (head, tail) = unsafe {
            (
                AtomicU64::from_ptr(&raw mut (*page).data_head),
                AtomicU64::from_ptr(&raw mut (*page).data_tail),
            )
        };
        // SAFETY: the data follows the first page, and records are aligned to words.
        let word = |at: u64| unsafe {
            page.byte_add(PAGE + at as usize % DATA_BYTES).cast::<u64>().read()
        };
        let (mut at, end) = (tail.load(Ordering::Relaxed), head.load(Ordering::Acquire));
        mapped.has_overflowed |= (end - at) as usize > DATA_BYTES - LONGEST_RECORD;
        while at < end {
            let header = word(at);
            if header as u32 == perf::PERF_RECORD_MMAP2 {
                let time_at = at + (header >> 48) - 8;
                let path: Vec<_> = (at + 72..time_at).step_by(8).map(word).collect();
                mapped.code.push(NewCode {
                    pid: word(at + 8) as u32,
                    inode: word(at + 48),
                    path: c_text(bytemuck::cast_slice(&path)),
                    time_ns: word(time_at),
                });
            }
            at += (header >> 48).max(8);
        }
        tail.store(end, Ordering::Release);
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: nothing else points into the mapping.
        let _ = unsafe { munmap(self.page.as_ptr().cast(), PAGE + DATA_BYTES) };
    }
}
