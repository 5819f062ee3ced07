//! A module's symbols, by address. Their names stay in the file until they are asked for.

use std::{
    cmp::Reverse,
    fs::File,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use object::{
    LittleEndian as LE,
    elf::{self, FileHeader64, SectionHeader64},
};

use crate::process::{
    Memory,
    elf::{Image, Symbol, structs},
};

/// About two million symbols.
const MAX_TABLE_BYTES: u64 = 48 << 20;
const MAX_NAME_BYTES: usize = 4096;
/// How many more symbols may be held, over all modules: 128 MiB of them.
static ROOM: AtomicUsize = AtomicUsize::new(8 << 20);

struct Entry {
    start: u64,
    bytes: u32,
    name: u32,
}

pub(super) struct Symbols {
    /// In order of address, one for each.
    entries: Box<[Entry]>,
    /// Where the names are, in the module's file or memory.
    names: u64,
}

impl Symbols {
    pub fn of_symtab(file: &File, header: &FileHeader64<LE>) -> Option<Self> {
        let bytes = usize::from(header.e_shnum.get(LE)) * size_of::<SectionHeader64<LE>>();
        let sections: Vec<SectionHeader64<LE>> =
            structs(&file.read_many(header.e_shoff.get(LE), bytes)?)?;
        let table = sections.iter().find(|section| section.sh_type.get(LE) == elf::SHT_SYMTAB)?;
        let names = sections.get(table.sh_link.get(LE) as usize)?.sh_offset.get(LE);
        let bytes = Some(table.sh_size.get(LE)).filter(|&bytes| bytes <= MAX_TABLE_BYTES)?;
        let bytes: Vec<u8> = file.read_many(table.sh_offset.get(LE), bytes as usize)?;
        Self::new(object::slice_from_all_bytes(&bytes).ok()?, names)
    }

    pub fn of_dynsym(image: &Image<impl Memory>) -> Option<Self> {
        let (symbols, names) = image.dynamic_symbols()?;
        Self::new(&symbols, image.place(names)?)
    }

    fn new(symbols: &[Symbol], names: u64) -> Option<Self> {
        let is_placed = |symbol: &&Symbol| {
            matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC | elf::STT_OBJECT)
                && !matches!(symbol.st_shndx.get(LE), elf::SHN_UNDEF | elf::SHN_ABS)
                && symbol.st_size.get(LE) > 0
        };
        let mut placed: Vec<_> = symbols.iter().filter(is_placed).collect();
        // Of several names for one address, an exported one is the likeliest to be known.
        placed.sort_by_key(|s| (s.st_value.get(LE), Reverse(s.st_bind() != elf::STB_LOCAL)));
        placed.dedup_by_key(|symbol| symbol.st_value.get(LE));
        ROOM.fetch_update(Relaxed, Relaxed, |room| room.checked_sub(placed.len())).ok()?;
        let entries = placed.iter().map(|symbol| Entry {
            start: symbol.st_value.get(LE),
            bytes: symbol.st_size.get(LE).try_into().unwrap_or(u32::MAX),
            name: symbol.st_name.get(LE),
        });
        Some(Self { entries: entries.collect(), names })
    }

    /// How far into its symbol an address is, and that symbol's name.
    pub fn around(&self, source: &impl Memory, address: u64) -> Option<(u64, String)> {
        let after = self.entries.partition_point(|entry| entry.start <= address);
        let entry = &self.entries[after.checked_sub(1)?];
        let within = Some(address - entry.start).filter(|&within| within < entry.bytes.into())?;
        let name = source.read_text(self.names.checked_add(entry.name.into())?, MAX_NAME_BYTES)?;
        (!name.is_empty()).then_some((within, name))
    }
}

impl Drop for Symbols {
    fn drop(&mut self) {
        ROOM.fetch_add(self.entries.len(), Relaxed);
    }
}
