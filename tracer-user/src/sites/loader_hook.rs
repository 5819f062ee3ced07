//! Finds `_loader_debug_state`, which is not exported, as the `r_brk` field of `_amdgpu_r_debug`.

use std::collections::{BTreeMap, BTreeSet};

use super::{Entry, code::Code, entry, explore::explore, state::Memory, tables::Filled};

const R_BRK: u64 = 16;
const MAX_MENTIONS: usize = 256;

pub(super) fn find(code: &Code) -> Option<Entry> {
    let image = code.image;
    let r_debug = image.symbols.iter().find(|symbol| symbol.name == "_amdgpu_r_debug")?.address?;
    let field = r_debug.checked_add(R_BRK)?;
    let mut filled = Filled { image, words: BTreeMap::new() };
    if filled.load(field).is_none() {
        // Newer runtimes set it in a constructor, directly or through the global offset table.
        let in_table = image.relocations.pointers.iter().find(|word| word.target == Some(r_debug));
        let names = [in_table.map_or(r_debug, |word| word.at), r_debug, r_debug + 8, field];
        for function in functions_naming(code, names)? {
            explore(code, function, 0, &mut filled);
        }
    }
    let hook = filled.load(field)?;
    code.fragment(hook).filter(|fragment| fragment.range.start == hook)?;
    entry::cheapest(code, hook, &code.body(hook, &BTreeMap::new()))
}

/// The functions with four bytes that, read as a displacement from their own end, give one of
/// these addresses. Far quicker than decoding everything.
fn functions_naming(code: &Code, addresses: [u64; 4]) -> Option<BTreeSet<u64>> {
    let start = code.image.code_extent().start;
    let bytes = code.image.bytes(start);
    code.spend(bytes.len() as u64 / 4)?;
    let mentions = bytes.array_windows().zip(start + 4..).filter_map(|(displacement, end)| {
        let named = end.wrapping_add_signed(i32::from_le_bytes(*displacement).into());
        addresses.contains(&named).then_some(end - 4)
    });
    let functions = mentions.take(MAX_MENTIONS).filter_map(|at| code.image.fragment_around(at));
    Some(functions.map(|function| function.start).collect())
}
