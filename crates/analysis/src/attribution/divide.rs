//! Divides the dispatches whose stacks were not sampled among the stacks of those like them.
//!
//! Polls give every kernel's time, so a long kernel counts in full however seldom it is launched.
//! Samples only say how that time divides. Dispatches go first by the samples that are most like
//! them: at one place in the step, then after one kernel, then of one shape, and last of one kernel.
//! A long dispatch never goes by short ones.

use std::collections::BTreeMap;

use crate::collect::launches::Likeness;

/// A stack's time in a stratum rests on few samples of its queue, so this much more is divided by
/// the number of launches.
const PRIOR_NS: f64 = 2e6;
/// Dispatches of two lengths are alike if their means are within this factor.
const ALIKE: f64 = 4.0;

/// Some dispatches of one kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Share {
    pub dispatches: f64,
    pub time_ns: f64,
    /// How many dispatches they stand for, if they have a stack.
    pub weight: f64,
}

/// By path.
pub type Stratum = BTreeMap<Option<u32>, Share>;

impl Share {
    pub fn add(&mut self, other: Self) {
        self.dispatches += other.dispatches;
        self.time_ns += other.time_ns;
        self.weight += other.weight;
    }

    fn weighted_ns(&self) -> f64 {
        if self.dispatches > 0.0 { self.time_ns * self.weight / self.dispatches } else { 0.0 }
    }
}

/// Takes one kernel's dispatches in one process. What is like no sample stays without a path.
pub fn divide(mut strata: BTreeMap<Likeness, Stratum>, is_measured: bool) -> Stratum {
    let prior_ns = if is_measured { 0.0 } else { PRIOR_NS };
    for fields in 0..=Likeness::COARSEST {
        for (likeness, stratum) in std::mem::take(&mut strata) {
            merge(strata.entry(likeness.coarser(fields)).or_default(), stratum);
        }
        for stratum in strata.values_mut().filter(|it| has_samples(it)) {
            let unknown = stratum.remove(&None).unwrap_or_default();
            merge(stratum, spread(unknown, stratum, prior_ns));
            stratum.values_mut().for_each(|share| share.weight = share.dispatches);
        }
    }
    let mean_ns = |stratum: &Stratum| {
        let all = sum(stratum);
        all.time_ns / all.dispatches
    };
    let mut whole = Stratum::new();
    for stratum in strata.values() {
        let is_alike =
            |it: &&Stratum| (1.0 / ALIKE..=ALIKE).contains(&(mean_ns(it) / mean_ns(stratum)));
        let like = strata.values().filter(|it| has_samples(it)).find(is_alike);
        match like.filter(|_| !has_samples(stratum)) {
            Some(like) => merge(&mut whole, spread(sum(stratum), like, prior_ns)),
            None => merge(&mut whole, stratum.clone()),
        }
    }
    whole
}

pub fn merge(into: &mut Stratum, more: Stratum) {
    more.into_iter().for_each(|(path, share)| into.entry(path).or_default().add(share));
}

fn has_samples(stratum: &Stratum) -> bool {
    stratum.keys().any(Option::is_some)
}

fn sum(stratum: &Stratum) -> Share {
    let mut all = Share::default();
    stratum.values().for_each(|&share| all.add(share));
    all
}

/// Divides `unknown` as the dispatches of `known` are.
fn spread(unknown: Share, known: &Stratum, prior_ns: f64) -> Stratum {
    let all = sum(known);
    let prior_ns = (prior_ns * all.weight / all.dispatches).max(f64::MIN_POSITIVE.sqrt());
    let all_ns = known.values().map(Share::weighted_ns).sum::<f64>() + prior_ns;
    let part = |(&path, share): (&Option<u32>, &Share)| {
        let of_count = share.weight / all.weight;
        let of_time = (share.weighted_ns() + prior_ns * of_count) / all_ns;
        (
            path,
            Share {
                dispatches: unknown.dispatches * of_count,
                time_ns: unknown.time_ns * of_time,
                weight: 0.0,
            },
        )
    };
    known.iter().map(part).collect()
}

#[cfg(test)]
mod tests {
    use hsatrace_trace::testing::cases;

    use super::*;

    /// A length, a context, a path, dispatches, their milliseconds and their weight.
    type Row = (u8, u32, Option<u32>, f64, f64, f64);

    fn milliseconds(rows: &[Row]) -> Vec<(Option<u32>, f64)> {
        let mut strata = BTreeMap::<_, Stratum>::new();
        for &(length, context, path, dispatches, ms, weight) in rows {
            let likeness = Likeness { length, context, ..Likeness::default() };
            let share = Share { dispatches, time_ns: ms * 1e6, weight };
            strata.entry(likeness).or_default().entry(path).or_default().add(share);
        }
        divide(strata, true)
            .into_iter()
            .map(|(path, it)| (path, (it.time_ns / 1e6).round()))
            .collect()
    }

    #[test]
    fn a_shared_kernel_goes_by_context_and_then_by_weighted_time() {
        let (a, b) = (Some(1), Some(2));
        let by_context = [
            (0, 1, a, 9.0, 9.0, 9.0),
            (0, 1, None, 91.0, 91.0, 0.0),
            (0, 2, b, 1.0, 3.0, 1.0),
            (0, 2, None, 99.0, 297.0, 0.0),
        ];
        assert_eq!(milliseconds(&by_context), [(a, 100.0), (b, 300.0)]);
        let by_weight = [
            (0, 1, a, 10.0, 10.0, 100.0),
            (0, 1, b, 10.0, 30.0, 10.0),
            (0, 1, None, 90.0, 130.0, 0.0),
        ];
        assert_eq!(milliseconds(&by_weight), [(a, 110.0), (b, 60.0)]);
    }

    #[test]
    fn a_long_dispatch_is_not_charged_to_the_stack_of_short_ones() {
        let short = (0, 1, Some(1), 1000.0, 100.0, 1000.0);
        assert_eq!(
            milliseconds(&[short, (3, 1, None, 2.0, 200.0, 0.0)]),
            [(None, 200.0), (Some(1), 100.0)]
        );
        let nearly_long = (0, 1, Some(1), 10.0, 35.0, 10.0);
        assert_eq!(milliseconds(&[nearly_long, (1, 1, None, 1.0, 5.0, 0.0)]), [(Some(1), 40.0)]);
    }

    #[test]
    fn property_no_time_is_lost_or_made() {
        for seed in cases(200) {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let mut row = |_| {
                let (path, count) = (rng.bool().then(|| rng.u32(..4)), rng.u32(1..99).into());
                (
                    rng.u8(..3),
                    rng.u32(..5),
                    path,
                    count,
                    rng.u32(..3) as f64 * 1000.0,
                    path.map_or(0.0, |_| count * 7.0),
                )
            };
            let rows: Vec<_> = (0..12).map(&mut row).collect();
            let (given, divided) =
                (rows.iter().map(|it| it.4), milliseconds(&rows).into_iter().map(|it| it.1));
            assert!((given.sum::<f64>() - divided.sum::<f64>()).abs() < 3.0, "seed {seed}");
        }
    }
}
