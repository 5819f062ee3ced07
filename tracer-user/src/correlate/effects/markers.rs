//! Pairs the two ends of roctx ranges.
//!
//! Each mark, push and start that is seen emits one record, and each that is lost is counted. A
//! range whose end is not known for certain is `entry-only`, and that end then emits nothing.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use hsatrace_trace::{
    Address, Call, Loss, Marker, MarkerType, Name, Owner, Record, State, Thread, Value,
};

use super::{LossKind, LossWindow, Span, number};
use crate::{
    catalog,
    correlate::{Entered, MILLISECOND},
};

pub const MAX_DEPTH: usize = 512;
pub const MAX_STARTED: usize = 8192;
const ANNOUNCE_EVERY_NS: u64 = 20 * MILLISECOND;

struct Open {
    marker: Marker,
    is_announced: bool,
}

impl Open {
    fn close(self, state: State, end_ns: Option<u64>) -> Record {
        Record::Marker(Marker { state, end_ns, ..self.marker })
    }

    fn abandon(self) -> Record {
        self.close(State::EntryOnly, None)
    }
}

#[derive(Default)]
struct Pushed {
    /// Outermost first.
    ranges: VecDeque<Open>,
    /// How many more lie below those.
    evicted: u64,
}

/// Each of the two libraries has its own stacks and ids, so keys say whether it is the SDK's.
#[derive(Default)]
pub struct Markers {
    owner: Owner,
    last_id: u64,
    pushed: BTreeMap<(u32, bool), Pushed>,
    started: BTreeMap<(u64, bool), Open>,
    /// When pushes and pops were lost.
    lost: LossWindow,
    /// From these times, an end with no beginning need not be of a range from before the trace.
    pops_unsure_ns: Option<u64>,
    stops_unsure_ns: Option<u64>,
    /// A range that was started before this may have been stopped unseen.
    stop_lost_ns: u64,
    evicted: u64,
    announced_ns: u64,
}

impl Markers {
    pub fn new(owner: Owner) -> Self {
        Self { owner, ..Self::default() }
    }

    pub fn note_lost(&mut self, what: catalog::Marker, span: Span) {
        let earliest =
            |known: Option<u64>| Some(known.map_or(span.start_ns, |ns| ns.min(span.start_ns)));
        match what {
            catalog::Marker::Push | catalog::Marker::Pop => {
                self.lost.add(span);
                self.pops_unsure_ns = earliest(self.pops_unsure_ns);
            }
            catalog::Marker::Start => self.stops_unsure_ns = earliest(self.stops_unsure_ns),
            catalog::Marker::Stop => self.stop_lost_ns = self.stop_lost_ns.max(span.end_ns),
            _ => {}
        }
    }

    pub fn called(
        &mut self,
        what: catalog::Marker,
        entered: &Entered,
        call: &Call,
        out: &mut Vec<Record>,
    ) {
        use catalog::Marker::*;
        let (owner, tid, time_ns) = (self.owner, call.tid, call.start_ns);
        let library = entered.function.is_sdk_roctx;
        let text = match call.args.first() {
            Some(Value::Text(text)) => Some(text.clone()),
            _ => (entered.input == [0]).then(Arc::default),
        };
        if matches!(what, Push | Pop) && self.lost.precedes(time_ns) {
            let stacks = std::mem::take(&mut self.pushed).into_values();
            out.extend(stacks.flat_map(|stack| stack.ranges).map(Open::abandon));
        }
        let name = |what: &str, handle: Option<u64>| {
            let (handle, name) = (Address(handle?), text.as_deref()?.clone());
            Some(Record::Name(Name { owner, what: what.into(), handle, name }))
        };
        match what {
            Mark => {
                let mark = self.open(MarkerType::Mark, call, text);
                out.push(mark.close(State::Complete, Some(time_ns)));
            }
            Push => {
                let range = self.open(MarkerType::ThreadRange, call, text);
                let stack = self.pushed.entry((tid, library)).or_default();
                if stack.ranges.len() == MAX_DEPTH {
                    out.extend(stack.ranges.pop_front().map(Open::abandon));
                    stack.evicted += 1;
                    self.evicted += 1;
                }
                stack.ranges.push_back(range);
            }
            Pop => {
                let stack = self.pushed.entry((tid, library)).or_default();
                if let Some(range) = stack.ranges.pop_back() {
                    out.push(range.close(State::Complete, Some(time_ns)));
                } else if stack.evicted > 0 {
                    stack.evicted -= 1;
                } else if self.pops_unsure_ns.is_none_or(|ns| time_ns < ns) {
                    out.push(self.end_only(MarkerType::ThreadRange, call));
                }
            }
            Start => {
                let range = self.open(MarkerType::ProcessRange, call, text);
                let Some(id) = call.result else {
                    self.stops_unsure_ns.get_or_insert(time_ns);
                    return out.push(range.abandon());
                };
                out.extend(self.started.insert((id as u64, library), range).map(Open::abandon));
                if self.started.len() > MAX_STARTED {
                    out.extend(self.started.pop_first().map(|(_, range)| range.abandon()));
                    self.stops_unsure_ns.get_or_insert(time_ns);
                    self.evicted += 1;
                }
            }
            Stop => match number(call, 0).and_then(|id| self.started.remove(&(id, library))) {
                Some(range) => out.push(range.close(State::Complete, Some(time_ns))),
                None if self.stops_unsure_ns.is_some_and(|ns| ns <= time_ns) => {}
                None => out.push(self.end_only(MarkerType::ProcessRange, call)),
            },
            NameThread => {
                let thread = |name: &String| Thread { owner, tid, name: Some(name.clone()) };
                out.extend(text.as_deref().map(thread).map(Record::Thread))
            }
            NameStream => out.extend(name("hip-stream", number(call, 1))),
            NameDevice => out.extend(name("hip-device", number(call, 1))),
            NameAgent => out.extend(name("hsa-agent", number(call, 1))),
            Pause | Resume => {}
        }
    }

    fn open(&mut self, marker_type: MarkerType, call: &Call, text: Option<Arc<String>>) -> Open {
        self.last_id += 1;
        let marker = Marker {
            owner: self.owner,
            tid: call.tid,
            marker: self.last_id,
            marker_type,
            text,
            start_ns: Some(call.start_ns),
            end_ns: None,
            state: State::Unfinished,
        };
        Open { marker, is_announced: false }
    }

    fn end_only(&mut self, marker_type: MarkerType, call: &Call) -> Record {
        let mut range = self.open(marker_type, call, None);
        range.marker.start_ns = None;
        range.close(State::EndOnly, Some(call.start_ns))
    }

    /// Emits `begun` for the ranges that began before `began_ns`.
    pub fn announce(&mut self, began_ns: u64, out: &mut Vec<Record>) {
        if began_ns < self.announced_ns + ANNOUNCE_EVERY_NS {
            return;
        }
        self.announced_ns = began_ns;
        let pushed = self.pushed.values_mut().flat_map(|stack| &mut stack.ranges);
        for range in pushed.chain(self.started.values_mut()) {
            if !range.is_announced && range.marker.start_ns < Some(began_ns) {
                range.is_announced = true;
                out.push(Record::Begun(Box::new(Record::Marker(range.marker.clone()))));
            }
        }
        self.report_evicted(out);
    }

    fn report_evicted(&mut self, out: &mut Vec<Record>) {
        let count @ 1.. = std::mem::take(&mut self.evicted) else { return };
        let cause = "too many ranges were open at once, so the oldest are entry-only";
        let loss = LossKind::MarkerEnd.because(cause);
        out.push(Record::Loss(Loss { owner: Some(self.owner), count: Some(count), ..loss }));
    }

    pub fn end_thread(&mut self, tid: u32, out: &mut Vec<Record>) {
        let state = if self.lost.0.is_some() { State::EntryOnly } else { State::Unfinished };
        let stacks = [false, true].map(|library| self.pushed.remove(&(tid, library)));
        let ranges = stacks.into_iter().flatten().flat_map(|stack| stack.ranges);
        out.extend(ranges.map(|range| range.close(state, None)));
    }

    pub fn end(&mut self, out: &mut Vec<Record>) {
        while let Some(&(tid, _)) = self.pushed.keys().next() {
            self.end_thread(tid, out);
        }
        out.extend(std::mem::take(&mut self.started).into_values().map(|range| {
            let may_have_ended = range.marker.start_ns < Some(self.stop_lost_ns);
            range.close(if may_have_ended { State::EntryOnly } else { State::Unfinished }, None)
        }));
        self.report_evicted(out);
    }
}
