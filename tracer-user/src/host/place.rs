//! Where a path leads, found one name at a time so that no other user's link is followed.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, DirBuilder, File, Metadata},
    io,
    os::{
        fd::{AsFd, AsRawFd},
        unix::{
            ffi::OsStrExt,
            fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt},
        },
    },
    path::{Path, PathBuf},
};

use anyhow::{bail, ensure};
use rustix::{
    fs::{Access, PROC_SUPER_MAGIC, access, fstatfs, readlinkat},
    process::geteuid,
};

/// As many as the kernel follows.
const MAX_LINKS: usize = 40;

#[derive(Debug, PartialEq)]
pub enum Found {
    Nothing,
    File,
    Directory,
    /// A device, a FIFO, or a descriptor such as `/dev/stdout`.
    Stream,
}

/// A name in a directory that we hold open.
pub struct Place {
    pub directory: File,
    name: OsString,
    pub found: Found,
    /// What has the name now.
    entry: Option<File>,
}

impl Place {
    pub fn of(path: &Path, inputs: &[PathBuf]) -> anyhow::Result<Self> {
        ensure!(!path.as_os_str().is_empty(), "the name is empty: give a file's name");
        if path == "-" {
            let (directory, entry) = (stdout()?, stdout()?);
            let found = classify(&entry, path.as_ref(), true, inputs)?;
            return Ok(Self { directory, name: path.into(), found, entry: Some(entry) });
        }
        // We may have no right to the working directory.
        Self::walk(pin(Path::new(if path.is_absolute() { "/" } else { "." }), 0)?, path, inputs)
    }

    /// A name in this place, which is a directory.
    pub fn child(&self, name: &OsStr, inputs: &[PathBuf]) -> anyhow::Result<Self> {
        let Some(entry) = &self.entry else { bail!("it is no directory") };
        Self::walk(entry.try_clone()?, name.as_ref(), inputs)
    }

    pub fn path(&self) -> PathBuf {
        path_of(&self.directory).join(&self.name)
    }

    fn walk(mut directory: File, path: &Path, inputs: &[PathBuf]) -> anyhow::Result<Self> {
        let names = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let (mut ahead, mut links) = (names(path), 0);
        while let Some(name) = ahead.pop() {
            let path = path_of(&directory).join(&name);
            let mut entry = match pin(&path, libc::O_NOFOLLOW) {
                Err(error) if error.kind() == io::ErrorKind::NotFound && ahead.is_empty() => {
                    return Ok(Self { directory, name, found: Found::Nothing, entry: None });
                }
                entry => entry?,
            };
            let is_link = entry.metadata()?.is_symlink();
            if is_link && fstatfs(&entry)?.f_type == PROC_SUPER_MAGIC {
                // The kernel makes these, and only it can follow them.
                entry = pin(&path, 0)?;
            } else if is_link {
                ensure_trusted(&entry.metadata()?, &name, "link")?;
                links += 1;
                ensure!(links <= MAX_LINKS, "its links form a loop: give another path");
                let target = readlinkat(&entry, "", Vec::new())?;
                ahead.extend(names(OsStr::from_bytes(target.as_bytes()).as_ref()));
                continue;
            }
            if ahead.is_empty() {
                let found = classify(&entry, &name, is_link, inputs)?;
                return Ok(Self { directory, name, found, entry: Some(entry) });
            }
            directory = entry;
        }
        bail!("it leads nowhere: give another path")
    }

    /// Opens it if it is something to write into, rather than to replace.
    pub fn open_stream(&self) -> anyhow::Result<Option<File>> {
        let (Found::Stream, Some(entry)) = (&self.found, &self.entry) else { return Ok(None) };
        // Opening it again would lose the shell's offset, and fails on a socket.
        let stdout = stdout()?;
        if is_same(&stdout.metadata()?, &entry.metadata()?) {
            return Ok(Some(stdout));
        }
        Ok(Some(File::options().append(true).custom_flags(libc::O_NOCTTY).open(path_of(entry))?))
    }
}

fn classify(
    entry: &File,
    name: &OsStr,
    is_descriptor: bool,
    inputs: &[PathBuf],
) -> anyhow::Result<Found> {
    let metadata = entry.metadata()?;
    let is_input = |input| fs::metadata(input).is_ok_and(|input| is_same(&input, &metadata));
    if metadata.is_dir() {
        return Ok(Found::Directory);
    }
    ensure!(!inputs.iter().any(is_input), "it is also an input: give another name");
    if is_descriptor {
        return Ok(Found::Stream);
    }
    if metadata.is_file() {
        // Renaming over it would need no permission, but a file is read-only for a reason.
        access(path_of(entry), Access::WRITE_OK).map_err(io::Error::from)?;
        return Ok(Found::File);
    }
    let kind = metadata.file_type();
    ensure!(kind.is_fifo() || kind.is_char_device(), "it is not a file: give another name");
    if kind.is_fifo() || metadata.nlink() > 1 {
        ensure_trusted(&metadata, name, "special file")?;
    }
    Ok(Found::Stream)
}

/// Anyone may have made a hard link to a trusted user's file, so the file must have only one name.
fn ensure_trusted(metadata: &Metadata, name: &OsStr, what: &str) -> anyhow::Result<()> {
    let invoker = super::users::invoking_user().map(|(uid, _)| uid);
    let trusted = [Some(0), Some(geteuid().as_raw()), invoker].contains(&Some(metadata.uid()));
    ensure!(
        trusted && metadata.nlink() <= 1,
        "{} is a {what} that another user may have planted: remove it, or give the real path",
        name.display()
    );
    Ok(())
}

fn stdout() -> io::Result<File> {
    io::stdout().as_fd().try_clone_to_owned().map(File::from)
}

fn is_same(a: &Metadata, b: &Metadata) -> bool {
    (a.dev(), a.ino()) == (b.dev(), b.ino())
}

/// Holds whatever has this name, without opening it for reading or writing.
fn pin(path: &Path, flags: i32) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_PATH | flags).open(path)
}

/// A path that leads to this file for as long as it is open, whatever is renamed meanwhile.
pub fn path_of(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Holds the directory at `path`. It and its parents are made, for us alone, if they are missing.
pub fn make_directory(path: &Path) -> anyhow::Result<File> {
    let mut place = Place::of(Path::new(if path.is_absolute() { "/" } else { "." }), &[])?;
    for name in path {
        let next = place.child(name, &[])?;
        if next.found == Found::Nothing {
            DirBuilder::new().mode(0o700).create(next.path())?;
        }
        place = place.child(name, &[])?;
        ensure!(place.found == Found::Directory, "{} is no directory", name.display());
    }
    Ok(place.entry.ok_or(io::Error::from(io::ErrorKind::NotFound))?)
}

/// Opens a directory that we have just made, unless it has been swapped for another.
pub fn open_own_directory(path: &Path) -> anyhow::Result<File> {
    let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
    let directory = File::options().read(true).custom_flags(flags).open(path)?;
    // A file that we make shows who we are here: a file server may squash root.
    let we = tempfile::tempfile_in(path_of(&directory))?.metadata()?.uid();
    let ours = directory.metadata()?.uid() == we;
    let empty = fs::read_dir(path_of(&directory))?.next().is_none();
    ensure!(ours && empty, "another user is changing its directory: write elsewhere");
    Ok(directory)
}
