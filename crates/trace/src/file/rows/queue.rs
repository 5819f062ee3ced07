//! Dispatches, barriers and queue samples.

use std::sync::Arc;

use super::{
    TIMINGS, code, flag, flags, from_address, from_optional, from_owner, to_optional, to_owner,
};
use crate::{
    Address, Barrier, BoundBy, Dispatch, Packet, QueueSample, Source,
    file::{
        shared::{SharedReader, SharedWriter},
        table::{Row, TableReader, TableWriter},
    },
};

const SOURCES: [Source; 3] = [Source::Probe, Source::Poll, Source::Import];
const BOUNDS: [Option<BoundBy>; 5] = [
    None,
    Some(BoundBy::Signal),
    Some(BoundBy::LaterPacket),
    Some(BoundBy::LaterReadIndex),
    Some(BoundBy::ReadIndex),
];

/// The most signals that a barrier may wait on. An AQL packet has room for five.
const MAX_SIGNALS: usize = 255;

#[inline(always)]
fn from_packet<const S: usize>(packet: &Packet, shape: [u64; S]) -> Row<4, S, 6> {
    let Packet { owner, tid, gpu_id, queue, index, stream, correlation, .. } = *packet;
    let Packet { source, recovered, submit_ns, start_ns, end_ns, timing, bound_by, .. } = *packet;
    let (timing, bound_by) = (code(&TIMINGS, timing), code(&BOUNDS, bound_by));
    Row {
        lane: [from_owner(owner), queue, from_optional(gpu_id), from_optional(tid)],
        shape,
        flags: flags([timing, bound_by, code(&SOURCES, source), recovered.into()]),
        values: [Some(index), submit_ns, start_ns, end_ns, correlation, from_address(stream)],
    }
}

#[inline(always)]
fn to_packet<const S: usize>(row: &Row<4, S, 6>) -> Option<Packet> {
    let [owner, queue, gpu_id, tid] = row.lane;
    let [index, submit_ns, start_ns, end_ns, correlation, stream] = row.values;
    Some(Packet {
        owner: to_owner(owner),
        tid: to_optional(tid),
        gpu_id: to_optional(gpu_id),
        queue,
        index: index?,
        stream: stream.map(Address),
        correlation,
        source: flag(&SOURCES, row.flags, 2)?,
        recovered: flag(&[false, true], row.flags, 3)?,
        submit_ns,
        start_ns,
        end_ns,
        timing: flag(&TIMINGS, row.flags, 0)?,
        bound_by: flag(&BOUNDS, row.flags, 1).flatten(),
    })
}

#[inline(always)]
fn from_sizes(sizes: Option<[u32; 3]>) -> [u64; 2] {
    let [x, y, z] = sizes.unwrap_or_default();
    [from_optional(sizes.and(Some(x))), u64::from(z) << 32 | u64::from(y)]
}

#[inline(always)]
fn to_sizes(x: u64, yz: u64) -> Option<[u32; 3]> {
    Some([to_optional(x)?, yz as u32, (yz >> 32) as u32])
}

#[inline(always)]
pub fn write_dispatch(
    table: &mut TableWriter<4, 7, 6>,
    shared: &mut SharedWriter,
    dispatch: &Dispatch,
) {
    let Dispatch { ref packet, ref kernel, grid, workgroup, lds_bytes, scratch_bytes } = *dispatch;
    let kernel = from_optional(kernel.as_ref().map(|kernel| shared.kernels.place(kernel)));
    let ([grid_x, grid_yz], [group_x, group_yz]) = (from_sizes(grid), from_sizes(workgroup));
    let (lds, scratch) = (from_optional(lds_bytes), from_optional(scratch_bytes));
    table.push(from_packet(packet, [kernel, grid_x, grid_yz, group_x, group_yz, lds, scratch]));
}

#[inline(always)]
pub fn read_dispatch(
    table: &mut TableReader<4, 7, 6>,
    shared: &SharedReader,
    dispatch: &mut Dispatch,
) -> Option<()> {
    let row = table.row()?;
    let [kernel, grid_x, grid_yz, group_x, group_yz, lds, scratch] = row.shape;
    dispatch.packet = to_packet(&row)?;
    let kernel = kernel.checked_sub(1).and_then(|place| shared.kernels.get(place));
    if kernel.map(Arc::as_ptr) != dispatch.kernel.as_ref().map(Arc::as_ptr) {
        dispatch.kernel = kernel.cloned();
    }
    (dispatch.grid, dispatch.workgroup) = (to_sizes(grid_x, grid_yz), to_sizes(group_x, group_yz));
    (dispatch.lds_bytes, dispatch.scratch_bytes) = (to_optional(lds), to_optional(scratch));
    Some(())
}

pub fn write_barrier(table: &mut TableWriter<4, 0, 6>, Barrier { packet, waits_on }: &Barrier) {
    table.push(from_packet(packet, []));
    table.extra.0.push(waits_on.len().min(MAX_SIGNALS) as u8);
    waits_on.iter().take(MAX_SIGNALS).for_each(|signal| table.extra.word(signal.0));
}

pub fn read_barrier(table: &mut TableReader<4, 0, 6>) -> Option<Barrier> {
    let row = table.row()?;
    let signals = (0..table.extra.byte()?).map(|_| table.extra.word().map(Address));
    Some(Barrier { waits_on: signals.collect::<Option<_>>()?, packet: to_packet(&row)? })
}

pub fn write_sample(table: &mut TableWriter<2, 0, 5>, sample: &QueueSample) {
    let QueueSample { owner, queue, start_ns, end_ns, samples, index, pending } = *sample;
    table.push(Row {
        lane: [from_owner(owner), queue],
        shape: [],
        flags: 0,
        values: [Some(samples.into()), Some(start_ns), Some(end_ns), Some(pending), index],
    });
}

#[inline(always)]
pub fn read_sample(table: &mut TableReader<2, 0, 5>) -> Option<QueueSample> {
    let Row { lane: [owner, queue], values, .. } = table.row()?;
    let [samples, start_ns, end_ns, pending, index] = values;
    Some(QueueSample {
        owner: to_owner(owner),
        queue,
        start_ns: start_ns?,
        end_ns: end_ns?,
        samples: samples? as u32,
        index,
        pending: pending?,
    })
}
