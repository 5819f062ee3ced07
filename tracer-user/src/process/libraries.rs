//! Finds the ROCm libraries among a process's mapped files, by what they export. Paths mean
//! nothing: wheels and containers bring their own copies.

use std::{fs::File, io, sync::Arc};

use hsatrace_trace::Library;

use super::{Memory, Target, elf::Image, maps::Mapping};
use crate::{
    catalog::Family,
    host::timeout::{Source, read_with_timeout},
};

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

impl Mapped {
    /// Its file, or without root the one at the path of `mapping`, which is one of its own.
    pub fn open(&self, target: &Target, mapping: &Mapping) -> Option<File> {
        match &self.file {
            Some(file) => file.try_clone().ok(),
            None => mapping.open_or_find(target),
        }
    }
}

/// The symbol through which ROCr's loader lists its code objects.
pub const LOADER_STATE: &str = "_amdgpu_r_debug";

/// Which of ROCm's interfaces an image defines.
pub fn families(image: &Image<impl Memory>) -> Vec<Family> {
    let is_defined = |family: &Family| image.export(family.signature_symbol()).is_some();
    Family::ALL.into_iter().filter(is_defined).collect()
}

/// The ROCm library, if any, whose code `maps[index]` holds. It fails if its file does not answer.
pub fn identify(
    target: &Arc<Target>,
    maps: &[Mapping],
    index: usize,
) -> io::Result<Option<Mapped>> {
    let (target, mapping) = (target.clone(), maps[index].clone());
    let is_start = |other: &&Mapping| other.inode == mapping.inode && other.offset == 0;
    let start = maps[..=index].iter().rev().find(is_start).map(|start| start.range.start);
    read_with_timeout(Source::FileSystem(mapping.device), move || match mapping.open(&target) {
        Ok(file) => {
            let library = describe(&Image::in_file(&file)?, &mapping)?;
            Some(Mapped { file: Some(file), ..library })
        }
        // Only root may open a mapping.
        Err(error) if error.raw_os_error() == Some(libc::EPERM) => {
            describe(&Image::loaded_at(target.faulting(), start?)?, &mapping)
        }
        // It is on a mount that only its user may read. If that never answered, a fault would keep
        // the lock on the mappings. The loader's own look-ups have brought in what is needed.
        Err(_) => describe(&Image::loaded_at(&*target, start?)?, &mapping),
    })
}

/// Every ROCm library among `maps`, with a warning for each file that does not answer.
pub fn all(target: &Arc<Target>, maps: &[Mapping]) -> Vec<Mapped> {
    let identify = |index: usize| {
        let warn = |error: &io::Error| log::warn!("{}", unread(target, &maps[index], error));
        identify(target, maps, index).inspect_err(warn).ok()?
    };
    (0..maps.len()).filter(|&index| maps[index].is_code_of_a_file()).filter_map(identify).collect()
}

pub fn exports_ioctl(file: &File) -> bool {
    Image::in_file(file).is_some_and(|image| image.export("ioctl").is_some())
}

/// The mapped files that export `ioctl`: libc, and any that wraps it. Files with libc's name
/// come first, so that the others need seldom be read.
pub fn exporters_of_ioctl(target: &Arc<Target>, maps: &[Mapping]) -> impl Iterator<Item = File> {
    let mut code: Vec<_> = maps.iter().filter(|mapping| mapping.is_code_of_a_file()).collect();
    code.sort_by_key(|mapping| !["/libc.", "/libc-"].iter().any(|it| mapping.path.contains(it)));
    code.into_iter().filter_map(|mapping| {
        let (target, mapping) = (target.clone(), mapping.clone());
        let source = Source::FileSystem(mapping.device);
        read_with_timeout(source, move || mapping.open(&target).ok().filter(exports_ioctl)).ok()?
    })
}

/// Says that a file could not be identified.
pub fn unread(target: &Target, mapping: &Mapping, error: &io::Error) -> String {
    format!("pid {} maps {}, which cannot be read: {error}", target.pid, mapping.path)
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
