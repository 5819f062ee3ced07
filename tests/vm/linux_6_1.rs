//! No uprobe_multi: a perf link for each site.

use std::process::Command;

use super::{assert_calls_of_both_threads, trace_no_gpu};
use crate::support::{Finished, Running, audit, eventually, hsatrace};

#[test]
#[ignore = "runs in a guest"]
fn the_main_functions_are_probed_and_the_trace_says_so() {
    let (trace, log) = trace_no_gpu("");
    assert_calls_of_both_threads(&trace, &log.only(|line| line["name"] != "hsa_status_string"));
    assert!(trace.of("coverage").any(|c| c["what"] == "other functions" && c["covered"] == false));
    trace.tracer.says("lacks uprobe_multi");
}

#[test]
#[ignore = "runs in a guest"]
fn the_daemon_hooks_a_driver_that_loads_after_it() {
    let shell = |line: &str| Running::spawn(Command::new("sh").args(["-c", line]));
    Finished::run(Command::new("rmmod").arg("amdgpu")).code(0);
    let daemon = Running::spawn(&mut hsatrace("daemon --dir /tmp/late"));
    daemon.until_stderr("hsatrace: attached");
    shell("insmod $(ls /modules/* | tail -n 1)").wait().code(0);
    daemon.until_stderr("seen by a kprobe");
    let opener = shell("exec 3</dev/kfd");
    let pid = opener.pid();
    opener.wait().code(0);
    let is_logged = || audit("/tmp/late".as_ref()).iter().any(|line| line["pid"] == pid);
    eventually("it in the log", || is_logged().then_some(()));
}
