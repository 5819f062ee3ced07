//! A compiler's code object and the loader's list, whole and damaged.

use std::{cell::Cell, collections::BTreeSet, fs, mem::offset_of};

use fastrand::Rng;
use hsatrace_trace::testing::cases;
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, read::elf::ElfFile64};

use super::*;

pub const BASE: u64 = 0x7f00_0000_0000;

/// Bytes at an address. It fails the test if one reader asks more of it than its limits allow.
pub struct Metered {
    base: u64,
    bytes: Vec<u8>,
    reads: Cell<u32>,
}

impl Metered {
    fn new(base: u64, bytes: Vec<u8>) -> Self {
        Self { base, bytes, reads: Cell::new(0) }
    }
}

impl Memory for Metered {
    fn read_into(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        self.reads.set(self.reads.get() + 1);
        assert!(self.reads.get() < 50_000 && buffer.len() <= 64 << 20);
        self.bytes.read_into(address.checked_sub(self.base)?, buffer)
    }
}

pub fn built(name: &str) -> Vec<u8> {
    let path = format!("{}/../target/softgpu/{name}", env!("CARGO_MANIFEST_DIR"));
    fs::read(path).expect("`cargo xtask softgpu` builds it")
}

/// `bytes` as the loader would lay out `elf`, which they are a damaged copy of.
pub fn load(elf: &ElfFile64<LE>, bytes: &[u8]) -> Metered {
    let mut image = Vec::new();
    for segment in elf.segments() {
        let (offset, size) = segment.file_range();
        image.resize(segment.address() as usize, 0);
        image.extend(&bytes[offset as usize..][..size as usize]);
    }
    Metered::new(BASE, image)
}

#[test]
fn the_file_and_the_loaded_image_give_the_kernels_of_the_symbol_table() {
    let file = built("kernels.hsaco");
    let elf = ElfFile64::<LE>::parse(&*file).unwrap();
    let symbols = elf.symbols().map(|symbol| (symbol.address(), symbol.name().unwrap()));
    let expected: BTreeSet<_> =
        symbols.filter_map(|(at, name)| Some((at, name.strip_suffix(".kd")?))).collect();
    assert!(expected.len() > 3);
    let loaded = load(&elf, &file);
    let images = [read_file(&file, true).unwrap(), read_loaded(&loaded, BASE, true).unwrap()];
    for image in &images {
        let found = image.kernels.iter().map(|kernel| (kernel.offset, &*kernel.symbol));
        assert_eq!(found.collect::<BTreeSet<_>>(), expected);
        assert!(image.kernels.iter().all(|kernel| kernel.descriptor.is_some()));
    }
    assert!(images[0].hash.is_some() && images[0].hash == images[1].hash);
}

/// Overwrites some aligned bytes of `table` with a number at or near a limit.
fn spoil(rng: &mut Rng, table: &mut [u8]) {
    let (width, any) = (1 << rng.u32(..4), rng.u64(..) >> rng.u32(..64));
    let number = rng.choice([0, 1, u64::MAX, u64::MAX - 63, BASE + any % 4096, any]).unwrap();
    let at = rng.usize(..table.len() / width) * width;
    table[at..at + width].copy_from_slice(&number.to_le_bytes()[..width]);
}

/// Asks all that can be asked of an image, and gives whether it has kernels.
fn examine(image: Option<Image<Metered>>, seed: u64) -> bool {
    let Some(image) = image else { return false };
    let _ = (image.export("vector_add.kd"), image.build_id(), image.address_of(seed));
    let kernels = read_image(&image, 0).unwrap_or_default().kernels;
    assert!(kernels.is_sorted_by_key(|kernel| kernel.offset), "seed {seed}");
    assert!(kernels.iter().all(|kernel| !kernel.symbol.contains('\0')), "seed {seed}");
    assert!(hash(&image, MAX_HASHED_BYTES).is_none_or(|hash| hash.len() == 64), "seed {seed}");
    !kernels.is_empty()
}

#[test]
fn property_a_damaged_code_object_gives_kernels_or_none_in_bounded_work() {
    let file = built("kernels.hsaco");
    let elf = ElfFile64::<LE>::parse(&*file).unwrap();
    let section = |name| elf.section_by_name(name).unwrap().file_range().unwrap();
    let headers = (0, 64 + size_of_val(elf.elf_program_headers()) as u64);
    let tables = [".dynamic", ".dynsym", ".dynstr", ".hash", ".gnu.hash", ".note"].map(section);
    let mut outcomes = BTreeSet::new();
    for seed in cases(500) {
        let (rng, mut bytes) = (&mut Rng::with_seed(seed), file.clone());
        for _ in 0..rng.usize(1..12) {
            let (start, size) = if rng.bool() { headers } else { rng.choice(tables).unwrap() };
            let size = if rng.bool() { size.min(128) } else { size };
            spoil(rng, &mut bytes[start as usize..][..size as usize]);
        }
        outcomes.insert(examine(Image::loaded_at(&load(&elf, &bytes), BASE), seed));
        outcomes.insert(examine(Image::in_file(&Metered::new(0, bytes)), seed));
    }
    assert_eq!(outcomes.len(), 2, "some damage is survived, and some is not");
}

#[test]
fn property_a_list_that_loops_or_strays_is_refused() {
    const NODE: usize = size_of::<LinkNode>();
    for seed in cases(300) {
        let mut rng = Rng::with_seed(seed);
        let count = rng.usize(1..20);
        let mut bytes = vec![0; NODE * (count + 1)];
        let mut put = |at: usize, word: u64| bytes[at..][..8].copy_from_slice(&word.to_le_bytes());
        let address = |node: usize| BASE + (NODE * node) as u64;
        put(offset_of!(LoaderState, first), address(1));
        let last =
            rng.choice([0, 1, u64::MAX, address(count + 1), address(1 + seed as usize % count)]);
        for node in 1..=count {
            put(NODE * node + offset_of!(LinkNode, base), node as u64);
            let next = if node < count { address(node + 1) } else { last.unwrap() };
            put(NODE * node + offset_of!(LinkNode, next), next);
        }
        let entries = list(&Metered::new(BASE, bytes), BASE, None);
        let bases = entries.map(|entries| Vec::from_iter(entries.iter().map(|entry| entry.base)));
        assert_eq!(bases, (last == Some(0)).then(|| (1..=count as u64).collect()), "seed {seed}");
    }
}

#[test]
fn the_list_is_read_during_a_load_and_not_during_an_unload() {
    for (change, length) in [(LoaderState::ADDING, Some(1)), (LoaderState::DELETING, None)] {
        let state = [9, BASE + size_of::<LoaderState>() as u64, 0, change.into()];
        let words = [state, [4096, 0, 0, 0]];
        let entries = list(&Metered::new(BASE, bytemuck::bytes_of(&words).to_vec()), BASE, None);
        assert_eq!(entries.map(|entries| entries.len()), length);
    }
}
