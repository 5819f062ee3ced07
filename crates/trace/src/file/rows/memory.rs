//! Copies, allocations and frees.

use super::{
    TIMINGS, code, flag, flags, from_address, from_optional, from_owner, to_optional, to_owner,
};
use crate::{
    Address, Direction, Domain, Memory, MemoryCopy, MemoryOp, Space,
    file::table::{Row, TableReader, TableWriter},
};

const DIRECTIONS: [Option<Direction>; 5] = [
    None,
    Some(Direction::HostToHost),
    Some(Direction::HostToDevice),
    Some(Direction::DeviceToHost),
    Some(Direction::DeviceToDevice),
];
const OPS: [MemoryOp; 2] = [MemoryOp::Allocate, MemoryOp::Free];
const DOMAINS: [Option<Domain>; 5] =
    [None, Some(Domain::Hsa), Some(Domain::Hip), Some(Domain::Rccl), Some(Domain::Kfd)];
const SPACES: [Option<Space>; 5] =
    [None, Some(Space::Device), Some(Space::Host), Some(Space::Managed), Some(Space::Scratch)];

pub fn write_copy(table: &mut TableWriter<2, 2, 6>, copy: &MemoryCopy) {
    let MemoryCopy { owner, tid, correlation, stream, bytes, direction, .. } = *copy;
    let MemoryCopy { src_gpu_id, dst_gpu_id, submit_ns, start_ns, end_ns, timing, .. } = *copy;
    table.push(Row {
        lane: [from_owner(owner), from_optional(tid)],
        shape: [from_optional(src_gpu_id), from_optional(dst_gpu_id)],
        flags: flags([code(&TIMINGS, timing), code(&DIRECTIONS, direction)]),
        values: [bytes, submit_ns, start_ns, end_ns, correlation, from_address(stream)],
    });
}

pub fn read_copy(table: &mut TableReader<2, 2, 6>) -> Option<MemoryCopy> {
    let Row { lane: [owner, tid], shape: [source, destination], flags, values } = table.row()?;
    let [bytes, submit_ns, start_ns, end_ns, correlation, stream] = values;
    Some(MemoryCopy {
        owner: to_owner(owner),
        tid: to_optional(tid),
        correlation,
        stream: stream.map(Address),
        bytes,
        direction: flag(&DIRECTIONS, flags, 1).flatten(),
        src_gpu_id: to_optional(source),
        dst_gpu_id: to_optional(destination),
        submit_ns,
        start_ns,
        end_ns,
        timing: flag(&TIMINGS, flags, 0)?,
    })
}

pub fn write_memory(table: &mut TableWriter<2, 1, 4>, memory: &Memory) {
    let Memory { owner, tid, correlation, domain, time_ns, op, space, address, bytes, gpu_id } =
        *memory;
    table.push(Row {
        lane: [from_owner(owner), from_optional(tid)],
        shape: [from_optional(gpu_id)],
        flags: flags([code(&OPS, op), code(&DOMAINS, domain), code(&SPACES, space)]),
        values: [Some(time_ns), correlation, from_address(address), bytes],
    });
}

pub fn read_memory(table: &mut TableReader<2, 1, 4>) -> Option<Memory> {
    let Row { lane: [owner, tid], shape: [gpu_id], flags, values } = table.row()?;
    let [time_ns, correlation, address, bytes] = values;
    Some(Memory {
        owner: to_owner(owner),
        tid: to_optional(tid),
        correlation,
        domain: flag(&DOMAINS, flags, 1).flatten(),
        time_ns: time_ns?,
        op: flag(&OPS, flags, 0)?,
        space: flag(&SPACES, flags, 2).flatten(),
        address: address.map(Address),
        bytes,
        gpu_id: to_optional(gpu_id),
    })
}
