//! Reads a code object from the file or the host memory that its URI names, to spare VRAM.

use std::{ops::Range, os::unix::ffi::OsStringExt, path::PathBuf};

use object::elf::gnu_hash;
use rustc_hash::FxHashSet;

use super::{
    Memory, Target,
    code::{self, CodeImage},
    elf::Image,
};
use crate::host::{
    Root,
    clock::now_ns,
    timeout::{Source, read_with_timeout},
};

/// How many pieces of each segment are compared with the loaded copy, and their size.
const SAMPLES: u64 = 8;
const SAMPLE_BYTES: u64 = 256;

#[derive(Debug, PartialEq)]
enum Place {
    /// With the object's offset in it.
    File(PathBuf, u64),
    Host(u64),
}

impl Place {
    fn parse(uri: &str) -> Option<Self> {
        let (scheme, rest) = uri.split_once("://")?;
        let (path, fragment) = rest.split_once('#').unwrap_or((rest, "offset=0"));
        let offset = fragment.strip_prefix("offset=")?.split('&').next()?;
        let offset =
            offset.strip_prefix("0x").map_or(offset.parse(), |hex| u64::from_str_radix(hex, 16));
        let path =
            std::ffi::OsString::from_vec(percent_encoding::percent_decode_str(path).collect());
        match scheme {
            "file" => Some(Self::File(path.into(), offset.ok()?)),
            "memory" => Some(Self::Host(offset.ok()?)),
            _ => None,
        }
    }
}

/// What lies from an offset on.
struct Part<'a, M>(&'a M, u64);

impl<M: Memory> Memory for Part<'_, M> {
    fn read_into(&self, offset: u64, buffer: &mut [u8]) -> Option<()> {
        self.0.read_into(self.1.checked_add(offset)?, buffer)
    }
}

/// An object as its source has it. That may since have been replaced, or freed and used again.
struct Original {
    image: CodeImage,
    /// By address: bytes that the loaded copy must have too.
    samples: Vec<(u64, Vec<u8>)>,
}

impl Original {
    fn read(source: &impl Memory, wants_hash: bool) -> Option<Self> {
        let (elf, image) = (Image::in_file(source)?, code::read_file(source, wants_hash)?);
        let pieces = elf.constant().flat_map(|segment| {
            let step = ((segment.end - segment.start) / SAMPLES).max(SAMPLE_BYTES);
            let starts = segment.clone().step_by(step as usize);
            starts.map(move |start| start..segment.end.min(start.saturating_add(SAMPLE_BYTES)))
        });
        let sample = |it: Range<u64>| Some((it.start, elf.bytes(it.start, it.end - it.start)?));
        let hashes = sample(elf.name_hashes()?)?;
        // The source may be written while it is read. A table's lowest bit marks a chain's end.
        let known: FxHashSet<_> =
            hashes.1.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word) | 1).collect();
        let is_known =
            |name: &str| known.contains(&(gnu_hash(format!("{name}.kd").as_bytes()) | 1));
        image.kernels.iter().all(|kernel| is_known(&kernel.symbol)).then_some(())?;
        let samples = pieces.map(sample).chain([Some(hashes)]).collect::<Option<_>>()?;
        Some(Self { image, samples })
    }

    fn if_loaded_at(self, memory: &impl Memory, base: u64) -> Option<CodeImage> {
        let is_there = |(address, bytes): &(u64, Vec<u8>)| {
            Part(memory, base).read_many(*address, bytes.len()).as_ref() == Some(bytes)
        };
        self.samples.iter().all(is_there).then_some(self.image)
    }
}

/// Reads the object that is loaded at `base`: from its source, if that still is the same.
pub fn read(target: &Target, base: u64, uri: Option<&str>, wants_hash: bool) -> Option<CodeImage> {
    let original = || match Place::parse(uri?)? {
        Place::Host(address) => Original::read(&Part(target, address), wants_hash),
        Place::File(path, offset) => {
            let root = Root::open(&target.path("root")).ok()?;
            let read = move || Original::read(&Part(&root.file(path).ok()?, offset), wants_hash);
            read_with_timeout(Source::Process(target.pid), read).ok()?
        }
    };
    let checked = original().and_then(|original| original.if_loaded_at(target, base));
    checked.or_else(|| code::read_loaded(target, base, wants_hash))
}

/// Reads an object that is loaded no longer, if its URI names a file that has not changed since.
pub fn read_unloaded(
    root: &Root,
    uri: &str,
    loaded_ns: u64,
    wants_hash: bool,
) -> Option<CodeImage> {
    let Place::File(path, offset) = Place::parse(uri)? else { return None };
    let file = root.file(&path).ok()?;
    let age = file.metadata().ok()?.modified().ok()?.elapsed().ok()?;
    let is_unchanged = age.as_nanos() >= (now_ns() - loaded_ns).into();
    is_unchanged.then(|| code::read_file(&Part(&file, offset), wants_hash))?
}

#[cfg(test)]
mod tests {
    use object::{LittleEndian as LE, read::elf::ElfFile64};

    use super::*;
    use crate::process::code::tests::{BASE, built, load};

    #[test]
    fn a_source_serves_only_for_the_object_that_was_loaded_from_it() {
        let files = ["twin-a.hsaco", "twin-b.hsaco", "kernels.hsaco"].map(built);
        let loaded = load(&ElfFile64::<LE>::parse(&*files[0]).unwrap(), &files[0]);
        let read = |file| Original::read(file, true).unwrap().if_loaded_at(&loaded, BASE);
        let identity = |image: CodeImage| (image.fingerprint, image.hash.unwrap());
        let expected = code::read_loaded(&loaded, BASE, true).map(identity);
        assert_eq!(files.each_ref().map(|file| read(file).map(identity)), [expected, None, None]);
    }

    #[test]
    fn a_source_whose_names_are_not_those_of_its_hash_table_is_not_used() {
        let mut file = built("twin-a.hsaco");
        assert!(Original::read(&file, false).is_some());
        let name = file.windows(4).enumerate().filter(|it| it.1 == b".kd\0").map(|it| it.0 - 1);
        name.collect::<Vec<_>>().into_iter().for_each(|last| file[last] ^= 4);
        assert!(code::read_file(&file, false).is_some() && Original::read(&file, false).is_none());
    }

    #[test]
    fn a_uri_names_a_file_or_an_address() {
        let uris = [
            "file:///a%20b.so#offset=4096&size=9",
            "file:///c",
            "memory://7#offset=0x7f00&size=9",
            "x://y",
        ];
        let file = |path: &str, offset| Some(Place::File(path.into(), offset));
        assert_eq!(
            uris.map(Place::parse),
            [file("/a b.so", 4096), file("/c", 0), Some(Place::Host(0x7f00)), None]
        );
    }
}
