//! Finds `AqlQueue::StoreRelaxed`, through which ROCr rings every GPU queue, without symbols.
//!
//! A queue is also its own doorbell signal, so it has a secondary vtable with the layout of
//! `Signal`'s. The third and fourth methods there are the stores. A doorbell's store writes its
//! argument through the pointer at +8 of the `amd_signal_t`. The compiler may have copied that
//! code into the thunks and into `StoreRelease`; each copy is a site.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{FlowControl, Mnemonic, Register as Reg};

use super::{
    Doorbell,
    code::{Code, Destination, STEP},
    entry,
    explore::explore,
    state::{Origin, Value},
    tables::Constants,
};

/// `Signal` has about fifty virtual methods, and `Queue` about thirty.
const SIGNAL_METHODS: usize = 30;
const MAX_QUEUE_METHODS: usize = 256;
const STORE_RELAXED: usize = 2;
const STORE_RELEASE: usize = 3;
const DOORBELL_POINTER: i64 = 8;
const OBJECT: Origin = Origin::Argument(Reg::RDI);
const ARGUMENT: Origin = Origin::Argument(Reg::RSI);

pub(super) fn find(code: &Code) -> Vec<Doorbell> {
    let image = code.image;
    let vtables = image.relocations.pointers.windows(SIGNAL_METHODS).filter_map(|words| {
        let vtable = words[0].at;
        let is_secondary = image.relocations.at(vtable.wrapping_sub(16)).is_none()
            && (-4096..0).contains(&(image.word(vtable.checked_sub(16)?)? as i64));
        let is_unbroken = words[SIGNAL_METHODS - 1].at - vtable == 8 * (SIGNAL_METHODS as u64 - 1);
        let stores = [words[STORE_RELAXED].target?, words[STORE_RELEASE].target?];
        (is_secondary && is_unbroken).then_some((vtable, stores))
    });
    let mut classes: Vec<_> =
        vtables.filter_map(|(at, stores)| ringers(code, at, stores)).collect();

    // The NPU's queue looks the same, but only the GPU's has a spin lock for legacy doorbells.
    let is_gpu = |class: &BTreeMap<u64, i64>| class.keys().any(|&start| has_spin_lock(code, start));
    if classes.iter().any(is_gpu) {
        classes.retain(is_gpu);
    }
    let ringers: BTreeMap<_, _> = classes.into_iter().flatten().collect();
    let doorbell = |(&start, &signal_at): (&u64, &i64)| {
        let rings_twice = callees(code, start).iter().any(|callee| ringers.contains_key(callee));
        let body = code.body(start, &BTreeMap::new());
        let entry = entry::emulated(code, start, &body, &[Reg::RDI, Reg::RSI]);
        let entry = entry.or_else(|| entry::first(image, start));
        Some(Doorbell { entry: entry.filter(|_| !rings_twice)?, signal_at })
    };
    let doorbells: Option<_> = ringers.iter().map(doorbell).collect();
    // If the budget ran out, a site may be missing.
    code.spend(1).and(doorbells).unwrap_or_default()
}

/// The methods of a class that write the doorbell themselves, and where each finds the signal.
/// `None` unless its relaxed store leads to one of them.
fn ringers(code: &Code, vtable: u64, stores: [u64; 2]) -> Option<BTreeMap<u64, i64>> {
    let with_callees = |start| callees(code, start).into_iter().chain([start]);
    let rings = |start| Some((start, signal_at(code, start)?));
    with_callees(stores[0]).find_map(rings)?;

    // The primary vtable lies just before the offset and the type of the secondary one.
    let primary = (3..).map_while(|n| code.image.relocations.at(vtable.checked_sub(8 * n)?));
    let methods = primary.take(MAX_QUEUE_METHODS).filter_map(|method| method.target);
    let methods: BTreeSet<_> = methods.chain(stores.into_iter().flat_map(with_callees)).collect();
    Some(methods.into_iter().filter_map(rings).collect())
}

fn signal_at(code: &Code, start: u64) -> Option<i64> {
    code.fragment(start).filter(|fragment| fragment.range.start == start)?;
    let mut memory = Constants::new(code.image);
    explore(code, start, 0, &mut memory);
    memory.stores.into_iter().rev().find_map(|store| match store {
        (Value::LoadedTwice(OBJECT, at, DOORBELL_POINTER), Value::At(ARGUMENT, 0)) => Some(at),
        _ => None,
    })
}

fn own_instructions(code: &Code, start: u64) -> impl Iterator<Item = iced_x86::Instruction> {
    let end = code.fragment(start).map_or(start, |fragment| fragment.range.end);
    code.image.instructions(start).take_while(move |at| at.ip() < end && code.spend(STEP).is_some())
}

/// The other functions that a function calls or jumps to by name.
fn callees(code: &Code, start: u64) -> BTreeSet<u64> {
    let branches = own_instructions(code, start)
        .filter(|at| !matches!(at.flow_control(), FlowControl::Next | FlowControl::Return));
    let callees = branches.filter_map(|branch| match code.destination(&branch) {
        Destination::Local(to) if to != start && code.image.starts_fragment(to) => Some(to),
        _ => None,
    });
    callees.collect()
}

fn has_spin_lock(code: &Code, start: u64) -> bool {
    own_instructions(code, start).any(|instruction| instruction.mnemonic() == Mnemonic::Cmpxchg)
}
