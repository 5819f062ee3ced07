//! Operations that have begun and not ended, which a reader keeps until the file's end.

use rustc_hash::FxHashMap;

use crate::{Call, Marker, Operation, Record, State, Value};

/// About the most memory that is held.
const MAX_BYTES: usize = 48 << 20;

#[derive(Default)]
pub struct Held {
    /// Each with its place in the file.
    records: FxHashMap<Operation, (u64, Box<Record>)>,
    arrivals: u64,
    bytes: usize,
    /// Whether there was ever no room for an operation that had begun.
    pub overflowed: bool,
}

impl Held {
    /// Whether [`Self::filter`] may do anything but give this record back.
    #[inline(always)]
    pub fn concerns(&self, record: &Record) -> bool {
        !self.records.is_empty() || matches!(record, Record::Begun(_)) || is_unfinished(record)
    }

    /// Gives the record back, unless it belongs at the end.
    pub fn filter(&mut self, record: Record) -> Option<Record> {
        let Some(operation) = record.operation() else {
            return (!matches!(record, Record::Begun(_))).then_some(record);
        };
        let replaced = self.records.remove(&operation);
        self.bytes -= replaced.as_ref().map_or(0, |(_, old)| size(old));
        let has_room = self.bytes < MAX_BYTES;
        let record = match record {
            Record::Begun(record) if has_room => record,
            Record::Begun(_) => {
                self.overflowed = true;
                return None;
            }
            record if has_room && is_unfinished(&record) => Box::new(record),
            record => return Some(record),
        };
        self.arrivals += 1;
        self.bytes += size(&record);
        self.records.insert(operation, (replaced.map_or(self.arrivals, |old| old.0), record));
        None
    }

    /// What never ended, in the order in which it began.
    pub fn drain(&mut self) -> impl Iterator<Item = Record> + use<> {
        let mut records: Vec<_> = std::mem::take(&mut self.records).into_values().collect();
        records.sort_unstable_by_key(|(arrival, _)| *arrival);
        self.bytes = 0;
        records.into_iter().map(|(_, mut record)| {
            if let Record::Call(Call { state, .. }) | Record::Marker(Marker { state, .. }) =
                &mut *record
                && *state == State::Complete
            {
                *state = State::Unfinished;
            }
            *record
        })
    }
}

#[inline(always)]
fn is_unfinished(record: &Record) -> bool {
    matches!(
        record,
        Record::Call(Call { state: State::Unfinished, .. })
            | Record::Marker(Marker { state: State::Unfinished, .. })
    )
}

/// Counts shared text in full, since a record may be the last to hold it.
fn size(record: &Record) -> usize {
    let arg = |arg: &Value| size_of::<Value>() + if let Value::Text(t) = arg { t.len() } else { 0 };
    let text = match record {
        Record::Call(r) => r.function.name.len() + r.args.iter().map(arg).sum::<usize>(),
        Record::Marker(r) => r.text.as_ref().map_or(0, |text| text.len()),
        Record::Dispatch(r) => r.kernel.as_ref().map_or(0, |k| k.symbol.len() + k.kernel.len()),
        Record::Barrier(r) => size_of_val(r.waits_on.as_slice()),
        _ => 0,
    };
    size_of::<(Operation, Record)>() + text
}
