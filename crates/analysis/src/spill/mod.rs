//! Puts any number of events in time order, through a temporary file.

mod event;

use std::io;

pub use event::Event;
use hsatrace_trace::sort::{Sorted, Sorter};

/// Events that are sorted in memory at a time.
const RUN_EVENTS: usize = 1 << 16;

/// Events of one kind from one source are mostly in order, so each pair is a source to the sorter.
const SOURCES: usize = 16;
const KINDS: usize = Event::CALLER as usize + 1;

/// Events in order of `start`.
pub type Events = Sorted<Event>;

pub struct Spill {
    sorter: Sorter<Event>,
    failure: Option<io::Error>,
}

impl Default for Spill {
    fn default() -> Self {
        let sorter = Sorter::new(RUN_EVENTS * size_of::<Event>(), SOURCES * KINDS);
        Self { sorter, failure: None }
    }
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
        if self.failure.is_some() {
            return;
        }
        let event = Event { start, end, detail, id: id as u32, kind };
        if let Err(error) = self.sorter.push(source % SOURCES * KINDS + kind as usize, event) {
            self.failure = Some(error);
        }
    }

    pub fn finish(self) -> io::Result<Events> {
        self.failure.map_or_else(|| self.sorter.finish(), Err)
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
        spill.finish().unwrap().for_each(|event| seen.push(*event)).unwrap();
        assert!(seen.is_sorted_by_key(|event| event.start));
        seen.sort_by_key(|event| event.id);
        assert!(seen == events);
    }
}
