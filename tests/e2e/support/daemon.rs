//! A running `hsatrace daemon`, and what it keeps and serves.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    ops::Deref,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;

use super::{Finished, Machine, Records, Running, Signal, eventually, hsatrace};

/// It also sees other tests' processes, so ask it only about pids of your own.
pub struct Daemon {
    process: Running,
    /// Its `--dir`, as seen from outside the machine.
    pub dir: PathBuf,
    config: PathBuf,
}

impl Daemon {
    /// Starts one on `machine`, with the text of a config. Its `--dir` is `state`.
    #[track_caller]
    pub fn start(machine: &Machine, config: &str) -> Self {
        Self::start_with(machine.hsatrace(""), machine, config)
    }

    /// The same with `hsatrace`, which has no subcommand yet.
    #[track_caller]
    pub fn start_with(mut hsatrace: Command, machine: &Machine, text: &str) -> Self {
        let (dir, config) = (machine.path("state"), machine.path("config.toml"));
        fs::write(&config, text).expect("our own directory");
        hsatrace.args(["daemon", "--listen", "0", "--dir"]).arg(&dir).arg("--config").arg(&config);
        let process = Running::spawn(&mut hsatrace);
        process.until_stderr("hsatrace: attached");
        Self { process, dir: machine.inner_path(&dir.to_string_lossy()), config }
    }

    /// Gives it a new config, and waits until it has printed `answer` once more.
    #[track_caller]
    pub fn reload(&self, text: &str, answer: &str) {
        let before = self.stderr().matches(answer).count();
        fs::write(&self.config, text).expect("our own directory");
        self.signal(Signal::HUP);
        self.until(answer, |daemon| daemon.stderr().matches(answer).count() > before);
    }

    /// Ends it with `signal`.
    pub fn end(self, signal: Signal) -> Finished {
        self.signal(signal);
        self.process.wait()
    }

    /// Runs a command such as `audit --by user` on its directory.
    pub fn run(&self, arguments: &str) -> Finished {
        Finished::run(hsatrace(arguments).arg("--dir").arg(&self.dir))
    }

    /// Waits until the audit log has one entry for `pid`, which `holds`.
    #[track_caller]
    pub fn entry(&self, pid: u32, holds: impl Fn(&Value) -> bool) -> Value {
        let mut last = Last(Records::default());
        eventually("an entry in the audit log", || {
            last.0 = audit(&self.dir).only(|line| line["pid"] == pid);
            assert!(last.0.len() <= 1 && !self.has_exited());
            last.0.first().filter(|entry| holds(entry)).cloned()
        })
    }

    /// Where it listens.
    pub fn address(&self) -> String {
        let stderr = self.stderr();
        let (_, rest) = stderr.split_once("serving http://").expect("an address");
        rest.split('/').next().unwrap_or_default().to_owned()
    }

    /// The sum of the series whose lines start with `hsatrace_` and then `name`.
    pub fn metric(&self, name: &str) -> f64 {
        let (page, start) = (http(&self.address(), "GET /metrics").1, format!("hsatrace_{name}{{"));
        let lines = page.lines().filter(|line| line.starts_with(&start));
        lines.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum()
    }

    /// Waits for the snapshot of an incident, such as `hang-1234`, or `hang` for any pid's.
    #[track_caller]
    pub fn incident(&self, name: &str) -> PathBuf {
        eventually(name, || {
            let files = fs::read_dir(self.dir.join("incidents")).ok()?.flatten();
            let is_it = |file: &str| {
                file.ends_with(".hsat")
                    && [".", "-"].iter().any(|next| file.contains(&format!("Z-{name}{next}")))
            };
            files.map(|file| file.path()).find(|path| is_it(&path.to_string_lossy()))
        })
    }
}

impl Deref for Daemon {
    type Target = Running;

    fn deref(&self) -> &Running {
        &self.process
    }
}

/// Shows what was last seen, if the wait fails.
struct Last(Records);

impl Drop for Last {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.iter().for_each(|line| eprintln!("--- the audit log had: {line}"));
        }
    }
}

/// The whole audit log of a directory.
#[track_caller]
pub fn audit(dir: &Path) -> Records {
    // Each look starts a process, and the daemon needs the CPU more.
    std::thread::sleep(std::time::Duration::from_millis(50));
    Finished::run(hsatrace("audit --format jsonl --dir").arg(dir)).code(0).records()
}

/// Makes a request such as `GET /metrics`, and gives the status and the body. The status is 0 if
/// nothing answers.
pub fn http(address: &str, request: &str) -> (u32, String) {
    let exchange = || {
        let (mut stream, mut reply) = (TcpStream::connect(address).ok()?, String::new());
        stream.write_all(format!("{request} HTTP/1.0\r\n\r\n").as_bytes()).ok()?;
        stream.read_to_string(&mut reply).ok()?;
        let (head, body) = reply.split_once("\r\n\r\n")?;
        Some((head.split(' ').nth(1)?.parse().ok()?, body.to_owned()))
    };
    exchange().unwrap_or_default()
}
