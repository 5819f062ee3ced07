//! "What is this process asking of the HSA runtime?"

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::{Fields, Finished, Machine, Recording, Records, Trace, calls};

const LOAD: &str = "hsa-load --log-calls --threads 2 --queues 4 --count 300 --copy-every 100";

fn names<'a>(calls: impl IntoIterator<Item = &'a Value>) -> BTreeSet<&'a str> {
    calls.into_iter().map(|call| call.text("name")).collect()
}

/// The log without the functions that programs poll with.
fn without_hot(log: &Records) -> Records {
    let is_hot =
        |name: &str| ["_load_", "_store_", "_index_"].iter().any(|part| name.contains(part));
    let is_code = |name: &str| name.starts_with("hsa_executable");
    log.only(|line| line["name"].as_str().is_none_or(|name| is_code(name) || !is_hot(name)))
}

#[test]
fn every_call_of_the_program_and_none_of_the_runtimes_own() {
    let machine = Machine::boot("--gpus 2");
    let (trace, log) =
        Trace::of_rest(machine.start(&format!("{LOAD} --profile")), "--trace hsa --hot");
    let pairs = calls(&trace, &log, "hsa").exact();
    trace.assert_lossless();
    assert_eq!(trace.of("call").count(), pairs.len());
    let ids: BTreeSet<_> = trace.of("call").map(|call| call.number("correlation")).collect();
    assert_eq!(ids.len(), pairs.len());
    for (seen, made) in pairs {
        assert!(made["result"].is_null() || seen["state"] == "complete", "{seen}");
    }
}

#[test]
fn silent_stores_are_told_from_ordinary_ones() {
    let machine = Machine::boot("");
    let mut workload = machine.start("hsa-load --log-calls --silent");
    let trace = Trace::of_run(&mut workload, "--trace hsa,dispatch --hot");
    calls(&trace, &workload.finish(), "hsa").exact();
    let mut stores = names(trace.of("call"));
    stores.retain(|name| name.contains("store"));
    assert_eq!(
        stores,
        ["hsa_signal_silent_store_relaxed", "hsa_signal_silent_store_screlease"].into()
    );
}

#[test]
fn hot_functions_are_off_by_default() {
    let machine = Machine::boot("");
    let (trace, log) = Trace::of_rest(machine.start(LOAD), "");
    calls(&trace, &without_hot(&log), "hsa").exact();
}

#[test]
fn globs_select_functions_hot_or_not() {
    let machine = Machine::boot("");
    let (trace, log) =
        Trace::of_rest(machine.start(LOAD), "--calls hsa_signal_store_*,hsa_queue_destroy");
    let wanted = ["hsa_queue_destroy", "hsa_signal_store_relaxed", "hsa_signal_store_screlease"];
    assert_eq!(names(trace.of("call")), wanted.into());
    calls(&trace, &log.only(|line| wanted.iter().any(|&name| line["name"] == name)), "hsa").exact();
}

#[test]
fn trace_selects_the_kinds_of_record() {
    for list in ["dispatch", "hsa", "kfd"] {
        let machine = Machine::boot("");
        let (trace, _) = Trace::of_rest(machine.start("hsa-load"), &format!("--trace {list}"));
        let domains = trace.of("call").map(|call| call.text("domain"));
        let kinds = trace.iter().map(|record| record.text("kind"));
        let work = kinds.filter(|kind| ["dispatch", "memory", "copy", "gpu_sample"].contains(kind));
        assert_eq!(domains.chain(work).collect::<BTreeSet<_>>(), [list].into());
    }
}

#[test]
fn a_command_is_traced_from_hsa_init_with_arguments_and_nesting() {
    let machine = Machine::boot("--gpus 2");
    let recording =
        Recording::start(machine.hsatrace(""), &format!("--hot -- {LOAD} --queue-size 128"));
    let trace = recording.wait().succeeded();
    let log = trace.tracer.records();
    calls(&trace, &log, "hsa").exact();

    let named = |name: &'static str| trace.of("call").filter(move |call| call["name"] == name);
    let first = trace.of("call").min_by_key(|call| call.number("start_ns")).unwrap();
    assert_eq!(first["name"], "hsa_init");
    let queues =
        named("hsa_queue_create").map(|c| (c["args"].number("queue"), c["args"].number("size")));
    assert!(queues.eq(log.of("queue").map(|queue| (queue.number("hsa_queue"), 128))));
    let blocks = named("hsa_amd_memory_pool_allocate").map(|call| &call["args"]);
    let blocks = blocks.map(|args| (args.number("ptr"), args.number("size")));
    assert!(
        blocks.eq(log.of("memory").map(|block| (block.number("address"), block.number("bytes"))))
    );
    assert!(named("hsa_amd_memory_async_copy").all(|call| call["args"]["size"] == 1 << 20));

    let iteration = &named("hsa_iterate_agents").next().unwrap()["correlation"];
    assert_eq!(named("hsa_agent_get_info").filter(|call| call["parent"] == *iteration).count(), 3);
}

#[test]
fn a_dispatch_carries_the_call_that_rang_for_it() {
    let machine = Machine::boot("");
    let trace = Trace::of_run(&mut machine.start("hsa-load --threads 2 --count 50"), "--hot");
    assert_eq!(trace.of("dispatch").count(), 100);
    for dispatch in trace.of("dispatch") {
        let call = trace.of("call").find(|call| call["correlation"] == dispatch["correlation"]);
        let call = call.unwrap_or_else(|| panic!("no call for {dispatch}"));
        assert_eq!(call["name"], "hsa_signal_store_screlease");
        assert_eq!((&call["tid"], &call["args"]["value"]), (&dispatch["tid"], &dispatch["index"]));
    }
}

#[test]
fn failures_have_their_status_and_are_counted_in_the_report() {
    let machine = Machine::boot("");
    let mut workload = machine.start("hsa-fail --log-calls --count 7");
    let trace = Trace::of_run(&mut workload, "--trace hsa");
    calls(&trace, &without_hot(&workload.finish()), "hsa").exact();
    let mut creations = trace.of("call").filter(|call| call["name"] == "hsa_queue_create");
    assert!(creations.all(|call| call["args"]["queue"].is_null()), "a failed call has no output");

    let report = trace.view("report --format json").json();
    let rows = report["calls"].as_array().unwrap();
    assert_eq!(names(rows), names(trace.of("call")));
    for row in rows {
        let calls: Vec<_> = trace.of("call").filter(|call| call["name"] == row["name"]).collect();
        let time_ns: u64 = calls.iter().map(|c| c.number("end_ns") - c.number("start_ns")).sum();
        assert!(
            row["calls"] == calls.len() && row["errors"] == 7 && row["time_ns"] == time_ns,
            "{row}"
        );
    }
}

#[test]
fn text_gives_a_status_by_name() {
    let machine = Machine::boot("");
    let mut trace = machine.hsatrace("trace --trace hsa -- hsa-fail --count 1 --log log");
    let text = Finished::run(&mut trace).code(0).stdout;
    let is_failure =
        |line: &str| line.contains("hsa_agent_get_info") && line.contains("INVALID_AGENT");
    assert_eq!(text.lines().filter(|line| is_failure(line)).count(), 1, "{text}");
}
