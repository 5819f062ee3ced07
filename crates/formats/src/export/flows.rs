//! Arrows from each call to the work that it caused.
//!
//! A call is written before its work, with an id for each arrow, so the work must be counted first.
//! It may come any time later, hence a sort by correlation and not a table of recent calls.

use std::{io, ops::Range};

use hsatrace_trace::Record;
use rustc_hash::FxHashMap;

use super::slice::Work;
use crate::spill::{Key, Pack, Sorted, Sorter};

const MEMORY_BYTES: usize = 12 << 20;
/// Calls whose work has yet to start. Queues hold far fewer; beyond this, calls get no arrows.
const MAX_AWAITED: usize = 500_000;

/// The calls and the work, by group and correlation, and then as the timeline orders them.
pub(super) struct Links(Sorter);

impl Default for Links {
    fn default() -> Self {
        Self(Sorter::new(MEMORY_BYTES))
    }
}

/// The call that some work is drawn as coming from. Barriers are the runtime's own, and get none.
fn cause(record: &Record) -> Option<u64> {
    Work::of(record).filter(|_| !matches!(record, Record::Barrier(_)))?.correlation
}

impl Links {
    /// `key` is the record's place on the timeline, which for a call ends in its correlation.
    pub fn add(&mut self, [group, start, end, _]: Key, record: &Record) -> io::Result<()> {
        let (correlation, is_call) = match (record, cause(record)) {
            (Record::Call(call), _) => (call.correlation, true),
            (_, Some(correlation)) => (correlation, false),
            _ => return Ok(()),
        };
        self.0.push([group, correlation, start, end], |out| is_call.pack(out))
    }

    pub fn join(self) -> io::Result<Flows> {
        let (mut links, mut counts) = (self.0.finish()?, Sorter::new(MEMORY_BYTES));
        while let Some(([group, correlation, start, end], is_call)) = links.next::<bool>()? {
            // Work that seems to start before its call is passed over: no arrow points backwards.
            let mut count = 0u64;
            while is_call && links.peek().is_some_and(|next| next[..2] == [group, correlation]) {
                let next = links.next::<bool>()?;
                count +=
                    u64::from(next.is_some_and(|(key, call)| !call && key[2..] > [start, end][..]));
            }
            if count > 0 {
                counts.push([group, start, end, correlation], |out| count.pack(out))?;
            }
        }
        Ok(Flows { counts: counts.finish()?, awaited: FxHashMap::default(), next_id: 1 })
    }
}

pub(super) struct Flows {
    /// How much work each call has, in the timeline's order.
    counts: Sorted,
    /// The ids that are still to be given to work, by group and correlation.
    awaited: FxHashMap<(u64, u64), Range<u64>>,
    next_id: u64,
}

impl Flows {
    /// The ids of a record's arrows. Records must come in the timeline's order.
    pub fn of(&mut self, key: Key, record: &Record) -> io::Result<Range<u64>> {
        if let Record::Call(call) = record
            && let Some(count) = self.counts.find::<u64>(key)?
            && self.awaited.len() < MAX_AWAITED
        {
            let ids = self.next_id..self.next_id + count;
            self.next_id = ids.end;
            self.awaited.insert((key[0], call.correlation), ids.clone());
            return Ok(ids);
        }
        let Some(call) = cause(record).map(|cause| (key[0], cause)) else { return Ok(0..0) };
        let Some(ids) = self.awaited.get_mut(&call) else { return Ok(0..0) };
        let id = ids.start;
        ids.start += 1;
        if ids.is_empty() {
            self.awaited.remove(&call);
        }
        Ok(id..id + 1)
    }
}
