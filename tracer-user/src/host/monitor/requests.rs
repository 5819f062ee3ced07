//! Requests to the thread that watches the GPUs. They go by a socket, so that it can wait for them
//! and for the driver's faults at once.

use std::{
    io::{self, Read, Write},
    net::Shutdown,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
    time::Duration,
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Why the driver is to be read before its time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// A process may have allocated or freed memory.
    Soon,
    /// One has failed, and its memory is about to be given back. Events are read too.
    Now,
}

pub enum Wake {
    Timeout,
    Request(Urgency),
    /// One of the other descriptors can be read.
    Event,
    Closed,
}

pub struct Sender(UnixStream);
pub struct Receiver(UnixStream);

pub fn channel() -> io::Result<(Sender, Receiver)> {
    let (sender, receiver) = UnixStream::pair()?;
    sender.set_nonblocking(true)?;
    Ok((Sender(sender), Receiver(receiver)))
}

impl Sender {
    /// If the socket is full, the thread has enough to wake for.
    pub fn send(&self, urgency: Urgency) {
        let _ = (&self.0).write(&[urgency as u8]);
    }
}

/// A forked child may hold a copy of the descriptor, so closing it is not enough.
impl Drop for Sender {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Write);
    }
}

impl Receiver {
    pub fn wait(&self, others: &[BorrowedFd], timeout: Duration) -> Wake {
        let all = [self.0.as_fd()].into_iter().chain(others.iter().copied());
        let mut all = Vec::from_iter(all.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)));
        if poll(&mut all, Some(&Timespec::try_from(timeout).unwrap_or_default())).unwrap_or(0) == 0
        {
            return Wake::Timeout;
        }
        if all[0].revents().is_empty() {
            return Wake::Event;
        }
        let mut bytes = [0; 256];
        match (&self.0).read(&mut bytes) {
            Ok(0) | Err(_) => Wake::Closed,
            Ok(_) if bytes.contains(&(Urgency::Now as u8)) => Wake::Request(Urgency::Now),
            Ok(_) => Wake::Request(Urgency::Soon),
        }
    }
}
