//! The relation between one GPU's counter and the host's clock.
//!
//! Each read of the counter lies between two host times. One such bracket may be wide, but the true
//! time is inside every one, so their intersection is narrow.

use std::collections::VecDeque;

/// A refresh reads the counter at least this often, and goes on while its bracket is wide.
const MIN_READS: usize = 4;
const MAX_READS: usize = 32;
/// The first may go on for this long, and so may one that is wide if the last was not.
const LONG_REFRESH_NS: u64 = 30_000_000;
const NARROW_NS: f64 = 16_000.0;
const WIDE_NS: f64 = 2.0 * NARROW_NS;
/// A minute or so of refreshes.
const MAX_ANCHORS: usize = 256;
/// The rate is measured over at least this long, and over at most about this many anchors.
const RATE_SPAN_NS: f64 = 1e9;
const RATE_ANCHORS: usize = 64;
/// How far a prediction may drift in a nanosecond: the tolerance of a crystal.
const DRIFT: f64 = 50e-6;
/// A reading that is off by more than a delay and all that NTP can slew means that the counter
/// was reset, or the machine suspended.
const MAX_DELAY_NS: f64 = 1e6;
const MAX_SLEW: f64 = 2000e-6;

/// A value of the counter, and the host times between which it held.
#[derive(Clone, Copy)]
struct Anchor {
    ticks: u64,
    earliest: f64,
    latest: f64,
}

impl Anchor {
    fn time(self) -> f64 {
        self.earliest.midpoint(self.latest)
    }

    /// What this says of another value of the counter.
    fn moved(self, ticks: u64, tick_ns: f64, drift: f64) -> Self {
        let elapsed = (i128::from(ticks) - i128::from(self.ticks)) as f64 * tick_ns;
        let slack = elapsed.abs() * drift;
        let (earliest, latest) = (self.earliest + elapsed - slack, self.latest + elapsed + slack);
        Self { ticks, earliest, latest }
    }

    /// What this and another anchor say together, unless they disagree.
    fn narrowed(self, other: Self, tick_ns: f64, drift: f64) -> Option<Self> {
        let other = other.moved(self.ticks, tick_ns, drift);
        let (earliest, latest) = (self.earliest.max(other.earliest), self.latest.min(other.latest));
        (earliest <= latest).then_some(Self { earliest, latest, ..self })
    }

    fn width(self) -> f64 {
        self.latest - self.earliest
    }
}

/// One GPU's recent anchors, oldest first. A double keeps them to 8 ns for two years of uptime.
#[derive(Clone)]
pub struct Timeline {
    nominal_tick_ns: f64,
    tick_ns: f64,
    anchors: VecDeque<Anchor>,
    /// Whether the last refresh found no quick read.
    was_wide: bool,
}

impl Timeline {
    pub fn new(tick_ns: f64) -> Self {
        Self { nominal_tick_ns: tick_ns, tick_ns, anchors: VecDeque::new(), was_wide: false }
    }

    /// `read` returns the host's time, the counter, and the host's time again.
    pub fn refresh(&mut self, mut read: impl FnMut() -> Option<(u64, u64, u64)>) {
        let (mut best, mut began_ns) = (None::<Anchor>, None);
        for reads in 1.. {
            let Some((before, ticks, after)) = read() else { break };
            let new =
                Anchor { ticks, earliest: before as f64 - self.tick_ns, latest: after as f64 };
            let new = best.map_or(new, |best| {
                let best = best.moved(ticks, self.tick_ns, DRIFT);
                new.narrowed(best, self.tick_ns, 0.0).unwrap_or(new)
            });
            best = Some(new);
            let is_early = after < *began_ns.get_or_insert(before) + LONG_REFRESH_NS;
            let may_go_on = reads < MAX_READS
                || is_early && (self.anchors.is_empty() || new.width() > WIDE_NS && !self.was_wide);
            if reads >= MIN_READS && new.width() <= NARROW_NS || !may_go_on {
                break;
            }
        }
        if let Some(anchor) = best {
            self.add(anchor);
            self.was_wide = anchor.width() > WIDE_NS;
        }
    }

    fn add(&mut self, mut anchor: Anchor) {
        if let Some(&last) = self.anchors.back() {
            let (earliest, latest) = (last.earliest - MAX_DELAY_NS, last.latest + MAX_DELAY_NS);
            let plausible = Anchor { earliest, latest, ..last };
            if anchor.ticks <= last.ticks
                || anchor.narrowed(plausible, self.tick_ns, MAX_SLEW).is_none()
            {
                *self = Self::new(self.nominal_tick_ns);
            } else {
                // This carries a good reading across a refresh that had only bad ones.
                anchor = anchor.narrowed(last, self.tick_ns, DRIFT).unwrap_or(anchor);
            }
        }
        if self.anchors.len() == MAX_ANCHORS {
            self.anchors.pop_front();
        }
        self.anchors.push_back(anchor);
        let first = self.anchors[self.anchors.len().saturating_sub(RATE_ANCHORS)];
        let span = anchor.time() - first.time();
        if span >= RATE_SPAN_NS && (anchor.width() + first.width()) / 2.0 <= span * DRIFT {
            self.tick_ns = span / (anchor.ticks - first.ticks) as f64;
        }
    }

    pub fn to_host_ns(&self, ticks: u64) -> Option<u64> {
        let next = self.anchors.partition_point(|anchor| anchor.ticks <= ticks);
        let from = *self.anchors.get(next.saturating_sub(1))?;
        let tick_ns = match self.anchors.get(next) {
            Some(to) if next > 0 => (to.time() - from.time()) / (to.ticks - from.ticks) as f64,
            _ => self.tick_ns,
        };
        let ns = from.moved(ticks, tick_ns, 0.0).time();
        (0.0..i64::MAX as f64).contains(&ns).then_some(ns as u64)
    }
}

#[cfg(test)]
mod tests {
    use hsatrace_trace::testing::cases;

    use super::*;

    /// A GPU whose 25 MHz crystal is off, on a machine where most reads are slow.
    struct Model {
        rng: fastrand::Rng,
        now: u64,
        origin: u64,
        tick_ns: f64,
    }

    impl Model {
        fn new(seed: u64) -> Self {
            let mut rng = fastrand::Rng::with_seed(seed);
            let tick_ns = 40.0 * (1.0 + (rng.f64() - 0.5) * 80e-6);
            // A year of uptime.
            Self { rng, now: 31_536_000_000_000_000, origin: 1 << 40, tick_ns }
        }

        fn ticks(&self, ns: u64) -> u64 {
            ((ns - self.origin) as f64 / self.tick_ns) as u64
        }

        fn refresh(&mut self, timeline: &mut Timeline, fast_percent: u8) {
            self.now += 200_000_000;
            timeline.refresh(|| {
                let before = self.now;
                let [there, back] = [(); 2].map(|()| match self.rng.u8(..100) < fast_percent {
                    true => self.rng.u64(3_000..10_000),
                    false => self.rng.u64(10_000..200_000),
                });
                self.now += there + back;
                Some((before, self.ticks(before + there), self.now))
            });
        }

        fn error(&self, timeline: &Timeline, ns: u64) -> u64 {
            timeline.to_host_ns(self.ticks(ns)).unwrap().abs_diff(ns)
        }
    }

    #[test]
    fn property_slow_reads_and_a_drifting_crystal_leave_a_small_error() {
        for seed in cases(50) {
            let (mut model, mut timeline) = (Model::new(seed), Timeline::new(40.0));
            for round in 0..300 {
                model.refresh(&mut timeline, if round % 7 == 6 { 0 } else { 40 });
                for ns in [model.now - 100_000_000, model.now + 100_000_000] {
                    let error = model.error(&timeline, ns);
                    assert!(error < 15_000, "seed {seed}, round {round}: {error} ns");
                }
            }
            assert_eq!(timeline.anchors.len(), MAX_ANCHORS);
        }
    }

    #[test]
    fn property_a_refresh_waits_for_a_quick_read() {
        for seed in cases(500) {
            let (mut model, mut timeline) = (Model::new(seed), Timeline::new(40.0));
            for (fast_percent, limit_ns) in [(2, 15_000), (40, 15_000), (2, 20_000), (2, 20_000)] {
                model.refresh(&mut timeline, fast_percent);
                assert!(model.error(&timeline, model.now) < limit_ns, "seed {seed}");
            }
        }
    }

    #[test]
    fn a_clock_that_stays_slow_is_read_at_length_only_once() {
        let (mut timeline, mut now) = (Timeline::new(40.0), 0);
        let reads = [100_000, 100_000, 5000, 100_000, 100_000, 100_000].map(|read_ns| {
            let began = now;
            timeline.refresh(|| {
                now += read_ns;
                Some((now - read_ns, (now - read_ns / 2) / 40, now))
            });
            ((now - began) / read_ns) as usize
        });
        assert_eq!(reads, [300, MAX_READS, MIN_READS, 300, MAX_READS, MAX_READS]);
    }

    #[test]
    fn a_reset_counter_starts_a_new_timeline() {
        let (mut model, mut timeline) = (Model::new(0), Timeline::new(40.0));
        assert_eq!(timeline.to_host_ns(5), None);
        for origin in [model.origin, model.now, 0] {
            model.origin = origin;
            model.refresh(&mut timeline, 100);
            assert!(model.error(&timeline, model.now - 100_000_000) < 15_000);
        }
        assert_eq!(timeline.to_host_ns(u64::MAX), None);
    }
}
