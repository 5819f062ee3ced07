//! Finds the stamps that cannot be true: a stream runs one kernel at a time.

use std::{collections::VecDeque, io};

use hsatrace_trace::Packet;

use crate::spill::{Key, Pack, Sorted, Sorter};

const MEMORY_BYTES: usize = 4 << 20;
/// A kernel's end is false if this many of the next few of its stream had ended by then.
const OUTLASTED: usize = 2;
const COMPARED: usize = 8;

pub(super) struct Overruns(Sorter);

impl Default for Overruns {
    fn default() -> Self {
        Self(Sorter::new(MEMORY_BYTES))
    }
}

/// A dispatch's place among the events of an import.
pub(super) fn key(packet: &Packet, start_ns: u64, end_ns: u64) -> Key {
    [start_ns, !end_ns, packet.owner.process.into(), packet.queue]
}

impl Overruns {
    pub fn add(&mut self, packet: &Packet) -> io::Result<()> {
        let Packet {
            owner,
            queue,
            stream: Some(stream),
            start_ns: Some(start),
            end_ns: Some(end),
            correlation,
            ..
        } = *packet
        else {
            return Ok(());
        };
        let key = [owner.process.into(), queue, stream.0, start];
        self.0.push(key, |out| [end, correlation.unwrap_or(0)].pack(out))
    }

    /// How many there are, and by [`key`] the start of the kernel after each.
    pub fn finish(self) -> io::Result<(u64, Sorted)> {
        let (mut stamps, mut ends, mut count) = (self.0.finish()?, Sorter::new(MEMORY_BYTES), 0);
        let mut next = VecDeque::<(Key, [u64; 2])>::new();
        loop {
            while next.len() <= COMPARED
                && let Some(stamp) = stamps.next()?
            {
                next.push_back(stamp);
            }
            let Some(([process, queue, stream, start], [end, launch])) = next.pop_front() else {
                return Ok((count, ends.finish()?));
            };
            // The kernels of one graph may run side by side.
            let later = next
                .iter()
                .take_while(|(key, _)| key[..3] == [process, queue, stream] && key[3] < end);
            let mut later = later
                .filter(|(key, [_, other])| key[3] > start && (launch == 0 || *other != launch));
            if later.clone().filter(|(_, [other_end, _])| *other_end <= end).count() >= OUTLASTED
                && let Some(([.., next_start], _)) = later.next()
            {
                ends.push([start, !end, process, queue], |out| next_start.pack(out))?;
                count += 1;
            }
        }
    }
}
