//! What slice of time a record is drawn as. No format decides this for itself.

use std::borrow::Cow;

use hsatrace_analysis::UNNAMED;
use hsatrace_trace::{
    Barrier, Dispatch, Loss, MemoryCopy, Packet, Record, State, Timing, text::lost,
};

use crate::rocprofv3::{COPY_OPERATIONS, copy_operation};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Span {
    pub start_ns: u64,
    /// `None` for a call or a range that never ended.
    pub end_ns: Option<u64>,
}

impl Span {
    /// Never of negative length, and within the signed numbers that most readers use.
    pub fn between(start_ns: u64, end_ns: u64) -> Self {
        let end_ns = end_ns.min(i64::MAX as u64);
        Self { start_ns: start_ns.min(end_ns), end_ns: Some(end_ns) }
    }

    fn instant(time_ns: u64) -> Self {
        Self::between(time_ns, time_ns)
    }

    /// The end, for a format that must have one: what never ended has no length.
    pub fn closed_end_ns(self) -> u64 {
        self.end_ns.unwrap_or(self.start_ns)
    }

    pub fn length_ns(self) -> u64 {
        self.closed_end_ns() - self.start_ns
    }
}

/// The times of a packet or a copy.
#[derive(Clone, Copy)]
pub(super) struct Work {
    pub correlation: Option<u64>,
    pub submit_ns: Option<u64>,
    pub start_ns: Option<u64>,
    pub end_ns: Option<u64>,
    /// [`Timing::None`] also where the record lacks the times that its word promises.
    pub timing: Timing,
}

pub(super) fn packet(record: &Record) -> Option<&Packet> {
    match record {
        Record::Dispatch(Dispatch { packet, .. }) | Record::Barrier(Barrier { packet, .. }) => {
            Some(packet)
        }
        _ => None,
    }
}

impl Work {
    pub fn of(record: &Record) -> Option<Self> {
        let (correlation, submit_ns, start_ns, end_ns, timing) = match (record, packet(record)) {
            (_, Some(p)) => (p.correlation, p.submit_ns, p.start_ns, p.end_ns, p.timing),
            (Record::Copy(c), _) => (c.correlation, c.submit_ns, c.start_ns, c.end_ns, c.timing),
            _ => return None,
        };
        let timing = match timing {
            Timing::Measured if start_ns.is_some() && start_ns <= end_ns => timing,
            Timing::Bounded if end_ns.is_some() => timing,
            _ => Timing::None,
        };
        Some(Self { correlation, submit_ns, start_ns, end_ns, timing })
    }

    /// Its stamps, or the window in which it ran. It must have an end.
    pub fn window(&self) -> Span {
        let submit_ns = self.submit_ns.filter(|_| self.timing == Timing::Bounded);
        let end_ns = self.end_ns.unwrap_or(0);
        Span::between(self.start_ns.max(submit_ns).unwrap_or(end_ns), end_ns)
    }

    pub fn timing_word(&self) -> &'static str {
        match self.timing {
            Timing::Measured => "measured",
            Timing::Bounded => "bounded",
            Timing::None => "none",
        }
    }
}

/// Gives the records of one trace their spans, in the order that the trace has them. That of
/// bounded work is its window.
#[derive(Default)]
pub(super) struct Placer {
    /// The latest time seen, which places what has no time of its own.
    pub now_ns: u64,
}

impl Placer {
    /// `None` for a record that is no event.
    pub fn place(&mut self, record: &Record) -> Option<Span> {
        let span = match record {
            Record::Call(call) => self.host_span(Some(call.start_ns), call.end_ns, call.state),
            Record::Marker(marker) => self.host_span(marker.start_ns, marker.end_ns, marker.state),
            Record::QueueSample(sample) => Span::between(sample.start_ns, sample.end_ns),
            Record::ThreadSample(sample) => Span::between(sample.start_ns, sample.end_ns),
            Record::IdleSample(sample) => Span::between(sample.start_ns, sample.end_ns),
            Record::LaunchSample(sample) => Span::instant(sample.time_ns),
            Record::Memory(memory) => Span::instant(memory.time_ns),
            Record::Exit(exit) => Span::instant(exit.time_ns),
            Record::GpuEvent(event) => Span::instant(event.time_ns),
            Record::GpuSample(sample) => Span::instant(sample.time_ns),
            Record::VramSample(sample) => Span::instant(sample.time_ns),
            Record::GpuFault(fault) => Span::instant(fault.time_ns),
            Record::Death(death) => Span::instant(death.time_ns),
            Record::Incident(incident) => Span::instant(incident.time_ns),
            Record::Coverage(coverage) => Span::instant(coverage.time_ns),
            Record::Loss(Loss { start_ns, end_ns, .. }) => {
                let end_ns = end_ns.unwrap_or(self.now_ns.max(start_ns.unwrap_or(0)));
                Span::between(start_ns.unwrap_or(end_ns), end_ns)
            }
            _ => match Work::of(record)? {
                Work { timing: Timing::None, submit_ns, start_ns, .. } => {
                    Span::instant(submit_ns.or(start_ns).unwrap_or(self.now_ns))
                }
                work => work.window(),
            },
        };
        self.now_ns = self.now_ns.max(span.closed_end_ns());
        Some(span)
    }

    fn host_span(&self, start_ns: Option<u64>, end_ns: Option<u64>, state: State) -> Span {
        let start_ns = start_ns.or(end_ns).unwrap_or(self.now_ns);
        let span = Span::between(start_ns, end_ns.unwrap_or(start_ns));
        Span { end_ns: span.end_ns.filter(|_| state != State::Unfinished), ..span }
    }
}

/// Why a record's span is not a measurement, in the trace's own word, if it is not.
pub(super) fn doubt(record: &Record) -> Option<&'static str> {
    let state = match record {
        Record::Call(call) => call.state,
        Record::Marker(marker) => marker.state,
        _ => {
            let work = Work::of(record).filter(|work| work.timing != Timing::Measured);
            return work.map(|work| work.timing_word());
        }
    };
    match state {
        State::Complete => None,
        State::Unfinished => Some("unfinished"),
        State::EndOnly => Some("end-only"),
        _ => Some("entry-only"),
    }
}

pub(super) struct Slice {
    pub span: Span,
    pub record: Record,
}

impl Slice {
    pub fn name(&self) -> Cow<'_, str> {
        match &self.record {
            Record::Call(call) => call.function.name.as_str().into(),
            Record::Marker(marker) => {
                marker.text.as_ref().map_or("(unknown text)", |text| text.as_str()).into()
            }
            Record::Dispatch(dispatch) => {
                dispatch.kernel.as_ref().map_or(UNNAMED, |kernel| &kernel.kernel).into()
            }
            Record::Copy(MemoryCopy { direction, .. }) => {
                COPY_OPERATIONS[copy_operation(*direction)].0.into()
            }
            Record::Barrier(_) => "barrier".into(),
            Record::Exit(_) => "exit".into(),
            Record::GpuEvent(event) => format!("GPU {}", event.event).into(),
            Record::Coverage(coverage) => {
                let state = if coverage.covered { "watched" } else { "not watched" };
                format!("{state} from here: {}", coverage.what).into()
            }
            Record::Loss(loss) => format!("lost: {}", lost(&loss.what, loss.count)).into(),
            _ => "".into(),
        }
    }

    /// The fields of a rare record, such as a loss, for a viewer to show.
    pub fn fields(&self) -> serde_json::Map<String, serde_json::Value> {
        match serde_json::to_value(&self.record) {
            Ok(serde_json::Value::Object(fields)) => fields,
            _ => serde_json::Map::new(),
        }
    }
}
