//! The code objects that ROCr has loaded, and the kernels in them.

use std::hash::{DefaultHasher, Hash, Hasher};

use object::{LittleEndian as LE, elf::EM_AMDGPU};
use rustc_hash::FxHashSet;
use sha2::{Digest, Sha256};
use tracer_common::aql::{LinkNode, LoaderState};

use super::{Memory, elf::Image};

const MAX_CODE_OBJECTS: usize = 1 << 16;
const MAX_URI_BYTES: usize = 8192;
/// The longest real symbol that we know has 494 bytes.
const MAX_SYMBOL_BYTES: usize = 16 << 10;
/// Symbols may share the bytes of their names, so the size of their table is no bound.
const MAX_NAME_BYTES: usize = 64 << 20;
/// An object's kernels wait for their names while it is hashed.
const MAX_HASHED_BYTES: u64 = 64 << 20;
const MAX_HASHED_VRAM_BYTES: u64 = 1 << 20;
const DESCRIPTOR_BYTES: u64 = 64;

/// The 64 bytes at a packet's `kernel_object`.
pub type Descriptor = [u32; 16];

/// A kernel of a [`CodeImage`].
#[derive(Clone, Debug, Hash)]
pub struct KernelSymbol {
    /// Of its descriptor, from the image's base.
    pub offset: u64,
    pub symbol: String,
    pub descriptor: Option<Descriptor>,
}

/// What was read of a code object.
#[derive(Clone, Debug, Default)]
pub struct CodeImage {
    pub bytes: u64,
    /// In order of offset.
    pub kernels: Vec<KernelSymbol>,
    /// Equal for images that would give every address the same name.
    pub fingerprint: u64,
    pub hash: Option<String>,
}

/// A code object where it is loaded.
#[derive(Clone, Debug, Default)]
pub struct CodeObject {
    pub base: u64,
    pub uri: Option<String>,
    pub image: CodeImage,
}

impl CodeObject {
    pub fn end(&self) -> u64 {
        self.base.saturating_add(self.image.bytes)
    }
}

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

    /// Whether its node is still in the list, or an equal one has taken its place.
    pub fn is_listed(&self, memory: &impl Memory) -> bool {
        memory
            .read(self.address)
            .is_some_and(|it: LinkNode| (it.base, it.uri) == (self.base, self.uri))
    }
}

/// The loader's list, oldest first, unless objects are being removed or it makes no sense. A load
/// only appends whole nodes, so the list can be read while the loading thread is held up.
/// With `from`, it is the part that begins at that entry.
pub fn list(
    memory: &impl Memory,
    loader_state: u64,
    from: Option<ListEntry>,
) -> Option<Vec<ListEntry>> {
    let is_readable = |state: &LoaderState| matches!(state.change, 0 | LoaderState::ADDING);
    let state = || memory.read(loader_state).filter(is_readable);
    let before = state()?;
    let (mut entries, mut seen) = (Vec::new(), FxHashSet::default());
    let mut address = from.map_or(before.first, |entry| entry.address);
    while address != 0 {
        // The loader zeroes a node as it removes it.
        let node = memory.read::<LinkNode>(address).filter(|node| node.base != 0)?;
        // A node that has been used again is at the list's end, and would cut the walk short.
        let next_of = |it: &ListEntry| memory.read(it.address).map(|it: LinkNode| it.next);
        let is_linked = entries.last().is_none_or(|last| next_of(last) == Some(address));
        if !is_linked || !seen.insert(address) || entries.len() == MAX_CODE_OBJECTS {
            return None;
        }
        entries.push(ListEntry { address, uri: node.uri, base: node.base });
        address = node.next;
    }
    (state()?.first == before.first).then_some(entries)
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
