//! Which bytes of a library the analysis reads: a few megabytes of what may be a gigabyte.

use std::ops::Range;

use object::{
    LittleEndian as LE, Pod,
    elf::{self, FileHeader64, ProgramHeader64, SectionHeader64},
};

use super::Error;
use crate::process::elf::structs;

const MAX_NEEDED_BYTES: u64 = 512 << 20;
const MAX_SECTION_NAME_BYTES: u64 = 1 << 20;
/// Unwind entries, jump tables, vtables and the other pointers that code loads.
const DATA_SECTIONS: [&str; 5] = [".eh_frame", ".eh_frame_hdr", ".rodata", ".data.rel.ro", ".got"];

/// The headers of an x86-64 ELF file.
pub(super) struct Headers {
    pub segments: Vec<ProgramHeader64<LE>>,
    pub sections: Vec<SectionHeader64<LE>>,
    names: Vec<u8>,
    /// Where all of the above lies in the file.
    ranges: Vec<Range<u64>>,
}

impl Headers {
    pub fn read(read: impl Fn(u64, usize) -> Option<Vec<u8>>) -> Result<Self, Error> {
        let mut ranges = Vec::new();
        let mut take = |start: u64, size: usize| {
            ranges.push(start..start.checked_add(size as u64)?);
            read(start, size).filter(|bytes| bytes.len() == size)
        };
        let file = records::<FileHeader64<LE>>(&mut take, 0, 1).ok_or(Error::Unsupported)?[0];
        let ident = file.e_ident;
        if (ident.magic, ident.class, ident.data, file.e_machine.get(LE))
            != (elf::ELFMAG, elf::ELFCLASS64, elf::ELFDATA2LSB, elf::EM_X86_64)
        {
            return Err(Error::Unsupported);
        }
        let segments = records(&mut take, file.e_phoff.get(LE), file.e_phnum.get(LE))
            .ok_or(Error::Damaged("program headers"))?;
        let sections: Vec<SectionHeader64<LE>> =
            records(&mut take, file.e_shoff.get(LE), file.e_shnum.get(LE))
                .ok_or(Error::Damaged("section headers"))?;
        let names = sections
            .get(usize::from(file.e_shstrndx.get(LE)))
            .filter(|names| names.sh_size.get(LE) <= MAX_SECTION_NAME_BYTES)
            .and_then(|names| take(names.sh_offset.get(LE), names.sh_size.get(LE) as usize))
            .ok_or(Error::Damaged("section names"))?;
        Ok(Self { segments, sections, names, ranges })
    }

    pub fn of_type(&self, kind: u32) -> impl Iterator<Item = &SectionHeader64<LE>> {
        self.sections.iter().filter(move |section| section.sh_type.get(LE) == kind)
    }

    pub fn named(&self, name: &str) -> Option<&SectionHeader64<LE>> {
        self.sections.iter().find(|section| {
            let text = self.names.get(section.sh_name.get(LE) as usize..).unwrap_or_default();
            text.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.first() == Some(&0))
        })
    }

    fn needed_sections(&self) -> impl Iterator<Item = &SectionHeader64<LE>> {
        let by_kind = self.sections.iter().filter(|section| {
            let has = |flag: u32| section.sh_flags.get(LE) & u64::from(flag) != 0;
            match section.sh_type.get(LE) {
                elf::SHT_PROGBITS => has(elf::SHF_EXECINSTR),
                elf::SHT_STRTAB | elf::SHT_RELA => has(elf::SHF_ALLOC),
                kind => matches!(kind, elf::SHT_DYNSYM | elf::SHT_RELR | elf::SHT_INIT_ARRAY),
            }
        });
        // Packed relocations leave their addends in the data, which is otherwise large and useless.
        let data = self.of_type(elf::SHT_RELR).next().and_then(|_| self.named(".data"));
        by_kind.chain(DATA_SECTIONS.iter().filter_map(|name| self.named(name))).chain(data)
    }
}

fn records<T: Pod>(
    take: &mut impl FnMut(u64, usize) -> Option<Vec<u8>>,
    start: u64,
    count: u16,
) -> Option<Vec<T>> {
    structs(&take(start, usize::from(count) * size_of::<T>())?)
}

/// The sorted, disjoint byte ranges of a file that [`super::Library`] needs. They all lie within
/// the file. `read` returns so many bytes at an offset.
pub fn needed_ranges(
    read: impl Fn(u64, usize) -> Option<Vec<u8>>,
) -> Result<Vec<Range<u64>>, Error> {
    let headers = Headers::read(&read)?;
    let mut ranges = headers.ranges.clone();
    for section in headers.needed_sections() {
        let start = section.sh_offset.get(LE);
        ranges.push(start..start.saturating_add(section.sh_size.get(LE)));
    }
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    if ranges.iter().map(|range| range.end - range.start).sum::<u64>() > MAX_NEEDED_BYTES {
        return Err(Error::TooLarge { what: "bytes of code and tables", limit: MAX_NEEDED_BYTES });
    }
    let last_byte = ranges.last().and_then(|last| read(last.end - 1, 1));
    last_byte.filter(|byte| byte.len() == 1).map(|_| ranges).ok_or(Error::Damaged("sections"))
}
