//! Calls counted by function, as `trace -c` shows them.

use std::collections::BTreeMap;

use hsatrace_trace::{Call, Domain, Function};
use tracer_common::maps::{Count, CountKey, bucket_limit_ns, duration_bucket};

use crate::{
    catalog::{Tier, Traps},
    correlate::{Estimate, Overhead},
};

/// The calls of one function.
#[derive(Debug, Default)]
pub struct FunctionCount {
    pub calls: u64,
    pub errors: u64,
    /// Of the calls that returned.
    pub time_ns: u64,
    /// The traps of each call, and their tier.
    pub traps: Option<(Traps<u64>, Tier)>,
    by_duration: BTreeMap<u16, u64>,
}

impl FunctionCount {
    pub fn returned(&self) -> u64 {
        self.by_duration.values().sum()
    }

    /// A time that 99% of the calls that returned did not exceed. It is at most a sixteenth high.
    pub fn p99_limit_ns(&self) -> Option<u64> {
        let mut slower = self.returned() / 100;
        let mut buckets = self.by_duration.iter().rev();
        let (&bucket, _) = buckets
            .find(|&(_, &calls)| slower.checked_sub(calls).map(|left| slower = left).is_none())?;
        Some(bucket_limit_ns(bucket))
    }
}

#[derive(Debug, Default)]
pub struct Counts(pub BTreeMap<(Domain, String), FunctionCount>);

impl Counts {
    pub fn add(&mut self, function: &Function, bucket: u16, count: Count) -> &mut FunctionCount {
        let total = self.0.entry((function.domain, function.name.clone())).or_default();
        if bucket == CountKey::ENTRIES {
            total.calls += count.calls;
        } else {
            (total.errors, total.time_ns) =
                (total.errors + count.errors, total.time_ns + count.time_ns);
            *total.by_duration.entry(bucket).or_default() += count.calls;
        }
        total
    }

    /// What the traps cost if one thread made every call, since the kernel counts by function only.
    pub fn estimate(&self, trap_ns: Traps<f64>, span_ns: u64) -> Option<Estimate> {
        let mut overhead = Overhead::default();
        for &FunctionCount { calls, traps, .. } in self.0.values() {
            let Some((Traps { emulated, stepped }, tier)) = traps else { continue };
            overhead.count(0, tier, Traps { emulated: emulated * calls, stepped: stepped * calls });
        }
        overhead.review(span_ns, trap_ns);
        overhead.estimate()
    }

    /// Counts a call that came as a record, as ioctls do.
    pub fn add_call(&mut self, call: &Call) {
        self.add(&call.function, CountKey::ENTRIES, Count { calls: 1, ..Count::default() });
        if let Some(time_ns) = call.end_ns.map(|end_ns| end_ns - call.start_ns) {
            let count = Count { calls: 1, errors: call.failed().into(), time_ns };
            self.add(&call.function, duration_bucket(time_ns), count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn p99_leaves_out_the_slowest_hundredth_and_no_more() {
        let p99 = |slow_calls| {
            let mut counts = Counts::default();
            for (ns, calls) in [(10, 1000 - slow_calls), (5000, slow_calls)] {
                counts.add(
                    &Function::default(),
                    duration_bucket(ns),
                    Count { calls, ..Count::default() },
                );
            }
            counts.0.values().next().unwrap().p99_limit_ns()
        };
        assert_eq!((p99(10), p99(11)), (Some(10), Some(5119)));
    }
}
