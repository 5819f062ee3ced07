//! Follows addresses through registers and the stack, one instruction at a time.

use std::collections::BTreeMap;

use iced_x86::{Code, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register as Reg};

use super::entry::{ARGUMENTS, is_write, written};

const CALLEE_SAVED: [Reg; 7] =
    [Reg::RBX, Reg::RSP, Reg::RBP, Reg::R12, Reg::R13, Reg::R14, Reg::R15];
const MAX_STACK_WORDS: usize = 128;

/// What an address is counted from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    Library,
    Stack,
    /// What this register held on entry.
    Argument(Reg),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Value {
    #[default]
    Unknown,
    /// `origin + a`
    At(Origin, i64),
    /// `*(origin + a)`
    Loaded(Origin, i64),
    /// `*(*(origin + a) + b)`
    LoadedTwice(Origin, i64, i64),
}

impl Value {
    pub fn library(address: u64) -> Self {
        Self::At(Origin::Library, address as i64)
    }

    pub fn library_address(self) -> Option<u64> {
        if let Self::At(Origin::Library, address) = self { Some(address as u64) } else { None }
    }

    fn plus(self, distance: i64) -> Self {
        match self {
            Self::At(origin, at) => Self::At(origin, at.wrapping_add(distance)),
            _ if distance == 0 => self,
            _ => Self::Unknown,
        }
    }
}

/// What lies outside the registers and the stack.
pub(super) trait Memory {
    /// The address in the library that a word of the library is known to hold.
    fn load(&self, address: u64) -> Option<u64>;
    fn store(&mut self, place: Value, value: Value);
    /// Whether a move of part of a word counts as one of all of it.
    fn ignores_width(&self) -> bool {
        false
    }
}

/// The same move, of a whole word.
fn widened(narrow: &Instruction) -> Option<Instruction> {
    use Mnemonic::*;
    matches!(narrow.mnemonic(), Mov | Movzx | Movsx | Movsxd).then_some(())?;
    let (mut wide, to, from) = (*narrow, narrow.op0_register(), narrow.op1_register());
    wide.set_code(match (narrow.op0_kind(), narrow.op1_kind()) {
        (OpKind::Register, OpKind::Register) if to.is_gpr() && from.is_gpr() => Code::Mov_r64_rm64,
        (OpKind::Register, OpKind::Memory) if to.is_gpr() => Code::Mov_r64_rm64,
        (OpKind::Memory, OpKind::Register) if from.is_gpr() => Code::Mov_rm64_r64,
        _ => return None,
    });
    wide.set_op0_register(to.full_register());
    wide.set_op1_register(from.full_register());
    Some(wide)
}

/// The 64-bit lanes of a vector register.
type Lanes = [Value; 4];

#[derive(Clone, Default)]
pub(super) struct State {
    general: [Value; 16],
    /// Few are ever known, and states are copied at each branch.
    vectors: BTreeMap<usize, Lanes>,
    stack: BTreeMap<i64, Value>,
}

impl State {
    pub fn on_entry() -> Self {
        let mut state = Self::default();
        state.set(Reg::RSP, Value::At(Origin::Stack, 0));
        for register in ARGUMENTS {
            state.set(register, Value::At(Origin::Argument(register), 0));
        }
        state
    }

    pub fn get(&self, register: Reg) -> Value {
        if register.is_gpr64() { self.general[register.number()] } else { Value::Unknown }
    }

    pub fn set(&mut self, register: Reg, value: Value) {
        self.set_lanes(register, [value, Value::Unknown, Value::Unknown, Value::Unknown]);
    }

    fn set_lanes(&mut self, register: Reg, lanes: Lanes) {
        if register.is_gpr() {
            let value = if register.is_gpr64() { lanes[0] } else { Value::Unknown };
            self.general[register.full_register().number()] = value;
        } else if register.is_vector_register() && lanes == Lanes::default() {
            self.vectors.remove(&register.number());
        } else if register.is_vector_register() {
            self.vectors.insert(register.number(), lanes);
        }
    }

    /// The state in which a callee starts.
    pub fn for_callee(&self) -> Self {
        let (general, vectors) = (self.general, self.vectors.clone());
        let mut callee = Self { general, vectors, stack: BTreeMap::new() };
        callee.set(Reg::RSP, Value::At(Origin::Stack, 0));
        callee
    }

    /// Comes back from a call. gcc keeps values in scratch registers that it knows the callee
    /// leaves alone, so those are taken from the callee's last state.
    pub fn return_from(&mut self, callee: &Self) {
        let saved = CALLEE_SAVED.map(|register| (register, self.get(register)));
        self.general = callee.general.map(|value| match value {
            Value::At(Origin::Stack, _) => Value::Unknown,
            _ => value,
        });
        self.vectors.clone_from(&callee.vectors);
        saved.into_iter().for_each(|(register, value)| self.set(register, value));
    }

    /// Forgets the registers in which `other` differs.
    pub fn meet(mut self, other: Self) -> Self {
        self.vectors.retain(|number, lanes| other.vectors.get(number) == Some(lanes));
        for (own, other) in self.general.iter_mut().zip(other.general) {
            if *own != other {
                *own = Value::Unknown;
            }
        }
        self
    }

    /// The memory operand, as a base and a distance from it.
    fn operand_place(&self, instruction: &Instruction) -> (Value, i64) {
        let distance = instruction.memory_displacement64() as i64;
        if instruction.memory_index() != Reg::None || instruction.has_segment_prefix() {
            (Value::Unknown, 0)
        } else if instruction.is_ip_rel_memory_operand() {
            (Value::library(0), distance)
        } else {
            (self.get(instruction.memory_base()), distance)
        }
    }

    fn load(&self, base: Value, distance: i64, memory: &dyn Memory) -> Value {
        match (base, base.plus(distance)) {
            (_, Value::At(Origin::Stack, at)) => self.stack.get(&at).copied().unwrap_or_default(),
            (_, Value::At(Origin::Library, at)) if let Some(word) = memory.load(at as u64) => {
                Value::library(word)
            }
            (_, Value::At(origin, at)) => Value::Loaded(origin, at),
            (Value::Loaded(origin, at), _) => Value::LoadedTwice(origin, at, distance),
            _ => Value::Unknown,
        }
    }

    fn store(&mut self, place: Value, value: Value, memory: &mut dyn Memory) {
        match place {
            Value::At(Origin::Stack, at) => {
                self.stack.remove(&at);
                if value != Value::Unknown && self.stack.len() < MAX_STACK_WORDS {
                    self.stack.insert(at, value);
                }
            }
            _ => memory.store(place, value),
        }
    }

    pub fn operand(&self, instruction: &Instruction, index: u32, memory: &dyn Memory) -> Lanes {
        let (mut lanes, register) = (Lanes::default(), instruction.op_register(index));
        match instruction.op_kind(index) {
            OpKind::Memory => {
                let (base, distance) = self.operand_place(instruction);
                let words = instruction.memory_size().size() / 8;
                for (lane, at) in lanes.iter_mut().take(words).zip((0..).step_by(8)) {
                    *lane = self.load(base, distance.wrapping_add(at), memory);
                }
            }
            OpKind::Register if register.is_vector_register() => {
                lanes = self.vectors.get(&register.number()).copied().unwrap_or_default();
            }
            OpKind::Register => lanes[0] = self.get(register),
            _ => {}
        }
        lanes
    }

    /// What an instruction that moves whole words puts in its first operand.
    fn moved(&self, instruction: &Instruction, memory: &dyn Memory) -> Option<Lanes> {
        use Mnemonic::*;
        let unknown = Value::Unknown;
        let operand = |index| self.operand(instruction, index, memory);
        let low = |value| [value, unknown, unknown, unknown];
        let pair = |first: u32| [operand(first)[0], operand(first + 1)[0], unknown, unknown];
        let to_register = instruction.op0_kind() == OpKind::Register;
        let immediate = |index| instruction.try_immediate(index).ok().map(|value| value as i64);
        Some(match instruction.mnemonic() {
            Lea => {
                let (base, distance) = self.operand_place(instruction);
                low(base.plus(distance))
            }
            Add => low(operand(0)[0].plus(immediate(1)?)),
            Sub => low(operand(0)[0].plus(immediate(1)?.wrapping_neg())),
            Mov | Movnti | Movq | Vmovq => low(operand(1)[0]),
            Movaps | Movups | Movdqa | Movdqu | Vmovaps | Vmovups | Vmovdqa | Vmovdqu => operand(1),
            Movhps | Movlhps | Punpcklqdq if to_register => pair(0),
            Vmovhps | Vmovlhps | Vpunpcklqdq if instruction.op0_register().is_xmm() => pair(1),
            Pinsrq if immediate(2)? == 1 => pair(0),
            Vpinsrq if immediate(3)? == 1 => pair(1),
            Vinserti128 | Vinsertf128 if immediate(3)? == 1 => {
                let (lower, upper) = (operand(1), operand(2));
                [lower[0], lower[1], upper[0], upper[1]]
            }
            _ => return None,
        })
    }

    /// Runs an instruction that does not branch.
    pub fn step(
        &mut self,
        instruction: &Instruction,
        memory: &mut dyn Memory,
        info: &mut InstructionInfoFactory,
    ) {
        let wide = memory.ignores_width().then(|| widened(instruction)).flatten();
        let instruction = wide.as_ref().unwrap_or(instruction);
        let (to, from) = (instruction.op0_register(), instruction.op1_register());
        let top = self.get(Reg::RSP);
        let moved = match instruction.mnemonic() {
            // A forwarding export widens its narrow arguments in place; they mean the same.
            Mnemonic::Mov | Mnemonic::Movzx | Mnemonic::Movsx
                if to.is_gpr() && to.full_register() == from.full_register() =>
            {
                return;
            }
            Mnemonic::Push => {
                self.store(top.plus(-8), self.get(to), memory);
                return self.set(Reg::RSP, top.plus(-8));
            }
            Mnemonic::Pop => {
                self.set(Reg::RSP, top.plus(8));
                return self.set(to, self.load(top, 0, memory));
            }
            _ => self.moved(instruction, memory),
        };
        let stores = instruction.op0_kind() == OpKind::Memory
            && (moved.is_some() || is_write(info.info(instruction).op0_access()));
        if stores {
            let (base, distance) = self.operand_place(instruction);
            let words = instruction.memory_size().size().div_ceil(8);
            let lanes = moved.unwrap_or_default().into_iter().take(words);
            for (lane, at) in lanes.zip((0..).step_by(8)) {
                self.store(base.plus(distance.wrapping_add(at)), lane, memory);
            }
        }
        match moved {
            Some(lanes) => self.set_lanes(to, lanes),
            None => written(info.info(instruction)).for_each(|r| self.set(r, Value::Unknown)),
        }
    }
}
