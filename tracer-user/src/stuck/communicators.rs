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
#[serde(default)]
pub struct Communicator {
    /// The same on each of its ranks.
    pub id: Address,
    pub rank: u32,
    pub size: u32,
    /// How many collectives it has launched outside graphs. Empty if RCCL does not count them.
    pub operations: BTreeMap<Operation, u64>,
    /// How many of those have ended, where that is known.
    pub finished: BTreeMap<Operation, u64>,
    pub pending: Option<Pending>,
}

impl Communicator {
    /// Whether this rank has gone past the collective that another waits in.
    pub fn has_finished(&self, theirs: &Pending) -> bool {
        let Some((kind, number)) = theirs.operation.zip(theirs.number) else { return false };
        self.finished.get(&kind) >= Some(&number)
    }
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
        let file = maps.iter().find(is_its).and_then(|mapping| library.open(target, mapping));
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
    /// `queues` are the states of `rings`. `None` if the time runs out.
    pub fn read(
        &self,
        target: &Target,
        rings: &[Ring],
        queues: &[QueueState],
        kernels: &Kernels,
        deadline: Instant,
    ) -> Option<Vec<Communicator>> {
        let in_time = || (Instant::now() < deadline).then_some(());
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
                in_time()?;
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
            let finished = finished(&read, &operations, &own).unwrap_or_default();
            let pending = own.first().map(|(running, first)| Pending {
                number: first
                    .collectives
                    .first()
                    .and_then(|it| Some(finished.get(&it.operation)? + 1)),
                running: *running,
                ..Pending::of(first, read.identity.size)
            });
            let rccl::Identity { rank, size, .. } = read.identity;
            Some(Communicator {
                id: read.identity.id()?,
                rank,
                size,
                operations,
                finished,
                pending,
            })
        };
        let all = Vec::from_iter(
            self.addresses.iter().take_while(|_| in_time().is_some()).filter_map(describe),
        );
        in_time().map(|()| all)
    }

    fn functions(&self, target: &Target) -> Functions {
        let loaded = |address: u64| address.wrapping_add(self.load_bias);
        Functions::find(
            target,
            loaded(self.layout.variables.start)..loaded(self.layout.variables.end),
        )
    }
}

/// What was launched, less what is unfinished. A graph's kernels are not counted, so that is known
/// only if the unfinished kernels are the last that the communicator launched.
fn finished(
    communicator: &rccl::Communicator,
    launched: &BTreeMap<Operation, u64>,
    unfinished: &[&(bool, Launch)],
) -> Option<BTreeMap<Operation, u64>> {
    let mut finished = launched.clone();
    for (place, (_, launch)) in unfinished.iter().enumerate() {
        if !launch.collectives.is_empty() {
            let kernels = launch.ordinal?.checked_add((unfinished.len() - place) as u64)?;
            communicator.may_have_launched(kernels).then_some(())?;
        } else if launch.transfers.is_empty() {
            return None;
        }
        for collective in &launch.collectives {
            let count = finished.get_mut(&collective.operation)?;
            *count = count.checked_sub(1)?;
        }
    }
    Some(finished)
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
