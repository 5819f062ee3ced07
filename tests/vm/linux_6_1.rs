//! No uprobe_multi: a perf link for each site.

use super::{assert_calls_of_both_threads, trace_no_gpu};

#[test]
#[ignore = "runs in a guest"]
fn the_main_functions_are_probed_and_the_trace_says_so() {
    let (trace, log) = trace_no_gpu("");
    assert_calls_of_both_threads(&trace, &log.only(|line| line["name"] != "hsa_status_string"));
    assert!(trace.of("coverage").any(|c| c["what"] == "other functions" && c["covered"] == false));
    trace.tracer.says("lacks uprobe_multi");
}
