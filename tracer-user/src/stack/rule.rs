//! How to get from a function to its caller, by the function's entry in `.eh_frame`.
//!
//! Only that one entry is read: the section can be tens of megabytes.

use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameOffset, EndianSlice, FrameDescriptionEntry,
    LittleEndian, Operation, Register, RegisterRule, UnwindContext, UnwindExpression,
    UnwindSection, X86_64,
};

use super::Registers;
use crate::process::{Memory, elf::Image};

/// An entry's instructions are run in full, so this bounds the time too.
const MAX_ENTRY_BYTES: u32 = 256 << 10;
/// Version 1, with the encodings that all linkers use: 32-bit offsets and a 32-bit count.
const INDEX_FORMAT: u32 = u32::from_le_bytes([1, 0x1b, 0x03, 0x3b]);

#[derive(Clone, Copy, Debug)]
pub(super) enum Rule {
    /// A thread's first function.
    Outermost,
    Step(Step),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    /// The caller's stack pointer, which DWARF calls the CFA.
    sp: Value,
    ip: Value,
    bp: Option<Value>,
    /// The caller was interrupted by a signal, and made no call.
    is_signal: bool,
}

/// A register plus an offset, or the word that is stored there.
#[derive(Clone, Copy, Debug)]
struct Value {
    base: Base,
    offset: i32,
    is_stored: bool,
}

#[derive(Clone, Copy, Debug)]
enum Base {
    Sp,
    Bp,
    CallerSp,
}

impl Step {
    /// How far above `rbp` the caller's stack pointer is, if the function has a frame pointer.
    pub fn above_bp(&self) -> Option<u64> {
        let Value { base: Base::Bp, offset, is_stored: false } = self.sp else { return None };
        offset.try_into().ok()
    }

    pub fn caller(&self, now: Registers, word: impl Fn(u64) -> Option<u64>) -> Option<Registers> {
        let get = |value: Value, caller_sp: Option<u64>| {
            let base = match value.base {
                Base::Sp => now.sp,
                Base::Bp => now.bp?,
                Base::CallerSp => caller_sp?,
            };
            let sum = base.checked_add_signed(value.offset.into())?;
            if value.is_stored { word(sum) } else { Some(sum) }
        };
        let sp = get(self.sp, None)?;
        let bp = self.bp.and_then(|bp| get(bp, Some(sp)));
        Some(Registers { ip: get(self.ip, Some(sp))?, sp, bp, is_return_address: !self.is_signal })
    }
}

impl Value {
    fn new(register: Register, offset: i64, is_stored: bool) -> Option<Self> {
        let base = match register {
            X86_64::RSP => Base::Sp,
            X86_64::RBP => Base::Bp,
            _ => return None,
        };
        Some(Self { base, offset: offset.try_into().ok()?, is_stored })
    }
}

type Section<'a> = EhFrame<EndianSlice<'a, LittleEndian>>;
type Entry<'a> = FrameDescriptionEntry<EndianSlice<'a, LittleEndian>>;

/// The rule at one of the image's own addresses.
pub(super) fn find(image: &Image<impl Memory>, address: u64) -> Option<Rule> {
    with_entry(image, address, |section, bases, entry| rule(section, bases, &entry, address))
}

/// The addresses that have the same entry as this one.
pub(super) fn extent(image: &Image<impl Memory>, address: u64) -> Option<Range<u64>> {
    with_entry(image, address, |_, _, entry| Some(entry.initial_address()..entry.end_address()))
}

fn with_entry<T>(
    image: &Image<impl Memory>,
    address: u64,
    then: impl for<'a> FnOnce(&Section<'a>, &BaseAddresses, Entry<'a>) -> Option<T>,
) -> Option<T> {
    let place = entry_place(image, address)?;
    let mut entry = read_entry(image, place)?;
    let distance = u32::from_le_bytes(*entry.get(4..)?.first_chunk()?);
    // A section of just the entry and, before it, the common part that it points back to.
    let mut bytes = read_entry(image, place.checked_add(4)?.checked_sub(distance.into())?)?;
    let start = bytes.len();
    entry[4..8].copy_from_slice(&(start as u32 + 4).to_le_bytes());
    bytes.extend(entry);
    let section = EhFrame::new(&bytes, LittleEndian);
    let bases = BaseAddresses::default().set_eh_frame(place.wrapping_sub(start as u64));
    let entry = section.fde_from_offset(&bases, EhFrameOffset(start), EhFrame::cie_from_offset);
    then(&section, &bases, entry.ok().filter(|entry| entry.contains(address))?)
}

fn rule<'a>(
    section: &Section<'a>,
    bases: &BaseAddresses,
    entry: &Entry<'a>,
    address: u64,
) -> Option<Rule> {
    let mut context = UnwindContext::new();
    let row = entry.unwind_info_for_address(section, bases, &mut context, address).ok()?;

    let encoding = entry.cie().encoding();
    let computed =
        |code: &UnwindExpression<_>| expression(code.get(section).ok()?.operations(encoding));
    let saved = |rule: RegisterRule<usize>| match rule {
        RegisterRule::Offset(offset) => {
            Some(Value { base: Base::CallerSp, offset: offset.try_into().ok()?, is_stored: true })
        }
        RegisterRule::Expression(code) => {
            let place = computed(&code).filter(|place| !place.is_stored)?;
            Some(Value { is_stored: true, ..place })
        }
        _ => None,
    };
    let ip = match row.register(X86_64::RA) {
        RegisterRule::Undefined => return Some(Rule::Outermost),
        rule => saved(rule)?,
    };
    let sp = match row.cfa() {
        &CfaRule::RegisterAndOffset { register, offset } => Value::new(register, offset, false),
        CfaRule::Expression(code) => computed(code),
    }?;
    let bp = match row.register(X86_64::RBP) {
        RegisterRule::Undefined | RegisterRule::SameValue => Value::new(X86_64::RBP, 0, false),
        rule => saved(rule),
    };
    Some(Rule::Step(Step { sp, ip, bp, is_signal: entry.is_signal_trampoline() }))
}

/// The two forms that signal frames and functions that realign their stack use.
fn expression(mut operations: gimli::OperationIter<EndianSlice<LittleEndian>>) -> Option<Value> {
    let Operation::RegisterOffset { register, offset, .. } = operations.next().ok()?? else {
        return None;
    };
    match (operations.next().ok()?, operations.next().ok()?) {
        (None, _) => Value::new(register, offset, false),
        (Some(Operation::Deref { size: 8, .. }), None) => Value::new(register, offset, true),
        _ => None,
    }
}

/// Searches `.eh_frame_hdr` for the last entry that starts at or before an address.
fn entry_place(image: &Image<impl Memory>, address: u64) -> Option<u64> {
    let index = image.unwind_index().filter(|&at| image.word(at, 0) == Some(INDEX_FORMAT))?;
    let field = |row: u64, column: u64| {
        index.checked_add_signed((image.word(index, 3 + 2 * row + column)? as i32).into())
    };
    let mut rows = 0..u64::from(image.word(index, 2)?);
    while !rows.is_empty() {
        let middle = rows.start.midpoint(rows.end);
        rows = if field(middle, 0)? <= address { middle + 1..rows.end } else { rows.start..middle };
    }
    field(rows.start.checked_sub(1)?, 1)
}

fn read_entry(image: &Image<impl Memory>, place: u64) -> Option<Vec<u8>> {
    let length = image.word(place, 0).filter(|&length| length <= MAX_ENTRY_BYTES)?;
    image.bytes(place, u64::from(length) + 4)
}
