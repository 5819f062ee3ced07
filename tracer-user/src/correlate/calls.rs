//! Pairs the entries and exits of a process's calls.
//!
//! The kernel side says which call each new one is inside. Any other that is open here has been
//! left without an exit: by an exception, for another stack, or because its exit was lost.

use std::{collections::VecDeque, sync::Arc};

use hsatrace_trace::{Args, Call, Owner, Record, State};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tracer_common::wire::{MAX_SLOTS, MAX_TEXT_BYTES};

use super::{MILLISECOND, Span, effects::Effects};
use crate::{
    catalog::Probed,
    catalog::{Input, Marker, Raw, Role},
};

/// How long a call that was left may take to return after all, as one on another stack does.
const LEFT_NS: u64 = 1000 * MILLISECOND;
const MAX_LEFT: usize = 1024;

/// A call that has begun.
pub struct Entered {
    pub function: Arc<Probed>,
    pub tid: u32,
    pub start_ns: u64,
    pub correlation: u64,
    pub parent: Option<u64>,
    pub slots: SmallVec<[u64; MAX_SLOTS]>,
    /// What the probe copied through a pointer. Text ends in its NUL.
    pub input: Vec<u8>,
    /// Whether a record has said that it is going on.
    pub is_announced: bool,
}

/// How a call ended.
enum Outcome<'a> {
    Returned { end_ns: u64, register: u64, output: &'a [u8] },
    Unseen(State),
}

impl Entered {
    fn raw<'a>(&'a self, output: Option<&'a [u8]>) -> Raw<'a> {
        let is_text = matches!(self.function.spec.capture.input, Some(Input::Text { .. }));
        let input = &self.input[..self.input.len().saturating_sub(is_text.into())];
        Raw {
            slots: &self.slots,
            input,
            input_cut: is_text && self.input.len() == MAX_TEXT_BYTES,
            output,
        }
    }

    /// Its arguments, without the outputs.
    pub fn args(&self) -> Args {
        self.function.spec.args(&self.raw(None), None)
    }

    fn record(&self, owner: Owner, outcome: Outcome) -> Call {
        let spec = &self.function.spec;
        let (state, end_ns, result, output) = match outcome {
            Outcome::Returned { end_ns, register, output } => (
                State::Complete,
                Some(end_ns),
                spec.result(register),
                Some(output).filter(|bytes| !bytes.is_empty()),
            ),
            Outcome::Unseen(state) => (state, None, None, None),
        };
        Call {
            owner,
            tid: self.tid,
            function: spec.function.clone(),
            start_ns: self.start_ns,
            end_ns,
            state,
            correlation: self.correlation,
            parent: self.parent,
            result,
            args: spec.args(&self.raw(output), result),
            stack: None,
        }
    }
}

#[derive(Default)]
pub struct Calls {
    owner: Owner,
    /// By thread, outermost first.
    open: FxHashMap<u32, Vec<Entered>>,
    /// With the time that each was found to be left.
    left: VecDeque<(u64, Entered)>,
    /// A call that began before this may have returned unseen.
    exit_lost_ns: u64,
    pub effects: Effects,
}

impl Calls {
    pub fn new(owner: Owner) -> Self {
        Self { owner, effects: Effects::new(owner), ..Self::default() }
    }

    pub fn enter(&mut self, call: Entered, will_return: bool, out: &mut Vec<Record>) {
        self.effects.entered(&call);
        let open = self.open.entry(call.tid).or_default();
        while let Some(left) = open.pop_if(|other| Some(other.correlation) > call.parent) {
            self.left.push_back((call.start_ns, left));
        }
        if will_return {
            open.push(call);
        } else {
            self.finish(call, Outcome::Unseen(State::EntryOnly), out);
        }
        if self.left.len() > MAX_LEFT {
            self.give_up(u64::MAX, out);
        }
    }

    /// When a call that is open began.
    #[inline]
    pub fn start_of(&self, tid: u32, correlation: u64) -> Option<u64> {
        let mut open = self.open.get(&tid)?.iter();
        open.find(|call| call.correlation == correlation).map(|call| call.start_ns)
    }

    pub fn exit(
        &mut self,
        tid: u32,
        correlation: u64,
        end_ns: u64,
        register: u64,
        output: &[u8],
        out: &mut Vec<Record>,
    ) {
        let open = self.open.entry(tid).or_default();
        let call = match open.iter().rposition(|call| call.correlation == correlation) {
            Some(place) => {
                self.left.extend(open.drain(place + 1..).map(|left| (end_ns, left)));
                open.pop()
            }
            None => {
                let place = self.left.iter().position(|(_, call)| call.correlation == correlation);
                place.and_then(|place| self.left.remove(place)).map(|(_, call)| call)
            }
        };
        if let Some(call) = call {
            self.finish(call, Outcome::Returned { end_ns, register, output }, out);
        }
    }

    fn finish(&mut self, call: Entered, outcome: Outcome, out: &mut Vec<Record>) {
        if matches!(call.function.spec.role, Role::Plain | Role::Launch | Role::GraphLaunch) {
            // The next `hsa_init` can put other agents at the same addresses.
            if call.function.spec.function.name == "hsa_shut_down" {
                self.effects.places.clear();
            }
            if call.function.is_recorded {
                out.push(Record::Call(call.record(self.owner, outcome)));
            }
            return;
        }
        let mut record = call.record(self.owner, outcome);
        let open = self.open.get(&call.tid).map_or(&[][..], Vec::as_slice);
        let around = open.partition_point(|outer| Some(outer.correlation) <= call.parent);
        self.effects.finished(&call, &mut record, &open[..around], out);
        if call.function.is_recorded {
            out.push(Record::Call(record));
        }
    }

    pub fn note_lost_exits(&mut self, span: Span) {
        self.exit_lost_ns = self.exit_lost_ns.max(span.end_ns);
        // A started range's id is in its exit.
        self.effects.markers.note_lost(Marker::Start, span);
    }

    /// Announces the calls that began before `began_ns`, and gives up on those left long ago.
    pub fn settle(&mut self, now_ns: u64, began_ns: u64, out: &mut Vec<Record>) {
        self.give_up(now_ns.saturating_sub(LEFT_NS), out);
        self.effects.settle(now_ns, began_ns, out);
        for call in self.open.values_mut().flatten() {
            if call.start_ns < began_ns && !call.is_announced && call.function.is_recorded {
                call.is_announced = true;
                let mut so_far = call.record(self.owner, Outcome::Unseen(State::Unfinished));
                self.effects.collectives.describe(call, &mut so_far);
                out.push(Record::Begun(Box::new(Record::Call(so_far))));
            }
        }
    }

    fn give_up(&mut self, left_before_ns: u64, out: &mut Vec<Record>) {
        while let Some((_, call)) = self.left.pop_front_if(|(left_ns, _)| *left_ns < left_before_ns)
        {
            self.finish(call, Outcome::Unseen(State::EntryOnly), out);
        }
    }

    pub fn end_thread(&mut self, tid: u32, out: &mut Vec<Record>) {
        for call in self.open.remove(&tid).unwrap_or_default() {
            let state = if call.start_ns < self.exit_lost_ns {
                State::EntryOnly
            } else {
                State::Unfinished
            };
            self.finish(call, Outcome::Unseen(state), out);
        }
        self.effects.end_thread(tid, out);
    }

    /// Ends every call.
    pub fn end(&mut self, out: &mut Vec<Record>) {
        self.give_up(u64::MAX, out);
        let mut threads: Vec<_> = self.open.keys().copied().collect();
        threads.sort_unstable();
        threads.into_iter().for_each(|tid| self.end_thread(tid, out));
        self.effects.end(out);
    }
}
