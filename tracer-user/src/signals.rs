//! Catches signals, for the commands and the daemon. A session never does.

use std::{future, io, mem, ptr, task::Poll, thread};

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals(Vec<(i32, Signal)>);

impl Signals {
    /// Catches these signals from now on. The caller must be inside a runtime.
    pub fn catch(numbers: impl IntoIterator<Item = i32>) -> io::Result<Self> {
        let catch = |number| Ok((number, signal(SignalKind::from_raw(number))?));
        numbers.into_iter().map(catch).collect::<io::Result<_>>().map(Self)
    }

    pub async fn next(&mut self) -> i32 {
        future::poll_fn(|context| {
            let arrived = |(number, signal): &mut (i32, Signal)| {
                signal.poll_recv(context).is_ready().then_some(*number)
            };
            self.0.iter_mut().find_map(arrived).map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// Calls `handle` with each of these signals from now on, on a thread of its own.
pub fn on(
    numbers: impl IntoIterator<Item = i32>,
    handle: impl Fn(i32) + Send + 'static,
) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let mut signals = runtime.block_on(async { Signals::catch(numbers) })?;
    let wait = move || loop {
        handle(runtime.block_on(signals.next()));
    };
    thread::Builder::new().name("signals".into()).spawn(wait).map(drop)
}

/// Whether a signal would kill us. Under `nohup`, or in a script's background, some are ignored.
pub fn is_fatal(&number: &i32) -> bool {
    // SAFETY: zeros are a valid action, and the call only fills it in.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(number, ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_DFL
    }
}
