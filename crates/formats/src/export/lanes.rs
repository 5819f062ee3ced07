//! Keeps overlapping slices apart. On one track a viewer would give them each other's ends.

use std::{cmp::Reverse, collections::BinaryHeap};

use super::slice::Span;

/// The lanes of one track. Its slices must come by start, and the longer first.
#[derive(Default)]
pub(super) struct Lanes {
    /// The ends of the slices that are open on lane 0, the innermost last.
    stack: Vec<u64>,
    /// The other lanes that are in use, with their ends.
    busy: BinaryHeap<Reverse<(u64, u32)>>,
    free: BinaryHeap<Reverse<u32>>,
}

/// Viewers refuse slices that are nested much deeper.
const MAX_DEPTH: usize = 200;

impl Lanes {
    /// The lowest lane with room. If `may_nest`, lane 0 has room inside a slice that is open there.
    pub fn place(&mut self, span: Span, may_nest: bool) -> u32 {
        let end_ns = span.end_ns.unwrap_or(u64::MAX);
        if end_ns == span.start_ns {
            return 0;
        }
        while self.stack.pop_if(|end| *end <= span.start_ns).is_some() {}
        let may_nest = may_nest && self.stack.len() < MAX_DEPTH;
        if self.stack.last().is_none_or(|&outer_end| may_nest && end_ns <= outer_end) {
            self.stack.push(end_ns);
            return 0;
        }
        while let Some(&Reverse((end, lane))) = self.busy.peek()
            && end <= span.start_ns
        {
            self.busy.pop();
            self.free.push(Reverse(lane));
        }
        let lane = self.free.pop().map_or(self.busy.len() as u32 + 1, |Reverse(lane)| lane);
        self.busy.push(Reverse((end_ns, lane)));
        lane
    }
}

#[cfg(test)]
mod tests {
    use hsatrace_trace::testing::cases;

    use super::*;

    #[test]
    fn property_slices_of_a_lane_are_apart_or_nested() {
        for seed in cases(200) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (may_nest, mut lanes) = (rng.bool(), Lanes::default());
            let mut spans: Vec<_> = (0..40)
                .map(|_| (rng.u64(..99), rng.u64(1..30)))
                .map(|(at, n)| (at, at + n))
                .collect();
            spans.sort_by_key(|&(start, end)| (start, Reverse(end)));
            let mut placed = Vec::new();
            for (start_ns, end) in spans {
                let lane = lanes.place(Span { start_ns, end_ns: Some(end) }, may_nest);
                for &(_, earlier_end) in placed.iter().filter(|(other, _)| *other == lane) {
                    assert!(
                        earlier_end <= start_ns || may_nest && end <= earlier_end,
                        "seed {seed}"
                    );
                }
                placed.push((lane, end));
            }
        }
    }
}
