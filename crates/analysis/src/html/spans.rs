//! The timeline's spans. When there are too many, short neighbours merge.

use std::{
    cmp::Reverse,
    io::{self, Write},
};

/// The most that a page holds: 67 MB here, and under 10 MB in the file.
const ROOM: usize = 1_200_000;
/// The latest time, and the end of what never ended. JavaScript's numbers hold twice this exactly.
pub const FOR_EVER: u64 = 1 << 52;

/// An event, or several that were merged. Times count from the start of its file.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Span {
    pub start: u64,
    pub end: u64,
    /// How long before `start` a bounded window opens.
    pub lead: u64,
    /// What a call shares with the work that it caused, or 0.
    pub link: u64,
    pub lane: u32,
    /// In the table of its lane's kind.
    pub name: u32,
    pub detail: u32,
    /// What a packet shares with the samples that saw it.
    pub index: u32,
    /// One more than the number of its stack's path, or 0.
    pub path: u32,
    /// How many events it stands for, besides the first.
    pub more: u32,
}

#[derive(Default)]
pub struct Spans {
    all: Vec<Span>,
    /// Spans shorter than this merge if they start in the same multiple of it. 0 while none do.
    pub grain_ns: u64,
}

impl Spans {
    #[inline]
    pub fn push(&mut self, span: Span) {
        if self.all.len() == ROOM {
            self.shrink_to(ROOM / 2);
        }
        self.all.push(span);
    }

    /// Puts them in order of lane and time, with the same grain throughout.
    pub fn finish(&mut self) {
        self.shrink_to(ROOM);
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// Ends at the latest with a span for each lane.
    fn shrink_to(&mut self, most: usize) {
        self.all.sort_unstable_by_key(|s| (s.lane, s.start, Reverse(s.end), s.index));
        self.merge();
        while self.all.len() > most && self.grain_ns <= FOR_EVER {
            self.grain_ns = (self.grain_ns * 2).max(1024);
            self.merge();
        }
    }

    fn merge(&mut self) {
        let grain = self.grain_ns;
        let is_short = |span: &Span| grain > 0 && (span.more > 0 || span.end - span.start < grain);
        self.all.dedup_by(|next, sum| {
            let joins = next.lane == sum.lane
                && is_short(sum)
                && is_short(next)
                && (next.start ^ sum.start) < grain;
            if joins {
                let is_longer = next.end - next.start > sum.end - sum.start;
                *sum = Span {
                    start: sum.start,
                    end: sum.end.max(next.end),
                    lane: sum.lane,
                    name: if is_longer { next.name } else { sum.name },
                    more: sum.more.saturating_add(next.more).saturating_add(1),
                    ..Span::default()
                };
            }
            joins
        });
    }

    /// A column a field, as `web/load.js` reads them: each value is a zigzag LEB128, and in the
    /// columns that mostly rise it is the step from the value before.
    pub fn write_columns(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut column = |rises: bool, field: fn(&Span) -> u64| {
            let (mut bytes, mut last) = (Vec::new(), 0);
            for value in self.all.iter().map(|span| field(span) as i64) {
                let mut rest = (((value - last) << 1) ^ ((value - last) >> 63)) as u64;
                last = if rises { value } else { 0 };
                while rest >= 0x80 {
                    bytes.push(rest as u8 | 0x80);
                    rest >>= 7;
                }
                bytes.push(rest as u8);
            }
            out.write_all(&bytes)
        };
        column(true, |span| span.lane.into())?;
        column(true, |span| span.start)?;
        column(false, |span| span.end - span.start)?;
        column(false, |span| span.lead)?;
        column(true, |span| span.link)?;
        column(false, |span| span.name.into())?;
        column(false, |span| span.detail.into())?;
        column(true, |span| span.index.into())?;
        column(false, |span| span.path.into())?;
        column(false, |span| span.more.into())
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use hsatrace_trace::testing::cases;

    use super::*;

    #[test]
    fn property_merging_keeps_every_event_counted_and_covered() {
        for seed in cases(100) {
            let rng = &mut Rng::with_seed(seed);
            let (mut spans, mut given) = (Spans::default(), Vec::new());
            for _ in 0..3 {
                for _ in 0..100 {
                    let start = rng.u64(..FOR_EVER) >> rng.u32(20..40);
                    let end = (start + (FOR_EVER >> rng.u32(..53))).min(FOR_EVER);
                    given.push(Span { start, end, lane: rng.u32(..4), ..Span::default() });
                    spans.all.extend(given.last());
                }
                let most = rng.usize(4..300);
                spans.shrink_to(most);
                assert!(spans.len() <= most, "seed {seed}");
            }
            assert_eq!(spans.all.iter().map(|span| span.more + 1).sum::<u32>(), 300, "seed {seed}");
            for span in given {
                let covers =
                    |s: &Span| s.lane == span.lane && s.start <= span.start && span.end <= s.end;
                assert!(spans.all.iter().any(covers), "seed {seed}");
                let is_long = span.end - span.start >= spans.grain_ns;
                assert!(!is_long || spans.all.contains(&span), "seed {seed}");
            }
        }
    }
}
