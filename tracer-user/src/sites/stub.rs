//! Recognises a forwarding export: one that only jumps through a slot of an API table.

use std::collections::BTreeMap;

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, Register as Reg};

use super::{
    code::{Code, Destination, STEP},
    entry::{ARGUMENTS, written},
    explore::explore,
    state::{Origin, State, Value},
    tables::Constants,
};

const MAX_INSTRUCTIONS: usize = 96;

pub(super) struct Stub {
    pub table_pointer: u64,
    pub offset: u64,
    /// The target receives the export's arguments.
    pub keeps_arguments: bool,
    /// `table_pointer` is a function's static variable, which the stub itself sets at first use.
    pub is_guarded: bool,
}

/// `getters` gains the functions that the export calls, with the variable that each returns.
pub(super) fn recognise(
    code: &Code,
    export: u64,
    getters: &mut BTreeMap<u64, Value>,
) -> Option<Stub> {
    let (mut path, is_guarded) = usual_path(code, export)?;
    let jump = path.pop()?;
    // The compiler may repeat the jump after the static variable's initialisation.
    (is_guarded || code.fragment(export)?.indirect_jumps.len() == 1).then_some(())?;

    let (mut state, mut info) = (State::on_entry(), InstructionInfoFactory::new());
    let mut constants = Constants { ignores_width: true, ..Constants::new(code.image) };
    let mut only_moves_arguments = true;
    for instruction in &path {
        match instruction.flow_control() {
            FlowControl::Next => {
                only_moves_arguments &= is_move(instruction)
                    || !written(info.info(instruction)).any(|to| ARGUMENTS.contains(&to));
                state.step(instruction, &mut constants, &mut info)
            }
            FlowControl::ConditionalBranch => {}
            _ => {
                state.return_from(&State::default());
                if let Destination::Local(callee) = code.destination(instruction) {
                    let result = getters.entry(callee).or_insert_with(|| variable_of(code, callee));
                    state.set(Reg::RAX, *result);
                }
            }
        }
    }
    let target = state.operand(&jump, 0, &constants)[0];
    let Value::LoadedTwice(Origin::Library, pointer, offset) = target else { return None };
    // Registers past the last argument are free for the stub to use.
    let is_kept = |&register: &Reg| state.get(register) == Value::At(Origin::Argument(register), 0);
    let is_scratch = |register: Reg| match state.get(register) {
        Value::At(..) => false,
        Value::Loaded(from, _) | Value::LoadedTwice(from, ..) => {
            !matches!(from, Origin::Argument(_))
        }
        Value::Unknown => true,
    };
    let mut rest = ARGUMENTS.into_iter().skip_while(is_kept);
    let keeps_arguments = only_moves_arguments && rest.all(|it| is_scratch(it) || is_kept(&it));
    Some(Stub { table_pointer: pointer as u64, offset: offset as u64, keeps_arguments, is_guarded })
}

/// The instructions that every call but the first runs, if they end in an indirect jump, and
/// whether they test a static variable's guard.
fn usual_path(code: &Code, export: u64) -> Option<(Vec<Instruction>, bool)> {
    let range = code.image.fragment_around(export)?;
    let (mut path, mut is_guarded, mut address) = (Vec::new(), false, export);
    while path.len() < MAX_INSTRUCTIONS && range.contains(&address) {
        code.spend(STEP)?;
        let instruction = code.image.instruction(address)?;
        path.push(instruction);
        address = instruction.next_ip();
        match instruction.flow_control() {
            FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall => {}
            FlowControl::IndirectBranch if instruction.is_jmp_near_indirect() => {
                return Some((path, is_guarded));
            }
            FlowControl::ConditionalBranch => {
                let taken = instruction.near_branch_target();
                if acquires_guard(code, taken) {
                    is_guarded = true;
                } else if acquires_guard(code, address) {
                    (is_guarded, address) = (true, taken);
                } else if !code.fails_stack_check(taken) {
                    return None;
                }
            }
            _ => return None,
        }
    }
    None
}

/// Whether the code here begins to initialise a function's static variable.
fn acquires_guard(code: &Code, address: u64) -> bool {
    let mut straight = code.image.instructions(address).take(MAX_INSTRUCTIONS);
    let branch =
        straight.find(|it| code.spend(STEP).is_none() || it.flow_control() != FlowControl::Next);
    branch.is_some_and(|call| code.calls_import(&call, "__cxa_guard_acquire"))
}

/// Whether an instruction copies a value, and so makes up none.
fn is_move(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(instruction.mnemonic(), Mov | Movzx | Movsx | Movsxd | Movq | Pop)
        && instruction.try_immediate(1).is_err()
}

/// The variable that a function returns. The path that first sets it may return the value itself.
fn variable_of(code: &Code, getter: u64) -> Value {
    let returns = explore(code, getter, 1, &mut Constants::new(code.image));
    let mut results = returns.iter().map(|state| state.get(Reg::RAX));
    results.find(|result| matches!(result, Value::Loaded(Origin::Library, _))).unwrap_or_default()
}
