//! Puts a thread's Python frames among its native ones, in place of the interpreter's.

use std::{iter, ops::Range};

use hsatrace_trace::Frame;

use super::{
    Unwinder,
    native::Walk,
    python::{Call, Stack},
};

/// A frame, not yet named.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Place {
    Native(u64),
    Python(Call),
}

/// What a thread did while its two stacks were read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Motion {
    Asleep,
    /// It ran, and its Python frames stayed the same.
    InNativeCode,
    /// So whatever its innermost Python frame had called is of another moment.
    InPython,
}

/// Where the interpreter's machine code is.
#[derive(Default)]
pub(super) struct Interpreter {
    pub code: Vec<Range<u64>>,
    /// The function that runs bytecode.
    pub evaluator: Vec<Range<u64>>,
    /// Whether Python's frames say where on the stack they run.
    pub has_anchors: bool,
}

impl Place {
    pub fn frame(&self, unwinder: &mut Unwinder) -> Frame {
        match self {
            &Self::Native(address) => unwinder.frame(address),
            Self::Python(call) => call.frame(),
        }
    }
}

impl Interpreter {
    pub fn has(&self, address: u64) -> bool {
        self.code.iter().any(|range| range.contains(&address))
    }

    fn evaluates(&self, address: u64) -> bool {
        self.evaluator.iter().any(|range| range.contains(&address))
    }

    /// The frames, innermost first, and whether some are missing. `is_hidden` is asked about
    /// the interpreter's own.
    pub fn join(
        &self,
        native: &Walk,
        python: &Stack,
        motion: Motion,
        mut is_hidden: impl FnMut(u64) -> bool,
    ) -> (Vec<Place>, bool) {
        let addresses = native.frames.iter().map(|frame| frame.address);
        if python.calls.is_empty() || motion == Motion::Asleep && self.is_foreign(native, python) {
            let lacks_python = python.calls.is_empty() && python.is_broken
                || addresses.clone().any(|address| self.evaluates(address));
            return (addresses.map(Place::Native).collect(), native.cut || lacks_python);
        }
        let calls = python.calls.iter().map(|running| Place::Python(running.call.clone()));
        let Some(hosts) = self.hosts(native, python, motion) else {
            let inner = addresses.take_while(|&at| motion == Motion::Asleep && !self.has(at));
            return (inner.map(Place::Native).chain(calls).collect(), true);
        };
        let first = if motion == Motion::InPython { hosts[0] } else { 0 };
        let (mut calls, mut places) = (iter::zip(hosts, calls).peekable(), Vec::new());
        for (index, address) in addresses.enumerate().skip(first) {
            let before = places.len();
            places.extend(iter::from_fn(|| calls.next_if(|it| it.0 == index)).map(|it| it.1));
            if python.is_broken && calls.peek().is_none() {
                break;
            }
            if !self.has(address) || places.len() == before && !is_hidden(address) {
                places.push(Place::Native(address));
            }
        }
        places.extend(calls.map(|it| it.1));
        (places, native.cut || python.is_broken)
    }

    /// Whether the Python frames are those of an earlier thread, which ended without clearing them.
    fn is_foreign(&self, native: &Walk, python: &Stack) -> bool {
        let is_placed = match python.calls[0].anchor {
            Some(anchor) => self.host(native, anchor, Motion::Asleep).is_some(),
            None => native.frames.iter().any(|frame| self.has(frame.address)),
        };
        !native.cut && !is_placed
    }

    /// For each Python frame, the index of the native frame that runs it. That is one past the end
    /// where the native stack is cut short of it.
    fn hosts(&self, native: &Walk, python: &Stack, motion: Motion) -> Option<Vec<usize>> {
        if self.has_anchors {
            let hosts = python.calls.iter().map(|call| self.host(native, call.anchor?, motion));
            return hosts.collect::<Option<Vec<_>>>().filter(|hosts| hosts.is_sorted());
        }
        // In 3.9, `throw` ends the chain at a suspended coroutine, which no evaluator runs.
        if python.is_suspect && !python.is_broken {
            return None;
        }
        let evaluates = |&index: &usize| self.evaluates(native.frames[index].address);
        let mut hosts: Vec<_> = (0..native.frames.len()).filter(evaluates).collect();
        let count = python.calls.len();
        match motion {
            Motion::Asleep if python.is_broken && hosts.len() >= count => hosts.truncate(count),
            Motion::Asleep | Motion::InNativeCode if native.cut && hosts.len() <= count => {
                hosts.resize(count, native.frames.len())
            }
            // Only the outer ends of the two stacks are known to match.
            Motion::InPython if !native.cut && !python.is_broken => {
                hosts.reverse();
                hosts.resize(count, 0);
                hosts.reverse();
            }
            Motion::InPython => return None,
            _ => {}
        }
        (hosts.len() == count).then_some(hosts)
    }

    fn host(&self, native: &Walk, anchor: u64, motion: Motion) -> Option<usize> {
        match native.frames.partition_point(|frame| frame.sp <= anchor) {
            0 => (motion != Motion::Asleep).then_some(0),
            end if end == native.frames.len() => native.cut.then_some(end),
            after => self.has(native.frames[after - 1].address).then_some(after - 1),
        }
    }
}
