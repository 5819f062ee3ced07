//! Puts any number of events in time order, through a temporary file.

mod event;

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    fs::File,
    io::{self, Write},
    mem,
    ops::Range,
    os::unix::fs::FileExt,
};

use bytemuck::{cast_slice, cast_slice_mut};
pub use event::Event;

/// Events that are sorted in memory at a time.
const RUN_EVENTS: usize = 1 << 16;
/// Words that are read ahead, over all runs.
const READ_AHEAD_WORDS: usize = 1 << 22;

/// Events of one kind from one source are mostly in order. Keeping them apart until they are
/// sorted leaves the sort only a few sequences to merge.
const SOURCES: usize = 16;
const KINDS: usize = Event::INCIDENT as usize + 1;

#[derive(Default)]
pub struct Spill {
    /// If set, events are thrown away.
    pub off: bool,
    unsorted: [[Vec<Event>; KINDS]; SOURCES],
    count: usize,
    newest: Vec<Event>,
    file: Option<File>,
    /// Where each run lies in the file, in words.
    runs: Vec<Range<usize>>,
    words: Vec<u32>,
    failure: Option<io::Error>,
}

impl Spill {
    /// `source` is any number for the queue or the process that it came from.
    #[inline(always)]
    pub fn push(
        &mut self,
        kind: u32,
        source: usize,
        id: usize,
        (start, end): (u64, u64),
        detail: u64,
    ) {
        if self.off {
            return;
        }
        let event = Event { start, end, detail, id: id as u32, kind };
        self.unsorted[source % SOURCES][kind as usize].push(event);
        self.count += 1;
        if self.count.is_multiple_of(RUN_EVENTS) {
            self.failure = self.write_run().err();
            self.off = self.failure.is_some();
        }
    }

    fn sort(&mut self) {
        for events in self.unsorted.as_flattened_mut() {
            let used = events.len();
            self.newest.append(events);
            events.shrink_to(4 * used);
        }
        self.newest.sort_by_key(|event| event.start);
    }

    #[cold]
    fn write_run(&mut self) -> io::Result<()> {
        self.sort();
        self.words.clear();
        self.newest.drain(..).fold(0, |previous, event| {
            event.pack(previous, &mut self.words);
            event.start
        });
        let file = self.file.take().map_or_else(tempfile::tempfile, Ok)?;
        self.file.insert(file).write_all(cast_slice(&self.words))?;
        let start = self.runs.last().map_or(0, |run| run.end);
        self.runs.push(start..start + self.words.len());
        Ok(())
    }

    /// Visits every event, in order of `start`.
    pub fn for_each(&mut self, mut visit: impl FnMut(&Event)) -> io::Result<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        if self.file.is_some() {
            self.write_run()?
        } else {
            self.sort()
        }
        let Some(file) = &self.file else {
            self.newest.iter().for_each(visit);
            return Ok(());
        };
        let ahead = (READ_AHEAD_WORDS / self.runs.len()).clamp(64, 1 << 13);
        let (mut runs, mut fronts) = (Vec::new(), BinaryHeap::new());
        for unread in self.runs.iter().cloned() {
            let mut run = Run { unread, ..Run::default() };
            if run.advance(file, ahead)? {
                fronts.push(Reverse((run.front.start, runs.len())));
                runs.push(run);
            }
        }
        while let Some(Reverse((_, place))) = fronts.pop() {
            // Runs overlap little, so one is followed for as long as it leads.
            let rival = fronts.peek().map_or(u64::MAX, |front| front.0.0);
            let run = &mut runs[place];
            let mut has_more = true;
            while has_more && run.front.start <= rival {
                visit(&run.front);
                has_more = run.advance(file, ahead)?;
            }
            fronts.extend(has_more.then_some(Reverse((run.front.start, place))));
        }
        Ok(())
    }
}

#[derive(Default)]
struct Run {
    front: Event,
    words: Vec<u32>,
    at: usize,
    unread: Range<usize>,
}

impl Run {
    /// Moves `front` to the next event, if there is one.
    #[inline(always)]
    fn advance(&mut self, file: &File, ahead: usize) -> io::Result<bool> {
        if self.words.len() - self.at < Event::MAX_WORDS && !self.refill(file, ahead)? {
            return Ok(false);
        }
        self.at += self.front.unpack_next(&self.words[self.at..]);
        Ok(true)
    }

    /// Gives whether any words are left.
    #[cold]
    fn refill(&mut self, file: &File, ahead: usize) -> io::Result<bool> {
        let more = ahead.min(self.unread.len());
        self.words.drain(..mem::take(&mut self.at));
        let kept = self.words.len();
        self.words.resize(kept + more, 0);
        let offset = self.unread.start * size_of::<u32>();
        file.read_exact_at(cast_slice_mut(&mut self.words[kept..]), offset as u64)?;
        self.unread.start += more;
        Ok(!self.words.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_beyond_memory_come_back_in_order() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut spill, mut events) = (Spill::default(), Vec::new());
        for id in 0..RUN_EVENTS as u32 * 5 / 2 {
            let [start, length, detail] = [(); 3].map(|()| rng.u64(..1 << 63) >> rng.u32(..64));
            let event = Event { start, end: start + length, detail, id, kind: id % KINDS as u32 };
            spill.push(event.kind, id as usize, id as usize, (start, event.end), detail);
            events.push(event);
        }
        let mut seen = Vec::new();
        spill.for_each(|event| seen.push(*event)).unwrap();
        assert!(spill.runs.len() == 3 && seen.is_sorted_by_key(|event| event.start));
        seen.sort_by_key(|event| event.id);
        assert!(seen == events);
    }
}
