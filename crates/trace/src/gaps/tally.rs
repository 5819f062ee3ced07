//! Sums losses and pairs coverage records, in bounded memory, for every reader of records.

use std::{collections::BTreeMap, fmt};

use super::LossKind;
use crate::{Coverage, Loss, Owner, Record, text};

/// Past this many rows, losses are summed by kind alone, and further kinds of gap are left out.
const MAX_ROWS: usize = 256;
const MAX_OPEN_GAPS: usize = 1 << 15;

/// What a stream of records lacks. A gap is a [`Coverage`] that is not `covered`, and it is open
/// until the next record with the same owner and `what`.
#[derive(Clone, Debug, Default)]
pub struct GapTally {
    lost: Vec<Lost>,
    /// By `what`.
    first_gaps: BTreeMap<String, Coverage>,
    open_gaps: BTreeMap<(Option<Owner>, String), Coverage>,
}

/// The sum of the losses of one kind and cause. It displays as `at least 12 dispatch records`.
#[derive(Clone, Debug, PartialEq)]
pub struct Lost {
    /// What was lost.
    pub kind: LossKind,
    /// The same as the records spell it, which tells one [`LossKind::Other`] from another.
    pub what: String,
    /// Why, for people.
    pub cause: String,
    /// How many `loss` records there were.
    pub losses: u64,
    /// The sum of their counts.
    pub records: u64,
    /// Whether some had no count.
    pub has_uncounted: bool,
}

impl Lost {
    /// How many records were lost, if that is known.
    pub fn count(&self) -> Option<u64> {
        (!self.has_uncounted).then_some(self.records)
    }
}

impl fmt::Display for Lost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.count() {
            None if self.records > 0 => {
                write!(f, "at least {}", text::lost(&self.what, Some(self.records)))
            }
            count => f.write_str(&text::lost(&self.what, count)),
        }
    }
}

impl GapTally {
    /// Takes any record, and ignores all but losses and coverage.
    #[inline]
    pub fn add(&mut self, record: &Record) {
        match record {
            Record::Loss(loss) => self.add_loss(loss),
            Record::Coverage(coverage) => _ = self.add_coverage(coverage.clone()),
            _ => {}
        }
    }

    /// Adds a loss to the row of its kind and cause.
    pub fn add_loss(&mut self, loss: &Loss) {
        self.add_row(Lost {
            kind: LossKind::of(loss),
            what: loss.what.clone(),
            cause: loss.cause.clone(),
            losses: 1,
            records: loss.count.unwrap_or(0),
            has_uncounted: loss.count.is_none(),
        });
    }

    /// Returns the gap that `change` ends, if there is one.
    pub fn add_coverage(&mut self, change: Coverage) -> Option<Coverage> {
        let key = (change.owner, change.what.clone());
        let ended = self.open_gaps.remove(&key);
        if !change.covered {
            self.note_gap(&change);
            if self.open_gaps.len() < MAX_OPEN_GAPS {
                self.open_gaps.insert(key, change);
            }
        }
        ended
    }

    /// Adds the losses and first gaps of another trace.
    pub fn merge(&mut self, other: &Self) {
        other.lost.iter().for_each(|row| self.add_row(row.clone()));
        other.first_gaps().for_each(|gap| self.note_gap(gap));
    }

    /// A row for each kind and cause, in the order in which they first came.
    pub fn lost(&self) -> &[Lost] {
        &self.lost
    }

    /// The first gap of each kind, whether or not it has ended.
    pub fn first_gaps(&self) -> impl Iterator<Item = &Coverage> {
        self.first_gaps.values()
    }

    /// The gaps that have not ended, oldest first.
    pub fn open_gaps(&self) -> Vec<Coverage> {
        let mut gaps: Vec<_> = self.open_gaps.values().cloned().collect();
        gaps.sort_by_key(|gap| gap.time_ns);
        gaps
    }

    /// Drops the open gaps of a process, by its number in the session.
    pub fn forget(&mut self, process: u32) {
        self.open_gaps.retain(|(owner, _), _| owner.is_none_or(|owner| owner.process != process));
    }

    /// Ends the open gaps of a process that has ended, and gives them.
    pub fn end_process(&mut self, owner: Owner) -> Vec<Coverage> {
        let theirs = self.open_gaps.range((Some(owner), String::new())..).map(|(key, _)| key);
        let keys: Vec<_> = theirs.take_while(|key| key.0 == Some(owner)).cloned().collect();
        keys.iter().filter_map(|key| self.open_gaps.remove(key)).collect()
    }

    fn note_gap(&mut self, gap: &Coverage) {
        if self.first_gaps.len() < MAX_ROWS {
            self.first_gaps.entry(gap.what.clone()).or_insert_with(|| gap.clone());
        }
    }

    fn add_row(&mut self, mut new: Lost) {
        let is_like =
            |a: &Lost, b: &Lost| (a.kind, &a.what, &a.cause) == (b.kind, &b.what, &b.cause);
        if self.lost.len() >= MAX_ROWS && !self.lost.iter().any(|row| is_like(row, &new)) {
            (new.what, new.cause) = (new.kind.what().into(), "various causes".into());
        }
        match self.lost.iter_mut().find(|row| is_like(row, &new)) {
            Some(row) => {
                row.losses += new.losses;
                row.records = row.records.saturating_add(new.records);
                row.has_uncounted |= new.has_uncounted;
            }
            None => self.lost.push(new),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gaps::CoverageKind;

    #[test]
    fn losses_are_summed_by_kind_and_cause() {
        let mut tally = GapTally::default();
        for (cause, count) in [("full", Some(2)), ("lapped", Some(5)), ("full", Some(3))] {
            tally.add_loss(&Loss { count, ..LossKind::Dispatch.because(cause) });
        }
        tally.add_loss(&LossKind::Dispatch.because("lapped"));
        tally.add_loss(&LossKind::queue_tail());
        let rows: Vec<_> = tally.lost().iter().map(|row| (row.losses, row.to_string())).collect();
        let expected = [
            (2, "5 dispatch records".to_owned()),
            (2, "at least 5 dispatch records".into()),
            (1, "an unknown number of dispatch records".into()),
        ];
        assert_eq!((&rows[..], tally.lost()[2].kind), (&expected[..], LossKind::QueueTail));
    }

    #[test]
    fn past_the_limit_every_loss_still_counts_under_its_kind() {
        let mut tally = GapTally::default();
        for cause in 0..1000 {
            tally.add_loss(&Loss { count: Some(2), ..LossKind::Call.because(cause.to_string()) });
        }
        assert_eq!(tally.lost().len(), MAX_ROWS + 1);
        assert!(tally.lost().iter().all(|row| row.what == "call"));
        assert_eq!(tally.lost().iter().map(|row| row.records).sum::<u64>(), 2000);
    }

    #[test]
    fn a_gap_ends_only_with_a_record_of_its_own_owner_and_kind() {
        let (mut tally, owner) = (GapTally::default(), Some(Owner::default()));
        let gap = CoverageKind::Hsa.record(owner, 1, false, "shed");
        assert_eq!(tally.add_coverage(gap.clone()), None);
        assert_eq!(tally.add_coverage(CoverageKind::Hsa.record(None, 2, true, "")), None);
        assert_eq!(tally.add_coverage(CoverageKind::Hip.record(owner, 3, true, "")), None);
        assert_eq!(tally.open_gaps(), std::slice::from_ref(&gap));
        let ended = tally.add_coverage(CoverageKind::Hsa.record(owner, 4, true, ""));
        assert_eq!((ended.as_ref(), tally.open_gaps()), (Some(&gap), vec![]));
        assert!(tally.first_gaps().eq([&gap]));
    }
}
