//! A receiver of OTLP, whose test says how each request is answered.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener},
    time::Instant,
};

use opentelemetry_proto::tonic::{
    collector::logs::v1::ExportLogsServiceRequest,
    common::v1::{AnyValue, KeyValue, any_value},
};
use prost::Message;
use serde_json::{Value, json};

use super::eventually;

pub struct Receiver(TcpListener);

pub struct Request {
    pub head: String,
    pub body: Vec<u8>,
    /// Just before it was answered.
    pub answered: Instant,
}

impl Receiver {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
        listener.set_nonblocking(true).expect("our own socket");
        Self(listener)
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().expect("our own socket")
    }

    /// Answers the next request. `status` may have headers after it.
    #[track_caller]
    pub fn answer(&self, status: &str, body: &[u8]) -> Request {
        self.answer_by_size(|_| status, body)
    }

    /// The same with a status that depends on the size of the request.
    #[track_caller]
    pub fn answer_by_size<'a>(&self, status: impl Fn(usize) -> &'a str, reply: &[u8]) -> Request {
        let mut stream = BufReader::new(eventually("a request", || self.0.accept().ok()).0);
        let lines = (&mut stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let length =
            |line: &String| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok();
        let mut body = vec![0; head.iter().find_map(length).unwrap_or(0)];
        stream.read_exact(&mut body).expect("a whole request");
        let (status, length, answered) = (status(body.len()), reply.len(), Instant::now());
        let start =
            format!("HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n");
        stream
            .get_mut()
            .write_all(&[start.as_bytes(), reply].concat())
            .expect("a client that waits");
        Request { head: head.join("\n"), body, answered }
    }

    /// Takes events up to the first that has this name, and gives them all.
    #[track_caller]
    pub fn events_until(&self, name: &str) -> Vec<Value> {
        let mut events = Vec::<Value>::new();
        while !events.iter().any(|event| event["event"] == name) {
            events.extend(self.answer("200 OK", b"").events());
        }
        events
    }
}

impl Request {
    /// Each one's attributes, with `event` and `time_unix_nano`.
    pub fn events(&self) -> Vec<Value> {
        let request = ExportLogsServiceRequest::decode(&self.body[..]).expect("OTLP");
        let records = &request.resource_logs[0].scope_logs[0].log_records;
        let events = records.iter().map(|record| {
            let mut event = object(&record.attributes);
            event["event"] = record.event_name.clone().into();
            event["time_unix_nano"] = record.time_unix_nano.into();
            event
        });
        events.collect()
    }
}

fn object(pairs: &[KeyValue]) -> Value {
    pairs.iter().map(|pair| (&*pair.key, pair.value.as_ref().map(plain))).collect()
}

fn plain(value: &AnyValue) -> Value {
    use any_value::Value::*;
    match &value.value {
        Some(StringValue(text)) => json!(text),
        Some(BoolValue(flag)) => json!(flag),
        Some(IntValue(number)) => json!(number),
        Some(ArrayValue(list)) => list.values.iter().map(plain).collect(),
        Some(KvlistValue(map)) => object(&map.values),
        other => panic!("no attribute is {other:?}"),
    }
}
