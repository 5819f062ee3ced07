//! Which packet the stamps in a completion signal are of.
//!
//! Programs recycle signals without clearing them. So stamps count only if they differ from those
//! that the signal held when the packet was sent, and only for the last packet that named it.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::MILLISECOND;

/// How many signals one poll may read.
const MAX_READS: usize = 512;
/// Of packets that have not retired, only the oldest few can have ended.
const READS_AHEAD: usize = 2;
/// How long a signal is watched after its packet has retired.
const AFTER_RETIRED_NS: u64 = 80 * MILLISECOND;

/// A look at a signal. The time is taken afterwards.
#[derive(Clone, Copy, Debug)]
pub struct SignalReading {
    pub address: u64,
    pub packet: PacketId,
    pub value: i64,
    pub stamps: [u64; 2],
    pub time_ns: u64,
}

/// A queue's id, and an index in it.
pub type PacketId = (u64, u64);

/// The last packet that named a signal, while its stamps are not known.
#[derive(Clone, Copy, Debug)]
pub struct Use {
    pub packet: PacketId,
    /// The stamps when it was sent, if it was seen then.
    pub before: Option<[u64; 2]>,
    pub seen_ns: u64,
    /// Another packet may be using the signal too, so its stamps could be of either.
    pub is_shared: bool,
    /// When it was first found retired with no new stamps.
    pub overdue_ns: Option<u64>,
}

impl Use {
    /// Whether both stamps have been written since it was sent.
    pub fn has_new(&self, stamps: [u64; 2]) -> bool {
        self.before.is_some_and(|before| before[0] != stamps[0] && before[1] != stamps[1])
    }

    /// Notes that it has retired with no stamps yet, and gives whether that has lasted too long.
    pub fn is_long_overdue(&mut self, now_ns: u64) -> bool {
        now_ns - *self.overdue_ns.get_or_insert(now_ns) > AFTER_RETIRED_NS
    }
}

#[derive(Default)]
pub struct Signals {
    uses: FxHashMap<u64, Use>,
    /// For each queue, its packets' indexes and signals, oldest first. Some are done with.
    by_queue: FxHashMap<u64, VecDeque<(u64, u64)>>,
}

impl Signals {
    pub fn get(&mut self, address: u64) -> Option<&mut Use> {
        self.uses.get_mut(&address)
    }

    pub fn take(&mut self, address: u64) -> Option<Use> {
        self.uses.remove(&address)
    }

    pub fn begin(&mut self, address: u64, new: Use) {
        self.by_queue.entry(new.packet.0).or_default().push_back((new.packet.1, address));
        self.uses.insert(address, new);
    }

    pub fn forget_queue(&mut self, queue: u64) {
        self.by_queue.remove(&queue);
        self.uses.retain(|_, used| used.packet.0 != queue);
    }

    /// The signals that may have news, each with the packet that it is read for.
    pub fn due(&mut self, is_retired: impl Fn(PacketId) -> bool) -> Vec<(u64, PacketId)> {
        let mut due = Vec::new();
        for (&queue, packets) in &mut self.by_queue {
            let is_open = |&(index, address): &(u64, u64)| {
                self.uses.get(&address).is_some_and(|used| used.packet == (queue, index))
            };
            while packets.pop_front_if(|packet| !is_open(packet)).is_some() {}
            let mut ahead = 0;
            let open = packets.iter().filter(|packet| is_open(packet)).take_while(|(index, _)| {
                ahead += usize::from(!is_retired((queue, *index)));
                ahead <= READS_AHEAD
            });
            due.extend(open.take(MAX_READS).map(|&(index, address)| (address, (queue, index))));
        }
        due
    }
}
