//! Damaged files give an error or sites that keep the interface's promises, and never a panic.

use std::{collections::HashSet, mem::offset_of};

use hsatrace_trace::testing::cases;
use object::{
    LittleEndian as LE,
    elf::{EM_AARCH64, FileHeader64, ProgramHeader64},
};

use super::{Subject, all_entries, reader, rocm::hsa};
use crate::sites::{Error, Library, Live, needed_ranges};

#[test]
fn other_files_are_refused() {
    let mut other_machine = Subject::compile("-O2").bytes;
    let cut_short = other_machine[..other_machine.len() - 1].to_vec();
    other_machine[offset_of!(FileHeader64<LE>, e_machine)] = EM_AARCH64 as u8;
    for (file, error) in [
        (vec![], Error::Unsupported),
        (vec![b'#'; 4096], Error::Unsupported),
        (other_machine, Error::Unsupported),
        (cut_short, Error::Damaged("section headers")),
    ] {
        assert_eq!(needed_ranges(reader(&file)).as_ref(), Err(&error));
        assert_eq!(Library::parse(&file).err(), Some(error));
    }
}

#[test]
fn a_segment_at_an_impossible_offset_is_refused() {
    let mut file = Subject::compile("-O2").bytes;
    let first_segment = size_of::<FileHeader64<LE>>();
    file[first_segment + offset_of!(ProgramHeader64<LE>, p_offset)..][..8].fill(0xff);
    assert_eq!(Library::parse(&file).err(), Some(Error::Damaged("segments")));
}

#[test]
fn property_damaged_small_libraries() {
    for flags in ["-O2 -fstack-protector-all", "-O2 -Wl,-z,pack-relative-relocs"] {
        let subject = Subject::compile(flags);
        cases(1000).for_each(|seed| analyse_damaged(&subject.bytes, seed));
    }
}

#[test]
fn property_damaged_hsa_of_rocm() {
    let subject = hsa();
    cases(20).for_each(|seed| analyse_damaged(&subject.bytes, seed));
}

fn damage(file: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
    let (ranges, mut file) = (needed_ranges(reader(file)).unwrap(), file.to_vec());
    for _ in 0..1 << random.u32(0..8) {
        let range = &ranges[random.usize(..ranges.len())];
        let at = random.u64(range.clone()) as usize;
        let extreme = [0, 1, u64::MAX, 1 << 63, u64::MAX >> 1, 1 << 31, random.u64(..1 << 16)];
        match (random.u8(..4), file[at & !7..].first_chunk_mut()) {
            (0, Some(word)) => *word = extreme[random.usize(..extreme.len())].to_le_bytes(),
            (1, _) => file[at] ^= 1 << random.u8(..8),
            _ => file[at] = random.u8(..),
        }
    }
    file
}

fn analyse_damaged(file: &[u8], seed: u64) {
    println!("seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let file = damage(file, &mut random);
    if let Ok(ranges) = needed_ranges(reader(&file)) {
        assert!(ranges.windows(2).all(|pair| pair[0].end < pair[1].start));
        assert!(ranges.iter().all(|range| range.end <= file.len() as u64));
    }
    let Ok(library) = Library::parse(&file) else { return };
    let read_word = &|at: u64| Some(fastrand::Rng::with_seed(at ^ seed).u64(..file.len() as u64));
    let live = Live { load_bias: [0, u64::MAX][random.usize(..2)], read_word };
    let functions = library.functions(&|_| true, random.bool().then_some(&live));

    for entry in all_entries(&library, &functions) {
        assert!(entry.offset < file.len() as u64 && library.extent().contains(&entry.address));
    }
    let mut entries = HashSet::new();
    for (index, function) in functions.iter().enumerate() {
        assert!(entries.insert(function.entry.offset));
        assert!(function.reached_by.iter().all(|&other| other != index && other < functions.len()));
        assert!(function.exits.iter().all(|exit| exit.offset < file.len() as u64));
        let is_cheap = function.entry.emulated && !function.exits.is_empty();
        assert_eq!(function.fallback.is_none(), is_cheap);
    }
}
