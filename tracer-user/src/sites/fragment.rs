//! The control flow of one unwind entry's code: a function, or a cold part split off from one.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind};

use super::{code::Code, image::Image, switch};

/// A direct jump, or one case of a jump table. Ordered by destination.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Jump {
    pub to: u64,
    pub from: u64,
}

#[derive(Default)]
pub(super) struct Fragment {
    pub range: Range<u64>,
    /// A bit for each byte, set where an instruction starts.
    starts: Vec<u64>,
    pub returns: Vec<u64>,
    pub inner_jumps: Vec<Jump>,
    pub outward_jumps: Vec<Jump>,
    /// Jumps through a register or memory that are not a known jump table's.
    pub indirect_jumps: Vec<u64>,
    /// One of those looks like a jump table's, so any instruction may be a destination.
    pub has_unknown_cases: bool,
}

impl Fragment {
    /// `None` unless the bytes can be read as instructions in one way only, with no data among them.
    pub fn decode(code: &Code, range: Range<u64>) -> Option<Self> {
        let image = code.image;
        code.spend(range.end - range.start)?;
        let bytes = image.bytes(range.start).get(..(range.end - range.start) as usize)?;
        let starts = vec![0; bytes.len().div_ceil(64)];
        let mut fragment = Self { range, starts, ..Self::default() };
        let indirect_jumps = fragment.sweep(bytes)?;
        fragment.inner_jumps.sort_unstable();
        let mut cases = Vec::new();
        for from in indirect_jumps {
            code.spend(switch::COST)?;
            match switch::cases(image, &fragment, from) {
                switch::Cases::Known(known) => {
                    cases.extend(known.into_iter().map(|to| Jump { to, from }))
                }
                other => {
                    fragment.indirect_jumps.push(from);
                    fragment.has_unknown_cases |= matches!(other, switch::Cases::Unknown);
                }
            }
        }
        cases.into_iter().for_each(|case| fragment.add_jump(case));
        fragment.inner_jumps.sort_unstable();
        let exports = image.exports.range(fragment.range.clone()).map(|(address, _)| *address);
        let mut destinations = fragment.inner_jumps.iter().map(|jump| jump.to).chain(exports);
        destinations.all(|to| fragment.starts_instruction(to)).then_some(fragment)
    }

    /// Decodes from end to end, since exception handlers are reached by no jump. Returns the
    /// indirect jumps.
    fn sweep(&mut self, bytes: &[u8]) -> Option<Vec<u64>> {
        let (start, inside) = (self.range.start, self.range.start + 1..self.range.end);
        let mut decoder = Decoder::with_ip(64, bytes, start, DecoderOptions::NONE);
        let (mut instruction, mut indirect_jumps) = (Instruction::default(), Vec::new());
        let mut runs_on = false;
        while decoder.can_decode() {
            let position = decoder.position();
            self.starts[position / 64] |= 1 << (position % 64);
            decoder.decode_out(&mut instruction);
            let (from, flow) = (instruction.ip(), instruction.flow_control());
            let names_own_bytes = instruction.is_ip_rel_memory_operand()
                && inside.contains(&instruction.ip_rel_memory_address());
            if instruction.is_invalid() || names_own_bytes {
                return None;
            }
            match flow {
                FlowControl::Return if is_plain_return(&instruction) => self.returns.push(from),
                FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
                    self.add_jump(Jump { to: instruction.near_branch_target(), from });
                }
                FlowControl::IndirectBranch => indirect_jumps.push(from),
                // A call into the middle of oneself is a retpoline, whose `ret` is not a return.
                FlowControl::Call if inside.contains(&instruction.near_branch_target()) => {
                    return None;
                }
                FlowControl::Return | FlowControl::XbeginXabortXend => return None,
                _ => {}
            }
            if instruction.mnemonic() != Mnemonic::Nop {
                runs_on = matches!(flow, FlowControl::Next | FlowControl::ConditionalBranch);
            }
        }
        (!runs_on).then_some(indirect_jumps)
    }

    fn add_jump(&mut self, jump: Jump) {
        if self.range.contains(&jump.to) {
            self.inner_jumps.push(jump);
        } else {
            self.outward_jumps.push(jump);
        }
    }

    pub fn starts_instruction(&self, address: u64) -> bool {
        let position = address.wrapping_sub(self.range.start) as usize;
        self.starts.get(position / 64).is_some_and(|bits| bits >> (position % 64) & 1 == 1)
    }

    /// The instructions that lie before an address, nearest first.
    pub fn before(&self, image: &Image, address: u64) -> impl Iterator<Item = Instruction> {
        let starts = (self.range.start..address).rev().filter(|&at| self.starts_instruction(at));
        starts.map_while(|at| image.instruction(at))
    }

    /// The addresses of this fragment's own jumps to an address.
    pub fn jumps_to(&self, address: u64) -> impl Iterator<Item = u64> {
        let first = self.inner_jumps.partition_point(|jump| jump.to < address);
        let jumps = self.inner_jumps[first..].iter();
        jumps.take_while(move |jump| jump.to == address).map(|jump| jump.from)
    }
}

fn is_plain_return(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Ret && instruction.op0_kind() != OpKind::Immediate16
}
