//! A session: its targets, its sources and its records, from start to stop.

mod channel;
mod collector;
mod config;
mod error;
mod processes;
mod router;
mod sink;
mod start;
pub(crate) mod targets;

use std::{io, ops::ControlFlow, process::Child, sync::mpsc, thread, time::Duration};

use channel::Message;
use collector::Collector;
pub use config::{Config, InProcess, Targets};
pub(crate) use config::{Intervals, MAX_SAMPLE_RATE};
pub use error::Error;
use hsatrace_trace::{ExitReason, Record};
use sink::Batch;
pub(crate) use sink::Sink;

use crate::{
    correlate::{Estimate, counts::Counts},
    host::{self, watchdog::Watchdog},
    inspect::command,
};

/// How many batches wait for a slow reader before the collector does.
const WAITING_BATCHES: usize = 64;

/// Traces some processes until it is stopped or dropped, its duration is over, or they exit.
///
/// Records are collected on a thread of the session's own. If they are taken too slowly, those
/// that do not fit are counted in `loss` records; the traced processes never wait.
pub struct Session {
    batches: mpsc::Receiver<Batch>,
    handle: Handle,
    outcome: Option<mpsc::Receiver<Outcome>>,
    held: Option<command::Held>,
    pub(crate) child: Option<Child>,
    pids: Vec<u32>,
}

/// What is known only when the collector has stopped.
#[derive(Default)]
pub(crate) struct Outcome {
    pub counts: Counts,
    pub estimate: Option<Estimate>,
    /// Without the cost of a trap, there is no estimate even if probes were hit.
    pub is_calibrated: bool,
}

/// Stops or flushes a [`Session`] from any thread.
#[derive(Clone)]
pub struct Handle(channel::Sender);

impl Handle {
    /// Ends the session. The records so far still arrive, and then an `end`.
    pub fn stop(&self) {
        self.stop_because("requested");
    }

    pub(crate) fn stop_because(&self, reason: &'static str) {
        self.0.send(Message::Stop(reason));
    }

    /// Puts the `sample_rate` and `tuning` of `config` in force, for running processes too.
    pub(crate) fn reconfigure(&self, config: Config) {
        self.0.send(Message::Reconfigure(Box::new(config)));
    }

    /// Makes [`Session::for_each_batch`] give what it has, however few that is. A dispatch that
    /// has not ended is not among them.
    pub fn flush(&self) {
        self.0.send(Message::Flush);
    }
}

impl Session {
    /// Attaches. Nothing that the targets do after this returns is missed, unless a `loss` or
    /// `coverage` record says so. A [`Targets::Command`] starts when records are first asked for.
    pub fn start(config: Config) -> Result<Self, Error> {
        Self::start_into(config, None)
    }

    pub(crate) fn start_into(config: Config, sink: Option<Sink>) -> Result<Self, Error> {
        let (sender, batches) = mpsc::sync_channel(WAITING_BATCHES);
        let (channel, watchdog) = (channel::Channel::new()?, Watchdog::new()?);
        let handle = Handle(channel.sender.clone());
        let (processes, held) = start::start(config, &channel.sender)?;
        let output = sink::Output::new(&processes, sender, sink);
        let collector = Collector::new(processes, channel, output, watchdog.clone());
        let ((attached, pids), (ended, outcome)) = (mpsc::channel(), mpsc::channel());
        watchdog.spawn(async move { _ = ended.send(collector.run(attached).await) })?;
        let pids = pids.recv().map_err(io::Error::other)?;
        Ok(Self { batches, handle, outcome: Some(outcome), held, child: None, pids })
    }

    /// A way to stop or flush it while another thread takes its records.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// The processes that it attached to at the start. For a [`Targets::Command`] that is the
    /// command, whose `exit` record tells how it ended.
    pub fn pids(&self) -> &[u32] {
        &self.pids
    }

    /// Gives each record to `take` until the session ends, or `take` breaks.
    pub fn for_each(self, mut take: impl FnMut(Record) -> ControlFlow<()>) -> Result<(), Error> {
        self.for_each_batch(1, |batch| batch.into_iter().try_for_each(&mut take))
    }

    /// Gives `take` the records whenever there are at least `watermark` of them, on a
    /// [`Handle::flush`], and at the end. It stops early if `take` breaks. A batch is never empty.
    ///
    /// A command that has exited has been reaped when this returns. One that is still running is
    /// left to run, and is reaped when it ends.
    pub fn for_each_batch(
        mut self,
        watermark: usize,
        mut take: impl FnMut(Vec<Record>) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        self.release_command()?;
        let (mut batch, mut has_exited) = (Vec::new(), false);
        let command = self.child.as_ref().map(Child::id);
        let is_its_end = |record: &Record| {
            matches!(record, Record::Exit(exit)
                if Some(exit.owner.pid) == command && exit.reason != ExitReason::Exec)
        };
        loop {
            let next = self.batches.recv().ok();
            let (is_last, is_forced) = (next.is_none(), !matches!(next, Some(Batch::Records(_))));
            if let Some(Batch::Records(records)) = next {
                has_exited |= command.is_some() && records.iter().any(is_its_end);
                batch.extend(
                    records.into_iter().filter(|record| !matches!(record, Record::Begun(_))),
                );
            }
            let is_due = !batch.is_empty() && (is_forced || batch.len() >= watermark);
            if is_due && take(std::mem::take(&mut batch)).is_break() || is_last {
                self.finish();
                // It fails only if the caller has reaped it, or ignores SIGCHLD.
                let _ = self.child.take_if(|_| has_exited).map(|mut child| child.wait());
                return Ok(());
            }
        }
    }

    pub(crate) fn release_command(&mut self) -> Result<(), Error> {
        if let Some(held) = self.held.take() {
            let program = held.program.clone();
            self.child = Some(held.release().map_err(|error| Error::Command { program, error })?);
        }
        Ok(())
    }

    /// The next records, [`Record::Begun`] among them: none if `timeout` passes first, and `None`
    /// after the end.
    pub(crate) fn next(&mut self, timeout: Duration) -> Option<Vec<Record>> {
        match self.batches.recv_timeout(timeout) {
            Ok(Batch::Records(records)) => Some(records),
            Ok(Batch::Flush) | Err(mpsc::RecvTimeoutError::Timeout) => Some(Vec::new()),
            Err(mpsc::RecvTimeoutError::Disconnected) => None,
        }
    }

    /// Stops, drops the records that are left, and waits until the probes are gone.
    pub(crate) fn finish(&mut self) -> Outcome {
        self.handle.stop();
        self.batches.iter().for_each(drop);
        self.outcome.take().map(|it| it.recv().expect("the collector panicked")).unwrap_or_default()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.finish();
        }
        if let Some(mut child) = self.child.take() {
            let _ = host::spawn("reaper", move || child.wait());
        }
    }
}
