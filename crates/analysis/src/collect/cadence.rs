//! How regularly a kernel is launched, from which the timeline finds the steps.

/// Fewer repeats than this may be chance, or the layers of one pass.
pub const MIN_STEPS: u64 = 5;

/// How a kernel recurs among the dispatches of its queue.
#[derive(Default)]
pub struct Cadence {
    pub count: u64,
    pub first: u64,
    last: u64,
    distance: u64,
    /// The sum of the distances that were about the same as the one before.
    regular: u64,
    correlation: Option<u64>,
    /// How often one call, such as a graph's launch, gave it twice running.
    same_call: u64,
}

impl Cadence {
    #[inline]
    pub fn saw(&mut self, ordinal: u64, correlation: Option<u64>) {
        if self.count == 0 {
            (self.first, self.last) = (ordinal, ordinal);
        }
        let distance = ordinal - self.last;
        if self.count == 1 || distance.abs_diff(self.distance) <= distance / 8 {
            self.regular += distance;
        }
        self.same_call += u64::from(correlation.is_some() && correlation == self.correlation);
        (self.last, self.distance, self.correlation) = (ordinal, distance, correlation);
        self.count += 1;
    }

    pub fn is_periodic(&self, dispatches: u64) -> bool {
        self.count >= MIN_STEPS
            && self.regular * 10 >= (self.last - self.first) * 7
            && self.same_call * 3 < self.count
            && (self.last - self.first) * 2 >= dispatches
    }
}
