//! Where in a library a probe is cheap and safe: bytes in, offsets out.
//!
//! The kernel emulates a probed `push`, `jmp`, `jcc`, `call` or `nop`, and single-steps anything
//! else at five times the cost. So this module looks for emulated instructions that see a call's
//! arguments or its result. A misplaced probe corrupts the target: whatever is unsure falls back
//! to the export. The file is the target user's, so every walk is bounded.
//!
//! An `offset` is a file offset, ready for a uprobe. An `address` is an ELF virtual address.

mod code;
mod communicator;
mod doorbell;
mod entry;
mod exits;
mod explore;
mod fragment;
mod functions;
mod getter;
mod image;
mod ioctl;
mod limits;
mod loader_hook;
mod ranges;
mod relocations;
mod state;
mod stub;
mod switch;
mod tables;
#[cfg(test)]
mod tests;

use std::ops::Range;

use code::Code;
pub use iced_x86::Register;
use image::Image;
pub use limits::Limit;
pub use ranges::needed_ranges;

/// Why a file cannot be analysed at all.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("not an x86-64 ELF library")]
    Unsupported,
    #[error("the library is damaged: cannot read its {0}")]
    Damaged(&'static str),
    #[error("the library has too many {what} (the limit is {limit})")]
    TooLarge { what: &'static str, limit: u64 },
}

/// A library's file. Only the bytes that [`needed_ranges`] names have to be filled in.
pub struct Library<'a> {
    image: Image<'a>,
}

impl Library<'_> {
    /// Reads the headers, exports and relocations. Code is decoded only when it is asked about.
    pub fn parse(bytes: &[u8]) -> Result<Library<'_>, Error> {
        Ok(Library { image: Image::parse(bytes)? })
    }

    /// One for each export address with a symbol that `wanted` accepts, in address order. `live`
    /// is for a process that has the library loaded.
    ///
    /// The sites are right only if all of these functions are probed: to probe fewer, ask again.
    pub fn functions(&self, wanted: &dyn Fn(&str) -> bool, live: Option<&Live>) -> Vec<Function> {
        functions::find(&Code::new(&self.image), wanted, live)
    }

    /// The symbols of each export that `wanted` accepts, and the code that has its frame in a
    /// stack: its own, its API table target's, and that of their cold parts and tail calls.
    pub fn code_of_exports(
        &self,
        wanted: &dyn Fn(&str) -> bool,
    ) -> Vec<(Vec<String>, Vec<Range<u64>>)> {
        let code = Code::new(&self.image);
        let forwards = tables::forwards(&code, None);
        let exports =
            self.image.exports.iter().filter(|(_, names)| names.iter().any(|n| wanted(n)));
        let describe = |(&export, names): (&u64, &Vec<&str>)| {
            let body = code.body(export, &forwards);
            let pieces = body.fragments.iter().map(|fragment| fragment.range.clone());
            (names.iter().map(|&name| name.to_owned()).collect(), pieces.collect())
        };
        exports.map(describe).collect()
    }

    /// The sites of which exactly one fires when ROCr rings a queue; none if that is not sure.
    pub fn doorbells(&self) -> Vec<Doorbell> {
        doorbell::find(&Code::new(&self.image))
    }

    /// `_loader_debug_state`, which ROCr calls before and after its list of code objects changes.
    pub fn loader_hook(&self) -> Option<Entry> {
        loader_hook::find(&Code::new(&self.image))
    }

    /// For an export `get(object, &out)`, the offset in `object` of the field that it reads.
    pub fn field_of(&self, getter: &str) -> Option<u32> {
        getter::field(&Code::new(&self.image), self.export(getter)?.address)
    }

    /// The first instruction of an exported function.
    pub fn export(&self, symbol: &str) -> Option<Entry> {
        let (address, _) = self.image.exports.iter().find(|(_, names)| names.contains(&symbol))?;
        entry::first(&self.image, *address)
    }

    /// The addresses of the executable segments.
    pub fn extent(&self) -> Range<u64> {
        self.image.code_extent()
    }
}

/// A process that has the library loaded.
pub struct Live<'a> {
    pub load_bias: u64,
    /// Reads eight bytes at an absolute address.
    pub read_word: &'a dyn Fn(u64) -> Option<u64>,
}

/// A site that fires once in a call, with the arguments intact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub offset: u64,
    pub address: u64,
    /// The return address is at `rsp + depth`.
    pub depth: u32,
    pub emulated: bool,
}

/// A site from which a call runs straight to its return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    pub offset: u64,
    /// `RSP` or `RBP`. The return address is at `base + displacement`.
    pub base: Register,
    pub displacement: i32,
    /// Where the result is. Bits above the width of the result's type mean nothing.
    pub result: Register,
    pub emulated: bool,
}

/// An exported function and its sites. No two have the same `entry.offset`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Function {
    /// Every name of this function, wanted or not, sorted.
    pub symbols: Vec<String>,
    pub entry: Entry,
    /// The entry at the export itself.
    pub at_export: Entry,
    /// What `entry` and `exits` assume of the API table.
    pub slot: Option<Slot>,
    /// Exactly one fires on each normal return. Empty if only the entry can be seen.
    pub exits: Vec<Exit>,
    /// `entry` lies behind the export, so the library's own calls hit it too, and a hook in the
    /// API table changes nothing.
    pub sees_internal_calls: bool,
    /// A tool has hooked it in the process that was asked about.
    pub is_hooked: bool,
    /// The functions, by index, whose calls can arrive at `entry` with their own return address.
    pub reached_by: Vec<usize>,
    /// Why the entry is not emulated, or there are no exits.
    pub fallback: Option<&'static str>,
}

/// The word of an API table through which an export jumps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    /// The address of the variable that points at the table.
    pub table_pointer: u64,
    /// The word's place in the table, in bytes.
    pub offset: u64,
    /// The address of the function that the word is taken to hold.
    pub target: u64,
}

impl Slot {
    /// Whether this process's table agrees, or is not filled yet.
    pub fn holds(&self, live: &Live) -> bool {
        match tables::read_live(live, self.table_pointer, self.offset) {
            tables::LiveSlot::Unfilled => true,
            tables::LiveSlot::Unreadable => false,
            tables::LiveSlot::Filled { target, .. } => target == self.target,
        }
    }
}

/// The entry of a function that rings a queue's doorbell with the value in `rsi`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Doorbell {
    pub entry: Entry,
    /// The `amd_signal_t` pointer is the word at `rdi + signal_at`.
    pub signal_at: i64,
}
