//! uprobe_multi, and the FUSE passthrough that the software GPU needs.

use super::{assert_calls_of_both_threads, attach, trace_no_gpu};
use crate::support::{Machine, dispatches, senders};

#[test]
#[ignore = "runs in a guest"]
fn every_function_is_probed_with_no_notice() {
    let (trace, log) = trace_no_gpu("");
    assert_calls_of_both_threads(&trace, &log);
    assert!(!trace.tracer.stderr.contains("this kernel"), "{}", trace.tracer.stderr);
}

#[test]
#[ignore = "runs in a guest"]
fn dispatches_are_seen_at_their_doorbells() {
    let machine = Machine::boot("");
    let mut workload = machine.start("hsa-load --threads 2 --queues 2 --count 20");
    let recording = attach(&workload, "--trace dispatch");
    workload.run();
    let trace = recording.stop();
    let (truth, log) = (machine.truth(), workload.finish());
    let sent = senders(&dispatches(&trace, &truth).exact(), &log);
    trace.assert_lossless();
    assert_eq!(sent.len(), 40);
    for (seen, sent) in sent {
        assert!(seen["source"] == "probe" && seen["tid"] == sent["tid"], "{seen}\n{sent}");
    }
}
