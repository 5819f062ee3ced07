//! ROCr numbers a process's queues in order, so a gap in the ids is a queue that was missed.

use std::collections::VecDeque;

use hsatrace_trace::{Loss, Owner, Record, gaps::LossKind};

/// How long a search may take to find a queue that is still there.
const SEARCH_NS: u64 = 2_000_000_000;
/// A search that was under way can still report a queue that has just ended.
const MAX_ENDED: usize = 1024;

#[derive(Default)]
pub struct QueueIds {
    /// Ids from this on are of queues that were made since we began to watch.
    pub first_new: u64,
    pub next: u64,
    /// How many of those were followed, or have been reported as missed.
    accounted: u64,
    gap_since_ns: Option<u64>,
    ended: VecDeque<u64>,
}

impl QueueIds {
    pub fn note(&mut self, id: u64) {
        self.next = self.next.max(id + 1);
        self.accounted += u64::from(id >= self.first_new);
    }

    pub fn note_ended(&mut self, id: u64) {
        if self.ended.len() == MAX_ENDED {
            self.ended.pop_front();
        }
        self.ended.push_back(id);
    }

    pub fn has_ended(&self, id: u64) -> bool {
        self.ended.contains(&id)
    }

    pub fn missed(&mut self, owner: Owner, now_ns: u64, is_last: bool) -> Option<Record> {
        let missed = self.next.saturating_sub(self.first_new).saturating_sub(self.accounted);
        let since_ns = self.gap_since_ns.take().filter(|_| missed > 0);
        if missed == 0
            || !is_last
                && now_ns - *self.gap_since_ns.insert(since_ns.unwrap_or(now_ns)) < SEARCH_NS
        {
            return None;
        }
        (self.accounted, self.gap_since_ns) = (self.accounted + missed, None);
        let queues = hsatrace_trace::text::counted(missed, "queue", "queues");
        let cause = format!("{queues} ended before a search could find them");
        let loss = LossKind::Dispatch.because(cause);
        Some(Record::Loss(Loss { owner: Some(owner), end_ns: Some(now_ns), ..loss }))
    }
}
