//! A small job with all that is hard to export, in the order that the collector writes it.

use std::sync::Arc;

use hsatrace_trace::*;
use serde_json::{Value as Json, json};

pub const START_NS: u64 = 1_000_000_000_000;
pub const GPU: u32 = 7001;

/// A time of the sample, which counts microseconds from its start.
pub fn at(us: u64) -> u64 {
    START_NS + 1000 * us
}

pub const PLAIN: &str = "void gemm<float, 2>(float*)";
pub const COLLECTIVE: &str = "ncclDevKernel_Generic";
pub const FORMULA: &str = "=cmd|' /C calc'!A0";

pub fn hostile() -> String {
    format!("a,\"b\" \\ \n\x1b[2J</script>'; --\u{fffd}é{}…", "x".repeat(2000))
}

/// Each dispatch of a process as it is to be drawn: name, start, length and timing.
pub fn drawn_dispatches() -> Vec<Json> {
    let drawn = [
        (PLAIN, 100, 110, "measured"),
        (&hostile(), 200, 100, "measured"),
        (FORMULA, 220, 30, "measured"),
        (PLAIN, 410, 54, "bounded"),
        (PLAIN, 464, 18, "bounded"),
        (COLLECTIVE, 482, 118, "bounded"),
        // Its queue was not sampled.
        ("[unnamed]", 620, 0, "none"),
        (PLAIN, 705, 0, "none"),
    ];
    drawn
        .map(|(name, start, length, timing)| json!([name, at(start), 1000 * length, timing]))
        .into()
}

/// Ranks 0 and 1 on one host, and rank 2, with the pid of rank 0, on a host that booted 1 s later.
pub fn job() -> [Vec<Record>; 2] {
    [trace("node-a", 0, &[(100, 0), (200, 1)]), trace("node-b", 1, &[(100, 2)])]
}

pub fn one_process() -> [Vec<Record>; 1] {
    [trace("node-a", 0, &[(100, 0)])]
}

fn record(fields: Json) -> Record {
    serde_json::from_value(fields).unwrap()
}

fn trace(host: &str, second: u32, processes: &[(u32, u32)]) -> Vec<Record> {
    let time = format!("2026-01-01T00:00:0{second}Z");
    let mut records = vec![
        record(json!({"kind": "session", "format_version": 1, "tool_version": "0.1.0",
            "id": format!("id-{second}"), "host": host, "boot_id": host, "options": {"hot": true},
            "start_ns": START_NS, "start_time": time})),
        record(json!({"kind": "clock", "time_ns": START_NS, "time": time})),
        record(json!({"kind": "agent", "node": 0, "type": "cpu", "properties": {}})),
        record(json!({"kind": "agent", "node": 2, "type": "gpu", "gpu_id": GPU, "name": "gfx942",
            "product": "MI300X", "compute_units": 304, "properties": {"hive_id": u64::MAX}})),
        record(
            json!({"kind": "gpu_sample", "gpu_id": GPU, "time_ns": at(5), "power_watts": 512.5}),
        ),
        record(json!({"kind": "gpu_event", "gpu_id": GPU, "time_ns": at(6), "event": "throttle",
            "details": {"why": "heat"}})),
    ];
    for (&(pid, rank), process) in processes.iter().zip(1..) {
        let owner = Owner { pid, process };
        records.extend(described(owner, rank).into_iter().chain(events(owner)));
    }
    records.push(Record::End(End { time_ns: at(1000), reason: "signal".into() }));
    records
}

fn owned(owner: Owner, mut fields: Json) -> Record {
    (fields["pid"], fields["process"]) = (owner.pid.into(), owner.process.into());
    record(fields)
}

fn described(owner: Owner, rank: u32) -> Vec<Record> {
    let tables = [
        json!({"kind": "process", "command": ["/bin/python3", hostile()], "rank": rank,
            "world_size": 3, "libraries": [{"path": "/lib/libamdhip64.so"}]}),
        json!({"kind": "thread", "tid": owner.pid, "name": "\"main\"\n"}),
        json!({"kind": "queue", "queue": 1, "gpu_id": GPU, "ring": "0x7000"}),
        json!({"kind": "code_object", "code_object": 0, "gpu_id": GPU, "uri": "memory://1"}),
        json!({"kind": "stack", "stack": 1, "frames": [{"offset": "0x10"}], "cut": false}),
        json!({"kind": "name", "what": "hip-stream", "handle": "0x1", "name": "loader"}),
    ];
    tables.map(|fields| owned(owner, fields)).into()
}

fn events(owner: Owner) -> Vec<Record> {
    let (tid, stream) = (owner.pid, Some(Address(0x7f00_0000_1000)));
    let names = [PLAIN, &hostile(), FORMULA, COLLECTIVE].map(String::from);
    let kernel = |(name, kernel_id): (String, u32)| {
        let (symbol, vgprs, code_object) = (name.clone(), Some(8), Some(0));
        Arc::new(Kernel {
            owner,
            kernel_id,
            symbol,
            kernel: name,
            vgprs,
            code_object,
            ..Kernel::default()
        })
    };
    let kernels: Vec<_> = names.into_iter().zip(0..).map(kernel).collect();
    let call = |name: &str, correlation, start, end: Option<u64>| Call {
        owner,
        tid,
        function: Arc::new(Function {
            domain: if name.starts_with("hip") { Domain::Hip } else { Domain::Hsa },
            name: name.into(),
            params: ["stream", "size", "name"].map(String::from).into(),
            returns_status: true,
        }),
        start_ns: at(start),
        end_ns: end.map(at),
        state: if end.is_some() { State::Complete } else { State::Unfinished },
        correlation,
        result: end.map(|_| 0),
        args: [
            Value::Address(Address(0xab0)),
            Value::Unknown,
            Value::Text(Arc::new("a\0\"".into())),
        ]
        .into_iter()
        .collect(),
        ..Call::default()
    };
    let packet = |index, correlation, submit: u64, timing, times: Option<(u64, u64)>| Packet {
        owner,
        tid: Some(tid),
        gpu_id: Some(GPU),
        queue: 1,
        index,
        stream,
        correlation: Some(correlation),
        submit_ns: Some(at(submit)),
        start_ns: times.map(|(start, _)| at(start)),
        end_ns: times.map(|(_, end)| at(end)),
        timing,
        ..Packet::default()
    };
    let dispatch = |kernel: Option<usize>, packet| {
        let kernel = kernel.map(|kernel| kernels[kernel].clone());
        let (grid, workgroup) = (Some([1024, 2, 1]), Some([256, 1, 1]));
        Record::Dispatch(Dispatch {
            packet,
            kernel,
            grid,
            workgroup,
            lds_bytes: Some(100),
            scratch_bytes: Some(0),
        })
    };
    let marker = |marker, marker_type, text: Option<&str>, start: Option<u64>, end: Option<u64>| {
        let state = match (start, end) {
            (None, _) => State::EndOnly,
            (_, None) => State::Unfinished,
            _ => State::Complete,
        };
        let (text, start_ns, end_ns) =
            (text.map(|t| Arc::new(t.into())), start.map(at), end.map(at));
        Record::Marker(Marker { owner, tid, marker, marker_type, text, start_ns, end_ns, state })
    };
    let sample = |start, end, index| {
        let (start_ns, end_ns) = (at(start), at(end));
        Record::QueueSample(QueueSample {
            owner,
            queue: 1,
            start_ns,
            end_ns,
            samples: 4,
            index,
            pending: 2,
        })
    };
    let (start_ns, end_ns) = (Some(at(620)), Some(at(640)));
    let polled = Packet {
        owner,
        queue: 2,
        source: Source::Poll,
        start_ns,
        end_ns,
        timing: Timing::Bounded,
        ..Packet::default()
    };
    use {
        MarkerType::*,
        Timing::{Bounded, Measured},
    };
    let mut events: Vec<_> = kernels.iter().cloned().map(Record::Kernel).collect();
    events.extend([
        marker(0, ThreadRange, None, None, Some(2)),
        Record::Call(Call {
            parent: Some(1),
            ..call("hsa_signal_store_screlease", 2, 11, Some(20))
        }),
        Record::Call(call("hipLaunchKernel", 1, 10, Some(20))),
        Record::Call(call("hipLaunchKernel", 3, 20, Some(30))),
        dispatch(Some(0), packet(0, 1, 15, Measured, Some((100, 210)))),
        dispatch(Some(1), packet(1, 3, 25, Measured, Some((200, 300)))),
        dispatch(Some(2), packet(2, 4, 35, Measured, Some((220, 250)))),
        Record::Call(call("hipLaunchKernel", 4, 30, Some(40))),
        marker(1, Mark, Some(FORMULA), Some(45), Some(45)),
        marker(2, ThreadRange, Some(&hostile()), Some(10), Some(50)),
        marker(3, ProcessRange, Some("42"), Some(25), Some(420)),
        owned(
            owner,
            json!({"kind": "loss", "start_ns": at(310), "end_ns": at(390),
            "what": "dispatch", "count": 12, "cause": "the ring was full"}),
        ),
        owned(
            owner,
            json!({"kind": "coverage", "time_ns": at(395), "what": "rccl",
            "covered": false, "cause": "too expensive"}),
        ),
        Record::Call(call("hipGraphLaunch", 5, 400, Some(430))),
        sample(100, 210, Some(0)),
        sample(410, 470, Some(15)),
        sample(470, 482, Some(16)),
        sample(482, 600, Some(17)),
        dispatch(Some(0), packet(15, 5, 410, Bounded, Some((410, 500)))),
        dispatch(Some(0), packet(16, 5, 410, Bounded, Some((410, 500)))),
        dispatch(Some(3), packet(17, 5, 410, Bounded, Some((410, 600)))),
        Record::Barrier(Barrier {
            packet: packet(18, 5, 410, Bounded, Some((410, 610))),
            waits_on: vec![Address(1), Address(2)],
        }),
        dispatch(None, polled),
        Record::Call(call("hipMemcpyAsync", 6, 650, Some(660))),
        owned(
            owner,
            json!({"kind": "copy", "tid": tid, "correlation": 6, "stream": stream,
            "bytes": 4096, "direction": "host-to-device", "dst_gpu_id": GPU, "start_ns": at(670),
            "end_ns": at(680), "timing": "measured"}),
        ),
        owned(
            owner,
            json!({"kind": "memory", "tid": tid, "time_ns": at(690), "op": "allocate",
            "space": "device", "address": "0xffff000", "bytes": 64, "gpu_id": GPU}),
        ),
        Record::Call(call("hipLaunchKernel", 7, 700, Some(710))),
        owned(owner, json!({"kind": "exit", "time_ns": at(900), "reason": "signal", "signal": 6})),
        dispatch(Some(0), packet(19, 7, 705, Timing::None, None)),
        Record::Call(call("hipDeviceSynchronize", 8, 800, None)),
        marker(4, ThreadRange, Some("open"), Some(790), None),
    ]);
    events
}
