//! What a chunk's body holds: records in order, each in the table of its kind or else as JSON.

use serde::Deserialize;

/// The most records in a chunk.
pub const MAX_RECORDS: usize = 1 << 16;
/// The most JSON in one record, function or kernel.
pub const MAX_JSON_BYTES: usize = 4 << 20;
/// A chunk is also full once it has this much of what has no fixed length.
pub const FULL_BYTES: usize = 4 << 20;

/// The kind of the columns that belong to no table, and of the records that are JSON.
pub const COMMON: u8 = 0;
pub const CALL: u8 = 1;
pub const DISPATCH: u8 = 2;
pub const BARRIER: u8 = 3;
pub const QUEUE_SAMPLE: u8 = 4;
pub const MARKER: u8 = 5;
pub const COPY: u8 = 6;
pub const MEMORY: u8 = 7;
/// Added to a record's kind if it is a [`Record::Begun`].
pub const BEGUN: u8 = 0x80;

pub const ORDER: u8 = 0;
pub const JSON: u8 = 1;

pub fn kind_of(json: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct Kind {
        kind: String,
    }
    serde_json::from_slice::<Kind>(json).ok().map(|record| record.kind)
}
