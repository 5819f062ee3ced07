//! A queue of the workload's own, driven through ROCr's public interface alone.

use std::{
    ptr,
    sync::atomic::{AtomicU32, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use super::{
    passing::{Passing, Times},
    runtime::{Runtime, address},
};
use crate::host::clock::now_ns;

/// More than the workload sends, so that it never waits for a slot.
const SLOTS: u64 = 1024;
/// A one-dimensional kernel dispatch, with the barrier bit and system-wide fences.
const HEADER_AND_SETUP: u32 = 2 | 1 << 8 | 2 << 9 | 2 << 11 | 1 << 16;
pub const WORKGROUP: u32 = 64;
const TIMEOUT: Duration = Duration::from_secs(20);
/// How long the read index may lag behind a signal.
const LAG: Duration = Duration::from_millis(50);
const PAUSE: Duration = Duration::from_micros(50);

/// `hsa_queue_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Public {
    _type_and_features: u64,
    ring: u64,
    doorbell: u64,
    size: u32,
    id: u64,
}

pub struct Queue<'a> {
    runtime: &'a Runtime,
    agent: u64,
    handle: u64,
    public: Public,
}

/// A packet, as it was written.
pub struct Sent {
    pub index: u64,
    pub signal: Option<u64>,
    words: [u32; 16],
}

/// What was seen of a burst.
#[derive(Default)]
pub struct BurstSeen {
    /// How many of its packets were seen to head the queue.
    pub heads: usize,
    /// How far the read index was behind them at most.
    pub lag: u64,
    pub last: Passing,
}

impl<'a> Queue<'a> {
    pub fn new(runtime: &'a Runtime, agent: u64) -> Result<Self> {
        let unknown = u32::MAX.into();
        // SAFETY: as in hsa.h, with no callback. The result points at an `hsa_queue_t`.
        unsafe {
            let handle: u64 =
                runtime.get("hsa_queue_create", &[agent, SLOTS, 0, 0, 0, unknown, unknown])?;
            runtime.call("hsa_amd_profiling_set_profiler_enabled", &[handle, 1])?;
            let public = *ptr::with_exposed_provenance::<Public>(handle as usize);
            Ok(Self { runtime, agent, handle, public })
        }
    }

    pub fn id(&self) -> u64 {
        self.public.id
    }

    fn slot(&self, index: u64) -> *mut [u32; 16] {
        let offset = index % u64::from(self.public.size) * 64;
        ptr::with_exposed_provenance_mut((self.public.ring + offset) as usize)
    }

    pub fn send(&self, kernel: u64, grid: u32, with_signal: bool) -> Result<Sent> {
        // SAFETY: as in hsa.h. The slot is reserved for us, and its header is written last.
        unsafe {
            let create = || self.runtime.get::<u64>("hsa_signal_create", &[1, 0, 0]);
            let signal = with_signal.then(create).transpose()?;
            let index =
                self.runtime.value("hsa_queue_add_write_index_relaxed", &[self.handle, 1])?;
            ensure!(index < self.public.size.into(), "the queue is too small");
            let mut words = [0; 16];
            words[..6].copy_from_slice(&[HEADER_AND_SETUP, WORKGROUP | 1 << 16, 1, grid, 1, 1]);
            for (at, value) in [(8, kernel), (14, signal.unwrap_or(0))] {
                (words[at], words[at + 1]) = (value as u32, (value >> 32) as u32);
            }
            let slot = self.slot(index).cast::<u32>();
            slot.add(1).copy_from(words[1..].as_ptr(), 15);
            // Sequentially consistent, so that it also drains the stores to a write-combined ring.
            std::sync::atomic::fence(Ordering::SeqCst);
            AtomicU32::from_ptr(slot).store(words[0], Ordering::SeqCst);
            self.runtime.value("hsa_signal_store_screlease", &[self.public.doorbell, index])?;
            Ok(Sent { index, signal, words })
        }
    }

    pub fn read_index(&self) -> Result<u64> {
        // SAFETY: the queue is never destroyed.
        unsafe { self.runtime.value("hsa_queue_load_read_index_scacquire", &[self.handle]) }
    }

    /// Whether hsatrace would take a packet to be over: by the read index, or by its header.
    pub fn has_passed(&self, sent: &Sent, passing: &mut Passing) -> Result<bool> {
        let before_ns = now_ns();
        let has_passed = self.is_header_reset(sent) || self.read_index()? > sent.index;
        match has_passed {
            true => _ = passing.first_past_ns.get_or_insert_with(now_ns),
            false => passing.last_behind_ns = before_ns,
        }
        Ok(has_passed)
    }

    /// Watches a burst to its end.
    pub fn watch_burst(&self, burst: &[Sent]) -> Result<BurstSeen> {
        let (began, mut seen) = (Instant::now(), BurstSeen::default());
        for front in burst {
            seen.last = Passing::default();
            while !self.has_passed(front, &mut seen.last)? {
                ensure!(began.elapsed() < TIMEOUT, "a burst of kernels did not end; see `dmesg`");
                seen.lag = seen.lag.max(front.index.saturating_sub(self.read_index()?));
                thread::sleep(PAUSE);
            }
            seen.heads += usize::from(seen.last.last_behind_ns > 0);
        }
        Ok(seen)
    }

    /// Whether the runtime has put its ring in the GPU's own memory.
    pub fn is_in_vram(&self) -> Result<bool> {
        /// `hsa_amd_pointer_info_t`, as far as its `agentOwner`.
        type Info = [u64; 6];
        let mut info: Info = [size_of::<Info>() as u64, 0, 0, 0, 0, 0];
        // SAFETY: as in hsa_ext_amd.h, with no list of agents.
        unsafe {
            self.runtime.call("hsa_amd_pointer_info", &[self.public.ring, address(&raw mut info)])
        }?;
        Ok(info[5] == self.agent)
    }

    /// Calls `watch` until the packet's signal drops, and returns the runtime's times for it.
    pub fn wait(&self, signal: u64, mut watch: impl FnMut() -> Result<()>) -> Result<Times> {
        const FREQUENCY: u64 = 3;
        let began = Instant::now();
        // SAFETY: as in hsa.h and hsa_ext_amd.h. The signal is never destroyed.
        unsafe {
            while self.runtime.value("hsa_signal_load_scacquire", &[signal])? != 0 {
                ensure!(began.elapsed() < TIMEOUT, "a kernel did not end; see `dmesg`");
                watch()?;
                thread::sleep(PAUSE);
            }
            let ticks: [u64; 2] =
                self.runtime.get("hsa_amd_profiling_get_dispatch_time", &[self.agent, signal])?;
            let hertz: u64 = self.runtime.get("hsa_system_get_info", &[FREQUENCY])?;
            let [start_ns, end_ns] = ticks
                .map(|ticks| (u128::from(ticks) * 1_000_000_000 / u128::from(hertz.max(1))) as u64);
            Ok(Times { start_ns, end_ns })
        }
    }

    /// Whether the read index passes a packet that has ended, with no other to push it along.
    pub fn passes(&self, sent: &Sent) -> Result<bool> {
        let began = Instant::now();
        while self.read_index()? <= sent.index && began.elapsed() < LAG {
            thread::sleep(PAUSE);
        }
        Ok(self.read_index()? > sent.index)
    }

    pub fn is_header_reset(&self, sent: &Sent) -> bool {
        self.read_slot(sent)[0] & 0xff == 1
    }

    pub fn is_body_kept(&self, sent: &Sent) -> bool {
        self.read_slot(sent)[1..] == sent.words[1..]
    }

    fn read_slot(&self, sent: &Sent) -> [u32; 16] {
        // SAFETY: the slot is in the ring.
        unsafe { self.slot(sent.index).read_volatile() }
    }
}
