//! How a GPU's time divides into compute, exposed communication and gaps.

use crate::{Basis, tally::Tally, windows::Windows};

/// A gap this long is a stall of the host, not the cost of a launch.
const STALL_NS: u64 = 1_000_000;
/// A gap this long is a long one.
pub const LONG_NS: u64 = 10_000_000;
/// Samples tell a stall from a queue that is often empty only if it outlasts this many of them.
const STALL_SAMPLES: f64 = 2.5;
/// From this length on, a gap is charged to what the host was in.
const BLAMED_NS: u64 = 500_000;
const LISTED: usize = 3;

/// Gaps of one class.
#[derive(Clone, Copy, Default)]
pub struct GapSum {
    pub count: u64,
    pub ns: f64,
}

#[derive(Clone, Copy, Default)]
pub struct Shares {
    pub span_ns: f64,
    pub busy_ns: f64,
    pub compute_ns: f64,
    pub dispatches: u64,
    /// Times when the GPU waited for the host: between launches, stalls, and long stalls.
    pub brief: GapSum,
    pub stalls: GapSum,
    pub long: GapSum,
}

impl Shares {
    pub fn exposed_ns(&self) -> f64 {
        (self.busy_ns - self.compute_ns).max(0.0)
    }

    pub fn stalled_ns(&self) -> f64 {
        self.stalls.ns + self.long.ns
    }
}

/// What the host was in during a gap: a function, and a marker's row.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Blame {
    pub function: Option<u32>,
    pub marker: Option<u32>,
}

#[derive(Clone, Copy)]
pub struct Gap {
    pub start: u64,
    pub ns: u64,
    pub blame: Blame,
}

/// Takes intervals in order of their starts, and sums their union.
#[derive(Clone, Default)]
pub struct Occupancy {
    pub basis: Option<Basis>,
    pub whole: Shares,
    pub steady: Shares,
    pub longest: Vec<Gap>,
    /// From the first work to the last.
    pub extent: Option<(u64, u64)>,
    /// Time in which measured kernels may have been lost.
    pub blind_ns: f64,
    pub stall_ns: u64,
    busy_until: u64,
    compute_until: u64,
}

/// The times that matter to a process.
#[derive(Default)]
pub struct Periods {
    pub steady: Windows,
    pub blind: Windows,
}

impl Occupancy {
    pub fn new(tally: &Tally) -> Self {
        let basis = tally.basis();
        let period = if tally.samples > 0.0 { tally.sampled_ns / tally.samples } else { 1e6 };
        let resolved = if basis == Some(Basis::Sampled) { STALL_SAMPLES * period } else { 0.0 };
        Self { basis, stall_ns: STALL_NS.max(resolved as u64), ..Self::default() }
    }

    /// The steady steps if there are any, and else the whole.
    pub fn usual(&self) -> &Shares {
        if self.steady.span_ns > 0.0 { &self.steady } else { &self.whole }
    }

    /// A kernel ran.
    #[inline]
    pub fn run(&mut self, (start, end): (u64, u64), communication: bool, steady: &Windows) {
        let cover = |until: &mut u64, whole: &mut f64, in_steps: &mut f64| {
            let start = start.max(*until);
            if end > start {
                *whole += (end - start) as f64;
                *in_steps += steady.overlap(start, end) as f64;
                *until = end;
            }
        };
        cover(&mut self.busy_until, &mut self.whole.busy_ns, &mut self.steady.busy_ns);
        if !communication {
            cover(&mut self.compute_until, &mut self.whole.compute_ns, &mut self.steady.compute_ns);
        }
    }

    /// There was work in hand, which the host gave at `given`. Returns a gap to charge.
    #[inline]
    pub fn work(&mut self, time: (u64, u64), given: u64, periods: &Periods) -> Option<(u64, u64)> {
        let (_, until) = self.extent.get_or_insert(time);
        let (start, end) = (*until, time.0);
        *until = start.max(time.1);
        // Work that was given before the gap began was held up by something other than the host.
        if end <= start || self.basis.is_none() || given <= start {
            return None;
        }
        let ns = end - start;
        if periods.blind.overlap(start, end) > 0 {
            self.blind_ns += if self.basis == Some(Basis::Measured) { ns as f64 } else { 0.0 };
            return None;
        }
        let in_steps = periods.steady.overlap(start, end);
        for (shares, part) in [(&mut self.whole, ns), (&mut self.steady, in_steps)] {
            let class = match ns {
                _ if ns < self.stall_ns => &mut shares.brief,
                ..LONG_NS => &mut shares.stalls,
                _ => &mut shares.long,
            };
            class.count += u64::from(part > 0);
            class.ns += part as f64;
        }
        (ns >= BLAMED_NS).then_some((start, end))
    }

    pub fn list(&mut self, gap: Gap) {
        if gap.ns < self.stall_ns {
            return;
        }
        self.longest.insert(self.longest.partition_point(|other| other.ns >= gap.ns), gap);
        self.longest.truncate(LISTED);
    }
}
