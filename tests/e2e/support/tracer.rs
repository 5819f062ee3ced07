//! The program under test.

use std::{
    fs,
    ops::{Deref, Range},
    path::PathBuf,
    process::Command,
    thread,
    time::Duration,
};

use tempfile::TempDir;

use super::{Fields, Finished, Records, Running, Signal, Workload, now_ns};

/// hsatrace outside any machine, as on the host of a container. See also `Machine::hsatrace`.
pub fn hsatrace(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hsatrace"));
    // The tests are root, also when sudo made them so.
    command.args(arguments.split_whitespace()).env_remove("SUDO_UID").env_remove("SUDO_GID");
    command
}

/// A running `hsatrace record` that has said that it is attached.
pub struct Recording {
    process: Running,
    directory: TempDir,
    attached_ns: u64,
}

const FILE: &str = "trace.hsat";

impl Recording {
    /// Attaches to `target` from outside its machine.
    #[track_caller]
    pub fn attach(target: &Running, options: &str) -> Self {
        Self::start(hsatrace(""), &format!("-p {} {options}", target.pid()))
    }

    /// Runs `hsatrace`, which has no subcommand yet, with `record -o FILE` and `arguments`.
    #[track_caller]
    pub fn start(hsatrace: Command, arguments: &str) -> Self {
        Self::of_command(hsatrace, "record", arguments)
    }

    /// The same with `profile`, which goes on until it is stopped.
    #[track_caller]
    pub fn profile(hsatrace: Command, target: &Running, options: &str) -> Self {
        let arguments = format!("-p {} --duration 10m {options}", target.pid());
        Self::of_command(hsatrace, "profile", &arguments)
    }

    #[track_caller]
    fn of_command(mut hsatrace: Command, command: &str, arguments: &str) -> Self {
        let directory = TempDir::new().expect("a temporary directory");
        let anyone = std::os::unix::fs::PermissionsExt::from_mode(0o777);
        fs::set_permissions(&directory, anyone).expect("our own directory");
        hsatrace.args([command, "-o"]).arg(directory.path().join(FILE));
        let started_ns = now_ns();
        let process = Running::spawn(hsatrace.args(arguments.split_whitespace()));
        process.until_stderr("hsatrace: attached");
        // A command that hsatrace starts is at work by the time that we read the line.
        let launched = arguments.split_whitespace().any(|word| word == "--");
        Self { process, directory, attached_ns: if launched { started_ns } else { now_ns() } }
    }

    /// The file that it writes.
    pub fn path(&self) -> PathBuf {
        self.directory.path().join(FILE)
    }

    /// Waits until the records that have reached its file satisfy `holds`.
    #[track_caller]
    pub fn until_saved(&self, holds: impl Fn(&Records) -> bool) {
        self.until("records to reach the file", |_| {
            thread::sleep(Duration::from_millis(100));
            holds(&Finished::run(hsatrace("dump").arg(self.path())).records())
        });
    }

    /// Requires that no program took this kernel's verifier a tenth of its budget of a million
    /// steps, since another version's can take many times as long.
    #[track_caller]
    pub fn assert_easy_to_verify(&self) {
        let files = fs::read_dir(format!("/proc/{}/fdinfo", self.pid())).expect("a live process");
        let infos: String = files.flatten().flat_map(|it| fs::read_to_string(it.path())).collect();
        let steps = infos.lines().filter_map(|line| line.strip_prefix("verified_insns:"));
        let most = steps.flat_map(|steps| steps.trim().parse::<u32>()).max().expect("a program");
        assert!(most < 100_000, "the verifier took {most} steps");
    }

    /// Interrupts it, and requires success.
    #[track_caller]
    pub fn stop(self) -> Trace {
        self.stop_with(Signal::INT).succeeded()
    }

    /// Ends it with `signal`, whatever its status.
    #[track_caller]
    pub fn stop_with(self, signal: Signal) -> Trace {
        let stopped_ns = now_ns();
        self.signal(signal);
        let mut trace = self.wait();
        trace.watched.end = stopped_ns;
        trace
    }

    /// Waits until it ends by itself, whatever its status.
    #[track_caller]
    pub fn wait(self) -> Trace {
        let path = self.path();
        let tracer = self.process.wait();
        let watched = self.attached_ns..now_ns();
        let dump = Finished::run(hsatrace("dump").arg(&path));
        assert!(
            dump.status.success(),
            "{}after the recorder said:\n{}",
            dump.stderr,
            tracer.stderr
        );
        Trace { records: dump.records(), path, watched, tracer, _directory: self.directory }
    }
}

impl Deref for Recording {
    type Target = Running;

    fn deref(&self) -> &Running {
        &self.process
    }
}

/// A finished recording, and the records that `dump` gives for it.
pub struct Trace {
    records: Records,
    /// The file.
    pub path: PathBuf,
    /// When hsatrace was certainly attached. The comparisons expect all that happened then.
    pub watched: Range<u64>,
    /// How the recorder ended. Its stdout includes that of a command that it started.
    pub tracer: Finished,
    _directory: TempDir,
}

impl Trace {
    /// Attaches to a workload that is ready, and records its `run` phase.
    #[track_caller]
    pub fn of_run(workload: &mut Workload, options: &str) -> Self {
        let recording = Recording::attach(workload, options);
        workload.run();
        recording.stop()
    }

    /// Attaches to a workload that is ready, and records it to its end. Gives its log too.
    #[track_caller]
    pub fn of_rest(workload: Workload, options: &str) -> (Self, Records) {
        let recording = Recording::attach(&workload, options);
        let log = workload.finish();
        (recording.wait().succeeded(), log)
    }

    /// Requires that the recorder ended with status 0.
    #[track_caller]
    pub fn succeeded(mut self) -> Self {
        self.tracer = self.tracer.code(0);
        self
    }

    /// Runs an offline command on the file, such as `report --format json`, and requires success.
    #[track_caller]
    pub fn view(&self, arguments: &str) -> Finished {
        Finished::run(hsatrace(arguments).arg(&self.path)).code(0)
    }

    /// How many records of a kind it says that it lost. Each such loss must have a count.
    #[track_caller]
    pub fn lost(&self, kind: &str) -> usize {
        let losses = self.of("loss").filter(|loss| loss["what"] == kind);
        losses.map(|loss| loss.number("count") as usize).sum()
    }

    /// Requires that it has no `loss` record.
    #[track_caller]
    pub fn assert_lossless(&self) {
        let losses: Vec<_> = self.of("loss").map(ToString::to_string).collect();
        assert!(losses.is_empty(), "{}", losses.join("\n"));
    }
}

impl Deref for Trace {
    type Target = Records;

    fn deref(&self) -> &Records {
        &self.records
    }
}
