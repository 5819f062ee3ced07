//! Finds the first instruction of a function that the kernel emulates.

use iced_x86::{
    FlowControl, Instruction, InstructionInfo, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
    Register as Reg,
};

use super::{
    Entry,
    code::{Body, Code},
    image::Image,
};

pub(super) const ARGUMENTS: [Reg; 6] = [Reg::RDI, Reg::RSI, Reg::RDX, Reg::RCX, Reg::R8, Reg::R9];
const MAX_SKIPPED: usize = 16;

/// Whether every kernel emulates this instruction under a uprobe. Most prefixes make it
/// single-step the instruction, or refuse it.
pub(super) fn is_emulated(image: &Image, instruction: &Instruction) -> bool {
    matches!(
        image.bytes(instruction.ip()),
        [0x50..=0x57 | 0x90, ..] | [0x41, 0x50..=0x57, ..] // push, nop
        | [0x70..=0x7f | 0xe9 | 0xeb, ..] | [0x0f, 0x80..=0x8f, ..] // jcc, jmp
        | [0xe8, ..] | [0x67, 0xe8, ..] // call, and the linker's relaxed form
    )
}

pub(super) fn is_write(access: OpAccess) -> bool {
    !matches!(access, OpAccess::None | OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess)
}

/// The full-width registers that an instruction may change.
pub(super) fn written(info: &InstructionInfo) -> impl Iterator<Item = Reg> {
    let used = info.used_registers().iter();
    used.filter(|used| is_write(used.access())).map(|used| used.register().full_register())
}

/// The function's first instruction, whatever it costs.
pub(super) fn first(image: &Image, address: u64) -> Option<Entry> {
    let emulated = image.instruction(address).is_some_and(|first| is_emulated(image, &first));
    Some(Entry { offset: image.offset(address)?, address, depth: 0, emulated })
}

/// An emulated entry if the function has one, or else its first instruction.
pub(super) fn cheapest(code: &Code, start: u64, body: &Body) -> Option<Entry> {
    emulated(code, start, body, &ARGUMENTS).or_else(|| first(code.image, start))
}

/// An emulated instruction that each call of the function runs once, before it has changed one of
/// its `arguments` or anything else but its own stack frame. `body` holds the function.
pub(super) fn emulated(code: &Code, start: u64, body: &Body, arguments: &[Reg]) -> Option<Entry> {
    let image = code.image;
    let fragment = body.fragments.iter().find(|fragment| fragment.range.start == start)?;
    let (mut factory, mut depth) = (InstructionInfoFactory::new(), 0);
    for instruction in image.instructions(start).take(MAX_SKIPPED) {
        let address = instruction.ip();
        let mut from_outside = body.fragments.iter().flat_map(|other| &other.outward_jumps);
        let is_joined = fragment.jumps_to(address).next().is_some()
            || (address != start
                && (image.exports.contains_key(&address) || from_outside.any(|j| j.to == address)));
        if is_joined || !fragment.range.contains(&address) {
            return None;
        }
        if is_emulated(image, &instruction) {
            return Some(Entry { offset: image.offset(address)?, address, depth, emulated: true });
        }
        if fragment.has_unknown_cases && instruction.mnemonic() != Mnemonic::Endbr64 {
            return None;
        }
        if instruction.mnemonic() == Mnemonic::Sub && instruction.op0_register() == Reg::RSP {
            depth = depth.checked_add(u32::try_from(instruction.try_immediate(1).ok()?).ok()?)?;
        } else if !is_harmless(&instruction, factory.info(&instruction), depth, arguments) {
            return None;
        }
    }
    None
}

fn is_harmless(
    instruction: &Instruction,
    info: &InstructionInfo,
    depth: u32,
    arguments: &[Reg],
) -> bool {
    let in_own_frame = instruction.op0_kind() == OpKind::Memory
        && (instruction.memory_base(), instruction.memory_index()) == (Reg::RSP, Reg::None)
        && (instruction.memory_displacement64() as i64) < i64::from(depth);
    instruction.flow_control() == FlowControl::Next
        && written(info).all(|register| register != Reg::RSP && !arguments.contains(&register))
        && (in_own_frame || !info.used_memory().iter().any(|used| is_write(used.access())))
}
