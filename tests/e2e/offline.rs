//! `dump`, `report` and `diff` on files: statuses, messages and outputs.

use std::{
    fs,
    os::unix::fs::{MetadataExt, lchown, symlink},
    process::Command,
};

use hsatrace_analysis::synthetic::{Fault, Job};
use hsatrace_trace::Writer;
use tempfile::TempDir;

use crate::support::{Finished, NOBODY, hsatrace};

/// A directory with `good`, a trace of a healthy job, and `slow`, with a slower kernel.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        let desk = Self(TempDir::new().expect("a temporary directory"));
        for (name, fault) in [("good", None), ("slow", Some(Fault::SlowKernel))] {
            let mut writer = Writer::new(Vec::new()).expect("memory");
            for (place, record) in (Job { fault, ..Job::default() }).steps(100).enumerate() {
                writer.write(&record).expect("memory");
                if place % 5000 == 4999 {
                    writer.flush().expect("memory");
                }
            }
            desk.put(name, &writer.finish().expect("memory"));
        }
        desk
    }

    fn put(&self, name: &str, bytes: &[u8]) {
        fs::write(self.0.path().join(name), bytes).expect("our own directory");
    }

    fn get(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).expect("the file")
    }

    fn run(&self, arguments: &str) -> Finished {
        Finished::run(hsatrace(arguments).current_dir(&self.0))
    }

    /// Runs a line of bash in which `$0` is hsatrace.
    fn shell(&self, line: &str) -> Finished {
        let mut bash = Command::new("bash");
        bash.args(["-o", "pipefail", "-c", line, env!("CARGO_BIN_EXE_hsatrace")]);
        Finished::run(bash.current_dir(&self.0))
    }
}

#[test]
fn a_directory_stands_for_its_one_trace_and_the_outputs_ending_gives_the_format() {
    let desk = Desk::new();
    desk.shell("mkdir a b && cp good a/x.hsat && cp slow b/x.hsat").code(0);
    desk.run("diff a b -o diff.json").code(0);
    assert_eq!(desk.get("diff.json"), desk.run("diff good slow --format json").stdout.as_bytes());
    desk.run("report a -o report.JSON").code(0);
    assert_eq!(desk.get("report.JSON"), desk.run("report good --format json").stdout.as_bytes());
    desk.shell("cp slow a/y.hsat").code(0);
    desk.run("dump a").code(1).says("it holds 2 traces: name one");
}

#[test]
fn a_run_in_several_formats_counts_once_and_none_of_its_files_is_overwritten() {
    let desk = Desk::new();
    for format in ["csv", "json", "rocpd"] {
        desk.run(&format!("export good --format {format} -o out")).code(0);
    }
    let count = |files: &str| {
        let report = desk.shell(&format!("$0 report {files} --format json")).code(0).json();
        let kernels = report["kernels"].as_array().unwrap();
        kernels.iter().map(|kernel| kernel["dispatches"].as_u64().unwrap()).sum::<u64>()
    };
    assert_eq!([count("out/*"), count("out"), count("out/*.db ./out/*.json")], [9900; 3]);
    for command in ["report", "diff good"] {
        let line = format!("$0 {command} out/*_kernel_trace.csv -o out/*_hip_api_trace.csv");
        desk.shell(&line).code(1).says("it is also an input");
    }
}

#[test]
fn progress_is_shown_on_a_terminal_and_only_there() {
    let desk = Desk::new();
    let line = "export good --format perfetto -o out";
    let shown = desk
        .shell(&format!(r#"TERM=xterm script -qec "stty cols 80; $0 {line}" /dev/null"#))
        .code(0);
    assert!(shown.stdout.contains("reading ") && shown.stdout.contains("%, "), "{}", shown.stdout);
    assert!(!desk.run(line).code(0).stderr.contains("reading"));
}

#[test]
fn a_damaged_or_cut_trace_opens_and_says_so() {
    let desk = Desk::new();
    let mut bytes = desk.get("good");
    desk.put("cut", &bytes[..bytes.len() - 9]);
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    desk.put("damaged", &bytes);
    assert_eq!(desk.run("dump good").code(0).stderr, "");
    assert_eq!(desk.run("dump cut").code(0).says("cut short").records().of("end").count(), 0);
    assert_eq!(desk.run("report cut --format json").code(0).json()["complete"], false);
    let report = desk.run("report damaged --format json").code(0).says("bytes were skipped").json();
    assert!(report["lost"][0]["count"].is_null());
    assert_eq!(report["findings"], serde_json::json!([]), "a hole is no idle gap");
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let desk = Desk::new();
    desk.put("empty", b"");
    desk.put("stub", &desk.get("good")[..100]);
    desk.run("report empty").code(1).says("the file is empty");
    desk.run("dump stub").code(1).says("nothing in it is readable");
    desk.run("diff good absent").code(1).says("cannot read absent");
    desk.run("report good --from 1h").code(1).says("past the end");
    desk.run("report good --from 2s --to 1s").code(2).says("--to must be later");
    desk.run("report good -o ./good").code(1).says("also an input");
    desk.run("report good absent -o out").code(1);
    assert!(!desk.0.path().join("out").exists());
}

#[test]
fn times_and_files_as_people_type_them_give_the_same_report() {
    let desk = Desk::new();
    let clean = desk.run("report good --from 500ms --to 1s --format json").code(0).json();
    assert_eq!(clean["duration_ns"], 500_000_000);
    assert_eq!(desk.run("report good ./good --from 0.5 --to 1.0s --format JSON").json(), clean);
}

#[test]
fn fail_over_gives_status_3_even_into_a_closed_pipe() {
    let desk = Desk::new();
    let diff = desk.run("diff good slow --fail-over 5% --format json").code(3).json();
    assert_eq!(diff["findings"][0]["symbol"], "attn_fwd");
    desk.run("diff good slow --fail-over 30").code(0);
    desk.run("diff slow good --fail-over 5").code(0);
    desk.shell("$0 diff good slow --fail-over 5 | true").code(3);
    assert_eq!(
        desk.shell("cat good | $0 dump /dev/stdin | tail -1").code(0).records().one("end")["reason"],
        "duration"
    );
    assert_eq!(desk.shell("$0 dump good | head -1").code(0).stderr, "");
}

#[test]
fn an_output_may_be_a_stream() {
    let desk = Desk::new();
    let page = desk.run("report good").code(0).stdout;
    let appended = desk.shell("echo first >log; $0 report good -o /dev/stdout >>log; cat log");
    assert_eq!(appended.code(0).stdout, format!("first\n{page}"));
    assert_eq!(desk.shell("mkfifo pipe; cat pipe & $0 report good -o pipe; wait").stdout, page);
}

#[test]
fn under_sudo_an_output_is_the_users_and_no_other_users_link_is_followed() {
    let desk = Desk::new();
    desk.shell("SUDO_UID=1234 SUDO_GID=567 $0 report good -o mine").code(0);
    let mine = fs::metadata(desk.0.path().join("mine")).unwrap();
    assert_eq!((mine.uid(), mine.gid(), mine.mode() & 0o777), (1234, 567, 0o600));
    let (link, before) = (desk.0.path().join("planted"), desk.get("slow"));
    symlink("slow", &link).unwrap();
    lchown(&link, Some(NOBODY), None).unwrap();
    desk.run("report good -o planted").code(1).says("another user may have planted");
    assert!(desk.get("slow") == before);
}
