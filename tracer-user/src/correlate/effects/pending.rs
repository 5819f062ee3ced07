//! A copy whose time is not known yet.
//!
//! The runtime does a copy in parts: transfers, which each drop a signal, and kernels. It is over
//! when they all are, when its synchronous call returns, or when its stream has been waited for.

use hsatrace_trace::{MemoryCopy, Record, Timing};

use super::{CopySignal, Place};
use crate::correlate::{CLOCK_ERROR_NS, MILLISECOND, PacketId, STAMPS_NS, Span, TickConverter};

const MAX_PARTS: usize = 256;
/// How long a copy that has no parts to watch waits for its stream to be synchronized.
const SYNCHRONIZE_NS: u64 = 1000 * MILLISECOND;

#[derive(Clone, Copy, PartialEq)]
pub enum Means {
    /// With the GPU whose clock its stamps are on.
    Signal(u64, Option<u32>),
    Packet(PacketId),
}

pub struct Part {
    pub means: Means,
    pub sent: Span,
    pub ended_by_ns: Option<u64>,
    pub measured: Option<Span>,
    /// Whether its signal's stamps may be of another use.
    pub is_shared: bool,
    /// Whether nothing more will be learnt.
    pub is_closed: bool,
}

#[derive(Default)]
pub struct Pending {
    pub record: MemoryCopy,
    pub parts: Vec<Part>,
    pub has_unseen_parts: bool,
    /// The source of its first transfer, and the destination of its last.
    pub ends: [Option<Place>; 2],
    /// How much the transfers between just those ends moved.
    pub alike_bytes: u64,
    pub returned_ns: u64,
    pub ended_by_ns: Option<u64>,
}

impl Part {
    pub fn read(&mut self, reading: Option<CopySignal>, clocks: &impl TickConverter) {
        let Some(CopySignal { value, stamps, time_ns }) = reading else {
            self.is_closed = true;
            return;
        };
        if value > 0 || time_ns < self.sent.end_ns {
            return;
        }
        let ended_by_ns = self.ended_by_ns.map_or(time_ns, |known| known.min(time_ns));
        (self.ended_by_ns, self.is_closed) = (Some(ended_by_ns), true);
        if let Means::Signal(_, Some(gpu_id)) = self.means
            && !self.is_shared
            && stamps.start != 0
            && let [Some(start), Some(end)] =
                [stamps.start, stamps.end].map(|ticks| clocks.to_host_ns(gpu_id, ticks))
            && [self.sent.start_ns, start, end, ended_by_ns + CLOCK_ERROR_NS].is_sorted()
        {
            self.measured = Some(Span { start_ns: start, end_ns: end });
        }
    }
}

impl Pending {
    pub fn add(&mut self, means: Means, sent: Span, is_shared: bool) {
        if self.parts.len() == MAX_PARTS {
            self.has_unseen_parts = true;
            return;
        }
        let (ended_by_ns, measured, is_closed) = (None, None, false);
        self.parts.push(Part { means, sent, ended_by_ns, measured, is_shared, is_closed });
    }

    /// Takes a transfer between two agents: source, then destination.
    pub fn add_transfer(&mut self, agents: [Option<Place>; 2], bytes: Option<u64>) {
        if self.ends != agents {
            self.alike_bytes = 0;
        }
        self.ends = [self.ends[0].or(agents[0]), agents[1]];
        if self.ends == agents {
            self.alike_bytes = self.alike_bytes.saturating_add(bytes.unwrap_or(0));
        }
    }

    /// When all its parts had ended, if that is known. The host's share is done within the call.
    fn parts_ended_by_ns(&self) -> Option<u64> {
        (!self.parts.is_empty() && !self.has_unseen_parts).then_some(())?;
        self.parts.iter().try_fold(self.returned_ns, |ns, part| Some(ns.max(part.ended_by_ns?)))
    }

    pub fn is_settled(&self, now_ns: u64) -> bool {
        let is_closed = self.parts.iter().all(|part| part.is_closed);
        match self.ended_by_ns.or(self.parts_ended_by_ns()) {
            Some(end_ns) => is_closed || end_ns + STAMPS_NS < now_ns,
            None => is_closed && self.returned_ns + SYNCHRONIZE_NS < now_ns,
        }
    }

    /// From the first stamp to the last. A transfer that a kernel does is two parts, of which only
    /// the kernel has stamps.
    fn measured(&self) -> Option<Span> {
        let kernel = match &self.parts[..] {
            [only] => Some(only),
            [first, Part { means: Means::Signal(..), sent, .. }]
                if sent.start_ns < first.sent.start_ns =>
            {
                Some(first)
            }
            _ => None,
        };
        let kernel = kernel.filter(|kernel| matches!(kernel.means, Means::Packet(_)));
        let of_transfers = || {
            self.parts.iter().try_fold(self.parts.first()?.measured?, |whole, part| {
                let span = part.measured.filter(|_| matches!(part.means, Means::Signal(..)))?;
                Some(whole.join(Some(span)))
            })
        };
        let span = kernel.map_or_else(of_transfers, |kernel| kernel.measured);
        span.filter(|_| !self.has_unseen_parts)
    }

    /// Calls up to `lost_until_ns` may have been lost, and so may parts.
    pub fn finish(&self, lost_until_ns: u64) -> Record {
        let mut record = self.record;
        let is_whole = record.submit_ns > Some(lost_until_ns);
        let bounds = [self.ended_by_ns, self.parts_ended_by_ns().filter(|_| is_whole)];
        if let Some(Span { start_ns: start, end_ns: end }) = self.measured().filter(|_| is_whole) {
            (record.start_ns, record.end_ns) = (Some(start), Some(end));
            record.timing = Timing::Measured;
        } else if let Some(end) = bounds.into_iter().flatten().min() {
            (record.start_ns, record.end_ns) = (record.submit_ns, Some(end));
            record.timing = Timing::Bounded;
        }
        Record::Copy(record)
    }
}
