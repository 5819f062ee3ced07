//! RCCL's communicators, and the operations that its kernels were given.
//!
//! None of this is an interface of RCCL. So each offset comes from the library's code or from the
//! shape of the data, and what fails a check is unknown.

mod functions;
mod launch;
mod search;
#[cfg(test)]
mod tests;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
pub use functions::Functions;
use hsatrace_trace::Address;
pub use launch::{Launch, Transfer};
pub use search::search;
use serde::{Deserialize, Serialize};

use super::{Memory, Target, resident::PAGE};

/// The first and the last word of a communicator. Freeing it clears both.
pub const MAGIC: u64 = 0x0280_0280_0280_0280;
/// Far more ranks than any job has.
pub const MAX_RANKS: u32 = 1 << 20;
/// A word below this may be a pointer, which an old RCCL has in place of the hash.
const LEAST_HASH: u64 = 1 << 47;
/// A larger count of operations is something else.
const MAX_COUNT: u64 = 1 << 40;

/// Where one build of RCCL keeps things in a communicator.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    pub rank: u32,
    /// The last [`MAGIC`].
    pub end: u32,
    /// The count of each of [`Operation::COUNTED`], which older releases lack.
    pub counts: Option<u32>,
    /// The fields that go up by one. One of them counts the launches.
    pub counters: Vec<u32>,
    /// The library's own addresses of its variables.
    pub variables: Range<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    AllReduce,
    AllToAll,
    Send,
    Recv,
}

impl Operation {
    /// Those that RCCL counts, by its number for each.
    pub const COUNTED: [Self; 5] =
        [Self::Broadcast, Self::Reduce, Self::AllGather, Self::ReduceScatter, Self::AllReduce];
}

/// The part of a communicator that ends with its rank and size.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Identity {
    hash: u64,
    pub rank: u32,
    pub size: u32,
}

impl Identity {
    /// Where this part begins, given where the rank is.
    pub fn offset(rank_offset: u32) -> Option<u32> {
        rank_offset.checked_sub(std::mem::offset_of!(Self, rank) as u32)
    }

    /// `None` for one that is still being set up, has been destroyed, or is something else.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let read: Self = bytemuck::try_pod_read_unaligned(bytes).ok()?;
        (read.rank < read.size && read.size <= MAX_RANKS).then_some(read)
    }

    /// The same on each of its ranks.
    pub fn id(&self) -> Option<Address> {
        (self.hash >= LEAST_HASH).then_some(Address(self.hash))
    }
}

/// The words in a range that the caller has bounded. A page that was never written is zeros.
fn words(target: &Target, range: Range<u64>) -> Option<Vec<u64>> {
    let (mut words, mut at) = (Vec::new(), range.start / 8 * 8);
    while at < range.end {
        let count = (PAGE - at % PAGE).min(range.end - at).div_ceil(8) as usize;
        match target.residence.has_page(at) {
            true => words.extend(target.read_many::<u64>(at, count)?),
            false => words.resize(words.len() + count, 0),
        }
        at = at.checked_add(8 * count as u64)?;
    }
    Some(words)
}

/// A copy of a communicator, from its [`Identity`] to its end.
pub struct Communicator<'a> {
    pub identity: Identity,
    layout: &'a Layout,
    /// The offset of the first word.
    start: u32,
    words: Vec<u64>,
}

impl<'a> Communicator<'a> {
    pub fn read(target: &Target, layout: &'a Layout, address: u64) -> Option<Self> {
        let start = Identity::offset(layout.rank)?;
        let words = words(target, address + u64::from(start)..address + u64::from(layout.end) + 8)?;
        let identity = Identity::parse(bytemuck::cast_slice(words.get(..2)?))?;
        (words.last() == Some(&MAGIC)).then_some(Self { identity, layout, start, words })
    }

    fn word(&self, offset: u32) -> Option<u64> {
        self.words.get(offset.checked_sub(self.start)? as usize / 8).copied()
    }

    /// How many collectives of each kind it has launched, outside graphs.
    pub fn counts(&self) -> Option<Vec<(Operation, u64)>> {
        let offsets = (self.layout.counts?..).step_by(8);
        let count = |(kind, at)| Some((kind, self.word(at).filter(|&count| count < MAX_COUNT)?));
        Operation::COUNTED.into_iter().zip(offsets).map(count).collect()
    }

    /// Whether a kernel is its own. The kernel names the communicator's copy on the GPU.
    pub fn owns(&self, launch: &Launch) -> bool {
        self.words.contains(&launch.communicator)
    }

    pub fn may_have_launched(&self, kernels: u64) -> bool {
        self.layout.counters.iter().any(|&offset| self.word(offset) == Some(kernels))
    }
}
