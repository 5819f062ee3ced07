//! Removes a half-written output when a signal ends the command.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use libc::{SIGHUP, SIGINT, SIGTERM};
use parking_lot::{Mutex, MutexGuard};

use crate::signals;

/// `None` until the signals are watched.
static STAGED: Mutex<Option<Vec<PathBuf>>> = Mutex::new(None);

/// While this lives, SIGINT, SIGTERM and SIGHUP remove a file or directory before they kill us.
pub struct Unfinished(PathBuf);

impl Unfinished {
    pub fn make<T: AsRef<Path>>(
        make: impl FnOnce() -> anyhow::Result<T>,
    ) -> anyhow::Result<(Self, T)> {
        let mut staged = defer();
        if staged.is_none() {
            signals::on([SIGINT, SIGTERM, SIGHUP].into_iter().filter(signals::is_fatal), die_of)?;
        }
        let (paths, made) = (staged.get_or_insert_default(), make()?);
        paths.push(made.as_ref().into());
        Ok((Self(made.as_ref().into()), made))
    }
}

impl Drop for Unfinished {
    /// A writer that fails because its output was removed waits here for the signal's end.
    fn drop(&mut self) {
        defer().iter_mut().for_each(|paths| paths.retain(|path| *path != self.0));
    }
}

/// A signal waits until this is dropped.
pub fn defer() -> MutexGuard<'static, Option<Vec<PathBuf>>> {
    STAGED.lock()
}

/// A shell stops its script only if the command died of the signal.
fn die_of(number: i32) {
    let staged = defer();
    for path in staged.iter().flatten() {
        // The writer may still be adding files.
        let has_grown = |error: io::Error| error.kind() == io::ErrorKind::DirectoryNotEmpty;
        while fs::remove_file(path).or_else(|_| fs::remove_dir_all(path)).is_err_and(has_grown) {}
    }
    // SAFETY: the default action runs no code.
    unsafe {
        libc::signal(number, libc::SIG_DFL);
        libc::raise(number);
    }
}
