//! What a GPU has done up to some time, by which ranks are compared.

use std::ops::{Add, Sub};

use super::occupancy::{Activity, Shares};

#[derive(Clone, Copy, Default)]
pub struct Spent {
    pub compute_ns: f64,
    pub communication_ns: f64,
    /// In copies, or with work that did not start.
    pub held_ns: f64,
    pub starved_ns: f64,
    pub dispatches: f64,
}

impl Spent {
    pub(super) fn of(shares: &Shares) -> Self {
        Self {
            compute_ns: shares.only(Activity::Compute),
            communication_ns: shares.exposed_ns(),
            held_ns: shares.only(Activity::Copy) + shares.only(Activity::Waiting),
            starved_ns: shares.starved_ns(),
            dispatches: shares.dispatches as f64,
        }
    }

    fn with(self, other: Self, combine: fn(f64, f64) -> f64) -> Self {
        Self {
            compute_ns: combine(self.compute_ns, other.compute_ns),
            communication_ns: combine(self.communication_ns, other.communication_ns),
            held_ns: combine(self.held_ns, other.held_ns),
            starved_ns: combine(self.starved_ns, other.starved_ns),
            dispatches: combine(self.dispatches, other.dispatches),
        }
    }
}

impl Add for Spent {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.with(other, f64::add)
    }
}

impl Sub for Spent {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.with(other, f64::sub)
    }
}
