//! Names Python's frames, from their code objects. No value of the program is read.

use std::{
    hash::{Hash, Hasher},
    sync::Arc,
};

use hsatrace_trace::{Address, Frame, FrameKind};
use rustc_hash::FxHashMap;

use super::{
    frames::Raw,
    layout::{Layout, field},
    tables,
};
use crate::process::Memory;

const MAX_CHARACTERS: u64 = 4096;
/// What the code objects of one process may take.
const MAX_BYTES: u64 = 32 << 20;
const MAX_TYPES: usize = 4096;

/// These are the same in all versions.
const TYPE: u64 = 8;
pub(super) const SIZE: u64 = 16;
const TYPE_NAME: u64 = 24;
const TYPE_FLAGS: u64 = 168;
const IS_TEXT: u64 = 1 << 28;
const TEXT_STATE: u64 = 32;
const BYTES: u64 = 32;
/// From 3.11.
const HANDLERS: u64 = 40;
/// How far before the bytecode it says where a function's preamble ends.
const PREAMBLE_BEFORE: u64 = 16;

/// The types that matter here.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Code,
    Text,
    Bytes,
    Lock,
    RLock,
    /// A method of a built-in type, with its object.
    Bound,
    /// The same without one.
    Unbound,
}

#[derive(Debug)]
pub(super) struct Code {
    pub address: u64,
    /// Some of its fields, which tell it from a later one at its address.
    stamp: [u64; 4],
    minor: u8,
    pub name: String,
    pub file: String,
    first_line: i32,
    lines: Vec<u8>,
    pub handlers: Vec<u8>,
    /// The size of its bytecode, and of the part that sets a frame up.
    bytes: u64,
    preamble: u64,
}

/// A place in a Python function.
#[derive(Clone, Debug)]
pub struct Call {
    pub(super) code: Arc<Code>,
    pub(super) offset: u32,
}

impl Call {
    pub fn frame(&self) -> Frame {
        let Code { minor, name, file, first_line, lines, .. } = &*self.code;
        Frame {
            function: Some(name.clone()),
            file: Some(file.clone()),
            offset: Address(self.offset.into()),
            kind: FrameKind::Python,
            line: tables::line(*minor, lines, *first_line, self.offset),
        }
    }
}

impl PartialEq for Call {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.code, &other.code) && self.offset == other.offset
    }
}

impl Eq for Call {}

impl Hash for Call {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.code.address, self.offset).hash(state);
    }
}

/// What has been read of a process's objects. Their addresses are reused, so it is short-lived.
pub(super) struct Objects {
    pub layout: Layout,
    kinds: FxHashMap<u64, Option<Kind>>,
    codes: FxHashMap<u64, Arc<Code>>,
    room: u64,
}

impl Objects {
    pub fn new(layout: Layout) -> Self {
        Self { layout, kinds: FxHashMap::default(), codes: FxHashMap::default(), room: MAX_BYTES }
    }

    /// `None` if it is no frame, and `Some(None)` for one that Python leaves out of tracebacks.
    pub fn call(&mut self, memory: &impl Memory, raw: &Raw) -> Option<Option<Call>> {
        let code = self.code(memory, raw.code)?;
        let start =
            if code.minor >= 11 { raw.code.checked_add(self.layout.code.bytecode)? } else { 0 };
        // A new frame of 3.11 or 3.12 is one instruction before its first.
        let offset = raw.position.wrapping_sub(start) as i64;
        (-2..code.bytes as i64).contains(&offset).then_some(())?;
        let has_begun = raw.is_generator || offset >= code.preamble as i64;
        Some(has_begun.then_some(Call { code, offset: offset.max(0) as u32 }))
    }

    fn code(&mut self, memory: &impl Memory, address: u64) -> Option<Arc<Code>> {
        let (fields, minor) = (self.layout.code, self.layout.minor);
        let word = |offset| field::<u64>(memory, address, offset);
        (self.kind(memory, address)? == Kind::Code).then_some(())?;
        let first_line: i32 = field(memory, address, fields.first_line)?;
        let stamp =
            [word(fields.name)?, word(fields.file)?, word(fields.lines)?, first_line as u64];
        if let Some(code) = self.codes.get(&address).filter(|code| code.stamp == stamp) {
            return Some(code.clone());
        }
        let (bytes, preamble, handlers) = if minor >= 11 {
            let preamble: u32 =
                field(memory, address, fields.bytecode.checked_sub(PREAMBLE_BEFORE)?)?;
            (
                word(SIZE)?.checked_mul(2)?,
                2 * u64::from(preamble),
                self.bytes(memory, word(HANDLERS)?)?,
            )
        } else {
            (field(memory, word(fields.bytecode)?, SIZE)?, 0, Vec::new())
        };
        let (name, file) = (self.text(memory, stamp[0])?, self.text(memory, stamp[1])?);
        let lines = self.bytes(memory, stamp[2])?;
        self.room = self.room.checked_sub((size_of::<Code>() + name.len() + file.len()) as u64)?;
        let code = Code {
            address,
            stamp,
            minor,
            name,
            file,
            first_line,
            lines,
            handlers,
            bytes,
            preamble,
        };
        let code = (bytes <= u32::MAX.into()).then(|| Arc::new(code))?;
        self.codes.insert(address, code.clone());
        Some(code)
    }

    /// A type is known by its name, since those of locks are not exported.
    pub fn kind(&mut self, memory: &impl Memory, object: u64) -> Option<Kind> {
        let its_type: u64 = field(memory, object, TYPE)?;
        if self.kinds.len() == MAX_TYPES {
            self.kinds.clear();
        }
        *self.kinds.entry(its_type).or_insert_with(|| {
            Some(match &*memory.read_text(field(memory, its_type, TYPE_NAME)?, 32)? {
                "code" => Kind::Code,
                "bytes" => Kind::Bytes,
                "_thread.lock" => Kind::Lock,
                "_thread.RLock" => Kind::RLock,
                "builtin_function_or_method" => Kind::Bound,
                "method_descriptor" => Kind::Unbound,
                _ if field::<u64>(memory, its_type, TYPE_FLAGS)? & IS_TEXT != 0 => Kind::Text,
                _ => return None,
            })
        })
    }

    fn bytes(&mut self, memory: &impl Memory, object: u64) -> Option<Vec<u8>> {
        (self.kind(memory, object)? == Kind::Bytes).then_some(())?;
        let size = field::<u64>(memory, object, SIZE).filter(|&size| size <= self.room)?;
        let bytes = memory.read_many(object.checked_add(BYTES)?, size as usize)?;
        self.room -= size;
        Some(bytes)
    }

    pub fn text(&mut self, memory: &impl Memory, object: u64) -> Option<String> {
        (self.kind(memory, object)? == Kind::Text).then_some(())?;
        let length = field::<u64>(memory, object, SIZE)?.min(MAX_CHARACTERS) as usize;
        let (state, (ascii, other)): (u8, _) =
            (field(memory, object, TEXT_STATE)?, self.layout.text);
        let (width, is_compact, is_ascii) = (state >> 2 & 7, state & 32 != 0, state & 64 != 0);
        let start = match is_compact {
            true => object.checked_add(if is_ascii { ascii } else { other })?,
            false => field(memory, object, other)?,
        };
        matches!(width, 1 | 2 | 4).then_some(())?;
        let bytes: Vec<u8> = memory.read_many(start, length * usize::from(width))?;
        let character = |bytes: &[u8]| {
            let number = bytes.iter().rfold(0, |high, &byte| high << 8 | u32::from(byte));
            char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER)
        };
        Some(bytes.chunks(width.into()).map(character).collect())
    }
}
