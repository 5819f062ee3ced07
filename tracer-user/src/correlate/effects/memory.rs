//! Allocations and frees.
//!
//! HIP allocates through ROCr, and ROCr through KFD. Only the outermost call emits a record, but
//! every level is kept, since the inner ones say where the memory lies.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hsatrace_trace::{Address, Call, Domain, Memory, MemoryOp, Record, Space};

use super::{LossKind, LossWindow, Place, Places, loss_at, number};
use crate::{catalog::Role, correlate::MILLISECOND};

pub const MAX_LIVE: usize = 1 << 17;
const MAX_SCRATCH: usize = 4096;
const MAX_DISPLACED: usize = 64;
/// The runtime tells a queue of its scratch after allocating it, and a poll must then see that.
/// On a busy machine either may be held up for a tenth of a second.
const SCRATCH_NS: u64 = 500 * MILLISECOND;

/// What a free names an allocation by.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Address(Domain, u64),
    Handle(Domain, u64),
}

#[derive(Clone, Copy)]
struct Live {
    record: Memory,
    is_emitted: bool,
}

#[derive(Default)]
pub struct Allocations {
    /// An allocation that has both a handle and an address is here under each.
    live: BTreeMap<Key, Live>,
    /// Allocations whose key another thread has taken before their own free has returned.
    displaced: VecDeque<(Key, Live)>,
    /// KFD's records of VRAM, which may turn out to be scratch.
    held: VecDeque<Memory>,
    /// Addresses that queues have had as scratch. The runtime uses them for nothing else.
    scratch: BTreeSet<u64>,
    pub(super) lost: LossWindow,
    is_full: bool,
}

impl Allocations {
    pub fn called(
        &mut self,
        role: Role,
        call: &Call,
        is_nested: bool,
        places: &Places,
        out: &mut Vec<Record>,
    ) -> Option<()> {
        if self.lost.precedes(call.start_ns) {
            self.live.clear();
        }
        let (domain, end_ns) = (call.function.domain, call.end_ns?);
        (call.result == Some(0)).then_some(())?;
        let named = |index: Option<usize>| number(call, index).filter(|&number| number != 0);
        let key = |address, handle| {
            let by_address = named(address).map(|address| Key::Address(domain, address));
            named(handle).map(|handle| Key::Handle(domain, handle)).or(by_address)
        };
        let mut record = Memory {
            owner: call.owner,
            tid: Some(call.tid),
            correlation: Some(call.correlation),
            domain: Some(domain),
            time_ns: end_ns,
            ..Memory::default()
        };
        let is_emitted = match role {
            Role::Allocate { address, handle, bytes, space, pool, gpu_id } => {
                let key = key(address, handle)?;
                (record.address, record.bytes) = (named(address).map(Address), number(call, bytes));
                let place = named(gpu_id)
                    .map(|gpu_id| Place::Gpu(Some(gpu_id as u32)))
                    .or_else(|| self.place_below(domain, named(address)?))
                    .or_else(|| places.get(&named(pool)?).copied());
                let of_place =
                    |place| if place == Place::Host { Space::Host } else { Space::Device };
                // KFD's doorbell and register pages have no space, and are no memory.
                let inferred = place.filter(|_| domain != Domain::Kfd).map(of_place);
                record.space = space.of(&call.args).or(inferred);
                record.gpu_id =
                    place.and_then(Place::gpu_id).filter(|_| record.space == Some(Space::Device));
                let is_emitted = !is_nested && (record.space.is_some() || domain != Domain::Kfd);
                self.remember(key, Live { record, is_emitted }, out);
                is_emitted
            }
            Role::Free { address, handle } => {
                let live = self.forget(key(address, handle)?, call.start_ns);
                // From its start, another thread may be given the address.
                (record.op, record.time_ns) = (MemoryOp::Free, call.start_ns);
                record.address = named(address).map(Address);
                if let Some(Live { record: made, .. }) = live {
                    (record.address, record.bytes) = (made.address, made.bytes);
                    (record.space, record.gpu_id) = (made.space, made.gpu_id);
                }
                live.map_or(!is_nested, |live| live.is_emitted)
            }
            _ => false,
        };
        if is_emitted && domain == Domain::Kfd && record.space == Some(Space::Device) {
            self.held.push_back(record);
        } else if is_emitted {
            out.push(Record::Memory(record));
        }
        Some(())
    }

    fn remember(&mut self, key: Key, live: Live, out: &mut Vec<Record>) {
        let Memory { owner, address, domain, time_ns, .. } = live.record;
        let was_full = std::mem::replace(&mut self.is_full, self.live.len() >= MAX_LIVE);
        if self.is_full {
            let cause = "too many allocations are live, so the frees of new ones have no size";
            let loss = LossKind::MemorySize;
            out.extend((!was_full).then(|| loss_at(owner, time_ns, loss.because(cause))));
            return;
        }
        if let Some(old) = self.live.insert(key, live) {
            self.displaced.truncate(MAX_DISPLACED - 1);
            self.displaced.push_front((key, old));
        }
        if let Some((domain, address)) = domain.zip(address) {
            self.live.insert(Key::Address(domain, address.0), live);
        }
    }

    /// Takes the allocation that had this key at `time_ns`.
    fn forget(&mut self, key: Key, time_ns: u64) -> Option<Live> {
        if self.live.get(&key)?.record.time_ns > time_ns {
            let place = self.displaced.iter().position(|(old, _)| *old == key)?;
            return self.displaced.remove(place).map(|(_, live)| live);
        }
        let live = self.live.remove(&key)?;
        if let Some((domain, address)) = live.record.domain.zip(live.record.address) {
            let alias = Key::Address(domain, address.0);
            if self.live.get(&alias).is_some_and(|other| other.record == live.record) {
                self.live.remove(&alias);
            }
        }
        Some(live)
    }

    fn place_in(&self, domain: Domain, address: u64) -> Option<Place> {
        let mut below = self.live.range(Key::Address(domain, 0)..=Key::Address(domain, address));
        let record = below.next_back()?.1.record;
        (address - record.address?.0 < record.bytes?).then_some(())?;
        match record.space? {
            Space::Host => Some(Place::Host),
            Space::Device => Some(Place::Gpu(record.gpu_id)),
            _ => None,
        }
    }

    /// What the interfaces below `domain` know of an address.
    fn place_below(&self, domain: Domain, address: u64) -> Option<Place> {
        let lower = [Domain::Kfd, Domain::Hsa, Domain::Hip].into_iter();
        lower.take_while(|&lower| lower != domain).find_map(|lower| self.place_in(lower, address))
    }

    /// Where an address lies, if its allocation was seen.
    pub(super) fn place(&self, address: u64, time_ns: u64) -> Option<Place> {
        let is_stale = self.lost.0.is_some_and(|span| span.start_ns <= time_ns);
        self.place_below(Domain::Rccl, address).filter(|_| !is_stale)
    }

    /// Whether any record waits to learn the queues' scratch addresses.
    pub fn awaits_scratch(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn note_scratch(&mut self, address: u64) {
        if address != 0 && self.scratch.len() < MAX_SCRATCH {
            self.scratch.insert(address);
        }
    }

    pub(super) fn settle(&mut self, now_ns: u64, out: &mut Vec<Record>) {
        let is_due = |held: &mut Memory| held.time_ns + SCRATCH_NS < now_ns;
        while let Some(mut record) = self.held.pop_front_if(is_due) {
            if let Some((Address(start), bytes)) = record.address.zip(record.bytes)
                && self.scratch.range(start..start.saturating_add(bytes)).next().is_some()
            {
                record.space = Some(Space::Scratch);
            }
            out.push(Record::Memory(record));
        }
    }
}
