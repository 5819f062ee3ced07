//! What is shipped for a fleet: the deployment files, and the queries of `docs/fleet.md`.

use std::{env, fs, io::Write, os::unix::fs::PermissionsExt, path::Path, process::Command};

use hsatrace_trace::{Dispatch, Kernel, Packet, Record, Session, Timing, Writer};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Finished, Records, hsatrace, in_checkout};

type Outcome = anyhow::Result<()>;

/// Each process is its user, its GPUs, its hours, its busy hours and its kernel.
fn write_log(top: &Path, host: &str, processes: &[(&str, u32, u32, u64, &str)]) -> Outcome {
    let line = |(pid, &(user, gpus, hours, busy, symbol)): (
        usize,
        &(&str, u32, u32, u64, &str),
    )| {
        let mut entry = json!({
            "kind": "process", "format_version": 1, "id": format!("{host}-{pid}"), "host": host,
            "pid": pid, "process": pid, "command": ["python"], "libraries": [], "user": user,
            "job": pid.to_string(), "namespace": &user[..1], "state": "ended", "open_time": "2026-03-01T00:00:00Z",
            "last_seen_time": format!("2026-03-01T{hours:02}:00:00Z"), "hangs": 0, "complete": true,
            "busy_ns": busy * 3_600_000_000_000, "dispatches": hours * 10, "code_objects": [],
        });
        (entry["gpu_ids"], entry["kernels"]) = ((0..gpus).collect(), json!({symbol: hours * 10}));
        format!("{entry}\n")
    };
    let folder = top.join(host).join("audit");
    fs::create_dir_all(&folder)?;
    Ok(fs::write(folder.join("1.jsonl"), (1..).zip(processes).map(line).collect::<String>())?)
}

fn write_trace(top: &Path, host: &str, kernel_ns: u64) -> Outcome {
    let mut writer = Writer::new(fs::File::create(top.join(format!("{host}.hsat")))?)?;
    let session = Session { id: host.into(), host: Some(host.into()), ..Session::default() };
    writer.write(&Record::Session(session.into()))?;
    for (name, timing, ns) in [
        ("gemm", Timing::Measured, kernel_ns - 1000),
        ("gemm", Timing::Measured, kernel_ns + 1000),
        ("gemm", Timing::Bounded, 9_000_000),
        ("scale", Timing::Measured, 9_000_000),
    ] {
        let (symbol, kernel) = (name.into(), name.into());
        let kernel = Some(
            Kernel { kernel_id: name.len() as u32, symbol, kernel, ..Kernel::default() }.into(),
        );
        let packet =
            Packet { start_ns: Some(5), end_ns: Some(5 + ns), timing, ..Packet::default() };
        writer.write(&Record::Dispatch(Dispatch { packet, kernel, ..Dispatch::default() }))?;
    }
    Ok(writer.flush()?)
}

/// `cargo xtask spark` runs this on Spark.
#[test]
fn the_documented_queries_give_the_right_answers() -> Outcome {
    let directory = TempDir::new()?;
    let (top, gemm) = (directory.path(), "_Z4gemmPf");
    // Ann's second process shares a GPU with her first.
    let shared = ("ann", 1, 1, 1, "scale");
    write_log(top, "a", &[("ann", 8, 2, 15, gemm), ("bob", 1, 10, 0, "scale"), shared])?;
    write_log(
        top,
        "b",
        &[("ann", 2, 3, 5, gemm), ("cy", 1, 4, 3, gemm), ("di", 1, 1, 1, "scale")],
    )?;
    fs::write(top.join("teams.csv"), "login,team\nann,llm\ncy,llm\nbob,vision\n")?;
    for (host, kernel_ns) in [("a", 20_000), ("b", 50_000)] {
        write_trace(top, host, kernel_ns)?;
        for line in [
            format!("audit --dir {host} --format parquet -o audit"),
            format!("export {host}.hsat --format parquet -o traces"),
        ] {
            Finished::run(hsatrace(&line).current_dir(top)).code(0);
        }
    }
    // Neither a narrower export, nor one of a log that has lost its lines, takes a row away.
    let export_again = |options: &str| {
        let line = format!("audit --dir a --format parquet -o audit {options}");
        Finished::run(hsatrace(&line).current_dir(top)).code(0)
    };
    export_again("--since 2026-03-01T09:00Z");
    export_again("--user ann --gpu 0");
    let by_namespace = Finished::run(hsatrace("audit --dir a --by namespace").current_dir(top));
    let rows = by_namespace.code(0).stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(rows.ends_with("a 16.000 2 30 b 10.000 1 100"), "{rows}");
    let other_export = fs::File::open(top.join("audit/process/host-a.parquet"))?;
    other_export.lock()?;
    let mut at_once = hsatrace("audit --dir a --format parquet -o audit");
    Finished::run(at_once.current_dir(top)).code(1).says("another export is replacing");
    other_export.unlock()?;
    write_log(top, "a", &[])?;
    export_again("");
    let page = fs::read_to_string(in_checkout("docs/fleet.md"))?;
    let blocks: Vec<_> =
        page.split("```sql\n").skip(1).filter_map(|b| b.split("```").next()).collect();
    let (python, tool, views) = match env::var("HSATRACE_TEST_SPARK_PYTHON") {
        Ok(python) => (python, "tests/tools/spark_query.py", blocks[1]),
        Err(_) => ("python3".into(), "tests/tools/duckdb_query.py", blocks[0]),
    };
    let mut engine = Command::new(python);
    let long =
        "SELECT count(*) FROM process WHERE last_seen_timestamp - open_timestamp > INTERVAL 3 HOUR";
    engine
        .arg(in_checkout(tool))
        .args(blocks[2..].iter().chain([&long]).map(|query| format!("{views}{query}")));
    // With no deadline, since Spark can take minutes to start.
    let output = engine.current_dir(top).output()?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let answers = Records::parse(&String::from_utf8(output.stdout)?);
    let expected = [
        json!([["llm", 26.0], ["vision", 10.0], ["(none)", 1.0]]),
        json!([["a", "bob", "2", 10.0, 0.0]]),
        json!([["b", 2, 50.0], ["a", 2, 20.0]]),
        json!([["ann", 2, 50], ["cy", 1, 40]]),
        json!([[2]]),
    ];
    assert_eq!(*answers, expected);

    let sums = Finished::run(hsatrace("audit --dir b --by user --format jsonl").current_dir(top));
    let hours = |sum: &Value| json!([sum["user"], sum["gpu_hours"]]);
    let sums: Value = sums.code(0).records().iter().map(hours).collect();
    assert_eq!(sums, json!([["ann", 6.0], ["cy", 4.0], ["di", 1.0]]));
    Ok(())
}

#[test]
fn the_slurm_epilog_keeps_its_job_and_never_drains_a_node() -> Outcome {
    let top = TempDir::new()?;
    write_log(top.path(), "a", &[("ann", 1, 1, 1, "k"), ("bob", 1, 1, 1, "k")])?;
    let program = Path::new(env!("CARGO_BIN_EXE_hsatrace"));
    // This segment was last written before the job began, and to read it would be an error.
    let old = fs::File::create(top.path().join("a/audit/0.jsonl"))?;
    writeln!(&old, r#"{{"format_version":99}}"#)?;
    old.set_modified(std::time::SystemTime::UNIX_EPOCH)?;
    let log = top.path().join("logger");
    fs::write(&log, "#!/bin/sh\necho \"syslog: $*\"")?;
    fs::set_permissions(log, fs::Permissions::from_mode(0o755))?;
    for dir in ["missing", "a"] {
        let mut epilog = Command::new(in_checkout("deploy/slurm/epilog.sh"));
        epilog.envs([("SLURM_JOB_ID", "2"), ("SLURMD_NODENAME", "a"), ("HSATRACE_OUT", "jobs")]);
        epilog.env("HSATRACE_DIR", dir).env("SLURM_JOB_START_TIME", "1772323200");
        epilog.env("PATH", env::join_paths([top.path(), &program.with_file_name("")])?);
        let logged = Finished::run(epilog.current_dir(&top)).code(0).stdout;
        assert_eq!(logged.contains("job 2 was not kept (status 1)"), dir == "missing", "{logged}");
    }
    let kept = Records::parse(&fs::read_to_string(top.path().join("jobs/2/a.jsonl"))?);
    assert_eq!(kept.one("process")["user"], "bob");
    Ok(())
}

#[test]
fn the_deployment_files_pass_their_checkers() -> Outcome {
    let top = TempDir::new()?;
    let read = |name: &str| fs::read_to_string(in_checkout(&format!("deploy/{name}")));
    let run = |program: &str, arguments: &[&str]| {
        Finished::run(Command::new(program).args(arguments).current_dir(&top)).code(0)
    };
    // The checker wants the program to exist.
    let unit = read("hsatrace.service")?
        .replace("/usr/local/bin/hsatrace", env!("CARGO_BIN_EXE_hsatrace"));
    fs::write(top.path().join("hsatrace.service"), unit)?;
    let complaints = run("systemd-analyze", &["verify", "./hsatrace.service"]).stderr;
    assert!(!complaints.contains("hsatrace"), "{complaints}");

    let dashboard: Value = serde_json::from_str(&read("grafana-dashboard.json")?)?;
    let panels = dashboard["panels"].as_array().into_iter().flatten();
    let rules = panels.map(|panel| json!({"alert": "panel", "labels": {"id": panel["id"].to_string()}, "expr": panel["targets"][0]["expr"]}));
    let rules =
        json!({"groups": [{"name": "panels", "rules": rules.collect::<Value>()}]}).to_string();
    fs::write(
        top.path().join("panels.yml"),
        rules.replace("$__rate_interval", "1m").replace("$__range", "1h"),
    )?;
    fs::write(top.path().join("alerts.yml"), read("alerts.yml")?)?;
    run("promtool", &["check", "rules", "alerts.yml", "panels.yml"]);
    fs::copy(in_checkout("tests/e2e/alerts_test.yml"), top.path().join("test.yml"))?;
    run("promtool", &["test", "rules", "test.yml"]);

    let to_json =
        "import json, sys, yaml; print(json.dumps(list(yaml.safe_load_all(sys.argv[1]))))";
    let monitor = run("python3", &["-c", to_json, &read("podmonitor.yaml")?]).json();
    let objects = run("python3", &["-c", to_json, &read("daemonset.yaml")?]).json();
    fs::write(
        top.path().join("config"),
        objects[1]["data"]["hsatrace.toml"].as_str().unwrap_or("?"),
    )?;
    let labels = &objects[2]["spec"]["template"]["metadata"]["labels"];
    for selector in [&monitor[0]["spec"]["selector"], &objects[3]["spec"]["podSelector"]] {
        assert_eq!(&selector["matchLabels"], labels);
    }
    let arguments = &objects[2]["spec"]["template"]["spec"]["containers"][0]["args"];
    let arguments: Vec<String> = serde_json::from_value(arguments.clone())?;
    let ours = |word: &String| word.replace("/etc/hsatrace/hsatrace.toml", "config");
    let mut check = hsatrace("");
    check.args(arguments.iter().map(ours)).arg("--check").current_dir(&top);
    assert!(Finished::run(&mut check).code(0).stdout.contains("metrics.kernel_names: false"));
    Ok(())
}
