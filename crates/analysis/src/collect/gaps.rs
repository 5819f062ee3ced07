//! What the trace lacks: losses, and times when something was not watched.

use hsatrace_trace::{
    Coverage, Exit, Loss, Owner,
    gaps::{CoverageKind, GapTally, LossKind},
};
use rustc_hash::FxHashMap;

use super::{clock::Clock, context::kept};
use crate::{registry::Registry, rows::UnwatchedRow};

/// Past this many blind intervals, a process's last one grows to hold the later ones.
const MAX_BLIND: usize = 1 << 18;
/// The same for those of all processes, of which each gets a copy.
const MAX_SHARED_BLIND: usize = 256;
/// A polled queue's tail is what it took since the last poll, however long it had been idle.
const TAIL_NS: u64 = 10_000_000;
/// The first poll after a gap in the samples finds all that ended in the gap.
const CATCHING_UP_NS: u64 = 5_000_000;

/// What a figure needs to have been watched.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Need {
    /// Every dispatch's record.
    Dispatches,
    /// The probes on doorbells. Polls stand in for them, except outside `--selected-regions`.
    Doorbells,
    Samples,
    Markers,
    Calls,
    Collectives,
    Memory,
}

type Span = (u64, u64);

#[derive(Default)]
pub struct Gaps {
    pub tally: GapTally,
    pub unwatched: Registry<(String, String), UnwatchedRow, 1024>,
    /// Nothing was watched in full before this.
    pub attached_ns: u64,
    pub has_regions: bool,
    /// Whether every function of HIP is traced in the processes that are probed.
    pub has_all_of_hip: bool,
    blind: FxHashMap<(Option<Owner>, Need), Vec<Span>>,
    blind_count: usize,
}

impl Gaps {
    pub fn loss(&mut self, loss: &Loss, clock: &Clock) {
        let (start, end) = (loss.start_ns.unwrap_or(0), loss.end_ns.unwrap_or(u64::MAX));
        if clock.selected(start, end).is_none() {
            return;
        }
        // A loss without times happened about where it stands in the file.
        let start = loss.start_ns.or(loss.end_ns).unwrap_or(clock.latest);
        let (kind, end) = (LossKind::of(loss), loss.end_ns.unwrap_or(start).saturating_add(1));
        let needs: &[Need] = match kind {
            LossKind::Dispatch | LossKind::QueueTail => &[Need::Dispatches],
            LossKind::Marker | LossKind::MarkerEnd => &[Need::Markers],
            LossKind::Call => &[Need::Calls, Need::Collectives],
            LossKind::Memory => &[Need::Memory],
            LossKind::Any => &[Need::Dispatches, Need::Samples, Need::Calls, Need::Memory],
            _ => &[],
        };
        let is_tail = kind == LossKind::QueueTail;
        let start = if is_tail { start.max(end.saturating_sub(TAIL_NS)) } else { start };
        needs.iter().for_each(|&need| self.blind(loss.owner, need, (start, end)));
        self.tally.add_loss(&Loss { what: kept(&loss.what), cause: kept(&loss.cause), ..*loss });
    }

    pub fn coverage(&mut self, change: &Coverage, clock: &Clock) -> Option<()> {
        let (what, cause) = (kept(&change.what), kept(&change.cause));
        match self.tally.add_coverage(Coverage { what, cause, ..*change }) {
            Some(gap) => self.unwatched(gap, change.time_ns, clock),
            None => Some(()),
        }
    }

    pub fn exit(&mut self, exit: &Exit, clock: &Clock) {
        for gap in self.tally.end_process(exit.owner) {
            self.unwatched(gap, exit.time_ns, clock);
        }
    }

    pub fn finish(&mut self, clock: &Clock) {
        for gap in self.tally.open_gaps() {
            self.unwatched(gap, clock.latest, clock);
        }
    }

    /// The times in which any of `needs` was not watched in a process.
    pub fn blind_for(&self, owner: Owner, needs: &[Need]) -> impl Iterator<Item = (u64, u64)> {
        let keys = needs.iter().flat_map(move |&need| [(None, need), (Some(owner), need)]);
        keys.filter_map(|key| self.blind.get(&key))
            .flatten()
            .copied()
            .chain([(0, self.attached_ns)])
    }

    fn unwatched(&mut self, gap: Coverage, until: u64, clock: &Clock) -> Option<()> {
        let need = match CoverageKind::of(&gap) {
            CoverageKind::Dispatch => Some((Need::Doorbells, 0)),
            CoverageKind::QueueSample => Some((Need::Samples, CATCHING_UP_NS)),
            CoverageKind::Marker => Some((Need::Markers, 0)),
            CoverageKind::Hip => Some((Need::Calls, 0)),
            CoverageKind::Rccl => Some((Need::Collectives, 0)),
            CoverageKind::Memory => Some((Need::Memory, 0)),
            _ => None,
        };
        let Coverage { owner, time_ns, what, cause, .. } = gap;
        let Some((start, end)) = clock.selected(time_ns, until) else { return Some(()) };
        if let Some((need, after_ns)) = need {
            self.blind(owner, need, (start, end.saturating_add(after_ns)));
        }
        let key = (what.clone(), cause.clone());
        let row = self.unwatched.row(&key, || UnwatchedRow { what, cause, longest_ns: 0 })?;
        row.longest_ns = row.longest_ns.max(end - start);
        Some(())
    }

    fn blind(&mut self, owner: Option<Owner>, need: Need, (start, end): (u64, u64)) {
        let is_full = self.blind_count >= MAX_BLIND;
        // With no room for another list, it counts for every process.
        let owner = owner.filter(|_| !is_full || self.blind.contains_key(&(owner, need)));
        let list = self.blind.entry((owner, need)).or_default();
        let has_room = !is_full && (owner.is_some() || list.len() < MAX_SHARED_BLIND);
        match list.last_mut().filter(|_| !has_room) {
            Some(last) => *last = (last.0.min(start), last.1.max(end)),
            None => {
                list.push((start, end));
                self.blind_count += 1;
            }
        }
    }
}
