//! The Python frames of a process that runs CPython 3.9 to 3.14.

mod copy;
mod frames;
mod glance;
mod layout;
mod locks;
mod objects;
mod reads;
mod states;
mod tables;
#[cfg(test)]
mod tests;
mod values;

use std::{collections::BTreeSet, fs, path::Path};

use rustc_hash::FxHashMap;

pub use self::{
    copy::PythonCopy,
    glance::Recent,
    locks::{Locks, Wait},
    objects::Call,
    reads::Reads,
};
use self::{
    frames::Raw,
    layout::{Layout, field},
    objects::{Objects, THREAD_BYTES},
    states::State,
};
use super::{
    Tids, Unwinder, depth, join::Interpreter, module::Loaded, native::MAX_DEPTH, pages::Pages,
};
use crate::process::{Memory, Target};

/// `Py_Version` came with 3.11. The two before it are told by a function that each one added.
const VERSIONS: [(&str, u64); 2] = [("Py_NewRef", 0x030a_00f0), ("PyCMethod_New", 0x0309_00f0)];
const LIST_ATTEMPTS: usize = 4;

/// A thread's Python frames, innermost first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stack {
    pub calls: Vec<Active>,
    /// Whether the chain goes on into something that is no frame.
    pub is_broken: bool,
    /// Whether it is broken, or may be torn if the thread runs.
    pub is_suspect: bool,
}

/// A call that has not returned.
#[derive(Clone, Debug, PartialEq)]
pub struct Active {
    pub call: Call,
    frame: u64,
    /// An address in the native frame that runs it.
    pub anchor: Option<u64>,
}

/// What is left for one thread, whichever of its states takes it.
struct Share {
    /// For one read of its stack.
    links: usize,
    /// Of the room for code objects.
    bytes: usize,
}

impl Share {
    const WHOLE: Self = Self { links: MAX_DEPTH, bytes: THREAD_BYTES };
}

impl Stack {
    fn read(memory: &impl Memory, objects: &mut Objects, state: u64, share: &mut Share) -> Self {
        let mut raws = Vec::new();
        let end = frames::walk(memory, &objects.layout, state, &mut share.links, &mut raws);
        Self::named(&raws, end, |raw| objects.call(memory, raw, &mut share.bytes))
    }

    /// `end` is as [`frames::walk`] gives it, and `name` as [`Objects::call`] is.
    fn named(
        raws: &[Raw],
        end: Option<bool>,
        mut name: impl FnMut(&Raw) -> Option<Option<Call>>,
    ) -> Self {
        let mut calls = Vec::with_capacity(raws.len());
        for raw in raws {
            let Some(call) = name(raw) else {
                return Self { calls, is_broken: true, is_suspect: true };
            };
            calls.extend(call.map(|call| Active { call, frame: raw.frame, anchor: raw.anchor }));
        }
        Self { calls, is_broken: end.is_none(), is_suspect: end != Some(true) }
    }
}

/// The interpreter of one process.
pub struct Python<'a> {
    target: &'a Target,
    file: Loaded,
    /// Whether that file is a program of its own, which has Python linked in.
    is_embedded: bool,
    pub(super) interpreter: Interpreter,
    runtime: u64,
    objects: Objects,
    interpreters: BTreeSet<u64>,
    tids: Tids,
    /// By thread. It has one for each interpreter that it has entered.
    states: FxHashMap<u32, Vec<State>>,
    shares: FxHashMap<u32, Share>,
}

impl<'a> Python<'a> {
    /// Looks in the program and in libpython. The error is a notice.
    pub fn find(target: &'a Target, unwinder: &mut Unwinder) -> Result<Option<Self>, String> {
        unwinder.refresh();
        let (program, mut found) = (fs::read_link(target.path("exe")).ok(), Ok(None));
        for code in &unwinder.code {
            let path = Path::new(&code.mapping.path);
            let name = code.mapping.path.rsplit('/').next().unwrap_or_default();
            let is_named = name.trim_start_matches("lib").starts_with("python");
            if (is_named || program.as_deref() == Some(path))
                && let Some(file) = code.load(&unwinder.target)
                && file.export("Py_GetVersion").is_some()
            {
                match Self::open(target, file.clone(), !is_named) {
                    Ok(None) => {}
                    Ok(python) => return Ok(python),
                    Err(what) => found = Err(unknown(&what)),
                }
            }
        }
        found
    }

    /// `None` if it has not been started, as a libpython that a static Python has loaded.
    fn open(target: &'a Target, file: Loaded, is_embedded: bool) -> Result<Option<Self>, String> {
        let stated = file.export("Py_Version").and_then(|address| file.read(address));
        let implied = || VERSIONS.iter().find(|row| file.export(row.0).is_some()).map(|row| row.1);
        let (version, runtime) = stated
            .or_else(implied)
            .zip(file.export("_PyRuntime"))
            .ok_or("a Python older than 3.9, or an unusual build")?;
        let memory = Pages::new(target, Some(file.clone()));
        let layout = Layout::of(&memory, runtime, version)?;
        if field(&memory, runtime, layout.interpreters).is_none_or(|first: u64| first == 0) {
            return Ok(None);
        }
        let mut interpreter =
            Interpreter { code: file.code(), evaluator: Vec::new(), has_anchors: layout.minor > 9 };
        if let Some(start) = file.export("_PyEval_EvalFrameDefault")
            && let Some((function, code)) = file.code_around(start)
        {
            let cold = depth::cold_part(&code, function.start).and_then(|at| file.function(at));
            interpreter.evaluator.extend(cold.into_iter().chain([function]));
        }
        let (objects, (interpreters, tids, states, shares)) =
            (Objects::new(layout), Default::default());
        Ok(Some(Self {
            target,
            file,
            is_embedded,
            interpreter,
            runtime,
            objects,
            interpreters,
            tids,
            states,
            shares,
        }))
    }

    /// The process's memory as it is from now on.
    pub(super) fn memory(&self) -> Pages<'a> {
        Pages::new(self.target, Some(self.file.clone()))
    }

    /// Finds the threads anew, and forgets the objects that it has read. The error is a notice.
    pub fn refresh(&mut self) -> Result<(), String> {
        let (layout, mut states) = (self.objects.layout, Vec::new());
        let is_whole = (0..LIST_ATTEMPTS).any(|_| {
            states.clear();
            states::list(&self.memory(), &layout, self.runtime, &mut states).is_some()
        });
        (self.objects, self.tids) = (Objects::new(layout), Tids::of(self.target.pid));
        self.interpreters = states.iter().map(|state| state.interpreter).collect();
        self.states.clear();
        self.shares.clear();
        for &state in &states {
            if let Some(tid) = self.tids.get(state.pthread) {
                self.states.entry(tid).or_default().push(state);
            }
        }
        match (is_whole, self.states.is_empty()) {
            (true, true) if states.is_empty() => Ok(()),
            (_, true) => Err(unknown(&format!("an unusual build of Python 3.{}", layout.minor))),
            (false, false) => {
                Err("Python's list of threads is broken, so some have only native frames".into())
            }
            (true, false) => Ok(()),
        }
    }

    pub fn stack(&mut self, memory: &impl Memory, tid: u32) -> Stack {
        let layout = self.objects.layout;
        let lives =
            |it: &&State| State::at(memory, &layout, it.address, it.interpreter) == Some(**it);
        let states = self.states.get(&tid).into_iter().flatten().filter(lives);
        let share = self.shares.entry(tid).or_insert(Share::WHOLE);
        share.links = MAX_DEPTH;
        let mut parts: Vec<_> =
            states.map(|it| Stack::read(memory, &mut self.objects, it.address, share)).collect();
        parts.sort_by_key(|part| part.calls.first().map(|call| call.anchor));
        let mut whole = Stack::default();
        for part in parts {
            if !whole.is_broken {
                whole.calls.extend(part.calls);
                whole.is_broken = part.is_broken;
                whole.is_suspect |= part.is_suspect;
            }
        }
        whole
    }

    /// Whether a frame in the interpreter's file is the interpreter's.
    pub fn is_own(&self, unwinder: &mut Unwinder, address: u64) -> bool {
        let is_api = |name: String| name.trim_start_matches('_').starts_with("Py");
        !self.is_embedded || unwinder.frame(address).function.is_some_and(is_api)
    }
}

fn unknown(what: &str) -> String {
    format!(
        "it runs {what}, whose frames hsatrace cannot read, so its stacks have only native frames"
    )
}
