//! A chunk's body: records in order, each in the table of its kind or else as JSON.

use std::io;

use serde::Deserialize;

use super::{
    column::{Column, Columns, Cursor},
    frame::Chunk,
    rows::{host, memory, queue},
    shared::{SharedReader, SharedWriter},
    table::{TableReader, TableWriter},
};
use crate::{Loss, Record};

/// The most records in a chunk.
pub const MAX_RECORDS: usize = 1 << 16;
/// The most JSON in one record, function or kernel.
pub const MAX_JSON_BYTES: usize = 4 << 20;
/// A chunk is also full once it has this much of what has no fixed length.
const FULL_BYTES: usize = 4 << 20;

/// The kind of the columns that belong to no table, and of the records that are JSON.
pub const COMMON: u8 = 0;
const CALL: u8 = 1;
const DISPATCH: u8 = 2;
const BARRIER: u8 = 3;
const QUEUE_SAMPLE: u8 = 4;
const MARKER: u8 = 5;
const COPY: u8 = 6;
const MEMORY: u8 = 7;
/// Added to a record's kind if it is a [`Record::Begun`].
const BEGUN: u8 = 0x80;

const ORDER: u8 = 0;
const JSON: u8 = 1;

/// Turns records into sealed chunks in memory, for the flight recorder. Not a stable interface.
#[derive(Default)]
pub struct Encoder {
    order: Column,
    json: Column,
    shared: SharedWriter,
    calls: TableWriter<2, 1, 6>,
    dispatches: TableWriter<4, 7, 6>,
    barriers: TableWriter<4, 0, 6>,
    samples: TableWriter<2, 0, 5>,
    markers: TableWriter<2, 1, 3>,
    copies: TableWriter<2, 2, 6>,
    memory: TableWriter<2, 1, 4>,
    body: Column,
}

impl Encoder {
    /// Adds a record, and gives the chunk if that filled it.
    pub fn push(&mut self, mut record: &Record) -> io::Result<Option<Chunk>> {
        let mut begun = 0;
        while let Record::Begun(operation) = record {
            (record, begun) = (operation, BEGUN);
        }
        let kind = self.store(record);
        self.order.0.push(kind | begun);
        let extra = self.calls.extra.0.len() + self.barriers.extra.0.len();
        let bytes = self.json.0.len() + self.shared.bytes() + extra;
        if self.order.0.len() < MAX_RECORDS && bytes < FULL_BYTES { Ok(None) } else { self.seal() }
    }

    #[inline(always)]
    fn store(&mut self, record: &Record) -> u8 {
        let shared = &mut self.shared;
        let (kind, ()) = match record {
            Record::Call(r) => (CALL, host::write_call(&mut self.calls, shared, r)),
            Record::Dispatch(r) => {
                (DISPATCH, queue::write_dispatch(&mut self.dispatches, shared, r))
            }
            Record::Barrier(r) => (BARRIER, queue::write_barrier(&mut self.barriers, r)),
            Record::QueueSample(r) => (QUEUE_SAMPLE, queue::write_sample(&mut self.samples, r)),
            Record::Marker(r) => (MARKER, host::write_marker(&mut self.markers, shared, r)),
            Record::Copy(r) => (COPY, memory::write_copy(&mut self.copies, r)),
            Record::Memory(r) => (MEMORY, memory::write_memory(&mut self.memory, r)),
            rare => (COMMON, self.store_json(rare)),
        };
        kind
    }

    #[cold]
    fn store_json(&mut self, record: &Record) {
        let json = serde_json::to_vec(record).expect("records have only string keys");
        if json.len() <= MAX_JSON_BYTES {
            return self.json.blob(&json);
        }
        self.store_json(&Record::Loss(Loss {
            owner: record.owner(),
            what: kind_of(&json).unwrap_or_default(),
            count: Some(1),
            cause: format!("the record is larger than {} MiB", MAX_JSON_BYTES >> 20),
            ..Loss::default()
        }));
    }

    /// Gives the records so far as a chunk, if there are any, and starts another.
    pub fn seal(&mut self) -> io::Result<Option<Chunk>> {
        if self.order.0.is_empty() {
            return Ok(None);
        }
        let body = &mut self.body;
        body.0.clear();
        self.json.drain_into(body, COMMON, JSON);
        self.shared.drain_into(body);
        self.order.drain_into(body, COMMON, ORDER);
        self.calls.drain_into(body, CALL);
        self.dispatches.drain_into(body, DISPATCH);
        self.barriers.drain_into(body, BARRIER);
        self.samples.drain_into(body, QUEUE_SAMPLE);
        self.markers.drain_into(body, MARKER);
        self.copies.drain_into(body, COPY);
        self.memory.drain_into(body, MEMORY);
        Chunk::compress(&body.0).map(Some)
    }
}

fn kind_of(json: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct Kind {
        kind: String,
    }
    serde_json::from_slice::<Kind>(json).ok().map(|record| record.kind)
}

/// Reads the records of one chunk.
pub struct Decoder {
    order: Cursor,
    json: Cursor,
    calls: TableReader<2, 1, 6>,
    dispatches: TableReader<4, 7, 6>,
    barriers: TableReader<4, 0, 6>,
    samples: TableReader<2, 0, 5>,
    markers: TableReader<2, 1, 3>,
    copies: TableReader<2, 2, 6>,
    memory: TableReader<2, 1, 4>,
    /// Records of kinds that we know, which made no sense.
    pub unreadable: u64,
}

impl Decoder {
    pub fn new(body: Vec<u8>, shared: &mut SharedReader) -> Option<Self> {
        let columns = &mut Columns::split(body)?;
        shared.load(columns)?;
        Some(Self {
            order: Some(columns.take(COMMON, ORDER)).filter(|o| o.remaining() <= MAX_RECORDS)?,
            json: columns.take(COMMON, JSON),
            calls: TableReader::new(columns, CALL)?,
            dispatches: TableReader::new(columns, DISPATCH)?,
            barriers: TableReader::new(columns, BARRIER)?,
            samples: TableReader::new(columns, QUEUE_SAMPLE)?,
            markers: TableReader::new(columns, MARKER)?,
            copies: TableReader::new(columns, COPY)?,
            memory: TableReader::new(columns, MEMORY)?,
            unreadable: 0,
        })
    }

    /// The next record, or `None` at the chunk's end.
    pub fn next(&mut self, shared: &SharedReader) -> Option<Record> {
        loop {
            let kind = self.order.byte()?;
            let record = match kind & !BEGUN {
                CALL => host::read_call(&mut self.calls, shared).map(Record::Call),
                DISPATCH => {
                    queue::read_dispatch(&mut self.dispatches, shared).map(Record::Dispatch)
                }
                BARRIER => queue::read_barrier(&mut self.barriers).map(Record::Barrier),
                QUEUE_SAMPLE => queue::read_sample(&mut self.samples).map(Record::QueueSample),
                MARKER => host::read_marker(&mut self.markers, shared).map(Record::Marker),
                COPY => memory::read_copy(&mut self.copies).map(Record::Copy),
                MEMORY => memory::read_memory(&mut self.memory).map(Record::Memory),
                COMMON => match self.json.blob().filter(|json| json.len() <= MAX_JSON_BYTES) {
                    Some(json) => match serde_json::from_slice(json) {
                        Err(error) if is_unknown_kind(json, &error) => continue,
                        parsed => parsed.ok(),
                    },
                    None => None,
                },
                _ => continue,
            };
            match record {
                None => self.unreadable += 1,
                Some(record) if kind & BEGUN != 0 => return Some(Record::Begun(record.into())),
                record => return record,
            }
        }
    }
}

#[cold]
fn is_unknown_kind(json: &[u8], error: &serde_json::Error) -> bool {
    let says = |kind| error.to_string().starts_with(&format!("unknown variant `{kind}`"));
    kind_of(json).is_some_and(says)
}
