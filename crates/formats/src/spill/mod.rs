//! Putting more values in order than memory holds, through a temporary file.

mod pack;
mod records;
mod sorter;

pub(crate) use pack::{Pack, pack_fields, pack_variants, put_varint};
pub(crate) use records::{RecordSorter, SortedRecords};
pub(crate) use sorter::{Key, Sorted, Sorter};
