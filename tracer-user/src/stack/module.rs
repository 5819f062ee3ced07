//! A program or library as a process has loaded it: read from its file where we may open that,
//! and from the process's memory where not.

use std::{
    collections::BTreeMap,
    fs::File,
    ops::Range,
    os::unix::fs::MetadataExt,
    sync::{Arc, OnceLock, Weak},
};

use hsatrace_formats::names::demangle;
use parking_lot::Mutex;

use super::{
    rule::{self, Rule},
    symbols::Symbols,
};
use crate::process::{Memory, Target, elf::Image, maps::Mapping};

/// The files in use, by device and inode. The ranks of a job map the same few hundred, and share
/// their descriptors and symbols through this.
static OPEN: Mutex<BTreeMap<(u64, u64), Weak<Module>>> = Mutex::new(BTreeMap::new());

enum Source {
    File(File),
    /// With the address of the first byte.
    Process(Arc<Target>, u64),
}

impl Memory for Source {
    fn read_into(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        match self {
            Self::File(file) => file.read_into(address, buffer),
            Self::Process(target, _) => target.faulting().read_into(address, buffer),
        }
    }
}

struct Module {
    source: Source,
    symbols: OnceLock<Option<Symbols>>,
}

impl Module {
    fn new(source: Source) -> Arc<Self> {
        Arc::new(Self { source, symbols: OnceLock::new() })
    }

    fn of_file(target: &Target, mapping: &Mapping) -> Option<Arc<Self>> {
        let file = mapping.open_or_find(target)?;
        let identity = file.metadata().map(|about| (about.dev(), about.ino())).ok()?;
        let mut open = OPEN.lock();
        Some(open.get(&identity).and_then(Weak::upgrade).unwrap_or_else(|| {
            let module = Self::new(Source::File(file));
            open.retain(|_, module| module.strong_count() > 0);
            open.insert(identity, Arc::downgrade(&module));
            module
        }))
    }

    fn image(&self) -> Option<Image<'_, Source>> {
        match self.source {
            Source::File(_) => Image::in_file(&self.source),
            Source::Process(_, base) => Image::loaded_at(&self.source, base),
        }
    }

    fn symbols(&self) -> Option<&Symbols> {
        let read = || {
            let image = self.image()?;
            let Source::File(file) = &self.source else { return Symbols::of_dynsym(&image) };
            Symbols::of_symtab(file, &image.header).or_else(|| Symbols::of_dynsym(&image))
        };
        self.symbols.get_or_init(read).as_ref()
    }
}

#[derive(Clone)]
pub(super) struct Loaded {
    module: Arc<Module>,
    /// What the process adds to the module's own addresses.
    bias: u64,
}

impl Loaded {
    /// `base` is where the process has the file's first byte.
    pub fn open(target: &Arc<Target>, mapping: &Mapping, base: Option<u64>) -> Option<Self> {
        let in_memory = || Some(Module::new(Source::Process(target.clone(), base?)));
        let module = Module::of_file(target, mapping).or_else(in_memory)?;
        let bias = mapping.range.start.wrapping_sub(module.image()?.address_of(mapping.offset)?);
        Some(Self { module, bias })
    }

    pub fn rule(&self, address: u64) -> Option<Rule> {
        rule::find(&self.module.image()?, self.own(address))
    }

    /// The function that holds an address, or the part of it that the compiler has set aside.
    pub fn function(&self, address: u64) -> Option<Range<u64>> {
        Some(self.moved(rule::extent(&self.module.image()?, self.own(address))?))
    }

    /// Where its code is.
    pub fn code(&self) -> Vec<Range<u64>> {
        let image = self.module.image();
        image.iter().flat_map(Image::code).map(|range| self.moved(range)).collect()
    }

    /// Where the bytes of its file are, which leaves out the variables that begin as zero.
    pub fn contents(&self) -> Vec<Range<u64>> {
        let Some(image) = self.module.image() else { return Vec::new() };
        let filled = |segment: Range<u64>| {
            let mut end = segment.clone();
            while !end.is_empty() {
                let middle = end.start.midpoint(end.end);
                let is_filled = image.place(middle).is_some();
                end = if is_filled { middle + 1..end.end } else { end.start..middle };
            }
            self.moved(segment.start..end.start)
        };
        image.segments().map(filled).collect()
    }

    /// If not, reading it brings the process's pages in.
    pub fn is_file(&self) -> bool {
        matches!(self.module.source, Source::File(_))
    }

    /// An address of the process as the module has it.
    pub fn own(&self, address: u64) -> u64 {
        address.wrapping_sub(self.bias)
    }

    pub fn export(&self, name: &str) -> Option<u64> {
        Some(self.module.image()?.export(name)?.wrapping_add(self.bias))
    }

    fn moved(&self, range: Range<u64>) -> Range<u64> {
        range.start.wrapping_add(self.bias)..range.end.wrapping_add(self.bias)
    }

    /// How far into its symbol an address is, and that symbol's demangled name.
    pub fn symbol(&self, address: u64) -> Option<(u64, String)> {
        let address = self.own(address);
        let (within, name) = self.module.symbols()?.around(&self.module.source, address)?;
        Some((within, demangle(&name)))
    }
}

impl Memory for Loaded {
    /// What the file puts at an address of the process.
    fn read_into(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        let (image, own) = (self.module.image()?, self.own(address));
        let end = own.checked_add(buffer.len() as u64)?;
        image.segments().any(|it| it.start <= own && end <= it.end).then_some(())?;
        self.module.source.read_into(image.place(own)?, buffer)
    }
}
