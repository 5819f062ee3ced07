//! An event, and its short form in the temporary file.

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

    /// The most words that [`Event::pack`] gives.
    pub(super) const MAX_WORDS: usize = 7;

    /// Appends a word of id, kind and three sizes, and then each number in as many words as its
    /// size says. Most numbers are zero or small.
    #[inline]
    pub(super) fn pack(&self, previous_start: u64, words: &mut Vec<u32>) {
        debug_assert!(self.id < 1 << 22, "no table has that many rows");
        let numbers = [self.start - previous_start, self.end - self.start, self.detail];
        let sizes = numbers.map(|number| u32::from(number > 0) + u32::from(number >> 32 > 0));
        words.push(self.id << 10 | self.kind << 6 | sizes[2] << 4 | sizes[1] << 2 | sizes[0]);
        for (number, size) in numbers.into_iter().zip(sizes) {
            words.extend([number as u32, (number >> 32) as u32]);
            words.truncate(words.len() + size as usize - 2);
        }
    }

    /// Becomes the event after itself, which `words` starts with. Gives how many that took.
    #[inline(always)]
    pub(super) fn unpack_next(&mut self, words: &[u32]) -> usize {
        let (head, mut used) = (words[0], 1);
        let mut next = |shift: u32| {
            let size = (head >> shift) as usize & 3;
            let word = |place| if place < size { u64::from(words[used + place]) } else { 0 };
            let number = word(0) | word(1) << 32;
            used += size;
            number
        };
        let (distance, length, detail) = (next(0), next(2), next(4));
        let start = self.start + distance;
        *self = Self { start, end: start + length, detail, id: head >> 10, kind: head >> 6 & 15 };
        used
    }
}
