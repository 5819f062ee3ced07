//! Reads the ring buffers.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
};

use aya::{
    Ebpf,
    maps::{MapData, RingBuf},
};
use aya_log::EbpfLogger;
use bytemuck::Pod;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tracer_common::wire::{Entry, Exit, Header, Load, Piece, Rung, Words, kind};

use super::take_map;

/// A record, where it lies in the ring.
pub enum Event<'a> {
    /// With its argument words and its input.
    Entry(&'a Entry, &'a [u64], &'a [u8]),
    /// With its outputs.
    Exit(&'a Exit, &'a [u8]),
    Rung(&'a Rung),
    Piece(&'a [u8]),
    Load(&'a Load),
    /// The header's kind says what they are.
    Words([u64; 3]),
}

fn split<T: Pod>(bytes: &[u8]) -> Option<(&T, &[u8])> {
    let (head, rest) = bytes.split_at_checked(size_of::<T>())?;
    Some((bytemuck::try_from_bytes(head).ok()?, rest))
}

impl<'a> Event<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<(&'a Header, Self)> {
        let header = split::<Header>(bytes)?.0;
        let event = match header.kind {
            kind::ENTRY => {
                let (entry, rest) = split(bytes)?;
                let (words, input) = rest.split_at_checked(header.count as usize * 8)?;
                Self::Entry(entry, bytemuck::try_cast_slice(words).ok()?, input)
            }
            kind::EXIT => split(bytes).map(|(exit, outputs)| Self::Exit(exit, outputs))?,
            kind::RUNG => Self::Rung(split(bytes)?.0),
            kind::PIECE => {
                Self::Piece(split::<Piece>(bytes)?.0.bytes.get(..header.count as usize)?)
            }
            kind::LOAD => Self::Load(split(bytes)?.0),
            _ => Self::Words(split::<Words>(bytes)?.0.words),
        };
        Some((header, event))
    }
}

pub struct Rings {
    events: RingBuf<MapData>,
    rare: RingBuf<MapData>,
    diagnostics: EbpfLogger<&'static dyn log::Log>,
}

impl Rings {
    pub(super) fn take(ebpf: &mut Ebpf) -> io::Result<Self> {
        let diagnostics = EbpfLogger::init(ebpf).map_err(io::Error::other)?;
        Ok(Self { events: take_map(ebpf, "EVENTS")?, rare: take_map(ebpf, "RARE")?, diagnostics })
    }

    /// Hands over calls and packets until there are none, or `take` gives false. Gives whether
    /// there were none.
    pub fn drain(&mut self, mut take: impl FnMut(&[u8]) -> bool) -> bool {
        while let Some(item) = self.events.next() {
            if !take(&item) {
                return false;
            }
        }
        true
    }

    /// Whether no record is waiting, not even one that is still being written.
    pub fn is_empty(&self) -> bool {
        !is_readable(&self.events)
    }

    /// Whether a rare record is waiting, or being written.
    pub fn has_rare(&self) -> bool {
        is_readable(&self.rare)
    }

    /// Takes the records of processes and code loads.
    pub fn drain_rare(&mut self) -> Vec<Vec<u64>> {
        self.diagnostics.flush();
        std::iter::from_fn(|| self.rare.next().map(|item| bytemuck::pod_collect_to_vec(&item)))
            .collect()
    }
}

fn is_readable(ring: &RingBuf<MapData>) -> bool {
    poll(&mut [PollFd::new(ring, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
}

impl AsFd for Rings {
    /// Readable when there is a rare record.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.rare.as_fd()
    }
}
