//! The report's values on traces from real GPUs.

use std::collections::HashMap;

use hsatrace_analysis::{Analysis, Basis, Part, Selection, diff::Diff, report::Report};
use hsatrace_formats::import;
use hsatrace_trace::{Packet, QueueSample, Record, Timing, testing::shared_data};
use serde_json::Value;

use crate::support::{Fields, Finished, finding_ids, hsatrace};

const TRAINING: &str = "908_results.json.gz";

fn report(name: &str) -> Value {
    Finished::run(hsatrace("report --format json").arg(shared_data(name))).code(0).json()
}

/// A figure in the unit, and to the places, in which its right value is known.
fn rounded(value: &Value, unit: f64, places: usize) -> String {
    format!("{:.places$}", value.as_f64().expect("a number") / unit)
}

#[test]
#[ignore = "reads ../shared/data"]
fn shared_data_the_training_trace_has_its_right_values() {
    let report = report(TRAINING);
    let (gpu, steps, kernels) = (&report["gpus"][0], &report["steps"], &report["kernels"]);
    for (value, unit, places, expected) in [
        (&report["duration_ns"], 1e9, 3, "15.122"),
        (&gpu["dispatches"], 1.0, 0, "43915"),
        (&gpu["busy_percent"], 1.0, 2, "27.99"),
        (&kernels[0]["time_percent"], 1.0, 2, "93.63"),
        (&gpu["exposed_communication_percent"], 1.0, 2, "26.13"),
        (&gpu["long_gaps"]["count"], 1.0, 0, "32"),
        (&gpu["long_gaps"]["time_ns"], 1e9, 3, "8.963"),
        (&gpu["long_gaps"]["longest_ns"], 1e9, 3, "2.625"),
        (&steps["count"], 1.0, 0, "50"),
        (&steps["median_ns"], 1e6, 1, "39.4"),
        (&steps["dispatches"], 1.0, 0, "822"),
        (&steps["collectives"], 1.0, 0, "26"),
        (&gpu["steady"]["busy_percent"], 1.0, 2, "80.04"),
        (&gpu["steady"]["exposed_communication_percent"], 1.0, 2, "68.70"),
    ] {
        assert_eq!(rounded(value, unit, places), expected);
    }
    let kernels = kernels.as_array().unwrap();
    assert_eq!(
        (kernels.len(), kernels.iter().filter(|k| k["communication"] == true).count()),
        (80, 1)
    );
    assert_eq!(finding_ids(&report), ["exposed-communication", "idle-gaps"]);
}

#[test]
#[ignore = "reads ../shared/data"]
fn shared_data_a_busy_gpu_is_not_launch_bound_and_a_starved_one_is() {
    let (vllm, bert) =
        (report("kineto-vllm-graph-decode.json.gz"), report("kineto-mi300x-bert.json.gz"));
    assert_eq!(rounded(&vllm["gpus"][0]["busy_percent"], 1.0, 2), "99.76");
    assert_eq!(vllm["findings"], serde_json::json!([]));
    assert_eq!(bert["findings"][0]["id"], "launch-bound");
    // Each is one pass, whose layers are no steps.
    assert_eq!([&vllm["steps"]["count"], &bert["steps"]["count"]], [1, 1]);
}

#[test]
#[ignore = "reads ../shared/data"]
fn shared_data_rank_7_is_the_one_straggler_of_dlrm() {
    let report = report("real/dlrm-8-ranks");
    let (first, ids) = (&report["findings"][0], finding_ids(&report));
    assert_eq!((ids.iter().rposition(|&id| id == "straggler"), first.number("rank")), (Some(0), 7));
    assert!(first.text("text").contains("last to reach 5 of 8"), "{first}");
    let share = |rank: usize| &report["processes"][rank]["communication_percent"];
    assert_eq!(rounded(share(7), 1.0, 1), "16.6");
    assert!((0..7).all(|rank| (31.5..61.5).contains(&share(rank).as_f64().unwrap())), "{report:#}");
}

#[test]
#[ignore = "reads ../shared/data"]
fn shared_data_the_host_is_not_blamed_for_copies_or_for_work_that_was_queued() {
    assert_eq!(finding_ids(&report("real/copies-in-gaps.json.gz")), ["copy-in-loop"]);
    let sglang = report("real/sglang-decode.json.gz");
    assert_eq!(finding_ids(&sglang), ["delayed-start"]);
    assert!(sglang["findings"][0]["symbol"].is_string(), "{sglang:#}");
}

#[test]
#[ignore = "reads ../shared/data"]
fn shared_data_kinetos_collectives_have_the_time_of_their_kernels() {
    let report = report("real/resnet-mi300.json.gz");
    assert!(report["collectives"][0].number("time_ns") > 0, "{:#}", report["collectives"]);
}

#[test]
#[ignore = "reads ../shared/data"]
fn shared_data_kinetos_operators_have_their_kernels_and_their_time() {
    let report = report("real/resnet-mi300.json.gz");
    let figures = |it: &Value| {
        let time_us = rounded(&it["time_ns"], 1e3, 0);
        format!("{} {} {time_us} {}", it.text("operator"), it["dispatches"], it.text("basis"))
    };
    assert_eq!(
        Vec::from_iter(
            report["operators"]
                .as_array()
                .unwrap()
                .iter()
                .map(figures)
                .filter(|it| it.starts_with("aten::"))
                .take(3)
        ),
        [
            "aten::convolution_backward 642 5313 measured",
            "aten::conv2d 597 4744 measured",
            "aten::batch_norm 351 3514 measured"
        ]
    );
    // Only the kernels whose launch is not in the trace have no line.
    let lineless = report["sites"].as_array().unwrap().iter().find(|it| it["kind"].is_null());
    assert_eq!(lineless.unwrap().number("dispatches"), 784);
    assert_eq!(report["sites"][0]["function"], "train_step");
}

#[test]
#[ignore = "reads ../shared/data"]
fn shared_data_steps_are_those_of_the_frameworks_markers() {
    for (name, steps) in [("two-steps", 2), ("vllm-one-step", 1), ("resnet-mi300", 3)] {
        assert_eq!(report(&format!("real/{name}.json.gz"))["steps"]["count"], steps, "{name}");
    }
}

fn analysed(records: &[Record]) -> Part {
    let mut analysis = Analysis::new(Selection::default());
    records.iter().for_each(|record| analysis.push(record));
    analysis.finish().expect("a temporary file")
}

/// The records that polling each millisecond would have given.
fn polled(records: &[Record]) -> Vec<Record> {
    const PERIOD: u64 = 1_000_000;
    let starts = records.iter().filter_map(|record| match record {
        Record::Dispatch(it) => Some(((it.packet.queue, it.packet.index), it.packet.start_ns?)),
        _ => None,
    });
    let (starts, mut seen) = (HashMap::<_, _>::from_iter(starts), Vec::new());
    for mut record in records.iter().cloned() {
        if let Record::Dispatch(dispatch) = &mut record {
            let Packet { owner, queue, index, start_ns, end_ns, .. } = dispatch.packet;
            let [first, last] = [start_ns, end_ns].map(|time| time.expect("a stamp") / PERIOD);
            let (start_ns, end_ns, samples) =
                (first * PERIOD, last * PERIOD, (last - first) as u32);
            // A kernel that follows at once had been queued behind it.
            let next_ns = starts.get(&(queue, index + 1)).map(|ns| ns.saturating_sub(5000));
            let pending =
                1 + u64::from(next_ns.is_some_and(|ns| Some(ns) <= dispatch.packet.end_ns));
            let index = (samples > 0).then_some(index);
            let run = QueueSample { owner, queue, start_ns, end_ns, samples, index, pending };
            seen.push(Record::QueueSample(run));
            (dispatch.packet.start_ns, dispatch.packet.end_ns) =
                (Some(start_ns), Some(end_ns + PERIOD));
            dispatch.packet.timing = Timing::Bounded;
        }
        seen.push(record);
    }
    seen
}

#[test]
#[ignore = "reads ../shared/data"]
fn shared_data_samples_of_the_training_trace_tell_the_same_story() {
    let measured: Vec<_> =
        import::open(&shared_data(TRAINING)).unwrap().map(Result::unwrap).collect();
    let polled = polled(&measured);
    let report = Report::new([analysed(&polled)]);
    let near =
        |value: Option<f64>, expected: f64| value.is_some_and(|it| (it - expected).abs() < 1.5);
    let page = report.text(5);
    assert_eq!((report.kernels[0].basis, report.steps.count), (Some(Basis::Sampled), 50));
    assert!(near(report.kernels[0].time_percent, 93.63), "{page}");
    assert!(near(report.gpus[0].whole.busy_percent, 27.99), "{page}");
    assert!(near(report.gpus[0].steady.exposed_communication_percent, 68.7), "{page}");
    let findings: Vec<_> = report.findings.iter().map(|finding| finding.id).collect();
    assert_eq!(findings, ["exposed-communication", "idle-gaps"]);
    let diff = Diff::new(analysed(&measured), analysed(&polled));
    assert!(diff.findings.is_empty() && !diff.significant, "{}", diff.text(5));
}
