//! Sends audit events as OpenTelemetry logs, by OTLP over HTTP.

mod client;
mod event;
mod spool;

use std::{
    io,
    sync::mpsc::{self, RecvTimeoutError},
    time::{Duration, Instant},
};

use client::{Client, Reply};
use opentelemetry_proto::tonic::logs::v1::LogRecord;
use prost::Message;
use serde_json::Value;
use spool::Spool;

use super::{directory::Directory, metrics::Metrics};

/// Half of what a proxy commonly allows. It is halved for a receiver that allows less.
const MAX_REQUEST_BYTES: usize = 512 << 10;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(30);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// How long the last events may hold up our exit. A request takes at most 5 s of that.
const EXIT_TIMEOUT: Duration = Duration::from_secs(7);
/// A receiver that keeps failing for one reason is warned of this often.
const WARN_EVERY: Duration = Duration::from_secs(600);
/// How many events may queue up while a request is under way.
const MAX_WAITING_JOBS: usize = 2048;

enum Job {
    Send(Box<LogRecord>),
    Endpoint(Option<String>),
}

pub struct Exporter {
    endpoint: Option<String>,
    jobs: mpsc::SyncSender<Job>,
    ended: mpsc::Receiver<()>,
    metrics: Metrics,
}

impl Exporter {
    pub fn start(spool: Directory, metrics: Metrics) -> io::Result<Self> {
        let ((jobs, received), (running, ended)) =
            (mpsc::sync_channel(MAX_WAITING_JOBS), mpsc::channel());
        let sending = Sending {
            client: None,
            spool: Spool::open(spool)?,
            max_bytes: MAX_REQUEST_BYTES,
            retry: None,
            warned: None,
            metrics: metrics.clone(),
        };
        crate::host::spawn("otlp", move || {
            sending.run(&received);
            drop(running);
        })?;
        Ok(Self { endpoint: None, jobs, ended, metrics })
    }

    /// Changes the receiver. Events that are waiting go to the new one.
    pub fn set_endpoint(&mut self, endpoint: &Option<String>) {
        if self.endpoint != *endpoint {
            self.endpoint = endpoint.clone();
            let _ = self.jobs.send(Job::Endpoint(endpoint.clone()));
        }
    }

    /// See [`event::record`]. `about` is called only if there is a receiver.
    pub fn send(&self, name: &str, time: Option<&str>, about: impl FnOnce() -> Value) {
        if self.endpoint.is_some()
            && self.jobs.try_send(Job::Send(event::record(name, time, about()).into())).is_err()
        {
            self.metrics.lock().otlp_dropped += 1;
        }
    }

    pub fn finish(self) {
        drop(self.jobs);
        let _ = self.ended.recv_timeout(EXIT_TIMEOUT);
    }
}

struct Sending {
    client: Option<Client>,
    spool: Spool,
    max_bytes: usize,
    /// While the receiver fails: when to try again, and the pause after that.
    retry: Option<(Instant, Duration)>,
    warned: Option<(String, Instant)>,
    metrics: Metrics,
}

impl Sending {
    fn run(mut self, jobs: &mpsc::Receiver<Job>) {
        loop {
            let wait = self.retry.map_or(Duration::ZERO, |it| it.0.duration_since(Instant::now()));
            let first = match self.spool.is_empty() || self.client.is_none() {
                true => jobs.recv().map_err(RecvTimeoutError::from),
                false => jobs.recv_timeout(wait),
            };
            let is_last = matches!(first, Err(RecvTimeoutError::Disconnected));
            let waiting = jobs.try_iter().take(MAX_WAITING_JOBS);
            first.into_iter().chain(waiting).for_each(|job| self.take(job));
            if is_last || self.retry.is_some() || self.spool.has_backlog() {
                self.save();
            }
            if is_last {
                return self.finish();
            }
            if self.retry.is_none_or(|(at, _)| Instant::now() >= at) {
                self.post();
            }
        }
    }

    fn take(&mut self, job: Job) {
        match job {
            Job::Send(record) => self.spool.push(&record),
            Job::Endpoint(endpoint) => {
                (self.client, self.retry) = (endpoint.map(Client::new), None);
                self.max_bytes = MAX_REQUEST_BYTES;
            }
        }
    }

    /// Sends what it can in a second. The next run sends the rest.
    fn finish(mut self) {
        let began = Instant::now();
        while self.retry.is_none() && began.elapsed() < Duration::from_secs(1) && self.post() {}
        if self.spool.unsaved() > 0 {
            log::warn!("{} events could be neither sent nor saved", self.spool.unsaved());
        }
    }

    /// Sends one batch, if there is one. It stays unless the receiver takes it or refuses it for good.
    fn post(&mut self) -> bool {
        let Some(client) = &self.client else { return false };
        let batch = self.spool.batch(self.max_bytes);
        let (count, bytes) = (batch.len(), batch.iter().map(Message::encoded_len).sum::<usize>());
        if count == 0 {
            return false;
        }
        let (name, reply) = (client.name(), client.post(batch));
        let (rejected, text) = match reply {
            Reply::Final(rejected, text) => (rejected, text),
            Reply::TooLarge if count == 1 => (1, format!("an event of {bytes} bytes is too large")),
            Reply::TooLarge => {
                self.max_bytes = bytes / 2;
                self.metrics.lock().otlp_failures += 1;
                return true;
            }
            Reply::Later(asked, text) => {
                self.warn(format!("cannot send events to {name}: {text}"));
                self.back_off(asked);
                return true;
            }
        };
        self.spool.remove(count);
        self.retry = None;
        if rejected > 0 {
            self.warn(format!("{name} rejected events, which are dropped: {text}"));
        } else if !text.is_empty() {
            self.warn(format!("{name} warns: {text}"));
        }
        let mut state = self.metrics.lock();
        state.otlp_sent += (count - rejected) as u64;
        state.otlp_dropped += rejected as u64;
        state.otlp_failures += u64::from(rejected == count);
        true
    }

    /// The jitter keeps a fleet from coming back in step.
    fn back_off(&mut self, asked: Option<Duration>) {
        let pause = self.retry.map_or(FIRST_PAUSE, |(_, pause)| pause);
        let least = asked.unwrap_or_default().min(MAX_RETRY_AFTER).max(pause / 2);
        let wait = least + pause.mul_f64(fastrand::f64());
        self.retry = Some((Instant::now() + wait, MAX_PAUSE.min(pause * 2)));
        self.save();
        self.metrics.lock().otlp_failures += 1;
    }

    fn save(&mut self) {
        let dropped = self.spool.save();
        self.metrics.lock().otlp_dropped += dropped as u64;
    }

    fn warn(&mut self, text: String) {
        if self.warned.as_ref().is_none_or(|(last, at)| *last != text || at.elapsed() > WARN_EVERY)
        {
            log::warn!("{text}");
            self.warned = Some((text, Instant::now()));
        }
    }
}
