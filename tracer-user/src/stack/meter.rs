//! Bounds the work that one thread's stack may take, by what is read for it.

use std::{cell::Cell, time::Instant};

use crate::process::Memory;

/// Enough to read the deepest stack several times over.
const MAX_COST: usize = 1 << 24;
/// A read costs one, and one more for each this many bytes.
const BYTES_PER_COST: usize = 16;
/// The clock is read once for each this much.
const COST_PER_LOOK: usize = 256;

pub(super) struct Meter {
    left: Cell<usize>,
    /// When all reading of the process stops.
    end: Instant,
}

impl Meter {
    pub fn until(end: Instant) -> Self {
        Self { left: Cell::new(if Instant::now() < end { MAX_COST } else { 0 }), end }
    }

    pub fn is_spent(&self) -> bool {
        self.left.get() == 0
    }

    /// The same memory, of which every read fails once the meter is spent.
    pub fn on<M: Memory>(&self, memory: M) -> Metered<'_, M> {
        Metered(self, memory)
    }
}

pub(super) struct Metered<'a, M>(&'a Meter, M);

impl<M: Memory> Memory for Metered<'_, M> {
    fn read_into(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        let Self(meter, memory) = self;
        let before = meter.left.get();
        let left = before.saturating_sub(1 + buffer.len() / BYTES_PER_COST);
        let is_late = left / COST_PER_LOOK != before / COST_PER_LOOK && Instant::now() >= meter.end;
        meter.left.set(if is_late { 0 } else { left });
        if meter.is_spent() { None } else { memory.read_into(address, buffer) }
    }
}
