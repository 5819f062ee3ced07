//! The thread that writes, so that a slow disk does not hold up the polling.

use std::{
    io,
    sync::mpsc::{self, RecvTimeoutError},
    thread::JoinHandle,
    time::{Duration, Instant},
};

use super::{
    audit::{Line, Store},
    directory::Directory,
    metrics::Metrics,
    recorder::Snapshot,
    settings::Settings,
};

/// How much a power cut can cost, and how much too early a gap can start.
const TICK: Duration = Duration::from_secs(2);
/// After this, the snapshot of a hang goes before that of any failure. Most were only waits.
const HANGS_KEPT: Duration = Duration::from_secs(24 * 3600);
const WAITING_JOBS: usize = 1024;

pub enum Job {
    Line(Line),
    /// A snapshot to save, with its file's name.
    Incident(String, Snapshot),
    Settings(Settings),
    Watching,
}

pub struct Disk {
    jobs: mpsc::SyncSender<Job>,
    thread: JoinHandle<()>,
}

impl Disk {
    pub fn start(writer: Writer) -> io::Result<Self> {
        let (jobs, received) = mpsc::sync_channel(WAITING_JOBS);
        let thread = crate::host::spawn("disk", move || writer.run(&received))?;
        Ok(Self { jobs, thread })
    }

    pub fn send(&self, job: Job) {
        self.jobs.send(job).expect("the disk's thread runs until it is finished");
    }

    /// Waits until all has been written.
    pub fn finish(self) {
        drop(self.jobs);
        let _ = self.thread.join();
    }
}

pub struct Writer {
    pub store: Store,
    pub incidents: Directory,
    pub settings: Settings,
    pub metrics: Metrics,
}

impl Writer {
    fn run(mut self, jobs: &mpsc::Receiver<Job>) {
        let mut tick_at = Instant::now() + TICK;
        loop {
            match jobs.recv_timeout(tick_at.saturating_duration_since(Instant::now())) {
                Ok(Job::Line(line)) => self.store.write(&line),
                Ok(Job::Incident(name, snapshot)) => self.save(name, &snapshot),
                Ok(Job::Settings(settings)) => {
                    self.store.set_limits(settings.audit.clone());
                    self.settings = settings;
                }
                Ok(Job::Watching) => self.store.is_watching = true,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return self.store.tick(),
            }
            if Instant::now() >= tick_at {
                self.store.tick();
                tick_at = Instant::now() + TICK;
            }
            let mut state = self.metrics.lock();
            state.audit_failure = self.store.failure.as_ref().map(io::Error::to_string);
            state.audit_dropped = self.store.dropped_lines;
        }
    }

    fn save(&mut self, name: String, snapshot: &Snapshot) {
        let path = self.incidents.name.join(&name);
        let saved = self.incidents.replace(&name, |out| snapshot.write(out));
        self.metrics.lock().count_snapshot(if saved.is_ok() { "saved" } else { "failed" });
        self.incidents.sync([name]);
        let (max_bytes, max_age) = (self.settings.recorder.max_size, self.settings.audit.max_age);
        let is_spare = |name: &str, age| name.contains("-hang") && age > HANGS_KEPT;
        let _ = self.incidents.prune(".hsat", max_bytes, max_age, is_spare);
        match saved {
            Ok(()) => log::info!("wrote {}", path.display()),
            Err(error) => log::warn!("cannot write {}: {error}", path.display()),
        }
    }
}
