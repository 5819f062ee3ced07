//! "Which collectives does this job run, and how fast?", asked of four ranks that are set up already.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde_json::{Value, json};

use crate::support::{
    Fields, Machine, Recording, Records, Trace, Workload, calls, dispatches, hsatrace,
};

/// What RCCL needs to run on the software GPU, and to stay on loopback.
pub const REAL_RCCL: &str = "LD_LIBRARY_PATH=/usr/lib/x86_64-linux-gnu NCCL_P2P_DISABLE=1 \
    NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0 HSA_NO_SCRATCH_RECLAIM=1";
const KERNEL: &str = "ncclDevKernel";

#[test]
fn collectives_are_whole_and_lead_to_their_kernels() {
    check_four_ranks("", "/target/softgpu/librccl.so");
}

#[test]
#[ignore = "needs the real RCCL"]
fn on_the_real_rccl_collectives_are_whole_and_lead_to_their_kernels() {
    check_four_ranks(REAL_RCCL, "/usr/lib/x86_64-linux-gnu/librccl.so");
}

fn check_four_ranks(environment: &str, library: &str) {
    let machine = Machine::boot_alone(&format!("--gpus 4 --kernel {KERNEL}=20000"));
    let line = "hip-collectives --count 12 --id-file id --log-calls";
    let start =
        |rank| Workload::spawn(machine.command(&format!("env {environment} RANK={rank} {line}")));
    let mut ranks = [0, 1, 2, 3].map(start);
    ranks.iter().for_each(|rank| rank.until_logged("ready", 1));
    let pids = ranks.each_ref().map(|rank| rank.pid().to_string()).join(",");
    let recording = Recording::start(hsatrace(""), &format!("-p {pids}"));
    ranks.iter_mut().for_each(|rank| rank.release());
    ranks.iter().for_each(|rank| rank.until_logged("done", 1));
    let (trace, truth) = (recording.stop(), machine.truth());
    let log = Records::parse(&ranks.each_ref().map(|rank| rank.stdout()).concat());

    assert!(trace.of("process").all(|process| process["libraries"].to_string().contains(library)));
    assert!(!trace.tracer.stderr.contains("doctor"), "{}", trace.tracer.stderr);
    trace.assert_lossless();
    assert!(
        calls(&trace, &log, "rccl").exact().iter().all(|(call, _)| call["state"] == "complete")
    );
    let mut ran = BTreeMap::<_, Rate>::new();
    let mut identities = BTreeSet::new();
    for rank in &ranks {
        let pairs = check_rank(&trace, &truth, &rank.log(), &mut ran);
        let identity =
            |(call, real): (&Value, Value)| (call["args"].number("comm_id"), real.number("group"));
        identities.extend(pairs.into_iter().map(identity));
    }
    // All four ranks, and four pairs.
    let ids: BTreeSet<_> = identities.iter().map(|(id, _)| id).collect();
    assert_eq!((identities.len(), ids.len()), (5, 5), "{identities:x?}");

    let report = trace.view("report --format json").json();
    let rows = report["collectives"].as_array().unwrap();
    for ((name, size), real) in ran {
        let row = rows.iter().find(|row| row["name"] == name && row["world_size"] == size).unwrap();
        let is_near = |field, real: f64| (row[field].as_f64().unwrap() / real - 1.0).abs() < 0.1;
        assert!(is_near("time_ns", real.ns), "{row}, not {} ns", real.ns);
        // The sizes of this one are in arrays, which are not read.
        match name.as_str() {
            "ncclAllToAllv" => assert!(row["bytes_per_s"].is_null(), "{row}"),
            _ => assert!(is_near("bytes_per_s", real.bytes / real.ns * 1e9), "{row}"),
        }
    }
}

#[derive(Default)]
struct Rate {
    bytes: f64,
    ns: f64,
}

/// Pairs one rank's collectives with its log, and adds what their kernels did to `ran`.
fn check_rank<'a>(
    trace: &'a Trace,
    truth: &Records,
    log: &Records,
    ran: &mut BTreeMap<(String, u64), Rate>,
) -> Vec<(&'a Value, Value)> {
    let pid = &log.one("ready")["pid"];
    let own = || trace.of("call").filter(|call| call["pid"] == *pid);
    let calls: HashMap<_, _> = own().map(|call| (call.number("correlation"), call)).collect();
    let mut seen: Vec<_> =
        own().filter(|call| call["args"].get("comm_id").is_some() && call["result"] == 0).collect();
    seen.sort_by_key(|call| call.number("start_ns"));
    assert_eq!((seen.len(), log.of("collective").count()), (12 * 11, 12 * 11));

    let mut kernels = dispatches(trace, truth).exact();
    kernels.retain(|(seen, _)| seen["pid"] == *pid && seen["symbol"].to_string().contains(KERNEL));
    kernels.sort_by_key(|(_, packet)| packet.number("start_ns"));
    let mut kernels = kernels.into_iter();
    let mut row = None;
    for (call, real) in seen.iter().zip(log.of("collective")) {
        let (args, name) = (&call["args"], real.text("name"));
        let bytes = if name == "ncclAllToAllv" { &Value::Null } else { &real["bytes"] };
        assert_eq!(
            json!([
                call["name"],
                args.number("comm"),
                args["rank"],
                args["world_size"],
                args["bytes"]
            ]),
            json!([name, real["comm"], real["rank"], real["nranks"], bytes])
        );
        // A group has one kernel, which counts for its first operation.
        if name != "ncclRecv" {
            let (kernel, packet) = kernels.next().expect("a kernel");
            let launcher = calls[&calls[&kernel.number("correlation")].number("parent")];
            if real["grouped"] == true {
                assert_eq!(calls[&args.number("group")]["name"], "ncclGroupStart");
                assert_eq!(launcher["name"], "ncclGroupEnd");
                assert_eq!(launcher["args"]["group"], args["group"]);
            } else {
                assert_eq!((launcher, &args["group"]), (*call, &Value::Null));
            }
            let rate = ran.entry((name.into(), real.number("nranks"))).or_default();
            rate.ns += (packet.number("end_ns") - packet.number("start_ns")) as f64;
            row = Some((name.to_owned(), real.number("nranks")));
        }
        ran.get_mut(row.as_ref().unwrap()).unwrap().bytes += real.number("bytes") as f64;
    }
    assert_eq!(kernels.next(), None);
    seen.into_iter().zip(log.of("collective").cloned()).collect()
}
