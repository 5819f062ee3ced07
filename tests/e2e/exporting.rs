//! `hsatrace export` as a command. What each format holds is tested in `crates/formats`.

use std::{fs, path::Path};

use tempfile::TempDir;

use crate::support::{Finished, hsatrace};

const KERNELS: &str = "\"Kind\",\"Agent_Id\",\"Kernel_Name\",\"Start_Timestamp\",\"End_Timestamp\"
\"KERNEL_DISPATCH\",\"Agent 2\",\"early\",1000000000,1000001000
\"KERNEL_DISPATCH\",\"Agent 2\",\"late\",4000000000,4000001000
";

fn with_input() -> TempDir {
    let directory = TempDir::new().expect("a temporary directory");
    fs::write(directory.path().join("7_kernel_trace.csv"), KERNELS).expect("our own directory");
    directory
}

fn export(directory: &TempDir, arguments: &str) -> Finished {
    Finished::run(hsatrace(&format!("export {arguments}")).current_dir(directory))
}

fn entries(directory: &Path) -> usize {
    fs::read_dir(directory).expect("our own directory").count()
}

#[test]
fn each_format_writes_its_file_or_directory() {
    let directory = with_input();
    for (format, out, made) in [
        ("perfetto", "a", "a"),
        ("chrome", "b", "b"),
        ("chrome", "c/", "c/rank-0.json"),
        ("csv", "d", "d/7_kernel_stats.csv"),
        ("json", "e", "e/7_results.json"),
        ("rocpd", "f", "f/7_results.db"),
        ("ctf", "g", "g/metadata"),
    ] {
        export(&directory, &format!("7_kernel_trace.csv --format {format} -o {out}")).code(0);
        assert!(directory.path().join(made).is_file(), "{made}");
    }
    export(&directory, "f --format parquet -o h").code(0);
    assert!(directory.path().join("h/dispatch").is_dir());
}

#[test]
fn a_window_is_taken_and_a_run_named_twice_is_exported_once() {
    let directory = with_input();
    export(&directory, "7_kernel_trace.csv . --format chrome -o out --from 2s").code(0);
    let text = fs::read_to_string(directory.path().join("out")).unwrap();
    assert_eq!((text.matches("\"early\"").count(), text.matches("\"late\"").count()), (0, 1));
}

#[test]
fn a_failed_export_leaves_its_input_and_nothing_else() {
    let directory = with_input();
    fs::write(directory.path().join("broken"), "{\"traceEvents\": [").unwrap();
    for (arguments, cause) in [
        ("--format csv -o .", "also an input"),
        ("--format perfetto -o 7_kernel_trace.csv", "also an input"),
        ("broken --format parquet -o out", "cannot read broken: the JSON is cut short"),
        ("broken --format perfetto -o out", "cannot read broken: the JSON is cut short"),
    ] {
        let stderr = export(&directory, &format!("7_kernel_trace.csv {arguments}")).code(1).stderr;
        assert!(stderr.contains(cause), "{stderr}");
        assert_eq!(entries(directory.path()), 2);
    }
    assert_eq!(fs::read_to_string(directory.path().join("7_kernel_trace.csv")).unwrap(), KERNELS);
}

#[test]
fn a_parquet_export_replaces_only_what_it_holds_too() {
    let directory = with_input();
    for (window, code) in [("--to 2s", 0), ("--from 2s", 1), ("", 0), ("", 0), ("--to 2s", 1)] {
        let done = export(&directory, &format!("7_kernel_trace.csv -f parquet -o out {window}"));
        assert_eq!(done.code(code).stderr.contains("has rows that this export lacks"), code == 1);
    }
    let only =
        |folder: std::path::PathBuf| fs::read_dir(folder).unwrap().next().unwrap().unwrap().path();
    let file = only(only(only(directory.path().join("out/dispatch"))));
    assert_eq!(hsatrace_formats::table::rows(fs::File::open(file).unwrap()).unwrap().count(), 2);
}

#[test]
fn each_file_is_synced_before_it_takes_its_name() {
    let directory = with_input();
    for format in ["perfetto", "csv"] {
        let mut strace = std::process::Command::new("strace");
        strace.args(["-f", "-e", "trace=/sync|rename"]).arg(hsatrace("").get_program());
        strace.args(["export", "7_kernel_trace.csv", "-f", format, "-o", format]);
        let calls = Finished::run(strace.current_dir(&directory)).code(0).stderr;
        let (before, _) = calls.split_once("rename").unwrap();
        let files = if format == "csv" { entries(&directory.path().join(format)) } else { 1 };
        assert_eq!(before.matches("fsync(").count(), files, "{calls}");
    }
}
