//! Reads that a file system may never answer, such as those of a user's own FUSE mount or of a
//! server that is down. No such read can be cancelled, so each has a thread that can be left to it.

use std::{io, sync::mpsc, thread::JoinHandle, time::Duration};

use parking_lot::{Mutex, MutexGuard};

const TIMEOUT: Duration = Duration::from_secs(1);

/// Whom a read waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// By its device number.
    FileSystem(u64),
    /// Whatever lies under this process's root.
    Process(u32),
    /// The same for all the processes of a pod, by a hash of its uid.
    Pod(u64),
    /// The service that names users.
    Users,
}

/// The reads that have been left.
static OVERDUE: Mutex<Vec<(Source, JoinHandle<()>)>> = Mutex::new(Vec::new());

fn overdue() -> MutexGuard<'static, Vec<(Source, JoinHandle<()>)>> {
    let mut overdue = OVERDUE.lock();
    overdue.retain(|(_, thread)| !thread.is_finished());
    overdue
}

/// Gives what `read` does, unless that takes too long. Until it has ended, other reads of the same
/// source then fail at once, so a source costs one wait and one thread.
pub fn read_with_timeout<T: Send + 'static>(
    source: Source,
    read: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let unanswered = || io::Error::new(io::ErrorKind::TimedOut, "its file system does not answer");
    if overdue().iter().any(|(other, _)| *other == source) {
        return Err(unanswered());
    }
    let (answer, answered) = mpsc::channel();
    let thread = super::spawn("reader", move || _ = answer.send(read()))?;
    answered.recv_timeout(TIMEOUT).map_err(|_| {
        overdue().push((source, thread));
        unanswered()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_source_is_left_alone_until_it_answers() {
        let (silent, other) = (Source::Process(u32::MAX), Source::FileSystem(u64::MAX));
        let (wake, asleep) = mpsc::channel::<()>();
        assert_eq!(
            read_with_timeout(silent, move || asleep.recv()).unwrap_err().kind(),
            io::ErrorKind::TimedOut
        );
        assert!(read_with_timeout(silent, || 1).is_err());
        assert_eq!(read_with_timeout(other, || 2).unwrap(), 2);
        drop(wake);
        while read_with_timeout(silent, || 3).is_err() {
            std::thread::yield_now();
        }
    }
}
