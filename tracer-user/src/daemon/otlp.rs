//! Sends audit events as OpenTelemetry logs, by OTLP over HTTP.

use std::{
    collections::VecDeque,
    io,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant, SystemTime},
};

use opentelemetry_proto::tonic::{
    collector::logs::v1::{ExportLogsServiceRequest, ExportLogsServiceResponse},
    common::v1::{AnyValue, ArrayValue, KeyValue, KeyValueList, any_value},
    logs::v1::{LogRecord, ResourceLogs, ScopeLogs, SeverityNumber},
    resource::v1::Resource,
};
use prost::Message;
use serde_json::{Value, json};

use super::metrics::Metrics;

/// What waits for a receiver that is slow or dead. Beyond it, the oldest events go.
const MAX_WAITING_BYTES: usize = 2 << 20;
const MAX_BATCH: usize = 128;
const INBOX_EVENTS: usize = 512;
/// An event has only the most launched, since receivers limit a request's size.
const MAX_KERNELS: usize = 20;
const TIMEOUT: Duration = Duration::from_secs(5);
const RETRY: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(30)];
/// How long the last events may hold up our exit.
const PARTING: Duration = Duration::from_secs(2);

/// Dropping it ends the thread, after one more try.
pub struct Exporter {
    pub endpoint: String,
    events: mpsc::SyncSender<LogRecord>,
    ended: mpsc::Receiver<()>,
    metrics: Metrics,
}

impl Exporter {
    pub fn start(endpoint: String, metrics: Metrics) -> io::Result<Self> {
        let ((events, received), (running, ended)) =
            (mpsc::sync_channel(INBOX_EVENTS), mpsc::channel());
        // The config names the receiver, so neither a variable nor a reply may name another.
        let config = ureq::Agent::config_builder().proxy(None).max_redirects(0);
        let sending = Sending {
            agent: config.timeout_global(Some(TIMEOUT)).build().into(),
            endpoint: endpoint.clone(),
            waiting: VecDeque::new(),
            metrics: metrics.clone(),
        };
        thread::Builder::new().name("otlp".into()).spawn(move || {
            sending.run(&received);
            drop(running);
        })?;
        Ok(Self { endpoint, events, ended, metrics })
    }

    /// The event's name is `hsatrace.NAME`, and its attributes are the fields of `about`.
    pub fn send(&self, name: &str, mut about: Value) {
        if let Some(Value::Object(kernels)) = about.get_mut("kernels") {
            let mut all: Vec<_> = std::mem::take(kernels).into_iter().collect();
            all.sort_by_key(|(_, count)| std::cmp::Reverse(count.as_u64()));
            kernels.extend(all.into_iter().take(MAX_KERNELS));
            about["code_objects"] = Value::Null;
        }
        let now_ns = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let is_routine = name.starts_with("process.");
        let record = LogRecord {
            time_unix_nano: now_ns,
            observed_time_unix_nano: now_ns,
            severity_number: if is_routine { SeverityNumber::Info } else { SeverityNumber::Warn }
                .into(),
            event_name: format!("hsatrace.{name}"),
            body: any_value(name.into()),
            attributes: attributes(about),
            ..LogRecord::default()
        };
        if self.events.try_send(record).is_err() {
            self.metrics.lock().otlp_dropped += 1;
        }
    }

    pub fn finish(self) {
        drop(self.events);
        let _ = self.ended.recv_timeout(PARTING);
    }
}

fn attributes(object: Value) -> Vec<KeyValue> {
    let Value::Object(fields) = object else { return Vec::new() };
    let pair =
        |(key, value)| Some(KeyValue { key, value: Some(any_value(value)?), ..Default::default() });
    fields.into_iter().filter_map(pair).collect()
}

fn any_value(value: Value) -> Option<AnyValue> {
    use any_value::Value::*;
    let value = match value {
        Value::Null => return None,
        Value::Bool(flag) => BoolValue(flag),
        Value::Number(number) => {
            number.as_i64().map(IntValue).or(number.as_f64().map(DoubleValue))?
        }
        Value::String(text) => StringValue(text),
        Value::Array(items) => ArrayValue(self::ArrayValue {
            values: items.into_iter().filter_map(any_value).collect(),
        }),
        object => KvlistValue(KeyValueList { values: attributes(object) }),
    };
    Some(AnyValue { value: Some(value) })
}

struct Sending {
    agent: ureq::Agent,
    endpoint: String,
    /// Encoded, which takes a fraction of the memory.
    waiting: VecDeque<Vec<u8>>,
    metrics: Metrics,
}

impl Sending {
    fn run(mut self, events: &mpsc::Receiver<LogRecord>) {
        let (mut retry_at, mut pause) = (Instant::now(), RETRY[0]);
        loop {
            let first = match self.waiting.is_empty() {
                true => events.recv().map_err(RecvTimeoutError::from),
                false => events.recv_timeout(retry_at.saturating_duration_since(Instant::now())),
            };
            let is_last = matches!(first, Err(RecvTimeoutError::Disconnected));
            let fresh = first.into_iter().chain(events.try_iter().take(INBOX_EVENTS));
            self.waiting.extend(fresh.map(|record| record.encode_to_vec()));
            self.trim(MAX_WAITING_BYTES);
            if is_last {
                while !self.waiting.is_empty() && self.post().is_ok() {}
                return self.trim(0);
            }
            if Instant::now() < retry_at {
                continue;
            }
            match self.post() {
                Ok(()) => pause = RETRY[0],
                Err(error) => {
                    if pause == RETRY[0] {
                        log::warn!("cannot send events to {}: {error}", self.endpoint);
                    }
                    self.metrics.lock().otlp_failures += 1;
                    (retry_at, pause) = (Instant::now() + pause, RETRY[1].min(pause * 2));
                }
            }
        }
    }

    fn trim(&mut self, max_bytes: usize) {
        let mut bytes: usize = self.waiting.iter().map(Vec::len).sum();
        while let Some(oldest) = self.waiting.pop_front_if(|_| bytes > max_bytes) {
            bytes -= oldest.len();
            self.metrics.lock().otlp_dropped += 1;
        }
    }

    /// Sends one batch. It stays unless the receiver has taken it, or refused it for good.
    fn post(&mut self) -> Result<(), ureq::Error> {
        let count = self.waiting.len().min(MAX_BATCH);
        let records = self.waiting.range(..count).flat_map(|bytes| LogRecord::decode(&bytes[..]));
        let about = json!({
            "service.name": "hsatrace",
            "service.version": crate::VERSION,
            "host.name": crate::host::host_name(),
        });
        let logs = ResourceLogs {
            resource: Some(Resource { attributes: attributes(about), ..Default::default() }),
            scope_logs: vec![ScopeLogs { log_records: records.collect(), ..Default::default() }],
            ..Default::default()
        };
        let body = ExportLogsServiceRequest { resource_logs: vec![logs] }.encode_to_vec();
        let request = self.agent.post(&self.endpoint).content_type("application/x-protobuf");
        let (rejected, outcome) = match request.send(&body[..]) {
            Ok(mut reply) if reply.status().is_success() => {
                let bytes = reply.body_mut().with_config().limit(1 << 16).read_to_vec();
                let reply = ExportLogsServiceResponse::decode(&bytes.unwrap_or_default()[..]);
                let partial =
                    reply.ok().and_then(|reply| reply.partial_success).unwrap_or_default();
                (partial.rejected_log_records.clamp(0, count as i64) as usize, Ok(()))
            }
            Ok(reply) => (count, Err(ureq::Error::StatusCode(reply.status().as_u16()))),
            // OTLP lets a client send again only after these statuses.
            Err(ureq::Error::StatusCode(status)) if !matches!(status, 429 | 502..=504) => {
                (count, Err(ureq::Error::StatusCode(status)))
            }
            Err(error) => return Err(error),
        };
        self.waiting.drain(..count);
        let mut board = self.metrics.lock();
        board.otlp_sent += (count - rejected) as u64;
        board.otlp_dropped += rejected as u64;
        outcome
    }
}
