//! Turns what was seen into records: calls, one queue tracker for both ways in, names, GPU time.
//! Nothing here does I/O or reads the time, so it is tested on values. GPU ticks are converted by
//! the readings that `host::monitor` takes.

mod calls;
pub mod counts;
mod dispatches;
mod effects;
mod gpus;
mod naming;
mod overhead;
mod queue;
mod readings;
mod regions;
mod shedding;

pub use calls::{Calls, Entered};
pub use dispatches::{Dispatches, Occasion};
pub use gpus::Gpus;
use hsatrace_trace::{Owner, Record};
pub use naming::*;
pub use overhead::{Activity, Estimate, Overhead};
pub use queue::{
    Backlog, Doorbell, Horizon, MAX_INDEX, Producer, Queue, SampleTime, Sighting, Tracker,
};
pub use readings::*;
pub use regions::Regions;
pub use shedding::{Review, Shedding};
use tracer_common::maps::QueueState;

pub const MILLISECOND: u64 = 1_000_000;
/// The cause of a loss on the BPF ring.
pub const BUFFER_FULL: &str = "the buffer was full; raise --buffer-size";
/// How far a stamp may be off on the host's clock. A bound that rests on one is this much wider.
const CLOCK_ERROR_NS: u64 = 50_000;
/// How long the stamps of a finished packet or copy are waited for.
const STAMPS_NS: u64 = 100 * MILLISECOND;

/// Gives what the doorbell probe knew of the queue with this id, which is ending.
pub type TakeState<'a> = dyn FnMut(u64) -> Option<QueueState> + 'a;

/// Puts a GPU's ticks on the host's clock.
pub trait TickConverter {
    fn to_host_ns(&self, gpu_id: u32, ticks: u64) -> Option<u64>;
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Span {
    pub start_ns: u64,
    pub end_ns: u64,
}

impl Span {
    pub fn at(time_ns: u64) -> Self {
        Self { start_ns: time_ns, end_ns: time_ns }
    }

    /// The shortest span that holds both.
    pub fn join(self, other: Option<Self>) -> Self {
        let other = other.unwrap_or(self);
        Self { start_ns: self.start_ns.min(other.start_ns), end_ns: self.end_ns.max(other.end_ns) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PacketId {
    pub queue: u64,
    pub index: u64,
}

/// The GPU of a queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gpu {
    pub id: Option<u32>,
    /// Its `gfx_target_version`.
    pub gfx_version: Option<u64>,
}

/// All that is being put together for one program.
#[derive(Default)]
pub struct Correlator {
    pub calls: Calls,
    pub dispatches: Dispatches,
    pub shedding: Shedding,
}

impl Correlator {
    /// `is_new` unless the process is older than the session.
    pub fn new(owner: Owner, since_ns: u64, is_new: bool) -> Self {
        let dispatches = Dispatches::new(owner, since_ns, is_new);
        Self { calls: Calls::new(owner), dispatches, shedding: Shedding::default() }
    }

    /// Emits what is settled by `now_ns`, and announces what has gone on since before `announce_ns`.
    pub fn settle(&mut self, now_ns: u64, announce_ns: u64, out: &mut Vec<Record>) {
        self.calls.settle(now_ns, announce_ns, out);
        let first = out.len();
        self.dispatches.settle(now_ns, announce_ns, out);
        self.calls.effects.copies.dispatched(&out[first..]);
    }

    /// Emits all that is left of the queues that end, and at the last of the calls too. Gives
    /// whether any queue ended.
    pub fn end(&mut self, mut end: Occasion, out: &mut Vec<Record>) -> bool {
        let (first, has_ended) = (out.len(), self.dispatches.end_queues(&mut end, out));
        self.calls.effects.copies.dispatched(&out[first..]);
        if end.is_last {
            self.calls.end(out);
        }
        has_ended
    }
}
