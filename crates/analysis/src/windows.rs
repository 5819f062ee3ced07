//! Sets of intervals of time.

/// Intervals that do not overlap, in order, each with the total length of those before it.
#[derive(Clone, Debug, Default)]
pub struct Windows(Vec<(u64, u64, u64)>);

impl FromIterator<(u64, u64)> for Windows {
    fn from_iter<I: IntoIterator<Item = (u64, u64)>>(intervals: I) -> Self {
        let mut intervals: Vec<_> = intervals.into_iter().filter(|(from, to)| from < to).collect();
        intervals.sort_unstable();
        let mut windows = Self::default();
        for (start, end) in intervals {
            let total = windows.total();
            match windows.0.last_mut() {
                Some(last) if start <= last.1 => last.1 = last.1.max(end),
                _ => windows.0.push((start, end, total)),
            }
        }
        windows
    }
}

impl Windows {
    pub fn total(&self) -> u64 {
        self.0.last().map_or(0, |(start, end, before)| before + (end - start))
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, u64)> {
        self.0.iter().map(|&(start, end, _)| (start, end))
    }

    /// Whether they meet `start..end`, or hold `start`.
    #[inline]
    pub fn touches(&self, start: u64, end: u64) -> bool {
        self.latest(end.saturating_sub(1).max(start)).is_some_and(|(_, until, _)| start < until)
    }

    /// From the first one's start to the last one's end.
    pub fn extent(&self) -> Option<(u64, u64)> {
        Some((self.0.first()?.0, self.0.last()?.1))
    }

    #[inline]
    pub fn contains(&self, time: u64) -> bool {
        self.latest(time).is_some_and(|(_, end, _)| time < end)
    }

    /// How much of `start..end` they cover.
    #[inline]
    pub fn overlap(&self, start: u64, end: u64) -> u64 {
        let before =
            |time| self.latest(time).map_or(0, |(from, to, sum)| sum + (time.min(to) - from));
        before(end).saturating_sub(before(start))
    }

    #[inline]
    fn latest(&self, time: u64) -> Option<(u64, u64, u64)> {
        self.0[..self.0.partition_point(|window| window.0 <= time)].last().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_intervals_count_once() {
        let windows: Windows = [(30, 40), (10, 20), (15, 25), (50, 50)].into_iter().collect();
        assert_eq!((windows.total(), windows.overlap(12, 35)), (25, 18));
        assert_eq!([9, 10, 25].map(|time| windows.contains(time)), [false, true, false]);
        let touched = [(5, 10), (5, 11), (12, 12), (25, 30)].map(|it| windows.touches(it.0, it.1));
        assert_eq!(touched, [false, true, true, false]);
    }
}
