//! Reading a JSON trace of any size in one pass, whatever the order of its keys.

mod lists;
mod loose;

use std::{
    fmt,
    io::{self, BufReader, Read},
};

use serde::{
    Deserializer,
    de::{IgnoredAny, MapAccess, Visitor},
};

use serde_json::de::IoRead;

use self::lists::Each;
pub(super) use self::{
    lists::{Held, Item, Short, Spilled},
    loose::Loose,
};
use super::{Assembly, WHAT_IS_READ, kineto, rocprofv3_json::Run};
use crate::error::{Result, refuse};

const MAX_DEPTH: u32 = 100;
/// The longest string or number, and the most that is kept of a value of no fixed type.
const MAX_VALUE_BYTES: usize = 4 << 20;

fn parser(input: impl Read) -> serde_json::Deserializer<IoRead<impl Read>> {
    let limited = Limited { input, depth: 0, token_bytes: 0, in_string: false, escaped: false };
    serde_json::Deserializer::from_reader(BufReader::new(limited))
}

/// Whether it has the key of a trace. Nothing after that key is read.
pub(super) fn is_trace(input: impl Read) -> bool {
    let mut is_found = false;
    // To stop before the object's end is an error too.
    let _ = parser(input).deserialize_map(TraceKey(&mut is_found));
    is_found
}

struct TraceKey<'a>(&'a mut bool);

impl<'de> Visitor<'de> for TraceKey<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while let Some(name) = fields.next_key::<String>()? {
            if ["rocprofiler-sdk-tool", "traceEvents"].contains(&&*name) {
                *self.0 = true;
                break;
            }
            fields.next_value::<IgnoredAny>()?;
        }
        Ok(())
    }
}

pub(super) fn read(input: impl Read, assembly: &mut Assembly) -> Result<()> {
    let mut json = parser(input);
    let read = json.deserialize_map(Document(assembly)).and_then(|rest| json.end().map(|()| rest));
    match read {
        Ok(Rest::Nothing) => Ok(()),
        Ok(Rest::Kineto(trace)) => kineto::add(*trace, assembly),
        Ok(Rest::NotATrace) => {
            refuse!(
                "this JSON has neither `rocprofiler-sdk-tool` nor `traceEvents`: {WHAT_IS_READ}"
            )
        }
        Err(error) if error.is_eof() => {
            refuse!("the JSON is cut short ({error}): its writer was stopped, or a copy failed")
        }
        Err(error) => refuse!("cannot read it as rocprofv3's or Kineto's JSON: {error}"),
    }
}

/// Adds each of rocprofv3's processes as it ends, so that only one is held at a time.
struct Document<'a>(&'a mut Assembly);

/// What is still to be added once the whole document is read.
enum Rest {
    Nothing,
    Kineto(Box<kineto::Trace>),
    NotATrace,
}

impl<'de> Visitor<'de> for Document<'_> {
    type Value = Rest;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Rest, A::Error> {
        let (mut trace, mut has_runs, mut has_events) = (kineto::Trace::default(), false, false);
        while let Some(name) = fields.next_key::<String>()? {
            match name.as_str() {
                "rocprofiler-sdk-tool" => {
                    fields.next_value_seed(Each::new(|run: Run| run.add_to(self.0)))?;
                    has_runs = true;
                }
                "traceEvents" => {
                    fields.next_value_seed(Each::new(|event| trace.take(event)))?;
                    has_events = true;
                }
                "deviceProperties" => trace.devices = fields.next_value()?,
                "distributedInfo" => trace.job = fields.next_value()?,
                "baseTimeNanoseconds" => trace.epoch_ns = fields.next_value()?,
                "host_name" => trace.host = fields.next_value()?,
                other => {
                    fields.next_value::<IgnoredAny>()?;
                    trace.is_ours |= other == "hsatraceNotes";
                }
            }
        }
        Ok(match (has_runs, has_events) {
            (true, _) => Rest::Nothing,
            (_, true) => Rest::Kineto(trace.into()),
            _ => Rest::NotATrace,
        })
    }
}

fn value_too_large() -> String {
    format!("a value passes the limit of {} MiB", MAX_VALUE_BYTES >> 20)
}

/// Enforces the limits that serde_json lacks: it buffers a whole string, and skips any nesting.
struct Limited<R> {
    input: R,
    depth: u32,
    token_bytes: usize,
    in_string: bool,
    escaped: bool,
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        for &byte in &buffer[..count] {
            self.token_bytes += 1;
            match byte {
                _ if self.escaped => self.escaped = false,
                b'"' => (self.in_string, self.token_bytes) = (!self.in_string, 0),
                _ if self.in_string => self.escaped = byte == b'\\',
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => self.depth = self.depth.saturating_sub(1),
                b',' => self.token_bytes = 0,
                _ => {}
            }
            if self.depth > MAX_DEPTH {
                return Err(io::Error::other(format!("nesting passes the limit of {MAX_DEPTH}")));
            }
        }
        if self.token_bytes > MAX_VALUE_BYTES {
            return Err(io::Error::other(value_too_large()));
        }
        Ok(count)
    }
}
