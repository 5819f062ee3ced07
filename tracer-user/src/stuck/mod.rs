//! What is stuck, and where. A hung job calls nothing, so all of this is read from outside.
//!
//! [`watch`] gives an [`Observation`] of each process, [`merge`] reads those of other machines, and
//! [`Verdict`] follows who waits for whom, or where that is not known compares their queues.

mod blame;
mod calls;
mod chain;
mod communicators;
mod jobs;
pub mod merge;
mod observation;
mod observe;
mod per_file;
mod phrases;
mod ranks;
mod resources;
mod ring;
mod roots;
mod sentence;
mod source;
pub mod stacks;
mod stays;
#[cfg(test)]
mod tests;
pub mod thread;
mod verdict;
mod waits;
mod words;

use std::{
    io,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use hsatrace_trace::{Owner, Process};
pub use observation::{Cause, Doubt, Launch, Observation, QueueState, State, Work};
pub use verdict::{Group, Job, Unseen, Verdict};
pub use words::{ranges, who};

/// Reading a process waits for its address space's lock, which a hung driver may hold for ever.
const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// What became of the processes that were watched.
#[derive(Default)]
pub struct Watched {
    pub observations: Vec<Observation>,
    pub exited: Vec<u32>,
}

/// Watches these processes, all at once, for `duration`.
pub fn watch(pids: &[u32], duration: Duration) -> io::Result<Watched> {
    let ((sender, results), files) = (mpsc::channel(), Arc::new(observe::Files::default()));
    let mut silent: Vec<_> =
        (1..).zip(pids).map(|(process, &pid)| Owner { pid, process }).collect();
    for &owner in &silent {
        let (sender, files) = (sender.clone(), files.clone());
        let observe = move || sender.send((owner, observe::observe(owner, duration, files))).ok();
        crate::host::spawn("watch", observe)?;
    }
    drop(sender);
    let (mut watched, give_up_at) = (Watched::default(), Instant::now() + duration + READ_TIMEOUT);
    while let Ok((owner, result)) =
        results.recv_timeout(give_up_at.saturating_duration_since(Instant::now()))
    {
        silent.retain(|&other| other != owner);
        match result {
            Some(observation) => watched.observations.push(observation),
            None => watched.exited.push(owner.pid),
        }
    }
    // The command lines and environments of the silent processes are behind the same lock.
    let error = io::Error::other("its memory does not answer; see `dmesg` for a GPU reset");
    let unreadable =
        |owner| Observation::unreadable(Process { owner, ..Process::default() }, &error);
    watched.observations.extend(silent.into_iter().map(unreadable));
    Ok(watched)
}
