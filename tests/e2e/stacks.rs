//! Finding where in the program each launch and allocation came from. The workloads are built
//! without frame pointers.

use serde_json::Value;

use crate::support::{Fields, Finished, Machine, Recording, Signal, Trace, hsatrace};

/// Each call of this name with its stack, which has to come before it.
fn with_stacks<'a>(trace: &'a Trace, name: &str) -> Vec<(&'a Value, &'a Value)> {
    let (mut stacks, mut calls) = (Vec::new(), Vec::new());
    for record in trace.iter() {
        if record["kind"] == "stack" {
            stacks.push(record);
        } else if record["kind"] == "call" && record["name"] == name {
            let is_its =
                |it: &&&Value| ["process", "stack"].iter().all(|key| it[key] == record[key]);
            let stack = stacks.iter().find(is_its).unwrap_or_else(|| panic!("no stack: {record}"));
            calls.push((record, *stack));
        }
    }
    calls
}

fn functions(stack: &Value) -> Vec<&str> {
    let frames = stack["frames"].as_array().expect("frames");
    frames.iter().map(|frame| frame["function"].as_str().unwrap_or("?")).collect()
}

#[test]
fn each_launch_has_its_whole_stack_and_its_host_function() {
    let machine = Machine::boot("");
    let mut workload = machine.start("hip-load --threads 2 --queues 2 --count 1000 --kernel-us 0");
    let recording = Recording::attach(&workload, "--stacks --trace hip,dispatch");
    workload.run();
    let trace = recording.stop();
    trace.assert_lossless();

    let launches = with_stacks(&trace, "hipLaunchKernel");
    let made = workload.log().of("dispatch").filter(|it| it["via"] == "hipLaunchKernel").count();
    let by_module = with_stacks(&trace, "hipModuleLaunchKernel");
    assert_eq!((launches.len(), by_module.len()), (made, 2000 - made));
    assert!(by_module.iter().all(|(call, _)| call["args"].get("host_function").is_none()));
    let distinct = launches.iter().chain(&by_module).map(|(call, _)| call.number("stack"));
    assert!(made > 0 && distinct.collect::<std::collections::HashSet<_>>().len() < 10);
    let kernels = trace.of("dispatch").map(|it| (it.number("correlation"), it.text("kernel")));
    let kernels: std::collections::HashMap<_, _> = kernels.collect();
    for (call, stack) in launches {
        let frames = stack["frames"].as_array().unwrap();
        assert_eq!((functions(stack)[0], &stack["cut"]), ("launch", &false.into()), "{stack}");
        assert!(frames[0].text("file").ends_with("/hip-load"), "{stack}");
        assert!(frames.iter().any(|it| it.text("file").contains("/libc.so")), "{stack}");
        assert_eq!(call["args"].text("host_function"), kernels[&call.number("correlation")]);
    }
}

#[test]
fn a_threads_copy_ends_with_its_stack_so_a_burst_fits_while_the_tracer_is_held_up() {
    let machine = Machine::boot("");
    let mut workload = machine.start("hip-load --threads 2 --queues 2 --count 600 --kernel-us 0");
    let recording = Recording::attach(&workload, "--stacks --trace hip");
    recording.freeze();
    workload.run();
    recording.signal(Signal::CONT);
    let trace = recording.stop();
    assert_eq!(trace.lost("stack"), 0);
    let launches = ["hipLaunchKernel", "hipModuleLaunchKernel"].map(|it| with_stacks(&trace, it));
    assert_eq!(launches.concat().iter().filter(|it| it.1["cut"] == false).count(), 1200);
}

#[test]
fn a_program_that_ends_at_once_has_the_stacks_of_its_allocations() {
    let machine = Machine::boot("");
    let recording = Recording::start(machine.hsatrace(""), "--stacks --trace hip -- hip-memory");
    let trace = recording.wait().succeeded();
    let allocations = with_stacks(&trace, "hipMalloc");
    assert!(!allocations.is_empty());
    for (_, stack) in allocations {
        assert!(stack["frames"][0].text("file").ends_with("/hip-memory"), "{stack}");
        assert!(functions(stack)[0] != "?" && stack["cut"] == false, "{stack}");
    }
    assert!(!with_stacks(&trace, "hipFree").is_empty());
    assert!(
        trace.of("call").all(|call| call["name"] != "hipGetDeviceCount" || call["stack"].is_null())
    );
}

#[test]
fn stacks_of_no_calls_are_refused() {
    let mut command = hsatrace("trace --stacks --trace dispatch -- true");
    Finished::run(&mut command).code(2).says("add hip or hsa to --trace");
}
