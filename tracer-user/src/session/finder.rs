//! Finds the processes of `--all`, `--cgroup`, `--job` and `--pod` as they come.

use std::{
    io,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use rustc_hash::{FxHashMap, FxHashSet};

use super::inbox::{Message, Sender};
use crate::{
    host::{
        clock::thread_time,
        processes,
        scan::Scan,
        selector::{Proof, Selector},
    },
    process::{Target, libraries, maps},
};

/// The least time between scans, and how many times as long as a scan's work the rest after it is.
/// Its time on the clock would make the rest last minutes on a busy machine.
pub type Pace = (Duration, u32);
pub const QUICK: Pace = (Duration::from_millis(100), 50);
/// For a session that is told of opens, and scans only for what it could not be told.
pub const SLOW: Pace = (Duration::from_secs(2), 2000);
const MAX_FILES: usize = 1 << 16;

/// Starts the thread. It takes the pid and inode of new mappings of code, so as to find a process
/// when it loads ROCm and not only after it has opened a GPU. It ends when the sender is dropped.
pub fn start(
    selector: Selector,
    found: Scan,
    pace: Pace,
    inbox: Sender,
) -> io::Result<mpsc::SyncSender<(u32, u64)>> {
    let (hints, received) = mpsc::sync_channel(4096);
    let has_matched = !found.pids.is_empty();
    let finder = Finder {
        selector,
        inbox,
        known: found.pids.into_iter().map(with_start).collect(),
        proofs: found.proofs,
        has_matched,
        is_rocm: FxHashMap::default(),
    };
    thread::Builder::new().name("finder".into()).spawn(move || finder.run(pace, &received))?;
    Ok(hints)
}

/// A pid can be reused between two scans.
fn with_start(pid: u32) -> (u32, Option<u64>) {
    (pid, processes::start_ns(pid))
}

struct Finder {
    selector: Selector,
    inbox: Sender,
    known: FxHashSet<(u32, Option<u64>)>,
    /// Those of the last scan.
    proofs: Vec<Proof>,
    has_matched: bool,
    /// By inode. Two file systems can share one, which only leaves a process to the next scan.
    is_rocm: FxHashMap<u64, bool>,
}

impl Finder {
    fn run(mut self, (period, rest): Pace, hints: &mpsc::Receiver<(u32, u64)>) {
        let mut scan_at = Instant::now() + period;
        loop {
            match hints.recv_timeout(scan_at.saturating_duration_since(Instant::now())) {
                Ok((pid, inode)) => self.consider(pid, inode),
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
                Err(mpsc::RecvTimeoutError::Timeout) => {}
            }
            if Instant::now() >= scan_at {
                let began = thread_time();
                self.scan();
                scan_at = Instant::now() + period.max((thread_time() - began) * rest);
            }
        }
    }

    fn scan(&mut self) {
        let Scan { pids, proofs, .. } = Scan::of(&self.selector);
        let found: Vec<_> = pids.into_iter().map(with_start).collect();
        self.proofs = proofs;
        for &(pid, _) in found.iter().filter(|process| !self.known.contains(process)) {
            self.inbox.send(Message::Adopt(pid));
        }
        self.has_matched |= !found.is_empty();
        let is_empty = || {
            !processes::all()
                .into_iter()
                .any(|pid| pid != std::process::id() && self.selector.matches(pid))
        };
        if found.is_empty() && self.has_matched && self.selector != Selector::All && is_empty() {
            self.inbox.send(Message::Exhausted);
        }
        self.known = found.into_iter().collect();
    }

    fn consider(&mut self, pid: u32, inode: u64) {
        if self.is_rocm.get(&inode) == Some(&false)
            || pid == std::process::id()
            || !self.selector.proof(pid).is_some_and(|proof| proof.holds_among(&self.proofs))
        {
            return;
        }
        let identify = || {
            let target = Arc::new(Target::open(pid).ok()?);
            let maps = maps::read(&target).ok()?;
            let index = maps
                .iter()
                .position(|mapping| mapping.inode == inode && mapping.is_code_of_a_file())?;
            Some(libraries::identify(&target, &maps, index).ok()?.is_some())
                .filter(|_| !target.has_lost_memory())
        };
        let Some(is_rocm) = identify() else { return };
        if self.is_rocm.len() == MAX_FILES {
            self.is_rocm.clear();
        }
        self.is_rocm.insert(inode, is_rocm);
        if is_rocm {
            self.has_matched = true;
            self.inbox.send(Message::Adopt(pid));
        }
    }
}
