//! A library's file, seen by virtual address.

use std::{collections::BTreeMap, ffi::CStr, ops::Range};

use gimli::{BaseAddresses, EhFrame, EhFrameHdr, EhFrameOffset, UnwindSection};
use iced_x86::{Decoder, DecoderOptions, Instruction};
use object::{
    LittleEndian as LE,
    elf::{self, SectionHeader64, Sym64},
    pod,
};

use super::{Error, ranges::Headers, relocations::Relocations};

const MAX_SEGMENTS: usize = 64;
const MAX_SYMBOLS: usize = 1 << 18;
const MAX_NAME_BYTES: usize = 1024;
const MAX_UNWIND_ENTRIES: usize = 1 << 21;
/// No real library comes near this, and below it sums of addresses and sizes cannot overflow.
const MAX_ADDRESS: u64 = 1 << 47;

struct Segment<'a> {
    addresses: Range<u64>,
    offset: u64,
    bytes: &'a [u8],
    executable: bool,
}

/// An entry of `.dynsym`.
pub(super) struct Symbol<'a> {
    pub name: &'a str,
    /// `None` for an import.
    pub address: Option<u64>,
    is_function: bool,
}

pub(super) struct Image<'a> {
    file: &'a [u8],
    pub headers: Headers,
    segments: Vec<Segment<'a>>,
    pub symbols: Vec<Symbol<'a>>,
    /// The names of each exported function.
    pub exports: BTreeMap<u64, Vec<&'a str>>,
    pub relocations: Relocations,
    unwind: Unwind<'a>,
}

#[derive(Default)]
struct Unwind<'a> {
    /// The first address of each piece of code that has an unwind entry, and the entry's address.
    index: Vec<(u64, u64)>,
    /// The address and the bytes of `.eh_frame`.
    eh_frame: (u64, &'a [u8]),
}

impl<'a> Image<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self, Error> {
        let headers = Headers::read(|at, size| Some(slice(file, at, size as u64)?.to_vec()))?;
        let mut image = Self {
            file,
            segments: segments(file, &headers).ok_or(Error::Damaged("segments"))?,
            headers,
            symbols: Vec::new(),
            exports: BTreeMap::new(),
            relocations: Relocations::default(),
            unwind: Unwind::default(),
        };
        image.symbols = image.read_symbols()?;
        for symbol in image.symbols.iter().filter(|s| s.is_function && !s.name.is_empty()) {
            if let Some(address) = symbol.address.filter(|&at| image.offset(at).is_some()) {
                image.exports.entry(address).or_default().push(symbol.name);
            }
        }
        image.relocations = Relocations::read(&image)?;
        // Without unwind entries no function has known bounds, which leaves the exports.
        image.unwind = image.read_unwind().unwrap_or_default();
        Ok(image)
    }

    fn read_symbols(&self) -> Result<Vec<Symbol<'a>>, Error> {
        let Some(table) = self.headers.of_type(elf::SHT_DYNSYM).next() else { return Ok(vec![]) };
        let names = self.headers.sections.get(table.sh_link.get(LE) as usize);
        let (symbols, names) = (self.records::<Sym64<LE>>(table))
            .zip(names.and_then(|names| self.records::<u8>(names)))
            .ok_or(Error::Damaged("symbols"))?;
        if symbols.len() > MAX_SYMBOLS {
            return Err(Error::TooLarge { what: "symbols", limit: MAX_SYMBOLS as u64 });
        }
        let name = |at: u32| {
            let text = names.get(at as usize..)?;
            CStr::from_bytes_until_nul(&text[..text.len().min(MAX_NAME_BYTES)]).ok()?.to_str().ok()
        };
        let symbols = symbols.iter().map(|symbol| Symbol {
            name: name(symbol.st_name.get(LE)).unwrap_or_default(),
            address: (symbol.st_shndx.get(LE) != elf::SHN_UNDEF
                && symbol.st_type() != elf::STT_GNU_IFUNC)
                .then(|| symbol.st_value.get(LE)),
            is_function: symbol.st_type() == elf::STT_FUNC,
        });
        Ok(symbols.collect())
    }

    fn read_unwind(&self) -> Option<Unwind<'a>> {
        let section = |name| {
            let section = self.headers.named(name)?;
            Some((section.sh_addr.get(LE), self.records::<u8>(section)?))
        };
        let (address, bytes) = section(".eh_frame_hdr")?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(address);
        let header = EhFrameHdr::new(bytes, gimli::LittleEndian).parse(&bases, 8).ok()?;
        let table = header.table()?;
        let (mut rows, mut index) = (table.iter(&bases), Vec::new());
        while let Some((start, entry)) = rows.next().ok()? {
            index.push((start.direct().ok()?, entry.direct().ok()?));
            if index.len() > MAX_UNWIND_ENTRIES {
                return None;
            }
        }
        index.is_sorted().then_some(Unwind { index, eh_frame: section(".eh_frame")? })
    }

    pub fn records<T: pod::Pod>(&self, section: &SectionHeader64<LE>) -> Option<&'a [T]> {
        let bytes = slice(self.file, section.sh_offset.get(LE), section.sh_size.get(LE))?;
        pod::slice_from_all_bytes(bytes).ok()
    }

    fn segment(&self, address: u64) -> Option<&Segment<'a>> {
        self.segments.iter().find(|segment| segment.addresses.contains(&address))
    }

    /// Whether the address is the library's, be it code, data or `.bss`.
    pub fn contains(&self, address: u64) -> bool {
        self.segment(address).is_some()
    }

    /// The file's bytes from an address to the end of its segment.
    pub fn bytes(&self, address: u64) -> &'a [u8] {
        let rest = |s: &Segment<'a>| s.bytes.get((address - s.addresses.start) as usize..);
        self.segment(address).and_then(rest).unwrap_or_default()
    }

    /// The word that the file holds at an address, before relocation.
    pub fn word(&self, address: u64) -> Option<u64> {
        self.bytes(address).first_chunk().copied().map(u64::from_le_bytes)
    }

    /// The file offset of an address, if it is code.
    pub fn offset(&self, address: u64) -> Option<u64> {
        let segment = self.segment(address).filter(|segment| segment.executable)?;
        let within = address - segment.addresses.start;
        (within < segment.bytes.len() as u64).then_some(segment.offset + within)
    }

    pub fn code_extent(&self) -> Range<u64> {
        let code = self.segments.iter().filter(|s| s.executable).map(|s| s.addresses.clone());
        code.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
    }

    /// The instructions from an address on, up to the first that is invalid.
    pub fn instructions(&self, address: u64) -> impl Iterator<Item = Instruction> + use<'a> {
        let code = self.offset(address).map(|_| self.bytes(address)).unwrap_or_default();
        let decoder = Decoder::with_ip(64, code, address, DecoderOptions::NONE);
        decoder.into_iter().take_while(|instruction| !instruction.is_invalid())
    }

    pub fn instruction(&self, address: u64) -> Option<Instruction> {
        self.instructions(address).next()
    }

    /// Whether a function, or a part split off from one, starts here.
    pub fn starts_fragment(&self, address: u64) -> bool {
        self.unwind.index.binary_search_by_key(&address, |row| row.0).is_ok()
    }

    /// The code of each unwind entry.
    pub fn fragments(&self) -> impl Iterator<Item = Range<u64>> {
        self.unwind.index.iter().filter_map(|row| self.fragment_around(row.0))
    }

    /// The code that one unwind entry covers around an address, unless the next entry overlaps it.
    pub fn fragment_around(&self, address: u64) -> Option<Range<u64>> {
        let next = self.unwind.index.partition_point(|row| row.0 <= address);
        let (start, entry) = self.unwind.index[next.checked_sub(1)?];
        let (base, bytes) = self.unwind.eh_frame;
        // Real entries are short. Parsing is linear in the length of their common part.
        let common_part = |frame: &EhFrame<_>, bases: &_, at: EhFrameOffset| {
            let length = bytes.get(at.0..).and_then(<[u8]>::first_chunk).copied();
            match length.map(u32::from_le_bytes) {
                Some(..=256) => frame.cie_from_offset(bases, at),
                _ => Err(gimli::Error::BadLength),
            }
        };
        let at = EhFrameOffset(entry.checked_sub(base)? as usize);
        let bases = BaseAddresses::default().set_eh_frame(base);
        let frame = EhFrame::new(bytes, gimli::LittleEndian);
        let entry = frame.fde_from_offset(&bases, at, common_part).ok()?;
        let range = start..start.checked_add(entry.len())?;
        let sound = entry.initial_address() == start
            && range.contains(&address)
            && self.unwind.index.get(next).is_none_or(|next| range.end <= next.0)
            && self.offset(start).is_some()
            && self.bytes(start).len() as u64 >= entry.len();
        sound.then_some(range)
    }
}

fn slice(file: &[u8], offset: u64, size: u64) -> Option<&[u8]> {
    file.get(offset as usize..)?.get(..size as usize)
}

/// The loaded segments, if each address has one meaning and each byte of code has one address.
fn segments<'a>(file: &'a [u8], headers: &Headers) -> Option<Vec<Segment<'a>>> {
    let mut segments: Vec<Segment> = Vec::new();
    for header in headers.segments.iter().filter(|header| header.p_type.get(LE) == elf::PT_LOAD) {
        let start = header.p_vaddr.get(LE);
        let offset = Some(header.p_offset.get(LE)).filter(|&offset| offset < MAX_ADDRESS)?;
        let end = start.checked_add(header.p_memsz.get(LE)).filter(|&end| end < MAX_ADDRESS)?;
        // A sparse copy may end before the data does.
        let bytes = file.get(offset as usize..).unwrap_or_default();
        let bytes = &bytes[..bytes.len().min(header.p_filesz.get(LE).min(end - start) as usize)];
        let executable = header.p_flags.get(LE) & elf::PF_X != 0;
        let clashes = |other: &Segment| {
            let shares_bytes = other.offset < offset + bytes.len() as u64
                && offset < other.offset + other.bytes.len() as u64;
            (other.addresses.start < end && start < other.addresses.end)
                || (executable && other.executable && shares_bytes)
        };
        if segments.len() == MAX_SEGMENTS || segments.iter().any(clashes) {
            return None;
        }
        segments.push(Segment { addresses: start..end, offset, bytes, executable });
    }
    Some(segments)
}
