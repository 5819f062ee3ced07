//! What the trace lacks: losses, and times when something was not watched.

use hsatrace_trace::{Coverage, Loss, Owner};

use super::{clock::Clock, context::kept};
use crate::{
    registry::Registry,
    report::{LossRow, UnwatchedRow, sum_all},
    windows::Windows,
};

const MAX_BLIND_SPELLS: usize = 1024;

#[derive(Default)]
pub struct Gaps {
    pub lost: Registry<(String, String), LossRow, 256>,
    pub unwatched: Registry<(String, String), UnwatchedRow, 1024>,
    open: Registry<(Option<Owner>, String), Option<Coverage>, { 1 << 15 }>,
    /// Times when kernels may have run unseen, so that a GPU only seems idle.
    blind: Vec<(Option<Owner>, (u64, u64))>,
}

impl Gaps {
    pub fn loss(&mut self, loss: &Loss, clock: &Clock) -> Option<()> {
        let (start, end) = (loss.start_ns.unwrap_or(0), loss.end_ns.unwrap_or(u64::MAX));
        if clock.selected(start, end).is_none() {
            return Some(());
        }
        if ["dispatch", "queue_sample", Loss::ANY_KIND].contains(&loss.what.as_str()) {
            // A loss without times happened about where it stands in the file.
            let start = loss.start_ns.or(loss.end_ns).unwrap_or(clock.latest);
            self.blind(loss.owner, start, loss.end_ns.unwrap_or(start).saturating_add(1));
        }
        let (what, cause) = (kept(&loss.what), kept(&loss.cause));
        let new = || LossRow { what: what.clone(), count: Some(0), cause: cause.clone() };
        let row = self.lost.row(&(what.clone(), cause.clone()), new)?;
        row.count = sum_all(row.count, loss.count);
        Some(())
    }

    pub fn coverage(&mut self, change: &Coverage, clock: &Clock) -> Option<()> {
        let (what, cause) = (kept(&change.what), kept(&change.cause));
        let open = self.open.row(&(change.owner, what.clone()), || None)?;
        let next = (!change.covered).then_some(Coverage { what, cause, ..*change });
        match std::mem::replace(open, next) {
            Some(since) => self.unwatched(since, change.time_ns, clock),
            None => Some(()),
        }
    }

    pub fn finish(&mut self, clock: &Clock) {
        for since in std::mem::take(&mut self.open).into_rows().into_iter().flatten() {
            self.unwatched(since, clock.latest, clock);
        }
    }

    pub fn blind_for(&self, owner: Owner) -> Windows {
        let concerns = |spell: &&(Option<Owner>, _)| spell.0.is_none_or(|whose| whose == owner);
        self.blind.iter().filter(concerns).map(|spell| spell.1).collect()
    }

    fn unwatched(&mut self, since: Coverage, until: u64, clock: &Clock) -> Option<()> {
        let Coverage { owner, time_ns, what, cause, .. } = since;
        let Some((start, end)) = clock.selected(time_ns, until) else { return Some(()) };
        if what == "dispatch" {
            self.blind(owner, start, end);
        }
        let key = (what.clone(), cause.clone());
        let row = self.unwatched.row(&key, || UnwatchedRow { what, cause, longest_ns: 0 })?;
        row.longest_ns = row.longest_ns.max(end - start);
        Some(())
    }

    fn blind(&mut self, owner: Option<Owner>, start: u64, end: u64) {
        match self.blind.get_mut(MAX_BLIND_SPELLS) {
            Some(last) => *last = (None, (last.1.0.min(start), last.1.1.max(end))),
            None => self.blind.push((owner, (start, end))),
        }
    }
}
