//! Finds where forwarding exports go.
//!
//! ROCr's exports, HIP's from 6.1 and RCCL's from 6.3 load a pointer to an API table and jump
//! through one of its slots. The tables are filled by code: ROCr's when it is loaded, the others' at
//! the first call. Exploring that code gives the tables as they were before any tool hooked them.

use std::collections::{BTreeMap, BTreeSet};

use object::{LittleEndian as LE, elf};

use super::{
    Live, Slot,
    code::Code,
    explore::explore,
    image::Image,
    state::{Memory, Value},
    stub::{self, Stub},
};

const MAX_INITIALISERS: u64 = 4096;
const CALL_DEPTH: u32 = 5;
/// How many static variables a table's address passes through. One exploration fills one.
const NESTED_STATICS: usize = 3;
/// Exports whose slot `hsa_init` overwrites, in a table that is otherwise filled once.
const REFILLED: [&str; 1] = ["hsa_amd_image_create"];
/// Exports whose hook does the work itself, and never calls the original.
const REPLACED: [&str; 1] = ["hsa_queue_create"];

const FILLED_LATER: &str = "its API table slot is filled at run time";
pub(super) const HOOKED: &str =
    "its API table slot was changed in this process, perhaps by a profiler";

/// A forwarding export.
pub(super) struct Forward {
    /// The slot, or why its target is not sure.
    pub slot: Result<Slot, &'static str>,
    /// The target receives the export's argument registers.
    pub keeps_arguments: bool,
    /// Another library's function stands in the slot, and calls the target.
    pub is_hooked: bool,
}

/// Forwarding exports, by address.
pub(super) type Forwards = BTreeMap<u64, Forward>;

pub(super) fn forwards(code: &Code, live: Option<&Live>) -> Forwards {
    let image = code.image;
    let mut getters = BTreeMap::new();
    let recognise = |&at: &u64| Some((at, stub::recognise(code, at, &mut getters)?));
    let stubs: Vec<_> = image.exports.keys().filter_map(recognise).collect();

    let mut filled = Filled { image, words: BTreeMap::new() };
    for &getter in getters.keys() {
        explore(code, getter, CALL_DEPTH, &mut filled);
    }
    let guarded = stubs.iter().filter(|(_, stub)| stub.is_guarded);
    let by_pointer: BTreeMap<_, _> = guarded.map(|(at, stub)| (stub.table_pointer, *at)).collect();
    for export in by_pointer.into_values().flat_map(|export| [export; NESTED_STATICS]) {
        explore(code, export, CALL_DEPTH, &mut filled);
    }
    let pointers: BTreeSet<_> = stubs.iter().map(|(_, stub)| stub.table_pointer).collect();
    if pointers.iter().any(|pointer| !filled.words.contains_key(pointer)) {
        for initialiser in initialisers(image) {
            explore(code, initialiser, CALL_DEPTH, &mut filled);
        }
    }

    let forward = |(export, stub): (u64, Stub)| {
        let Stub { table_pointer, offset, keeps_arguments, .. } = stub;
        let is_among = |names: &[&str]| image.exports[&export].iter().any(|it| names.contains(it));
        let found = live.map_or(LiveSlot::Unfilled, |live| read_live(live, table_pointer, offset));
        let is_hooked = matches!(found, LiveSlot::Filled { target, .. } if !image.contains(target));
        let target = if is_among(&REFILLED) {
            Err(FILLED_LATER)
        } else if is_among(&REPLACED) && is_hooked {
            Err(HOOKED)
        } else {
            target(&filled, &stub, found)
        };
        let slot = target.map(|target| Slot { table_pointer, offset, target });
        let is_hooked = is_hooked && target != Err(FILLED_LATER);
        (export, Forward { slot, keeps_arguments, is_hooked })
    };
    stubs.into_iter().map(forward).collect()
}

/// The library's own function for a slot, which in a process holds `found`.
fn target(filled: &Filled, stub: &Stub, found: LiveSlot) -> Result<u64, &'static str> {
    let image = filled.image;
    let expected = (filled.load(stub.table_pointer))
        .and_then(|table| filled.load(table.wrapping_add(stub.offset)));
    let target = match (expected, found) {
        (Some(expected), LiveSlot::Unfilled) => expected,
        (Some(expected), LiveSlot::Filled { target, .. })
            if target == expected || !image.contains(target) =>
        {
            expected
        }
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

/// The functions that run when the library is loaded.
fn initialisers(image: &Image) -> impl Iterator<Item = u64> {
    let array = image.headers.of_type(elf::SHT_INIT_ARRAY).take(1);
    let words = array.flat_map(|array| {
        let count = (array.sh_size.get(LE) / 8).min(MAX_INITIALISERS);
        (0..count).map(|index| array.sh_addr.get(LE).wrapping_add(8 * index))
    });
    words.filter_map(|word| image.relocations.initial(word))
}

/// Knows only the words that never change, and logs each store as a place and a value.
pub(super) struct Constants<'a> {
    pub image: &'a Image<'a>,
    pub stores: Vec<(Value, Value)>,
    /// For following `int`s as well as addresses.
    pub ignores_width: bool,
}

impl<'a> Constants<'a> {
    pub fn new(image: &'a Image<'a>) -> Self {
        Self { image, stores: Vec::new(), ignores_width: false }
    }
}

impl Memory for Constants<'_> {
    fn load(&self, address: u64) -> Option<u64> {
        self.image.relocations.constant(address)
    }

    fn store(&mut self, place: Value, value: Value) {
        self.stores.push((place, value));
    }

    fn ignores_width(&self) -> bool {
        self.ignores_width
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
