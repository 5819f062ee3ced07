//! The registers and stack of each thread, without stopping it: `/proc` has those of one that
//! sleeps, and a perf sample those of one that runs.

use std::{
    fs, io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    ptr::null_mut,
    thread,
    time::{Duration, Instant},
};

use perf_event_open_sys::bindings::{self as perf, perf_event_attr, perf_event_mmap_page};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::Registers;
use crate::host::Stat;
use crate::process::{Memory, Target};

const MAX_THREADS: usize = 4096;
/// Each takes locked memory, of which a user has little.
const MAX_SAMPLERS: usize = 16;
const PAGE: usize = 4096;
/// The frames of a ROCm call lie at the top of the stack, whatever is below them.
const STACK_BYTES: usize = 15 * PAGE;
const MAPPED_BYTES: usize = PAGE + 16 * PAGE;
const SAMPLE_AFTER_NS: u64 = 200_000;
/// perf's numbers for `rbp`, `rsp` and `rip`, which a sample holds in this order.
const REGISTERS: u64 = 1 << 6 | 1 << 7 | 1 << 8;

/// One thread at one instant.
pub struct Snapshot {
    pub tid: u32,
    pub name: Option<String>,
    /// The letter of `ps`: `R` runs, `S` and `D` sleep, `T` and `t` are stopped.
    pub state: Option<char>,
    /// The number of the system call that it sleeps in.
    pub syscall: Option<u64>,
    /// Its registers, and the stack from their `sp`.
    pub stack: io::Result<(Registers, Vec<u8>)>,
}

/// Every thread. One that has neither slept nor been sampled by `deadline` has no stack.
pub fn snapshots(target: &Target, deadline: Instant) -> Vec<Snapshot> {
    let tasks = fs::read_dir(format!("/proc/{}/task", target.pid)).into_iter().flatten().flatten();
    let tids = tasks.filter_map(|task| task.file_name().to_str()?.parse().ok()).take(MAX_THREADS);
    let mut unseen: Vec<(u32, Option<Sampler>)> = tids.map(|tid| (tid, None)).collect();
    let mut seen = Vec::new();
    while !unseen.is_empty() {
        let (is_last, mut place) = (Instant::now() >= deadline, 0);
        unseen.retain_mut(|(tid, sampler)| {
            let outcome = match asleep(target, *tid) {
                Ok(None) if place < MAX_SAMPLERS => running(*tid, sampler),
                outcome => outcome,
            };
            let too_late = || is_last.then(|| Err(io::ErrorKind::TimedOut.into()));
            let Some(outcome) = outcome.transpose().or_else(too_late) else {
                place += 1;
                return true;
            };
            seen.extend(describe(target.pid, *tid, outcome));
            false
        });
        thread::sleep(Duration::from_millis(2));
    }
    seen.sort_by_key(|thread| (thread.tid != target.pid, thread.tid));
    seen
}

/// A system call's number, if it is in one, with its registers and stack.
type Caught = (Option<u64>, Registers, Vec<u8>);

/// Gives `None` if the thread has gone.
fn describe(pid: u32, tid: u32, caught: io::Result<Caught>) -> Option<Snapshot> {
    let stat = Stat::of(pid, &format!("task/{tid}/stat"))?;
    Some(Snapshot {
        tid,
        name: Some(stat.name()?.to_owned()),
        state: stat.field(3),
        syscall: caught.as_ref().ok().and_then(|caught| caught.0),
        stack: caught.map(|(_, registers, stack)| (registers, stack)),
    })
}

fn asleep(target: &Target, tid: u32) -> io::Result<Option<Caught>> {
    let read = || fs::read_to_string(format!("/proc/{}/task/{tid}/syscall", target.pid));
    let line = read()?;
    let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
    let words: Vec<_> = line.split_whitespace().collect();
    let [number, .., sp, ip] = words[..] else { return Ok(None) };
    let Some((sp, ip)) = hex(sp).zip(hex(ip)) else { return Ok(None) };
    let mut stack = Vec::new();
    // A page that is absent was never written, or is past the stack's end and may be anything.
    while stack.len() < STACK_BYTES
        && let Some(at) = sp.checked_add(stack.len() as u64)
    {
        let size = PAGE - at as usize % PAGE;
        let bytes = target.residence.has_page(at).then(|| target.read_many::<u8>(at, size));
        stack.extend(bytes.flatten().unwrap_or_else(|| vec![0; size]));
    }
    let registers = Registers { ip, sp, bp: None, is_return_address: false };
    Ok((read()? == line).then(|| (number.parse().ok(), registers, stack)))
}

fn running(tid: u32, sampler: &mut Option<Sampler>) -> io::Result<Option<Caught>> {
    match sampler {
        Some(sampler) => Ok(sampler.sample().map(|(registers, stack)| (None, registers, stack))),
        None => Sampler::open(tid).map(|opened| *sampler = Some(opened)).map(|()| None),
    }
}

/// A timer that interrupts a thread once, as a profiler's does, and copies its state.
struct Sampler {
    event: OwnedFd,
    page: *mut perf_event_mmap_page,
}

impl Sampler {
    fn open(tid: u32) -> io::Result<Self> {
        let mut attributes = perf_event_attr {
            type_: perf::PERF_TYPE_SOFTWARE,
            size: size_of::<perf_event_attr>() as u32,
            config: perf::PERF_COUNT_SW_TASK_CLOCK.into(),
            sample_type: (perf::PERF_SAMPLE_REGS_USER | perf::PERF_SAMPLE_STACK_USER).into(),
            sample_regs_user: REGISTERS,
            sample_stack_user: STACK_BYTES as u32,
            ..Default::default()
        };
        attributes.__bindgen_anon_1.sample_period = SAMPLE_AFTER_NS;
        attributes.set_disabled(1);
        // A user may not sample the kernel, where a thread that spins on a system call mostly is.
        attributes.set_exclude_kernel((!rustix::process::geteuid().is_root()).into());
        let (flags, protection) = (perf::PERF_FLAG_FD_CLOEXEC, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the attributes are whole, a descriptor that comes back is ours, and the mapping
        // is a new one.
        unsafe {
            let event = perf_event_open_sys::perf_event_open(
                &mut attributes,
                tid as i32,
                -1,
                -1,
                flags.into(),
            );
            if event < 0 {
                return Err(io::Error::last_os_error());
            }
            let event = OwnedFd::from_raw_fd(event);
            let page = mmap(null_mut(), MAPPED_BYTES, protection, MapFlags::SHARED, &event, 0)?;
            let sampler = Self { event, page: page.cast() };
            match perf_event_open_sys::ioctls::REFRESH(sampler.event.as_raw_fd(), 1) {
                0 => Ok(sampler),
                _ => Err(io::Error::last_os_error()),
            }
        }
    }

    /// The buffer is never consumed, so it does not wrap.
    fn sample(&self) -> Option<(Registers, Vec<u8>)> {
        use std::sync::atomic::{AtomicU64, Ordering};
        // SAFETY: the head is an aligned word of the mapping, and the kernel has finished with the
        // bytes below it, which follow the first page.
        let records = unsafe {
            let head = AtomicU64::from_ptr(&raw mut (*self.page).data_head).load(Ordering::Acquire);
            let words = (head as usize).min(MAPPED_BYTES - PAGE) / 8;
            std::slice::from_raw_parts(self.page.byte_add(PAGE).cast::<u64>(), words)
        };
        let [header, _abi, bp, sp, ip, bytes, ref rest @ ..] = *records else { return None };
        let (stack, copied) = rest.split_at_checked(bytes as usize / 8)?;
        let stack = bytemuck::cast_slice(stack).get(..*copied.first()? as usize)?;
        let registers = Registers { ip, sp, bp: Some(bp), is_return_address: false };
        (header as u32 == perf::PERF_RECORD_SAMPLE).then(|| (registers, stack.to_vec()))
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        // SAFETY: nothing else points into the mapping.
        let _ = unsafe { munmap(self.page.cast(), MAPPED_BYTES) };
    }
}
