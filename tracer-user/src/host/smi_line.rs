//! The text of one event of KFD's SMI stream.

use hsatrace_trace::{Address, GpuEvent};
use serde_json::{Value, json};

use Field::*;

/// A field of a line, with its name in [`GpuEvent::details`].
#[derive(Clone, Copy)]
enum Field {
    Time,
    Pid,
    Tid,
    Hex(&'static str),
    Decimal(&'static str),
    Page,
    Pages,
    /// A `gpu_id`, or 0 for the host.
    Node(&'static str),
    Trigger(&'static [&'static str]),
    /// Whether the field is this letter.
    Letter(&'static str, &'static str),
    /// The rest of the line.
    Text(&'static str),
}

const PAGE_BYTES: u64 = 4096;
const MIGRATED_BY: Field = Trigger(&["prefetch", "gpu-page-fault", "cpu-page-fault", "eviction"]);
const EVICTED_BY: Field =
    Trigger(&["svm", "userptr", "ttm", "suspend", "criu-checkpoint", "criu-restore"]);
const UNMAPPED_BY: Field = Trigger(&["mmu-notify", "mmu-notify-migrate", "unmap-from-cpu"]);

/// By id, from 1: the event, its phase if it has two, and its fields.
#[rustfmt::skip]
const FORMATS: [(&str, Option<&str>, &[Field]); 11] = [
    ("fault", None, &[Tid, Text("thread")]),
    ("throttle", None, &[Hex("mask"), Hex("count")]),
    ("reset", Some("start"), &[Hex("sequence"), Text("cause")]),
    ("reset", Some("end"), &[Hex("sequence"), Text("cause")]),
    ("migration", Some("start"), &[
        Time, Pid, Page, Pages, Node("from"), Node("to"), Hex("prefetch"), Hex("preferred"),
        MIGRATED_BY,
    ]),
    ("migration", Some("end"), &[
        Time, Pid, Page, Pages, Node("from"), Node("to"), MIGRATED_BY, Decimal("error"),
    ]),
    ("page-fault", Some("start"), &[Time, Pid, Page, Node("node"), Letter("write", "W")]),
    ("page-fault", Some("end"), &[Time, Pid, Page, Node("node"), Letter("migrated", "M")]),
    ("eviction", None, &[Time, Pid, Node("node"), EVICTED_BY]),
    ("restore", None, &[Time, Pid, Node("node"), Letter("rescheduled", "R")]),
    ("unmap", None, &[Time, Pid, Page, Pages, Node("node"), UNMAPPED_BY]),
];

/// An event, and the process or thread that it names. Kernels differ in their last fields, so any
/// may be missing. A line whose id is not among `ids` is the event `unknown`, and whatever is not
/// understood is kept as `line`.
pub fn parse(line: &str, ids: &[u8], gpu_id: u32, now_ns: u64) -> (Option<u32>, GpuEvent) {
    let line = line.trim_end();
    let mut rest = line;
    let id = u8::from_str_radix(token(&mut rest), 16).ok().filter(|id| ids.contains(id));
    let format = id.and_then(|id| FORMATS.get(usize::from(id).checked_sub(1)?));
    let &(name, phase, fields) = format.unwrap_or(&("unknown", None, &[]));
    let mut event = GpuEvent { gpu_id, time_ns: now_ns, event: name.into(), ..Default::default() };
    event.details.extend(phase.map(|phase| ("phase".to_owned(), phase.into())));
    let mut task = None;
    let read = fields.iter().try_for_each(|field| field.read(&mut rest, &mut task, &mut event));
    if format.is_none() || read.is_none() {
        event.details.insert("line".into(), line.into());
    }
    (task, event)
}

/// Takes the next field, from between the marks of `@1f(2) 0->9 0:0`.
fn token<'a>(rest: &mut &'a str) -> &'a str {
    let is_mark = |c| " @():>".contains(c);
    let text = rest.trim_start_matches(is_mark);
    let (token, after) = text.split_once(is_mark).unwrap_or((text, ""));
    *rest = after;
    token.trim_end_matches('-')
}

impl Field {
    fn read(self, rest: &mut &str, task: &mut Option<u32>, event: &mut GpuEvent) -> Option<()> {
        let text = if let Text(_) = self { std::mem::take(rest) } else { token(rest) };
        if text.is_empty() {
            return Some(());
        }
        let hex = || u64::from_str_radix(text, 16).ok();
        let (name, value): (&str, Value) = match self {
            Time => return text.parse().ok().map(|ns| event.time_ns = ns),
            Pid => {
                let pid = text.strip_prefix('-')?.parse().ok()?;
                *task = Some(pid).filter(|&pid| pid != 0);
                ("pid", pid.into())
            }
            Tid => {
                *task = u32::try_from(hex()?).ok().filter(|&tid| tid != 0);
                ("tid", json!(task))
            }
            Hex(name) => (name, hex()?.into()),
            Decimal(name) => (name, text.parse::<i64>().ok()?.into()),
            Page => ("address", json!(Address(hex()?.checked_mul(PAGE_BYTES)?))),
            Pages => ("bytes", hex()?.checked_mul(PAGE_BYTES)?.into()),
            Node(name) => (name, if hex()? == 0 { "host".into() } else { hex()?.into() }),
            Trigger(words) => {
                let number: usize = text.parse().ok()?;
                ("trigger", words.get(number).map_or(number.into(), |&word| word.into()))
            }
            Letter(name, letter) => (name, (text == letter).into()),
            Text(name) => (name, text.into()),
        };
        event.details.insert(name.into(), value);
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_of_the_driver_is_read() {
        let lines = json!({
            "1 4d2:a (b):c": [1234, "fault", 77, {"tid": 1234, "thread": "a (b):c"}],
            "2 10:1f": [null, "throttle", 77, {"mask": 16, "count": 31}],
            "3 a RAS error": [null, "reset", 77,
                {"phase": "start", "sequence": 10, "cause": "RAS error"}],
            "4 a": [null, "reset", 77, {"phase": "end", "sequence": 10}],
            "5 50 -12 @7f0(2) 0->5eb8 ffffffff:0 1": [12, "migration", 50,
                {"phase": "start", "pid": 12, "address": "0x7f0000", "bytes": 8192, "from": "host",
                "to": 24248, "prefetch": u32::MAX, "preferred": 0, "trigger": "gpu-page-fault"}],
            "6 50 -12 @7f0(2) 5eb8->0 9 -14 new": [12, "migration", 50,
                {"phase": "end", "pid": 12, "address": "0x7f0000", "bytes": 8192, "from": 24248,
                "to": "host", "trigger": 9, "error": -14}],
            "7 50 -12 @7f0(9) W": [12, "page-fault", 50,
                {"phase": "start", "pid": 12, "address": "0x7f0000", "node": 9, "write": true}],
            "8 50 -12 @7f0(9) U": [12, "page-fault", 50,
                {"phase": "end", "pid": 12, "address": "0x7f0000", "node": 9, "migrated": false}],
            "9 50 -12 9 1": [12, "eviction", 50, {"pid": 12, "node": 9, "trigger": "userptr"}],
            "a 50 -12 9": [12, "restore", 50, {"pid": 12, "node": 9}],
            "a 50 -12 9 R": [12, "restore", 50, {"pid": 12, "node": 9, "rescheduled": true}],
            "b 50 -12 @1(1) 9 2": [12, "unmap", 50,
                {"pid": 12, "address": "0x1000", "bytes": 4096, "node": 9,
                "trigger": "unmap-from-cpu"}],
            "9 soon": [null, "eviction", 77, {"line": "9 soon"}],
            "c 4d2 python": [null, "unknown", 77, {"line": "c 4d2 python"}],
        });
        let ids: Vec<u8> = (0..64).collect();
        for (line, expected) in lines.as_object().unwrap() {
            let (task, event) = parse(line, &ids, 9, 77);
            assert_eq!(json!([task, event.event, event.time_ns, event.details]), *expected);
        }
    }
}
