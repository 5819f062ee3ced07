//! The daemon's audit log: who ran what, whatever befalls the process or the daemon.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::support::{
    Daemon, Fields, Finished, Machine, NOBODY, Running, Signal, audit, built, compile, eventually,
    hsatrace, http,
};

fn has_ended(entry: &Value) -> bool {
    entry["state"] == "ended"
}

#[test]
fn two_hundred_brief_processes_are_all_logged_with_their_exits() {
    let machine = Machine::boot("");
    let daemon = Daemon::start(&machine, "");
    let mut exits = BTreeMap::new();
    let mut run = |numbers: std::ops::Range<i32>| {
        let start = |n| {
            let (how, exit) = match n % 10 {
                0 => ("--signal 9".into(), json!([null, 9, NOBODY])),
                _ => (format!("--exit {n}"), json!([n, null, NOBODY])),
            };
            let process =
                Running::spawn(&mut machine.unprivileged(&format!("kfd-open --ms 50 {how}")));
            exits.insert(u64::from(process.pid()), exit);
            process
        };
        numbers.map(start).collect::<Vec<_>>().into_iter().for_each(|process| drop(process.wait()));
    };
    (0..9).for_each(|round| run(round * 20..round * 20 + 20));
    // These are gone before the daemon can read anything of them.
    daemon.freeze();
    run(180..200);
    let no_gpu = Running::spawn(&mut machine.command("sleep 0.05"));
    let outsiders = [no_gpu.pid(), daemon.pid()];
    no_gpu.wait();
    daemon.signal(Signal::CONT);

    let log = eventually("every process in the log", || {
        let log = audit(&daemon.dir);
        (log.iter().filter(|entry| has_ended(entry)).count() >= 200).then_some(log)
    });
    let exit = |entry: &Value| json!([entry["code"], entry["signal"], entry["uid"]]);
    assert_eq!(log.iter().map(|e| (e.number("pid"), exit(e))).collect::<BTreeMap<_, _>>(), exits);
    assert_eq!(log.len(), 200);
    assert!(log.iter().all(|entry| entry["command"][0].to_string().contains("kfd-open")));
    assert!(!outsiders.iter().any(|&pid| exits.contains_key(&pid.into())));
}

#[test]
fn a_long_process_has_exact_counts_and_can_be_looked_up() {
    let machine = Machine::boot("--gpus 2");
    let daemon = Daemon::start(&machine, "");
    let mut workload =
        machine.start("env SLURM_JOB_ID=81723 hsa-load --count 1000 --rate 2000 --kernel-us 300");
    let pid = workload.pid();
    daemon.entry(pid, |entry| entry["gpu_ids"] != json!([]));
    let began = Instant::now();
    workload.run();
    // The daemon must see its queue rest for twice as long as it can ever have paused.
    let rest_ns = (began.elapsed() * 2 + Duration::from_millis(500)).as_nanos() as u64;
    let seen = daemon.entry(pid, |entry| entry.number("dispatches") >= 1000);
    daemon.entry(pid, |entry| entry.number("sampled_ns") >= seen.number("sampled_ns") + rest_ns);
    workload.finish();
    let entry = daemon.entry(pid, has_ended);

    let truth = machine.truth().only(|packet| packet["type"] == "dispatch");
    let mut kernels = BTreeMap::<_, u64>::new();
    truth
        .iter()
        .filter_map(|p| p["kernel"].as_str())
        .for_each(|k| *kernels.entry(k).or_default() += 1);
    assert_eq!((&entry["kernels"], &entry["dispatches"]), (&json!(kernels), &json!(truth.len())));
    assert_eq!(
        json!([entry["likely_complete"], entry["code"], entry["user"]]),
        json!([true, 0, "root"])
    );
    let gpu = truth[0].number("gpu_id");
    assert_eq!(entry["gpu_ids"], json!([gpu]));
    assert!(entry.number("peak_vram_bytes") > 0 && entry.number("busy_ns") > 0, "{entry}");
    let mut text = machine.command("objcopy -I elf64-little -O binary -j .text");
    Finished::run(text.arg(built("kernels.hsaco")).arg("text")).code(0);
    let sum = Finished::run(&mut machine.command("sha256sum text")).stdout;
    assert_eq!(entry["code_objects"][0]["hash"], sum[..64]);

    let finds = |filter: &str| {
        daemon.run(&format!("audit {filter}")).code(0).stdout.contains("slurm:81723")
    };
    for filter in
        ["--since 1h", "--user root", "--user 0", "--job 81723", "--kernel gemm<float", "--by job"]
    {
        assert!(finds(filter), "{filter}");
    }
    assert!(finds(&format!("--gpu {gpu}")));
    for filter in
        ["--since 0s", "--until 1h", "--user nobody", "--job 8172", "--kernel conv", "--gpu 1"]
    {
        assert!(!finds(filter), "{filter}");
    }
}

#[test]
fn a_shared_gpu_counts_once_and_a_step_of_the_wall_clock_adds_nothing() {
    let machine = Machine::boot("");
    compile("stepped_clock.c", "-shared -fPIC", &machine.path("clock.so"));
    let mut command = machine.command("sh -c");
    command.arg(r#"STEPPED=stepped LD_PRELOAD="./clock.so $LD_PRELOAD" exec "$0" "$@""#);
    command.arg(hsatrace("").get_program());
    let (daemon, began) = (Daemon::start_with(command, &machine, ""), Instant::now());
    let [first, second] = [(); 2].map(|()| machine.start("env SLURM_JOB_ID=7 RANK=0 hsa-load"));
    let pids = [first.pid(), second.pid()];
    // They inherited one rank.
    let before = daemon.entry(pids[1], |it| it["gpu_ids"] != json!([]) && it["rank"].is_null());
    first.finish();
    daemon.entry(pids[0], has_ended);
    fs::write(machine.path("stepped"), "").unwrap();
    second.finish();
    let after = daemon.entry(pids[1], has_ended);
    let elapsed = began.elapsed().as_secs_f64();

    let time = |entry: &Value, field| humantime::parse_rfc3339(entry.text(field)).unwrap();
    let step = time(&after, "open_time").duration_since(time(&before, "open_time")).unwrap();
    assert_eq!(step.as_secs_f64().round(), 3600.0);
    let own = time(&after, "end_time").duration_since(time(&after, "open_time")).unwrap();
    for by in ["user", "job"] {
        let sums = daemon.run(&format!("audit --by {by} --format jsonl")).code(0).records();
        let seconds = sums[0]["gpu_hours"].as_f64().unwrap() * 3600.0;
        assert!((own.as_secs_f64() - 1e-3..elapsed).contains(&seconds), "{seconds} of {elapsed}");
    }
}

#[test]
fn gpus_that_the_runtime_only_touched_are_not_charged() {
    let machine = Machine::boot("--gpus 4");
    let daemon = Daemon::start(&machine, "");
    let mut workload = machine.start("env RANK=2 WORLD_SIZE=4 hip-train --count 20");
    let pid = workload.pid();
    workload.run();
    daemon
        .entry(pid, |entry| entry["peak_vram_bytes"].is_number() && entry["kernels"] != json!({}));
    workload.finish();

    let own = machine.truth().only(|packet| packet["kernel"].is_string());
    assert_eq!(daemon.entry(pid, has_ended)["gpu_ids"], json!([own[0]["gpu_id"]]));
}

#[test]
fn a_link_that_another_user_planted_is_not_taken_for_the_directory() {
    let machine = Machine::boot("");
    std::fs::create_dir(machine.path("victim")).unwrap();
    Finished::run(&mut machine.unprivileged("ln -s victim planted")).code(0);
    for dir in ["planted", "planted/state"] {
        let refusal = Finished::run(&mut machine.hsatrace(&format!("daemon --dir {dir}")));
        refusal.code(1).says("planted is a link that another user may have planted");
    }
    assert_eq!(std::fs::read_dir(machine.path("victim")).unwrap().count(), 0);
}

#[test]
fn counts_that_may_be_short_are_not_called_complete() {
    let machine = Machine::boot("");
    let daemon = Daemon::start(&machine, "");
    let mut lapping = machine.start("hsa-load --count 500 --queue-size 64");
    daemon.entry(lapping.pid(), |entry| entry["busy_ns"].is_number());
    daemon.freeze();
    lapping.run();
    daemon.signal(Signal::CONT);
    eventually("a counted loss", || (daemon.metric("lost_records_total") > 400.0).then_some(()));
    let hasty = Running::spawn(&mut machine.command("hsa-load --quiet --rate 200 --duration 99"));
    daemon.entry(hasty.pid(), |entry| entry.number("dispatches") > 250);
    daemon.freeze();
    let launched = || machine.truth().of("packet").filter(|it| it["pid"] == hasty.pid()).count();
    let before = launched();
    hasty.until("launches that the daemon cannot see", |_| launched() >= before + 60);
    hasty.signal(Signal::TERM);
    let pids = [lapping.pid(), hasty.pid()];
    hasty.wait();
    daemon.signal(Signal::CONT);
    lapping.finish();
    for pid in pids {
        assert_eq!(daemon.entry(pid, has_ended)["likely_complete"], false);
    }
}

#[test]
fn a_killed_daemon_loses_no_process_and_counts_none_twice() {
    let machine = Machine::boot("");
    let first = Daemon::start(&machine, "");
    let mut lasting = machine.start("hsa-load --count 100");
    let (leaving, pid) = (machine.start("kfd-open"), lasting.pid());
    let left = leaving.pid();
    first.entry(pid, |entry| entry["gpu_ids"] != json!([]));
    lasting.run();
    let before = first.entry(pid, |entry| {
        entry["kernels"].as_object().unwrap().values().flat_map(Value::as_u64).sum::<u64>() == 100
    });
    first.entry(left, |_| true);
    first.run("daemon").code(1).says("another daemon uses");
    let dir = first.dir.clone();
    first.end(Signal::KILL);
    leaving.finish();
    assert_eq!(audit(&dir).one("gap")["end_time"], Value::Null);

    let second = Daemon::start(&machine, "");
    let vanished = second.entry(left, |entry| entry["state"] == "vanished");
    assert_eq!(json!([vanished["code"], vanished["end_time"]]), json!([null, null]));
    lasting.finish();
    let after = second.entry(pid, has_ended);
    for field in ["id", "open_time", "kernels"] {
        assert_eq!(after[field], before[field]);
    }
    assert_eq!(json!([after["code"], after["likely_complete"]]), json!([0, false]));
    let gap = audit(&dir).one("gap").clone();
    assert!(gap.text("start_time") < gap.text("end_time"));
    second.end(Signal::TERM).code(0);
}

/// In a pid namespace, so that no other test's process holds a descriptor.
#[test]
fn a_thousand_processes_leave_descriptors_threads_and_memory_as_they_were() {
    let machine = Machine::boot("");
    fs::write(machine.path("config"), "[recorder]\nwindow = '1s'").unwrap();
    let script = r#""$0" daemon --dir state --config config &
        for count in 200 1000; do
            read -r _; seq $count | xargs -P 20 -I{} kfd-open --ms 30 --log /dev/null
        done; read -r _"#;
    let mut shell = machine.command("unshare --pid --fork --kill-child --mount-proc sh -c");
    let mut shell = Running::spawn(shell.arg(script).arg(hsatrace("").get_program()));
    shell.until_stderr("hsatrace: attached");
    let path = format!("/proc/{}/root/proc/2", shell.pid());
    let count = |folder| fs::read_dir(format!("{path}/{folder}")).unwrap().count();
    let resident_pages = || -> u64 {
        fs::read_to_string(format!("{path}/statm"))
            .unwrap()
            .split(' ')
            .nth(1)
            .unwrap()
            .parse()
            .unwrap()
    };
    // The log itself is opened at its first line.
    let baseline = [count("fd") + 1, count("task")];
    let pages = [200, 1200].map(|total| {
        shell.release();
        let lines = || fs::read_to_string(machine.path("state/audit/0000000001.jsonl")).ok();
        eventually("every line", || lines().filter(|text| text.lines().count() >= total));
        let is_back = || count("fd") <= baseline[0] && count("task") <= baseline[1];
        eventually("the baseline", || is_back().then_some(()));
        resident_pages()
    });
    let log = audit(&machine.path("state"));
    let ended = log.iter().filter(|entry| entry["code"] == 0);
    let pids: BTreeSet<_> = ended.map(|entry| entry.number("pid")).collect();
    assert_eq!((log.len(), pids.len()), (1200, 1200));
    assert!(pages[1] < pages[0] + 1024, "{pages:?}");
}

#[test]
fn a_process_with_a_device_node_of_its_own_is_found() {
    let machine = Machine::boot("");
    let daemon = Daemon::start_with(hsatrace(""), &machine, "");
    let mut workload = machine.start("hsa-load --count 50");
    let pid = workload.pid();
    daemon.entry(pid, |entry| entry["gpu_ids"] != json!([]));
    workload.run();
    daemon.entry(pid, |entry| entry.number("dispatches") >= 50);
    workload.signal(Signal::TERM);
    assert_eq!(daemon.entry(pid, has_ended)["signal"], 15);
}

#[test]
fn a_full_disk_is_reported_and_loses_nothing() {
    let machine = Machine::boot("");
    fs::create_dir(machine.path("state")).unwrap();
    Finished::run(&mut machine.command("mount -t tmpfs -o size=256k,mode=700 small state")).code(0);
    let daemon = Daemon::start(&machine, "");
    let filler = daemon.dir.join("filler");
    fs::write(&filler, vec![0; 1 << 20]).unwrap_err();
    let process = Running::spawn(&mut machine.command("kfd-open --exit 3"));
    let pid = process.pid();
    process.wait();
    daemon.until_stderr("No space left");
    eventually("bad health", || (http(&daemon.address(), "GET /healthz").0 == 503).then_some(()));
    assert_eq!(daemon.metric("audit_failing"), 1.0);
    fs::remove_file(filler).unwrap();
    assert_eq!(daemon.entry(pid, has_ended)["code"], 3);
    eventually("good health", || (http(&daemon.address(), "GET /healthz").0 == 200).then_some(()));
}
