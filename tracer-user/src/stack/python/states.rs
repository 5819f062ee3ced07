//! The interpreter's thread states, and which thread of Linux each one is.

use rustc_hash::FxHashSet;

use super::layout::{Layout, field};
use crate::process::Memory;

const MAX_STATES: usize = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct State {
    pub address: u64,
    pub interpreter: u64,
    pub pthread: u64,
}

impl State {
    /// `None` if there is no state of that interpreter at the address.
    pub fn at(
        memory: &impl Memory,
        layout: &Layout,
        address: u64,
        interpreter: u64,
    ) -> Option<Self> {
        let pthread = field(memory, address, layout.state.pthread)?;
        let is_its = field(memory, address, layout.state.interpreter) == Some(interpreter);
        is_its.then_some(Self { address, interpreter, pthread })
    }
}

/// Adds the states of all interpreters. `None` if a list breaks, as it can while a thread ends.
pub(super) fn list(
    memory: &impl Memory,
    layout: &Layout,
    runtime: u64,
    states: &mut Vec<State>,
) -> Option<()> {
    let (word, mut seen) =
        (|base, offset| field::<u64>(memory, base, offset), FxHashSet::default());
    let mut visit = |address| (seen.len() < MAX_STATES && seen.insert(address)).then_some(());
    let mut interpreter = word(runtime, layout.interpreters)?;
    while interpreter != 0 {
        visit(interpreter)?;
        let back = layout.interpreter.runtime;
        back.is_none_or(|offset| word(interpreter, offset) == Some(runtime)).then_some(())?;
        let mut state = word(interpreter, layout.interpreter.states)?;
        while state != 0 {
            visit(state)?;
            states.push(State::at(memory, layout, state, interpreter)?);
            state = word(state, layout.state.next)?;
        }
        interpreter = word(interpreter, layout.interpreter.next)?;
    }
    Some(())
}
