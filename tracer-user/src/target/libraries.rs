//! Finds the ROCm libraries among a process's mapped files, by what they export. Paths mean
//! nothing: wheels and containers bring their own copies.

use std::fs::File;

use hsatrace_trace::Library;

use super::{Memory, Target, elf::Image, maps::Mapping};
use crate::catalog::Family;

/// A ROCm library in a process.
pub struct Mapped {
    /// More than one where a program has linked several of them in.
    pub families: Vec<Family>,
    pub record: Library,
    /// What to add to the library's own addresses.
    pub load_bias: u64,
    /// The address of `_amdgpu_r_debug`, in ROCr.
    pub loader_state: Option<u64>,
    /// The very file that is mapped, even if it has been deleted. Only root can open it.
    pub file: Option<File>,
}

/// The symbol through which ROCr's loader lists its code objects.
pub const LOADER_STATE: &str = "_amdgpu_r_debug";

/// Which of ROCm's interfaces an image defines.
pub fn families(image: &Image<impl Memory>) -> Vec<Family> {
    Family::ALL.into_iter().filter(|family| image.export(family.telltale()).is_some()).collect()
}

/// The ROCm library, if any, whose code `maps[index]` holds.
pub fn identify(target: &Target, maps: &[Mapping], index: usize) -> Option<Mapped> {
    let mapping = &maps[index];
    if let Ok(file) = mapping.open(target) {
        let library = describe(&Image::in_file(&file)?, mapping)?;
        return Some(Mapped { file: Some(file), ..library });
    }
    let is_start = |other: &&Mapping| other.inode == mapping.inode && other.offset == 0;
    let start = maps[..=index].iter().rev().find(is_start)?;
    describe(&Image::loaded_at(target, start.range.start)?, mapping)
}

fn describe(image: &Image<impl Memory>, mapping: &Mapping) -> Option<Mapped> {
    let families = Some(families(image)).filter(|families| !families.is_empty())?;
    let load_bias = mapping.range.start.wrapping_sub(image.address_of(mapping.offset)?);
    let path = mapping.path.trim_end_matches(" (deleted)");
    let name = path.rsplit('/').next().unwrap_or(path);
    let version = name.split_once(".so.").map(|(_, version)| version.to_owned());
    let record = Library { path: path.to_owned(), version, build_id: image.build_id() };
    let loader_state = image.export(LOADER_STATE).map(|address| address.wrapping_add(load_bias));
    Some(Mapped { families, record, load_bias, loader_state, file: None })
}
