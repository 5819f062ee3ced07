//! The one place that creates an output.
//!
//! We may be root in a directory that others can write. So a file is always made anew, never
//! written through an old name, and it is private to the user who ran us. It is synced before it
//! takes its name, or a power cut could leave neither it nor the file that it replaces.

mod interruption;
#[cfg(test)]
mod tests;

use std::{
    fs::{self, File, Permissions},
    io::{self, BufWriter, Write},
    os::{
        fd::OwnedFd,
        unix::fs::{OpenOptionsExt, PermissionsExt, fchown},
    },
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, ensure};
use rustix::io::Errno;

use self::interruption::Unfinished;
use crate::host::{
    place::{self, Found, Place},
    users::invoking_user,
};

/// The extension of a name, in lower case.
pub fn ending(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Opens an output that is written as we go. It may also be a device, a FIFO or `-`.
pub fn create(path: &Path) -> anyhow::Result<File> {
    let create = || {
        let place = Place::of(path, &[])?;
        if let Some(stream) = place.open_stream()? {
            return Ok(stream);
        }
        Ok(stage_file(&place)?.persist(place.path()).map_err(|failure| failure.error)?)
    };
    create().map_err(|error| explain(error, path))
}

/// Writes a file that appears whole or not at all, and is none of `inputs`.
pub fn write_file<T>(
    path: &Path,
    inputs: &[PathBuf],
    write: impl FnOnce(&mut (dyn Write + Send)) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let failed = |error| explain(error, path);
    let fill = |file: &File| {
        let mut out = BufWriter::with_capacity(1 << 16, Explained { file, path });
        let outcome = write(&mut out)?;
        out.flush()?;
        Ok(outcome)
    };
    let place = Place::of(path, inputs).map_err(failed)?;
    if let Some(stream) = place.open_stream().map_err(failed)? {
        return fill(&stream);
    }
    let (_unfinished, staged) = Unfinished::make(|| stage_file(&place)).map_err(failed)?;
    // Through a pipe, so that another core does the file system's share of the work.
    let (mut piped, pipe) = io::pipe()?;
    let _ = rustix::pipe::fcntl_setpipe_size(&pipe, 1 << 20);
    let (outcome, copied) = thread::scope(|scope| {
        let mut file = staged.as_file();
        let copier = scope.spawn(move || io::copy(&mut piped, &mut file));
        let outcome = fill(&File::from(OwnedFd::from(pipe)));
        (outcome, copier.join().expect("copying does not panic"))
    });
    let outcome = copied.map_err(|error| failed(error.into())).and(outcome)?;
    staged.as_file().sync_all().map_err(|error| failed(error.into()))?;
    staged.persist(place.path()).map_err(|failure| failed(failure.error.into()))?;
    Ok(outcome)
}

/// Has `write` fill an empty directory, and then moves what it holds to the directory at `path`.
/// What is there already stays, unless it has the same name. On failure nothing is moved.
pub fn write_directory<T>(
    path: &Path,
    inputs: &[PathBuf],
    write: impl FnOnce(&Path) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let stage = || {
        let place = Place::of(path, inputs)?;
        let home = match place.found {
            Found::Nothing => &place,
            Found::Directory => &place.child(".".as_ref(), inputs)?,
            _ => {
                anyhow::bail!("it is a file, and this format needs a directory: give another name")
            }
        };
        let home = home.directory.try_clone()?;
        let mut builder = tempfile::Builder::new();
        builder.prefix(STAGING_PREFIX).permissions(Permissions::from_mode(0o700));
        let (unfinished, staging) =
            Unfinished::make(|| Ok(builder.tempdir_in(place::path_of(&home))?))?;
        let pinned = place::open_own_directory(staging.path())?;
        Ok((place, home, unfinished, staging, pinned))
    };
    // `staging` is named through `_home`, and is dropped before it.
    let (place, _home, _unfinished, staging, pinned) =
        stage().map_err(|error| explain(error, path))?;
    let outcome = write(&place::path_of(&pinned))?;
    let publish = || {
        let staged = place::path_of(&pinned);
        hand_over(&staged)?;
        let _whole = interruption::defer();
        if place.found == Found::Nothing {
            chown_to_invoker(&pinned);
            return Ok(fs::rename(staging.path(), place.path())?);
        }
        merge(&staged, &place, inputs, Merge::Rehearse)?;
        merge(&staged, &place, inputs, Merge::Move)
    };
    publish().map_err(|error| explain(error, path))?;
    Ok(outcome)
}

/// Opens an earlier output for reading and writing, if it is a plain file.
pub fn reopen(path: &Path) -> anyhow::Result<File> {
    let place = Place::of(path, &[])?;
    ensure!(place.found == Found::File, "it is not a file");
    Ok(File::options().read(true).write(true).custom_flags(libc::O_NOFOLLOW).open(place.path())?)
}

const STAGING_PREFIX: &str = ".hsatrace-";

fn stage_file(place: &Place) -> anyhow::Result<tempfile::NamedTempFile> {
    ensure!(place.found != Found::Directory, "it is a directory: give a file's name");
    let directory = place::path_of(&place.directory);
    let create = |path: &Path| File::options().write(true).create_new(true).mode(0o600).open(path);
    let staged = tempfile::Builder::new().prefix(STAGING_PREFIX).make_in(directory, create)?;
    chown_to_invoker(staged.as_file());
    Ok(staged)
}

fn chown_to_invoker(file: &File) {
    // A file system may have no owners, or squash root. The output is still worth having.
    if let Some((uid, gid)) = invoking_user()
        && let Err(error) = fchown(file, Some(uid), Some(gid))
    {
        log::warn!("cannot give the output to user {uid}: {error}");
    }
}

/// Makes all that a directory of ours holds private to the invoking user, and syncs its files.
fn hand_over(directory: &Path) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        let mode = if path.is_dir() { hand_over(&path).map(|()| 0o700)? } else { 0o600 };
        fs::set_permissions(&path, Permissions::from_mode(mode))?;
        let file = File::open(&path)?;
        chown_to_invoker(&file);
        if mode == 0o600 {
            file.sync_all()?;
        }
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum Merge {
    Rehearse,
    Move,
}

fn merge(from: &Path, into: &Place, inputs: &[PathBuf], mode: Merge) -> anyhow::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let name = entry.file_name();
        let place = into.child(&name, inputs).with_context(|| name.display().to_string())?;
        match (entry.file_type()?.is_dir(), &place.found) {
            (true, Found::Directory) => merge(&entry.path(), &place, inputs, mode)?,
            (_, Found::Nothing) | (false, Found::File) if mode == Merge::Move => {
                fs::rename(entry.path(), place.path())?;
            }
            (_, Found::Nothing) | (false, Found::File) => {}
            _ => anyhow::bail!("{} is in the way: remove it, or give another name", name.display()),
        }
    }
    Ok(())
}

/// Names the output in an error from writing it, and adds the fix where the cause tells it.
pub fn explain(error: anyhow::Error, path: &Path) -> anyhow::Error {
    let errno = error.downcast_ref::<io::Error>().and_then(Errno::from_io_error);
    let fix = match errno {
        Some(Errno::NOENT | Errno::NOTDIR) => "create its directory, or give another path with -o",
        Some(Errno::ACCESS | Errno::PERM | Errno::ROFS) => "give -o a path that you can write",
        Some(Errno::NOSPC | Errno::DQUOT | Errno::FBIG) => "free some space, or write elsewhere",
        _ => return error.context(format!("cannot write {}", path.display())),
    };
    anyhow::anyhow!("cannot write {}: {error:#}: {fix}", path.display())
}

/// A file whose errors say which it is, however deep in a format's writer they arise.
struct Explained<'a> {
    file: &'a File,
    path: &'a Path,
}

impl Write for Explained<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes).map_err(|error| {
            io::Error::new(error.kind(), format!("{:#}", explain(error.into(), self.path)))
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
