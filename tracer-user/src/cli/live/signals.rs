//! The signals that end a live command.

use std::{io, thread};

use tokio::signal::unix::{SignalKind, signal};

/// Calls `stop` on each SIGINT, SIGTERM or SIGHUP from now on.
pub fn on_stop(stop: impl Fn() + Send + 'static) -> io::Result<()> {
    // SAFETY: it only sets dispositions that run no code.
    let is_under_nohup = unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) } == libc::SIG_IGN;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let _context = runtime.enter();
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut hangup = (!is_under_nohup).then(|| signal(SignalKind::hangup())).transpose()?;
    // Caught, a limit on file size becomes an error from the write.
    drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);
    let wait = async move {
        loop {
            tokio::select! {
                _ = interrupt.recv() => stop(),
                _ = terminate.recv() => stop(),
                Some(()) = async { hangup.as_mut()?.recv().await } => stop(),
            }
        }
    };
    thread::Builder::new().name("signals".into()).spawn(move || runtime.block_on(wait)).map(drop)
}
