//! Removes a half-written output when a signal ends the command.

use std::{
    fs, io, mem,
    path::{Path, PathBuf},
    ptr,
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
};

use tokio::signal::unix::{SignalKind, signal};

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
            watch()?;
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
    STAGED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watch() -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let _context = runtime.enter();
    for number in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP].into_iter().filter(is_fatal) {
        let mut arrivals = signal(SignalKind::from_raw(number))?;
        runtime.spawn(async move {
            arrivals.recv().await;
            die_of(number);
        });
    }
    let wait = move || runtime.block_on(std::future::pending::<()>());
    thread::Builder::new().name("signals".into()).spawn(wait).map(drop)
}

/// Under `nohup`, or in the background of a script, some are ignored.
fn is_fatal(&number: &i32) -> bool {
    // SAFETY: zeros are a valid action, and the call only fills it in.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(number, ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_DFL
    }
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
