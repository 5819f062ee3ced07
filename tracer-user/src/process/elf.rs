//! The dynamic symbols of an ELF image, from its file or from where it is loaded. Section headers
//! are not loaded, so everything is found through the program headers.

use std::ops::Range;

use object::{
    LittleEndian as LE, Pod,
    elf::{self, Dyn64, FileHeader64, ProgramHeader64, Sym64},
    read::elf::NoteIterator,
};

use super::Memory;

const MAX_SEGMENTS: usize = 64;
const MAX_DYNAMIC_ENTRIES: u64 = 1024;
const MAX_CHAIN: u32 = 4096;
/// rocBLAS's largest code objects have about 20,000 symbols and 5 MiB of names.
const MAX_SYMBOLS: u32 = 1 << 20;
const MAX_TABLE_BYTES: u64 = 64 << 20;

pub type Symbol = Sym64<LE>;

pub struct Image<'a, M> {
    memory: &'a M,
    /// Where the image's first byte is loaded, or `None` if `memory` is its file.
    base: Option<u64>,
    pub header: FileHeader64<LE>,
    segments: Vec<ProgramHeader64<LE>>,
    dynamic: Vec<Dyn64<LE>>,
}

pub fn structs<T: Pod>(bytes: &[u8]) -> Option<Vec<T>> {
    Some(object::slice_from_all_bytes(bytes).ok()?.to_vec())
}

impl<'a, M: Memory> Image<'a, M> {
    pub fn in_file(file: &'a M) -> Option<Self> {
        Self::open(file, None)
    }

    pub fn loaded_at(memory: &'a M, base: u64) -> Option<Self> {
        Self::open(memory, Some(base))
    }

    fn open(memory: &'a M, base: Option<u64>) -> Option<Self> {
        let at = |offset: u64, size| memory.read_many(base.unwrap_or(0).checked_add(offset)?, size);
        let header: FileHeader64<LE> = structs(&at(0, size_of::<FileHeader64<LE>>())?)?.pop()?;
        let count = usize::from(header.e_phnum.get(LE));
        let is_elf = header.e_ident.magic == elf::ELFMAG && header.e_ident.class == elf::ELFCLASS64;
        if !is_elf || count > MAX_SEGMENTS {
            return None;
        }
        let segments =
            structs(&at(header.e_phoff.get(LE), count * size_of::<ProgramHeader64<LE>>())?)?;
        // A program that cannot be moved has absolute addresses.
        let base = base.map(|base| if header.e_type.get(LE) == elf::ET_EXEC { 0 } else { base });
        let mut image = Self { memory, base, header, segments, dynamic: Vec::new() };
        let segment = *image.segments_of(elf::PT_DYNAMIC).next()?;
        let entries = (segment.p_filesz.get(LE) / 16).min(MAX_DYNAMIC_ENTRIES);
        image.dynamic = image.array(segment.p_vaddr.get(LE), entries)?;
        Some(image)
    }

    fn segments_of(&self, kind: u32) -> impl Iterator<Item = &ProgramHeader64<LE>> {
        self.segments.iter().filter(move |segment| segment.p_type.get(LE) == kind)
    }

    /// Where one of the image's own addresses is in its memory or file.
    pub fn place(&self, address: u64) -> Option<u64> {
        match self.base {
            Some(base) => base.checked_add(address),
            None => self.segments_of(elf::PT_LOAD).find_map(|segment| {
                let inside = address.checked_sub(segment.p_vaddr.get(LE))?;
                let offset = segment.p_offset.get(LE).checked_add(inside);
                offset.filter(|_| inside < segment.p_filesz.get(LE))
            }),
        }
    }

    /// The bytes at one of the image's own addresses.
    pub fn bytes(&self, address: u64, count: u64) -> Option<Vec<u8>> {
        let count = (count <= MAX_TABLE_BYTES).then_some(count as usize)?;
        self.memory.read_many(self.place(address)?, count)
    }

    fn array<T: Pod>(&self, address: u64, count: u64) -> Option<Vec<T>> {
        structs(&self.bytes(address, count.checked_mul(size_of::<T>() as u64)?)?)
    }

    pub fn word(&self, table: u64, index: u64) -> Option<u32> {
        self.memory.read(self.place(table.checked_add(index * 4)?)?).map(u32::from_le)
    }

    /// The address that the byte at a file offset is loaded at.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        // A mapping starts on a page, which may be just before its segment does.
        let holds = |segment: &&ProgramHeader64<LE>| {
            let start = segment.p_offset.get(LE);
            (start & !0xfff..start.saturating_add(segment.p_filesz.get(LE))).contains(&offset)
        };
        let segment = self.segments_of(elf::PT_LOAD).filter(holds).last()?;
        Some(offset.wrapping_sub(segment.p_offset.get(LE)).wrapping_add(segment.p_vaddr.get(LE)))
    }

    /// The addresses of all that is loaded.
    pub fn segments(&self) -> impl Iterator<Item = Range<u64>> {
        self.segments_of(elf::PT_LOAD).map(span)
    }

    /// The addresses of the segments that hold code.
    pub fn code(&self) -> impl Iterator<Item = Range<u64>> {
        self.segments_of(elf::PT_LOAD).filter(|s| s.p_flags.get(LE) & elf::PF_X != 0).map(span)
    }

    /// The addresses of what the loader copies and never changes.
    pub fn constant(&self) -> impl Iterator<Item = Range<u64>> {
        self.segments_of(elf::PT_LOAD).filter(|s| s.p_flags.get(LE) & elf::PF_W == 0).map(span)
    }

    /// The addresses of the hash tables, which hold a digest of each symbol's name. lld puts them
    /// just before the names.
    pub fn name_hashes(&self) -> Option<Range<u64>> {
        Some(self.tag(elf::DT_GNU_HASH)?..self.tag(elf::DT_STRTAB)?).filter(|it| !it.is_empty())
    }

    /// The size of the image when loaded.
    pub fn loaded_bytes(&self) -> u64 {
        self.segments().map(|segment| segment.end).max().unwrap_or(0)
    }

    fn tag(&self, tag: impl Into<i64>) -> Option<u64> {
        let tag = tag.into();
        let entry = self.dynamic.iter().find(|entry| entry.d_tag.get(LE) == tag)?;
        let value = entry.d_val.get(LE);
        // glibc turns a loaded library's entries into absolute addresses.
        Some(self.base.and_then(|base| value.checked_sub(base)).unwrap_or(value))
    }

    /// The address of `.eh_frame_hdr`.
    pub fn unwind_index(&self) -> Option<u64> {
        Some(self.segments_of(elf::PT_GNU_EH_FRAME).next()?.p_vaddr.get(LE))
    }

    /// Every dynamic symbol, and the address of their names.
    pub fn dynamic_symbols(&self) -> Option<(Vec<Symbol>, u64)> {
        let by_gnu_hash = || {
            let table = self.tag(elf::DT_GNU_HASH)?;
            let [buckets, first, bloom] = [0, 1, 2].map(|index| self.word(table, index));
            let (buckets, first, start) = (u64::from(buckets?), first?, 4 + 2 * u64::from(bloom?));
            let heads: Vec<object::U32<LE>> = self.array(table.checked_add(start * 4)?, buckets)?;
            let last = heads.iter().map(|head| head.get(LE)).max()?.checked_sub(first)?;
            let hash = |index: u32| self.word(table, start + buckets + u64::from(index));
            let ends_chain = |&index: &u32| hash(index).is_none_or(|hash| hash & 1 == 1);
            let end = (last..last.checked_add(MAX_CHAIN)?).find(ends_chain)?;
            end.checked_add(first)?.checked_add(1)
        };
        let count = self.tag(elf::DT_HASH).map_or_else(by_gnu_hash, |table| self.word(table, 1));
        let count = count.filter(|&count| count <= MAX_SYMBOLS)?;
        Some((self.array(self.tag(elf::DT_SYMTAB)?, count.into())?, self.tag(elf::DT_STRTAB)?))
    }

    /// Every dynamic symbol, with the table of their names.
    pub fn symbols(&self) -> Option<(Vec<Symbol>, Vec<u8>)> {
        let (symbols, names) = self.dynamic_symbols()?;
        Some((symbols, self.bytes(names, self.tag(elf::DT_STRSZ)?)?))
    }

    /// The address of a symbol that the image defines.
    pub fn export(&self, name: &str) -> Option<u64> {
        match self.tag(elf::DT_GNU_HASH) {
            Some(table) => self.gnu_chain(table, name)?.find_map(|index| self.defines(index, name)),
            None => self.sysv_chain(name)?.find_map(|index| self.defines(index, name)),
        }
    }

    fn gnu_chain(&self, table: u64, name: &str) -> Option<impl Iterator<Item = u32>> {
        let [buckets, first, bloom] = [0, 1, 2].map(|index| self.word(table, index));
        let (buckets, first, start) = (buckets?, first?, 4 + 2 * u64::from(bloom?));
        let bucket = elf::gnu_hash(name.as_bytes()).checked_rem(buckets)?;
        let chain_start =
            self.word(table, start + u64::from(bucket)).filter(|&index| index >= first);
        let next = move |&index: &u32| {
            let hash = self.word(table, start + u64::from(buckets) + u64::from(index - first))?;
            index.checked_add(1).filter(|_| hash & 1 == 0)
        };
        Some(std::iter::successors(chain_start, next).take(MAX_CHAIN as usize))
    }

    fn sysv_chain(&self, name: &str) -> Option<impl Iterator<Item = u32>> {
        let table = self.tag(elf::DT_HASH)?;
        let buckets = self.word(table, 0)?;
        let link = move |index: u64| self.word(table, 2 + index).filter(|&symbol| symbol != 0);
        let chain_start = link(elf::hash(name.as_bytes()).checked_rem(buckets)?.into());
        let next = move |&index: &u32| link(u64::from(buckets) + u64::from(index));
        Some(std::iter::successors(chain_start, next).take(MAX_CHAIN as usize))
    }

    fn defines(&self, index: u32, name: &str) -> Option<u64> {
        let place = self.tag(elf::DT_SYMTAB)?.checked_add(u64::from(index) * 24)?;
        let symbol: Symbol = self.array(place, 1)?.pop()?;
        let text = self.tag(elf::DT_STRTAB)?.checked_add(symbol.st_name.get(LE).into())?;
        let is_named =
            self.bytes(text, name.len() as u64 + 1)?.strip_suffix(&[0])? == name.as_bytes();
        (is_named && symbol.st_shndx.get(LE) != elf::SHN_UNDEF).then(|| symbol.st_value.get(LE))
    }

    /// The GNU build id, in hex.
    pub fn build_id(&self) -> Option<String> {
        self.segments_of(elf::PT_NOTE).find_map(|segment| {
            let bytes = self.bytes(segment.p_vaddr.get(LE), segment.p_filesz.get(LE).min(4096))?;
            let notes = NoteIterator::<FileHeader64<LE>>::new(LE, segment.p_align.get(LE), &bytes);
            let id = notes.ok()?.map_while(Result::ok).find(|note| {
                note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID
            })?;
            Some(id.desc().iter().map(|byte| format!("{byte:02x}")).collect())
        })
    }
}

fn span(segment: &ProgramHeader64<LE>) -> Range<u64> {
    segment.p_vaddr.get(LE)..segment.p_vaddr.get(LE).saturating_add(segment.p_memsz.get(LE))
}
