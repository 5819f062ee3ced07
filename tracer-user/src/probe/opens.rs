//! Watches who opens `/dev/kfd`, also after a driver that loads later than we do, and says in a
//! `coverage` record whether every open is seen.
//!
//! Where the driver itself cannot be hooked, fanotify serves. It sees only the nodes that it marks,
//! and a container may have another.

use std::{
    ffi::CStr,
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    path::Path,
};

use hsatrace_trace::{
    Loss, Record,
    gaps::{CoverageKind, LossKind},
};

use super::{DriverHook, Hooks};
use crate::host::{self, clock::now_ns, topology};

/// Misses that are closer together than this share a loss.
const BETWEEN_LOSSES_NS: u64 = 60_000_000_000;
/// Of `struct fanotify_event_metadata`.
const EVENT_WORDS: usize = 6;
/// In a container, our own node is a copy that nobody else opens.
const NODES: [&CStr; 2] = [c"/dev/kfd", c"/proc/1/root/dev/kfd"];

/// The file system and inode of our node and of the host's. They are new each time the driver loads.
type Nodes = [Option<(u64, u64)>; 2];

#[derive(Default)]
pub struct OpenWatcher {
    /// `None` before the first check.
    nodes: Option<Nodes>,
    checked_ns: u64,
    is_hooked: bool,
    /// `None` if the driver is hooked, or there is no node to watch.
    fanotify: Option<Fanotify>,
    /// Up to then, each open that may have been missed has its loss.
    reported_ns: u64,
    has_missed: bool,
}

impl OpenWatcher {
    /// Follows the driver as it comes and goes. Gives whether we have a `/dev/kfd` of our own.
    pub fn check(&mut self, hooks: Option<&mut Hooks>, out: &mut Vec<Record>) -> bool {
        let nodes = NODES.map(|path| rustix::fs::stat(path).ok().map(|it| (it.st_dev, it.st_ino)));
        let before = self.nodes.replace(nodes);
        if before != Some(nodes) {
            let hook = hooks.and_then(|hooks| {
                before.inspect(|_| hooks.hook_opens_anew());
                hooks.opens
            });
            self.watch(nodes, hook, out);
            if before.is_some() && nodes != [None; 2] {
                self.lose(self.checked_ns, "the driver had just been loaded", out);
            }
        }
        self.checked_ns = now_ns();
        nodes[0].is_some()
    }

    fn watch(&mut self, nodes: Nodes, hook: Option<DriverHook>, out: &mut Vec<Record>) {
        (self.fanotify, self.is_hooked, self.has_missed, self.reported_ns) =
            (None, hook.is_some(), false, now_ns());
        // No GPU can be partitioned while any process has opened the driver.
        let root = Path::new("/");
        let may_open = || {
            !host::agents(root).iter().flatten().any(|gpu| topology::can_be_partitioned(root, gpu))
        };
        let way = match hook {
            Some(DriverHook::Fentry) => Ok("fentry"),
            Some(DriverHook::Kprobe) => Ok("a kprobe"),
            None if nodes == [None; 2] => Err(io::Error::other("there is no such device yet")),
            None => Fanotify::watch(nodes, may_open())
                .map(|it| self.fanotify = Some(it))
                .map(|()| "fanotify"),
        };
        match way {
            Ok(_) if !host::has_host_pids() => {
                cover(false, "opens outside this pid namespace are not seen", out)
            }
            Ok(way) => cover(true, &format!("opens of /dev/kfd are seen by {way}"), out),
            Err(error) => {
                let cause = format!(
                    "opens of /dev/kfd cannot be watched ({error}), so a brief process may be missed"
                );
                cover(false, &cause, out)
            }
        }
    }

    fn lose(&mut self, since_ns: u64, cause: &str, out: &mut Vec<Record>) {
        self.reported_ns = now_ns();
        let (start_ns, end_ns) = (Some(since_ns), Some(self.reported_ns));
        out.push(Record::Loss(Loss { start_ns, end_ns, ..LossKind::Process.because(cause) }));
    }

    /// A worker has found an open that was not reported. If the node that it opened is not watched,
    /// then briefer processes that open the same node are missed.
    pub fn note_unreported(&mut self, has_own_mounts: bool, out: &mut Vec<Record>) {
        let cause = "a process opened a node of /dev/kfd that is not watched, so briefer ones may be missed";
        if self.is_hooked || self.fanotify.is_some() && !has_own_mounts {
            return;
        } else if !std::mem::replace(&mut self.has_missed, true) {
            cover(false, cause, out);
        } else if now_ns() < self.reported_ns + BETWEEN_LOSSES_NS {
            return;
        }
        self.lose(self.reported_ns, cause, out);
    }

    /// The pids that fanotify has reported since the last call.
    pub fn take(&self, out: &mut Vec<Record>) -> Vec<u32> {
        let pids = self.fanotify.as_ref().map(Fanotify::take).unwrap_or_default();
        if pids.contains(&None) {
            let loss = LossKind::Process
                .because("processes opened a GPU faster than they could be followed");
            out.push(Record::Loss(Loss { end_ns: Some(now_ns()), ..loss }));
        }
        pids.into_iter().flatten().collect()
    }

    /// Readable when there are pids to take.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.fanotify.as_ref().map(|fanotify| fanotify.0.as_fd())
    }
}

fn cover(covered: bool, cause: &str, out: &mut Vec<Record>) {
    log::log!(if covered { log::Level::Info } else { log::Level::Warn }, "{cause}");
    out.push(Record::Coverage(CoverageKind::GpuUse.record(None, now_ns(), covered, cause)));
}

struct Fanotify(OwnedFd);

impl Fanotify {
    /// On older kernels, /dev cannot be watched by file handle, and each event then opens the device
    /// for us. That makes us one of the driver's processes for good, so it needs `may_open`.
    fn watch(nodes: Nodes, may_open: bool) -> io::Result<Self> {
        match Self::watch_with(nodes, libc::FAN_REPORT_FID) {
            Err(_) if may_open => Self::watch_with(nodes, 0),
            watched => watched,
        }
    }

    fn watch_with(nodes: Nodes, flags: u32) -> io::Result<Self> {
        let flags = flags | libc::FAN_NONBLOCK | libc::FAN_CLOEXEC;
        // SAFETY: a descriptor that comes back is ours.
        let group = unsafe {
            match libc::fanotify_init(flags, libc::O_CLOEXEC as u32) {
                ..0 => return Err(io::Error::last_os_error()),
                descriptor => OwnedFd::from_raw_fd(descriptor),
            }
        };
        for (path, _) in NODES.into_iter().zip(nodes).filter(|(_, node)| node.is_some()) {
            let (add, path) = (libc::FAN_MARK_ADD, path.as_ptr());
            // SAFETY: the path is a C string.
            let status = unsafe {
                libc::fanotify_mark(group.as_raw_fd(), add, libc::FAN_OPEN, libc::AT_FDCWD, path)
            };
            if status != 0 {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(Self(group))
    }

    /// The pid of each opener since the last call, and `None` where the kernel's queue overflowed.
    fn take(&self) -> Vec<Option<u32>> {
        let (mut words, mut pids) = ([0u32; 1024], Vec::new());
        while let Ok(bytes @ 1..) = rustix::io::read(&self.0, bytemuck::bytes_of_mut(&mut words)) {
            let mut rest = &words[..bytes / 4];
            while let Some(&[length, _, mask, _, file, pid]) = rest.first_chunk::<EVENT_WORDS>() {
                if file as i32 >= 0 {
                    // SAFETY: the kernel has just opened it for us.
                    drop(unsafe { OwnedFd::from_raw_fd(file as i32) });
                }
                pids.push((u64::from(mask) & libc::FAN_Q_OVERFLOW == 0).then_some(pid));
                rest = rest.get((length as usize / 4).max(EVENT_WORDS)..).unwrap_or_default();
            }
        }
        pids
    }
}
