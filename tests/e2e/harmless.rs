//! "Will it hurt my job?"

use std::{
    fs::{self, File},
    os::unix::{fs::FileExt, process::ExitStatusExt},
};

use crate::support::{Fields, Machine, Recording, Signal, Trace, calls, dispatches, eventually};

#[track_caller]
fn survives_escapes(by: &str) {
    let machine = Machine::boot("");
    let workload = machine.start(&format!("hsa-escape --log-calls --count 40 --by {by}"));
    let (trace, log) = Trace::of_rest(workload, "--hot");
    assert_eq!(dispatches(&trace, &machine.truth()).exact().len(), 41);

    // The calls that were left are in the trace without an end, and no later call is inside one.
    let pairing = calls(&trace, &log, "hsa");
    assert!(pairing.missing.is_empty(), "{:?}", pairing.missing);
    let left =
        pairing.wrong.iter().map(|call| (&call["name"], &call["tid"], call["end_ns"].is_null()));
    let escapes = log.of("escape").map(|escape| (&escape["name"], &escape["tid"], true));
    assert_eq!(left.collect::<Vec<_>>(), escapes.collect::<Vec<_>>());
    for (seen, made) in pairing.pairs {
        assert!(made["result"].is_null() || seen["state"] == "complete", "{seen}");
        assert!(seen["parent"].is_null() || seen["name"] == "hsa_iterate_agents", "{seen}");
    }
}

#[test]
fn a_call_left_by_an_exception() {
    survives_escapes("exception");
}

#[test]
fn a_call_left_by_longjmp() {
    survives_escapes("longjmp");
}

#[test]
fn a_call_left_by_pthread_exit() {
    survives_escapes("pthread-exit");
}

#[test]
fn calls_on_two_stacks_that_return_out_of_order() {
    survives_escapes("stack-switch");
}

#[test]
fn an_abort_inside_a_call_leaves_it_unfinished() {
    let machine = Machine::boot("");
    let workload = machine.start("hsa-escape --by abort");
    let recording = Recording::attach(&workload, "");
    assert_eq!(workload.wait().status.signal(), Some(libc::SIGABRT));
    let trace = recording.wait().succeeded();
    dispatches(&trace, &machine.truth()).exact();
    let call = trace.of("call").find(|call| call["name"] == "hsa_iterate_agents").unwrap();
    assert!(call["state"] == "unfinished" && call["end_ns"].is_null(), "{call}");
    assert_eq!(trace.one("exit").number("signal"), libc::SIGABRT as u64);
}

#[test]
fn a_target_under_a_seccomp_allow_list() {
    let machine = Machine::boot("");
    let (trace, log) =
        Trace::of_rest(machine.start("hsa-load --seccomp --log-calls --threads 2"), "--hot");
    dispatches(&trace, &machine.truth()).exact();
    calls(&trace, &log, "hsa").exact();
}

#[test]
fn the_targets_code_is_as_it_was_after_any_end_of_the_tracer() {
    let machine = Machine::boot("");
    let workload = machine.start("hsa-load");
    let untouched = runtime_code(workload.pid());
    for signal in [Signal::INT, Signal::KILL] {
        let recording = Recording::attach(&workload, "--hot");
        assert!(runtime_code(workload.pid()) != untouched);
        recording.until_saved(|trace| !trace.is_empty());
        recording.stop_with(signal);
        eventually("the probes to go", || {
            (runtime_code(workload.pid()) == untouched).then_some(())
        });
    }
    workload.finish();
}

fn runtime_code(pid: u32) -> Vec<u8> {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let line =
        maps.lines().find(|line| line.contains(" r-xp ") && line.contains("libhsa-runtime64"));
    let mut bounds =
        line.unwrap().split([' ', '-']).map(|hex| u64::from_str_radix(hex, 16).unwrap());
    let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
    let mut code = vec![0; (end - start) as usize];
    File::open(format!("/proc/{pid}/mem")).unwrap().read_exact_at(&mut code, start).unwrap();
    code
}
