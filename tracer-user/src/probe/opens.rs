//! Learns from fanotify who opens `/dev/kfd`, where the driver itself cannot be hooked. It sees
//! only the nodes that it marks: a container may have another.

use std::{
    ffi::CStr,
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

/// Of `struct fanotify_event_metadata`.
const EVENT_WORDS: usize = 6;
/// In a container, our own node is a copy that nobody else opens.
const NODES: [&CStr; 2] = [c"/dev/kfd", c"/proc/1/root/dev/kfd"];

/// The file system and inode of our node and of the host's. They are new each time the driver loads.
pub type Nodes = [Option<(u64, u64)>; 2];

pub struct Opens(OwnedFd);

impl Opens {
    pub fn nodes() -> Nodes {
        NODES.map(|path| rustix::fs::stat(path).ok().map(|about| (about.st_dev, about.st_ino)))
    }

    /// On older kernels, /dev cannot be watched by file handle, and each event then opens the device for us. That
    /// makes us one of the driver's processes for good, so it is done only if we `may_open`.
    pub fn watch(nodes: Nodes, may_open: bool) -> io::Result<Self> {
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
    pub fn take(&self) -> Vec<Option<u32>> {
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

impl AsFd for Opens {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
