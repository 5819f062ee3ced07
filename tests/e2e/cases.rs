//! Small files of other tools that are easy to get wrong. Each stands for its kind.

use std::{fs, path::PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Fields, Finished, Records, finding_ids, hsatrace, in_checkout};

fn case(name: &str) -> PathBuf {
    in_checkout("tests/samples/cases").join(name)
}

fn run(command: &str, name: &str) -> Finished {
    Finished::run(hsatrace(command).arg(case(name)))
}

fn report(name: &str) -> Value {
    run("report --format json", name).code(0).json()
}

fn dump(name: &str) -> Records {
    run("dump", name).code(0).records()
}

fn kernel_time(report: &Value) -> u64 {
    report["kernels"].as_array().expect("kernels").iter().map(|it| it.number("time_ns")).sum()
}

#[test]
fn the_straggler_is_who_arrives_last_and_its_host_is_named_on_evidence() {
    for (name, evidence) in [
        ("straggler-one-long-wait", "last to reach 8 of 8"),
        ("straggler-cause-in-one-step", "last to reach 1 of 1"),
        ("expert-parallel-kernels", "30.0 ms, or 3.00 ms a step"),
    ] {
        let report = report(name);
        let (first, ids) = (&report["findings"][0], finding_ids(&report));
        assert_eq!(
            (ids.iter().rposition(|&id| id == "straggler"), &first["rank"]),
            (Some(0), &json!(2))
        );
        assert!(
            first.text("text").contains(evidence)
                && first.text("text").contains("its host is late"),
            "{first}"
        );
        assert!(!report.to_string().contains("every rank's trace"), "{report:#}");
    }
    assert_eq!(report("expert-parallel-kernels")["processes"][0]["communication_percent"], 50.0);
    assert!(
        report("straggler-one-long-wait/in/rank0.json").to_string().contains("every rank's trace")
    );
}

#[test]
fn a_gap_goes_to_what_filled_it() {
    assert_eq!(finding_ids(&report("gaps-filled-by-copies")), ["exposed-copies"]);
    assert_eq!(finding_ids(&report("gaps-with-work-queued")), ["delayed-start"]);
}

#[test]
fn stamps_that_cannot_be_true_are_not_summed_and_are_told() {
    let overrun = run("report --format json", "duration-overruns-next-kernel")
        .code(0)
        .says("1 kernel's stamp")
        .json();
    assert_eq!(
        (kernel_time(&overrun), overrun["notices"].as_array().unwrap().len()),
        (40_000_000, 1)
    );
    let zeros = report("half-the-stamps-are-zero");
    assert_eq!((kernel_time(&zeros), &zeros["kernels"][0]["untimed"]), (9_900_000, &json!(10)));
    assert!(
        run("report", "half-the-stamps-are-zero")
            .stdout
            .contains("10 dispatches have neither stamps")
    );
}

#[test]
fn markers_outrank_rhythm_however_few() {
    for (name, count) in [("two-profiler-steps", 2), ("layers-taken-for-steps", 1)] {
        let steps = &report(name)["steps"];
        assert_eq!(
            (steps.number("count"), steps.number("median_ns")),
            (count, 12_500_000),
            "{name}"
        );
    }
}

#[test]
fn a_kernel_is_on_its_gpu_whichever_way_agents_are_numbered() {
    let directory = TempDir::new().unwrap();
    for file in ["908_agent_info.csv", "908_kernel_trace.csv"] {
        let logical = fs::read_to_string(case("masked-gpus").join(file)).unwrap();
        let absolute = logical.replace("Agent 3", "Agent 4").replace("Agent 2", "Agent 3");
        fs::write(directory.path().join(file), absolute).unwrap();
    }
    for records in [dump("masked-gpus"), dump(directory.path().to_str().unwrap())] {
        let places = records.of("dispatch").map(|it| (it.text("kernel"), it.number("gpu_id")));
        assert_eq!(Vec::from_iter(places), [("ran_on_33333", 33333), ("ran_on_44444", 44444)]);
    }
}

#[test]
fn the_files_of_rocpd_convert_are_one_run() {
    let records = dump("regions-csv");
    assert_eq!(
        (records.one("call").text("name"), records.of("marker").count()),
        ("hipLaunchKernel", 1)
    );
    let mut each = hsatrace("report --format json");
    each.args(fs::read_dir(case("regions-csv")).unwrap().map(|file| file.unwrap().path()));
    assert_eq!(Finished::run(&mut each).code(0).json(), report("regions-csv"));
    let records = dump("free-with-a-quote");
    assert_eq!(
        Vec::from_iter(records.of("memory").map(|it| it["gpu_id"].as_u64())),
        [Some(2), None]
    );
}

#[test]
fn a_grid_goes_by_the_name_of_its_launch() {
    assert_eq!(dump("kineto-grid").one("dispatch")["grid"], json!([77_824, 1, 1]));
}

#[test]
fn a_file_of_another_profiler_is_read_or_refused_by_its_name() {
    for name in [
        "counter-collection-csv",
        "counter-collection-csv/700_counter_collection.csv",
        "rocprof-v1-csv/results.csv",
    ] {
        let report = report(name);
        assert_eq!(
            (report["kernels"][0].number("dispatches"), kernel_time(&report)),
            (3, 6000),
            "{name}"
        );
    }
    for (name, cause) in [
        ("rpd-database/in.db", "RPD"),
        ("rpd-database", "RPD"),
        ("rocpd-schema-4/in.db", "schema 4"),
    ] {
        assert!(!run("report", name).code(1).says(cause).stderr.contains("SELECT"));
    }
}

#[test]
fn a_stray_file_in_a_directory_is_skipped_with_a_notice() {
    let directory = TempDir::new().unwrap();
    fs::copy(case("kineto-grid/in.json"), directory.path().join("rank0.json")).unwrap();
    let strays = [
        ("config.json", "{\"lr\": 0.1}"),
        ("list.json", "[1]"),
        ("cache.db", "text"),
        ("results.csv", "epoch,loss"),
    ];
    strays.iter().for_each(|(name, text)| fs::write(directory.path().join(name), text).unwrap());
    for command in ["report", "dump"] {
        let stderr = Finished::run(hsatrace(command).arg(directory.path())).code(0).stderr;
        assert!(
            strays.iter().all(|it| stderr.matches(&format!("{} is skipped", it.0)).count() == 1),
            "{stderr}"
        );
    }
    // One that is named, or a trace that is cut short, is still an error.
    Finished::run(hsatrace("report").arg(directory.path().join("config.json"))).code(1);
    fs::write(directory.path().join("rank1.json"), "{\"traceEvents\": [").unwrap();
    Finished::run(hsatrace("report").arg(directory.path())).code(1).says("cut short");
}
