//! Runs every path of a function over a [`State`], to learn what it stores and returns.
//!
//! Conditions are not evaluated, and each instruction runs once in a call, with the state of the
//! first path to reach it. That is exact for the straight code that fills a table. Elsewhere it can
//! mistake which function a word names, but it never decides where an instruction starts.

use std::collections::BTreeSet;

use iced_x86::{FlowControl, InstructionInfoFactory};

use super::{
    code::{Code, Destination, STEP},
    state::{Memory, State},
};

/// Filling HIP's table takes about a thousand.
const MAX_STEPS: u32 = 20_000;
const MAX_PENDING_PATHS: usize = 1024;

/// Explores the function at `start`, and those that it calls down to `depth`. Returns the state
/// at each of its returns.
pub(super) fn explore(code: &Code, start: u64, depth: u32, memory: &mut dyn Memory) -> Vec<State> {
    let info = InstructionInfoFactory::new();
    Explorer { code, memory, info, steps_left: MAX_STEPS }.run(start, State::on_entry(), depth)
}

struct Explorer<'a> {
    code: &'a Code<'a>,
    memory: &'a mut dyn Memory,
    info: InstructionInfoFactory,
    steps_left: u32,
}

impl Explorer<'_> {
    fn run(&mut self, start: u64, state: State, depth: u32) -> Vec<State> {
        let code = self.code;
        let Some(range) = code.image.fragment_around(start) else { return vec![State::default()] };
        let (mut returns, mut seen) = (Vec::new(), BTreeSet::new());
        let mut pending = vec![(start, state)];
        while let Some((address, mut state)) = pending.pop() {
            for instruction in code.image.instructions(address) {
                if self.steps_left == 0 || code.spend(4 * STEP).is_none() {
                    return vec![State::default()];
                }
                self.steps_left -= 1;
                if !range.contains(&instruction.ip()) || !seen.insert(instruction.ip()) {
                    break;
                }
                let flow = instruction.flow_control();
                match flow {
                    FlowControl::Next => state.step(&instruction, self.memory, &mut self.info),
                    FlowControl::Call | FlowControl::IndirectCall => {
                        if code.never_returns(&instruction) {
                            break;
                        }
                        self.call(code.destination(&instruction), &mut state, depth);
                    }
                    FlowControl::ConditionalBranch
                    | FlowControl::UnconditionalBranch
                    | FlowControl::IndirectBranch => {
                        let (to, mut taken) = (instruction.near_branch_target(), state.clone());
                        if range.contains(&to) && pending.len() < MAX_PENDING_PATHS {
                            pending.push((to, taken));
                        } else if flow != FlowControl::ConditionalBranch {
                            // A tail call. A conditional jump outwards is to a cold part.
                            self.call(code.destination(&instruction), &mut taken, depth);
                            returns.push(taken);
                        }
                        if flow != FlowControl::ConditionalBranch {
                            break;
                        }
                    }
                    FlowControl::Return => {
                        returns.push(state);
                        break;
                    }
                    _ => break,
                }
            }
        }
        returns
    }

    fn call(&mut self, callee: Destination, state: &mut State, depth: u32) {
        let returns = match (callee, depth.checked_sub(1)) {
            (Destination::Local(start), Some(depth)) => self.run(start, state.for_callee(), depth),
            _ => Vec::new(),
        };
        state.return_from(&returns.into_iter().reduce(State::meet).unwrap_or_default());
    }
}
