//! A union of spans of time.

use std::ops::Range;

/// Spans that do not touch, in order.
#[derive(Default)]
pub struct Spans(Vec<Range<u64>>);

impl Spans {
    /// Adds a span, and returns how much of it was not covered before.
    pub fn cover(&mut self, Range { start, end }: Range<u64>) -> u64 {
        let first = self.0.partition_point(|span| span.end < start);
        let last = self.0.partition_point(|span| span.start <= end).max(first);
        let touched = &self.0[first..last];
        let start = touched.first().map_or(start, |span| span.start.min(start));
        let end = touched.last().map_or(end, |span| span.end.max(end));
        let known: u64 = touched.iter().map(|span| span.end - span.start).sum();
        self.0.splice(first..last, std::iter::once(start..end));
        end - start - known
    }

    pub fn keep_last(&mut self, most: usize) {
        self.0.drain(..self.0.len().saturating_sub(most));
    }
}
