//! How much stack a function has taken by the time it reaches an address, from its code.
//!
//! The unwind entry of a function with a frame pointer says only where its caller is from `rbp`,
//! which `/proc` does not give.

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    OpKind, Register,
};

/// The bytes below the return address. `None` where they vary, as after `alloca`.
type Depth = Option<u64>;

/// The depth before the instruction that holds `goal`, if every path there gives the same one.
/// `code` is the whole function, which begins at `start`.
pub(super) fn at(code: &[u8], start: u64, goal: u64) -> Depth {
    let all: Vec<_> = Decoder::with_ip(64, code, start, DecoderOptions::NONE).into_iter().collect();
    let index = |address| all.binary_search_by_key(&address, Instruction::ip).ok();
    let goal = all.partition_point(|it| it.ip() <= goal).checked_sub(1)?;
    let mut factory = InstructionInfoFactory::new();
    let mut depths: Vec<Option<Depth>> = vec![None; all.len()];
    let (mut next, mut at_switch, mut unreached) = (vec![(0, Some(0))], None, 0..all.len());
    loop {
        while let Some((place, depth)) = next.pop() {
            let Some(known) = depths.get_mut(place) else { continue };
            let depth = depth.filter(|_| known.is_none_or(|known| known == depth));
            if known.replace(depth) == Some(depth) {
                continue;
            }
            let instruction = &all[place];
            let depth = depth.and_then(|depth| after(instruction, depth, &mut factory));
            let jump = index(instruction.near_branch_target()).map(|target| (target, depth));
            match instruction.flow_control() {
                FlowControl::Return | FlowControl::Exception => {}
                FlowControl::UnconditionalBranch => next.extend(jump),
                FlowControl::ConditionalBranch => {
                    next.extend(jump.into_iter().chain([(place + 1, depth)]));
                }
                // With no frame, it is a tail call.
                FlowControl::IndirectBranch if depth == Some(0) => {}
                FlowControl::IndirectBranch => {
                    at_switch = Some(depth.filter(|_| at_switch.is_none_or(|it| it == depth)));
                }
                _ => next.push((place + 1, depth)),
            }
        }
        // What no jump names is a case of a switch.
        let is_case = |&it: &usize| depths[it].is_none() && all[it].mnemonic() != Mnemonic::Nop;
        match at_switch.zip(unreached.find(is_case)) {
            Some((depth, case)) => next.push((case, depth)),
            None => return depths[goal]?,
        }
    }
}

fn after(instruction: &Instruction, depth: u64, factory: &mut InstructionInfoFactory) -> Depth {
    let is_constant =
        matches!(instruction.op1_kind(), OpKind::Immediate8to64 | OpKind::Immediate32to64);
    let adds_to_sp = instruction.op0_register() == Register::RSP && is_constant;
    let change = match instruction.mnemonic() {
        Mnemonic::Call => 0,
        Mnemonic::Push | Mnemonic::Pop => -i64::from(instruction.stack_pointer_increment()),
        Mnemonic::Sub if adds_to_sp => instruction.immediate(1) as i64,
        Mnemonic::Add if adds_to_sp => -(instruction.immediate(1) as i64),
        _ => {
            let mut used = factory.info(instruction).used_registers().iter();
            let keeps = used.all(|it| {
                it.register().full_register() != Register::RSP || it.access() == OpAccess::Read
            });
            keeps.then_some(0)?
        }
    };
    depth.checked_add_signed(change)
}

/// Where a function's conditional jumps leave it: the part that the compiler has set aside as cold.
pub(super) fn cold_part(code: &[u8], start: u64) -> Option<u64> {
    let jumps = Decoder::with_ip(64, code, start, DecoderOptions::NONE).into_iter();
    let mut targets = jumps.filter(Instruction::is_jcc_near).map(|it| it.near_branch_target());
    targets.find(|target| target.wrapping_sub(start) >= code.len() as u64)
}

pub(super) fn jumps_to(code: &[u8], start: u64, target: u64) -> bool {
    let mut all = Decoder::with_ip(64, code, start, DecoderOptions::NONE).into_iter();
    all.any(|it| it.near_branch_target() == target && !it.is_call_near())
}
