//! Pairs each record of a trace with the truth about it.

use std::collections::{BTreeMap, HashMap, VecDeque};

use serde_json::{Value, json};

use super::{Fields, Records, Trace};

/// What a trace has, against what happened while it watched.
#[must_use = "call `exact` or `none_wrong`"]
pub struct Pairing<'a> {
    /// A record of the trace, and its truth.
    pub pairs: Vec<(&'a Value, &'a Value)>,
    /// What happened, and is not in the trace.
    pub missing: Vec<&'a Value>,
    /// What is in the trace, and did not happen, or not like that, or not twice.
    pub wrong: Vec<&'a Value>,
}

impl<'a> Pairing<'a> {
    /// Requires that something happened, and that the trace has all of it and nothing else.
    #[track_caller]
    pub fn exact(self) -> Vec<(&'a Value, &'a Value)> {
        assert!(self.missing.is_empty() && !self.pairs.is_empty(), "{}", self.describe());
        self.none_wrong().pairs
    }

    /// Requires that whatever the trace has is right.
    #[track_caller]
    pub fn none_wrong(self) -> Self {
        assert!(self.wrong.is_empty(), "{}", self.describe());
        self
    }

    fn describe(&self) -> String {
        let some = |records: &[&Value]| -> String {
            records.iter().take(5).map(|record| format!("\n  {record}")).collect()
        };
        let (right, missing, wrong) = (self.pairs.len(), self.missing.len(), self.wrong.len());
        let (first_missing, first_wrong) = (some(&self.missing), some(&self.wrong));
        format!("{right} right\n{missing} missing:{first_missing}\n{wrong} wrong:{first_wrong}")
    }
}

/// Pairs each of `seen` with the first of `real` that has the same key and `fits` it.
fn pair<'a>(
    seen: impl Iterator<Item = (Value, &'a Value)>,
    real: impl Iterator<Item = (Value, &'a Value)>,
    fits: impl Fn(&Value, &Value) -> bool,
) -> Pairing<'a> {
    let mut waiting = BTreeMap::<String, VecDeque<&Value>>::new();
    for (key, truth) in real {
        waiting.entry(key.to_string()).or_default().push_back(truth);
    }
    let (mut pairs, mut wrong) = (Vec::new(), Vec::new());
    for (key, record) in seen {
        let alike = waiting.entry(key.to_string()).or_default();
        match alike.iter().position(|truth| fits(record, truth)).and_then(|at| alike.remove(at)) {
            Some(truth) => pairs.push((record, truth)),
            None => wrong.push(record),
        }
    }
    Pairing { pairs, missing: waiting.into_values().flatten().collect(), wrong }
}

/// Dispatches against the device's packets: place, GPU, symbol, shape and segment sizes.
pub fn dispatches<'a>(trace: &'a Trace, truth: &'a Records) -> Pairing<'a> {
    let seen = |d: &Value| {
        json!([d["symbol"], d["grid"], d["workgroup"], d["lds_bytes"], d["scratch_bytes"]])
    };
    let real = |p: &Value| {
        json!([p["kernel"], p["grid"], p["workgroup"], p["group_size"], p["private_size"]])
    };
    packets(trace, truth, "dispatch", seen, real)
}

/// Barriers against the device's packets: place, GPU, and the signals of an AND or an OR.
pub fn barriers<'a>(trace: &'a Trace, truth: &'a Records) -> Pairing<'a> {
    let mut pairing = packets(trace, truth, "barrier", |_| Value::Null, |_| Value::Null);
    pairing.pairs.retain(|&(barrier, packet)| {
        let Some(signals) = packet["deps"].as_array() else { return true };
        let signals = signals.iter().filter_map(Value::as_u64).filter(|&signal| signal != 0);
        let right = barrier["waits_on"] == signals.map(|s| format!("{s:#x}")).collect::<Value>();
        pairing.wrong.extend((!right).then_some(barrier));
        right
    });
    pairing
}

fn packets<'a>(
    trace: &'a Trace,
    truth: &'a Records,
    kind: &'static str,
    seen_body: impl Fn(&Value) -> Value,
    real_body: impl Fn(&Value) -> Value,
) -> Pairing<'a> {
    let queue = |record: &Value| (record.number("process"), record.number("queue"));
    let rings: HashMap<_, _> = trace.of("queue").map(|q| (queue(q), q.number("ring"))).collect();
    let seen = trace.of(kind).map(|p| {
        (json!([p["pid"], rings.get(&queue(p)), p["index"], p["gpu_id"], seen_body(p)]), p)
    });
    let real = truth.of("packet").filter(|p| p.text("type").starts_with(kind));
    let real =
        real.map(|p| (json!([p["pid"], p["ring"], p["index"], p["gpu_id"], real_body(p)]), p));
    // A ring's address may be reused, and then the packet from while we watched is meant.
    let (during, around): (Vec<_>, Vec<_>) =
        real.partition(|(_, p)| trace.watched.contains(&p.number("start_ns")));
    let mut pairing = pair(seen, during.into_iter().chain(around), |_, _| true);
    pairing.missing.retain(|p| trace.watched.contains(&p.number("start_ns")));
    pairing
}

/// For each dispatch that a workload logged: its record in the trace, and its line in the log.
pub fn senders<'a>(
    dispatches: &[(&'a Value, &'a Value)],
    log: &'a Records,
) -> Vec<(&'a Value, &'a Value)> {
    let tag = |record: &Value| (record.number("pid"), record.number("tag"));
    // Each launch of a graph repeats its tags.
    let mut sent = HashMap::<_, VecDeque<_>>::new();
    log.of("dispatch").for_each(|line| sent.entry(tag(line)).or_default().push_back(line));
    let mut sender = |packet| sent.get_mut(&tag(packet))?.pop_front();
    dispatches.iter().filter_map(|&(seen, packet)| Some((seen, sender(packet)?))).collect()
}

/// The calls of `domain` against those that a workload logged with `--log-calls`: thread, name,
/// result, and times that lie between the workload's own clock reads.
pub fn calls<'a>(trace: &'a Trace, log: &'a Records, domain: &str) -> Pairing<'a> {
    let key = |call: &'a Value| (json!([call["pid"], call["tid"], call["name"]]), call);
    let prefix = if domain == "rccl" { "nccl" } else { domain };
    let seen = trace.of("call").filter(|call| call["domain"] == domain);
    let real = log.of("call").filter(|call| call.text("name").starts_with(prefix));
    let mut pairing = pair(seen.map(key), real.map(key), |seen, real| {
        let (start, end) = (seen.number("start_ns"), seen["end_ns"].as_u64());
        let agree = real["result"].is_null() || end.is_none() || seen["result"] == real["result"];
        let times = [real.number("start_ns"), start, end.unwrap_or(start), real.number("ns")];
        agree && times.is_sorted()
    });
    pairing.missing.retain(|call| within(trace, call.number("start_ns"), call.number("ns")));
    pairing
}

/// Complete KFD calls against the device's ioctls: thread, name, result, and times that enclose
/// the device's own.
pub fn ioctls<'a>(trace: &'a Trace, truth: &'a Records) -> Pairing<'a> {
    pair_ioctls(trace, truth, encloses)
}

/// The same against the log of the program that made them, whose times enclose the trace's.
pub fn logged_ioctls<'a>(trace: &'a Trace, log: &'a Records) -> Pairing<'a> {
    pair_ioctls(trace, log, |seen, made| encloses(made, seen))
}

fn encloses(outer: &Value, inner: &Value) -> bool {
    let times = [(outer, "start_ns"), (inner, "start_ns"), (inner, "end_ns"), (outer, "end_ns")];
    times.map(|(record, field)| record.number(field)).is_sorted()
}

fn pair_ioctls<'a>(
    trace: &'a Trace,
    truth: &'a Records,
    fits: fn(&Value, &Value) -> bool,
) -> Pairing<'a> {
    let traced: Vec<_> = trace.of("process").map(|process| &process["pid"]).collect();
    let seen = trace.of("call").filter(|c| c["domain"] == "kfd" && c["state"] == "complete");
    let seen = seen.map(|c| (json!([c["pid"], c["tid"], c["name"], c["result"]]), c));
    let real = truth.of("ioctl").filter(|i| i["dev"] == "kfd" && traced.contains(&&i["pid"]));
    let name = |ioctl: &Value| format!("AMDKFD_IOC_{}", ioctl.text("name"));
    let real = real.map(|i| (json!([i["pid"], i["tid"], name(i), i["ret"]]), i));
    let mut pairing = pair(seen, real, fits);
    pairing.missing.retain(|i| within(trace, i.number("start_ns"), i.number("end_ns")));
    pairing
}

fn within(trace: &Trace, start_ns: u64, end_ns: u64) -> bool {
    trace.watched.contains(&start_ns) && trace.watched.contains(&end_ns)
}
