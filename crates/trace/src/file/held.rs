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
    /// Whether the record is held back, rather than given now. It replaces any that it finishes.
    #[inline(always)]
    pub fn holds(&mut self, record: &Record, begun: bool) -> bool {
        let is_open = begun || is_unfinished(record);
        (is_open || !self.records.is_empty()) && self.update(record, begun, is_open)
    }

    fn update(&mut self, record: &Record, begun: bool, is_open: bool) -> bool {
        let Some(operation) = record.operation() else { return begun };
        let replaced = self.records.remove(&operation);
        self.bytes -= replaced.as_ref().map_or(0, |(_, old)| size(old));
        if !is_open || self.bytes >= MAX_BYTES {
            self.overflowed |= begun;
            return begun;
        }
        self.arrivals += 1;
        self.bytes += size(record);
        let place = replaced.map_or(self.arrivals, |(place, _)| place);
        self.records.insert(operation, (place, record.clone().into()));
        true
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
