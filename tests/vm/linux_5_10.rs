//! No BPF program loads, so all that is left is polling.

use std::process::Command;

use crate::support::{
    Fields, Finished, Recording, Running, Workload, audit, built, eventually, hsatrace,
};

#[test]
#[ignore = "runs in a guest"]
fn dispatches_are_polled_and_the_rest_is_marked_as_unwatched() {
    let mut command = Command::new(built("lone-queue"));
    command.args(["--count", "20"]);
    let mut workload = Workload::start(command);
    let recording = Recording::attach(&workload, "");
    workload.run();
    let trace = recording.stop();
    trace.assert_lossless();
    let grids: Vec<_> = trace.of("dispatch").flat_map(|seen| seen["grid"][0].as_u64()).collect();
    assert_eq!(grids, Vec::from_iter(1..=20));
    assert!(trace.of("dispatch").all(|seen| seen["source"] == "poll"));
    for what in ["hsa", "hip", "kfd", "marker", "rccl", "memory"] {
        assert!(trace.of("coverage").any(|c| c["what"] == what && c["covered"] == false), "{what}");
    }
    trace.tracer.says("Linux 5.17").says("dispatches are polled instead");
}

#[test]
#[ignore = "runs in a guest"]
fn the_doctor_passes_and_says_what_is_missing() {
    let report = Finished::run(&mut hsatrace("doctor --format json")).code(0).json();
    for check in ["probes", "process-hooks", "open-hook", "ioctl-hook"] {
        assert_eq!(super::finding(&report, check)["status"], "limited", "{report:#}");
    }
}

#[test]
#[ignore = "runs in a guest"]
fn the_daemon_finds_a_process_that_opens_the_real_driver() {
    let daemon = Running::spawn(&mut hsatrace("daemon --dir /tmp/state"));
    daemon.until_stderr("hsatrace: attached");
    assert!(daemon.stderr().contains("seen by fanotify"), "{}", daemon.stderr());
    let opener = Running::spawn(Command::new("sh").args(["-c", "exec 3</dev/kfd; read -r _"]));
    let log = eventually("it in the log", || {
        Some(audit("/tmp/state".as_ref())).filter(|log| !log.is_empty())
    });
    assert_eq!(log.one("process").number("pid"), u64::from(opener.pid()));
}
