//! A workload of the software GPU, driven through its gates.

use std::{
    ops::{Deref, DerefMut},
    process::Command,
};

use super::{Finished, Records, Running};

/// A workload that pauses before and after its `run` phase. Its stdout is its log.
pub struct Workload(Running);

impl Workload {
    /// Starts `command` with its gates on, and waits until it is `ready`.
    #[track_caller]
    pub fn start(command: Command) -> Self {
        let workload = Self::spawn(command);
        workload.until_logged("ready", 1);
        workload
    }

    /// Starts `command` with its gates on, and waits for nothing.
    pub fn spawn(mut command: Command) -> Self {
        Self(Running::spawn(command.args(["--wait", "stdin", "--hold"])))
    }

    /// Lets it do its work, and waits until it is `done`. It then pauses before its teardown.
    #[track_caller]
    pub fn run(&mut self) {
        let done = self.count("done");
        self.release();
        self.until_logged("done", done + 1);
    }

    /// Waits until its log has `count` records of the kind `ev`.
    #[track_caller]
    pub fn until_logged(&self, ev: &str, count: usize) {
        self.until(&format!("`{ev}` in its log"), |_| self.count(ev) >= count);
    }

    /// Its log so far.
    pub fn log(&self) -> Records {
        Records::parse(&self.stdout())
    }

    /// Lets it run to its end, however that comes.
    #[track_caller]
    pub fn wait(self) -> Finished {
        self.0.wait()
    }

    /// Lets it run to its end, requires success, and returns its log.
    #[track_caller]
    pub fn finish(self) -> Records {
        self.wait().code(0).records()
    }

    /// How many records of the kind `ev` its log has.
    pub fn count(&self, ev: &str) -> usize {
        self.stdout().matches(&format!(r#"{{"ev":"{ev}""#)).count()
    }
}

impl Deref for Workload {
    type Target = Running;

    fn deref(&self) -> &Running {
        &self.0
    }
}

impl DerefMut for Workload {
    fn deref_mut(&mut self) -> &mut Running {
        &mut self.0
    }
}
