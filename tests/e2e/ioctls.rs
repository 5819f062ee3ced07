//! "What is this process asking of the driver?"

use std::{collections::BTreeSet, fs};

use crate::support::{Fields, Machine, Recording, Records, Running, Trace, compile, ioctls};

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

/// Whether a probe has been in the libc of a process. It leaves a private copy of its page.
fn has_probed_libc(process: &Running) -> bool {
    let threads = fs::read_dir(format!("/proc/{}/task", process.pid())).unwrap().flatten();
    let maps: String = threads.flat_map(|it| fs::read_to_string(it.path().join("smaps"))).collect();
    let mut code = maps.lines().skip_while(|it| !(it.contains("r-xp") && it.contains("/libc.so")));
    !code.find(|it| it.starts_with("Anonymous:")).unwrap().ends_with(" 0 kB")
}

/// Whether ioctls were last said to be watched.
fn is_covered(trace: &Records) -> Option<bool> {
    trace.of("coverage").filter(|it| it["what"] == "kfd").last()?["covered"].as_bool()
}

#[test]
fn nothing_is_placed_in_the_way_of_another_processs_system_calls() {
    let machine = Machine::boot("");
    let [target, bystander] = [(); 2].map(|()| machine.start("hsa-load"));
    let recording = Recording::attach(&target, "");
    assert!(!has_probed_libc(&bystander));
    assert_eq!(has_probed_libc(&target), recording.stderr().contains("in each target's libc"));

    let files = fs::read_dir(format!("/proc/{}/fdinfo", recording.pid())).unwrap().flatten();
    let infos: String = files.flat_map(|it| fs::read_to_string(it.path())).collect();
    let values =
        |key| infos.lines().filter_map(move |line: &str| Some(line.strip_prefix(key)?.trim()));
    let tracepoints =
        ["sched_process_exec", "sched_process_exit", "sched_process_fork", "signal_deliver"];
    assert_eq!(values("tp_name:").collect::<BTreeSet<_>>(), tracepoints.into());
    // A tracepoint can also be attached to by its type, as BPF_TRACE_RAW_TP.
    assert!(values("attach_type:").all(|it| it != "23"), "{infos}");
}

#[test]
fn ioctls_are_given_up_where_the_probe_cannot_be_kept_to_the_target() {
    let machine = Machine::boot("");
    let target = machine.start("hsa-family --count 20 --do leader-exit");
    let recording = Recording::attach(&target, "");
    let bystander = machine.start("hsa-load");
    assert!(!has_probed_libc(&bystander));
    let trace = recording.stop();
    assert_eq!(is_covered(&trace), Some(false));
    trace.tracer.says("its ioctls cannot be traced");
}

/// Records a shell that starts a program with no runtime, which makes three ioctls once the trace
/// has said whether it watches them.
fn trace_without_runtime(machine: &Machine, flags: &str, will_be_covered: bool) -> Trace {
    compile("kfd_only.c", flags, &machine.path("kfd-only"));
    let script = "read -r _; ./kfd-only; true";
    let mut shell = Running::spawn(machine.command("sh -c").arg(script));
    let recording = Recording::attach(&shell, "--trace kfd");
    shell.release();
    shell.until_stderr("opened");
    recording.until_saved(|trace| is_covered(trace) == Some(will_be_covered));
    (0..3).for_each(|_| shell.release());
    shell.wait().code(0);
    recording.wait().succeeded()
}

#[test]
fn a_child_that_drives_kfd_with_no_runtime() {
    let machine = Machine::boot("");
    let trace = trace_without_runtime(&machine, "", true);
    assert_eq!(ioctls(&trace, &machine.truth()).exact().len(), 3);
}

#[test]
fn a_static_program_is_said_to_be_unwatched() {
    let trace = trace_without_runtime(&Machine::boot(""), "-static", false);
    assert_eq!((trace.of("call").count(), is_covered(&trace)), (0, Some(false)));
    trace.tracer.says("its ioctls cannot be traced").says("static program");
}
