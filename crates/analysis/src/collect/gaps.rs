//! What the trace lacks: losses, and times when something was not watched.

use hsatrace_trace::{
    Coverage, Loss, Owner,
    gaps::{CoverageKind, GapTally, LossKind},
};

use super::{clock::Clock, context::kept};
use crate::{registry::Registry, rows::UnwatchedRow, windows::Windows};

const MAX_BLIND_INTERVALS: usize = 1024;

#[derive(Default)]
pub struct Gaps {
    pub tally: GapTally,
    pub unwatched: Registry<(String, String), UnwatchedRow, 1024>,
    /// Times when kernels may have run unseen, so that a GPU only seems idle.
    blind: Vec<(Option<Owner>, (u64, u64))>,
}

impl Gaps {
    pub fn loss(&mut self, loss: &Loss, clock: &Clock) {
        let (start, end) = (loss.start_ns.unwrap_or(0), loss.end_ns.unwrap_or(u64::MAX));
        if clock.selected(start, end).is_none() {
            return;
        }
        if LossKind::of(loss).hides_dispatches() {
            // A loss without times happened about where it stands in the file.
            let start = loss.start_ns.or(loss.end_ns).unwrap_or(clock.latest);
            self.blind(loss.owner, start, loss.end_ns.unwrap_or(start).saturating_add(1));
        }
        self.tally.add_loss(&Loss { what: kept(&loss.what), cause: kept(&loss.cause), ..*loss });
    }

    pub fn coverage(&mut self, change: &Coverage, clock: &Clock) -> Option<()> {
        let (what, cause) = (kept(&change.what), kept(&change.cause));
        match self.tally.add_coverage(Coverage { what, cause, ..*change }) {
            Some(gap) => self.unwatched(gap, change.time_ns, clock),
            None => Some(()),
        }
    }

    pub fn finish(&mut self, clock: &Clock) {
        for gap in self.tally.open_gaps() {
            self.unwatched(gap, clock.latest, clock);
        }
    }

    pub fn blind_for(&self, owner: Owner) -> Windows {
        let concerns = |blind: &&(Option<Owner>, _)| blind.0.is_none_or(|whose| whose == owner);
        self.blind.iter().filter(concerns).map(|blind| blind.1).collect()
    }

    fn unwatched(&mut self, gap: Coverage, until: u64, clock: &Clock) -> Option<()> {
        let kind = CoverageKind::of(&gap);
        let Coverage { owner, time_ns, what, cause, .. } = gap;
        let Some((start, end)) = clock.selected(time_ns, until) else { return Some(()) };
        if kind == CoverageKind::Dispatch {
            self.blind(owner, start, end);
        }
        let key = (what.clone(), cause.clone());
        let row = self.unwatched.row(&key, || UnwatchedRow { what, cause, longest_ns: 0 })?;
        row.longest_ns = row.longest_ns.max(end - start);
        Some(())
    }

    fn blind(&mut self, owner: Option<Owner>, start: u64, end: u64) {
        match self.blind.get_mut(MAX_BLIND_INTERVALS) {
            Some(last) => *last = (None, (last.1.0.min(start), last.1.1.max(end))),
            None => self.blind.push((owner, (start, end))),
        }
    }
}
