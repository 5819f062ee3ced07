//! Finds the communicators in a heap of any size, by reading about a thirtieth of it.
//!
//! Nothing that RCCL always has points to them. But each begins with its channels, 54 KB in which
//! no kilobyte is all zeros, and then has 108 KB of zeros: room for graphs that no machine fills.
//! So samples are taken all over the heap, and only a stretch that ends in zeros is read whole.

use std::{ops::Range, time::Instant};

use super::{Layout, MAGIC};
use crate::process::{
    Memory, Target,
    maps::Mapping,
    resident::{PAGE, PRESENT, SWAPPED},
};

const STRIDE: u64 = 32 << 10;
const SAMPLE_BYTES: usize = 1 << 10;
/// So many samples in a row fall into a communicator's zeros.
const ZERO_SAMPLES: u32 = 2;
/// Four times what the channels take today.
const MAX_CHANNEL_BYTES: u64 = 256 << 10;
/// A smaller communicator has no room for graphs, and so only reading all finds it.
const MIN_SPARSE_BYTES: u32 = 512 << 10;
/// How much memory is asked about at a time.
const BLOCK: u64 = 16 << 20;
const MAX_COMMUNICATORS: usize = 4096;

/// The address of each communicator, or `None` if there are too many or the time runs out.
pub fn search(
    target: &Target,
    maps: &[Mapping],
    layout: &Layout,
    deadline: Instant,
) -> Option<Vec<u64>> {
    let mut found = Vec::new();
    for range in heaps(maps).into_iter().filter(|it| it.end - it.start > layout.end.into()) {
        let mut heap = Heap { target, range: range.clone(), block: 0..0, entries: Vec::new() };
        let (mut stretch, mut zeros) = (None, 0);
        for at in range.clone().step_by(STRIDE as usize) {
            (Instant::now() < deadline && found.len() <= MAX_COMMUNICATORS).then_some(())?;
            if layout.end < MIN_SPARSE_BYTES {
                found.extend(heap.scan(at..at + STRIDE, layout));
            } else if heap.is_zero(at) {
                zeros += 1;
                let Some(Range { start, end }) = stretch.take_if(|_| zeros == ZERO_SAMPLES) else {
                    continue;
                };
                let start = u64::max(start, end - MAX_CHANNEL_BYTES.min(end));
                found.extend(heap.scan(start.saturating_sub(STRIDE)..end, layout));
            } else {
                (stretch, zeros) = (Some(stretch.map_or(at, |it| it.start)..at + PAGE), 0);
            }
        }
    }
    Some(found)
}

/// Where an allocator gets its memory. Neighbours are joined, since a block may span them.
fn heaps(maps: &[Mapping]) -> Vec<Range<u64>> {
    let mut heaps: Vec<Range<u64>> = Vec::new();
    for Mapping { range, .. } in
        maps.iter().filter(|it| &it.permissions == b"rw-p" && it.inode == 0)
    {
        match heaps.last_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ => heaps.push(range.clone()),
        }
    }
    heaps
}

/// Reads only pages that have been written, so that none is made for our sake.
struct Heap<'a> {
    target: &'a Target,
    range: Range<u64>,
    /// The addresses that `entries`, from the page map, are of.
    block: Range<u64>,
    entries: Vec<u64>,
}

impl Heap<'_> {
    fn entry(&mut self, address: u64) -> u64 {
        if !self.block.contains(&address) {
            let start = address.saturating_sub(2 * MAX_CHANNEL_BYTES) / PAGE * PAGE;
            self.block = start..start + BLOCK;
            self.entries =
                self.target.residence.entries(&self.block).unwrap_or_default().into_vec();
        }
        self.entries.get(((address - self.block.start) / PAGE) as usize).copied().unwrap_or(0)
    }

    fn read(&mut self, address: u64, words: &mut [u64]) -> bool {
        let bytes = bytemuck::cast_slice_mut(words);
        self.range.contains(&address)
            && self.entry(address) & (PRESENT | SWAPPED) != 0
            && self.target.faulting().read_into(address, bytes).is_some()
    }

    /// A page in swap is not brought back to be sampled: it may be anything.
    fn is_zero(&mut self, address: u64) -> bool {
        let mut sample = [0; SAMPLE_BYTES / 8];
        self.entry(address) & SWAPPED != 0
            || !self.read(address, &mut sample)
            || sample == [0; SAMPLE_BYTES / 8]
    }

    fn scan(&mut self, pages: Range<u64>, layout: &Layout) -> Vec<u64> {
        let (mut words, mut found) = ([0; PAGE as usize / 8], Vec::new());
        for page in pages.step_by(PAGE as usize) {
            if self.read(page, &mut words) && words.contains(&MAGIC) {
                let places = (page..).step_by(8).zip(words).filter(|it| it.1 == MAGIC);
                found.extend(places.map(|it| it.0));
            }
        }
        let end = |start: u64| self.target.read::<u64>(start + u64::from(layout.end));
        found.retain(|&start| end(start) == Some(MAGIC));
        found
    }
}
