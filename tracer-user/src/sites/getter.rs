//! Finds the field that a getter reads, such as the rank in RCCL's private communicator.

use iced_x86::Register as Reg;

use super::{
    code::Code,
    explore::explore,
    state::{Origin, Value},
    tables::{self, Constants},
};

/// For `get(object, &out)`: the offset in `object` of what is stored in `out`, if nothing else is.
pub(super) fn field(code: &Code, export: u64) -> Option<u32> {
    let start = match tables::forwards(code, None).get(&export) {
        Some(forward) => forward.slot.ok().filter(|_| forward.keeps_arguments)?.target,
        None => export,
    };
    let mut memory = Constants { ignores_width: true, ..Constants::new(code.image) };
    explore(code, start, 0, &mut memory);
    let out = Value::At(Origin::Argument(Reg::RSI), 0);
    let mut outputs = memory.stores.iter().filter(|store| store.0 == out).map(|store| store.1);
    let first = outputs.next()?;
    let Value::Loaded(Origin::Argument(Reg::RDI), offset) = first else { return None };
    offset.try_into().ok().filter(|_| outputs.all(|other| other == first))
}
