//! Gives a packet to the thread that rang for it, or to none.
//!
//! A doorbell names one packet. The others of its batch lie before that one (ROCr's tools, newer
//! HIP) or after it (HIP 7.1). So a packet with no doorbell of its own belongs to the doorbell on
//! one side of it, and the write index that the earlier doorbell saw tells which.

use std::collections::VecDeque;

use tracer_common::aql::Packet;

use super::{Held, LATE_DOORBELL_NS, MILLISECOND};

/// Threads that have rung one queue. Beyond this, the longest silent is forgotten.
const MAX_PRODUCERS: usize = 64;
/// No walk goes further, so no batch does.
const MAX_BATCH: usize = 4096;

/// Who rang, and from which call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Producer {
    pub tid: u32,
    pub correlation: Option<u64>,
    pub stream: Option<u64>,
    /// When that call began.
    pub called_ns: Option<u64>,
}

/// The doorbell at which a packet was seen.
#[derive(Clone, Copy, Debug, Default)]
pub struct Doorbell {
    pub producer: Producer,
    /// The queue's write index then.
    pub write_index: u64,
    /// It was rung with this packet's index.
    pub is_own: bool,
    /// This is the one walk that took the packet.
    pub is_walked: bool,
    /// Its thread was slow to ring it.
    pub is_held_up: bool,
}

#[derive(Clone, Copy)]
struct Claim {
    index: u64,
    time_ns: u64,
    doorbell: Doorbell,
}

/// A thread that has rung this queue.
struct Sender {
    tid: u32,
    rang_ns: u64,
    /// One that synchronizes the device puts a barrier on every queue, and may never launch there.
    sends_only_barriers: bool,
}

#[derive(Default)]
pub struct Claims {
    pub watched_from: u64,
    pub lost_until_ns: u64,
    /// A doorbell that is still to come will not be seen.
    pub is_cut_short: bool,
    producers: Vec<Sender>,
    /// The doorbells on either side of the first packet that is held.
    before: Option<Claim>,
    after: Option<Claim>,
    /// No packet from this on has a doorbell. Searching those for one would be repeated for each.
    own_below: u64,
    /// Whether batches have been seen to end at their doorbell's packet, and to start at it.
    rings_last: bool,
    rings_first: bool,
}

impl Claims {
    pub fn new(watched_from: u64) -> Self {
        Self { watched_from, ..Self::default() }
    }

    pub fn note_ring(&mut self, tid: u32, index: u64, packet: Option<&Packet>, time_ns: u64) {
        let is_barrier = packet.is_some_and(Packet::is_barrier);
        self.own_below = self.own_below.max(index + 1);
        // This may be a late doorbell that lies before the one that was found.
        self.after = None;
        if let Some(known) = self.producers.iter_mut().find(|known| known.tid == tid) {
            known.rang_ns = time_ns;
            known.sends_only_barriers &= is_barrier;
            return;
        }
        if self.producers.len() == MAX_PRODUCERS {
            self.producers.sort_unstable_by_key(|known| std::cmp::Reverse(known.rang_ns));
            self.producers.pop();
        }
        self.producers.push(Sender { tid, rang_ns: time_ns, sends_only_barriers: is_barrier });
    }

    /// Whether the doorbell of a packet that was seen then may have been lost.
    pub fn may_have_lost(&self, seen_ns: u64) -> bool {
        self.lost_until_ns > 0 && seen_ns < self.lost_until_ns + LATE_DOORBELL_NS
    }

    fn after(&mut self, held: &VecDeque<Held>) -> Option<Claim> {
        let front = Some(held.front()?.index).filter(|&front| front < self.own_below)?;
        if self.after.is_none_or(|after| after.index < front) {
            self.after = held.iter().take(MAX_BATCH).find_map(rung);
        }
        self.after
    }

    /// Whether no other thread can still be about to ring for a packet that was seen at `seen_ns`.
    fn has_heard_from_all_but(&self, tid: u32, seen_ns: u64) -> bool {
        self.silent_but(tid, seen_ns).next().is_none()
    }

    /// The other threads that have not rung since `seen_ns`.
    fn silent_but(&self, tid: u32, seen_ns: u64) -> impl Iterator<Item = &Sender> {
        self.producers.iter().filter(move |other| other.tid != tid && other.rang_ns <= seen_ns)
    }

    /// Whether the first packet, which has no doorbell of its own, need not wait for one. That
    /// takes a queue that is known to carry batches.
    pub fn is_settled(&mut self, held: &VecDeque<Held>) -> bool {
        let Some(front) = held.front() else { return true };
        let batch = match (self.rings_first, self.rings_last) {
            (true, false) => self.before,
            (false, true) => self.after(held),
            _ => None,
        };
        front.index < self.watched_from
            || batch.is_some_and(|batch| {
                self.has_heard_from_all_but(
                    batch.doorbell.producer.tid,
                    front.seen_ns.max(batch.time_ns),
                )
            })
    }

    /// Whether a later batch shows that batches end at their doorbell's packet: it was reserved after
    /// the doorbell before it, and no other thread can still ring for it.
    fn has_later_batch(&self, held: &VecDeque<Held>) -> bool {
        let mut reserved_below = u64::MAX;
        held.iter().zip(held.iter().skip(1)).take(MAX_BATCH).any(|(packet, next)| {
            reserved_below = rung(packet).map_or(reserved_below, |it| it.doorbell.write_index);
            packet.own.is_none()
                && packet.is_walked
                && packet.index >= reserved_below
                && rung(next).is_some_and(|it| {
                    self.has_heard_from_all_but(it.doorbell.producer.tid, packet.seen_ns)
                })
        })
    }

    /// Who rang for the first packet, and when. It is called once for each packet, in order.
    pub fn claim_front(&mut self, held: &VecDeque<Held>) -> Option<(Producer, u64)> {
        let front = held.front()?;
        if let Some(own) = rung(front) {
            self.before = Some(own);
            return Some((own.doorbell.producer, own.time_ns));
        }
        let claim = self.claim_by_batch(front, held);
        if self.producers.iter().any(|known| known.sends_only_barriers)
            && !front.packet.as_ref().is_some_and(Packet::is_barrier)
        {
            let senders = match claim {
                Some((producer, _)) => [Some(producer.tid), None],
                None => [self.before, self.after(held)].map(|it| Some(it?.doorbell.producer.tid)),
            };
            for known in &mut self.producers {
                known.sends_only_barriers &= !senders.contains(&Some(known.tid));
            }
        }
        claim
    }

    /// The same for a first packet that has no doorbell of its own.
    fn claim_by_batch(&mut self, front: &Held, held: &VecDeque<Held>) -> Option<(Producer, u64)> {
        if front.index < self.watched_from
            || self.may_have_lost(front.seen_ns)
            || self.producers.is_empty()
        {
            return None;
        }
        let has_had_batches = self.rings_first || self.rings_last;
        // A doorbell cannot be for a packet that was reserved after it, or that had gone before it.
        let before = self.before.filter(|before| front.index < before.doorbell.write_index);
        // But a GPU that is still busy with a graph's last batch takes the next as it is published.
        let last_call =
            self.before.map(|it| it.doorbell.producer).filter(|it| it.correlation.is_some());
        let was_gone = |after: &Claim| {
            let is_consumed = front.packet.is_none_or(|packet| Packet::is_invalid(packet.header));
            last_call != Some(after.doorbell.producer)
                && (is_consumed && front.seen_ns <= after.time_ns
                    || front.times.had_ended_by(after.time_ns.saturating_sub(MILLISECOND)))
        };
        let Claim { doorbell: Doorbell { producer, .. }, time_ns, .. } =
            match (before, self.after(held)) {
                (None, after) => {
                    let after = after.filter(|after| !was_gone(after))?;
                    self.rings_last = true;
                    after
                }
                // Both batches were reserved when the earlier doorbell rang.
                (Some(before), Some(mut after)) if after.index < before.doorbell.write_index => {
                    let (one, other) = (before.doorbell.producer, after.doorbell.producer);
                    self.rings_last =
                        self.rings_last || !self.rings_first && self.has_later_batch(held);
                    match (self.rings_first, self.rings_last) {
                        (true, false) => before,
                        (false, true) => after,
                        _ if one.tid != other.tid => return None,
                        _ if one == other => after,
                        _ => {
                            after.doorbell.producer =
                                Producer { tid: one.tid, ..Producer::default() };
                            after
                        }
                    }
                }
                // The rest of what was reserved then has no doorbell. Its producer may have died.
                (Some(_), _) if self.rings_last && self.producers.len() > 1 => return None,
                (Some(before), _) => {
                    self.rings_first = true;
                    before
                }
            };
        let is_within_call = last_call == Some(producer)
            && self.after(held).is_some_and(|after| after.doorbell.producer == producer);
        // A lone packet with no doorbell is as likely to be a slow thread's first kernel.
        let is_kernel_of_batch = || {
            !front.packet.as_ref().is_some_and(Packet::is_barrier)
                && (has_had_batches || held.iter().skip(1).any(|later| later.own.is_none()))
        };
        let may_be_its_thread = |it: &Sender| !it.sends_only_barriers || !is_kernel_of_batch();
        (!self.is_cut_short
            || is_within_call
            || !self.silent_but(producer.tid, front.seen_ns).any(may_be_its_thread))
        .then_some((producer, time_ns))
    }
}

fn rung(held: &Held) -> Option<Claim> {
    Some(Claim { index: held.index, time_ns: held.submit_ns?, doorbell: held.own? })
}
