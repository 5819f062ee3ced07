//! A process that a test has started.

use std::{
    fs,
    io::Write,
    os::unix::process::CommandExt,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
};

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group,
    set_parent_process_death_signal, waitid,
};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{Records, eventually};

/// A process in a group of its own, which is killed with it. Its output goes to files, so that it
/// never waits for a reader.
pub struct Running {
    name: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Running {
    /// Starts `command`, with a pipe as its stdin.
    pub fn spawn(command: &mut Command) -> Self {
        let file = || tempfile::Builder::new().append(true).tempfile().expect("a temporary file");
        let (stdout, stderr) = (file(), file());
        let share = |file: &NamedTempFile| file.as_file().try_clone().expect("a descriptor");
        command.stdin(Stdio::piped()).stdout(share(&stdout)).stderr(share(&stderr));
        // SAFETY: the closure makes only system calls.
        unsafe {
            command.pre_exec(|| {
                // Tests that run under `nohup`, or in the background, would hand these on ignored.
                for number in [libc::SIGHUP, libc::SIGINT] {
                    libc::signal(number, libc::SIG_DFL);
                }
                Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
            })
        };
        let name = format!("{:?} {:?}", command.get_program(), command.get_args());
        let child = command.process_group(0).spawn().unwrap_or_else(|e| panic!("{name}: {e}"));
        Self { name, child, stdout, stderr }
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// A size in its `/proc/PID/status`, such as `VmRSS`.
    pub fn status_kib(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).expect("our child");
        let size = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix(" kB"));
        size.and_then(|size| size[1..].trim().parse().ok()).expect("a size of a live process")
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("a signal to our child");
    }

    /// Stops it, and waits until none of its threads runs. `Signal::CONT` lets it go on.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        self.until("its stop", |_| {
            let threads = fs::read_dir(format!("/proc/{}/task", self.pid())).expect("our child");
            let read = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("stat"));
            threads.flatten().flat_map(read).all(|stat| stat.contains(") T "))
        });
    }

    /// Writes a line to its stdin, which opens one gate of a workload.
    pub fn release(&mut self) {
        self.send("");
    }

    /// Writes a line to its stdin.
    pub fn send(&mut self, line: &str) {
        let stdin = self.child.stdin.as_mut().expect("an open stdin");
        stdin.write_all(format!("{line}\n").as_bytes()).expect("a process that reads its stdin");
    }

    /// What it has printed so far.
    pub fn stdout(&self) -> String {
        read(&self.stdout)
    }

    /// Its notices so far.
    pub fn stderr(&self) -> String {
        read(&self.stderr)
    }

    /// Whether it has ended. It is not reaped, so its id stays ours.
    pub fn has_exited(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&self.child)), options).map_or(true, |s| s.is_some())
    }

    /// Waits until `holds`, and fails if the process ends first.
    #[track_caller]
    pub fn until(&self, what: &str, mut holds: impl FnMut(&Self) -> bool) {
        eventually(what, || {
            let exited = self.has_exited();
            let held = holds(self);
            assert!(held || !exited, "{} ended before {what}", self.name);
            held.then_some(())
        });
    }

    /// Waits until it has printed `text` to stderr.
    #[track_caller]
    pub fn until_stderr(&self, text: &str) {
        self.until(text, |process| process.stderr().contains(text));
    }

    /// Closes its stdin, which opens every gate of a workload, and waits for its end.
    #[track_caller]
    pub fn wait(mut self) -> Finished {
        self.child.stdin = None;
        eventually(&format!("the end of {}", self.name), || self.has_exited().then_some(()));
        Finished { status: self.end(), stdout: self.stdout(), stderr: self.stderr() }
    }

    fn end(&mut self) -> ExitStatus {
        // Once it is reaped its id may be another's, and waitid then fails.
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let pid = Pid::from_child(&self.child);
        if waitid(WaitId::Pid(pid), options).is_ok() {
            kill_process_group(pid, Signal::KILL).ok();
            self.child.kill().ok();
        }
        self.child.wait().expect("our child's status")
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let status = self.end();
        if thread::panicking() {
            // The last record of a workload's log shows how far it came.
            let stdout = self.stdout();
            let last = stdout.lines().last().unwrap_or_default();
            eprintln!("--- {} ({status}) said:\n{}and last: {last:.300}", self.name, self.stderr());
        }
    }
}

fn read(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file).expect("our own file")).into_owned()
}

/// How a process ended, and what it printed.
#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// Runs `command` to its end.
    #[track_caller]
    pub fn run(command: &mut Command) -> Self {
        Running::spawn(command).wait()
    }

    /// Requires this exit status.
    #[track_caller]
    pub fn code(self, code: i32) -> Self {
        assert_eq!(
            self.status.code(),
            Some(code),
            "{}, having said:\n{}",
            self.status,
            self.stderr
        );
        self
    }

    /// Requires `text` in its stderr.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "expected `{text}` in:\n{}", self.stderr);
        self
    }

    /// Its stdout as one JSON document.
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|e| panic!("{e}: {}", self.stdout))
    }

    /// Its stdout as JSON Lines.
    pub fn records(&self) -> Records {
        Records::parse(&self.stdout)
    }
}

/// Programs that use all the CPU that they can get, of these cores.
pub fn hogs(count: usize, cores: &str) -> Vec<Running> {
    let words = ["-c", cores, "sh", "-c", "while :; do :; done"];
    (0..count).map(|_| Running::spawn(Command::new("taskset").args(words))).collect()
}
