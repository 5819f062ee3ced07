//! Reads the jump table of a `switch`, as gcc and clang emit it in position-independent code:
//!
//! ```text
//! cmp index, LAST;  ja default;  lea table, [rip + TABLE]
//! movsxd case, [table + 4 * index];  add case, table;  jmp case
//! ```

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind};

use super::{fragment::Fragment, image::Image};

/// What analysing one indirect jump takes from the budget.
pub(super) const COST: u64 = 8192;
const MAX_CASES: u64 = 1024;
/// How many instructions the pattern may be spread over.
const WINDOW: usize = 24;
/// The `lea` may have been moved out of a loop.
const TABLE_WINDOW: usize = 1024;

pub(super) enum Cases {
    /// The destinations.
    Known(Vec<u64>),
    /// A computed jump whose destinations are not sure.
    Unknown,
    /// A jump to a pointer: a tail call.
    NotASwitch,
}

/// Where the indirect jump at `from` can go.
pub(super) fn cases(image: &Image, fragment: &Fragment, from: u64) -> Cases {
    let jump = image.instruction(from).filter(|jump| jump.op0_kind() == OpKind::Register);
    let Some(jump) = jump else { return Cases::NotASwitch };
    let before: Vec<_> = fragment.before(image, from).take(WINDOW).collect();
    let sum = before.iter().find(|earlier| earlier.op0_register() == jump.op0_register());
    match sum.filter(|sum| sum.mnemonic() == Mnemonic::Add) {
        Some(sum) => read(image, fragment, sum, &before).map_or(Cases::Unknown, Cases::Known),
        None => Cases::NotASwitch,
    }
}

/// The table's entries. `before` leads back from the jump, and holds the `add`.
fn read(
    image: &Image,
    fragment: &Fragment,
    sum: &Instruction,
    before: &[Instruction],
) -> Option<Vec<u64>> {
    let load = before.iter().find(|earlier| {
        earlier.mnemonic() == Mnemonic::Movsxd
            && earlier.op0_register() == sum.op0_register()
            && earlier.memory_base() == sum.op1_register()
            && (earlier.memory_index_scale(), earlier.memory_displacement64()) == (4, 0)
    })?;
    let table = fragment.before(image, load.ip()).take(TABLE_WINDOW).find(|earlier| {
        earlier.mnemonic() == Mnemonic::Lea
            && earlier.op0_register() == load.memory_base()
            && earlier.is_ip_rel_memory_operand()
    })?;
    let table = table.ip_rel_memory_address();
    let (entries, _) = image.bytes(table).as_chunks();
    let cases = entries.get(..count(fragment, before)? as usize)?.iter().map(|entry| {
        let to = table.wrapping_add_signed(i32::from_le_bytes(*entry).into());
        let fits = fragment.starts_instruction(to) || !fragment.range.contains(&to);
        fits.then_some(to)
    });
    cases.collect()
}

/// The number of cases, from the range check that every path to the jump passes.
fn count(fragment: &Fragment, before: &[Instruction]) -> Option<u64> {
    let branch = before.iter().position(|earlier| earlier.flow_control() != FlowControl::Next)?;
    let check = before[branch + 1..].iter().find(|earlier| earlier.rflags_modified() != 0)?;
    let is_joined = |earlier: &Instruction| fragment.jumps_to(earlier.next_ip()).next().is_some();
    let is_range_check =
        (check.mnemonic(), before[branch].mnemonic()) == (Mnemonic::Cmp, Mnemonic::Ja);
    let last = check.try_immediate(1).ok().filter(|&last| last < MAX_CASES)?;
    (is_range_check && !before[..=branch].iter().any(is_joined)).then_some(last + 1)
}
