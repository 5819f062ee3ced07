//! Where each version of CPython keeps what a stack is read from. All are offsets in bytes.

use crate::process::Memory;

const COOKIE: u64 = u64::from_le_bytes(*b"xdebugpy");
/// No structure of the interpreter is larger.
const MAX_OFFSET: u64 = 1 << 20;

/// A field of the structure at `base`.
pub(super) fn field<T: bytemuck::Pod>(memory: &impl Memory, base: u64, offset: u64) -> Option<T> {
    memory.read(base.checked_add(offset)?)
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    /// The 9 of 3.9.
    pub minor: u8,
    /// In `_PyRuntime`.
    pub interpreters: u64,
    pub interpreter: InterpreterFields,
    pub state: StateFields,
    pub frame: FrameFields,
    pub code: CodeFields,
    /// The size of the header of an ASCII string, and of any other.
    pub text: (u64, u64),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct InterpreterFields {
    pub next: u64,
    pub states: u64,
    /// A pointer back to `_PyRuntime`, which a table is checked by.
    pub runtime: Option<u64>,
    /// From 3.12, a pointer to the GIL. Before, where in `_PyRuntime` it is.
    pub gil: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct StateFields {
    pub next: u64,
    pub interpreter: u64,
    pub pthread: u64,
    /// In 3.11 and 3.12 it is in the C frame.
    pub frame: u64,
    /// A record on the native stack for each call of the evaluator, and its link to the one before.
    pub c_frame: Option<(u64, u64)>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct FrameFields {
    pub previous: u64,
    pub code: u64,
    pub position: u64,
    /// From 3.11.
    pub owner: u64,
    /// From 3.11, the variables, which the value stack follows. Before, a pointer to that stack.
    pub values: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct CodeFields {
    pub file: u64,
    pub name: u64,
    pub lines: u64,
    pub first_line: u64,
    /// From 3.11, the bytecode itself. Before, a pointer to it.
    pub bytecode: u64,
    pub names: u64,
    pub stack_size: u64,
    /// From 3.11.
    pub variables: u64,
}

const V9: Layout = Layout {
    minor: 9,
    interpreters: 32,
    interpreter: InterpreterFields { next: 0, states: 8, runtime: Some(16), gil: 352 },
    state: StateFields { next: 8, interpreter: 16, pthread: 176, frame: 24, c_frame: None },
    frame: FrameFields { previous: 24, code: 32, position: 104, owner: 0, values: 64 },
    code: CodeFields {
        file: 104,
        name: 112,
        lines: 120,
        first_line: 40,
        bytecode: 48,
        names: 64,
        stack_size: 32,
        variables: 0,
    },
    text: (48, 72),
};

const V10: Layout = Layout {
    minor: 10,
    state: StateFields { c_frame: Some((48, 8)), ..V9.state },
    frame: FrameFields { position: 96, ..V9.frame },
    ..V9
};

const V11: Layout = Layout {
    minor: 11,
    interpreters: 40,
    interpreter: InterpreterFields { next: 0, states: 16, runtime: Some(40), gil: 360 },
    state: StateFields { pthread: 152, frame: 8, c_frame: Some((56, 16)), ..V9.state },
    frame: FrameFields { previous: 48, code: 32, position: 56, owner: 69, values: 72 },
    code: CodeFields {
        file: 112,
        name: 120,
        lines: 136,
        first_line: 72,
        bytecode: 184,
        names: 32,
        stack_size: 68,
        variables: 76,
    },
    text: (48, 72),
};

const V12: Layout = Layout {
    minor: 12,
    interpreters: 40,
    interpreter: InterpreterFields { next: 0, states: 72, runtime: Some(96), gil: 384 },
    state: StateFields { pthread: 136, frame: 0, c_frame: Some((56, 8)), ..V9.state },
    frame: FrameFields { previous: 8, code: 0, position: 56, owner: 70, values: 72 },
    code: CodeFields { first_line: 68, bytecode: 192, stack_size: 64, variables: 72, ..V11.code },
    text: (40, 56),
};

impl Layout {
    pub const TABLES: [Self; 4] = [V9, V10, V11, V12];

    /// Whether a thread's C frame, and not its state, points to its innermost frame.
    pub fn is_in_c_frame(&self) -> bool {
        matches!(self.minor, 11 | 12)
    }

    /// `version` is as in `Py_Version`. The error says what the interpreter is.
    pub fn of(memory: &impl Memory, runtime: u64, version: u64) -> Result<Self, String> {
        let [.., major, minor, _, release] = version.to_be_bytes();
        let name = format!("Python {major}.{minor}");
        let word = |offset| field::<u64>(memory, runtime, offset);
        match (major, minor) {
            // Layouts change until the first release candidate.
            (3, 9..=14) if release < 0xc0 => Err(format!("a preview of {name}")),
            (3, 9..=12) => Ok(Self::TABLES[usize::from(minor - 9)]),
            (3, 13 | 14) if word(16) == Some(1) => Err(format!("free-threaded {name}")),
            (3, 13 | 14) => {
                let is_marked = word(0) == Some(COOKIE) && word(8) == Some(version);
                let layout = Self::published(minor, |at| word(at).filter(|&it| it < MAX_OFFSET));
                layout.filter(|_| is_marked).ok_or(format!("an unusual build of {name}"))
            }
            _ => Err(name),
        }
    }

    /// From `_Py_DebugOffsets`, with which `_PyRuntime` begins.
    fn published(minor: u8, word: impl Fn(u64) -> Option<u64>) -> Option<Self> {
        // Where the offsets of each structure begin in it.
        let [gil, state, frame, code, text] =
            if minor == 13 { [112, 152, 224, 272, 536] } else { [120, 176, 248, 312, 616] };
        Some(Self {
            minor,
            interpreters: word(40)?,
            interpreter: InterpreterFields {
                next: word(64)?,
                states: word(72)?,
                runtime: None,
                gil: word(gil)?,
            },
            state: StateFields {
                next: word(state + 16)?,
                interpreter: word(state + 24)?,
                frame: word(state + 32)?,
                pthread: word(state + 40)?,
                c_frame: None,
            },
            frame: FrameFields {
                previous: word(frame + 8)?,
                code: word(frame + 16)?,
                position: word(frame + 24)?,
                values: word(frame + 32)?,
                owner: word(frame + 40)?,
            },
            code: CodeFields {
                file: word(code + 8)?,
                name: word(code + 16)?,
                lines: word(code + 32)?,
                first_line: word(code + 40)?,
                bytecode: word(code + 72)?,
                ..V12.code
            },
            text: (word(text + 24)?, word(text + 24)? + 16),
        })
    }
}
