//! Reads the operations of one of RCCL's kernels from its arguments, as RCCL 2.27 has them.
//!
//! The arguments are a communicator, a mask of channels, where the works are, and a list of batches
//! for each channel. A batch names a device function and its works. Buffers' addresses are skipped.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Functions, Operation};
use crate::process::Memory;

/// The mask of channels has one of these lengths, in words.
const MASK_WORDS: [usize; 4] = [1, 2, 4, 8];
const MAX_BATCHES: usize = 1024;
const BATCH_BYTES: u64 = 16;
const TRANSFER_BYTES: u64 = 64;
/// A collective's work has two buffers before its counts, and more in each release.
const COUNTS_AT_WORD: std::ops::Range<u64> = 3..20;
const MAX_ELEMENTS: u64 = 1 << 40;

#[derive(Debug, Default, PartialEq)]
pub struct Launch {
    /// The address of its communicator's copy on the GPU.
    pub communicator: u64,
    /// In order. Both lists are empty if the arguments are not understood.
    pub collectives: Vec<Collective>,
    pub transfers: Vec<Transfer>,
    /// Whether it sends the same buffer to each peer.
    pub sends_one_buffer: bool,
    /// How many kernels its communicator had launched before it.
    pub ordinal: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Collective {
    pub operation: Operation,
    /// As the call gave it: for one rank, where ranks have parts.
    pub bytes: u64,
}

/// A send or a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Transfer {
    pub operation: Operation,
    /// A rank of the communicator.
    pub peer: u32,
    pub bytes: u64,
}

/// A work's offset, and the device function if it is a collective.
type Work = (u64, Option<u32>);

impl Launch {
    /// `channels` is how many workgroups the kernel has.
    pub fn read(
        memory: &impl Memory,
        arguments: u64,
        channels: u32,
        functions: &Functions,
    ) -> Option<Self> {
        let head: [u64; 11] = memory.read(arguments)?;
        let bare =
            Some(Self { communicator: head[0], ..Self::default() }).filter(|_| head[0] >> 16 != 0);
        Self::understand(memory, arguments, &head, channels, functions).or(bare)
    }

    fn understand(
        memory: &impl Memory,
        arguments: u64,
        head: &[u64; 11],
        channels: u32,
        functions: &Functions,
    ) -> Option<Self> {
        let is_mask = |&words: &usize| {
            let (storage, wrap) = (head[words + 1] as u8, head[words + 1] >> 32);
            head[1..=words].iter().map(|word| word.count_ones()).sum::<u32>() == channels
                && storage <= 2
                && wrap > 0
                && (wrap + 1).is_power_of_two()
        };
        let words = MASK_WORDS.into_iter().find(is_mask).filter(|_| head[0] >> 16 != 0)?;
        let (storage, buffer) = (head[words + 1], head[words + 2]);
        let base = if storage as u8 == 0 { arguments } else { buffer };
        let batches = arguments.checked_add((8 * (words as u64 + 3)).next_multiple_of(16))?;
        let (mut launch, mut sources) =
            (Self { communicator: head[0], ..Self::default() }, BTreeSet::new());
        for (offset, function) in works(memory, batches, channels)? {
            let word =
                |index: u64| memory.read(base.checked_add((offset + 8 * index) & (storage >> 32))?);
            match function {
                Some(function) => launch.add_collective(word, *functions.0.get(&function)?)?,
                None => sources.extend(launch.add_transfers(word)?),
            }
        }
        launch.sends_one_buffer = sources.len() == 1;
        Some(launch)
    }

    /// The counts are those of the first channel, of each middle one and of the last. They are
    /// known by the word behind them, which has the size of a chunk for each that is not 0.
    fn add_collective(
        &mut self,
        word: impl Fn(u64) -> Option<u64>,
        (operation, element_bytes): (Operation, u64),
    ) -> Option<()> {
        let [first, last, ..] = word(0)?.to_le_bytes();
        let middle = u64::from(last.checked_sub(first)?).saturating_sub(1);
        let is_used = [true, middle > 0, last > first];
        let words: Vec<_> =
            (COUNTS_AT_WORD.start..COUNTS_AT_WORD.end + 6).map_while(word).collect();
        let are_counts = |&[low, mid, high, chunks, ..]: &[u64; 6]| {
            let chunks = [0, 21, 42].map(|shift| chunks >> shift & 0x1f_ffff);
            [low, mid, high].iter().all(|&count| count < MAX_ELEMENTS)
                && [low, mid, high].map(|count| count > 0) == is_used
                && chunks.map(|grains| grains > 0) == is_used
        };
        let [low, mid, high, _, _, ordinal] = *words.array_windows().find(|it| are_counts(it))?;
        let bytes = (low + middle * mid + high) * element_bytes;
        self.collectives.push(Collective { operation, bytes });
        self.ordinal.get_or_insert(ordinal);
        Some(())
    }

    /// Gives the buffer that it sends, if it sends.
    fn add_transfers(&mut self, word: impl Fn(u64) -> Option<u64>) -> Option<Option<u64>> {
        let (sent, received, peers) = (word(2)?, word(3)?, word(4)?);
        let both = [
            (Operation::Send, peers as u32, sent),
            (Operation::Recv, (peers >> 32) as u32, received),
        ];
        for (operation, peer, bytes) in both.into_iter().filter(|it| it.2 > 0) {
            (bytes < MAX_ELEMENTS && peer < super::MAX_RANKS).then_some(())?;
            self.transfers.push(Transfer { operation, peer, bytes });
        }
        Some(word(0).filter(|_| sent > 0))
    }
}

/// Each work once, although several channels share it.
fn works(memory: &impl Memory, batches: u64, channels: u32) -> Option<BTreeSet<Work>> {
    let (mut works, mut end) = (BTreeSet::new(), u64::from(channels));
    for index in 0..MAX_BATCHES as u64 {
        if index == end {
            return Some(works);
        }
        let [first, places]: [u64; 2] = memory.read(batches.checked_add(index * BATCH_BYTES)?)?;
        let (jump, kind, function) = (first & 0x3fff, first >> 15 & 3, first as u32 >> 17);
        end = end.max(index + jump + 1);
        match kind {
            0 => {
                let places = (0..64).filter(|bit| places >> bit & 1 == 1);
                works.extend(places.map(|bit| ((first >> 32) + bit * TRANSFER_BYTES, None)));
            }
            // A second work would lie after the first, whose size is not known.
            1 | 2 if places == 1 => _ = works.insert((first >> 32, Some(function))),
            _ => return None,
        }
        (works.len() <= MAX_BATCHES).then_some(())?;
    }
    None
}
