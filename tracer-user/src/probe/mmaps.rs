//! Learns from perf's side-band records that a process has mapped code. It costs a system call
//! that maps code about a microsecond, and any other nothing.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use perf_event_open_sys::bindings::{self as perf, perf_event_attr};
use rustix::{
    buffer::spare_capacity,
    event::{Timespec, epoll},
};

use crate::host::perf::{PAGE, PerfRing};
use crate::process::c_text;

const DATA_BYTES: usize = 8 * PAGE;
/// A record with a path of `PATH_MAX`.
const LONGEST_RECORD: usize = PAGE + 128;

/// The records of every CPU.
pub struct Mmaps {
    rings: Vec<PerfRing>,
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

impl Mmaps {
    pub fn open() -> io::Result<Self> {
        let cpus = aya::util::online_cpus().map_err(|(_, error)| error)?;
        let rings = cpus.into_iter().map(open_ring).collect::<io::Result<Vec<_>>>()?;
        let ready = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for ring in &rings {
            epoll::add(&ready, &ring.event, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        Ok(Self { rings, ready })
    }

    pub fn take(&mut self) -> Mapped {
        let mut events = Vec::with_capacity(self.rings.len());
        let _ = epoll::wait(&self.ready, spare_capacity(&mut events), Some(&Timespec::default()));
        let mut mapped = Mapped::default();
        for words in self.rings.iter_mut().map(PerfRing::drain) {
            mapped.has_overflowed |= 8 * words.len() > DATA_BYTES - LONGEST_RECORD;
            // A header has the record's type in its low half, and its size in its top 16 bits.
            let mut rest = &words[..];
            while let Some(&header) = rest.first()
                && let Some(record) = rest.split_off(..((header >> 48) as usize / 8).max(1))
            {
                if header as u32 == perf::PERF_RECORD_MMAP2
                    && let [_, pid, _, _, _, _, inode, _, _, ref path @ .., time_ns] = *record
                {
                    let path = c_text(bytemuck::cast_slice(path));
                    mapped.code.push(NewCode { pid: pid as u32, inode, path, time_ns });
                }
            }
        }
        mapped
    }
}

impl AsFd for Mmaps {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}

fn open_ring(cpu: u32) -> io::Result<PerfRing> {
    let mut attributes = perf_event_attr {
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
    PerfRing::open(attributes, -1, cpu as i32, DATA_BYTES)
}
