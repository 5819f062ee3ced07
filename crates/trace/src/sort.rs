//! A stable sort of more entries than memory holds. Sorted runs go to one temporary file, and are
//! merged as they are read. Not a stable interface.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    env,
    fs::File,
    io::{self, Write},
    mem,
    ops::Range,
    os::unix::fs::FileExt,
};

/// How much is written at a time.
const WRITE_BYTES: usize = 256 << 10;
/// How much is read ahead, over all runs.
const READ_AHEAD_BYTES: usize = 16 << 20;
/// How much of one run is read at a time, at most.
const MAX_READ_BYTES: usize = 32 << 10;

/// What is sorted. It is small, and may stand for a value of any length.
pub trait Entry: Copy + Default {
    /// What entries are ordered by.
    type Key: Copy + Ord;

    /// Its place in the order.
    fn key(&self) -> Self::Key;

    /// Where its value lies in [`Sorter::values`]. Only the length has to survive packing.
    fn value(&self) -> Range<usize> {
        0..0
    }

    /// Appends it to `out`. `previous` is the entry before it in its run, or the default.
    fn pack(&self, previous: &Self, out: &mut Vec<u8>);

    /// Takes an entry from the start of `bytes`, unless they end before it does.
    fn unpack(previous: &Self, bytes: &mut &[u8]) -> Option<Self>;
}

/// Takes entries in any order. Those of one source with equal keys stay in the order given.
pub struct Sorter<E> {
    memory_bytes: usize,
    /// The run that is being filled, by source.
    sources: Vec<Vec<E>>,
    count: usize,
    values: Vec<u8>,
    /// Room for sorting several sources together, which is kept from one run to the next.
    joined: Vec<E>,
    file: Option<File>,
    /// Where each run lies in the file.
    runs: Vec<Range<u64>>,
}

impl<E: Entry> Sorter<E> {
    /// A sorter that goes to disk each time that it holds `memory_bytes`. If each of the `sources`
    /// is mostly in order, sorting a run only has to merge them.
    pub fn new(memory_bytes: usize, sources: usize) -> Self {
        Self {
            memory_bytes,
            sources: vec![Vec::new(); sources],
            count: 0,
            values: Vec::new(),
            joined: Vec::new(),
            file: None,
            runs: Vec::new(),
        }
    }

    /// Where to append an entry's value, just before the entry is pushed.
    pub fn values(&mut self) -> &mut Vec<u8> {
        &mut self.values
    }

    /// Adds an entry.
    #[inline(always)]
    pub fn push(&mut self, source: usize, entry: E) -> io::Result<()> {
        self.sources[source].push(entry);
        self.count += 1;
        if self.count * size_of::<E>() + self.values.len() >= self.memory_bytes {
            self.spill().map_err(in_temporary_file)?;
        }
        Ok(())
    }

    #[cold]
    fn spill(&mut self) -> io::Result<()> {
        let mut file = self.file.take().map_or_else(tempfile::tempfile, Ok)?;
        let start = self.runs.last().map_or(0, |run| run.end);
        let length = self.write_run(&mut file)?;
        self.runs.push(start..start + length as u64);
        self.file = Some(file);
        Ok(())
    }

    /// Writes out the entries in memory, each followed by its value, and gives their size.
    fn write_run(&mut self, out: &mut impl Write) -> io::Result<usize> {
        let entries = match &mut self.sources[..] {
            [only] => only,
            sources => {
                for source in sources {
                    let used = source.len();
                    self.joined.append(source);
                    source.shrink_to(4 * used);
                }
                &mut self.joined
            }
        };
        entries.sort_by_key(E::key);
        let (mut previous, mut bytes, mut length) = (&E::default(), Vec::new(), 0);
        for entry in entries.iter() {
            entry.pack(previous, &mut bytes);
            bytes.extend_from_slice(&self.values[entry.value()]);
            previous = entry;
            if bytes.len() >= WRITE_BYTES {
                out.write_all(&bytes)?;
                length += bytes.len();
                bytes.clear();
            }
        }
        out.write_all(&bytes)?;
        entries.clear();
        self.values.clear();
        self.count = 0;
        Ok(length + bytes.len())
    }

    /// Ends the input. A sorter that never filled its memory needs no file.
    pub fn finish(mut self) -> io::Result<Sorted<E>> {
        let mut only_run = Run::default();
        let runs = if self.file.is_some() {
            self.spill().map_err(in_temporary_file)?;
            self.runs.iter().map(|place| Run { place: place.clone(), ..Run::default() }).collect()
        } else {
            self.write_run(&mut only_run.buffer)?;
            vec![only_run]
        };
        let read_bytes = (READ_AHEAD_BYTES / runs.len()).clamp(256, MAX_READ_BYTES);
        let store = self.file.map(|file| Store { file, read_bytes });
        let mut sorted = Sorted { store, runs, leader: None, others: BinaryHeap::new() };
        sorted.rewind()?;
        Ok(sorted)
    }
}

fn in_temporary_file(error: io::Error) -> io::Error {
    let place = env::temp_dir();
    let fix = "set TMPDIR to a directory with room";
    io::Error::other(format!(
        "cannot write a temporary file in {}: {error}; {fix}",
        place.display()
    ))
}

/// The temporary file, once it is being read.
struct Store {
    file: File,
    read_bytes: usize,
}

#[derive(Default)]
struct Run<E> {
    /// Where it lies in the file.
    place: Range<u64>,
    read_bytes: u64,
    buffer: Vec<u8>,
    front: E,
    /// Where the value of `front` lies in `buffer`.
    value: Range<usize>,
}

impl<E: Entry> Run<E> {
    /// Moves `front` to the next entry, if there is one.
    #[inline(always)]
    fn advance(&mut self, store: Option<&Store>) -> io::Result<bool> {
        loop {
            let mut rest = &self.buffer[self.value.end..];
            if let Some(entry) = E::unpack(&self.front, &mut rest)
                && entry.value().len() <= rest.len()
            {
                let start = self.buffer.len() - rest.len();
                (self.front, self.value) = (entry, start..start + entry.value().len());
                return Ok(true);
            }
            if !store.map_or(Ok(false), |store| self.refill(store))? {
                return Ok(false);
            }
        }
    }

    /// Gives whether there was more to read.
    #[cold]
    fn refill(&mut self, store: &Store) -> io::Result<bool> {
        let offset = self.place.start + self.read_bytes;
        let more = (self.place.end - offset).min(store.read_bytes as u64);
        self.buffer.drain(..mem::take(&mut self.value).end);
        let kept = self.buffer.len();
        self.buffer.resize(kept + more as usize, 0);
        store.file.read_exact_at(&mut self.buffer[kept..], offset)?;
        self.read_bytes += more;
        Ok(more > 0)
    }
}

/// The entries of a [`Sorter`], in order.
pub struct Sorted<E: Entry> {
    store: Option<Store>,
    runs: Vec<Run<E>>,
    /// The run with the next entry. Runs seldom overlap, so it stays out of the heap while it leads.
    leader: Option<usize>,
    /// The other runs' next keys. A run's number breaks a tie, which keeps the sort stable.
    others: BinaryHeap<Reverse<(E::Key, usize)>>,
}

impl<E: Entry> Sorted<E> {
    /// Goes back to the first entry.
    fn rewind(&mut self) -> io::Result<()> {
        self.others.clear();
        for (number, run) in self.runs.iter_mut().enumerate() {
            (run.read_bytes, run.front, run.value) = (0, E::default(), 0..0);
            if self.store.is_some() {
                run.buffer.clear();
            }
            if run.advance(self.store.as_ref())? {
                self.others.push(Reverse((run.front.key(), number)));
            }
        }
        self.leader = self.others.pop().map(|Reverse((_, number))| number);
        Ok(())
    }

    /// The next entry, and its value.
    #[inline(always)]
    pub fn peek(&self) -> Option<(&E, &[u8])> {
        let run = &self.runs[self.leader?];
        Some((&run.front, &run.buffer[run.value.clone()]))
    }

    /// Moves past the next entry.
    #[inline(always)]
    pub fn advance(&mut self) -> io::Result<()> {
        let Some(number) = self.leader else { return Ok(()) };
        let has_more = self.runs[number].advance(self.store.as_ref())?;
        self.choose_leader(number, has_more);
        Ok(())
    }

    /// Visits every entry from the first, faster than [`Self::advance`] can.
    pub fn for_each(&mut self, mut visit: impl FnMut(&E)) -> io::Result<()> {
        self.rewind()?;
        while let Some(number) = self.leader {
            let (run, rival) = (&mut self.runs[number], self.others.peek().map(|it| it.0.0));
            let has_more = loop {
                visit(&run.front);
                let has_more = run.advance(self.store.as_ref())?;
                if !has_more || rival.is_some_and(|rival| rival <= run.front.key()) {
                    break has_more;
                }
            };
            self.choose_leader(number, has_more);
        }
        Ok(())
    }

    /// Chooses anew, once the leading run `number` has advanced.
    #[inline(always)]
    fn choose_leader(&mut self, number: usize, has_more: bool) {
        let own = (self.runs[number].front.key(), number);
        if !has_more {
            self.leader = self.others.pop().map(|Reverse((_, number))| number);
        } else if let Some(mut rival) = self.others.peek_mut().filter(|rival| rival.0 < own) {
            self.leader = Some(mem::replace(&mut rival.0, own).1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::cases;

    #[derive(Clone, Copy, Default)]
    struct Text {
        key: u8,
        start: usize,
        length: u32,
    }

    impl Entry for Text {
        type Key = u8;

        fn key(&self) -> u8 {
            self.key
        }

        fn value(&self) -> Range<usize> {
            self.start..self.start + self.length as usize
        }

        fn pack(&self, previous: &Self, out: &mut Vec<u8>) {
            out.push(self.key - previous.key);
            out.extend(self.length.to_le_bytes());
        }

        fn unpack(previous: &Self, bytes: &mut &[u8]) -> Option<Self> {
            let key = previous.key + bytes.split_off_first()?;
            let length = u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?);
            Some(Self { key, start: 0, length })
        }
    }

    #[test]
    fn property_the_order_is_that_of_a_stable_sort_whatever_spills() {
        for seed in cases(40) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let sources = rng.usize(1..4);
            let mut sorter = Sorter::new(1 << rng.u32(6..22), sources);
            let mut expected = Vec::new();
            for number in 0..rng.usize(..400) {
                let padding =
                    if rng.u8(..100) == 0 { 3 * MAX_READ_BYTES } else { rng.usize(..300) };
                let value = format!("{number}{}", " ".repeat(padding)).into_bytes();
                let (key, start) = (rng.u8(..20), sorter.values().len());
                sorter.values().extend(&value);
                let entry = Text { key, start, length: value.len() as u32 };
                sorter.push(usize::from(key) % sources, entry).unwrap();
                expected.push((key, value));
            }
            expected.sort_by_key(|(key, _)| *key);
            let mut sorted = sorter.finish().unwrap();
            let mut found = Vec::new();
            while let Some((entry, value)) = sorted.peek() {
                found.push((entry.key, value.to_vec()));
                sorted.advance().unwrap();
            }
            assert!(found == expected, "seed {seed}");
            let mut again = Vec::new();
            sorted.for_each(|entry| again.push((entry.key, entry.length as usize))).unwrap();
            let lengths = expected.iter().map(|(key, value)| (*key, value.len()));
            assert!(lengths.eq(again), "seed {seed}");
        }
    }
}
