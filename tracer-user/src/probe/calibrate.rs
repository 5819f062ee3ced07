//! Measures what a trap costs on this machine, on two functions of our own.

use std::{io, time::Instant};

use super::Attacher;
use crate::catalog::Traps;
use crate::host::place::path_of;
use crate::process::{Target, maps};

#[cfg(target_arch = "x86_64")]
std::arch::global_asm!(
    ".p2align 6",
    "hsatrace_emulated: push rbx",
    "pop rbx",
    "ret",
    ".p2align 6",
    "hsatrace_stepped: mov rax, rdi",
    "ret",
    ".globl hsatrace_emulated, hsatrace_stepped",
    ".hidden hsatrace_emulated, hsatrace_stepped",
);

#[cfg(target_arch = "x86_64")]
fn functions() -> Option<[extern "C" fn(); 2]> {
    // SAFETY: both are defined above, take nothing and keep the registers that they must.
    unsafe extern "C" {
        safe fn hsatrace_emulated();
        safe fn hsatrace_stepped();
    }
    Some([hsatrace_emulated, hsatrace_stepped])
}

#[cfg(not(target_arch = "x86_64"))]
fn functions() -> Option<[extern "C" fn(); 2]> {
    None
}

/// A trap in a real call finds colder caches than the calibration's, and runs the whole program.
const IN_REAL_USE: f64 = 1.5;
const ROUNDS: usize = 9;
const CALLS: u32 = 32;

impl Attacher {
    /// Passes `done` the nanoseconds of a trap that the kernel emulates, and of one that it
    /// single-steps, before it removes its probes, which is slow.
    pub fn calibrate(&self, done: impl FnOnce(Traps<f64>)) -> io::Result<()> {
        let (functions, pid) = (functions().ok_or(io::ErrorKind::Unsupported)?, std::process::id());
        let (us, first) = (Target::open(pid)?, functions[0] as usize as u64);
        let maps = maps::read(&us)?;
        let code = maps::find(&maps, first).ok_or(io::ErrorKind::NotFound)?;
        let file = code.open(&us)?;
        // The cookies name no process, so the program does no more than look the thread up.
        let sites = functions
            .map(|function| (function as usize as u64 - code.range.start + code.offset, 0));
        let _link = self.link(&path_of(&file), &sites, pid)?;
        let [emulated, stepped] = functions.map(|function| {
            let mut rounds = [(); ROUNDS].map(|()| {
                let began = Instant::now();
                (0..CALLS).for_each(|_| function());
                began.elapsed()
            });
            rounds.sort_unstable();
            rounds[ROUNDS / 2].as_nanos() as f64 / f64::from(CALLS)
        });
        let colder = emulated * (IN_REAL_USE - 1.0);
        done(Traps { emulated: emulated + colder, stepped: stepped + colder });
        Ok(())
    }
}
