//! Which file is a process's `/dev/kfd`. A container has a node of its own.

use std::path::Path;

use rustix::fs::{AtFlags, FileType, StatxFlags, statx};

use crate::host::{
    Root,
    timeout::{Source, read_with_timeout},
};

/// What tells whether two descriptors are of one device, in the kernel's own numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileIdentity {
    Device(u64),
    File { file_system: u64, inode: u64 },
}

impl FileIdentity {
    /// From the file system, inode and `rdev` that the BPF program sends.
    pub fn from_words(words: &[u64]) -> Option<Self> {
        let &[file_system, inode, device] = words else { return None };
        Some(if device != 0 { Self::Device(device) } else { Self::File { file_system, inode } })
    }

    /// That of a process's own `/dev/kfd`.
    pub fn of_kfd(pid: u32, root: &Path) -> Option<Self> {
        let root = Root::open(root).ok()?;
        let file =
            read_with_timeout(Source::Process(pid), move || root.find("dev/kfd")).ok()?.ok()?;
        let about = statx(
            file,
            "",
            AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC,
            StatxFlags::TYPE | StatxFlags::INO,
        )
        .ok()?;
        let number = |major: u32, minor: u32| u64::from(major) << 20 | u64::from(minor);
        let is_device = FileType::from_raw_mode(about.stx_mode.into()) == FileType::CharacterDevice;
        let device = if is_device { number(about.stx_rdev_major, about.stx_rdev_minor) } else { 0 };
        Self::from_words(&[number(about.stx_dev_major, about.stx_dev_minor), about.stx_ino, device])
    }
}
