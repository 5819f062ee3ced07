//! Records to a chunk.

use std::io;

use super::{
    chunk::{
        BARRIER, BEGUN, CALL, COMMON, COPY, DISPATCH, FULL_BYTES, JSON, MARKER, MAX_JSON_BYTES,
        MAX_RECORDS, MEMORY, ORDER, QUEUE_SAMPLE, kind_of,
    },
    column::Column,
    frame::Chunk,
    rows::{host, memory, queue},
    shared::SharedWriter,
    table::TableWriter,
};
use crate::{Loss, Record};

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
            rarer => return self.store_rarer(rarer),
        };
        kind
    }

    #[inline(never)]
    fn store_rarer(&mut self, record: &Record) -> u8 {
        let shared = &mut self.shared;
        let (kind, ()) = match record {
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
