//! Packed values under keys of four words, for [`hsatrace_trace::sort`] to put in order.

use std::{io, ops::Range};

use hsatrace_trace::sort::{self, Entry};

use super::Pack;

/// Values come back in the order of these, and in the order given where they are equal.
pub(crate) type Key = [u64; 4];

#[derive(Clone, Copy, Default)]
struct Keyed {
    key: Key,
    start: u32,
    length: u32,
}

impl Entry for Keyed {
    /// Wide numbers compare with no branch, and arrays with one for each word.
    type Key = (u128, u128);

    #[inline(always)]
    fn key(&self) -> Self::Key {
        let [a, b, c, d] = self.key.map(u128::from);
        (a << 64 | b, c << 64 | d)
    }

    #[inline(always)]
    fn value(&self) -> Range<usize> {
        self.start as usize..self.start as usize + self.length as usize
    }

    /// The key is given by the bits in which it differs from the key before.
    #[inline(always)]
    fn pack(&self, previous: &Self, out: &mut Vec<u8>) {
        self.length.pack(out);
        difference(self.key, previous.key).pack(out);
    }

    #[inline(always)]
    fn unpack(previous: &Self, bytes: &mut &[u8]) -> Option<Self> {
        let length = u32::unpack(bytes)?;
        Some(Self { key: difference(Key::unpack(bytes)?, previous.key), start: 0, length })
    }
}

fn difference(a: Key, b: Key) -> Key {
    std::array::from_fn(|word| a[word] ^ b[word])
}

pub(crate) struct Sorter(sort::Sorter<Keyed>);

impl Sorter {
    /// A sorter that goes to disk each time that it holds `memory_bytes`.
    pub fn new(memory_bytes: usize) -> Self {
        Self(sort::Sorter::new(memory_bytes, 1))
    }

    /// Adds the value that `pack` appends to its argument.
    pub fn push(&mut self, key: Key, pack: impl FnOnce(&mut Vec<u8>)) -> io::Result<()> {
        let values = self.0.values();
        let start = values.len() as u32;
        pack(values);
        let length = values.len() as u32 - start;
        self.0.push(0, Keyed { key, start, length })
    }

    pub fn finish(self) -> io::Result<Sorted> {
        self.0.finish().map(Sorted)
    }
}

pub(crate) struct Sorted(sort::Sorted<Keyed>);

impl Sorted {
    /// The key of the next value.
    pub fn peek(&self) -> Option<Key> {
        self.0.peek().map(|(entry, _)| entry.key)
    }

    /// Takes the next value, which `unpack` decodes.
    #[inline(always)]
    pub fn next_with<T>(
        &mut self,
        unpack: impl FnOnce(&mut &[u8]) -> Option<T>,
    ) -> io::Result<Option<(Key, T)>> {
        let Some((&Keyed { key, .. }, mut bytes)) = self.0.peek() else { return Ok(None) };
        let damaged = || io::Error::other("a temporary file was damaged");
        let value = unpack(&mut bytes).ok_or_else(damaged)?;
        self.0.advance()?;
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
    fn property_keys_and_values_come_back_in_order_whatever_spills() {
        for seed in cases(40) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut sorter = Sorter::new(1 << rng.u32(6..22));
            let mut expected = Vec::new();
            for number in 0..rng.usize(..400) {
                let key = [rng.u64(..2), u64::MAX - rng.u64(..9), 0, rng.u64(..2) << 40];
                let padding = if rng.u8(..100) == 0 { 100_000 } else { rng.usize(..300) };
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
