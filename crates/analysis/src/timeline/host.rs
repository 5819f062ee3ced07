//! What a process's threads did: in gaps, and in each step.

use rustc_hash::FxHashMap;

use super::{occupancy::Blame, periods::Periods, steps::Steps};
use crate::{collect::calls::NOTABLE_NS, spill::Event};

const MAX_SPANS: usize = 128;
const MAX_CULPRITS: usize = 256;

#[derive(Default)]
pub struct Host {
    pub steps: Option<Steps>,
    pub periods: Periods,
    /// The share of the steady time in which its calls were watched.
    pub calls_watched: f64,
    /// The steady steps' calls, by function. `None` stands for `memory` records.
    pub habits: FxHashMap<Option<u32>, Habit>,
    /// The time of gaps, by what was open in them.
    pub culprits: FxHashMap<Blame, f64>,
    /// Recent calls and ranges.
    spans: Vec<Event>,
}

#[derive(Default)]
pub struct Habit {
    pub calls: u64,
    pub time_ns: f64,
    /// How many steps had one.
    pub spans: u64,
    last_span: usize,
}

impl Host {
    pub fn new(steps: Option<Steps>, periods: Periods, calls_watched: f64) -> Self {
        Self { steps, periods, calls_watched, ..Self::default() }
    }

    pub fn open(&mut self, span: &Event) {
        if span.end - span.start < NOTABLE_NS {
            return;
        }
        if self.spans.len() == MAX_SPANS {
            // Keep those that reach furthest, and so may meet the next gap.
            self.spans
                .select_nth_unstable_by_key(MAX_SPANS / 2, |span| std::cmp::Reverse(span.end));
            self.spans.truncate(MAX_SPANS / 2);
        }
        self.spans.push(*span);
    }

    pub fn did(&mut self, function: Option<u32>, event: &Event) {
        let Some(steps) = self.steps.as_ref().filter(|steps| steps.steady.contains(event.start))
        else {
            return;
        };
        let (habit, span) = (self.habits.entry(function).or_default(), steps.span_at(event.start));
        habit.calls += 1;
        habit.time_ns += (event.end - event.start) as f64;
        habit.spans += u64::from(std::mem::replace(&mut habit.last_span, span) != span);
    }

    /// The innermost call and range that were open for at least half of a gap.
    pub fn blame(&self, (start, end): (u64, u64)) -> Blame {
        let innermost = |kind| {
            let overlap = |span: &Event| span.end.min(end).saturating_sub(span.start.max(start));
            let open =
                self.spans.iter().filter(|s| s.kind == kind && overlap(s) >= (end - start) / 2);
            open.min_by_key(|span| span.end - span.start).map(|span| span.id)
        };
        Blame { function: innermost(Event::CALL), marker: innermost(Event::MARKER) }
    }

    pub fn charge(&mut self, blame: Blame, gap: (u64, u64)) {
        let has_room = self.culprits.len() < MAX_CULPRITS || self.culprits.contains_key(&blame);
        let blame = if has_room { blame } else { Blame::default() };
        *self.culprits.entry(blame).or_default() += self.periods.usual(gap);
    }
}
