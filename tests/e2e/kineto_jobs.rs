//! Jobs as PyTorch's profiler would save them, whose ranks wait for each other in process groups.

use std::{fs, ops::Range};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Finished, finding_ids, hsatrace};

/// Times are in microseconds. The host launches each piece of work just before it can start.
#[derive(Clone, Default)]
struct Rank {
    events: Vec<Value>,
    now: u64,
}

impl Rank {
    fn call(&mut self, name: &str, length: u64) -> usize {
        let id = self.events.len() + 1;
        self.events
            .push(json!({"ph": "X", "cat": "cuda_runtime", "name": name, "pid": 7, "tid": 7,
            "ts": 1000 + self.now, "dur": length, "args": {"correlation": id}}));
        id
    }

    fn work(&mut self, category: &str, name: &str, length: u64, mut args: Value) {
        [args["device"], args["stream"]] = [json!(0), json!(0)];
        self.events.push(json!({"ph": "X", "cat": category, "name": name, "ts": 1002 + self.now, "dur": length, "args": args}));
        self.now += length;
    }

    fn kernel(&mut self, name: &str, length: u64, mut args: Value) {
        args["correlation"] = self.call("hipLaunchKernel", 1).into();
        self.work("kernel", name, length, args);
    }

    fn marker(&mut self, text: &str, length: u64) {
        self.events.push(json!({"ph": "X", "cat": "user_annotation", "name": text, "pid": 7, "tid": 7, "ts": 1000 + self.now, "dur": length}));
    }
}

fn all_reduce(ranks: &mut [Rank], members: &[usize], args: &Value) {
    let end = members.iter().map(|&it| ranks[it].now).max().unwrap_or(0) + 100;
    for &member in members {
        let length = end - ranks[member].now;
        ranks[member].kernel("ncclDevKernel_Generic", length, args.clone());
    }
}

fn group(name: impl ToString, count: u64, sequence: Option<u64>) -> Value {
    json!({"Collective name": "allreduce", "Process Group Name": name.to_string(), "In msg nelems": count, "dtype": "Float", "Seq": sequence})
}

fn report(ranks: &[Rank]) -> Value {
    let directory = TempDir::new().expect("a temporary directory");
    for (rank, Rank { events, .. }) in ranks.iter().enumerate() {
        let file = json!({"distributedInfo": {"rank": rank, "world_size": ranks.len()}, "traceEvents": events});
        fs::write(directory.path().join(format!("{rank}.json")), file.to_string()).expect("room");
    }
    Finished::run(hsatrace("report --format json").arg(directory.path())).code(0).json()
}

fn stragglers(report: &Value) -> Vec<&Value> {
    let findings = report["findings"].as_array().into_iter().flatten();
    findings.filter(|it| it["id"] == "straggler").map(|it| &it["rank"]).collect()
}

#[test]
fn ranks_that_are_late_only_because_they_waited_are_no_stragglers() {
    let mut ranks = vec![Rank::default(); 8];
    for _ in 0..12 {
        for _ in 0..4 {
            (0..8).for_each(|it| {
                ranks[it].kernel("gemm", if it == 5 { 3000 } else { 2000 }, json!({}))
            });
            all_reduce(&mut ranks, &[0, 1, 2, 3], &group("tensor 0", 1, None));
            all_reduce(&mut ranks, &[4, 5, 6, 7], &group("tensor 1", 1, None));
        }
        (0..4).for_each(|it| all_reduce(&mut ranks, &[it, it + 4], &group(it, 1, None)));
    }
    assert_eq!(stragglers(&report(&ranks)), [5]);
    // Older releases of PyTorch do not name the groups.
    let kernels = ranks.iter_mut().flat_map(|rank| &mut rank.events);
    kernels.for_each(|event| event["args"]["Collective name"] = Value::Null);
    assert_eq!(stragglers(&report(&ranks)), [5]);
}

#[test]
fn two_groups_that_the_trace_does_not_name_are_not_each_others_stragglers() {
    let mut ranks = vec![Rank::default(); 4];
    for _ in 0..40 {
        for (rank, (compute, wait)) in
            ranks.iter_mut().zip([(2500, 100), (2500, 100), (2000, 600), (2000, 600)])
        {
            rank.kernel("gemm", compute, json!({}));
            rank.kernel("ncclDevKernel_Generic", wait, json!({}));
        }
    }
    assert_eq!(stragglers(&report(&ranks)), [&Value::Null; 0]);
}

#[test]
fn ranks_that_were_profiled_in_different_steps_have_no_mismatch() {
    for is_numbered in [true, false] {
        let profiled = |steps: Range<u64>| {
            let mut ranks = [Rank { now: steps.start * 2100, ..Rank::default() }];
            for step in steps {
                ranks[0].kernel("gemm", 2000, json!({}));
                all_reduce(&mut ranks, &[0], &group(0, 1000 + step, is_numbered.then_some(step)));
            }
            ranks[0].clone()
        };
        assert_eq!(finding_ids(&report(&[profiled(0..10), profiled(20..30)])), [""; 0]);
    }
}

#[test]
fn a_marker_that_only_sounds_like_a_step_does_not_outrank_the_kernels() {
    for (text, is_in) in [
        ("prepare_first_batch", (|step| step == 0) as fn(u64) -> bool),
        ("warmup_step", |step| step < 3),
        ("eval_step", |step| step % 10 == 0),
        ("step", |step| step == 0),
    ] {
        let mut rank = Rank::default();
        for step in 0..40 {
            if is_in(step) {
                rank.marker(text, 500);
            }
            ["embed", "gemm"].iter().for_each(|name| rank.kernel(name, 1000, json!({})));
        }
        assert_eq!(report(&[rank])["steps"]["count"], 40, "{text}");
    }
}

#[test]
fn a_gap_around_a_copy_or_inside_a_graph_goes_to_its_cause() {
    let copy = |rank: &mut Rank, call: &str, length| {
        let args = json!({"correlation": rank.call(call, length)});
        rank.now += 20_000;
        rank.work("gpu_memcpy", "Memcpy HtoD", 10, args);
        rank.kernel("gemm", 5000, json!({}));
    };
    let graph = |rank: &mut Rank| {
        let args = json!({"correlation": rank.call("hipGraphLaunch", 1)});
        for node in 0..40 {
            rank.work("kernel", &format!("node {node}"), 10, args.clone());
            rank.now += 30;
        }
    };
    let has = |step: &dyn Fn(&mut Rank), id: &str, advice: &str| {
        let mut rank = Rank::default();
        (0..10).for_each(|_| step(&mut rank));
        let report = report(&[rank]);
        let mut findings =
            report["findings"].as_array().unwrap().iter().filter(|it| it["id"] != "copy-in-loop");
        let first = findings.next().map(|it| (it["id"] == id, it.to_string().contains(advice)));
        assert_eq!((first, findings.count()), (Some((true, true)), 0), "{:#}", report["findings"]);
    };
    has(&|rank| copy(rank, "hipMemcpy", 20_010), "idle-gaps", "in hipMemcpy");
    has(&|rank| copy(rank, "hipMemcpyAsync", 1), "delayed-start", "a copy waited 20.0 ms");
    has(&graph, "delayed-start", "fuse the kernels");
}
