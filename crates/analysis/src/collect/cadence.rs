//! How regularly kernels are launched, from which the timeline finds the steps. It covers the whole
//! trace, since a selected part may lie within one step.

/// Fewer repeats than this may be chance, or the layers of one pass.
pub const MIN_STEPS: u64 = 5;

/// How a kernel recurs among the dispatches of its queue.
#[derive(Default)]
pub struct Cadence {
    pub count: u64,
    /// The places of its first and last dispatch among those of its queue.
    pub first: u64,
    pub last: u64,
    /// Their times.
    pub first_ns: u64,
    pub last_ns: u64,
    distance: u64,
    /// The sum of the distances that were about the same as the one before.
    regular: u64,
    correlation: Option<u64>,
    /// How often one call, such as a graph's launch, gave it twice running.
    same_call: u64,
}

impl Cadence {
    #[inline]
    pub fn saw(&mut self, ordinal: u64, time_ns: u64, correlation: Option<u64>) {
        if self.count == 0 {
            (self.first, self.last, self.first_ns) = (ordinal, ordinal, time_ns);
        }
        let distance = ordinal - self.last;
        if self.count == 1 || distance.abs_diff(self.distance) <= distance / 8 {
            self.regular += distance;
        }
        self.same_call += u64::from(correlation.is_some() && correlation == self.correlation);
        (self.last, self.distance, self.correlation) = (ordinal, distance, correlation);
        (self.count, self.last_ns) = (self.count + 1, time_ns);
    }

    /// Whether it comes at even distances, through at least half of its queue's dispatches.
    pub fn is_even(&self, dispatches: u64) -> bool {
        self.regular * 10 >= (self.last - self.first) * 7
            && self.same_call * 3 < self.count
            && (self.last - self.first) * 2 >= dispatches
    }
}

/// One turn of a sequence that repeats exactly, apart from how it starts and ends.
pub fn strict_period(sequence: &[u32]) -> Option<&[u32]> {
    let middle = &sequence[sequence.len() / 4..sequence.len() - sequence.len() / 8];
    // For each prefix, the length of the longest shorter one that is also its suffix.
    let mut borders = vec![0; middle.len()];
    for place in 1..middle.len() {
        let mut border = borders[place - 1];
        while border > 0 && middle[place] != middle[border] {
            border = borders[border - 1];
        }
        borders[place] = border + usize::from(middle[place] == middle[border]);
    }
    let period = middle.len() - borders.last()?;
    (period * MIN_STEPS as usize <= sequence.len()).then(|| &middle[..period])
}

#[cfg(test)]
mod tests {
    use hsatrace_trace::testing::cases;

    use super::*;

    #[test]
    fn property_a_loop_has_its_period_whatever_comes_around_it() {
        for seed in cases(100) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut turn: Vec<_> = (0..rng.usize(1..40)).map(|_| rng.u32(..3)).collect();
            turn.extend([7, 7]);
            let mut sequence = [&[8, 9][..], &turn.repeat(rng.usize(8..30)), &[9]].concat();
            assert_eq!(strict_period(&sequence).map(<[_]>::len), Some(turn.len()), "seed {seed}");
            sequence.insert(sequence.len() / 2, 9);
            assert_eq!(strict_period(&sequence), None, "seed {seed}");
        }
    }
}
