//! What calls did, beyond being made: markers, allocations, copies and collectives.

mod collectives;
mod copies;
mod markers;
mod memory;
mod pending;
#[cfg(test)]
mod tests;

use collectives::Collectives;
use copies::Copies;
use hsatrace_trace::{Call, Loss, Owner, Record, State, Value, gaps::LossKind};
use markers::Markers;
use memory::Allocations;

use rustc_hash::FxHashMap;

use super::{Entered, Span};
use crate::catalog::{Marker, Probed, Role};
use crate::process::agents::{CopySignal, Place};

/// What the runtime's agents and pools stand for, by their handles.
pub type Places = FxHashMap<u64, Place>;

#[derive(Default)]
pub struct Effects {
    owner: Owner,
    pub markers: Markers,
    pub allocations: Allocations,
    pub copies: Copies,
    pub collectives: Collectives,
    pub places: Places,
    /// Calls are probed for their own records too, and then have no effects.
    pub wants_markers: bool,
    pub wants_memory: bool,
    /// An allocation has failed, so it matters who holds the GPUs' memory now.
    pub has_run_out: bool,
}

impl Effects {
    pub fn new(owner: Owner) -> Self {
        Self { owner, markers: Markers::new(owner), ..Self::default() }
    }

    /// The handles of a call whose places are needed, and not known.
    pub fn unknown_places(&self, call: &Entered) -> Vec<u64> {
        let indexes = match call.function.spec.role {
            Role::Allocate { pool: pool @ Some(_), .. } if self.wants_memory => [pool, None],
            Role::Copy(copy) if self.wants_memory && copy.dst_agent.is_some() => {
                [copy.dst_agent, copy.src_agent]
            }
            _ => return Vec::new(),
        };
        let args = call.args();
        let handles = indexes.into_iter().filter_map(|index| word(args.get(index?)?));
        handles.filter(|handle| !self.places.contains_key(handle)).collect()
    }

    #[inline]
    pub fn entered(&mut self, call: &Entered) {
        if self.wants_memory && matches!(call.function.spec.role, Role::Copy { .. }) {
            self.copies.entered(call);
        }
    }

    /// Handles a call that is over. `around` are the calls that it was inside, outermost first.
    pub fn finished(
        &mut self,
        entered: &Entered,
        call: &mut Call,
        around: &[Entered],
        out: &mut Vec<Record>,
    ) {
        let role = entered.function.spec.role;
        match role {
            Role::Marker(marker) if self.wants_markers => {
                self.markers.called(marker, entered, call, out)
            }
            Role::Allocate { .. } | Role::Free { .. } if self.wants_memory => {
                let is_nested = around.iter().any(|outer| {
                    matches!(outer.function.spec.role, Role::Allocate { .. } | Role::Free { .. })
                });
                if !is_nested {
                    self.report_if_unseen(LossKind::Memory, call, out);
                }
                self.has_run_out |= hsatrace_analysis::failure::is_out_of_memory(call);
                self.allocations.called(role, call, is_nested, &self.places, out);
            }
            Role::Copy { .. } if self.wants_memory => {
                self.report_if_unseen(LossKind::Copy, call, out);
                self.copies.called(entered, call, around, &self.allocations, &self.places, out);
            }
            Role::Synchronize { .. } | Role::BeginCapture { .. } | Role::EndCapture { .. } => {
                self.copies.note_wait_or_capture(role, call);
            }
            _ => self.collectives.called(entered, call),
        }
    }

    fn report_if_unseen(&self, what: LossKind, call: &Call, out: &mut Vec<Record>) {
        if call.state == State::EntryOnly {
            let cause = "the result of its call was not seen";
            out.push(loss_at(self.owner, call.start_ns, what.because(cause)));
        }
    }

    /// Calls of `function` were lost between these times. A loss is known before any later call.
    /// Returns the kind of record that is lost with them, and how many.
    pub fn note_lost_calls(
        &mut self,
        function: &Probed,
        count: u64,
        span: Span,
    ) -> Option<(LossKind, Option<u64>)> {
        match function.spec.role {
            Role::Marker(marker) => {
                self.markers.note_lost(marker, span);
                let what = match marker {
                    Marker::Pause | Marker::Resume => return Some((LossKind::Coverage, None)),
                    Marker::Mark | Marker::Push | Marker::Start => LossKind::Marker,
                    Marker::Pop | Marker::Stop => LossKind::MarkerEnd,
                    _ => LossKind::Name,
                };
                self.wants_markers.then_some((what, Some(count)))
            }
            // These calls may have failed, or been inside others.
            Role::Allocate { .. } | Role::Free { .. } => {
                self.allocations.lost.add(span);
                self.wants_memory.then_some((LossKind::Memory, None))
            }
            Role::Copy { .. } => {
                self.copies.note_lost(span.end_ns);
                self.wants_memory.then_some((LossKind::Copy, None))
            }
            role => {
                self.collectives.note_lost(role, span);
                None
            }
        }
    }

    /// Any call up to this time may have gone unseen, since its probe was shed.
    pub fn note_gap(&mut self, until_ns: u64) {
        let gap = Span { start_ns: 0, end_ns: until_ns };
        for marker in [Marker::Push, Marker::Start, Marker::Stop] {
            self.markers.note_lost(marker, gap);
        }
        self.allocations.lost.add(gap);
        self.copies.note_lost(until_ns);
        self.collectives.communicators_lost.add(gap);
        self.collectives.groups_lost.add(gap);
    }

    pub fn settle(&mut self, now_ns: u64, began_ns: u64, out: &mut Vec<Record>) {
        self.markers.announce(began_ns, out);
        self.allocations.settle(now_ns, out);
    }

    pub fn end_thread(&mut self, tid: u32, out: &mut Vec<Record>) {
        self.markers.end_thread(tid, out);
        self.collectives.end_thread(tid);
    }

    pub fn end(&mut self, out: &mut Vec<Record>) {
        self.markers.end(out);
        self.allocations.settle(u64::MAX, out);
        self.copies.end(out);
    }
}

/// A time in which calls were lost, until a later call has been taken.
#[derive(Default)]
pub struct LossWindow(Option<Span>);

impl LossWindow {
    fn add(&mut self, span: Span) {
        self.0 = Some(span.join(self.0));
    }

    /// Whether a call may have been lost between the last one and this one.
    fn precedes(&mut self, time_ns: u64) -> bool {
        let has_begun = self.0.is_some_and(|span| span.start_ns <= time_ns);
        self.0.take_if(|span| span.end_ns < time_ns);
        has_begun
    }
}

fn loss_at(owner: Owner, time_ns: u64, loss: Loss) -> Record {
    Record::Loss(Loss { owner: Some(owner), start_ns: Some(time_ns), ..loss })
}

/// An argument that is a size, an address or a handle.
fn number(call: &Call, index: impl Into<Option<usize>>) -> Option<u64> {
    word(call.args.get(index.into()?)?)
}

fn word(value: &Value) -> Option<u64> {
    match *value {
        Value::Unsigned(number) => Some(number),
        Value::Signed(number) => number.try_into().ok(),
        Value::Address(address) => Some(address.0),
        _ => None,
    }
}
