//! Runs the collector's loop so that no one read can hold it up.
//!
//! A read of a process's memory waits for that process's lock, and cannot be cancelled. Handing each
//! read to another thread would double what a poll costs. So the loop is a future, and its thread
//! does each read between two polls of that future. If a read overruns, the watchdog goes on with the
//! loop on a new thread, and the old one ends when its read does.

use std::{
    io,
    os::fd::OwnedFd,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use parking_lot::Mutex;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use super::{clock::now_ns, scheduling, spawn};

type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

pub struct Watchdog {
    timer: OwnedFd,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The loop, while its thread is in `job`.
    task: Option<Task>,
    job: Option<Box<dyn FnOnce() + Send>>,
    deadline_ns: u64,
    /// The timer may be this late, so that a busy loop seldom has to move it, and it seldom fires.
    slack_ns: u64,
    timer_ns: u64,
    /// How many threads have been left to their reads.
    left: u64,
    is_over: bool,
}

/// The result of a read that overran, once there is one.
pub struct Late<T>(Arc<Mutex<Option<T>>>);

impl<T> Late<T> {
    pub fn take(&self) -> Option<T> {
        self.0.lock().take()
    }
}

impl Watchdog {
    pub fn new() -> io::Result<Arc<Self>> {
        let timer = timerfd_create(TimerfdClockId::Boottime, TimerfdFlags::CLOEXEC)?;
        Ok(Arc::new(Self { timer, state: Mutex::default() }))
    }

    /// Runs `task`, which may await nothing but [`Self::run`].
    pub fn spawn(
        self: &Arc<Self>,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> io::Result<()> {
        let watchdog = self.clone();
        spawn("watchdog", move || watchdog.watch())?;
        let mut state = self.state.lock();
        state.task = Some(Box::pin(task));
        self.hand_over(&mut state).inspect_err(|_| self.end(&mut state))
    }

    /// Gives what `read` does, unless that takes longer than `timeout_ns`.
    pub async fn run<T: Send + 'static>(
        &self,
        timeout_ns: u64,
        read: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Late<T>> {
        let late = Late(Arc::default());
        let slot = late.0.clone();
        let mut job = Some(move || {
            let result = Some(read());
            *slot.lock() = result;
        });
        std::future::poll_fn(|_| {
            let Some(job) = job.take() else { return Poll::Ready(()) };
            let mut state = self.state.lock();
            state.job = Some(Box::new(job));
            (state.deadline_ns, state.slack_ns) = (now_ns() + timeout_ns, timeout_ns / 2);
            Poll::Pending
        })
        .await;
        late.take().ok_or(late)
    }

    /// The next read will have this deadline, if the loop sleeps as long as it plans to.
    pub fn expect(&self, deadline_ns: u64) {
        self.set_timer(&mut self.state.lock(), deadline_ns);
    }

    fn set_timer(&self, state: &mut State, deadline_ns: u64) {
        if !(deadline_ns..=deadline_ns + state.slack_ns).contains(&state.timer_ns) {
            state.timer_ns = deadline_ns + state.slack_ns;
            let it_value =
                Timespec::try_from(Duration::from_nanos(state.timer_ns)).unwrap_or_default();
            let time = Itimerspec { it_value, it_interval: Timespec::default() };
            let _ = timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &time);
        }
    }

    fn watch(self: Arc<Self>) {
        while !self.state.lock().is_over {
            let _ = rustix::io::read(&self.timer, &mut [0; 8]);
            let (mut state, now_ns) = (self.state.lock(), now_ns());
            state.timer_ns = 0;
            if state.task.is_some()
                && (now_ns < state.deadline_ns || self.hand_over(&mut state).is_err())
            {
                let deadline_ns = state.deadline_ns.max(now_ns + 1_000_000);
                self.set_timer(&mut state, deadline_ns);
            }
        }
    }

    fn hand_over(self: &Arc<Self>, state: &mut State) -> io::Result<()> {
        let (watchdog, left) = (self.clone(), state.left + 1);
        spawn("collector", move || watchdog.drive(left))?;
        (state.left, state.deadline_ns) = (left, u64::MAX / 2);
        Ok(())
    }

    /// Runs the loop until it ends, or goes on without this thread.
    fn drive(&self, left: u64) {
        scheduling::prepare_to_sample();
        let take = || Some(self.state.lock()).filter(|state| state.left == left)?.task.take();
        while let Some(mut task) = take() {
            let is_pending =
                task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending();
            let mut state = self.state.lock();
            let Some(job) = state.job.take().filter(|_| is_pending) else {
                return self.end(&mut state);
            };
            state.task = Some(task);
            let deadline_ns = state.deadline_ns;
            self.set_timer(&mut state, deadline_ns);
            drop(state);
            job();
        }
    }

    fn end(&self, state: &mut State) {
        (state.is_over, state.task, state.slack_ns) = (true, None, 0);
        self.set_timer(state, 1);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn the_loop_goes_on_without_a_read_that_blocks_and_gets_its_result_later() {
        let (watchdog, (done, results)) = (Watchdog::new().unwrap(), mpsc::channel());
        let its = watchdog.clone();
        let task = async move {
            let (unblock, blocked) = mpsc::channel();
            let Err(late) = its.run(1_000_000, move || blocked.recv().unwrap()).await else {
                return;
            };
            let next = its.run(u64::MAX / 4, || 1).await.ok();
            let early = late.take();
            unblock.send(2).unwrap();
            let late = std::iter::repeat_with(|| late.take()).flatten().next();
            done.send([next, early, late]).unwrap();
        };
        watchdog.spawn(task).unwrap();
        assert_eq!(results.recv().unwrap(), [Some(1), None, Some(2)]);
    }
}
