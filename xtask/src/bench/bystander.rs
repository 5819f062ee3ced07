//! What a default `record` costs the system calls and signals of a process that it does not trace.

use std::{fs::File, hint::black_box, os::fd::AsRawFd, time::Duration};

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};

use super::{
    rig::Rig,
    rounds::{self, Rounds},
};

const BATCHES: usize = 200;
const CALLS: u32 = 2000;
/// `AMDKFD_IOC_GET_VERSION`, which a hook cannot rule out by its number.
const GET_VERSION: libc::Ioctl = 0x8008_4b01;

/// This process is the bystander. It maps the same libc as the target, which keeps launching.
pub fn run(rig: &Rig) -> Result<()> {
    let mut workload = rig.workload("hip-load --kernel-us 0 --rate 1000 --sync --until-term")?;
    workload.release()?;
    let null = File::open("/dev/null")?;
    // SAFETY: the argument has the size that the command gives.
    let ioctl = || unsafe { libc::ioctl(null.as_raw_fd(), GET_VERSION, &mut [0u32; 2]) };
    extern "C" fn ignore(_: libc::c_int) {}
    // SAFETY: the handler does nothing, and the signal is this thread's own.
    let signal = unsafe {
        libc::signal(libc::SIGUSR1, ignore as *const () as libc::sighandler_t);
        || libc::raise(libc::SIGUSR1)
    };
    let measure = || [call_ns(std::process::id), call_ns(ioctl), call_ns(signal)];

    let mut figures: [[Rounds; 3]; 3] = Default::default();
    for _ in 0..rounds::count() {
        let before = measure();
        let tracer = rig.record(&workload, "")?;
        let during = measure();
        tracer.stop()?;
        let after = measure();
        for (call, [alone_ns, ratio, noise]) in figures.iter_mut().enumerate() {
            let alone = f64::midpoint(before[call], after[call]);
            alone_ns.0.push(alone);
            ratio.0.push(during[call] / alone);
            noise.0.push(after[call] / before[call]);
        }
    }
    println!(
        "{:8}{:24}{:28}noise: after over before",
        "call", "ns with no tracer", "during record, over that"
    );
    for (name, [alone_ns, ratio, noise]) in ["getpid", "ioctl", "signal"].into_iter().zip(figures) {
        println!("{name:8}{alone_ns:24.0}{ratio:28.3}{noise:.3}");
    }
    Ok(())
}

/// The CPU time of one call, in the median batch.
fn call_ns<T>(call: impl Fn() -> T) -> f64 {
    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let batch = |_| {
        let began = now();
        (0..CALLS).for_each(|_| _ = black_box(call()));
        (now() - began).as_nanos() as f64 / f64::from(CALLS)
    };
    Rounds((0..BATCHES).map(batch).collect()).median()
}
