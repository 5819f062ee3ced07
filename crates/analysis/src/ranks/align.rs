//! Finds which of one rank's collectives are which of another's.
//!
//! Their traces begin at different points, and their clocks may disagree. But a collective ends on
//! all ranks at about the same time, so the times between ends agree, as the calls do.

use super::Arrival;
use crate::tally::median;

/// How far from what the clocks say a better fit is looked for, and by how many collectives.
const SEARCHED: isize = 32;
const COMPARED: usize = 2048;
const RARE: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Alignment {
    /// What to add to a place in the first list for that in the second.
    pub shift: isize,
    /// Whether calls that differ at this shift do so in truth.
    pub is_certain: bool,
}

/// How well two lists fit at one shift.
#[derive(Clone, Copy)]
struct Fit {
    shift: isize,
    pairs: usize,
    /// Pairs whose calls differ.
    misfits: usize,
    /// The mean difference in the time from one end to the next.
    jitter_ns: f64,
}

fn pairs<'a>(
    a: &'a [Arrival],
    b: &'a [Arrival],
    shift: isize,
) -> impl Iterator<Item = (&'a Arrival, &'a Arrival)> + Clone {
    let skipped = |shift: isize| shift.max(0) as usize;
    a.iter().skip(skipped(-shift)).zip(b.iter().skip(skipped(shift))).take(COMPARED)
}

fn apart_ns((a, b): (&Arrival, &Arrival)) -> f64 {
    b.end_ns.wrapping_sub(a.end_ns) as i64 as f64
}

impl Fit {
    fn at(a: &[Arrival], b: &[Arrival], shift: isize) -> Self {
        let pairs = pairs(a, b, shift);
        let offsets = pairs.clone().map(apart_ns);
        let changes = offsets.clone().zip(offsets.skip(1)).map(|(one, next)| (next - one).abs());
        let (count, misfits) = (pairs.clone().count(), pairs.filter(|(a, b)| a.differs(b)).count());
        Self {
            shift,
            pairs: count,
            misfits,
            jitter_ns: changes.sum::<f64>() / (count as f64 - 1.0),
        }
    }

    fn misfit_share(&self) -> f64 {
        self.misfits as f64 / self.pairs as f64
    }
}

impl Alignment {
    /// Neither list is empty.
    pub fn of(a: &[Arrival], b: &[Arrival], is_one_clock: bool) -> Self {
        if let Some(shift) = by_sequence(a, b).or_else(|| Some(-by_sequence(b, a)?)) {
            return Self { shift, is_certain: true };
        }
        if sequence(&a[0]).and(sequence(&b[0])).is_some() {
            return Self { shift: b.len() as isize, is_certain: false };
        }
        let (by_clock, is_as_long) = (by_clock(a, b), a.len() == b.len());
        let together = by_clock.filter(|&shift| end_together(a, b, shift));
        let likely = Fit::at(a, b, together.or(by_clock.filter(|_| !is_as_long)).unwrap_or(0));
        let around = by_clock.unwrap_or(0);
        let shifts =
            (around - SEARCHED..=around + SEARCHED).chain([0, b.len() as isize - a.len() as isize]);
        let least = a.len().min(b.len()).min(COMPARED).div_ceil(2);
        let fits = shifts.map(|shift| Fit::at(a, b, shift)).filter(|fit| fit.pairs >= least);
        let by_fit = |x: &Fit, y: &Fit| {
            x.misfit_share().total_cmp(&y.misfit_share()).then(x.jitter_ns.total_cmp(&y.jitter_ns))
        };
        let best = fits.min_by(by_fit).unwrap_or(likely);
        // A shift can always drop a last call that differs, and that is the one at which ranks hang.
        let spared = if together.is_some() { 2.0 } else { f64::from(is_as_long) };
        let calls_fit = likely.misfits as f64 - spared <= best.misfit_share() * likely.pairs as f64;
        let is_steadier = best.misfit_share() <= likely.misfit_share()
            && best.pairs >= 4
            && best.jitter_ns < likely.jitter_ns / 4.0;
        let chosen = if calls_fit && !is_steadier { likely } else { best };
        // Where sizes vary by step, a wrong shift makes many calls differ. A true mismatch is rare,
        // or is where the ranks hang.
        let is_last = || pairs(a, b, chosen.shift).skip_while(|(a, b)| !a.differs(b)).count() <= 2;
        let is_placed = together == Some(chosen.shift) || is_as_long && chosen.shift == 0;
        let is_certain = is_one_clock && by_clock.is_some()
            || is_placed && is_last() && (by_clock.is_some() || chosen.pairs > 2)
            || together == Some(chosen.shift) && chosen.misfit_share() <= RARE;
        Self { shift: chosen.shift, is_certain }
    }
}

fn sequence(arrival: &Arrival) -> Option<u64> {
    arrival.call.as_ref()?.sequence
}

/// By the number of the first list's first call, if the second has that.
fn by_sequence(a: &[Arrival], b: &[Arrival]) -> Option<isize> {
    let first = sequence(&a[0])?;
    b.iter().position(|arrival| sequence(arrival) == Some(first)).map(|place| place as isize)
}

/// By the ends that are nearest in the middle of the time that both lists cover.
fn by_clock(a: &[Arrival], b: &[Arrival]) -> Option<isize> {
    let [from, to] =
        [a[0].end_ns.max(b[0].end_ns), a[a.len() - 1].end_ns.min(b[b.len() - 1].end_ns)];
    let nearest = |list: &[Arrival], time: u64| {
        (0..list.len()).min_by_key(|&it| list[it].end_ns.abs_diff(time))
    };
    let place = nearest(a, from.midpoint(to)).filter(|_| from <= to)?;
    Some(nearest(b, a[place].end_ns)? as isize - place as isize)
}

/// Whether the pairs at this shift end much nearer each other than to the next.
fn end_together(a: &[Arrival], b: &[Arrival], shift: isize) -> bool {
    let spacings =
        a.windows(2).take(COMPARED).map(|pair| pair[1].end_ns.abs_diff(pair[0].end_ns) as f64);
    let apart = median(pairs(a, b, shift).map(|pair| apart_ns(pair).abs()));
    apart.zip(median(spacings)).is_some_and(|(apart, spacing)| apart < spacing / 4.0)
}

#[cfg(test)]
mod tests {
    use hsatrace_trace::testing::cases;

    use super::*;

    #[test]
    fn property_traces_that_begin_apart_are_aligned_whatever_their_clocks_say() {
        for seed in cases(200) {
            let (mut rng, mut now_ns) = (fastrand::Rng::with_seed(seed), 1u64 << 40);
            let ends: Vec<_> = (0..rng.usize(60..300))
                .map(|_| {
                    now_ns += rng.u64(100_000..3_000_000);
                    now_ns
                })
                .collect();
            let (first, last) = (rng.usize(..20), ends.len() - rng.usize(..20));
            let skew_ns = rng.choice([0, 700_000, 9_000_000, 1 << 39]).unwrap();
            let arrival = |end_ns| Arrival { end_ns, ..Arrival::default() };
            let a: Vec<_> = ends[..last].iter().map(|&ns| arrival(ns)).collect();
            let b: Vec<_> =
                ends[first..].iter().map(|ns| arrival(ns + skew_ns + rng.u64(..20_000))).collect();
            assert_eq!(Alignment::of(&a, &b, false).shift, -(first as isize), "seed {seed}");
            assert_eq!(Alignment::of(&b, &a, false).shift, first as isize, "seed {seed}");
        }
    }
}
