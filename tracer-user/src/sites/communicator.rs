//! Where a build of RCCL keeps things in a communicator, by the code that uses them.

use std::collections::BTreeSet;

use iced_x86::{Instruction, Mnemonic, OpKind, Register as Reg};
use object::{LittleEndian as LE, elf};

use super::Library;
use crate::process::rccl::{Layout, MAGIC};

/// RCCL 2.27 has 300,000.
const MAX_INSTRUCTIONS: usize = 4 << 20;
/// Within so many instructions of loading the magic word, RCCL stores or compares it.
const MAX_DISTANCE: usize = 8;
/// How far past its rank a communicator may end. It is 23 KB in RCCL 2.27.
const MAX_TAIL_BYTES: u32 = 1 << 20;
/// With more, some field would hold any small number.
const MAX_COUNTERS: usize = 8;

impl Library<'_> {
    /// Where a communicator has its rank, which its size follows.
    pub fn rank_offset(&self) -> Option<u32> {
        let (rank, size) = (self.field_of("ncclCommUserRank")?, self.field_of("ncclCommCount")?);
        (rank.checked_add(4) == Some(size)).then_some(rank)
    }

    pub fn communicator_layout(&self) -> Option<Layout> {
        let (image, rank) = (&self.image, self.rank_offset()?);
        let (mut ends, mut arrays, mut counters) = Default::default();
        let mut magic: Option<(Reg, usize)> = None;
        let code = image.fragments().flat_map(|range| {
            image.instructions(range.start).take_while(move |it| it.ip() < range.end)
        });
        for (place, instruction) in code.take(MAX_INSTRUCTIONS).enumerate() {
            if instruction.try_immediate(1).is_ok_and(|value| value == MAGIC) {
                magic = Some((instruction.op0_register(), place + MAX_DISTANCE));
            }
            let is_in_tail =
                |offset: &u32| (1..MAX_TAIL_BYTES).contains(&offset.wrapping_sub(rank));
            let Some(offset) = field(&instruction).filter(is_in_tail) else { continue };
            let has_magic =
                magic.is_some_and(|it| it.0 == instruction.op1_register() && place <= it.1);
            let list: &mut BTreeSet<u32> = match instruction.memory_index_scale() {
                1 if has_magic => &mut ends,
                1 if adds_one(&instruction) => &mut counters,
                8 if adds_one(&instruction) && instruction.has_lock_prefix() => &mut arrays,
                _ => continue,
            };
            list.insert(offset);
        }
        let end = only(ends)?;
        let counters = Vec::from_iter(counters.range(..end).copied());
        let is_written = |it: &&elf::ProgramHeader64<LE>| {
            it.p_type.get(LE) == elf::PT_LOAD && it.p_flags.get(LE) & elf::PF_W != 0
        };
        let data = image.headers.segments.iter().rfind(is_written)?;
        let start = data.p_vaddr.get(LE);
        Some(Layout {
            rank,
            end,
            counts: only(arrays.range(..end).copied().collect()),
            counters: if counters.len() <= MAX_COUNTERS { counters } else { Vec::new() },
            variables: start..start.saturating_add(data.p_memsz.get(LE)),
        })
    }
}

/// The offset of the word of an object that an instruction works on.
fn field(instruction: &Instruction) -> Option<u32> {
    let is_of_object = instruction.op0_kind() == OpKind::Memory
        && instruction.memory_size().size() == 8
        && ![Reg::None, Reg::RIP, Reg::RSP].contains(&instruction.memory_base());
    instruction.memory_displacement64().try_into().ok().filter(|_| is_of_object)
}

fn adds_one(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Inc
        || instruction.mnemonic() == Mnemonic::Add
            && instruction.try_immediate(1).is_ok_and(|it| it == 1)
}

fn only(offsets: BTreeSet<u32>) -> Option<u32> {
    offsets.first().copied().filter(|_| offsets.len() == 1)
}
