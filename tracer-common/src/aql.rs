//! ROCr's queues, signals and packets, as they lie in the target's memory
//! (`amd_hsa_queue.h`, `amd_hsa_signal.h`, `hsa.h`).

use bytemuck::{Pod, Zeroable};

/// The largest ring that is believed, in packets. ROCr allows 131,072.
pub const MAX_RING_PACKETS: u32 = 1 << 24;

/// The start of `amd_queue_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct QueueHead {
    _type_and_features: u64,
    /// The address of the packets.
    pub ring: u64,
    /// The address of its doorbell's [`Signal`].
    pub doorbell_signal: u64,
    /// The number of slots.
    pub size: u32,
    _reserved: u32,
    /// Counts the process's queues, and is never reused.
    pub id: u64,
    _caps: [u64; 2],
    /// How many slots have been reserved, which is more than have been published.
    pub write_index: u64,
    _limits: [u64; 8],
    /// How many packets have been consumed.
    pub read_index: u64,
    read_index_offset: u32,
    _tmpring_size: u32,
    _scratch_descriptor: [u32; 4],
    /// The address of the queue's scratch.
    pub scratch_address: u64,
    /// Its size, where the runtime fills this in.
    pub scratch_bytes: u64,
    /// Its size for each work-item.
    pub scratch_lane_bytes: u32,
    properties: u32,
}

impl QueueHead {
    /// The offset of `write_index`.
    pub const WRITE_INDEX: u64 = core::mem::offset_of!(Self, write_index) as u64;
    /// The offset of `read_index`.
    pub const READ_INDEX: u64 = core::mem::offset_of!(Self, read_index) as u64;

    /// Whether this can be a queue that ROCr has finished making. It sets the id last.
    #[inline(always)]
    pub fn is_plausible(&self) -> bool {
        u64::from(self.read_index_offset) == Self::READ_INDEX
            && self.size.wrapping_sub(1) < MAX_RING_PACKETS
            && self.size & self.size.wrapping_sub(1) == 0
            && self.id != u64::MAX
    }

    /// Whether the GPU writes time stamps into the completion signals of its packets.
    #[inline(always)]
    pub fn is_profiled(&self) -> bool {
        self.properties & 8 != 0
    }

    /// The address of the slot of packet `index`.
    #[inline(always)]
    pub fn slot(&self, index: u64) -> u64 {
        let place = index & u64::from(self.size.wrapping_sub(1));
        self.ring.wrapping_add(place * size_of::<Packet>() as u64)
    }

    /// The first index whose slot no producer may have written again. To do so, it needs both a
    /// reservation a lap ahead and the read index past the old packet.
    #[inline(always)]
    pub fn first_intact(&self) -> u64 {
        self.read_index.min(self.write_index.saturating_sub(self.size.into()))
    }

    /// The end of the reserved packets that have a slot. Producers of later ones are waiting.
    #[inline(always)]
    pub fn end_of_slots(&self) -> u64 {
        self.write_index.min(self.read_index.saturating_add(self.size.into()))
    }
}

/// When a GPU began and ended a packet, in its own ticks.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Stamps {
    /// 0 if it was never written.
    pub start: u64,
    /// The same.
    pub end: u64,
}

/// `amd_signal_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Signal {
    kind: i64,
    /// On a doorbell, the address of the device's register, which must never be read.
    pub value: i64,
    _event: [u64; 2],
    /// When the last packet that named it started and ended, in GPU ticks.
    pub stamps: Stamps,
    /// On a doorbell, the address of its queue.
    pub queue: u64,
}

impl Signal {
    /// Whether a store to it rings a queue.
    #[inline(always)]
    pub fn is_doorbell(&self) -> bool {
        self.kind == -1 || self.kind == -2
    }

    /// Whether it is an ordinary signal.
    #[inline(always)]
    pub fn is_user(&self) -> bool {
        self.kind == 1
    }

    /// The address of the signal that a packet names. Newer runtimes keep hints in the low bits.
    #[inline(always)]
    pub fn address(handle: u64) -> u64 {
        handle & !63
    }
}

/// libhsakmt's `HsaEvent` of the type that the driver raises for a memory fault (`hsakmttypes.h`).
#[repr(C, packed(4))]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct FaultEvent {
    id: u32,
    event_type: u32,
    /// The GPU, as ROCr numbers the nodes.
    pub node: u32,
    /// The start of the page.
    pub address: u64,
    /// Among its bits are the constants below.
    pub failure: u32,
    /// Not 0 once there has been a fault.
    pub flags: u32,
    id_again: u64,
    _signal_slot: u64,
    trigger: u32,
}

impl FaultEvent {
    /// The driver sets this for any access by a shader.
    pub const NOT_PRESENT: u32 = 1;
    /// It sets this for any write, whether or not the page is there.
    pub const READ_ONLY: u32 = 1 << 1;
    /// The GPU fetched code.
    pub const NO_EXECUTE: u32 = 1 << 2;
    /// The memory itself failed.
    pub const ECC: u32 = 1 << 4;

    /// Whether it can be such an event. Only signals have ids below 4,096.
    pub fn is_plausible(&self) -> bool {
        let Self { id, event_type, id_again, trigger, .. } = *self;
        (event_type, id_again, trigger) == (8, id.into(), id) && id >= 4096
    }
}

/// The GPU that an offset into `/dev/kfd` maps doorbells of.
#[inline(always)]
pub fn doorbell_gpu(mmap_offset: u64) -> Option<u32> {
    (mmap_offset >> 62 == 3).then_some((mmap_offset >> 46) as u32 & 0xffff)
}

/// A slot of a ring. The fields are named as in a kernel dispatch.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Packet {
    /// The type, the barrier bit and the fences. It is written last, and reset once consumed.
    pub header: u16,
    /// A vendor packet's format, or a dispatch's number of dimensions.
    pub format: u8,
    /// An extended dispatch's number of dimensions.
    pub extended_setup: u8,
    /// In work-items.
    pub workgroup: [u16; 3],
    _reserved: u16,
    /// In work-items, or in an extended dispatch the counts and sizes of clusters.
    pub grid: [u32; 3],
    /// For each work-item.
    pub scratch_bytes: u32,
    /// Static and dynamic.
    pub lds_bytes: u32,
    /// The address of the kernel's descriptor.
    pub kernel_object: u64,
    /// The address of the kernel's arguments.
    pub kernarg: u64,
    _reserved_word: u64,
    /// The signal to decrement afterwards, or 0.
    pub completion_signal: u64,
}

/// What a [`Packet`] asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketKind {
    /// Run a kernel.
    Dispatch,
    /// Run a kernel in clusters, as gfx1250 does.
    ExtendedDispatch,
    /// Wait for all, or any, of five signals.
    Barrier,
    /// Wait for one signal's value.
    BarrierValue,
    /// Run PM4 commands. ROCr flushes the code caches this way after each load.
    Pm4,
    /// An agent dispatch, or a vendor packet of another format.
    Unknown,
}

impl Packet {
    /// Whether a header says "not yet published" or "already consumed".
    #[inline(always)]
    pub fn is_invalid(header: u16) -> bool {
        header & 0xff == 1
    }

    /// Whether it waits for every earlier packet. A consumed packet no longer says.
    #[inline(always)]
    pub fn has_barrier_bit(&self) -> bool {
        !Self::is_invalid(self.header) && self.header & 0x100 != 0
    }

    /// Its kind: from the header, or from the body if it has been consumed.
    #[inline(always)]
    pub fn kind(&self) -> PacketKind {
        match (self.header & 0xff, self.format) {
            (2, _) => PacketKind::Dispatch,
            (3 | 5, _) => PacketKind::Barrier,
            (0, 1) => PacketKind::Pm4,
            (0, 2) => PacketKind::BarrierValue,
            (0, 3) => PacketKind::ExtendedDispatch,
            (1, _) => self.consumed_kind(),
            _ => PacketKind::Unknown,
        }
    }

    #[inline(always)]
    fn consumed_kind(&self) -> PacketKind {
        let [x, y, z] = self.workgroup;
        let has_shape = x != 0 && y != 0 && z != 0 && self.grid[0] != 0;
        let has_kernel = self.kernel_object != 0 && self.kernel_object.is_multiple_of(64);
        match self.format {
            3 if has_shape && has_kernel && self.extended_setup != 0 => {
                PacketKind::ExtendedDispatch
            }
            0..=3 if has_shape && has_kernel => PacketKind::Dispatch,
            // A barrier's bytes 2 to 7 are reserved, and zero.
            0 if x == 0 && y == 0 => PacketKind::Barrier,
            // HIP 6.4 leaves what was on its stack in those of this kind.
            2 if !has_shape => PacketKind::BarrierValue,
            1 if self.kernel_object == 0 => PacketKind::Pm4,
            _ => PacketKind::Unknown,
        }
    }

    /// A dispatch's grid in work-items, unless that overflows.
    pub fn grid_items(&self) -> Option<[u32; 3]> {
        if self.kind() != PacketKind::ExtendedDispatch {
            return Some(self.grid);
        }
        let counts = [self.grid[0], self.grid[1] & 0xffff, self.grid[1] >> 16];
        let sizes = self.grid[2].to_le_bytes();
        let items = |axis: usize| {
            counts[axis].checked_mul(u32::from(sizes[axis]) * u32::from(self.workgroup[axis]))
        };
        Some([items(0)?, items(1)?, items(2)?])
    }

    /// Whether it is a barrier of either kind.
    #[inline]
    pub fn is_barrier(&self) -> bool {
        matches!(self.kind(), PacketKind::Barrier | PacketKind::BarrierValue)
    }

    /// Whether it is a dispatch, of any kind.
    #[inline(always)]
    pub fn has_kernel(&self) -> bool {
        matches!(self.kind(), PacketKind::Dispatch | PacketKind::ExtendedDispatch)
    }

    /// The signals that a barrier waits on.
    pub fn waits_on(&self) -> impl Iterator<Item = u64> + use<> {
        let words: [u64; 8] = bytemuck::cast(*self);
        let count = if self.kind() == PacketKind::BarrierValue { 1 } else { 5 };
        words.into_iter().skip(1).take(count).filter(|&signal| signal != 0)
    }
}

/// The start of the loader's `r_debug`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct LoaderState {
    /// 0 until the runtime has started.
    pub version: u64,
    /// The first [`LinkNode`].
    pub first: u64,
    /// The function that the loader calls before and after each change.
    pub hook: u64,
    /// 0, [`Self::ADDING`] or [`Self::DELETING`].
    pub change: u32,
    _padding: u32,
}

impl LoaderState {
    /// Code objects are about to be appended.
    pub const ADDING: u32 = 1;
    /// Code objects are about to be removed.
    pub const DELETING: u32 = 2;
}

/// The loader's entry for a code object.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct LinkNode {
    /// What to add to the object's own addresses.
    pub base: u64,
    /// The address of its URI.
    pub uri: u64,
    _dynamic: u64,
    /// The next node, or 0.
    pub next: u64,
}

const _: () = {
    assert!(QueueHead::WRITE_INDEX == 56 && QueueHead::READ_INDEX == 128);
    assert!(core::mem::offset_of!(QueueHead, properties) == 180);
    assert!(core::mem::offset_of!(Signal, stamps) == 32);
    assert!(core::mem::offset_of!(Packet, kernel_object) == 32 && size_of::<Packet>() == 64);
};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_consumed_barrier_value_is_known_whatever_its_reserved_bytes_hold() {
        for workgroup in [[0, 0, 0], [0x7f80, 0, 0], [0x1234, 0x7f80, 0]] {
            let packet = Packet { header: 1, format: 2, workgroup, ..Packet::zeroed() };
            assert_eq!(packet.kind(), PacketKind::BarrierValue);
        }
    }
}
