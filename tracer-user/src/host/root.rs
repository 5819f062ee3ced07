//! Reads under a root directory that its owner may have filled with traps.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::fd::OwnedFd,
    path::Path,
    str::FromStr,
};

use rustix::{
    fs::{FileType, Mode, OFlags, ResolveFlags, fstat, open, openat, openat2},
    io::Errno,
};

use super::place::path_of;

/// A file of sysfs has at most a page.
const MAX_FILE_BYTES: u64 = 4096;
const MAX_ENTRIES: usize = 4096;

/// A directory that no symbolic link can lead out of.
pub struct Root {
    dir: OwnedFd,
    /// Our own root needs no confining, and so no `openat2`, which came with Linux 5.6.
    is_ours: bool,
}

impl Root {
    pub fn open(path: &Path) -> io::Result<Self> {
        let dir = open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { dir, is_ours: path == Path::new("/") })
    }

    /// Opens a file, unless it is a device, a FIFO or the like.
    pub fn file(&self, path: impl AsRef<Path>) -> io::Result<File> {
        let found = self.find(path)?;
        if FileType::from_raw_mode(fstat(&found)?.st_mode) != FileType::RegularFile {
            return Err(io::Error::other("not a regular file"));
        }
        reopen(&found, OFlags::RDONLY)
    }

    /// The first page of a regular file.
    pub fn text(&self, path: &str) -> io::Result<String> {
        let mut bytes = Vec::new();
        self.file(path)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// A file that holds one value.
    pub fn value<T: FromStr>(&self, path: &str) -> Option<T> {
        self.text(path).ok()?.trim().parse().ok()
    }

    /// The names in a directory, sorted.
    pub fn list(&self, path: &str) -> io::Result<Vec<String>> {
        let found = self.find(path)?;
        let entries = fs::read_dir(path_of(&found))?.take(MAX_ENTRIES);
        let mut names: Vec<_> =
            entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        Ok(names)
    }

    /// Resolves a path without opening the file, which for a FIFO or a device has effects.
    pub fn find(&self, path: impl AsRef<Path>) -> io::Result<OwnedFd> {
        let (path, flags) = (path.as_ref(), OFlags::PATH | OFlags::CLOEXEC);
        if self.is_ours {
            return Ok(openat(&self.dir, path, flags, Mode::empty())?);
        }
        let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        // A rename or mount anywhere on the machine makes the kernel give up on `..`.
        let mut tries = (0..16).map(|_| openat2(&self.dir, path, flags, Mode::empty(), confined));
        Ok(tries.find(|found| !matches!(found, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))?)
    }
}

/// Opens what [`Root::find`] found.
pub fn reopen(found: &OwnedFd, access: OFlags) -> io::Result<File> {
    let flags = access | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(open(path_of(found), flags, Mode::empty())?.into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::host::scratch::tree;

    #[test]
    fn links_stay_inside_and_odd_files_are_refused_or_cut() {
        let long = "x".repeat(10_000);
        let outer = tree(&[("value", "1"), ("root/value", "2"), ("root/long", &long)]);
        let dir = outer.path().join("root");
        symlink("../value", dir.join("up")).unwrap();
        symlink("/value", dir.join("absolute")).unwrap();
        symlink(outer.path().join("value"), dir.join("out")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, dir.join("fifo"), Mode::RWXU).unwrap();

        let root = Root::open(&dir).unwrap();
        assert_eq!(
            ["up", "absolute", "out"].map(|link| root.value(link)),
            [Some(2), Some(2), None]
        );
        assert_eq!(root.text("fifo").unwrap_err().to_string(), "not a regular file");
        assert!(root.list("fifo").is_err());
        assert_eq!(root.text("long").unwrap().len(), 4096);
    }
}
