//! Names and numbers one process's stacks, each once.

use std::hash::{BuildHasher, RandomState};

use hsatrace_analysis::frames;
use hsatrace_trace::{Owner, Stack, Value};
use rustc_hash::FxHashMap;

use crate::stack::{Profiler, Unnamed};

/// The unnamed stacks that are remembered, by their size.
const MAX_KNOWN_BYTES: usize = 32 << 20;
/// How many named ones are. After that they get new numbers.
const MAX_NUMBERED: usize = 1 << 18;
const MAX_HOST_FUNCTIONS: usize = 1 << 14;

pub struct Namer<'a> {
    pub owner: Owner,
    pub profiler: Profiler<'a>,
    /// The stacks that have been given numbers, and are not in the trace yet.
    pub new: Vec<Stack>,
    /// The profiler's generation that the next three are of.
    generation: u32,
    known: FxHashMap<(Unnamed, bool), u32>,
    known_bytes: usize,
    host_functions: FxHashMap<u64, Value>,
    /// By a hash of their frames, which can be tens of kilobytes.
    numbered: FxHashMap<u64, u32>,
    hasher: RandomState,
    last_number: u32,
}

impl<'a> Namer<'a> {
    pub fn new(owner: Owner, profiler: Profiler<'a>) -> Self {
        let (new, generation, known, known_bytes, host_functions, numbered, hasher, last_number) =
            Default::default();
        Self {
            owner,
            profiler,
            new,
            generation,
            known,
            known_bytes,
            host_functions,
            numbered,
            hasher,
            last_number,
        }
    }

    /// A stack that was taken `at_doorbell` begins at the runtime's caller, as that of a call does.
    pub fn number(&mut self, stack: Unnamed, at_doorbell: bool) -> u32 {
        if self.generation != self.profiler.generation()
            || self.known_bytes > MAX_KNOWN_BYTES
            || self.host_functions.len() > MAX_HOST_FUNCTIONS
        {
            (self.generation, self.known_bytes) = (self.profiler.generation(), 0);
            (self.known, self.host_functions) = Default::default();
        }
        let key = (stack, at_doorbell);
        if let Some(&number) = self.known.get(&key) {
            return number;
        }
        let (mut frames, cut) = self.profiler.frames(&key.0);
        frames.drain(..if at_doorbell { frames::within_runtime(&frames) } else { 0 });
        if self.numbered.len() == MAX_NUMBERED {
            self.numbered.clear();
        }
        let number =
            *self.numbered.entry(self.hasher.hash_one((&frames, cut))).or_insert_with(|| {
                self.last_number = self.last_number.wrapping_add(1);
                self.new.push(Stack { owner: self.owner, stack: self.last_number, frames, cut });
                self.last_number
            });
        self.known_bytes += key.0.bytes();
        self.known.insert(key, number);
        number
    }

    pub fn host_function(&mut self, address: u64) -> Value {
        let unwinder = &mut self.profiler.unwinder;
        let mut name = || unwinder.symbol_at(address).map(|name| Value::Text(name.into()));
        self.host_functions.entry(address).or_insert_with(|| name().unwrap_or_default()).clone()
    }
}
