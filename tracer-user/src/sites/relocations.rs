//! The pointers that the dynamic loader writes into a library.

use std::ops::Range;

use object::{
    LittleEndian as LE, U64,
    elf::{self, Rela64},
};

use super::{Error, image::Image};

const MAX_RELOCATIONS: usize = 1 << 21;

/// A word that the loader fills in.
#[derive(Clone, Copy)]
pub(super) struct Pointer {
    pub at: u64,
    /// `None` if it points into another library.
    pub target: Option<u64>,
    /// The symbol's index, if the word belongs to the global offset table.
    pub symbol: Option<usize>,
}

#[derive(Default)]
pub(super) struct Relocations {
    /// Sorted by `at`.
    pub pointers: Vec<Pointer>,
    read_only: Range<u64>,
}

impl Relocations {
    pub fn read(image: &Image) -> Result<Self, Error> {
        let headers = &image.headers;
        let loaded = |kind| {
            let sections = headers.of_type(kind);
            sections.filter(|section| section.sh_flags.get(LE) & u64::from(elf::SHF_ALLOC) != 0)
        };
        let explicit = loaded(elf::SHT_RELA)
            .flat_map(|section| image.records(section).unwrap_or_default())
            .map(|relocation| explicit(image, relocation));
        let packed = loaded(elf::SHT_RELR)
            .take(1)
            .flat_map(|section| unpack(image.records(section).unwrap_or_default()))
            .map(|at| Pointer { at, target: image.word(at), symbol: None });
        let mut pointers: Vec<_> = explicit.chain(packed).take(MAX_RELOCATIONS + 1).collect();
        if pointers.len() > MAX_RELOCATIONS {
            return Err(Error::TooLarge { what: "relocations", limit: MAX_RELOCATIONS as u64 });
        }
        pointers.sort_by_key(|pointer| pointer.at);
        let relro = headers.segments.iter().find(|s| s.p_type.get(LE) == elf::PT_GNU_RELRO);
        let read_only = relro.map_or(0..0, |segment| {
            let start = segment.p_vaddr.get(LE);
            start..start.saturating_add(segment.p_memsz.get(LE))
        });
        Ok(Self { pointers, read_only })
    }

    pub fn at(&self, address: u64) -> Option<&Pointer> {
        let index = self.pointers.binary_search_by_key(&address, |pointer| pointer.at).ok()?;
        self.pointers.get(index)
    }

    /// The address in this library that a word holds once the library is loaded.
    pub fn initial(&self, address: u64) -> Option<u64> {
        self.at(address)?.target
    }

    /// The same, for a word that the program never changes.
    pub fn constant(&self, address: u64) -> Option<u64> {
        let pointer = self.at(address)?;
        pointer.target.filter(|_| pointer.symbol.is_some() || self.read_only.contains(&address))
    }
}

fn explicit(image: &Image, relocation: &Rela64<LE>) -> Pointer {
    let (at, addend) = (relocation.r_offset.get(LE), relocation.r_addend.get(LE) as u64);
    let index = relocation.r_sym(LE, false) as usize;
    let defined = image.symbols.get(index).and_then(|symbol| symbol.address);
    let (target, symbol) = match relocation.r_type(LE, false) {
        elf::R_X86_64_RELATIVE => (Some(addend), None),
        elf::R_X86_64_64 => (defined.map(|address| address.wrapping_add(addend)), None),
        elf::R_X86_64_GLOB_DAT | elf::R_X86_64_JUMP_SLOT => (defined, Some(index)),
        _ => (None, None),
    };
    Pointer { at, target, symbol }
}

/// In `SHT_RELR` an even word is an address, and an odd one is a bitmap of the 63 words after.
fn unpack(words: &[U64<LE>]) -> impl Iterator<Item = u64> {
    let mut next = 0u64;
    words.iter().take(MAX_RELOCATIONS).flat_map(move |word| {
        let word = word.get(LE);
        let (first, bits, count) = if word & 1 == 0 { (word, 1, 1) } else { (next, word >> 1, 63) };
        next = first.wrapping_add(8 * count);
        (0..count).filter(move |n| bits >> n & 1 == 1).map(move |n| first.wrapping_add(8 * n))
    })
}
