//! A chunk's body to records.

use std::mem;

use super::{
    chunk::{
        BARRIER, BEGUN, CALL, COMMON, COPY, DISPATCH, JSON, MARKER, MAX_JSON_BYTES, MAX_RECORDS,
        MEMORY, ORDER, QUEUE_SAMPLE, kind_of,
    },
    column::{Columns, Cursor},
    rows::{host, memory, queue},
    shared::SharedReader,
    table::TableReader,
};
use crate::{Call, Dispatch, Record};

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

    /// Puts the next record in `slots`. Gives whether it has only begun, or `None` at the end.
    #[inline]
    pub fn next(&mut self, shared: &SharedReader, slots: &mut Slots) -> Option<bool> {
        loop {
            let tag = self.order.byte()?;
            let kind = tag & !BEGUN;
            slots.current = if kind <= QUEUE_SAMPLE && kind != BARRIER { kind } else { COMMON };
            let read = match slots.current_mut() {
                Record::Call(call) if kind == CALL => {
                    host::read_call(&mut self.calls, shared, call)
                }
                Record::Dispatch(dispatch) if kind == DISPATCH => {
                    queue::read_dispatch(&mut self.dispatches, shared, dispatch)
                }
                Record::QueueSample(sample) if kind == QUEUE_SAMPLE => {
                    queue::read_sample(&mut self.samples).map(|read| *sample = read)
                }
                slot => match self.other(kind, shared) {
                    Some(read) => read.map(|read| *slot = read),
                    None => continue,
                },
            };
            match read {
                Some(()) => return Some(tag & BEGUN != 0),
                None => self.unreadable += 1,
            }
        }
    }

    /// Gives `None` for a kind that we do not know, and else the record if it is readable.
    #[inline(never)]
    fn other(&mut self, kind: u8, shared: &SharedReader) -> Option<Option<Record>> {
        Some(match kind {
            BARRIER => queue::read_barrier(&mut self.barriers).map(Record::Barrier),
            MARKER => host::read_marker(&mut self.markers, shared).map(Record::Marker),
            COPY => memory::read_copy(&mut self.copies).map(Record::Copy),
            MEMORY => memory::read_memory(&mut self.memory).map(Record::Memory),
            COMMON => {
                let json = self.json.blob().filter(|json| json.len() <= MAX_JSON_BYTES);
                let json = json.unwrap_or_default();
                match serde_json::from_slice(json) {
                    Err(error) if is_unknown_kind(json, &error) => return None,
                    parsed => parsed.ok(),
                }
            }
            _ => return None,
        })
    }
}

/// Where records are decoded: one place for each of the most frequent kinds, and one for the rest.
pub struct Slots {
    records: [Record; QUEUE_SAMPLE as usize + 1],
    current: u8,
}

impl Slots {
    pub fn new() -> Self {
        let records = std::array::from_fn(|kind| match kind as u8 {
            CALL => Record::Call(Call::default()),
            DISPATCH => Record::Dispatch(Default::default()),
            _ => Record::QueueSample(Default::default()),
        });
        Self { records, current: COMMON }
    }

    #[inline(always)]
    pub fn current_mut(&mut self) -> &mut Record {
        &mut self.records[usize::from(self.current)]
    }

    pub fn put(&mut self, record: Record) {
        self.current = COMMON;
        *self.current_mut() = record;
    }

    /// The current record. Its slot keeps its kind.
    #[inline(always)]
    pub fn take(&mut self) -> Record {
        match self.current_mut() {
            Record::Call(call) => Record::Call(Call {
                function: call.function.clone(),
                args: mem::take(&mut call.args),
                ..*call
            }),
            Record::Dispatch(dispatch) => {
                Record::Dispatch(Dispatch { kernel: dispatch.kernel.take(), ..*dispatch })
            }
            other => mem::replace(other, Record::QueueSample(Default::default())),
        }
    }
}

#[cold]
fn is_unknown_kind(json: &[u8], error: &serde_json::Error) -> bool {
    let says = |kind| error.to_string().starts_with(&format!("unknown variant `{kind}`"));
    kind_of(json).is_some_and(says)
}
