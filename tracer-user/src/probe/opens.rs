//! Learns from fanotify who opens `/dev/kfd`, where the driver itself cannot be hooked. It sees
//! only our own node: a container may have another.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

/// Of `struct fanotify_event_metadata`.
const EVENT_WORDS: usize = 6;

pub struct Opens(OwnedFd);

impl Opens {
    pub fn watch() -> io::Result<Self> {
        // Without FAN_REPORT_FID each event opens the device for us, but not every file system has it.
        Self::watch_with(libc::FAN_REPORT_FID).or_else(|_| Self::watch_with(0))
    }

    fn watch_with(flags: u32) -> io::Result<Self> {
        let flags = flags | libc::FAN_NONBLOCK | libc::FAN_CLOEXEC;
        // SAFETY: a descriptor that comes back is ours.
        let group = unsafe {
            match libc::fanotify_init(flags, libc::O_CLOEXEC as u32) {
                ..0 => return Err(io::Error::last_os_error()),
                descriptor => OwnedFd::from_raw_fd(descriptor),
            }
        };
        let (add, path) = (libc::FAN_MARK_ADD, c"/dev/kfd".as_ptr());
        // SAFETY: the path is a C string.
        match unsafe {
            libc::fanotify_mark(group.as_raw_fd(), add, libc::FAN_OPEN, libc::AT_FDCWD, path)
        } {
            0 => Ok(Self(group)),
            _ => Err(io::Error::last_os_error()),
        }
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
