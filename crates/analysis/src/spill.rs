//! Puts any number of events in time order, through a temporary file.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    fs::File,
    io::{self, Write},
    ops::Range,
    os::unix::fs::FileExt,
};

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

/// Events that are sorted in memory at a time.
const RUN_EVENTS: usize = 1 << 17;
/// Events that are read ahead, over all runs.
const READ_AHEAD_EVENTS: usize = 1 << 19;

/// Something that happened. What `id` and `detail` mean depends on `kind`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Event {
    pub start: u64,
    pub end: u64,
    pub detail: u64,
    pub id: u32,
    pub kind: u32,
}

impl Event {
    /// A site's kernel, by the GPU's stamps. `detail` is its submit time, or else its start.
    pub const MEASURED: u32 = 0;
    /// A site's kernel, of which we know one instant.
    pub const UNMEASURED: u32 = 1;
    /// A site's kernel headed its queue for `detail` samples.
    pub const SAMPLED: u32 = 2;
    /// A barrier headed a queue.
    pub const BLOCKED: u32 = 3;
    /// A function was called. `detail` is the process's row, and the thread below it.
    pub const CALL: u32 = 4;
    /// A range of a marker's row. `detail` is 1 unless the selection cut its start.
    pub const MARKER: u32 = 5;
    /// A pool gained `detail` bytes.
    pub const ALLOCATE: u32 = 6;
    /// A pool lost `detail` bytes.
    pub const FREE: u32 = 7;
    /// The first of a row of incidents.
    pub const INCIDENT: u32 = 8;
}

#[derive(Default)]
pub struct Spill {
    /// If set, events are thrown away.
    pub off: bool,
    newest: Vec<Event>,
    file: Option<File>,
    runs: usize,
    failure: Option<io::Error>,
}

impl Spill {
    #[inline]
    pub fn push(&mut self, kind: u32, id: usize, (start, end): (u64, u64), detail: u64) {
        if self.off {
            return;
        }
        self.newest.push(Event { start, end, detail, id: id as u32, kind });
        if self.newest.len() == RUN_EVENTS {
            self.failure = self.write_run().err();
            self.off = self.failure.is_some();
        }
    }

    #[cold]
    fn write_run(&mut self) -> io::Result<()> {
        self.newest.sort_by_key(|event| event.start);
        let file = self.file.take().map_or_else(tempfile::tempfile, Ok)?;
        self.file.insert(file).write_all(cast_slice(&self.newest))?;
        self.newest.clear();
        self.runs += 1;
        Ok(())
    }

    /// Visits every event, in order of `start`.
    pub fn for_each(&mut self, mut visit: impl FnMut(&Event)) -> io::Result<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        self.newest.sort_by_key(|event| event.start);
        let Some(file) = &self.file else {
            self.newest.iter().for_each(visit);
            return Ok(());
        };
        let ahead = (READ_AHEAD_EVENTS / self.runs).clamp(16, 2048);
        let stored =
            |run| Run { unread: run * RUN_EVENTS..(run + 1) * RUN_EVENTS, ..Run::default() };
        let mut runs: Vec<_> = (0..self.runs).map(stored).collect();
        runs.push(Run { events: self.newest.clone(), ..Run::default() });
        let mut fronts: BinaryHeap<_> = (0..runs.len()).map(|run| Reverse((0, run))).collect();
        while let Some(Reverse((_, place))) = fronts.pop() {
            // Runs overlap little, so one is followed for as long as it leads.
            let rival = fronts.peek().map_or(u64::MAX, |front| front.0.0);
            let run = &mut runs[place];
            while let Some(event) = run.front(file, ahead)? {
                if event.start > rival {
                    fronts.push(Reverse((event.start, place)));
                    break;
                }
                visit(event);
                run.at += 1;
            }
        }
        Ok(())
    }
}

#[derive(Default)]
struct Run {
    events: Vec<Event>,
    at: usize,
    unread: Range<usize>,
}

impl Run {
    #[inline]
    fn front(&mut self, file: &File, ahead: usize) -> io::Result<Option<&Event>> {
        if self.at == self.events.len() {
            self.events.resize(ahead.min(self.unread.len()), Event::default());
            let offset = self.unread.start * size_of::<Event>();
            file.read_exact_at(cast_slice_mut(&mut self.events), offset as u64)?;
            self.unread.start += self.events.len();
            self.at = 0;
        }
        Ok(self.events.get(self.at))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_beyond_memory_come_back_in_order() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut times: Vec<_> =
            (0..RUN_EVENTS as u64 * 5 / 2).map(|t| rng.u64(t..=t * 2)).collect();
        let (mut spill, mut seen) = (Spill::default(), Vec::new());
        times.iter().for_each(|&time| spill.push(Event::CALL, 0, (time, time), 0));
        spill.for_each(|event| seen.push(event.start)).unwrap();
        times.sort_unstable();
        assert_eq!(spill.runs, 2);
        assert!(seen == times);
    }
}
