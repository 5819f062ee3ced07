//! Reading a JSON trace of any size in one pass, whatever the order of its keys.

use std::{
    fmt,
    io::{self, BufReader, Read},
    marker::PhantomData,
};

use serde::{
    Deserialize, Deserializer,
    de::{Error as _, SeqAccess, Visitor},
};

use super::{Assembly, WHAT_IS_READ, kineto, rocprofv3_json};
use crate::{
    error::{Result, refuse},
    spill::{Key, Pack, Sorted, Sorter},
};

const MAX_DEPTH: u32 = 100;
/// The longest string or number.
const MAX_TOKEN_BYTES: u32 = 4 << 20;
/// The longest list that is held in memory. Lists of events and symbols are not.
const MAX_LIST_ITEMS: usize = 65_536;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    #[serde(rename = "rocprofiler-sdk-tool")]
    processes: Option<Short<rocprofv3_json::Run>>,
    trace_events: Option<Spilled<kineto::Event>>,
    #[serde(default)]
    device_properties: Short<kineto::Device>,
    distributed_info: Option<kineto::Job>,
    base_time_nanoseconds: Option<u64>,
    #[serde(rename = "host_name")]
    host: Option<String>,
    #[serde(rename = "roctracer_version")]
    roctracer: Option<serde::de::IgnoredAny>,
}

pub(super) fn read(input: impl Read, assembly: &mut Assembly) -> Result<()> {
    let limited = Limited { input, depth: 0, token_bytes: 0, in_string: false, escaped: false };
    let document: Document = match serde_json::from_reader(BufReader::new(limited)) {
        Ok(document) => document,
        Err(error) if error.is_eof() => {
            refuse!("the JSON is cut short ({error}): its writer was stopped, or a copy failed")
        }
        Err(error) => refuse!("cannot read it as rocprofv3's or Kineto's JSON: {error}"),
    };
    if let Some(Short(runs)) = document.processes {
        return runs.into_iter().try_for_each(|run| run.add_to(assembly));
    }
    let Some(events) = document.trace_events else {
        refuse!("this JSON has neither `rocprofiler-sdk-tool` nor `traceEvents`: {WHAT_IS_READ}")
    };
    assembly.host = document.host;
    assembly.epoch_ns = document.base_time_nanoseconds;
    let job = document.distributed_info.unwrap_or_default();
    kineto::add(events, &document.device_properties.0, job, document.roctracer.is_some(), assembly)
}

/// Enforces the limits that serde_json lacks: it buffers a whole string, and skips any nesting.
struct Limited<R> {
    input: R,
    depth: u32,
    token_bytes: u32,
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
        if self.token_bytes > MAX_TOKEN_BYTES {
            let limit = MAX_TOKEN_BYTES >> 20;
            return Err(io::Error::other(format!("a value passes the limit of {limit} MiB")));
        }
        Ok(count)
    }
}

/// Hands each item of a list to a function.
struct Each<T, F>(F, PhantomData<T>);

impl<'de, T: Deserialize<'de>, F: FnMut(T) -> io::Result<()>> Visitor<'de> for Each<T, F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element()? {
            (self.0)(item).map_err(A::Error::custom)?;
        }
        Ok(())
    }
}

/// A list of at most [`MAX_LIST_ITEMS`].
pub(super) struct Short<T>(pub Vec<T>);

impl<T> Default for Short<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Short<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let mut items = Vec::new();
        let keep = |item| {
            items.push(item);
            let too_long = || format!("a table passes the limit of {MAX_LIST_ITEMS} entries");
            if items.len() > MAX_LIST_ITEMS { Err(io::Error::other(too_long())) } else { Ok(()) }
        };
        from.deserialize_seq(Each(keep, PhantomData))?;
        Ok(Self(items))
    }
}

/// An item of a [`Spilled`] list.
pub(super) trait Item: Pack {
    /// Its place among the others, or `None` if it is of no use.
    fn order(&self) -> Option<Key> {
        Some(Key::default())
    }
}

/// A list of any length, which waits in a temporary file for the tables that explain it.
pub(super) struct Spilled<T>(Option<Sorted>, PhantomData<T>);

impl<T> Default for Spilled<T> {
    fn default() -> Self {
        Self(None, PhantomData)
    }
}

impl<'de, T: Deserialize<'de> + Item> Deserialize<'de> for Spilled<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let mut sorter = Sorter::new(4 << 20);
        let keep = |item: T| match item.order() {
            Some(order) => sorter.push(order, |out| item.pack(out)),
            None => Ok(()),
        };
        from.deserialize_seq(Each(keep, PhantomData))?;
        Ok(Self(Some(sorter.finish().map_err(D::Error::custom)?), PhantomData))
    }
}

impl<T: Item> Spilled<T> {
    pub fn next(&mut self) -> io::Result<Option<T>> {
        let Some(sorted) = &mut self.0 else { return Ok(None) };
        Ok(sorted.next()?.map(|(_, item)| item))
    }

    /// Skips to the first item whose [`Item::order`] is `order`, and takes it.
    pub fn find(&mut self, order: Key) -> io::Result<Option<T>> {
        self.0.as_mut().map_or(Ok(None), |sorted| sorted.find(order))
    }
}
