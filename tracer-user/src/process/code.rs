//! The code objects that ROCr has loaded, and the kernels in them.

use std::hash::{DefaultHasher, Hash, Hasher};

use object::{LittleEndian as LE, elf::EM_AMDGPU};
use rustc_hash::FxHashSet;
use sha2::{Digest, Sha256};
use tracer_common::aql::{LinkNode, LoaderState};

use super::{Memory, elf::Image};
use crate::correlate::{CodeImage, KernelSymbol};

const MAX_CODE_OBJECTS: usize = 1 << 16;
const MAX_URI_BYTES: usize = 8192;
/// The longest real symbol that we know has 494 bytes.
const MAX_SYMBOL_BYTES: usize = 16 << 10;
/// Symbols may share the bytes of their names, so the size of their table is no bound.
const MAX_NAME_BYTES: usize = 64 << 20;
/// No queue is polled while an object is hashed.
const MAX_HASHED_BYTES: u64 = 64 << 20;
const MAX_HASHED_VRAM_BYTES: u64 = 1 << 20;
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

/// Reads the object that is loaded at `base`. That is VRAM, which is slow to read.
pub fn read_loaded(memory: &impl Memory, base: u64, wants_hash: bool) -> Option<CodeImage> {
    read_image(&Image::loaded_at(memory, base)?, if wants_hash { MAX_HASHED_VRAM_BYTES } else { 0 })
}

/// The SHA-256 of an object's executable segments, which is the same wherever it is loaded.
fn hash(image: &Image<impl Memory>, mut room: u64) -> Option<String> {
    const STEP: u64 = 1 << 18;
    let mut sum = (room > 0).then(Sha256::new)?;
    for segment in image.code() {
        room = room.checked_sub(segment.end - segment.start)?;
        for start in segment.clone().step_by(STEP as usize) {
            sum.update(image.bytes(start, STEP.min(segment.end - start))?);
        }
    }
    Some(sum.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Reads an object from a copy of its file.
pub fn read_file(file: &impl Memory, wants_hash: bool) -> Option<CodeImage> {
    read_image(&Image::in_file(file)?, if wants_hash { MAX_HASHED_BYTES } else { 0 })
}

/// It has a hash if its code has at most `hashed_bytes`.
fn read_image(image: &Image<impl Memory>, hashed_bytes: u64) -> Option<CodeImage> {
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
        hash: hash(image, hashed_bytes),
    })
}

#[cfg(test)]
pub(super) mod tests;
