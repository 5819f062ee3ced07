//! Draws bounded packets inside their windows, so that each kernel's slices add up to the time
//! that a report gives it. That time is known only at the end of a trace, so the packets wait.

use std::io;

use hsatrace_analysis::{Estimates, Estimator, Selection};
use hsatrace_trace::{Dispatch, Owner, Packet, QueueSample, Record, Timing};
use rustc_hash::FxHashMap;

use super::slice::{Span, Work, packet};
use crate::spill::{RecordSorter, SortedRecords};

/// The most packets that share out one window. No queue holds more.
const MAX_GROUP: usize = 1 << 17;
/// The last word of a key. A packet's is one more than the earliest time that it can have begun.
const SAMPLES: u64 = 0;

/// Holds back the packets of one trace that have no stamps, and those behind them.
pub(super) struct Deferred {
    estimator: Estimator,
    /// By process, queue and index.
    sorter: RecordSorter,
    queues: FxHashMap<(Owner, u64), Queue>,
}

#[derive(Default)]
struct Queue {
    is_deferred: bool,
    /// The end of its last measured packet before that.
    free_ns: u64,
}

impl Deferred {
    pub fn new(window: Selection) -> Self {
        let (sorter, queues) = Default::default();
        Self { estimator: Estimator::new(window), sorter, queues }
    }

    /// Sees every record, and says whether [`Drawn`] will give it back.
    #[inline]
    pub fn takes(&mut self, record: &Record) -> io::Result<bool> {
        self.estimator.push(record);
        let key = |owner: Owner, queue, index, last| {
            [u64::from(owner.pid) << 32 | u64::from(owner.process), queue, index, last]
        };
        if let Record::QueueSample(QueueSample {
            owner,
            queue,
            index: Some(index),
            samples: 2..,
            ..
        }) = *record
        {
            self.sorter.push(key(owner, queue, index, SAMPLES), record)?;
        }
        let Some((packet, work)) = packet(record).zip(Work::of(record)) else { return Ok(false) };
        if work.timing == Timing::None {
            return Ok(false);
        }
        let queue = self.queues.entry((packet.owner, packet.queue)).or_default();
        queue.is_deferred |= work.timing == Timing::Bounded;
        if !queue.is_deferred {
            queue.free_ns = work.end_ns.unwrap_or(0);
            return Ok(false);
        }
        let earliest = queue.free_ns.saturating_add(1);
        self.sorter.push(key(packet.owner, packet.queue, packet.index, earliest), record)?;
        Ok(true)
    }

    /// `selected` holds the ends of the dispatches that the estimates are of.
    pub fn finish(self, selected: (u64, u64)) -> io::Result<Drawn> {
        let is_needed = self.queues.values().any(|queue| queue.is_deferred);
        let Estimates { kernels, is_thin } =
            if is_needed { self.estimator.finish()? } else { Estimates::default() };
        let mut drawn = Drawn {
            sorted: self.sorter.finish()?,
            is_thin,
            selected,
            budgets: Vec::new(),
            budget_of: FxHashMap::default(),
            free_ns: 0,
            group: Vec::new(),
        };
        for of in kernels {
            let certain_share = (of.time_ns / of.certain_ns).min(1.0);
            let rest_ns = of.time_ns - certain_share * of.certain_ns;
            let queue = drawn.budget_of.entry((of.owner, of.queue)).or_default();
            queue.insert(of.symbol.unwrap_or_default(), drawn.budgets.len());
            drawn.budgets.push(Budget { certain_share, rest_ns, dispatches: of.dispatches });
        }
        Ok(drawn)
    }
}

/// What is still to be drawn of one kernel on one queue.
struct Budget {
    /// A dispatch gets this share of the time between its first sample and its last.
    certain_share: f64,
    /// The kernel's other time, which its dispatches share evenly.
    rest_ns: f64,
    dispatches: u64,
}

/// A packet, and how long it should be drawn.
struct Member {
    record: Record,
    earliest_ns: u64,
    wanted_ns: f64,
    /// What gets back the time for which there was no room.
    budget: Option<usize>,
}

/// The packets that were held back.
pub(super) struct Drawn {
    sorted: SortedRecords,
    /// Whether a report would give no share for some kernels.
    pub is_thin: bool,
    selected: (u64, u64),
    budgets: Vec<Budget>,
    /// By symbol, which is empty for the unnamed kernel.
    budget_of: FxHashMap<(Owner, u64), FxHashMap<String, usize>>,
    /// The end of the last slice of the queue being drawn.
    free_ns: u64,
    /// Packets that were seen to end together.
    group: Vec<Member>,
}

impl Drawn {
    /// Gives each packet to `take`. A dispatch that has no estimate gets the timing `none`.
    pub fn each(mut self, take: &mut impl FnMut(Record, Span) -> io::Result<()>) -> io::Result<()> {
        let (mut queue, mut group_end_ns, mut sampled) = ([0; 2], 0, ([0; 3], 0.0));
        while let Some(([owner, id, index, earliest], record)) = self.sorted.next()? {
            if let Record::QueueSample(run) = record {
                let ns = run.end_ns.saturating_sub(run.start_ns) as f64;
                let before = if sampled.0 == [owner, id, index] { sampled.1 } else { 0.0 };
                sampled = ([owner, id, index], before + ns - ns / f64::from(run.samples));
                continue;
            }
            let Some(work) = Work::of(&record) else { continue };
            let (span, is_same_queue) = (work.window(), queue == [owner, id]);
            let (end_ns, is_measured) = (span.closed_end_ns(), work.timing == Timing::Measured);
            if !is_same_queue
                || is_measured
                || end_ns != group_end_ns
                || self.group.len() >= MAX_GROUP
            {
                // A barrier's start is when it began to wait.
                let next_ns =
                    if matches!(record, Record::Barrier(_)) { end_ns } else { span.start_ns };
                let limit_ns = if is_same_queue && is_measured { next_ns } else { u64::MAX };
                self.draw_group(group_end_ns, limit_ns, take)?;
            }
            if !is_same_queue {
                (queue, self.free_ns) = ([owner, id], earliest - 1);
            }
            if is_measured {
                self.free_ns = end_ns;
                take(record, span)?;
            } else {
                let certain_ns = if sampled.0 == [owner, id, index] { sampled.1 } else { 0.0 };
                let member = self.member(record, span, certain_ns);
                self.group.push(member);
                group_end_ns = end_ns;
            }
        }
        self.draw_group(group_end_ns, u64::MAX, take)
    }

    fn member(&mut self, mut record: Record, window: Span, certain_ns: f64) -> Member {
        let (mut wanted_ns, mut budget) = (certain_ns, None);
        if let Record::Dispatch(Dispatch { packet, kernel, .. }) = &record {
            let symbol = kernel.as_ref().map_or("", |kernel| &kernel.symbol);
            budget = self
                .budget_of
                .get(&(packet.owner, packet.queue))
                .and_then(|of| of.get(symbol))
                .copied();
        }
        match (&mut record, budget) {
            (_, Some(id)) => {
                let of = &mut self.budgets[id];
                let share_ns = of.rest_ns.max(0.0) / of.dispatches.max(1) as f64;
                wanted_ns = certain_ns * of.certain_share + share_ns;
                if (self.selected.0..self.selected.1).contains(&window.closed_end_ns()) {
                    (of.rest_ns, of.dispatches) =
                        (of.rest_ns - share_ns, of.dispatches.saturating_sub(1));
                } else {
                    (wanted_ns, budget) = (certain_ns + share_ns, None);
                }
            }
            (Record::Dispatch(Dispatch { packet: Packet { timing, .. }, .. }), None) => {
                (*timing, wanted_ns) = (Timing::None, 0.0);
            }
            _ => {}
        }
        Member { record, earliest_ns: window.start_ns, wanted_ns, budget }
    }

    /// Draws each as early as it can have run. If the window is too short, they share it.
    fn draw_group(
        &mut self,
        end_ns: u64,
        limit_ns: u64,
        take: &mut impl FnMut(Record, Span) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut all_ns: f64 = self.group.iter().map(|member| member.wanted_ns).sum();
        for Member { record, earliest_ns, wanted_ns, budget } in self.group.drain(..) {
            let start_ns = self.free_ns.max(earliest_ns).min(end_ns);
            let room_ns = end_ns.min(limit_ns).saturating_sub(start_ns);
            let ns = ((wanted_ns * (room_ns as f64 / all_ns).min(1.0)).round() as u64).min(room_ns);
            if let Some(id) = budget {
                self.budgets[id].rest_ns += wanted_ns - ns as f64;
            }
            (self.free_ns, all_ns) = (start_ns + ns, all_ns - wanted_ns);
            take(record, Span::between(start_ns, self.free_ns))?;
        }
        Ok(())
    }
}
