//! One readable line for each event.

use std::{
    fmt::Write as _,
    io::{self, Write},
};

use hsatrace_analysis::{UNNAMED, failure, frames};
use hsatrace_trace::{
    Call, Frame, FrameKind, Marker, MarkerType, MemoryOp, Packet, Record, State, Timing, Value,
    gaps::CoverageKind,
    status_name,
    text::{self, duration, printable, word},
};

/// Times are shown as seconds since the session began.
#[derive(Default)]
pub struct Lines {
    start_ns: u64,
}

/// When, on which thread, and what.
type Line = (Option<u64>, Option<u32>, String);

impl Lines {
    pub fn write(&mut self, out: &mut impl Write, record: &Record) -> io::Result<()> {
        let line = match record {
            Record::Session(session) => {
                self.start_ns = session.start_ns;
                None
            }
            Record::Begun(so_far) => line(so_far, true),
            _ => line(record, false),
        };
        let Some((time_ns, tid, what)) = line else { return Ok(()) };
        let time = time_ns.map_or("-".into(), |ns| {
            format!("{:.6}", (ns as i64 - self.start_ns as i64) as f64 / 1e9)
        });
        let who = match (record.owner(), tid) {
            (Some(owner), Some(tid)) => format!("{}/{tid}", owner.pid),
            (Some(owner), None) => owner.pid.to_string(),
            (None, _) => "-".into(),
        };
        writeln!(out, "{time:>11} {who:<15} {}", printable(&what))
    }
}

fn line(record: &Record, is_running: bool) -> Option<Line> {
    let on_gpu = |packet: &Packet, what: String| {
        let gpu = packet.gpu_id.map_or("?".into(), |id| id.to_string());
        let timing = timing(packet.timing, packet.start_ns.zip(packet.end_ns), is_running);
        let what =
            format!("{what} gpu={gpu} queue={} index={}{timing}", packet.queue, packet.index);
        (packet.submit_ns.or(packet.start_ns), packet.tid, what)
    };
    Some(match record {
        Record::Call(call) => (Some(call.start_ns), Some(call.tid), call_text(call, is_running)),
        Record::Dispatch(dispatch) => {
            let name = dispatch.kernel.as_ref().map_or(UNNAMED, |kernel| &kernel.kernel);
            let [grid, workgroup] =
                [dispatch.grid, dispatch.workgroup].map(|size| size.map_or("?".into(), dimensions));
            on_gpu(&dispatch.packet, format!("dispatch {name} grid={grid} workgroup={workgroup}"))
        }
        Record::Barrier(barrier) => {
            let signals: Vec<_> = barrier.waits_on.iter().map(ToString::to_string).collect();
            on_gpu(&barrier.packet, format!("barrier waits_on=[{}]", signals.join(", ")))
        }
        Record::Marker(marker) => {
            (marker.start_ns.or(marker.end_ns), Some(marker.tid), marker_text(marker, is_running))
        }
        Record::Copy(copy) => {
            let timing = timing(copy.timing, copy.start_ns.zip(copy.end_ns), is_running);
            let gpus = [("from", copy.src_gpu_id), ("to", copy.dst_gpu_id)];
            let gpus: String =
                gpus.iter().filter_map(|&(end, id)| Some(format!(" {end} gpu={}", id?))).collect();
            let direction = copy.direction.map_or("in an unknown direction".into(), word);
            let what = format!("copy {} {direction}{gpus}{timing}", size(copy.bytes));
            (copy.submit_ns, copy.tid, what)
        }
        Record::Memory(memory) => {
            let verb = if memory.op == MemoryOp::Allocate { "allocate" } else { "free" };
            let mut what = format!("{verb} {}", size(memory.bytes));
            what.extend(memory.space.map(|space| format!(" of {} memory", word(space))));
            what.extend(memory.address.map(|address| format!(" at {address}")));
            what.extend(memory.gpu_id.map(|id| format!(" gpu={id}")));
            (Some(memory.time_ns), memory.tid, what)
        }
        Record::Name(name) => {
            (None, None, format!("{} {} is \"{}\"", name.what, name.handle, name.name))
        }
        Record::Stack(stack) => {
            let name = |frame: &Frame| match frame.kind {
                FrameKind::Python => frames::label(frame),
                _ => frame.function.clone().unwrap_or(frame.offset.to_string()),
            };
            let frames: Vec<_> = stack.frames.iter().map(name).collect();
            let cut = if stack.cut { " < (cut)" } else { "" };
            (None, None, format!("stack #{}: {}{cut}", stack.stack, frames.join(" < ")))
        }
        Record::Process(process) => (None, None, format!("+++ {} +++", process.command.join(" "))),
        Record::Exit(exit) => {
            let killed = exit.signal.map(|signal| format!("killed by signal {signal}"));
            let how = killed.or(exit.code.map(|code| format!("exited with {code}")));
            let how = how.unwrap_or_else(|| word(exit.reason));
            (Some(exit.time_ns), None, format!("+++ {how} +++"))
        }
        Record::GpuFault(fault) => {
            let access = fault.access.map_or("access".into(), word);
            let gpu = fault.gpu_id.map_or("?".into(), |id| id.to_string());
            (
                Some(fault.time_ns),
                None,
                format!("--- gpu={gpu} faulted on a {access} at {} ---", fault.address),
            )
        }
        Record::Death(death) => {
            let mut what = format!("--- {}", text::signal_name(death.signal));
            what.extend(failure::line(death).map(|it| format!(" in {}", frames::label(it))));
            let running = failure::running(death).map(|it| it.kernel.as_deref().unwrap_or(UNNAMED));
            what.extend(running.map(|kernel| format!(" while {kernel} ran")));
            (Some(death.time_ns), death.tid, what + " ---")
        }
        Record::GpuEvent(event) => {
            let details = serde_json::json!(event.details);
            let what = format!("--- {} on gpu={} {details} ---", event.event, event.gpu_id);
            (Some(event.time_ns), None, what)
        }
        Record::Coverage(coverage) if CoverageKind::of(coverage) != CoverageKind::GpuEvent => {
            let state = if coverage.covered { "watched" } else { "not watched" };
            let what = format!("--- {} is {state}: {} ---", coverage.what, coverage.cause);
            (Some(coverage.time_ns), None, what)
        }
        Record::Loss(loss) => {
            let lost = text::lost(&loss.what, loss.count);
            (loss.end_ns, None, format!("--- lost {lost}: {} ---", loss.cause))
        }
        _ => return None,
    })
}

fn call_text(call: &Call, is_running: bool) -> String {
    let known =
        call.function.params.iter().zip(&call.args).filter(|(_, value)| **value != Value::Unknown);
    let args: Vec<_> = known.map(|(name, value)| format!("{name}={}", value_text(value))).collect();
    let mut text = format!("{}({})", call.function.name, args.join(", "));
    if let Some(result) = call.result {
        let name =
            status_name(call.function.domain, result).filter(|_| call.function.returns_status);
        let _ = write!(text, " = {}", name.map_or(result.to_string(), String::from));
    }
    text += &ending(call.state, Some(call.start_ns).zip(call.end_ns), is_running);
    text.extend(call.stack.map(|stack| format!(" from stack #{stack}")));
    text
}

fn marker_text(marker: &Marker, is_running: bool) -> String {
    let text = marker
        .text
        .as_ref()
        .map_or("(begun before the trace)".into(), |text| format!("\"{text}\""));
    if marker.marker_type == MarkerType::Mark {
        return format!("mark {text}");
    }
    format!("range {text}{}", ending(marker.state, marker.start_ns.zip(marker.end_ns), is_running))
}

fn ending(state: State, span_ns: Option<(u64, u64)>, is_running: bool) -> String {
    match (state, span_ns) {
        _ if is_running => " <still running>".into(),
        (_, Some((start_ns, end_ns))) => {
            format!(" <{}>", duration(end_ns.saturating_sub(start_ns)))
        }
        (State::Unfinished, _) => " <unfinished>".into(),
        (State::EntryOnly, _) => " <exit not seen>".into(),
        _ => String::new(),
    }
}

fn timing(timing: Timing, span_ns: Option<(u64, u64)>, is_running: bool) -> String {
    match (timing, span_ns.map(|(start_ns, end_ns)| duration(end_ns - start_ns))) {
        (Timing::Measured, Some(time)) => format!(" <{time} measured>"),
        (Timing::Bounded, Some(time)) => format!(" <at most {time}>"),
        _ if is_running => " <still pending>".into(),
        _ => String::new(),
    }
}

fn value_text(value: &Value) -> String {
    match value {
        Value::Unsigned(number) => number.to_string(),
        Value::Signed(number) => number.to_string(),
        Value::Address(address) => address.to_string(),
        Value::Dim3(size) => dimensions(*size),
        Value::Text(text) => format!("\"{text}\""),
        _ => "?".into(),
    }
}

fn dimensions([x, y, z]: [u32; 3]) -> String {
    format!("{x}x{y}x{z}")
}

fn size(bytes: Option<u64>) -> String {
    bytes.map_or("an unknown amount".into(), text::bytes)
}
