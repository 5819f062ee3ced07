//! "Will it hurt my job?"

use std::{
    fs::{self, File},
    os::unix::{fs::FileExt, process::ExitStatusExt},
};

use serde_json::json;

use crate::support::{
    Fields, Machine, Recording, Running, Signal, Trace, Workload, calls, dispatches, eventually,
    hsatrace,
};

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
    let range = trace.one("marker");
    assert_eq!([range.text("text"), range.text("state")], ["doomed", "unfinished"]);
    assert!(trace.view("report").stdout.contains("SIGABRT"));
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

#[test]
fn a_hundred_attaches_to_a_busy_target_each_yield_events_and_change_nothing() {
    let machine = Machine::boot("");
    let load = "hsa-load --threads 3 --queues 2 --rate 600 --copy-every 20 --copy-bytes 4096";
    let mut workload = machine.start(&format!("{load} --until-term"));
    let untouched = runtime_code(workload.pid());
    workload.release();
    let line = format!("trace -p {} --format jsonl --buffer-size 1MiB", workload.pid());
    // Several at once, since an attach mostly waits for the kernel.
    for _ in 0..25 {
        let tracers = ["dispatch,hsa,kfd", "dispatch", "dispatch", "dispatch"]
            .map(|what| Running::spawn(hsatrace(&line).args(["--trace", what])));
        for tracer in &tracers {
            tracer.until("a dispatch", |tracer| tracer.stdout().contains(r#""source":"probe""#));
            tracer.signal(Signal::INT);
        }
        tracers.into_iter().for_each(|tracer| drop(tracer.wait().code(0)));
    }
    assert!(runtime_code(workload.pid()) == untouched);
    workload.signal(Signal::TERM);

    // It checks its own copies. Each kernel that it sent has run once, as it was sent.
    let (log, truth) = (workload.finish(), machine.truth());
    let ran = truth.of("packet").filter(|packet| packet["tag"].as_u64() > Some(0));
    let [mut sent, mut ran] = [log.of("dispatch").collect::<Vec<_>>(), ran.collect()].map(|all| {
        all.iter().map(|d| json!([d["tag"], d["kernel"], d["grid"]])).collect::<Vec<_>>()
    });
    [&mut sent, &mut ran].into_iter().for_each(|all| all.sort_by_key(|d| d[0].as_u64()));
    assert!(sent == ran, "{} were sent, and {} ran", sent.len(), ran.len());
}

/// Eight ranks of `hsa-load`, each with its own options, and a recording of them.
fn eight_ranks(
    machine: &Machine,
    load: impl Fn(usize) -> String,
    options: &str,
) -> ([Workload; 8], Recording) {
    let ranks = std::array::from_fn(|rank| {
        let line = format!("env RANK={rank} WORLD_SIZE=8 hsa-load {}", load(rank));
        Workload::spawn(machine.command(&line))
    });
    ranks.iter().for_each(|rank| rank.until_logged("ready", 1));
    let pids = ranks.each_ref().map(|rank| rank.pid().to_string()).join(",");
    (ranks, Recording::start(hsatrace(""), &format!("-p {pids} {options}")))
}

#[test]
fn eight_ranks_do_not_wait_for_a_stopped_tracer_and_each_ones_drops_are_counted() {
    let machine = Machine::boot("");
    let load = |_| "--count 300 --queue-size 64 --kernel-us 1 --log-calls".into();
    let (mut ranks, recording) =
        eight_ranks(&machine, load, "--trace dispatch,hsa --hot --buffer-size 64KiB");
    recording.freeze();
    ranks.iter_mut().for_each(|rank| rank.release());
    ranks.iter().for_each(|rank| rank.until_logged("done", 1));
    recording.signal(Signal::CONT);
    let (trace, truth) = (recording.stop(), machine.truth());

    let missed_dispatches = dispatches(&trace, &truth).none_wrong().missing;
    for rank in ranks {
        let (pid, log) = (rank.pid(), rank.finish());
        let of_calls = calls(&trace, &log, "hsa");
        assert!(of_calls.wrong.iter().all(|call| call["pid"] != pid));
        for (kind, missed) in [("dispatch", &missed_dispatches), ("call", &of_calls.missing)] {
            let losses = trace.of("loss").filter(|loss| loss["pid"] == pid && loss["what"] == kind);
            let lost: u64 = losses.map(|loss| loss.number("count")).sum();
            let missed = missed.iter().filter(|record| record["pid"] == pid).count();
            assert!(lost > 0 && lost == missed as u64, "{kind}: {lost} lost, {missed} missing");
        }
    }
}

#[test]
fn eight_ranks_outlive_a_tracer_that_is_killed_in_full_flow() {
    let machine = Machine::boot("");
    let (mut ranks, recording) =
        eight_ranks(&machine, |_| "--rate 100 --until-term".into(), "--hot");
    ranks.iter_mut().for_each(|rank| rank.release());
    recording.until_saved(|trace| {
        ranks.iter().all(|rank| trace.of("dispatch").any(|seen| seen["pid"] == rank.pid()))
    });
    let trace = recording.stop_with(Signal::KILL);
    let sent = ranks.each_ref().map(|rank| rank.log().of("dispatch").count());
    for (rank, sent) in ranks.into_iter().zip(sent) {
        rank.until_logged("dispatch", sent + 10);
        rank.signal(Signal::TERM);
        rank.finish();
    }
    assert!(dispatches(&trace, &machine.truth()).none_wrong().pairs.len() >= 8);
    assert!(trace.view("report").stdout.contains("cut short"));
}

#[test]
fn eight_workers_that_get_sigterm_and_then_sigkill_end_as_they_would_with_their_last_events() {
    const HOW: [(&str, Option<i32>, Option<i32>); 3] = [
        ("--duration 600", None, Some(libc::SIGTERM)),
        ("--until-term", Some(0), None),
        ("--until-term --hang-at 19", None, Some(libc::SIGKILL)),
    ];
    let machine = Machine::boot("");
    let load = |rank: usize| format!("--rate 200 --sync {}", HOW[rank % 3].0);
    let (mut workers, recording) = eight_ranks(&machine, load, "");
    workers.iter_mut().for_each(|worker| worker.release());
    workers.iter().for_each(|worker| worker.until_logged("dispatch", 20));
    eventually("the hung kernels", || {
        let truth = machine.truth();
        (truth.of("packet").filter(|packet| packet["end_ns"].is_null()).count() == 2).then_some(())
    });
    workers.iter().for_each(|worker| worker.signal(Signal::TERM));
    let ends = workers.into_iter().zip(HOW.iter().cycle()).map(|(worker, &(_, code, signal))| {
        if signal == Some(libc::SIGKILL) {
            assert!(!worker.has_exited());
            worker.signal(Signal::KILL);
        }
        let (pid, end) = (worker.pid(), worker.wait());
        assert_eq!((end.status.code(), end.status.signal()), (code, signal));
        (pid, json!([code, signal]))
    });
    let ends: Vec<_> = ends.collect();
    let (trace, truth) = (recording.wait().succeeded(), machine.truth());

    trace.assert_lossless();
    for (pid, end) in ends {
        let own = trace.only(|record| record["pid"] == pid);
        assert_eq!(json!([own.one("exit")["code"], own.one("exit")["signal"]]), end);
    }
    // A worker may die between its doorbell and the GPU's fetch.
    let pairing = dispatches(&trace, &truth);
    assert!(pairing.missing.is_empty(), "{:?}", pairing.missing);
    assert!(pairing.wrong.len() <= 3, "{:?}", pairing.wrong);
    assert!(pairing.wrong.iter().all(|seen| seen["end_ns"].is_null()), "{:?}", pairing.wrong);
    let hung = pairing.pairs.iter().filter(|(_, packet)| packet["end_ns"].is_null());
    assert!(hung.filter(|(seen, _)| seen["index"] == 19 && seen["end_ns"].is_null()).count() == 2);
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
