//! Host stacks of an x86-64 process. Native frames are unwound by `.eh_frame`, since ROCm has no
//! frame pointers. [`Walker`] and [`Profiler`] add those of Python: the one for a close look at
//! every thread, and the other for many quick ones.

mod depth;
mod dump;
mod entries;
mod join;
mod kernel;
mod launchers;
mod meter;
mod module;
mod names;
mod native;
mod pages;
mod profiler;
mod python;
mod rule;
mod symbols;
#[cfg(test)]
mod tests;
pub mod threads;
mod tids;
mod walker;

use std::{
    cell::OnceCell,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use hsatrace_trace::{Address, Frame};
use rustc_hash::FxHashMap;

pub use self::{
    dump::{LastStacks, first_delivery},
    launchers::{Launchers, Whereabouts},
    native::{Native, Walk},
    pages::Pages,
    profiler::{Capture, Profiler, Unnamed, python_layout},
    python::Wait,
    tids::Tids,
    walker::{Snapshot, Walker},
};
use self::{module::Loaded, native::Guess, rule::Rule};
use crate::process::{
    Memory, Target,
    maps::{self, Mapping},
};

const MAX_FRAMES: usize = 256;
/// The size of each cache by address. A full cache is emptied.
const MAX_CACHED: usize = 1 << 16;
/// Each mapping may hold a file open. PyTorch maps a few hundred.
const MAX_CODE_MAPPINGS: usize = 2048;
/// Reading the mappings holds up the process's own `mmap` calls, so it is not done oftener.
const MIN_REFRESH: Duration = Duration::from_millis(100);

/// Where a thread is.
#[derive(Clone, Copy, Debug)]
pub struct Registers {
    pub ip: u64,
    pub sp: u64,
    /// Without it, unwinding stops at a function that has a frame pointer, unless one that it
    /// called has saved the register.
    pub bp: Option<u64>,
    /// Whether `ip` follows a call, rather than being the next instruction of a stopped thread.
    pub is_return_address: bool,
}

/// A copy of a stack, and the address of its first byte.
struct Copied<'a>(u64, &'a [u8]);

impl Memory for Copied<'_> {
    #[inline]
    fn read_into(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        let rest = self.1.get(usize::try_from(address.checked_sub(self.0)?).ok()?..)?;
        buffer.copy_from_slice(rest.get(..buffer.len())?);
        Some(())
    }
}

/// A mapping of code, and its file once that has been needed.
struct Code {
    mapping: Mapping,
    loaded: OnceCell<Option<Loaded>>,
    /// Where the file's first byte is mapped.
    base: Option<u64>,
}

/// Unwinds and names the stacks of one process. It reads files, so it may block.
pub struct Unwinder {
    target: Arc<Target>,
    /// In order of address.
    code: Vec<Code>,
    /// The mappings of code that has no file, such as a JIT's.
    generated: Vec<Range<u64>>,
    refreshed: Option<Instant>,
    generation: u32,
    rules: FxHashMap<u64, Option<Rule>>,
    frames: FxHashMap<u64, Frame>,
    /// How far above `rsp` the return address is, where only the function's code tells.
    depths: FxHashMap<u64, Option<u64>>,
    /// By a function's start: whether every call of it names it.
    direct: FxHashMap<u64, bool>,
}

impl Unwinder {
    /// Reads nothing until it is used.
    pub fn new(target: Arc<Target>) -> Self {
        let (code, generated, rules, frames, depths, direct) = Default::default();
        Self {
            target,
            code,
            generated,
            refreshed: None,
            generation: 0,
            rules,
            frames,
            depths,
            direct,
        }
    }

    /// Reads the mappings again and opens their files, so that stacks can still be unwound once
    /// the process has gone.
    pub fn prepare(&mut self) {
        self.refresh();
        for code in &self.code {
            code.load(&self.target);
        }
    }

    /// Changes when code is found to be unmapped, so that an address may mean something new.
    pub fn generation(&self) -> u32 {
        self.generation
    }

    /// `stack` is a copy of the thread's stack, from `registers.sp` upwards.
    fn unwind(&mut self, registers: Registers, stack: &[u8]) -> Walk {
        self.follow(registers, &Copied(registers.sp, stack), MAX_FRAMES, Guess::Never)
    }

    /// Names an address. A function that has no symbol stays unnamed.
    pub fn frame(&mut self, address: u64) -> Frame {
        if let Some(frame) = self.frames.get(&address) {
            return frame.clone();
        }
        let Some(index) = self.find(address) else {
            return Frame { offset: Address(address), ..Frame::default() };
        };
        let (code, mapping) = (&self.code[index], &self.code[index].mapping);
        let frame = Frame {
            function: code.load(&self.target).and_then(|loaded| Some(loaded.symbol(address)?.1)),
            file: Some(mapping.path.trim_end_matches(" (deleted)").to_owned()),
            offset: Address((address - mapping.range.start).wrapping_add(mapping.offset)),
            ..Frame::default()
        };
        remember(&mut self.frames, address, frame)
    }

    /// Names the function that starts at an address, or else the variable. Clang passes a kernel
    /// to `hipLaunchKernel` as either.
    pub fn symbol_at(&mut self, address: u64) -> Option<String> {
        let index = self.find(address).or_else(|| {
            // A file's data follows its code.
            self.code.partition_point(|code| code.mapping.range.end <= address).checked_sub(1)
        })?;
        let (within, name) = self.code[index].load(&self.target)?.symbol(address)?;
        (within == 0).then_some(name)
    }

    fn rule(&mut self, address: u64) -> Option<Rule> {
        if let Some(&rule) = self.rules.get(&address) {
            return rule;
        }
        let index = self.find(address)?;
        let rule = self.code[index].load(&self.target).and_then(|loaded| loaded.rule(address));
        remember(&mut self.rules, address, rule)
    }

    fn loaded(&mut self, address: u64) -> Option<&Loaded> {
        let index = self.find(address)?;
        self.code[index].load(&self.target)
    }

    fn find(&mut self, address: u64) -> Option<usize> {
        let search = |code: &[Code]| {
            let after = code.partition_point(|code| code.mapping.range.end <= address);
            code.get(after)?.mapping.range.contains(&address).then_some(after)
        };
        search(&self.code).or_else(|| {
            if self.refreshed.is_none_or(|then| then.elapsed() >= MIN_REFRESH) {
                self.refresh();
            }
            search(&self.code)
        })
    }

    fn refresh(&mut self) {
        let maps = maps::read(&self.target).unwrap_or_default();
        self.refreshed = Some(Instant::now());
        // What is read during or after an exit or exec is not this program's.
        if maps.is_empty() || self.target.has_lost_memory() {
            return;
        }
        let generated = maps.iter().filter(|it| it.permissions[2] == b'x' && it.inode == 0);
        self.generated = generated.map(|it| it.range.clone()).take(MAX_CODE_MAPPINGS).collect();
        let mut old: FxHashMap<_, _> =
            self.code.drain(..).map(|code| (code.mapping.range.start, code)).collect();
        let (mut replaced, mut first) = (false, None);
        for mapping in maps {
            if mapping.offset == 0 && !mapping.path.is_empty() {
                first = Some((mapping.inode, mapping.range.start));
            }
            let is_code = mapping.is_code_of_a_file() || mapping.path == "[vdso]";
            if !is_code || self.code.len() == MAX_CODE_MAPPINGS {
                continue;
            }
            let base = first.filter(|first| first.0 == mapping.inode).map(|first| first.1);
            let known = old.remove(&mapping.range.start);
            let is_same = |code: &Code| code.is_same_file(&mapping);
            replaced |= known.as_ref().is_some_and(|code| !is_same(code));
            let loaded = known.filter(is_same).map(|code| code.loaded).unwrap_or_default();
            self.code.push(Code { mapping, loaded, base });
        }
        if replaced || !old.is_empty() {
            self.generation = self.generation.wrapping_add(1);
            self.rules.clear();
            self.frames.clear();
            self.depths.clear();
            self.direct.clear();
        }
    }
}

impl Code {
    fn load(&self, target: &Arc<Target>) -> Option<&Loaded> {
        self.loaded.get_or_init(|| Loaded::open(target, &self.mapping, self.base)).as_ref()
    }

    fn is_same_file(&self, other: &Mapping) -> bool {
        (self.mapping.inode, self.mapping.offset) == (other.inode, other.offset)
    }
}

fn remember<T: Clone>(cache: &mut FxHashMap<u64, T>, address: u64, value: T) -> T {
    if cache.len() == MAX_CACHED {
        cache.clear();
    }
    cache.insert(address, value.clone());
    value
}
