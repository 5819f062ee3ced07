//! The event in which the driver tells ROCr of a memory fault.
//!
//! ROCr exports no way to it. One of its variables points to its `Runtime` object, and a member of
//! that points to the event, which proves itself.

use std::ops::Range;

use hsatrace_trace::{Access, Address, GpuFault};
use rustc_hash::FxHashSet;
use tracer_common::aql::FaultEvent;

use super::{
    Memory,
    agents::Place,
    maps::{self, Mapping},
    resident::PAGE,
};

/// A program that has ROCr linked in may have far more variables. They are not searched.
const MAX_VARIABLE_BYTES: u64 = 4 << 20;
/// `Runtime` is smaller than this in every release.
const OBJECT_BYTES: u64 = 2 * PAGE;
/// ROCr has a few dozen variables that point into the heap.
const MAX_OBJECTS: usize = 1024;
const MAX_READS: usize = 1 << 14;

/// The event's address. `variable` is that of any of ROCr's variables.
pub fn find(memory: &impl Memory, maps: &[Mapping], variable: u64) -> Option<u64> {
    let place = maps.iter().position(|it| it.range.contains(&variable))?;
    // Variables that begin as zero go on in a mapping that has no file.
    let file = maps[..=place].iter().rev().take(2).find(|it| it.inode != 0)?;
    let is_rocrs = |it: &Mapping| (it.device, it.inode) == (file.device, file.inode);
    let last = maps.iter().rposition(|it| is_rocrs(it) && it.range.start <= variable)?;
    let zeroed =
        maps.get(last + 1).filter(|it| it.inode == 0 && it.range.start == maps[last].range.end);
    let variables =
        zeroed.into_iter().chain([&maps[last]]).flat_map(|Mapping { range, .. }| {
            words(
                memory,
                range.start..range.end.min(range.start.saturating_add(MAX_VARIABLE_BYTES)),
            )
        });
    let is_on_heap = |&address: &u64| {
        let mapping = maps::find(maps, address);
        address % 8 == 0 && mapping.is_some_and(|it| it.inode == 0 && &it.permissions == b"rw-p")
    };
    let objects = variables.filter(is_on_heap).take(MAX_OBJECTS);
    let members = objects.flat_map(|at| words(memory, at..at.saturating_add(OBJECT_BYTES)));
    let mut tried = FxHashSet::default();
    members
        .filter(|at| is_on_heap(at) && tried.insert(*at))
        .take(MAX_READS)
        .find(|&at| is_at(memory, at))
}

pub fn is_at(memory: &impl Memory, address: u64) -> bool {
    memory.read(address).is_some_and(|it: FaultEvent| it.is_plausible())
}

/// Those of a range that can be read.
fn words(memory: &impl Memory, range: Range<u64>) -> impl Iterator<Item = u64> {
    (range.start & !(PAGE - 1)..range.end).step_by(PAGE as usize).flat_map(move |page| {
        let (start, end) = (page.max(range.start), page.saturating_add(PAGE).min(range.end));
        memory.read_many(start, (end - start) as usize / 8).unwrap_or_default()
    })
}

/// The fault that the event at `address` tells of, if there has been one. It lacks its process and time.
pub fn read(memory: &impl Memory, address: u64, nodes: &[Place]) -> Option<GpuFault> {
    let event =
        memory.read(address).filter(|it: &FaultEvent| it.is_plausible() && it.flags != 0)?;
    let accesses = [
        (FaultEvent::ECC, Access::Ecc),
        (FaultEvent::NO_EXECUTE, Access::Execute),
        (FaultEvent::READ_ONLY, Access::Write),
        (FaultEvent::NOT_PRESENT, Access::Read),
    ];
    Some(GpuFault {
        gpu_id: nodes.get(event.node as usize).and_then(|place| place.gpu_id()),
        address: Address(event.address),
        access: accesses.into_iter().find(|it| event.failure & it.0 != 0).map(|it| it.1),
        ..GpuFault::default()
    })
}

#[cfg(test)]
mod tests {
    use hsatrace_trace::testing::cases;

    use super::*;

    #[test]
    fn property_the_event_is_found_among_any_pointers_and_garbage_is_no_event() {
        let lines = [
            "1000-2000 r--p 0 08:01 7 /libhsa-runtime64.so",
            "2000-3000 rw-p 1000 08:01 7 /libhsa-runtime64.so",
            "3000-4000 rw-p 0 00:00 0",
            "6000-c000 rw-p 0 00:00 0 [heap]",
        ];
        let maps = lines.map(|line| Mapping::parse(line).unwrap());
        for seed in cases(30) {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut garbage = || [0, random.u64(..), random.u64(..0x2000) * 8][random.usize(..3)];
            let mut words: Vec<u64> = (0..0xc000 / 8).map(|_| garbage()).collect();
            let found = |words: &[u64]| {
                let memory = bytemuck::cast_slice(words).to_vec();
                let event = find(&memory, &maps, [0x2010, 0x3010][seed as usize % 2])?;
                Some((event, read(&memory, event, &[Place::Host, Place::Gpu(Some(9))])))
            };
            assert_eq!(found(&words), None, "seed {seed}");

            let (runtime, event) = (0x6000 + random.usize(..64) * 8, 0xb000);
            words[random.usize(0x2000 / 8..0x4000 / 8)] = runtime as u64;
            words[runtime / 8 + random.usize(..500)] = event;
            let mut put = |flags: u32| {
                let halves = [4100, 8, 1, 0x7000, 0x7f, 3, flags, 4100, 0, 0, 0, 4100];
                bytemuck::cast_slice_mut(&mut words)[event as usize / 4..][..12]
                    .copy_from_slice(&halves);
                found(&words)
            };
            assert_eq!(put(0), Some((event, None)), "seed {seed}");
            let (address, access) = (Address(0x7f_0000_7000), Some(Access::Write));
            let fault = GpuFault { gpu_id: Some(9), address, access, ..GpuFault::default() };
            assert_eq!(put(1), Some((event, Some(fault))), "seed {seed}");
        }
    }
}
