//! A stable merge sort: sorted runs go to one temporary file, and are merged as they are read.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, binary_heap::PeekMut},
    env,
    fs::File,
    io::{self, BufWriter, Seek, Write},
    ops::Range,
    os::unix::fs::FileExt,
};

use super::Pack;

/// Values come back in the order of these, and in the order given where they are equal.
pub(crate) type Key = [u64; 4];

/// How much of each run is read at a time.
const READ_BYTES: usize = 32 << 10;

pub(crate) struct Sorter {
    memory_bytes: usize,
    /// Each value of the run being filled, and where it lies in `values`.
    index: Vec<(Key, Range<u32>)>,
    values: Vec<u8>,
    file: Option<File>,
    runs: Vec<Run>,
}

impl Sorter {
    /// A sorter that goes to disk each time that it holds `memory_bytes`.
    pub fn new(memory_bytes: usize) -> Self {
        Self { memory_bytes, index: Vec::new(), values: Vec::new(), file: None, runs: Vec::new() }
    }

    /// Adds the value that `pack` appends to its argument.
    pub fn push(&mut self, key: Key, pack: impl FnOnce(&mut Vec<u8>)) -> io::Result<()> {
        let start = self.values.len() as u32;
        pack(&mut self.values);
        self.index.push((key, start..self.values.len() as u32));
        if self.values.len() + size_of_val(self.index.as_slice()) >= self.memory_bytes {
            self.spill().map_err(in_temporary_file)?;
        }
        Ok(())
    }

    fn spill(&mut self) -> io::Result<()> {
        let mut file = self.file.take().map_or_else(tempfile::tempfile, Ok)?;
        let start = file.stream_position()?;
        self.write_run(BufWriter::with_capacity(1 << 18, &file))?;
        self.runs.push(Run { on_disk: start..file.stream_position()?, ..Run::default() });
        self.file = Some(file);
        Ok(())
    }

    /// Writes each value after its length and its key, which is given by the bits in which it
    /// differs from the key before.
    fn write_run(&mut self, mut out: impl Write) -> io::Result<()> {
        // Wide numbers compare with no branch, and arrays with one for each word.
        let wide = |high: u64, low: u64| u128::from(high) << 64 | u128::from(low);
        self.index.sort_by_key(|&([a, b, c, d], _)| (wide(a, b), wide(c, d)));
        let (mut previous, mut head) = (Key::default(), Vec::new());
        for (key, place) in self.index.drain(..) {
            head.clear();
            place.len().pack(&mut head);
            difference(key, previous).pack(&mut head);
            previous = key;
            out.write_all(&head)?;
            out.write_all(&self.values[place.start as usize..place.end as usize])?;
        }
        self.values.clear();
        out.flush()
    }

    pub fn finish(mut self) -> io::Result<Sorted> {
        let mut last = Run::default();
        if self.file.is_some() {
            self.spill().map_err(in_temporary_file)?;
        } else {
            self.write_run(&mut last.buffer)?;
        }
        self.runs.push(last);
        let mut heads = BinaryHeap::new();
        for (number, run) in self.runs.iter_mut().enumerate() {
            if run.advance(self.file.as_ref())? {
                heads.push(Reverse((run.key, number)));
            }
        }
        Ok(Sorted { file: self.file, runs: self.runs, heads })
    }
}

fn difference(a: Key, b: Key) -> Key {
    std::array::from_fn(|word| a[word] ^ b[word])
}

fn in_temporary_file(error: io::Error) -> io::Error {
    let place = env::temp_dir();
    let fix = "set TMPDIR to a directory with room";
    io::Error::other(format!(
        "cannot write a temporary file in {}: {error}; {fix}",
        place.display()
    ))
}

fn damaged() -> io::Error {
    io::Error::other("a temporary file was damaged")
}

#[derive(Default)]
struct Run {
    /// What has not been read yet.
    on_disk: Range<u64>,
    buffer: Vec<u8>,
    key: Key,
    /// Where the value of `key` lies in `buffer`.
    value: Range<usize>,
}

impl Run {
    /// Moves to the next value, if there is one.
    fn advance(&mut self, file: Option<&File>) -> io::Result<bool> {
        loop {
            let mut rest = &self.buffer[self.value.end..];
            let head = usize::unpack(&mut rest).zip(Key::unpack(&mut rest));
            if let Some((length, key)) = head.filter(|(length, _)| *length <= rest.len()) {
                let start = self.buffer.len() - rest.len();
                (self.key, self.value) = (difference(key, self.key), start..start + length);
                return Ok(true);
            }
            let Some(file) = file.filter(|_| !self.on_disk.is_empty()) else { return Ok(false) };
            self.buffer.drain(..self.value.end);
            self.value = 0..0;
            let kept = self.buffer.len();
            let wanted = (self.on_disk.end - self.on_disk.start).min(READ_BYTES as u64);
            self.buffer.resize(kept + wanted as usize, 0);
            file.read_exact_at(&mut self.buffer[kept..], self.on_disk.start)?;
            self.on_disk.start += wanted;
        }
    }
}

pub(crate) struct Sorted {
    file: Option<File>,
    runs: Vec<Run>,
    /// Each run's next key. The run's number breaks a tie, which keeps the sort stable.
    heads: BinaryHeap<Reverse<(Key, usize)>>,
}

impl Sorted {
    /// The key of the next value.
    pub fn peek(&self) -> Option<Key> {
        self.heads.peek().map(|Reverse((key, _))| *key)
    }

    /// Takes the next value, which `unpack` decodes.
    #[inline(always)]
    pub fn next_with<T>(
        &mut self,
        unpack: impl FnOnce(&mut &[u8]) -> Option<T>,
    ) -> io::Result<Option<(Key, T)>> {
        let Some(mut head) = self.heads.peek_mut() else { return Ok(None) };
        let Reverse((key, number)) = *head;
        let run = &mut self.runs[number];
        let value = unpack(&mut &run.buffer[run.value.clone()]).ok_or_else(damaged)?;
        if run.advance(self.file.as_ref())? {
            *head = Reverse((run.key, number));
        } else {
            PeekMut::pop(head);
        }
        Ok(Some((key, value)))
    }

    pub fn next<T: Pack>(&mut self) -> io::Result<Option<(Key, T)>> {
        self.next_with(T::unpack)
    }

    /// Skips the values before `key`, and takes the next if it has that key.
    pub fn find<T: Pack>(&mut self, key: Key) -> io::Result<Option<T>> {
        while self.peek().is_some_and(|next| next < key) {
            self.next_with(|_| Some(()))?;
        }
        if self.peek() == Some(key) { Ok(self.next()?.map(|(_, value)| value)) } else { Ok(None) }
    }
}

#[cfg(test)]
mod tests {
    use hsatrace_trace::testing::cases;

    use super::*;

    #[test]
    fn property_the_order_is_that_of_a_stable_sort_whatever_spills() {
        for seed in cases(40) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut sorter = Sorter::new(1 << rng.u32(6..22));
            let mut expected = Vec::new();
            for number in 0..rng.usize(..400) {
                let key = [rng.u64(..2), u64::MAX - rng.u64(..9), 0, rng.u64(..2) << 40];
                let padding = if rng.u8(..100) == 0 { 3 * READ_BYTES } else { rng.usize(..300) };
                let value = format!("{number}{}", " ".repeat(padding));
                sorter.push(key, |out| value.pack(out)).unwrap();
                expected.push((key, value));
            }
            expected.sort_by_key(|(key, _)| *key);
            let mut sorted = sorter.finish().unwrap();
            let found: Vec<(Key, String)> = std::iter::from_fn(|| sorted.next().unwrap()).collect();
            assert!(found == expected, "seed {seed}");
        }
    }
}
