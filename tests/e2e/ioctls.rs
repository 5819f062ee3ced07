//! "What is this process asking of the driver?"

use std::collections::BTreeSet;

use crate::support::{Fields, Machine, Recording, Trace, ioctls};

#[test]
fn every_ioctl_of_several_threads_and_gpus_after_an_attach() {
    let machine = Machine::boot("--gpus 2");
    let load = "hsa-load --threads 3 --queues 4 --count 60 --sync --kernel-us 500 --copy-every 20";
    let (trace, _) = Trace::of_rest(machine.start(load), "--trace kfd");
    let truth = machine.truth();
    let pairs = ioctls(&trace, &truth).exact();
    trace.assert_lossless();
    assert!(pairs.iter().map(|(seen, _)| seen.number("tid")).collect::<BTreeSet<_>>().len() >= 3);
}

#[test]
fn queues_memory_and_events_are_decoded() {
    let machine = Machine::boot("--gpus 2");
    let command = "--trace kfd -- hsa-load --queues 2 --count 4 --sync --kernel-us 20000";
    let trace = Recording::start(machine.hsatrace(""), command).wait().succeeded();
    let truth = machine.truth();
    let pairs = ioctls(&trace, &truth).exact();

    let queue = [("gpu_id", "gpu_id"), ("queue_id", "queue"), ("ring_base_address", "ring")];
    let memory =
        [("gpu_id", "gpu_id"), ("va_addr", "va"), ("handle", "handle"), ("flags", "flags")];
    let decoded: [(&str, &[_]); 8] = [
        ("CREATE_QUEUE", &queue),
        ("DESTROY_QUEUE", &[("queue_id", "queue")]),
        ("ALLOC_MEMORY_OF_GPU", &memory),
        ("MAP_MEMORY_TO_GPU", &[("handle", "handle")]),
        ("FREE_MEMORY_OF_GPU", &[("handle", "handle")]),
        ("CREATE_EVENT", &[("event_id", "event_id")]),
        ("DESTROY_EVENT", &[("event_id", "event_id")]),
        ("WAIT_EVENTS", &[("num_events", "events"), ("timeout", "timeout_ms")]),
    ];
    for (name, fields) in decoded {
        let made: Vec<_> =
            pairs.iter().filter(|(_, real)| real["name"] == name && real["ret"] == 0).collect();
        assert!(!made.is_empty(), "no {name}");
        for (seen, real) in made {
            for (ours, theirs) in fields {
                assert_eq!(seen["args"].number(ours), real.number(theirs), "{seen}\n{real}");
            }
        }
    }
}

#[test]
fn a_failure_has_its_errno_and_another_files_ioctl_is_not_kfds() {
    let machine = Machine::boot("");
    let trace = Trace::of_run(&mut machine.start("hsa-fail --count 5"), "--trace kfd");
    ioctls(&trace, &machine.truth()).exact();
    let failures = trace.of("call").filter(|call| call["result"].as_i64().is_some_and(|r| r < 0));
    let failures: Vec<_> =
        failures.map(|call| (call.text("name"), call["result"].as_i64())).collect();
    assert_eq!(failures, [("AMDKFD_IOC_DESTROY_QUEUE", Some(-i64::from(libc::EINVAL))); 5]);
}

#[test]
fn an_ioctl_nests_under_the_call_that_made_it() {
    let machine = Machine::boot("");
    let trace =
        Trace::of_run(&mut machine.start("hsa-queues --count 5 --every 1"), "--trace hsa,kfd");
    let ids = |name: &str, field: &str| -> Vec<_> {
        trace
            .of("call")
            .filter(|call| call["name"] == name)
            .map(|call| call.number(field))
            .collect()
    };
    assert_eq!(ids("hsa_queue_create", "correlation").len(), 5);
    assert_eq!(ids("AMDKFD_IOC_CREATE_QUEUE", "parent"), ids("hsa_queue_create", "correlation"));
}
