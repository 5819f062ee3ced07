//! The code objects that ROCr has loaded, and the kernels in them.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::ffi::OsStringExt,
    path::PathBuf,
};

use object::{LittleEndian as LE, elf::EM_AMDGPU};
use rustc_hash::FxHashSet;
use sha2::{Digest, Sha256};
use tracer_common::aql::{LinkNode, LoaderState};

use super::{Memory, elf::Image};
use crate::{
    correlate::{CodeImage, KernelSymbol},
    host::Root,
};

const MAX_CODE_OBJECTS: usize = 1 << 16;
const MAX_URI_BYTES: usize = 8192;
/// The longest real symbol that we know has 494 bytes.
const MAX_SYMBOL_BYTES: usize = 16 << 10;
/// Symbols may share the bytes of their names, so the size of their table is no bound.
const MAX_NAME_BYTES: usize = 64 << 20;
/// No queue is polled while an object is hashed.
const MAX_HASHED_BYTES: u64 = 64 << 20;
const DESCRIPTOR_BYTES: u64 = 64;

/// An entry of the loader's list. A new object can have the same entry as one that it replaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListEntry {
    address: u64,
    uri: u64,
    pub base: u64,
}

impl ListEntry {
    pub fn uri(&self, memory: &impl Memory) -> Option<String> {
        memory.read_text(self.uri, MAX_URI_BYTES)
    }
}

/// The loader's list, oldest first, unless objects are being removed or it makes no sense. A load
/// only appends whole nodes, so the list can be read while the loading thread is held up.
pub fn list(memory: &impl Memory, loader_state: u64) -> Option<Vec<ListEntry>> {
    let is_readable = |state: &LoaderState| matches!(state.change, 0 | LoaderState::ADDING);
    let state = || memory.read(loader_state).filter(is_readable);
    let before = state()?;
    let (mut entries, mut seen, mut address) = (Vec::new(), FxHashSet::default(), before.first);
    while address != 0 {
        // The loader zeroes a node as it removes it.
        let node = memory.read::<LinkNode>(address).filter(|node| node.base != 0)?;
        if !seen.insert(address) || entries.len() == MAX_CODE_OBJECTS {
            return None;
        }
        entries.push(ListEntry { address, uri: node.uri, base: node.base });
        address = node.next;
    }
    (state()? == before).then_some(entries)
}

/// Reads the object that is loaded at `base`. On a GPU this is VRAM, so it is done once.
pub fn read_loaded(memory: &impl Memory, base: u64) -> Option<CodeImage> {
    read_image(&Image::loaded_at(memory, base)?)
}

/// The SHA-256 of an object's executable segments, which is the same wherever it is loaded.
pub fn hash(image: Option<Image<impl Memory>>) -> Option<String> {
    const STEP: u64 = 1 << 18;
    let (image, mut sum, mut room) = (image?, Sha256::new(), MAX_HASHED_BYTES);
    for segment in image.code() {
        room = room.checked_sub(segment.end - segment.start)?;
        for start in segment.clone().step_by(STEP as usize) {
            sum.update(image.bytes(start, STEP.min(segment.end - start))?);
        }
    }
    Some(sum.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Reads an object from a copy of its file.
pub fn read_file(file: &impl Memory) -> Option<CodeImage> {
    read_image(&Image::in_file(file)?)
}

/// Reads the file that a `file://` URI names, if it has not changed since `loaded_ns`.
pub fn read_uri(root: &Root, uri: &str, loaded_ns: u64) -> Option<CodeImage> {
    struct Part(std::fs::File, u64);
    impl Memory for Part {
        fn read_into(&self, offset: u64, buffer: &mut [u8]) -> Option<()> {
            self.0.read_into(self.1.checked_add(offset)?, buffer)
        }
    }
    let (path, offset) = parse_file_uri(uri)?;
    let file = root.file(&path).ok()?;
    let age = file.metadata().ok()?.modified().ok()?.elapsed().ok()?;
    let is_unchanged = age.as_nanos() >= (crate::host::clock::now_ns() - loaded_ns).into();
    is_unchanged.then(|| read_file(&Part(file, offset)))?
}

fn parse_file_uri(uri: &str) -> Option<(PathBuf, u64)> {
    let rest = uri.strip_prefix("file://")?;
    let (path, fragment) = rest.split_once('#').unwrap_or((rest, "offset=0"));
    let offset = fragment.strip_prefix("offset=")?.split('&').next()?;
    let offset =
        offset.strip_prefix("0x").map_or(offset.parse(), |hex| u64::from_str_radix(hex, 16));
    let path = percent_encoding::percent_decode_str(path).collect();
    Some((std::ffi::OsString::from_vec(path).into(), offset.ok()?))
}

fn read_image(image: &Image<impl Memory>) -> Option<CodeImage> {
    let (symbols, names) =
        (image.header.e_machine.get(LE) == EM_AMDGPU).then(|| image.symbols())??;
    let (mut found, mut name_bytes) = (Vec::new(), 0);
    for symbol in symbols.iter().filter(|symbol| symbol.st_size.get(LE) == DESCRIPTOR_BYTES) {
        let text = names.get(symbol.st_name.get(LE) as usize..)?;
        let name = text[..text.len().min(MAX_SYMBOL_BYTES)].split(|&byte| byte == 0).next()?;
        name_bytes += name.len();
        if name_bytes > MAX_NAME_BYTES {
            return None;
        }
        found.extend(name.strip_suffix(b".kd").map(|name| (symbol.st_value.get(LE), name)));
    }
    found.sort_unstable();

    // The descriptors lie together, and one read of VRAM costs far less than many.
    let (first, last) = (found.first().map_or(0, |k| k.0), found.last().map_or(0, |k| k.0));
    let descriptors = image.bytes(first, (last - first).saturating_add(DESCRIPTOR_BYTES));
    let descriptor = |offset: u64| descriptors.as_ref()?.read(offset - first);
    let kernels: Vec<_> = found
        .into_iter()
        .map(|(offset, name)| KernelSymbol {
            offset,
            symbol: String::from_utf8_lossy(name).into_owned(),
            descriptor: descriptor(offset),
        })
        .collect();
    let mut fingerprint = DefaultHasher::new();
    kernels.hash(&mut fingerprint);
    Some(CodeImage {
        bytes: image.loaded_bytes(),
        fingerprint: fingerprint.finish(),
        kernels,
        hash: None,
    })
}

#[cfg(test)]
mod tests;
