//! An event, and its short form in the temporary file.

use hsatrace_trace::sort::Entry;

/// Something that happened. What `id` and `detail` mean depends on `kind`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Event {
    pub start: u64,
    pub end: u64,
    pub detail: u64,
    pub id: u32,
    pub kind: u32,
}

impl Event {
    /// A site's kernel, by the GPU's stamps. `detail` is its wait since it was submitted, if known.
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

impl Entry for Event {
    type Key = u64;

    #[inline(always)]
    fn key(&self) -> u64 {
        self.start
    }

    /// Appends a word of id, kind and three sizes, and then each number in as many words as its
    /// size says. Most numbers are zero or small.
    #[inline(always)]
    fn pack(&self, previous: &Self, out: &mut Vec<u8>) {
        debug_assert!(self.id < 1 << 22, "no table has that many rows");
        let numbers = [self.start - previous.start, self.end - self.start, self.detail];
        let sizes = numbers.map(|number| u32::from(number > 0) + u32::from(number >> 32 > 0));
        let head = self.id << 10 | self.kind << 6 | sizes[2] << 4 | sizes[1] << 2 | sizes[0];
        out.extend_from_slice(&head.to_le_bytes());
        for (number, size) in numbers.into_iter().zip(sizes) {
            out.extend_from_slice(&number.to_le_bytes());
            out.truncate(out.len() + 4 * size as usize - 8);
        }
    }

    #[inline(always)]
    fn unpack(previous: &Self, bytes: &mut &[u8]) -> Option<Self> {
        let mut word = || {
            let (word, rest) = bytes.split_first_chunk()?;
            *bytes = rest;
            Some(u32::from_le_bytes(*word))
        };
        let head = word()?;
        let mut number = |shift: u32| match head >> shift & 3 {
            0 => Some(0),
            1 => word().map(u64::from),
            _ => Some(u64::from(word()?) | u64::from(word()?) << 32),
        };
        let (distance, length, detail) = (number(0)?, number(2)?, number(4)?);
        let start = previous.start + distance;
        Some(Self { start, end: start + length, detail, id: head >> 10, kind: head >> 6 & 15 })
    }
}
