//! Whether packets are passed as their kernels end, or while they run.

use serde::{Deserialize, Serialize};

/// When a kernel ran.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Times {
    pub start_ns: u64,
    pub end_ns: u64,
}

/// The polls on either side of the moment at which a packet was passed. They are far apart
/// if the thread was preempted.
#[derive(Clone, Copy, Default)]
pub struct Passing {
    /// Before the last poll that found it still in the queue.
    pub last_behind_ns: u64,
    /// After the first poll that did not.
    pub first_past_ns: Option<u64>,
}

/// Kernels that still headed the queue in their last quarter, or had been passed before it.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Passings {
    pub waited: usize,
    pub early: usize,
}

impl Passings {
    /// Counts a kernel only if the polls prove one or the other.
    pub fn add(&mut self, passing: Passing, Times { start_ns, end_ns }: Times) {
        // The margin is far more than the error of the runtime's clock.
        let last_quarter_ns = end_ns - end_ns.saturating_sub(start_ns) / 4;
        if passing.first_past_ns.is_some_and(|past_ns| past_ns < last_quarter_ns) {
            self.early += 1;
        } else if passing.last_behind_ns >= last_quarter_ns {
            self.waited += 1;
        }
    }

    pub fn total(self) -> usize {
        self.waited + self.early
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn looks_that_miss_the_last_quarter_prove_nothing() {
        let count = |last_behind_ns, past_ns| {
            let mut passings = Passings::default();
            passings.add(
                Passing { last_behind_ns, first_past_ns: Some(past_ns) },
                Times { start_ns: 100, end_ns: 200 },
            );
            (passings.waited, passings.early)
        };
        assert_eq!(count(190, 210), (1, 0));
        assert_eq!(count(90, 110), (0, 1));
        assert_eq!(count(90, 210), (0, 0));
    }
}
