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
use tracer_common::wire::*;

use super::take_map;

/// A record, where it lies in the ring.
pub enum Event<'a> {
    /// With its argument words and its input.
    Entry(&'a Entry, &'a [u64], &'a [u8]),
    /// With its outputs.
    Exit(&'a Exit, &'a [u8]),
    Packet(&'a PacketEvent),
    ThreadName(&'a TaskName),
    SignalEnd(&'a SignalEnd),
    QueueEnd(&'a QueueEnd),
    Stack(&'a StackStart),
    Chunk(&'a [u8]),
    Python(&'a PythonStart, &'a [PythonFrame]),
    Launch(&'a Launch),
    Load(&'a Load),
    Fork(&'a NewProgram),
    Exec(&'a NewProgram),
    ProcessEnd(&'a ProcessEnd),
    ThreadEnd,
    KfdOpen,
    AnyExit(&'a AnyExit),
    /// With its address.
    Region(u64, &'a [u8]),
    QueueCopy(&'a QueueCopy),
    Death(&'a Death),
}

fn split<T: Pod>(bytes: &[u8]) -> Option<(&T, &[u8])> {
    let (head, rest) = bytes.split_at_checked(size_of::<T>())?;
    Some((bytemuck::try_from_bytes(head).ok()?, rest))
}

impl<'a> Event<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<(&'a Header, Self)> {
        let (header, body) = split::<Header>(bytes)?;
        let event = match header.kind {
            kind::ENTRY => {
                let (entry, rest) = split(bytes)?;
                let (words, input) = rest.split_at_checked(header.count as usize * 8)?;
                Self::Entry(entry, bytemuck::try_cast_slice(words).ok()?, input)
            }
            kind::EXIT => split(bytes).map(|(exit, outputs)| Self::Exit(exit, outputs))?,
            kind::PACKET => Self::Packet(split(bytes)?.0),
            kind::CHUNK => {
                Self::Chunk(split::<Chunk>(bytes)?.0.bytes.get(..header.count as usize)?)
            }
            kind::PYTHON => {
                let (start, frames) = split(body)?;
                Self::Python(start, bytemuck::try_cast_slice(frames).ok()?)
            }
            kind::LAUNCH => Self::Launch(split(body)?.0),
            kind::LOAD => Self::Load(split(bytes)?.0),
            kind::THREAD => Self::ThreadName(split(body)?.0),
            kind::SIGNAL_END => Self::SignalEnd(split(body)?.0),
            kind::QUEUE_END => Self::QueueEnd(split(body)?.0),
            kind::STACK => Self::Stack(split(body)?.0),
            kind::FORK => Self::Fork(split(body)?.0),
            kind::EXEC => Self::Exec(split(body)?.0),
            kind::PROCESS_END => Self::ProcessEnd(split(body)?.0),
            kind::ANY_EXIT => Self::AnyExit(split(body)?.0),
            kind::REGION => split(body).map(|(&address, bytes)| Self::Region(address, bytes))?,
            kind::QUEUE_COPY => Self::QueueCopy(split(body)?.0),
            kind::DEATH => Self::Death(split(body)?.0),
            kind::THREAD_END => Self::ThreadEnd,
            kind::KFD_OPEN => Self::KfdOpen,
            _ => return None,
        };
        Some((header, event))
    }
}

pub struct Rings {
    events: RingBuf<MapData>,
    control: RingBuf<MapData>,
    diagnostics: EbpfLogger<&'static dyn log::Log>,
    /// The record that the last drain refused: in words, which keeps it aligned, and its size.
    refused: Option<(Vec<u64>, usize)>,
}

impl Rings {
    pub(super) fn take(ebpf: &mut Ebpf) -> io::Result<Self> {
        let diagnostics = EbpfLogger::init(ebpf).map_err(io::Error::other)?;
        let (events, control) = (take_map(ebpf, "EVENTS")?, take_map(ebpf, "CONTROL")?);
        Ok(Self { events, control, diagnostics, refused: None })
    }

    /// Hands over calls and packets until there are none, or `take` refuses one, with which the next
    /// drain begins.
    pub fn drain(&mut self, mut take: impl FnMut(&Header, Event) -> bool) {
        let mut take =
            |bytes: &[u8]| Event::parse(bytes).is_none_or(|(header, event)| take(header, event));
        self.refused.take_if(|(words, size)| take(&bytemuck::cast_slice(words)[..*size]));
        while self.refused.is_none()
            && let Some(item) = self.events.next()
        {
            if !take(&item) {
                self.refused = Some((bytemuck::pod_collect_to_vec(&item), item.len()));
            }
        }
    }

    /// Whether no record is waiting, not even one that is still being written.
    pub fn is_empty(&self) -> bool {
        !is_readable(&self.events)
    }

    /// Whether a control record is waiting, or being written.
    pub fn has_control(&self) -> bool {
        is_readable(&self.control)
    }

    /// Hands over the records of processes, code loads and deaths.
    pub fn drain_control(&mut self, mut take: impl FnMut(&Header, Event)) {
        self.diagnostics.flush();
        while let Some(item) = self.control.next() {
            Event::parse(&item).into_iter().for_each(|(header, event)| take(header, event));
        }
    }
}

fn is_readable(ring: &RingBuf<MapData>) -> bool {
    poll(&mut [PollFd::new(ring, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
}

impl AsFd for Rings {
    /// Readable when there is a control record.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.control.as_fd()
    }
}
