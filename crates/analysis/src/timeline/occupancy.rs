//! How a GPU's time divides into compute, exposed communication and gaps, by what filled them.

use super::periods::Periods;
use crate::{Basis, tally::Tally};

/// A gap this long is a stall of the host, not the cost of a launch.
const STALL_NS: u64 = 1_000_000;
/// A gap this long is a long one.
pub const LONG_NS: u64 = 10_000_000;
/// Samples tell a stall from a queue that is often empty only if it outlasts this many of them.
const STALL_SAMPLES: f64 = 2.5;
const LISTED: usize = 3;

/// What a GPU is at. Where several overlap, the time goes to the first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Activity {
    Compute,
    Communication,
    Copy,
    /// Work has been queued, and does not start.
    Waiting,
}

/// Gaps of one class.
#[derive(Clone, Copy, Default)]
pub struct GapSum {
    pub count: u64,
    pub ns: f64,
}

impl GapSum {
    fn add(&mut self, ns: f64) {
        self.count += u64::from(ns > 0.0);
        self.ns += ns;
    }
}

#[derive(Clone, Copy, Default)]
pub struct Shares {
    pub span_ns: f64,
    /// For each [`Activity`], the union of it and those before it.
    unions: [f64; 4],
    pub dispatches: u64,
    /// Times when the GPU had nothing to do: between launches, stalls, and long stalls.
    pub brief: GapSum,
    pub stalls: GapSum,
    pub long: GapSum,
    /// Time in which the tracer was too late to tell.
    unsampled_ns: f64,
}

impl Shares {
    pub fn busy_ns(&self) -> f64 {
        self.unions[Activity::Communication as usize]
    }

    /// The time in which this went on, and nothing that comes before it.
    pub fn only(&self, activity: Activity) -> f64 {
        let before = (activity as usize).checked_sub(1).map_or(0.0, |place| self.unions[place]);
        (self.unions[activity as usize] - before).max(0.0)
    }

    pub fn exposed_ns(&self) -> f64 {
        self.only(Activity::Communication)
    }

    pub fn stalled_ns(&self) -> f64 {
        self.stalls.ns + self.long.ns
    }

    /// All the time in which the GPU waited for the host.
    pub fn starved_ns(&self) -> f64 {
        self.brief.ns + self.stalled_ns()
    }

    /// Takes the unsampled time to have been like the rest of that in which work was moving.
    fn finish(&mut self, span_ns: f64) {
        let moving_ns = span_ns - self.stalled_ns();
        let scale = moving_ns / (moving_ns - self.unsampled_ns);
        if self.unsampled_ns > 0.0 && scale.is_finite() && scale > 1.0 {
            self.unions = self.unions.map(|ns| (ns * scale).min(span_ns));
            self.brief.ns *= scale;
        }
        self.span_ns = span_ns.max(0.0);
    }
}

/// What the host was in during a gap: a function, and a marker's row.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Blame {
    pub function: Option<u32>,
    pub marker: Option<u32>,
}

#[derive(Clone, Copy, Default)]
pub struct Gap {
    pub start: u64,
    pub ns: u64,
    pub blame: Blame,
    /// The frame that the host spent most of it in.
    pub line: Option<u32>,
}

/// The longest interval of an [`Activity`] that began with nothing before it under way.
#[derive(Clone, Copy, Default)]
pub struct Longest {
    pub gap: Gap,
    /// The kernel that waited.
    pub kernel: Option<usize>,
}

/// Takes intervals in order of their starts, and sums their unions.
#[derive(Clone, Default)]
pub struct Occupancy {
    pub basis: Option<Basis>,
    pub whole: Shares,
    pub steady: Shares,
    /// The longest stalls, and the longest gap between two launches.
    pub longest: Vec<Gap>,
    pub longest_brief: Gap,
    pub longest_copy: Longest,
    pub longest_wait: Longest,
    /// The long gaps between kernels, whatever filled them, and the longest.
    pub idle: GapSum,
    pub longest_idle_ns: u64,
    /// Whether the trace shows when work was queued.
    pub knows_queues: bool,
    /// From the first kernel to the last.
    pub extent: Option<(u64, u64)>,
    pub stall_ns: u64,
    /// How far each union has got, and any work at all.
    until: [u64; 4],
    worked_until: u64,
    /// The watched parts of gaps that run into blind time. Nothing says where the work began.
    doubtful_ns: f64,
}

impl Occupancy {
    pub fn new(tally: &Tally) -> Self {
        let (basis, period) = (tally.basis(), tally.period_ns());
        let knows_queues = basis == Some(Basis::Sampled);
        let stall_ns = STALL_NS.max(if knows_queues { (STALL_SAMPLES * period) as u64 } else { 0 });
        Self { basis, stall_ns, knows_queues, ..Self::default() }
    }

    /// The steady steps if there are any, and else the whole.
    pub fn usual(&self) -> &Shares {
        if self.steady.span_ns > 0.0 { &self.steady } else { &self.whole }
    }

    /// A kernel held the GPU for this time, which may be an instant.
    #[inline]
    pub fn kernel(&mut self, (start, end): (u64, u64), periods: &Periods) {
        let (_, until) = self.extent.get_or_insert((start, start));
        let last = std::mem::replace(until, end.max(*until));
        if start.saturating_sub(last) >= LONG_NS && !periods.blind.touches(last, start) {
            self.idle.add((start - last) as f64);
            self.longest_idle_ns = self.longest_idle_ns.max(start - last);
        }
    }

    /// Gives the part of the time that nothing before the activity covers so far.
    #[inline]
    pub fn cover(
        &mut self,
        activity: Activity,
        (start, end): (u64, u64),
        periods: &Periods,
    ) -> Gap {
        let own = start.max(self.until[activity as usize]).min(end);
        let (mut from, mut parts) = (end, (0.0, 0.0));
        for place in activity as usize..self.until.len() {
            let uncovered = start.max(self.until[place]).min(end);
            if uncovered != from {
                (from, parts) = (uncovered, periods.parts((uncovered, end)));
            }
            self.whole.unions[place] += parts.0;
            self.steady.unions[place] += parts.1;
            self.until[place] = self.until[place].max(end);
        }
        Gap { start: own, ns: end - own, ..Gap::default() }
    }

    /// No kernel ran for this, as far as is known yet.
    pub fn fill(
        &mut self,
        activity: Activity,
        time: (u64, u64),
        cause: Longest,
        periods: &Periods,
    ) {
        let gap = Gap { blame: cause.gap.blame, ..self.cover(activity, time, periods) };
        let longest = if activity == Activity::Copy {
            &mut self.longest_copy
        } else {
            &mut self.longest_wait
        };
        if gap.ns > longest.gap.ns && periods.usual((gap.start, gap.start + gap.ns)) > 0.0 {
            *longest = Longest { gap, ..cause };
        }
    }

    /// A queue moved on unseen.
    pub fn skip(&mut self, (start, end): (u64, u64), periods: &Periods) {
        let busy_until = self.until[Activity::Communication as usize];
        let (whole, steady) = periods.parts((start.max(busy_until).min(end), end));
        self.whole.unsampled_ns += whole;
        self.steady.unsampled_ns += steady;
        self.until = self.until.map(|until| until.max(end));
    }

    /// Whether work that begins at this time ends a stall, unless the gap is not counted.
    #[inline]
    pub fn ends_stall(&self, time: u64, periods: &Periods) -> Option<bool> {
        let start = self.worked_until;
        (start > 0 && !periods.blind.touches(start, time.max(start)))
            .then(|| time.saturating_sub(start) >= self.stall_ns)
    }

    /// There was work in hand. Returns the gap that it ends.
    #[inline]
    pub fn work(&mut self, time: (u64, u64), periods: &Periods) -> Option<(u64, u64)> {
        let (start, end) = (self.worked_until, time.0);
        self.worked_until = start.max(time.1);
        if start == 0 || end <= start || self.basis.is_none() {
            return None;
        }
        if periods.blind.touches(start, end) {
            self.doubtful_ns += periods.parts((start, end)).0;
            return None;
        }
        Some((start, end))
    }

    /// The GPU had nothing to do.
    #[inline]
    pub fn starve(&mut self, gap: Gap, periods: &Periods) {
        let in_steps = periods.steady.overlap(gap.start, gap.start + gap.ns);
        for (shares, part) in [(&mut self.whole, gap.ns), (&mut self.steady, in_steps)] {
            let class = match gap.ns {
                ns if ns < self.stall_ns => &mut shares.brief,
                ..LONG_NS => &mut shares.stalls,
                _ => &mut shares.long,
            };
            class.add(part as f64);
        }
        if gap.ns >= self.stall_ns {
            self.longest.insert(self.longest.partition_point(|other| other.ns >= gap.ns), gap);
            self.longest.truncate(LISTED);
        } else if gap.ns > self.longest_brief.ns && periods.is_usual(gap.start) {
            self.longest_brief = gap;
        }
    }

    /// `span` is the time from the first kernel to the last, or that which was asked for.
    pub fn finish(&mut self, span: (u64, u64), periods: &Periods) {
        let (whole, steady) = periods.parts(span);
        self.whole.finish(whole - self.doubtful_ns);
        self.steady.finish(steady);
    }
}
