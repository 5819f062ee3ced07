//! "Trace this process, and whatever it starts or becomes."

use std::{collections::BTreeSet, fs, os::unix::fs::MetadataExt, path::Path};

use hsatrace_trace::testing::rocm_lib_dir;
use serde_json::{Value, json};

use crate::support::{
    Fields, Machine, NOBODY, Recording, Records, Running, Signal, Trace, Workload, built, calls,
    dispatches,
};

/// The last record about the process, which has all its libraries.
fn process(trace: &Trace, pid: u32) -> &Value {
    trace.of("process").filter(|process| process["pid"] == pid).last().expect("a process record")
}

fn runtime(process: &Value) -> &Value {
    let mut libraries = process["libraries"].as_array().unwrap().iter();
    libraries.find(|library| library.text("path").contains("libhsa-runtime64")).expect("a runtime")
}

fn exits(trace: &Trace, pid: u64) -> Vec<Value> {
    let exits = trace.of("exit").filter(|exit| exit["pid"] == pid);
    exits.map(|exit| json!([exit["reason"], exit["code"], exit["signal"]])).collect()
}

/// Requires that each logged call is in the trace, or precedes a `coverage` record that says
/// when its probes came.
#[track_caller]
fn assert_calls_follow_coverage(trace: &Trace, log: &Records) {
    let coverage: Vec<_> = trace.of("coverage").filter(|c| c["what"] == "hsa").collect();
    for call in calls(trace, log, "hsa").none_wrong().missing {
        let mut changes = coverage.iter().filter(|c| c["pid"] == call["pid"]);
        let last = changes.rfind(|c| c.number("time_ns") <= call.number("start_ns"));
        assert!(last.is_some_and(|c| c["covered"] == false), "{call} was missed after {last:?}");
    }
}

/// Requires the dispatches that the workloads themselves sent, and nothing wrong.
#[track_caller]
fn assert_sent_dispatches(trace: &Trace, machine: &Machine, count: usize) {
    let truth = machine.truth();
    let pairs = dispatches(trace, &truth).none_wrong().pairs;
    assert_eq!(pairs.iter().filter(|(_, packet)| packet["tag"] != 0).count(), count);
}

#[test]
fn the_process_record_names_the_program_and_its_runtime() {
    let machine = Machine::boot("");
    let workload = machine.start("hsa-load --count 1");
    let pid = workload.pid();
    let (trace, _) = Trace::of_rest(workload, "");
    let process = process(&trace, pid);
    assert_eq!(Path::new(process.text("exe")), built("hsa-load").canonicalize().unwrap());
    assert_eq!(
        process["command"],
        json!(["hsa-load", "--count", "1", "--wait", "stdin", "--hold"])
    );
    assert_eq!((&process["ppid"], &process["uid"]), (&json!(std::process::id()), &json!(0)));

    let library = rocm_lib_dir().join("libhsa-runtime64.so.1").canonicalize().unwrap();
    assert_eq!(Path::new(runtime(process).text("path")), library);
    let version = library.to_str().unwrap().split_once(".so.").unwrap().1;
    assert_eq!(runtime(process)["version"], version);
    assert_eq!(exits(&trace, pid.into()), [json!(["exit", 0, null])]);
    assert_eq!(trace.one("end")["reason"], "targets-exited");
}

#[test]
fn the_mapped_copy_of_the_runtime_is_probed_even_once_it_is_deleted() {
    let machine = Machine::boot("");
    let copy = machine.path("libhsa-runtime64.so.1");
    fs::copy(rocm_lib_dir().join("libhsa-runtime64.so.1"), &copy).unwrap();
    let mut command = machine.command("hsa-load --log-calls");
    command.env(
        "LD_LIBRARY_PATH",
        format!("{}:{}", machine.path("").display(), rocm_lib_dir().display()),
    );
    let workload = Workload::start(command);
    fs::remove_file(&copy).unwrap();

    let pid = workload.pid();
    let (trace, log) = Trace::of_rest(workload, "--hot");
    calls(&trace, &log, "hsa").exact();
    assert!(runtime(process(&trace, pid)).text("path").starts_with(copy.to_str().unwrap()));
}

#[test]
fn only_the_named_processes_are_traced() {
    let machine = Machine::boot("");
    let mut workloads = [(); 3].map(|()| machine.start("hsa-load --log-calls"));
    let pids = [workloads[0].pid(), workloads[2].pid()];
    let recording = Recording::start(machine.hsatrace(""), &format!("-p {},{}", pids[0], pids[1]));
    workloads.iter_mut().for_each(Workload::run);
    let trace = recording.stop();
    let is_named = |record: &Value| pids.iter().any(|&pid| record["pid"] == pid);
    assert_eq!(dispatches(&trace, &machine.truth().only(is_named)).exact().len(), 200);
    assert!(trace.iter().all(|record| record["pid"].is_null() || is_named(record)));
}

#[test]
fn a_command_is_traced_whole_and_gives_its_status() {
    let machine = Machine::boot("--gpus 2");
    let record = |command| Recording::start(machine.hsatrace(""), command).wait();
    let trace = record("-- hsa-load --queues 2").succeeded();
    dispatches(&trace, &machine.truth()).exact();
    trace.assert_lossless();
    let is_gap = |c: &&Value| c["covered"] == false && !c["pid"].is_null();
    assert_eq!(trace.of("coverage").find(is_gap), None);

    assert_eq!(record("-- kfd-open --exit 9").tracer.status.code(), Some(9));
    let killed = record("-- kfd-open --signal 9");
    assert_eq!(killed.tracer.status.code(), Some(128 + 9));
    assert_eq!(exits(&killed, killed.one("exit").number("pid")), [json!(["signal", null, 9])]);
}

#[test]
fn under_sudo_the_command_and_the_file_are_the_invoking_users() {
    let machine = Machine::boot("");
    let mut hsatrace = machine.hsatrace("");
    hsatrace.envs(["SUDO_UID", "SUDO_GID"].map(|name| (name, NOBODY.to_string())));
    let trace = Recording::start(hsatrace, "-- id -u").wait().succeeded();
    assert_eq!(trace.tracer.stdout, format!("{NOBODY}\n"));
    assert_eq!(fs::metadata(&trace.path).unwrap().uid(), NOBODY);
}

/// A shell with one child that is set up already. Once that has ended it starts another, and then
/// one that loads ROCm with `dlopen`.
fn launcher(machine: &Machine) -> Workload {
    let script = "exec 3<&0; hsa-load --log-calls --wait stdin <&3 & wait
        hsa-load --log-calls --rate 200; late-load hsa-load --log-calls --rate 200; true";
    let mut shell = machine.command("sh -c");
    shell.arg(script);
    Workload::start(shell)
}

#[test]
fn a_launchers_children_present_and_future() {
    let machine = Machine::boot("");
    let (trace, log) = Trace::of_rest(launcher(&machine), "--hot");
    assert_sent_dispatches(&trace, &machine, 300);
    assert_calls_follow_coverage(&trace, &log);
    let owners: BTreeSet<_> =
        trace.of("dispatch").map(|d| (d.number("pid"), d.number("process"))).collect();
    assert_eq!(owners.len(), 3);

    trace.view(&format!("export --format csv -o {}", machine.path("csv").display()));
    for (pid, _) in owners {
        let table = fs::read_to_string(machine.path(&format!("csv/{pid}_kernel_trace.csv")));
        let own = trace.of("dispatch").filter(|dispatch| dispatch["pid"] == pid);
        assert_eq!(table.unwrap().lines().count(), 1 + own.count());
    }
}

#[test]
fn children_that_race_their_probes_are_traced_or_said_not_to_be() {
    let machine = Machine::boot("");
    let script = "hsa-load --log-calls --wait stdin
        for _ in $(seq 30); do hsa-load --log-calls --count 1; done";
    let mut shell = machine.command("sh -c");
    shell.arg(script);
    let (trace, log) = Trace::of_rest(Workload::start(shell), "--hot");
    assert_eq!(log.of("call").filter(|call| call["name"] == "hsa_init").count(), 31);
    assert_calls_follow_coverage(&trace, &log);
}

#[test]
fn no_children_keeps_to_the_launcher() {
    let machine = Machine::boot("");
    let launcher = launcher(&machine);
    let pid = launcher.pid();
    let (trace, _) = Trace::of_rest(launcher, "--no-children");
    assert!(trace.iter().all(|record| record["pid"].is_null() || record["pid"] == pid));
    assert_eq!(trace.of("dispatch").count() + trace.of("call").count(), 0);
}

#[test]
fn a_forked_childs_calls_carry_its_own_pid() {
    for (how, end) in [
        ("--do fork", json!(["exit", 7, null])),
        ("--do fork-in-callback --child signal", json!(["signal", null, 15])),
    ] {
        let machine = Machine::boot("");
        let workload = machine.start(&format!("hsa-family --log-calls --count 20 {how}"));
        let (trace, log) = Trace::of_rest(workload, "--hot");
        assert_sent_dispatches(&trace, &machine, 40);
        assert_calls_follow_coverage(&trace, &log);
        let child = log.one("child").number("child");
        assert_eq!(process(&trace, child as u32)["ppid"], log.one("ready")["pid"]);
        assert_eq!(exits(&trace, child), [end]);
    }
}

#[test]
fn a_child_that_is_forked_inside_a_call_and_execs_is_traced_as_both_programs() {
    let machine = Machine::boot("");
    let family = "hsa-family --log-calls --count 20 --rate 50 --do fork-in-callback --child exec";
    let (trace, log) = Trace::of_rest(machine.start(family), "--hot");
    assert_sent_dispatches(&trace, &machine, 60);
    assert_calls_follow_coverage(&trace, &log);
    let ends = [json!(["exec", null, null]), json!(["exit", 0, null])];
    assert_eq!(exits(&trace, log.one("child").number("child")), ends);
}

#[test]
fn an_exec_from_any_thread_begins_a_new_process() {
    for how in ["exec", "thread-exec"] {
        let machine = Machine::boot("");
        let workload =
            machine.start(&format!("hsa-family --log-calls --count 20 --rate 20 --do {how}"));
        let pid = workload.pid();
        let (trace, log) = Trace::of_rest(workload, "--hot");
        assert_sent_dispatches(&trace, &machine, 40);
        assert_calls_follow_coverage(&trace, &log);
        assert_eq!(
            exits(&trace, pid.into()),
            [json!(["exec", null, null]), json!(["exit", 0, null])]
        );
        assert_eq!(
            trace.of("dispatch").map(|d| d.number("process")).collect::<BTreeSet<_>>().len(),
            2
        );
    }
}

#[test]
fn a_process_whose_first_thread_has_exited() {
    let machine = Machine::boot("");
    let workload = machine.start("hsa-family --log-calls --count 20 --do leader-exit");
    let (trace, log) = Trace::of_rest(workload, "--hot");
    assert_eq!(dispatches(&trace, &machine.truth()).exact().len(), 40);
    calls(&trace, &log, "hsa").exact();
}

#[test]
fn a_runtime_that_arrives_by_dlopen_is_traced_from_its_coverage_record() {
    let machine = Machine::boot("");
    let mut workload = Workload::spawn(machine.command("late-load hsa-load --log-calls"));
    workload.until_logged("waiting", 1);
    let recording = Recording::attach(&workload, "--hot");
    assert!(recording.stderr().contains("no ROCm runtime loaded yet"));
    workload.release();
    workload.until_logged("ready", 1);
    recording.until_saved(|trace| {
        trace.of("coverage").any(|c| c["what"] == "hsa" && c["covered"] == true)
    });
    workload.run();
    let trace = recording.stop();

    assert_sent_dispatches(&trace, &machine, 100);
    assert!(
        trace.of("dispatch").filter(|d| !d["symbol"].is_null()).all(|d| d["source"] == "probe")
    );
    assert_calls_follow_coverage(&trace, &workload.log());
    runtime(process(&trace, workload.pid()));
}

/// What is said to be unwatched in the workload that `script` runs while the tracer is stopped.
fn gaps_after_a_stop(script: &str) -> BTreeSet<String> {
    let machine = Machine::boot("");
    let mut shell = machine.command("sh -c");
    let mut shell =
        Running::spawn(shell.arg(format!("read go; {script}; echo over >&2; read end")));
    let recording = Recording::attach(&shell, "");
    recording.freeze();
    shell.release();
    shell.until_stderr("over");
    recording.signal(Signal::CONT);
    let (log, trace) = (Records::parse(&shell.stdout()), recording.stop());
    let programs = trace.of("process").filter(|it| it["pid"] == log[0]["pid"]);
    let last = programs.map(|it| it.number("process")).max().expect("a process record");
    let gaps = trace.of("coverage").filter(|it| it["process"] == last && it["covered"] == false);
    gaps.map(|it| it.text("what").to_owned()).collect()
}

#[test]
fn a_child_that_comes_and_goes_while_the_tracer_is_stopped_is_said_to_be_unwatched() {
    let gaps = gaps_after_a_stop("hsa-load --quiet");
    // Whatever else runs on the machine can fill the kernel's buffer too.
    assert!(gaps.contains("hsa") || gaps.contains("library"), "{gaps:?}");
}

#[test]
fn a_child_whose_mappings_overflowed_the_kernels_buffer_is_said_to_be_unwatched() {
    let flood = "taskset -pc 0 $$ >/dev/null; for _ in $(seq 200); do /bin/true; done";
    let gaps = gaps_after_a_stop(&format!("{flood}; hsa-load --quiet"));
    assert!(gaps.contains("library"), "{gaps:?}");
}
