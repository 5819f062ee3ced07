//! The fixture itself, on which every other test's verdict rests.

use std::{env, fs, process::Command};

use crate::support::{Fields, Finished, Machine, NOBODY, Workload, built};

/// Runs one module of `tests/softgpu/checks`.
fn check(module: &str) {
    let _turn = Machine::boot("");
    let mut python = Command::new("python3");
    python.args(["-B", concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/softgpu/check.py")]);
    python.args(env::var("HSATRACE_TEST_ROCM").map(|prefix| format!("--rocm={prefix}")));
    Finished::run(python.arg(built("")).arg(format!("checks.{module}."))).code(0);
}

#[test]
fn the_device_agrees_with_the_runtime() {
    check("device");
}

#[test]
fn the_drivers_files_follow_the_device() {
    check("driver");
}

#[test]
fn the_hsa_workloads_do_what_they_log() {
    check("hsa");
}

#[test]
fn the_hip_workloads_do_what_they_log() {
    check("hip");
}

#[test]
fn a_workload_runs_between_its_gates_on_the_rocm_under_test() {
    let machine = Machine::boot("--gpus 2");
    let mut workload = machine.start("hsa-load --queues 2 --count 50");
    let maps = fs::read_to_string(format!("/proc/{}/maps", workload.pid())).unwrap();
    let runtime = hsatrace_trace::testing::rocm_lib_dir().join("libhsa-runtime64.so");
    assert!(maps.contains(runtime.to_str().unwrap()));

    let tagged = || machine.truth().of("packet").filter(|p| p["tag"].as_u64() > Some(0)).count();
    assert_eq!(tagged(), 0);
    workload.run();
    assert_eq!(tagged(), 50);
    assert_eq!(workload.finish().of("dispatch").count(), 50);
}

#[test]
fn a_user_without_root_gets_the_drivers_doorbell_mapping() {
    let machine = Machine::boot("");
    let workload = Workload::start(machine.unprivileged("hsa-load"));
    let read = |name| fs::read_to_string(format!("/proc/{}/{name}", workload.pid())).unwrap();
    assert!(read("status").contains(&format!("Uid:\t{NOBODY}")));
    let offset = 3 << 62 | machine.truth().one("gpu").number("gpu_id") << 46;
    let is_doorbell =
        |line: &str| line.contains(&format!("{offset:x}")) && line.ends_with(" /dev/kfd");
    assert!(read("maps").lines().any(is_doorbell));
    workload.finish();
}
