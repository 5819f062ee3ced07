//! GPU time that counts a GPU once for each holder, however many of their processes share it.

use std::{
    collections::HashMap,
    hash::Hash,
    time::{Duration, SystemTime},
};

use super::{Entry, Query};
use crate::daemon::spans::Spans;

/// A holder is a `K`: a user, a job or a namespace.
pub struct Holdings<K> {
    /// For each host and boot: its number, and when it booted by the first line that tells.
    boots: HashMap<[Option<String>; 2], (usize, Option<SystemTime>)>,
    /// By holder, boot and GPU.
    held: HashMap<(K, usize, u32), Spans>,
}

impl<K> Default for Holdings<K> {
    fn default() -> Self {
        Self { boots: HashMap::new(), held: HashMap::new() }
    }
}

impl<K: Clone + Eq + Hash> Holdings<K> {
    /// Gives the time that this process adds to its holder's, within the query.
    pub fn add(&mut self, holder: K, entry: &Entry, query: &Query) -> Duration {
        let (count, boot_time) =
            (self.boots.len(), entry.boot_time.as_deref().and_then(super::time));
        let key = [entry.host.clone(), entry.boot_id.clone()];
        let (boot, first) = self.boots.entry(key).or_insert((count, None));
        *first = first.or(boot_time);
        // Lines from before and after a step of the wall clock are put on one clock.
        let step = boot_time.zip(*first).map_or(0, |(own, first)| unix_ns(own) - unix_ns(first));
        let Some(span) = query.held(entry) else { return Duration::ZERO };
        let [start, end] = span.map(|time| (unix_ns(time) - step).clamp(0, u64::MAX.into()) as u64);
        let cover = |gpu_id| {
            self.held.entry((holder.clone(), *boot, gpu_id)).or_default().cover(start, end)
        };
        let added = query.gpus(entry).map(cover).map(Duration::from_nanos);
        added.fold(Duration::ZERO, Duration::saturating_add)
    }
}

fn unix_ns(time: SystemTime) -> i128 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as i128
}
