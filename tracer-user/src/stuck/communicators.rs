//! A process's communicators, and the operation that each has pending.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use hsatrace_trace::Address;
use serde::{Deserialize, Serialize};

use super::{
    observation::QueueState,
    per_file::PerFile,
    ring::{Kernels, Ring},
};
use crate::{
    catalog::Family,
    process::{
        Target,
        libraries::Mapped,
        maps::Mapping,
        rccl::{self, Functions, Launch, Layout, Operation, Transfer},
    },
};

/// The arguments of further kernels are not read. On MI300 they are in VRAM, which is slow.
const MAX_KERNELS: usize = 1024;

/// One rank's view of a communicator.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Communicator {
    /// The same on each of its ranks.
    pub id: Address,
    pub rank: u32,
    pub size: u32,
    /// How many collectives it has launched outside graphs. Empty if RCCL does not count them.
    pub operations: BTreeMap<Operation, u64>,
    pub pending: Option<Pending>,
}

/// A communicator's oldest unfinished operation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pending {
    pub operation: Option<Operation>,
    pub bytes: Option<u64>,
    /// Its place among the operations of its kind, from 1.
    pub number: Option<u64>,
    /// Whether it headed its queue all through the watch.
    pub running: bool,
    /// The sends and receives that it is made of.
    pub transfers: Vec<Transfer>,
}

/// The communicators of one copy of RCCL.
pub struct Found {
    layout: Arc<Layout>,
    load_bias: u64,
    addresses: Vec<u64>,
}

/// The error says why they are unknown.
pub fn find(
    target: &Target,
    maps: &[Mapping],
    libraries: &[Mapped],
    layouts: &PerFile<Layout>,
    deadline: Instant,
) -> Result<Vec<Found>, String> {
    let find = |library: &Mapped| {
        let path = &library.record.path;
        let is_its = |it: &&Mapping| it.path.trim_end_matches(" (deleted)") == path;
        let file = maps.iter().find(is_its).and_then(|mapping| mapping.open_or_find(target));
        let file = file.ok_or_else(|| format!("{path} cannot be opened; run with sudo"))?;
        let layout = layouts.get(&file, |library| library.communicator_layout());
        let layout = layout.ok_or_else(|| format!("hsatrace does not know the RCCL in {path}"))?;
        let addresses = rccl::search(target, maps, &layout, deadline);
        let addresses = addresses.ok_or("its heap was not searched in time; try a longer --for")?;
        Ok(Found { layout, load_bias: library.load_bias, addresses })
    };
    let mut copies =
        Vec::from_iter(libraries.iter().filter(|it| it.families.contains(&Family::Rccl)));
    copies.dedup_by_key(|library| library.load_bias);
    copies.into_iter().map(find).collect()
}

impl Found {
    /// `queues` are the states of `rings`.
    pub fn read(
        &self,
        target: &Target,
        rings: &[Ring],
        queues: &[QueueState],
        kernels: &Kernels,
    ) -> Vec<Communicator> {
        let is_rccl = |address: &u64| {
            let name = kernels.get(address).map_or("", |kernel| &kernel.kernel);
            ["ncclDevKernel", "ncclKernel", "rccl_main_kernel"].iter().any(|it| name.contains(it))
        };
        let (mut launches, mut functions) = (Vec::new(), None);
        for (ring, queue) in rings.iter().zip(queues) {
            let oldest =
                queue.oldest.as_ref().filter(|_| queue.stalled).map(|it| it.packet().index);
            let own =
                ring.waiting().filter(|slot| slot.1.has_kernel() && is_rccl(&slot.1.kernel_object));
            let mut read = Vec::new();
            for &(index, packet) in own.take(MAX_KERNELS) {
                let functions = functions.get_or_insert_with(|| self.functions(target));
                let channels = packet.grid[0].checked_div(packet.workgroup[0].into()).unwrap_or(0);
                let launch = Launch::read(target, packet.kernarg, channels, functions);
                read.extend(launch.map(|launch| (index, launch)));
            }
            // The arguments of a kernel that has ended may be another's by now.
            let passed = ring.read_index_now(target);
            let read = read.into_iter().filter(|&(index, _)| index >= passed);
            launches.extend(read.map(|(index, launch)| (Some(index) == oldest, launch)));
        }
        // Of a communicator's kernels on several queues, a running one comes first.
        launches.sort_by_key(|&(running, _)| !running);
        let describe = |&address: &u64| {
            let read = rccl::Communicator::read(target, &self.layout, address)?;
            let operations = BTreeMap::from_iter(read.counts().unwrap_or_default());
            let own = Vec::from_iter(launches.iter().filter(|(_, launch)| read.owns(launch)));
            let pending = own.first().map(|(running, first)| Pending {
                number: number(&read, &operations, &own),
                running: *running,
                ..Pending::of(first, read.identity.size)
            });
            let rccl::Identity { rank, size, .. } = read.identity;
            Some(Communicator { id: read.identity.id()?, rank, size, operations, pending })
        };
        self.addresses.iter().filter_map(describe).collect()
    }

    fn functions(&self, target: &Target) -> Functions {
        let loaded = |address: u64| address.wrapping_add(self.load_bias);
        Functions::find(
            target,
            loaded(self.layout.variables.start)..loaded(self.layout.variables.end),
        )
    }
}

/// The number of the first of a communicator's unfinished collectives. A graph's kernels are not
/// counted, so there is one only if these kernels are the last that the communicator launched.
fn number(
    communicator: &rccl::Communicator,
    launched: &BTreeMap<Operation, u64>,
    unfinished: &[&(bool, Launch)],
) -> Option<u64> {
    let first = &unfinished.first()?.1;
    let kind = first.collectives.first()?.operation;
    let is_understood = |it: &Launch| !it.collectives.is_empty() || !it.transfers.is_empty();
    let is_last =
        communicator.may_have_launched(first.ordinal?.checked_add(unfinished.len() as u64)?);
    (is_last && unfinished.iter().all(|it| is_understood(&it.1))).then_some(())?;
    let like = unfinished.iter().flat_map(|it| &it.1.collectives).filter(|it| it.operation == kind);
    Some(launched.get(&kind)?.checked_sub(like.count() as u64)? + 1)
}

impl Pending {
    /// Of a group of collectives it is the first, with the bytes of all of that kind.
    fn of(launch: &Launch, size: u32) -> Self {
        if let Some(first) = launch.collectives.first() {
            let like = launch.collectives.iter().filter(|it| it.operation == first.operation);
            let bytes = like.fold(0, |sum: u64, it| sum.saturating_add(it.bytes));
            return Self {
                operation: Some(first.operation),
                bytes: Some(bytes),
                ..Self::default()
            };
        }
        let transfers = launch.transfers.clone();
        let Some(first) = transfers.first().filter(|_| transfers.iter().all(|it| it.peer < size))
        else {
            return Self::default();
        };
        // RCCL makes an all-to-all of sends and receives, and on MI300 a small all-gather too.
        let has_all = |kind| {
            let mut peers = Vec::from_iter(
                transfers.iter().filter(|it| it.operation == kind).map(|it| it.peer),
            );
            peers.sort_unstable();
            peers.into_iter().eq(0..size)
        };
        let (operation, bytes) = if has_all(Operation::Send) && has_all(Operation::Recv) {
            let kind =
                if launch.sends_one_buffer { Operation::AllGather } else { Operation::AllToAll };
            (kind, Some(first.bytes).filter(|&bytes| transfers.iter().all(|it| it.bytes == bytes)))
        } else {
            (first.operation, Some(first.bytes))
        };
        Self { operation: Some(operation), bytes, transfers, ..Self::default() }
    }
}
