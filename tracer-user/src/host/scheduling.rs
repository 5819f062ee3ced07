//! Keeps a thread that samples from choosing, by its own scheduling, what its samples see.

use std::{io, num::NonZeroU64};

/// Sets up the calling thread to sample queues. A launching thread on its core must not wait while
/// it does, or that thread's short kernels drain unseen.
pub fn prepare_to_sample() {
    prepare(|ns| ns + ns / 8);
}

/// The same for one that samples a thread's stack. It must not wait until that thread sleeps, or
/// it would find it asleep.
pub fn prepare_to_sample_stacks() {
    prepare(|ns| ns / 8);
}

/// The thread's policy and priority stay as they are.
fn prepare(slice: fn(u64) -> u64) {
    // With slack, our timer fires with the target's own, and samples fall just before its launches.
    let _ = rustix::thread::set_current_timer_slack(Some(NonZeroU64::MIN));
    let _ = set_slice(slice);
}

/// From Linux 6.12, a waking thread can preempt one with a longer slice.
fn set_slice(change: fn(u64) -> u64) -> io::Result<()> {
    let mut attributes = attributes()?;
    // Older kernels and real-time policies give 0, which asks for no slice.
    attributes.sched_runtime = change(attributes.sched_runtime);
    // SAFETY: the kernel reads as much of the struct as its `size` says.
    let result = unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn attributes() -> io::Result<libc::sched_attr> {
    // SAFETY: it holds only integers.
    let mut attributes: libc::sched_attr = unsafe { std::mem::zeroed() };
    let size = size_of_val(&attributes);
    // SAFETY: the kernel writes at most `size` bytes.
    let result = unsafe { libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) };
    if result == 0 { Ok(attributes) } else { Err(io::Error::last_os_error()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_slice_of_the_sampling_thread_changes() {
        let read = || attributes().map(|it| (it.sched_policy, it.sched_nice, it.sched_runtime));
        let (policy, nice, slice_ns) = read().unwrap();
        let sampler = std::thread::spawn(move || {
            prepare_to_sample();
            read().unwrap()
        });
        assert_eq!(sampler.join().unwrap(), (policy, nice, slice_ns + slice_ns / 8));
        assert_eq!(read().unwrap(), (policy, nice, slice_ns));
    }
}
