//! "What do I get on a kernel that cannot load the probes?" See also `tests/vm`.

use std::process::Command;

use crate::support::{Finished, Machine, Recording, dispatches, hsatrace};

/// hsatrace where the kernel's type information is hidden, as if it had been built without.
fn without_btf() -> Command {
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", r#"mount -t tmpfs none /sys/kernel/btf && exec "$@""#]);
    command.arg("sh").arg(hsatrace("").get_program());
    command.env_remove("SUDO_UID").env_remove("SUDO_GID");
    command
}

#[test]
fn dispatches_are_polled_and_the_rest_is_marked_as_unwatched() {
    let machine = Machine::boot("");
    let mut workload = machine.start("hsa-load --count 20 --sync --kernel-us 2000");
    let recording = Recording::start(without_btf(), &format!("-p {}", workload.pid()));
    workload.run();
    let trace = recording.stop();
    let truth = machine.truth();
    assert!(dispatches(&trace, &truth).exact().iter().all(|(seen, _)| seen["source"] == "poll"));
    assert_eq!(trace.of("call").count(), 0);
    for what in ["hsa", "hip", "kfd", "marker", "rccl", "memory"] {
        assert!(trace.of("coverage").any(|c| c["what"] == what && c["covered"] == false), "{what}");
    }
    trace.tracer.says("no BTF").says("dispatches are polled instead");
}

#[test]
fn the_programs_leave_room_for_a_stricter_verifier() {
    let machine = Machine::boot("");
    let workload = machine.start("hsa-load --count 1");
    Recording::attach(&workload, "").assert_easy_to_verify();
}

#[test]
fn calls_alone_are_refused_with_the_fix() {
    let mut command = without_btf();
    command.args(["trace", "--trace", "hsa", "--", "true"]);
    Finished::run(&mut command).code(125).says("no BTF").says("--no-probes");
}
