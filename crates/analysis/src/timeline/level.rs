//! A pool's memory over time.

/// How many points all of a file's pools get between them, and one pool at most.
const ALL_POINTS: u64 = 1 << 18;
const MAX_POINTS: u64 = 200;

/// Bytes held, against what was held when the trace began.
#[derive(Clone, Default)]
pub struct Level {
    pub bytes: i64,
    pub peak: i64,
    /// The last change of each slice of time, and the level after it.
    pub points: Vec<(u64, i64)>,
    slice_ns: u64,
}

impl Level {
    pub fn new(duration_ns: u64, pools: usize) -> Self {
        let points = (ALL_POINTS / pools.max(1) as u64).min(MAX_POINTS);
        Self { slice_ns: duration_ns / points + 1, ..Self::default() }
    }

    /// `time` counts from the trace's start.
    pub fn set(&mut self, time: u64, bytes: i64) {
        (self.bytes, self.peak) = (bytes, self.peak.max(bytes));
        self.points.pop_if(|last| last.0 / self.slice_ns == time / self.slice_ns);
        self.points.push((time, bytes));
    }
}
