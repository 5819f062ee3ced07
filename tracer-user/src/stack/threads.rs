//! The registers and stack of each thread, without stopping it: `/proc` has those of one that
//! sleeps, and a perf sample those of one that runs.

use std::{
    fs, io,
    os::fd::AsRawFd,
    thread,
    time::{Duration, Instant},
};

use perf_event_open_sys::bindings::{self as perf, perf_event_attr};

use super::Registers;
use crate::host::{
    Stat,
    perf::{PAGE, PerfRing},
};
use crate::process::{Memory, Target};

const MAX_THREADS: usize = 4096;
/// Each sampler's ring takes locked memory, of which a user has little.
const MAX_SAMPLERS: usize = 16;
/// The frames of a ROCm call lie at the top of the stack, whatever is below them.
const STACK_BYTES: usize = 15 * PAGE;
const RING_BYTES: usize = 16 * PAGE;
const SAMPLE_AFTER_NS: u64 = 200_000;
/// perf's numbers for `rbp`, `rsp` and `rip`, which a sample holds in this order.
const REGISTERS: u64 = 1 << 6 | 1 << 7 | 1 << 8;

/// One thread at one instant.
pub struct Snapshot {
    pub tid: u32,
    pub name: Option<String>,
    /// The letter of `ps`: `R` runs, `S` and `D` sleep, `T` and `t` are stopped.
    pub state: Option<char>,
    /// The system call that it sleeps in.
    pub syscall: Option<Syscall>,
    /// Its registers, and the stack from their `sp`.
    pub stack: io::Result<(Registers, Vec<u8>)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Syscall {
    pub number: u64,
    pub args: [u64; 6],
}

/// A thread that has neither slept nor been sampled by `deadline` has no stack.
pub fn snapshots(target: &Target, tids: &[u32], deadline: Instant) -> Vec<Snapshot> {
    let tids = tids.iter().copied().take(MAX_THREADS);
    let mut unseen: Vec<(u32, Option<PerfRing>)> = tids.map(|tid| (tid, None)).collect();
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

/// Its system call, if it is in one, with its registers and stack.
type Caught = (Option<Syscall>, Registers, Vec<u8>);

/// `None` if the thread has gone.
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
    let args = std::array::from_fn(|at| words.get(at + 1).copied().and_then(hex).unwrap_or(0));
    let syscall = number.parse().ok().map(|number| Syscall { number, args });
    Ok((read()? == line).then_some((syscall, registers, stack)))
}

fn running(tid: u32, sampler: &mut Option<PerfRing>) -> io::Result<Option<Caught>> {
    match sampler {
        Some(ring) => Ok(parse_sample(&ring.drain())),
        None => open_sampler(tid).map(|ring| *sampler = Some(ring)).map(|()| None),
    }
}

/// A timer that interrupts a thread once, as a profiler's does, and copies its state.
fn open_sampler(tid: u32) -> io::Result<PerfRing> {
    let mut attributes = perf_event_attr {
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
    let ring = PerfRing::open(attributes, tid as i32, -1, RING_BYTES)?;
    // SAFETY: the descriptor is a perf event's, and the argument is a count.
    match unsafe { perf_event_open_sys::ioctls::REFRESH(ring.event.as_raw_fd(), 1) } {
        0 => Ok(ring),
        _ => Err(io::Error::last_os_error()),
    }
}

fn parse_sample(records: &[u64]) -> Option<Caught> {
    let [header, _abi, bp, sp, ip, bytes, ref rest @ ..] = *records else { return None };
    let (stack, copied) = rest.split_at_checked(bytes as usize / 8)?;
    let stack = bytemuck::cast_slice(stack).get(..*copied.first()? as usize)?;
    let registers = Registers { ip, sp, bp: Some(bp), is_return_address: false };
    (header as u32 == perf::PERF_RECORD_SAMPLE).then(|| (None, registers, stack.to_vec()))
}
