//! The daemon's metrics, events, flight recorder and rules.

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};

use crate::support::{
    Daemon, Fields, Finished, Machine, Records, Running, Signal, eventually, hsatrace, http,
    in_checkout,
};

fn dump(path: &Path, pid: u32) -> Records {
    Finished::run(hsatrace("dump").arg(path)).code(0).records().only(|record| record["pid"] == pid)
}

fn start_prometheus(machine: &Machine, daemon: &Daemon) -> (Running, String) {
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "500ms"},
        "rule_files": [in_checkout("deploy/alerts.yml")],
        "scrape_configs": [{"job_name": "hsatrace", "static_configs": [{"targets": [daemon.address()]}]}],
    });
    fs::write(machine.path("prometheus.yml"), config.to_string()).expect("our own directory");
    let mut command = Command::new("prometheus");
    command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=series"]);
    command.arg("--web.listen-address=127.0.0.1:0").current_dir(machine.path(""));
    let prometheus = Running::spawn(&mut command);
    prometheus.until_stderr("TLS is disabled");
    let log = prometheus.stderr();
    let line = log.lines().find(|line| line.contains("Listening on")).expect("an address");
    let address = line.rsplit("address=").next().unwrap_or_default().to_owned();
    (prometheus, address)
}

#[test]
fn a_hang_starts_the_alert_and_its_crash_names_the_kernels_in_flight() {
    let machine = Machine::boot("");
    let config = "[watch]\nhang_after = '2s'\n[recorder]\nwindow = '2s'\nafter = '100ms'";
    let daemon = Daemon::start(&machine, config);
    let (_prometheus, address) = start_prometheus(&machine, &daemon);
    let mut workload = machine
        .start("env SLURM_JOB_ID=7 SLURM_JOB_PARTITION=mi300 hsa-load --count 30 --hang-at 22");
    let pid = workload.pid();
    daemon.entry(pid, |entry| entry["gpu_ids"] != json!([]));
    workload.release();

    let file = daemon.incident(&format!("hang-{pid}"));
    let report = Finished::run(hsatrace("report --format json").arg(&file)).code(0).json();
    assert_eq!(report["verdicts"][0]["suspects"], json!([pid]));
    Finished::run(hsatrace("export --format parquet -o").args([&machine.path("out"), &file]))
        .code(0);
    assert!(["verdict", "thread_group"].iter().all(|it| machine.path("out").join(it).exists()));
    let hang = dump(&file, pid);
    let truth =
        machine.truth().only(|packet| packet["type"] == "dispatch" && packet["end_ns"].is_null());
    let hung = truth.one("packet");
    let oldest = hang.of("dispatch").find(|dispatch| dispatch["index"] == 22).unwrap();
    assert_eq!(json!([oldest["symbol"], oldest["end_ns"]]), json!([hung["kernel"], null]));
    daemon.until_stderr(&format!("oldest is {}", oldest.text("kernel")));

    let get = |path: &str| serde_json::from_str::<Value>(&http(&address, &format!("GET {path}")).1);
    let alert = eventually("the alert", || {
        let alerts = get("/api/v1/alerts").ok()?["data"]["alerts"].as_array()?.clone();
        alerts.into_iter().find(|alert| alert["labels"]["alertname"] == "GpuProcessHung")
    });
    // `fleet.rs` runs the five minutes that it then waits.
    assert_eq!(alert["state"], "pending");
    let labels = ["claimed", "job_id", "job_user", "job_partition", "gpu_id"]
        .map(|name| alert["labels"].text(name));
    assert_eq!(labels, ["true", "7", "root", "mi300", &hung["gpu_id"].to_string()]);

    let page = http(&daemon.address(), "GET /metrics").1;
    fs::write(machine.path("page"), &page).unwrap();
    Finished::run(machine.command("sh -c").arg("promtool check metrics < page")).code(0);
    // The 22 that ended go round six kernels, of which five are shown.
    assert_eq!(daemon.metric("kernel_dispatches_total"), 19.0);
    let refused =
        ["POST /metrics", "GET /snapshot"].map(|request| http(&daemon.address(), request).0);
    assert_eq!(refused, [405, 404]);
    for file in ["deploy/alerts.yml", "deploy/grafana-dashboard.json", "docs/daemon.md"] {
        let text = fs::read_to_string(in_checkout(file)).unwrap();
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        for name in words.filter(|word| word.len() > 9 && word.starts_with("hsatrace_")) {
            assert!(page.contains(&format!("# TYPE {name} ")), "{file} has {name}");
        }
    }

    // By now the ring has long forgotten the launch.
    workload.signal(Signal::SEGV);
    let crash = daemon.incident(&format!("crash-{pid}"));
    let report = Finished::run(hsatrace("report --format json").arg(crash)).code(0).json();
    let is_ours = |finding: &&Value| finding["id"] == "crash" && finding["pid"] == pid;
    let finding = report["findings"].as_array().unwrap().iter().find(is_ours).unwrap();
    assert!(finding.text("text").contains("Kernels in flight"), "{finding}");
    assert_eq!(finding["symbol"], hung["kernel"]);
    assert_eq!(daemon.entry(pid, |entry| entry["signal"] == 11)["hangs"], 1);
}

#[test]
fn a_gpu_fault_is_saved_within_the_rate_limit() {
    let machine = Machine::boot("");
    let daemon = Daemon::start(&machine, "[recorder]\nafter = '1ms'\nsnapshots_per_hour = 1");
    let workload = machine.start("hsa-load");
    let pid = workload.pid();
    daemon.entry(pid, |_| true);
    let fault = format!("smi 0 {pid} 1 {pid:x}:hsa-load");
    machine.control(&fault);
    assert_eq!(
        dump(&daemon.incident(&format!("fault-{pid}")), pid).one("gpu_event")["event"],
        "fault"
    );
    machine.control(&fault);
    daemon.until_stderr("snapshots_per_hour is used up");
    assert_eq!(daemon.metric("gpu_events_total"), 2.0);
    assert_eq!(fs::read_dir(daemon.dir.join("incidents")).unwrap().count(), 1);
}

#[test]
fn rules_probe_only_what_they_pick_and_follow_a_reload() {
    let machine = Machine::boot("");
    let daemon = Daemon::start(&machine, "[audit]\narguments = false");
    let picks = |name| format!("--count 20 --log-calls --mappings {name}");
    let mut workloads = [61, 62].map(|name| machine.start(&format!("hsa-load {}", picks(name))));
    let pids = workloads.each_ref().map(|workload| workload.pid());
    for pid in pids {
        assert_eq!(
            daemon.entry(pid, |entry| entry["gpu_ids"] != json!([]))["command"],
            json!(["hsa-load"])
        );
    }
    let rule = "[[probe]]\nuser = 'root'\ncommand = 'hsa-load*--log-calls --mappings 61'";
    daemon.reload(rule, "reloaded the config");
    daemon.reload("[watch]\nhang_after = soon", "line 2 (`hang_after = soon`)");
    assert_eq!(daemon.metric("config_stale"), 1.0);

    let file = machine.path("now.hsat");
    let snapshot_with = |pid, what: &str, holds: &dyn Fn(&Value) -> bool| {
        eventually(what, || {
            daemon.run(&format!("snapshot -o {}", file.display())).code(0);
            Some(dump(&file, pid)).filter(|records| records.iter().any(holds))
        })
    };
    snapshot_with(pids[0], "probes", &|record| record["cause"] == "the probes are in place");
    workloads.iter_mut().for_each(|workload| workload.run());
    for (pid, source) in pids.into_iter().zip(["probe", "poll"]) {
        let records =
            snapshot_with(pid, "packets", &|r| r["kind"] == "dispatch" && r["index"] == 19);
        let named = records.of("dispatch").filter(|dispatch| dispatch["symbol"].is_string());
        assert_eq!(named.map(|dispatch| dispatch.text("source")).collect::<Vec<_>>(), [source; 20]);
        assert!(!records.iter().any(|record| record.to_string().contains("--log-calls")));
    }
    daemon.reload("", "reloaded the config");
    snapshot_with(pids[0], "no probes", &|record| record["cause"] == "no rule picks it any more");
    Finished::run(&mut machine.unprivileged("hsatrace snapshot --dir state -o theirs"))
        .code(1)
        .says("only root");
    workloads.into_iter().for_each(|workload| drop(workload.finish()));
}

#[test]
fn only_the_counts_of_a_probed_process_are_complete() {
    let machine = Machine::boot("");
    let daemon = Daemon::start(&machine, "[[probe]]\ncommand = '--log-calls'");
    let mut workloads = ["--log-calls", ""].map(|it| machine.start(&format!("hsa-load {it}")));
    let pids = workloads.each_ref().map(|workload| workload.pid());
    pids.iter().for_each(|&pid| drop(daemon.entry(pid, |entry| entry["gpu_ids"] != json!([]))));
    let file = machine.path("now.hsat");
    eventually("probes", || {
        daemon.run(&format!("snapshot -o {}", file.display())).code(0);
        dump(&file, pids[0]).iter().any(|it| it["cause"] == "the probes are in place").then_some(())
    });
    workloads.iter_mut().for_each(|workload| workload.run());
    for pid in pids {
        assert_eq!(daemon.entry(pid, |entry| entry.number("dispatches") >= 100)["complete"], false);
    }
    workloads.into_iter().for_each(|workload| drop(workload.finish()));
    let complete =
        pids.map(|pid| daemon.entry(pid, |it| it["state"] == "ended")["complete"].take());
    assert_eq!(complete, [true, false]);
}

#[test]
fn waits_use_up_neither_the_snapshot_of_a_crash_nor_those_of_another_job() {
    let machine = Machine::boot("");
    let config = "[watch]\nhang_after = '1s'\n[recorder]\nafter = '1ms'\nsnapshots_per_hour = 1";
    let daemon = Daemon::start(&machine, config);
    let hang = |job: u32| {
        let mut workload = machine.start(&format!("env SLURM_JOB_ID={job} hsa-load --hang-at 2"));
        workload.release();
        workload
    };
    let first = hang(1);
    daemon.incident(&format!("hang-{}", first.pid()));
    let second = hang(1);
    daemon.until_stderr("snapshots_per_hour is used up");
    let other = hang(2);
    daemon.incident(&format!("hang-{}", other.pid()));
    second.signal(Signal::SEGV);
    daemon.incident(&format!("crash-{}", second.pid()));
}
