//! What calls did, beyond being made: markers, allocations, copies and collectives.

mod collectives;
mod copies;
mod markers;
mod memory;
mod pending;
#[cfg(test)]
mod tests;

use collectives::Collectives;
pub use collectives::Communicator;
use copies::Copies;
use hsatrace_trace::{Call, Loss, Owner, Record, State, Value};
use markers::Markers;
use memory::Allocations;

use super::Entered;
use crate::{
    catalog::Probed,
    catalog::{Marker, Role},
};

/// Whose memory something is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Host,
    /// With its `gpu_id`.
    Gpu(Option<u32>),
}

impl Place {
    fn gpu_id(self) -> Option<u32> {
        match self {
            Self::Host => None,
            Self::Gpu(gpu_id) => gpu_id,
        }
    }
}

/// A look at a copy's signal. The time is taken afterwards.
#[derive(Clone, Copy, Debug)]
pub struct CopySignal {
    pub value: i64,
    /// The copy engine's, in GPU ticks.
    pub stamps: [u64; 2],
    pub time_ns: u64,
}

/// Reads what the runtime's handles stand for.
pub trait Handles: Send {
    fn agent(&mut self, handle: u64) -> Option<Place>;
    fn pool(&mut self, handle: u64) -> Option<Place>;
    fn signal(&mut self, handle: u64) -> Option<CopySignal>;
}

#[derive(Default)]
pub struct Effects {
    owner: Owner,
    pub markers: Markers,
    pub allocations: Allocations,
    pub copies: Copies,
    pub collectives: Collectives,
    /// `None` if the process was gone before it could be opened.
    pub handles: Option<Box<dyn Handles>>,
    /// Calls are probed for their own records too, and then have no effects.
    pub wants_markers: bool,
    pub wants_memory: bool,
}

impl Effects {
    pub fn new(owner: Owner) -> Self {
        Self { owner, markers: Markers::new(owner), ..Self::default() }
    }

    #[inline]
    pub fn entered(&mut self, call: &Entered) {
        if self.wants_memory && matches!(call.function.spec.role, Role::Copy { .. }) {
            self.copies.entered(call);
        }
    }

    /// Takes a call that is over. `around` are those that it was inside, outermost first.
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
                    self.report_if_unseen("memory", call, out);
                }
                self.allocations.called(role, call, is_nested, &mut self.handles, out);
            }
            Role::Copy { .. } if self.wants_memory => {
                self.report_if_unseen("copy", call, out);
                self.copies.called(
                    entered,
                    call,
                    around,
                    &self.allocations,
                    &mut self.handles,
                    out,
                );
            }
            Role::Synchronize { .. } | Role::BeginCapture { .. } | Role::EndCapture { .. } => {
                self.copies.witness(role, call);
            }
            _ => self.collectives.called(entered, call),
        }
    }

    fn report_if_unseen(&self, what: &str, call: &Call, out: &mut Vec<Record>) {
        if call.state == State::EntryOnly {
            let cause = "the result of its call was not seen";
            out.push(loss(self.owner, what, None, Some(call.start_ns), cause));
        }
    }

    /// Calls of `function` were lost between these times. That is known before any later call is.
    /// Gives the kind of record that is lost with them, and how many.
    pub fn note_lost_calls(
        &mut self,
        function: &Probed,
        count: u64,
        span_ns: [u64; 2],
    ) -> Option<(&'static str, Option<u64>)> {
        match function.spec.role {
            Role::Marker(marker) => {
                self.markers.note_lost(marker, span_ns);
                let what = match marker {
                    Marker::Pause | Marker::Resume => return Some(("coverage", None)),
                    Marker::Mark | Marker::Push | Marker::Start => "marker",
                    Marker::Pop | Marker::Stop => "marker_end",
                    _ => "name",
                };
                self.wants_markers.then_some((what, Some(count)))
            }
            // These calls may have failed, or been inside others.
            Role::Allocate { .. } | Role::Free { .. } => {
                self.allocations.doubt.add(span_ns);
                self.wants_memory.then_some(("memory", None))
            }
            Role::Copy { .. } => {
                self.copies.note_lost(span_ns[1]);
                self.wants_memory.then_some(("copy", None))
            }
            role => {
                self.collectives.note_lost(role, span_ns);
                None
            }
        }
    }

    /// Any call up to this time may have gone unseen, since its probe was shed.
    pub fn note_gap(&mut self, until_ns: u64) {
        for marker in [Marker::Push, Marker::Start, Marker::Stop] {
            self.markers.note_lost(marker, [0, until_ns]);
        }
        self.allocations.doubt.add([0, until_ns]);
        self.copies.note_lost(until_ns);
        self.collectives.communicators_doubt.add([0, until_ns]);
        self.collectives.groups_doubt.add([0, until_ns]);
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
pub struct Doubt(Option<[u64; 2]>);

impl Doubt {
    fn add(&mut self, [first_ns, last_ns]: [u64; 2]) {
        let known = self.0.unwrap_or([first_ns, last_ns]);
        self.0 = Some([known[0].min(first_ns), known[1].max(last_ns)]);
    }

    /// Whether a call may have been lost between the last one and this one.
    fn precedes(&mut self, time_ns: u64) -> bool {
        let has_begun = self.0.is_some_and(|[first_ns, _]| first_ns <= time_ns);
        self.0.take_if(|[_, last_ns]| *last_ns < time_ns);
        has_begun
    }
}

fn loss(
    owner: Owner,
    what: &str,
    count: Option<u64>,
    start_ns: Option<u64>,
    cause: &str,
) -> Record {
    let (owner, what, cause) = (Some(owner), what.into(), cause.into());
    Record::Loss(Loss { owner, start_ns, what, count, cause, ..Loss::default() })
}

/// An argument that is a size, an address or a handle.
fn number(call: &Call, index: impl Into<Option<usize>>) -> Option<u64> {
    match *call.args.get(index.into()?)? {
        Value::Unsigned(number) => Some(number),
        Value::Signed(number) => number.try_into().ok(),
        Value::Address(address) => Some(address.0),
        _ => None,
    }
}
