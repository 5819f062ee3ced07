//! Time on a GPU, and how it is known. Bounded windows never enter it.

use std::{fmt, iter::Sum, ops::AddAssign};

use serde::Serialize;

/// Where a figure for GPU time comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Basis {
    /// The GPU's own stamps.
    Measured,
    /// Samples of which packet headed each queue.
    Sampled,
}

impl fmt::Display for Basis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A basis must cover this share of the dispatches.
const COVERED: f64 = 0.9;
/// Stamps are preferred while the samples of unstamped dispatches would add at most this share.
const MISSED: f64 = 0.02;

/// Both kinds of evidence for some dispatches.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub dispatches: u64,
    pub measured: u64,
    pub measured_ns: f64,
    /// The sum of each measured duration's square.
    pub measured_squares: f64,
    /// Dispatches on queues that were sampled.
    pub watched: u64,
    pub samples: f64,
    pub sampled_ns: f64,
    /// The part of `sampled_ns` that fell on dispatches without stamps.
    pub unmeasured_ns: f64,
}

impl Tally {
    #[inline]
    pub fn measure(&mut self, ns: u64) {
        self.measured += 1;
        self.measured_ns += ns as f64;
        self.measured_squares += (ns as f64).powi(2);
    }

    pub fn basis(&self) -> Option<Basis> {
        let covers = |count| count as f64 >= COVERED * self.dispatches as f64;
        let missed_little = self.unmeasured_ns <= MISSED * self.measured_ns;
        if self.measured > 0 && covers(self.measured) && missed_little {
            Some(Basis::Measured)
        } else {
            (covers(self.watched) && (self.watched > 0 || self.samples > 0.0))
                .then_some(Basis::Sampled)
        }
    }

    pub fn time_ns(&self, basis: Basis) -> f64 {
        match basis {
            Basis::Measured => self.measured_ns,
            Basis::Sampled => self.sampled_ns,
        }
    }

    /// How much `time_ns` would vary between runs that are alike, as a variance.
    pub fn variance(&self, basis: Basis) -> f64 {
        match basis {
            Basis::Measured => {
                let of_mean = self.measured_ns.powi(2) / self.measured.max(1) as f64;
                (self.measured_squares - of_mean).max(0.0)
            }
            // A count of samples varies by at most its square root, and by one for each dispatch.
            Basis::Sampled => {
                let period_ns = self.sampled_ns / self.samples.max(1.0);
                period_ns.powi(2) * self.samples.min(self.dispatches.max(1) as f64)
            }
        }
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.dispatches += other.dispatches;
        self.measured += other.measured;
        self.measured_ns += other.measured_ns;
        self.measured_squares += other.measured_squares;
        self.watched += other.watched;
        self.samples += other.samples;
        self.sampled_ns += other.sampled_ns;
        self.unmeasured_ns += other.unmeasured_ns;
    }
}

impl Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        let mut sum = Self::default();
        tallies.for_each(|tally| sum += tally);
        sum
    }
}

/// `part` as a percentage of `whole`, if there is any whole.
pub fn percent(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| 100.0 * part / whole)
}

/// The middle value; the greater, if there are two.
pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_unstable_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}
