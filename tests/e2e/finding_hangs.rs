//! Which rank or kernel is stuck? Every hang here began before hsatrace came.

use std::{fs, process::Command};

use serde_json::{Value, json};

use crate::support::{
    Fields, Finished, Machine, Recording, Workload, dispatches, eventually, hsatrace, in_checkout,
};

const COLLECTIVE: &str = "ncclDevKernel_Generic";

fn pids(workloads: &[Workload]) -> String {
    workloads.iter().map(|workload| workload.pid().to_string()).collect::<Vec<_>>().join(",")
}

/// Lets the workloads run until they say that they have stalled.
fn stalled<const N: usize>(commands: [Command; N]) -> [Workload; N] {
    let mut workloads = commands.map(Workload::spawn);
    workloads.iter_mut().for_each(|workload| workload.release());
    workloads.iter().for_each(|workload| workload.until_logged("stalled", 1));
    workloads
}

/// The JSON of `stuck`, once the device has run all that it can and every thread has settled.
fn settled(stuck: impl Fn() -> Command, is_settled: impl Fn(&Value) -> bool) -> Finished {
    // Stacks are read only while the watch lasts, and a busy machine needs longer for that.
    let mut watch_ms = 150;
    eventually("a hang", || {
        watch_ms *= 2;
        let run =
            Finished::run(stuck().args(["--for", &format!("{watch_ms}ms"), "--format", "json"]));
        assert!(matches!(run.status.code(), Some(0 | 3)), "{}", run.stderr);
        eprintln!("{}", run.stdout);
        run.json().as_array().unwrap().iter().all(&is_settled).then_some(run)
    })
}

fn is_waiting(process: &Value) -> bool {
    process["state"] == "waiting" && process["waiting_in"].is_string()
}

fn held_queues(process: &Value) -> impl Iterator<Item = &Value> {
    process["queues"].as_array().unwrap().iter().filter(|queue| queue["pending"] != 0)
}

#[test]
fn the_rank_that_never_launched_the_collective_is_named_also_from_two_machines() {
    let machine = Machine::boot("--gpus 4");
    let ranks = stalled([(0, ""), (1, "--blocking"), (2, ""), (3, "")].map(|(rank, option)| {
        let job = format!("env RANK={rank} WORLD_SIZE=4 SLURM_JOB_ID=81723");
        machine.command(&format!("{job} hip-train --hang-at 5 --absent 2 {option}"))
    }));
    let stuck = |ranks: &[Workload]| hsatrace(&format!("stuck -p {}", pids(ranks)));
    let is_settled = |process: &Value| is_waiting(process) || process["state"] == "absent";
    let all = settled(|| stuck(&ranks), is_settled).code(3).json();
    let truth = machine.truth();
    for (rank, workload) in ranks.iter().enumerate() {
        let seen = &all[rank];
        assert_eq!([&seen["kind"], &seen["pid"]], [&json!("process"), &json!(workload.pid())]);
        if rank == 2 {
            assert_eq!([&seen["state"], &seen["waiting_in"]], [&json!("absent"), &Value::Null]);
            assert_eq!(seen["threads"][0]["syscall"], "pause");
            continue;
        }
        assert_eq!(seen["waiting_in"], "hipStreamSynchronize");
        let mut packets = truth.of("packet").filter(|packet| packet["pid"] == workload.pid());
        let hung = packets.find(|packet| packet["end_ns"].is_null()).unwrap();
        let queue = held_queues(seen).next().unwrap();
        for (ours, theirs) in [("symbol", "kernel"), ("index", "index"), ("gpu_id", "gpu_id")] {
            assert_eq!(queue["oldest"][ours], hung[theirs]);
        }
        assert_eq!([&queue["collectives_retired"], &queue["gpu_index"]], [5, rank]);
        let last = queue["recent"].as_array().unwrap().last().unwrap();
        assert_eq!(last.number("index") + 1, hung.number("index"));
    }

    let closes_well = |page: Finished| {
        let page = page.code(3).stdout;
        let sentence = page.lines().last().unwrap();
        let verdict = format!("rank 2 differs: ranks 0-1,3 wait in the collective {COLLECTIVE}");
        assert!(sentence.starts_with("No queue of job 81723 advanced in "), "{page}");
        assert!(sentence.contains(&verdict) && sentence.ends_with("not launched it."), "{page}");
    };
    closes_well(Finished::run(stuck(&ranks).args(["--for", "0.3"])));
    let page = Finished::run(stuck(&ranks).args(["4194305", "--for", "0.3"]));
    assert!(page.stdout.contains("Pid 4194305 is not running any more."), "{page:?}");
    closes_well(page);

    // A machine that sees only rank 2 has no verdict.
    let part = |ranks, code| {
        Finished::run(stuck(ranks).args(["--for=0.2", "--format=json"])).code(code).stdout
    };
    let (first, second, third) =
        (part(&ranks[..2], 3), part(&ranks[2..3], 1), part(&ranks[3..], 3));
    let labelled = format!("0: {first}1: {second}srun: error: n1: task 0: Exited\n2: {first}");
    let files = [("srun.out", labelled), ("node3.json", third)].map(|(name, text)| {
        fs::write(machine.path(name), text).unwrap();
        machine.path(name)
    });
    closes_well(Finished::run(hsatrace("stuck --merge").args(files)));
}

#[test]
fn a_busy_job_and_an_idle_one_are_no_hang() {
    let machine = Machine::boot("");
    let mut both = ["--quiet --rate 200 --duration 300", ""]
        .map(|options| machine.start(&format!("hsa-load {options}")));
    both[0].release();
    let stuck = || hsatrace(&format!("stuck -p {}", pids(&both)));
    let expected = |process: &Value| {
        process["state"] == if process["pid"] == both[0].pid() { "progressing" } else { "idle" }
    };
    assert_eq!(settled(stuck, expected).code(0).json().as_array().unwrap().len(), 2);
    let page = Finished::run(stuck().args(["--for", "1s"])).code(0).stdout;
    assert!(page.lines().last().unwrap().starts_with("No hang in "), "{page}");
}

#[test]
fn a_process_with_one_gpu_hung_and_another_working_hangs() {
    let machine = Machine::boot("--gpus 2");
    let mut workload = machine
        .start("hsa-load --quiet --threads 2 --queues 2 --hang-at 5 --rate 200 --duration 300");
    workload.release();
    let stuck = || hsatrace(&format!("stuck -p {}", workload.pid()));
    let works_on_second = |queue: &Value| queue["gpu_progressing"] == (queue["gpu_index"] == 1);
    let is_settled = |process: &Value| {
        process["state"] == "waiting"
            && process["queues"].as_array().unwrap().iter().all(works_on_second)
    };
    let all = settled(stuck, is_settled).code(3).json();
    let hung = held_queues(&all[0]).find(|queue| queue["gpu_index"] == 0).unwrap();
    let page = Finished::run(stuck().args(["--for", "1s"])).code(3).stdout;
    let opening = format!("No queue on GPU {} advanced in ", hung["gpu_id"]);
    assert!(page.lines().last().unwrap().starts_with(&opening), "{page}");
}

#[test]
fn a_barrier_leads_to_the_kernel_that_would_signal_it_without_root() {
    let machine = Machine::boot("");
    let workloads = stalled(
        ["", "--spin"].map(|how| machine.unprivileged(&format!("hsa-stall --on barrier {how}"))),
    );
    let stuck = || machine.unprivileged(&format!("hsatrace stuck -p {}", pids(&workloads)));
    // Some distributions let no user sample a running thread, which must then be said.
    let may_not_sample = |process: &Value| {
        let why = process["threads"][0]["unknown"].as_str().unwrap_or_default();
        process["pid"] == workloads[1].pid() && why.contains("no permission to sample")
    };
    let is_settled = |process: &Value| {
        process["state"] == "waiting" && (is_waiting(process) || may_not_sample(process))
    };
    let all = settled(stuck, is_settled).code(3).json();
    for workload in &workloads {
        let seen = all.as_array().unwrap().iter().find(|seen| seen["pid"] == workload.pid());
        let (seen, log) = (seen.unwrap(), workload.log());
        assert!(may_not_sample(seen) || seen.text("waiting_in").starts_with("hsa_signal_wait"));
        let oldest =
            |kind| held_queues(seen).find(|queue| queue["oldest"]["kind"] == kind).unwrap();
        let awaited = &oldest("barrier")["signals"][0];
        assert_eq!(awaited.number("signal"), log.one("stalled").number("signal"));
        assert_eq!(awaited["value"], 1);
        assert_eq!(awaited["signalled_by"], oldest("dispatch")["oldest"]);
        assert_eq!(awaited["signalled_by"]["symbol"], log.of("dispatch").last().unwrap()["kernel"]);
    }
}

#[test]
fn a_slot_that_was_never_published_is_not_taken_for_the_last_laps_kernel() {
    let machine = Machine::boot("");
    let [workload] = stalled([machine.command("hsa-stall --on unpublished")]);
    let stuck = || hsatrace(&format!("stuck -p {}", workload.pid()));
    let all = settled(stuck, |process| process["state"] == "waiting").code(3).json();
    let (queue, index) =
        (held_queues(&all[0]).next().unwrap(), workload.log().one("stalled").number("index"));
    assert_eq!([&queue["oldest"], &queue["unpublished"]], [&Value::Null, &json!(index)]);
    assert_eq!(queue["behind"]["index"], index + 1);
    let page = Finished::run(stuck().args(["--for", "100ms"])).code(3).stdout;
    assert!(page.ends_with("has reserved a slot and not published it.\n"), "{page}");
    workload.finish();
}

/// What `stuck` says of `hsa-stall` once the device has got as far as it can: its JSON, the queue,
/// its page, and the index of the packet after the burst.
fn after_burst(device: &str, options: &str, code: i32) -> (Value, Value, String, u64) {
    let machine = Machine::boot(device);
    let [workload] = stalled([machine.command(&format!("hsa-stall {options}"))]);
    let index = workload.log().one("stalled").number("index");
    let last = index - u64::from(options.contains("idle"));
    eventually("the burst", || {
        machine.truth().of("packet").any(|it| it["index"] == last).then_some(())
    });
    let stuck = |format| {
        let line = format!("stuck -p {} --for 200ms --format {format}", workload.pid());
        Finished::run(&mut hsatrace(&line)).code(code)
    };
    let process = stuck("json").json()[0].take();
    let queues = process["queues"].as_array().unwrap();
    let queue =
        queues.iter().find(|queue| queue["recent"].to_string().contains("gemm")).unwrap().clone();
    (process, queue, stuck("text").stdout, index)
}

#[test]
fn a_lagging_read_index_does_not_hide_the_hung_packet() {
    for (device, before) in
        [("late", 3), ("late", 69), ("lazy", 69), ("late --without occupancy", 3)]
    {
        let options = format!("--on kernel --before {before} --behind 2");
        let (process, queue, page, index) =
            after_burst(&format!("--read-index {device}"), &options, 3);
        assert_eq!(
            json!([process["state"], queue["oldest"]["index"], queue["pending"]]),
            json!(["waiting", index, 3])
        );
        assert_eq!(queue["recent"].as_array().unwrap().last().unwrap()["index"], index - 1);
        assert!(page.contains("waits for the kernel"), "{page}");
    }
}

#[test]
fn a_lone_unpublished_slot_is_a_hang_where_that_is_certain_and_else_is_in_doubt() {
    for (before, code, state) in [(3, 3, "waiting"), (69, 1, "unknown")] {
        let machine = Machine::boot("");
        let [workload] =
            stalled([machine.command(&format!("hsa-stall --on lone-slot --before {before}"))]);
        let line = format!("stuck -p {} --for 100ms --format json", workload.pid());
        let process = Finished::run(&mut hsatrace(&line)).code(code).json()[0].take();
        assert_eq!(process["state"], state);
        assert_eq!(held_queues(&process).next().unwrap()["unpublished"], before);
    }
}

#[test]
fn a_read_index_that_stays_behind_on_an_idle_queue_is_no_hang() {
    let (process, queue, ..) = after_burst("--read-index lazy", "--on idle", 0);
    assert_eq!(json!([process["state"], queue["pending"]]), json!(["idle", 0]));
}

#[test]
fn where_the_evidence_does_not_tell_which_packet_hangs_that_is_said() {
    for (device, options, state, doubt) in [
        ("--read-index late --without occupancy", "", "waiting", "late-index"),
        ("--read-index early", "", "unknown", "early-index"),
        ("--read-index early", "--behind 2 --signals", "waiting", "early-index"),
        ("--break read-index-waits", "--before 3 --behind 2", "waiting", "early-index"),
    ] {
        let code = if state == "waiting" { 3 } else { 1 };
        let (process, queue, page, index) =
            after_burst(device, &format!("--on kernel {options}"), code);
        assert_eq!(
            json!([process["state"], queue["doubt"], queue["oldest"]]),
            json!([state, doubt, null]),
            "{device}"
        );
        assert!(page.lines().last().unwrap().contains("cannot tell"), "{page}");
        assert!(page.contains(&format!("#{index} ")), "{page}");
    }
}

#[test]
fn a_trace_of_a_hang_names_its_kernel_where_the_read_index_lags() {
    let machine = Machine::boot("--read-index late");
    let mut workload = machine.start("hsa-stall --on kernel");
    let recording = Recording::attach(&workload, "--no-probes");
    workload.release();
    workload.until_logged("stalled", 1);
    let index = workload.log().one("stalled").number("index");
    recording.until_saved(|trace| {
        trace.of("queue_sample").filter(|it| it["index"] == index).count() > 2
    });
    let (trace, truth) = (recording.stop(), machine.truth());
    let pairing = dispatches(&trace, &truth).none_wrong();
    assert!(
        pairing.pairs.iter().any(|(seen, real)| seen["index"] == index && real["end_ns"].is_null())
    );
    assert!(pairing.missing.is_empty() || trace.of("loss").count() > 0);
}

#[test]
fn what_cannot_be_looked_at_is_told_from_what_is_not_there() {
    let machine = Machine::boot("");
    let as_nobody = |line: &str| Finished::run(&mut machine.unprivileged(line));
    let job = format!("--job {}", 4_000_000_000 + std::process::id());
    as_nobody(&format!("hsatrace stuck {job}")).code(1).says("no such process uses a GPU");
    as_nobody("hsatrace stuck").code(0).says("no such process uses a GPU");
    as_nobody("hsatrace stuck -p 1").code(1);
    let roots = machine.start("hsa-load");
    as_nobody(&format!("hsatrace stuck -p {}", roots.pid())).code(1).says("no permission");
    let _own = Workload::start(machine.unprivileged("hsa-load"));
    let all = as_nobody("hsatrace stuck --for 100ms --format json").code(1);
    let all = all.says(&format!("GPU (pid {})", roots.pid())).says("kernel.yama.ptrace_scope");
    fs::write(machine.path("all.json"), &all.stdout).unwrap();
    let merged = as_nobody("hsatrace stuck --merge all.json").code(1).stdout;
    assert!(
        merged.contains(&format!("No verdict: pid {} could not be read", roots.pid())),
        "{merged}"
    );
    Finished::run(&mut hsatrace("stuck -p 4194305")).code(1).says("there is no process");
    Finished::run(&mut hsatrace("stuck --job train")).code(2).says("squeue");
    Finished::run(&mut hsatrace("stuck -- true")).code(2).says("-p PID");
    Finished::run(&mut hsatrace("stuck --merge /dev/null")).code(1).says("--format json");
}

#[test]
fn a_merge_of_part_of_a_job_has_no_verdict_and_an_inherited_rank_is_nobodys() {
    for (name, code, said) in [
        ("half-the-ranks.json", 1, "No verdict: ranks 8-15 of job 81723 were not seen"),
        ("nothing-seen.out", 1, "No verdict: no machine saw a process that uses a GPU."),
        ("one-unreadable.out", 1, "did not see everything; rank 0 of job 81723 was not seen"),
        ("no-answer.out", 1, "No verdict: 1 warning says that a machine did not see everything."),
        // The last release wrote this one.
        ("released.out", 3, "and rank 2 differs: ranks 0-1 wait in the collective"),
        ("all-rank-0.json", 3, "and pid 203 differs: pids 201,202,204 wait in the collective"),
    ] {
        let mut merge = hsatrace("stuck --merge");
        let page = Finished::run(merge.arg(in_checkout("tests/samples/merge").join(name)));
        let page = page.code(code).stdout;
        assert!(page.lines().last().unwrap().contains(said), "{name}: {page}");
    }
}

#[test]
fn retired_kernels_have_no_names_once_code_has_been_unloaded() {
    let machine = Machine::boot("");
    let mut workload = machine.start("hsa-reload --count 4 --every 2 --hang-at 3");
    workload.release();
    let stuck = || hsatrace(&format!("stuck -p {}", workload.pid()));
    let all = settled(stuck, |process| process["state"] == "waiting").json();
    let queue = held_queues(&all[0]).next().unwrap();
    let recent = queue["recent"].as_array().unwrap().iter().filter(|it| it["kind"] == "dispatch");
    assert_eq!(recent.map(|it| &it["symbol"]).collect::<Vec<_>>(), [&Value::Null; 3]);
    assert!(queue["oldest"]["symbol"].is_string(), "{queue}");
}
