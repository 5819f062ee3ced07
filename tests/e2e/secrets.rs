//! "Can I attach this to a ticket?" No output has a token, and each has the model's name.

use std::{fs, io::Read, path::Path, process::Command};

use base64::{Engine, engine::general_purpose::STANDARD};
use hsatrace_trace::{Reader, Record, Writer};
use serde_json::json;
use tempfile::TempDir;

use crate::{
    support::{Daemon, Finished, Machine, Receiver, Recording, Signal, Workload, hsatrace},
    version_1::sample,
};

const MODEL: &str = "Llama-3.1-8B";
/// Every token has this in it.
const SECRET: &str = "Zq7Zq7";
/// By an option's name, by shape, and in a URL.
const ARGUMENTS: [&str; 5] =
    [MODEL, "--api-key", "Zq7Zq7a", "hf_Zq7Zq7bcdefghijklmnopqrstuvwxyzABCD", "s3://a:Zq7Zq7c@h"];

#[track_caller]
fn assert_masked(what: &str, bytes: &[u8], has_command: bool) {
    let text = String::from_utf8_lossy(bytes);
    assert!(!text.contains(SECRET), "{what} has a token");
    assert!(!has_command || text.contains(MODEL), "{what} lacks the model: {text}");
}

/// All that a file or a directory holds, unpacked.
fn contents(path: &Path) -> Vec<u8> {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().flat_map(|it| contents(&it.unwrap().path())).collect();
    }
    let mut bytes = fs::read(path).unwrap_or_default();
    match path.extension().and_then(|ending| ending.to_str()) {
        Some("parquet") => {
            let rows = hsatrace_formats::table::rows(fs::File::open(path).unwrap()).unwrap();
            bytes.extend(rows.flat_map(|row| row.unwrap().to_string().into_bytes()));
        }
        Some("hsat") => {
            let records = Reader::new(fs::File::open(path).unwrap()).unwrap();
            bytes
                .extend(records.flat_map(|record| json!(record.unwrap()).to_string().into_bytes()));
        }
        Some("html") => {
            let page = String::from_utf8(bytes.clone()).unwrap();
            let packed = page.split(r#"id="packed-data">"#).nth(1).unwrap().split('<').next();
            let packed = STANDARD.decode(packed.unwrap()).unwrap();
            flate2::read::GzDecoder::new(&packed[..]).read_to_end(&mut bytes).unwrap();
        }
        _ => {}
    }
    bytes
}

/// Runs every command that reads a trace.
fn assert_offline_commands_mask(input: &Path) {
    let out = TempDir::new().unwrap();
    let run = |line: &str| Finished::run(hsatrace(line).arg(input).current_dir(&out)).code(0);
    for (line, has_command) in [("dump", true), ("report", false), ("report --format json", true)] {
        assert_masked(line, run(line).stdout.as_bytes(), has_command);
    }
    run("report --format html -o page.html");
    assert_masked("the page", &contents(&out.path().join("page.html")), true);
    for format in ["perfetto", "json", "rocpd", "parquet", "chrome", "csv", "ctf"] {
        run(&format!("export --format {format} -o {format}"));
        let has_command = !["chrome", "csv", "ctf"].contains(&format);
        assert_masked(format, &contents(&out.path().join(format)), has_command);
    }
}

#[test]
fn no_live_command_gives_a_token_away() {
    let (machine, receiver) = (Machine::boot(""), Receiver::start());
    let endpoint = format!("http://ann:{SECRET}%2F@{}", receiver.address());
    let daemon = Daemon::start(&machine, &format!("[otlp]\nendpoint = '{endpoint}'"));
    let mut command = machine.command("python3");
    command.arg(crate::support::in_checkout("tests/e2e/programs/worker.py")).args(ARGUMENTS);
    let mut workload = Workload::start(command);
    let pid = workload.pid();
    let recording = Recording::attach(&workload, "");
    workload.run();
    for line in ["ps", "ps --format json", "stuck", "stuck --format json", "trace", "doctor"] {
        let time = if line == "doctor" { "" } else { "--duration 200ms" };
        let done = Finished::run(&mut machine.hsatrace(&format!("{line} {time} -p {pid}")));
        let has_command = line.ends_with("json") || line == "trace";
        assert_masked(line, (done.stdout + &done.stderr).as_bytes(), has_command);
    }
    let trace = recording.stop();
    assert_masked("the trace", &contents(&trace.path), true);

    let refused = receiver.answer("401 Unauthorized", b"who?");
    assert!(refused.head.contains(&STANDARD.encode(format!("ann:{SECRET}/"))), "{}", refused.head);
    assert_masked("an event", &refused.body, true);
    daemon.until_stderr("http://ann:***@");
    daemon.entry(pid, |_| true);
    daemon.run(&format!("snapshot -o {}", daemon.dir.join("now.hsat").display())).code(0);
    assert_masked("the daemon's files", &contents(&daemon.dir), true);
    drop(receiver);
    assert_masked("its notices", daemon.end(Signal::TERM).stderr.as_bytes(), false);
}

#[test]
fn what_an_earlier_release_or_another_tool_kept_is_masked_when_it_is_read() {
    let top = TempDir::new().unwrap();
    let (old, command) = (top.path().join("old.hsat"), ARGUMENTS.map(String::from).to_vec());
    let mut writer = Writer::new(Vec::new()).unwrap();
    for mut record in hsatrace_analysis::synthetic::Job::default().steps(3) {
        if let Record::Process(process) = &mut record {
            process.command.extend(command.clone());
        }
        writer.write(&record).unwrap();
    }
    fs::write(&old, writer.finish().unwrap()).unwrap();
    assert_offline_commands_mask(&old);

    let run = |line: &str| Finished::run(hsatrace(line).current_dir(&top));
    run("export old.hsat --format rocpd -o theirs").code(0);
    let database = top.path().join("theirs/4000_results.db");
    let sqlite = |sql: &str| Finished::run(Command::new("sqlite3").arg(&database).arg(sql)).code(0);
    let table = sqlite(
        "SELECT name FROM sqlite_master WHERE type = 'table' AND name LIKE '%info_process%'",
    );
    sqlite(&format!("UPDATE `{}` SET command = 'vllm {}'", table.stdout.trim(), command.join(" ")));
    assert_offline_commands_mask(&database);

    let log = fs::read_to_string(sample("audit/1.jsonl")).unwrap();
    let words = format!(r#""command":{},"x":["#, json!(command));
    fs::create_dir(top.path().join("audit")).unwrap();
    fs::write(top.path().join("audit/1.jsonl"), log.replace(r#""command":["#, &words)).unwrap();
    for line in ["audit --dir .", "audit --dir . --format jsonl"] {
        assert_masked(line, run(line).code(0).stdout.as_bytes(), true);
    }
    run("audit --dir . --format parquet -o tables").code(0);
    assert_masked("the tables", &contents(&top.path().join("tables")), true);

    let seen = json!([{"kind": "process", "pid": 1, "process": 1, "command": command, "libraries": [], "state": "idle", "queues": []}]);
    fs::write(top.path().join("stuck.json"), seen.to_string()).unwrap();
    let merged = run("stuck --merge stuck.json --format json").code(0);
    assert_masked("a merge", merged.stdout.as_bytes(), true);
}
