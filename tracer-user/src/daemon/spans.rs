//! A union of spans of time.

/// They are apart, and in order.
#[derive(Default)]
pub struct Spans(Vec<(u64, u64)>);

impl Spans {
    /// Gives how much of it was not covered before.
    pub fn cover(&mut self, start: u64, end: u64) -> u64 {
        let first = self.0.partition_point(|span| span.1 < start);
        let last = self.0.partition_point(|span| span.0 <= end).max(first);
        let touched = &self.0[first..last];
        let joined = touched.iter().fold((start, end), |all, s| (all.0.min(s.0), all.1.max(s.1)));
        let known: u64 = touched.iter().map(|span| span.1 - span.0).sum();
        self.0.splice(first..last, [joined]);
        joined.1 - joined.0 - known
    }

    pub fn keep_last(&mut self, most: usize) {
        self.0.drain(..self.0.len().saturating_sub(most));
    }
}
