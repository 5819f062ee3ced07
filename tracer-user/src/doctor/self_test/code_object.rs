//! A code object for any known GPU, made with no compiler.
//!
//! Each kernel is a row of `s_sleep` and then `s_endpgm`. It has no branch, and touches no
//! register or memory, so it cannot hang or fault.

use object::elf;

/// `s_sleep 127` idles for about 8,000 clocks, so this many take 3 to 8 ms.
pub const LONG: usize = 1024;
const PAGE: usize = 4096;
/// Instructions are fetched well ahead of the last one that runs.
const PADDING_BYTES: usize = 1024;

/// The instruction sets, with their `EF_AMDGPU_MACH`. gfx1250 is left out: it has other rules
/// for a kernel's start and its descriptor.
#[rustfmt::skip]
const MACHINES: [(&str, u32); 33] = [
    ("gfx900", 0x2c), ("gfx902", 0x2d), ("gfx904", 0x2e), ("gfx906", 0x2f), ("gfx908", 0x30),
    ("gfx909", 0x31), ("gfx90a", 0x3f), ("gfx90c", 0x32), ("gfx940", 0x40), ("gfx941", 0x4b),
    ("gfx942", 0x4c), ("gfx950", 0x4f), ("gfx1010", 0x33), ("gfx1011", 0x34), ("gfx1012", 0x35),
    ("gfx1013", 0x42), ("gfx1030", 0x36), ("gfx1031", 0x37), ("gfx1032", 0x38), ("gfx1033", 0x39),
    ("gfx1034", 0x3e), ("gfx1035", 0x3d), ("gfx1036", 0x45), ("gfx1100", 0x41), ("gfx1101", 0x46),
    ("gfx1102", 0x47), ("gfx1103", 0x44), ("gfx1150", 0x43), ("gfx1151", 0x4a), ("gfx1152", 0x55),
    ("gfx1153", 0x58), ("gfx1200", 0x48), ("gfx1201", 0x4e),
];

#[derive(Clone, Copy)]
pub struct Isa {
    machine: u32,
    generation: u32,
}

impl Isa {
    pub fn named(name: &str) -> Option<Self> {
        let &(name, machine) = MACHINES.iter().find(|known| known.0 == name)?;
        Some(Self { machine, generation: name[3..name.len() - 2].parse().ok()? })
    }

    /// `s_sleep 127` and `s_endpgm`.
    fn instructions(self) -> [u32; 2] {
        if self.generation < 11 { [0xbf8e_007f, 0xbf81_0000] } else { [0xbf83_007f, 0xbfb0_0000] }
    }

    /// With the fewest registers, and nothing passed in them.
    fn descriptor(self, code_offset: u64) -> Bytes {
        const KEEP_DENORMALS: u64 = 3 << 18;
        const MEMORY_ORDERED: u64 = 1 << 30;
        const WAVE32: u64 = 1 << 10;
        let since_gfx10 = |bits| if self.generation >= 10 { bits } else { 0 };
        let mut bytes = Bytes::default();
        bytes.pad(16).put([8], [code_offset]).pad(48);
        bytes
            .put([4, 4, 2], [KEEP_DENORMALS | since_gfx10(MEMORY_ORDERED), 0, since_gfx10(WAVE32)]);
        bytes.align(64);
        bytes
    }
}

#[derive(Default)]
struct Bytes(Vec<u8>);

impl Bytes {
    fn end(&self) -> u64 {
        self.0.len() as u64
    }

    /// Little-endian fields of these sizes.
    fn put<const N: usize>(&mut self, sizes: [usize; N], values: [u64; N]) -> &mut Self {
        for (size, value) in sizes.into_iter().zip(values) {
            self.0.extend(&value.to_le_bytes()[..size]);
        }
        self
    }

    fn pad(&mut self, length: usize) -> &mut Self {
        self.0.resize(length, 0);
        self
    }

    fn align(&mut self, to: usize) -> &mut Self {
        self.pad(self.0.len().next_multiple_of(to))
    }

    /// Returns the offset of what it adds.
    fn add(&mut self, alignment: usize, bytes: &[u8]) -> u64 {
        let offset = self.align(alignment).end();
        self.0.extend(bytes);
        offset
    }

    fn add_name(&mut self, name: &str) -> u64 {
        self.add(1, format!("{name}\0").as_bytes())
    }
}

/// A shared object of code object version 4, with kernels of these names and numbers of sleeps.
/// Each address is also its offset in the file. The tables must fit in the first page.
pub fn build(isa: Isa, kernels: &[(&str, usize)]) -> Vec<u8> {
    const HEADERS_BYTES: usize = 64 + 3 * 56;
    // The indexes of the sections below.
    const NAMES: u64 = 1;
    const DESCRIPTORS: u64 = 2;
    const CODE: u64 = 3;
    const DYNAMIC_SYMBOLS: u64 = 4;

    let (mut code, mut descriptors, mut names, mut symbols): (Bytes, Bytes, Bytes, Bytes) =
        Default::default();
    let descriptors_at = HEADERS_BYTES.next_multiple_of(64) as u64;
    let [sleep, end] = isa.instructions().map(u32::to_le_bytes);
    names.pad(1);
    symbols.pad(24);
    for &(name, sleeps) in kernels {
        let body = [sleep.repeat(sleeps), end.repeat(PADDING_BYTES / 4)].concat();
        let (entry, place) =
            (PAGE as u64 + code.add(256, &body), descriptors_at + descriptors.end());
        descriptors.add(64, &isa.descriptor(entry - place).0);
        for (suffix, kind, section, address, size) in [
            ("", elf::STT_FUNC, CODE, entry, 4 * (sleeps as u64 + 1)),
            (".kd", elf::STT_OBJECT, DESCRIPTORS, place, 64),
        ] {
            let (name, kind) =
                (names.add_name(&[name, suffix].concat()), elf::STB_GLOBAL << 4 | kind);
            symbols.put([4, 2, 2, 8, 8], [name, kind.into(), section, address, size]);
        }
    }
    let [strtab, rodata, text, dynsym, hash_name, dynamic_name, symtab] =
        [".strtab", ".rodata", ".text", ".dynsym", ".hash", ".dynamic", ".symtab"]
            .map(|name| names.add_name(name));

    // One bucket, whose chain runs down through every symbol.
    let (count, mut hash) = (symbols.end() / 24, Bytes::default());
    hash.put([4; 3], [1, count, count - 1]);
    (0..count).for_each(|index| _ = hash.put([4], [index.saturating_sub(1)]));

    let mut file = Bytes::default();
    file.pad(HEADERS_BYTES).add(64, &descriptors.0);
    let [names_at, symbols_at, hash_at] = [&names, &symbols, &hash].map(|it| file.add(8, &it.0));
    let mut dynamic = Bytes::default();
    for (tag, value) in [
        (elf::DT_SYMTAB, symbols_at),
        (elf::DT_SYMENT, 24),
        (elf::DT_STRTAB, names_at),
        (elf::DT_STRSZ, names.end()),
        (elf::DT_HASH, hash_at),
        (elf::DT_NULL, 0),
    ] {
        dynamic.put([8; 2], [tag as u64, value]);
    }
    let (dynamic_at, tables_end) = (file.add(8, &dynamic.0), file.end());
    let code_at = file.add(PAGE, &code.0);
    assert_eq!(code_at, PAGE as u64, "the tables fit in a page");
    // ROCr's loader reads this copy of the symbols.
    let symtab_at = file.add(8, &symbols.0);

    let (loaded, runs) = (u64::from(elf::SHF_ALLOC), u64::from(elf::SHF_EXECINSTR));
    let sections = [
        (0, elf::SHT_NULL, 0, 0, 0, 0, 0),
        (strtab, elf::SHT_STRTAB, loaded, names_at, names.end(), 0, 0),
        (rodata, elf::SHT_PROGBITS, loaded, descriptors_at, descriptors.end(), 0, 0),
        (text, elf::SHT_PROGBITS, loaded | runs, code_at, code.end(), 0, 0),
        (dynsym, elf::SHT_DYNSYM, loaded, symbols_at, symbols.end(), NAMES, 24),
        (hash_name, elf::SHT_HASH, loaded, hash_at, hash.end(), DYNAMIC_SYMBOLS, 4),
        (dynamic_name, elf::SHT_DYNAMIC, loaded, dynamic_at, dynamic.end(), NAMES, 16),
        (symtab, elf::SHT_SYMTAB, 0, symtab_at, symbols.end(), NAMES, 24),
    ];
    let sections_at = file.align(8).end();
    for (name, kind, flags, at, size, link, entry) in sections {
        let (address, first_global) = (if flags == 0 { 0 } else { at }, u64::from(entry == 24));
        file.put([4, 4, 8, 8, 8, 8], [name, kind.into(), flags, address, at, size]);
        file.put([4, 4, 8, 8], [link, first_global, if at == 0 { 0 } else { 8 }, entry]);
    }

    // 64 bits, little-endian, version 1, the HSA ABI in its third version.
    let mut head = Bytes(b"\x7fELF\x02\x01\x01\x40\x02".to_vec());
    head.pad(16).put([2, 2, 4], [elf::ET_DYN.into(), elf::EM_AMDGPU.into(), 1]);
    head.put([8, 8, 8, 4], [0, 64, sections_at, isa.machine.into()]);
    head.put([2; 6], [64, 56, 3, 64, sections.len() as u64, NAMES]);
    for (kind, flags, at, size, alignment) in [
        (elf::PT_LOAD, elf::PF_R, 0, tables_end, PAGE),
        (elf::PT_LOAD, elf::PF_R | elf::PF_X, code_at, code.end(), PAGE),
        (elf::PT_DYNAMIC, elf::PF_R, dynamic_at, dynamic.end(), 8),
    ] {
        head.put([4; 2], [kind.into(), flags.into()]);
        head.put([8; 6], [at, at, at, size, size, alignment as u64]);
    }
    file.0[..HEADERS_BYTES].copy_from_slice(&head.0);
    file.0
}

#[cfg(test)]
mod tests {
    use std::{fs, process::Command};

    use object::{Object, ObjectSection, ObjectSymbol, read::elf::ElfFile64};

    use super::*;

    /// The machine, the descriptor less its code's offset, and the code of the kernel `k`.
    fn kernel(file: &[u8]) -> (u8, Vec<u8>, Vec<u8>) {
        let elf: ElfFile64 = ElfFile64::parse(file).unwrap();
        let bytes = |name, count| {
            let symbol = elf.symbol_by_name(name).unwrap();
            let section = elf.section_by_index(symbol.section_index().unwrap()).unwrap();
            section.data_range(symbol.address(), count).unwrap().unwrap().to_vec()
        };
        let mut descriptor = bytes("k.kd", 64);
        descriptor[16..24].fill(0);
        (file[48], descriptor, bytes("k", 8))
    }

    #[test]
    fn every_instruction_set_agrees_with_the_assembler() {
        let clang = (15..99).rev().map(|version| format!("/usr/bin/clang-{version}"));
        let clang = clang.into_iter().find(|path| fs::exists(path).unwrap()).expect("clang");
        let (directory, mut compared) = (tempfile::tempdir().unwrap(), 0);
        let (source, object) = (directory.path().join("k.s"), directory.path().join("k.o"));
        for (name, _) in MACHINES {
            let isa = Isa::named(name).unwrap();
            let has_accumulators =
                ["gfx90a", "gfx94", "gfx95"].iter().any(|it| name.starts_with(it));
            let directives = [
                ("next_free_vgpr 1", true),
                ("next_free_sgpr 1", true),
                ("system_sgpr_workgroup_id_x 0", true),
                ("accum_offset 4", has_accumulators),
                ("dx10_clamp 0", isa.generation < 12),
                ("ieee_mode 0", isa.generation < 12),
                ("wavefront_size32 1", isa.generation >= 10),
                ("workgroup_processor_mode 0", isa.generation >= 10),
                ("forward_progress 0", isa.generation >= 10),
            ];
            let directives =
                directives.iter().filter(|it| it.1).map(|it| format!(".amdhsa_{}\n", it.0));
            let text = format!(
                ".globl k\nk: s_sleep 127\ns_endpgm\n.rodata\n.amdhsa_kernel k\n{}.end_amdhsa_kernel\n",
                directives.collect::<String>()
            );
            fs::write(&source, text).unwrap();
            let mut command = Command::new(&clang);
            command.args([
                "--target=amdgcn-amd-amdhsa",
                "-nogpulib",
                "-c",
                &format!("-mcpu={name}"),
            ]);
            let output = command.arg(&source).arg("-o").arg(&object).output().unwrap();
            // Each release knows only some of them.
            let errors = String::from_utf8_lossy(&output.stderr);
            if ["invalid target ID", "not a recognized"].iter().any(|it| errors.contains(it)) {
                continue;
            }
            assert!(output.status.success(), "{name}: {errors}");
            let ours = build(isa, &[("other", 3), ("k", 1)]);
            assert_eq!(kernel(&ours), kernel(&fs::read(&object).unwrap()), "{name}");
            compared += 1;
        }
        assert!(compared >= 24, "{clang} knows only {compared}");
        assert!(Isa::named("gfx1250").is_none() && Isa::named("gfx803").is_none());
    }
}
