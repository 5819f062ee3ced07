//! Faults, deaths and failed allocations, in traces that a software GPU cannot be made to give.

use std::sync::Arc;

use hsatrace_analysis::{Analysis, Selection, report::Report};
use hsatrace_trace::*;
use serde_json::{Value as Json, json};

const MS: u64 = 1_000_000;
const MIB: u64 = 1 << 20;
const START_NS: u64 = 1000 * MS;
const BASE: u64 = 1 << 40;

fn owner(pid: u32) -> Owner {
    Owner { pid, process: pid }
}

fn findings(records: impl IntoIterator<Item = Record>) -> Vec<Json> {
    findings_from(None, records)
}

fn findings_from(from_ns: Option<u64>, records: impl IntoIterator<Item = Record>) -> Vec<Json> {
    let mut analysis = Analysis::new(Selection { from_ns, to_ns: None });
    analysis.push(&Record::Session(Session { start_ns: START_NS, ..Session::default() }.into()));
    records.into_iter().for_each(|record| analysis.push(&record));
    analysis.push(&Record::End(End { time_ns: START_NS + 9000 * MS, ..End::default() }));
    Report::new([analysis.finish().expect("an analysis")])
        .findings
        .iter()
        .map(|it| json!(it))
        .collect()
}

/// At `BASE` and some MiB. With no size, it is a free.
fn memory(time_ns: u64, at: u64, mib: Option<u64>) -> Record {
    let op = if mib.is_some() { MemoryOp::Allocate } else { MemoryOp::Free };
    let (address, bytes) = (Some(Address(BASE + at * MIB)), mib.map(|mib| mib * MIB));
    Record::Memory(Memory { owner: owner(1), time_ns, op, address, bytes, ..Memory::default() })
}

fn fault(time_ns: u64, at: u64) -> Record {
    let (gpu_id, address) = (Some(9), Address(BASE + at * MIB));
    Record::GpuFault(GpuFault { owner: owner(1), time_ns, gpu_id, address, access: None })
}

fn kernel(pid: u32, queue: u64, symbol: &str, end_ns: Option<u64>) -> Record {
    let (gpu_id, submit_ns) = (Some(9), Some(START_NS));
    let packet =
        Packet { owner: owner(pid), queue, gpu_id, submit_ns, end_ns, ..Packet::default() };
    let kernel = Kernel { symbol: symbol.into(), kernel: symbol.into(), ..Kernel::default() };
    Record::Dispatch(Dispatch { packet, kernel: Some(Arc::new(kernel)), ..Dispatch::default() })
}

fn death(pid: u32, time_ns: u64, running: &[&str]) -> Record {
    let look = |(queue, name): (u64, &&str)| LastLook {
        queue,
        gpu_id: Some(9),
        at_signal: true,
        pending: 1,
        head: HeadState::Kernel,
        symbol: Some(name.to_string()),
        kernel: Some(name.to_string()),
        ..LastLook::default()
    };
    let queues = (0..).zip(running).map(look).collect();
    Record::Death(
        Death { owner: owner(pid), time_ns, signal: 6, tid: Some(pid), queues, ..Death::default() }
            .into(),
    )
}

#[test]
fn what_lies_at_a_fault_is_judged_at_its_time() {
    let at = |ms| START_NS + ms * MS;
    let history = [
        // The flight recorder keeps this one from before its ring.
        memory(at(0) - 500 * MS, 0, Some(4)),
        memory(at(1), 20, Some(8)),
        memory(at(2), 20, None),
        memory(at(3), 16, Some(4)),
        memory(at(4), 40, Some(8)),
        memory(at(5), 60, None),
        // After the fault.
        memory(at(20), 40, None),
        memory(at(21), 80, Some(4)),
    ];
    for (page, place, buffer) in [
        (3, "live", Some(0)),
        (5, "past-end", Some(0)),
        (6, "nothing", None),
        (20, "past-end", Some(16)),
        (25, "freed", Some(20)),
        (41, "live", Some(40)),
        (60, "freed", Some(60)),
        (81, "nothing", None),
    ] {
        let found = findings(history.iter().cloned().chain([fault(at(10), page)]));
        let buffer = buffer.map(|mib: u64| Address(BASE + mib * MIB));
        let facts = &found[0]["fault"];
        let narrow =
            findings_from(Some(8 * MS), history.iter().cloned().chain([fault(at(10), page)]));
        assert_eq!(&narrow[0]["fault"], facts);
        assert_eq!(
            json!([facts["place"], facts["buffer"]]),
            json!([place, buffer]),
            "{}",
            found[0]
        );
    }
    assert!(findings([fault(at(10), 6)])[0]["fault"]["place"].is_null());
}

#[test]
fn a_fault_names_a_kernel_only_if_no_other_could_be_the_cause() {
    let time_ns = START_NS + 10 * MS;
    let symbol = |records: &[Record]| {
        let found = findings(records.iter().cloned().chain([fault(time_ns, 0)]));
        assert_eq!(found.iter().filter(|it| it["id"] != "idle-gaps").count(), 1, "{found:?}");
        found[0]["symbol"].as_str().map(String::from)
    };
    let (gemm, other) = (kernel(1, 0, "gemm", None), kernel(1, 1, "ncclKernel", None));
    assert_eq!(symbol(std::slice::from_ref(&gemm)).as_deref(), Some("gemm"));
    assert_eq!(symbol(&[gemm.clone(), death(1, time_ns, &["gemm"])]).as_deref(), Some("gemm"));
    assert_eq!(symbol(&[gemm.clone(), other.clone()]), None);
    assert_eq!(symbol(&[gemm.clone(), other, death(1, time_ns, &["gemm", "ncclKernel"])]), None);
    assert_eq!(symbol(&[gemm, kernel(1, 1, "later", Some(time_ns + 2000 * MS))]), None);
}

#[test]
fn the_first_to_die_comes_first_unless_the_file_is_anothers_incident() {
    let deaths = (1..=20)
        .rev()
        .map(|pid| death(pid, START_NS + u64::from(pid) * MS, &["ncclKernel", "gemm"]));
    let found = findings(deaths.clone());
    assert_eq!(json!([found[0]["pid"], found[0]["symbol"], found.len()]), json!([1, "gemm", 8]));
    assert!(found[7]["text"].as_str().unwrap().contains("12 more processes failed"));
    let stopped =
        Death { owner: owner(30), time_ns: START_NS, signal: 15, tid: Some(1), ..Death::default() };
    assert_eq!(
        findings([Record::Death(stopped.into())].into_iter().chain(deaths.clone()))[0]["pid"],
        1
    );
    let incident =
        Incident { owner: Some(owner(17)), cause: "crash".into(), ..Incident::default() };
    let found = findings([Record::Incident(incident.into())].into_iter().chain(deaths));
    assert_eq!(json!([found[0]["pid"], found[1]["pid"]]), json!([17, 1]));
}

#[test]
fn a_full_gpu_is_only_a_suspicion_and_none_for_a_process_that_was_stopped() {
    let gpu = Agent { gpu_id: Some(9), vram_bytes: Some(100 * MIB), ..Agent::default() };
    let ids = |mib: u64, code, signal: Option<i32>| {
        let holders = vec![Holder { pid: 1, name: None, bytes: mib * MIB }];
        let sample = VramSample { gpu_id: 9, time_ns: START_NS, bytes: mib * MIB, holders };
        let reason = if signal.is_some() { ExitReason::Signal } else { ExitReason::Exit };
        let exit = Exit { owner: owner(1), time_ns: START_NS + 4000 * MS, reason, code, signal };
        let work = kernel(1, 0, "gemm", Some(START_NS + MS));
        let found = findings([
            Record::Agent(gpu.clone().into()),
            Record::VramSample(sample),
            work,
            Record::Exit(exit),
        ]);
        Vec::from_iter(found.iter().map(|it| it["id"].as_str().unwrap().to_owned()))
    };
    assert_eq!(ids(97, Some(1), None), ["out-of-memory"]);
    assert_eq!(ids(97, None, Some(6)), ["crash", "out-of-memory"]);
    assert_eq!(ids(97, None, Some(9)), ["crash", "out-of-memory"]);
    assert_eq!(ids(97, None, Some(15)), ["crash"]);
    assert!(ids(97, Some(0), None).is_empty() && ids(91, Some(1), None).is_empty());
}

#[test]
fn the_gpu_that_ran_out_is_named_only_if_the_process_uses_no_other() {
    let text = |mibs: &[u64]| {
        let sample = |(gpu_id, mib): (u32, &u64)| {
            let (bytes, time_ns) = (mib * MIB, START_NS);
            let holders = vec![Holder { pid: 1, name: None, bytes }];
            Record::VramSample(VramSample { gpu_id, time_ns, bytes, holders })
        };
        let function = Function {
            domain: Domain::Hip,
            name: "hipMalloc".into(),
            params: Vec::new(),
            returns_status: true,
        };
        let (function, start_ns) = (Arc::new(function), START_NS + MS);
        let call = Call { owner: owner(1), function, start_ns, result: Some(2), ..Call::default() };
        findings((7..).zip(mibs).map(sample).chain([Record::Call(call)]))[0]["text"].to_string()
    };
    assert!(text(&[20_000]).contains("ran out of memory on GPU 7 at"));
    assert!(text(&[100, 20_000]).contains("ran out of GPU memory, probably on GPU 8, at"));
    assert!(text(&[20_000, 5000]).contains("ran out of GPU memory at"));
}
