//! GPU time that counts a GPU once for each holder, however many of their processes share it.

use std::{
    collections::HashMap,
    ops::Range,
    time::{Duration, SystemTime},
};

use hsatrace_formats::audit::Accounting;
use smallvec::SmallVec;

use super::{Entry, Query};
use crate::{activity::Spans, host::identity::workload};

/// What GPU time is summed by.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Group {
    User,
    Job,
    Namespace,
}

/// A name, and whether its user could have chosen it. A claimed name is never summed with the
/// verified one.
pub type Holder = Option<(String, bool)>;

impl Group {
    pub fn holder(self, entry: &Entry) -> Holder {
        let is_claimed = entry.process.pod_verified == Some(false);
        match self {
            Self::User => entry.user().map(|user| (user, false)),
            Self::Job => workload(&entry.process),
            Self::Namespace => entry.process.namespace.clone().map(|name| (name, is_claimed)),
        }
    }
}

/// When a process held which GPUs, on a clock of its boot that never steps.
pub struct Hold {
    boot: usize,
    span_ns: Range<u64>,
    gpu_ids: SmallVec<[u32; 4]>,
}

impl Hold {
    /// Summed over its GPUs.
    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.span_ns.end - self.span_ns.start)
            .saturating_mul(self.gpu_ids.len() as u32)
    }
}

/// For each host and boot: its number, and its boot time in the first line that has one.
#[derive(Default)]
pub struct Timelines(HashMap<[Option<String>; 2], (usize, Option<SystemTime>)>);

impl Timelines {
    /// What a process held within the query.
    pub fn hold(&mut self, entry: &Entry, query: &Query) -> Hold {
        let (count, boot_time) = (self.0.len(), entry.boot_time.as_deref().and_then(super::time));
        let key = [entry.host.clone(), entry.boot_id.clone()];
        let (boot, first) = self.0.entry(key).or_insert((count, None));
        *first = first.or(boot_time);
        // Lines from before and after a step of the wall clock are put on one clock.
        let step = boot_time.zip(*first).map_or(0, |(own, first)| unix_ns(own) - unix_ns(first));
        let place = |time| (unix_ns(time) - step).clamp(0, u64::MAX.into()) as u64;
        let span_ns = query.held(entry).map_or(0..0, |span| place(span.start)..place(span.end));
        Hold { boot: *boot, span_ns, gpu_ids: query.gpus(entry).collect() }
    }
}

#[derive(Default)]
pub struct Holdings {
    /// Processes that have no job, or no namespace, share a GPU only with their own user's.
    numbers: HashMap<(Holder, Option<String>), usize>,
    /// By holder, boot and GPU.
    held: HashMap<(usize, usize, u32), Spans>,
}

impl Holdings {
    /// The number of a process's holder.
    pub fn number(&mut self, group: Group, entry: &Entry) -> usize {
        let (holder, count) = (group.holder(entry), self.numbers.len());
        let user = entry.user().filter(|_| holder.is_none());
        *self.numbers.entry((holder, user)).or_insert(count)
    }

    /// Returns the time that this adds to its holder's.
    pub fn add(&mut self, holder: usize, hold: &Hold) -> Duration {
        let cover = |&gpu_id| {
            self.held.entry((holder, hold.boot, gpu_id)).or_default().cover(hold.span_ns.clone())
        };
        let added = hold.gpu_ids.iter().map(cover).map(Duration::from_nanos);
        added.fold(Duration::ZERO, Duration::saturating_add)
    }
}

/// The GPU time of one host's processes, for its Parquet table.
#[derive(Default)]
pub struct Shares {
    /// For each process: what it held, and its holder in each of [`Self::GROUPS`].
    holds: Vec<(Hold, [usize; 3])>,
    timelines: Timelines,
    holdings: [Holdings; 3],
}

impl Shares {
    const GROUPS: [Group; 3] = [Group::User, Group::Job, Group::Namespace];
}

impl Accounting for Shares {
    fn migrate(entry: &mut Entry) {
        super::migrate(entry);
    }

    fn add(&mut self, entry: &Entry) {
        let holders = [0, 1, 2].map(|at| self.holdings[at].number(Self::GROUPS[at], entry));
        self.holds.push((self.timelines.hold(entry, &Query::default()), holders));
    }

    fn gpu_times(mut self) -> Vec<[Duration; 4]> {
        // Shared time goes to the process that came first, so that all exports agree.
        let mut holds: Vec<_> = self.holds.iter().enumerate().collect();
        holds.sort_by_key(|(_, (hold, _))| (hold.span_ns.start, hold.span_ns.end));
        let mut times = vec![Default::default(); holds.len()];
        for (place, (hold, holders)) in holds {
            let [user, job, namespace] =
                [0, 1, 2].map(|at| self.holdings[at].add(holders[at], hold));
            times[place] = [hold.time(), user, job, namespace];
        }
        times
    }
}

fn unix_ns(time: SystemTime) -> i128 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as i128
}
