//! Finds where forwarding exports go.
//!
//! ROCr's exports, and HIP's from 6.1, load a pointer to an API table and jump through one of its
//! slots. The tables are filled by code: ROCr's when it is loaded, HIP's in the function that
//! returns the pointer. Exploring that code gives the tables with no process to read.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{FlowControl, InstructionInfoFactory, Register as Reg};
use object::{LittleEndian as LE, elf};

use super::{
    Live, Slot,
    code::{Code, Destination, STEP},
    explore::explore,
    image::Image,
    state::{Memory, Origin, State, Value},
};

const MAX_STUB_INSTRUCTIONS: usize = 96;
const MAX_INITIALISERS: u64 = 4096;
const CALL_DEPTH: u32 = 5;
/// Exports whose slot `hsa_init` overwrites, in a table that is otherwise filled once.
const REFILLED: [&str; 1] = ["hsa_amd_image_create"];

const FILLED_LATER: &str = "its API table slot is filled at run time";
const HOOKED: &str = "its API table slot was changed in this process, perhaps by a profiler";

/// A forwarding export.
pub(super) struct Forward {
    /// The slot, or why its target is not sure.
    pub slot: Result<Slot, &'static str>,
    /// The target receives the export's argument registers.
    pub keeps_arguments: bool,
}

struct Stub {
    table_pointer: u64,
    offset: u64,
    keeps_arguments: bool,
}

/// Every forwarding export, by address.
pub(super) fn forwards(code: &Code, live: Option<&Live>) -> BTreeMap<u64, Forward> {
    let image = code.image;
    let mut getters = BTreeMap::new();
    let stubs: Vec<_> =
        image.exports.keys().filter_map(|&at| Some((at, stub(code, at, &mut getters)?))).collect();

    let mut filled = Filled { image, words: BTreeMap::new() };
    for &getter in getters.keys() {
        explore(code, getter, CALL_DEPTH, &mut filled);
    }
    let pointers: BTreeSet<_> = stubs.iter().map(|(_, stub)| stub.table_pointer).collect();
    if pointers.iter().any(|pointer| !filled.words.contains_key(pointer)) {
        for initialiser in initialisers(image) {
            explore(code, initialiser, CALL_DEPTH, &mut filled);
        }
    }

    let forward = |(export, stub): (u64, Stub)| {
        let Stub { table_pointer, offset, keeps_arguments } = stub;
        let target = if image.exports[&export].iter().any(|name| REFILLED.contains(name)) {
            Err(FILLED_LATER)
        } else {
            target(&filled, &stub, live)
        };
        let slot = target.map(|target| Slot { table_pointer, offset, target });
        (export, Forward { slot, keeps_arguments })
    };
    stubs.into_iter().map(forward).collect()
}

fn target(filled: &Filled, stub: &Stub, live: Option<&Live>) -> Result<u64, &'static str> {
    let image = filled.image;
    let expected = (filled.load(stub.table_pointer))
        .and_then(|table| filled.load(table.wrapping_add(stub.offset)));
    let found = live.map(|live| read_live(live, stub.table_pointer, stub.offset));
    let target = match (expected, found.unwrap_or(LiveSlot::Unfilled)) {
        (Some(expected), LiveSlot::Unfilled) => expected,
        (Some(expected), LiveSlot::Filled { target, .. }) if target == expected => target,
        (Some(_), _) => return Err(HOOKED),
        // A table on the heap, as ROCr's extensions have, is refilled by each `hsa_init`.
        (None, LiveSlot::Filled { table, target }) if image.contains(table) => {
            image.contains(target).then_some(target).ok_or(HOOKED)?
        }
        (None, _) => return Err(FILLED_LATER),
    };
    image.starts_fragment(target).then_some(target).ok_or("its API table slot names no function")
}

/// A slot in a process. The addresses have the load bias taken off.
pub(super) enum LiveSlot {
    Unfilled,
    Unreadable,
    Filled { table: u64, target: u64 },
}

pub(super) fn read_live(live: &Live, table_pointer: u64, offset: u64) -> LiveSlot {
    // While the library is being loaded, its variables are not mapped yet.
    let Some(table @ 1..) = (live.read_word)(live.load_bias.wrapping_add(table_pointer)) else {
        return LiveSlot::Unfilled;
    };
    match (live.read_word)(table.wrapping_add(offset)) {
        None => LiveSlot::Unreadable,
        Some(0) => LiveSlot::Unfilled,
        Some(target) => LiveSlot::Filled {
            table: table.wrapping_sub(live.load_bias),
            target: target.wrapping_sub(live.load_bias),
        },
    }
}

/// Recognises straight code that ends in a jump through a table. `getters` gains the functions
/// that it calls, with the variable that each returns.
fn stub(code: &Code, export: u64, getters: &mut BTreeMap<u64, Value>) -> Option<Stub> {
    let image = code.image;
    let mut instructions = image.instructions(export).take(MAX_STUB_INSTRUCTIONS);
    let jump = instructions.find(|instruction| {
        code.spend(STEP).is_none()
            || match instruction.flow_control() {
                FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall => false,
                FlowControl::ConditionalBranch => {
                    !code.fails_stack_check(instruction.near_branch_target())
                }
                _ => true,
            }
    })?;
    if !jump.is_jmp_near_indirect() || !image.fragment_around(export)?.contains(&jump.ip()) {
        return None;
    }
    let (mut state, mut info) = (State::on_entry(), InstructionInfoFactory::new());
    for instruction in image.instructions(export).take_while(|earlier| earlier.ip() < jump.ip()) {
        match instruction.flow_control() {
            FlowControl::Next => state.step(&instruction, &mut Constants(image), &mut info),
            FlowControl::ConditionalBranch => {}
            _ => {
                state.return_from(&State::default());
                if let Destination::Local(callee) = code.destination(&instruction) {
                    let result = getters.entry(callee).or_insert_with(|| variable_of(code, callee));
                    state.set(Reg::RAX, *result);
                }
            }
        }
    }
    let Value::LoadedTwice(Origin::Library, pointer, offset) =
        state.operand(&jump, 0, &Constants(image))[0]
    else {
        return None;
    };
    let keeps_arguments = state.has_its_arguments();
    Some(Stub { table_pointer: pointer as u64, offset: offset as u64, keeps_arguments })
}

/// The variable that a function returns. The path that first sets it may return the value itself.
fn variable_of(code: &Code, getter: u64) -> Value {
    let returns = explore(code, getter, 1, &mut Constants(code.image));
    let mut results = returns.iter().map(|state| state.get(Reg::RAX));
    results.find(|result| matches!(result, Value::Loaded(Origin::Library, _))).unwrap_or_default()
}

/// The functions that run when the library is loaded.
fn initialisers(image: &Image) -> impl Iterator<Item = u64> {
    let array = image.headers.of_type(elf::SHT_INIT_ARRAY).take(1);
    let words = array.flat_map(|array| {
        let count = (array.sh_size.get(LE) / 8).min(MAX_INITIALISERS);
        (0..count).map(|index| array.sh_addr.get(LE).wrapping_add(8 * index))
    });
    words.filter_map(|word| image.relocations.initial(word))
}

/// Only the words that never change are known.
pub(super) struct Constants<'a>(pub &'a Image<'a>);

impl Memory for Constants<'_> {
    fn load(&self, address: u64) -> Option<u64> {
        self.0.relocations.constant(address)
    }
}

/// The library's words once the explored code has run.
pub(super) struct Filled<'a> {
    pub image: &'a Image<'a>,
    /// `None` where two different addresses were stored.
    pub words: BTreeMap<u64, Option<u64>>,
}

impl Memory for Filled<'_> {
    fn load(&self, address: u64) -> Option<u64> {
        let stored = self.words.get(&address).copied();
        stored.unwrap_or_else(|| self.image.relocations.initial(address))
    }

    fn store(&mut self, place: Value, value: Value) {
        if let (Some(place), Some(value)) = (place.library_address(), value.library_address()) {
            let word = self.words.entry(place).or_insert(Some(value));
            *word = word.filter(|&earlier| earlier == value);
        }
    }
}
