//! What is exported and then imported again.

use hsatrace_formats::export;
use hsatrace_trace::{Record, testing::shared_data};
use serde_json::{Value, json};

use crate::{
    readers::{Exported, ToDirectory, fields, imported},
    sample::{FORMULA, PLAIN, at, hostile, job, one_process},
};

pub const READ_BACK: [(&str, ToDirectory); 4] = [
    ("csv", export::csv),
    ("json", export::json),
    ("rocpd", export::rocpd),
    ("chrome", export::chrome_by_rank),
];

fn round_trip(inputs: &[Vec<Record>], write: ToDirectory) -> Vec<Record> {
    imported(&Exported::directory(inputs, write).path("")).unwrap()
}

#[test]
fn measured_work_calls_and_markers_come_back() {
    let mut inputs = one_process();
    inputs[0].retain(
        |record| !matches!(record, Record::Dispatch(d) if d.packet.index > 2 || d.kernel.is_none()),
    );
    for (format, write) in READ_BACK {
        let records = round_trip(&inputs, write);
        let shape = "pid kernel grid workgroup correlation start_ns end_ns timing";
        let same = |kind, names| {
            assert_eq!(fields(&records, kind, names), fields(&inputs[0], kind, names), "{format}");
        };
        same("dispatch", shape);
        same("copy", "direction correlation start_ns end_ns timing");
        let calls = fields(&records, "call", "domain name tid start_ns end_ns");
        assert_eq!(calls.len(), 8, "{format}");
        assert!(
            calls.contains(&json!(["hip", "hipGraphLaunch", 100, at(400), at(430)])),
            "{format}"
        );
        let markers = fields(&records, "marker", "text start_ns end_ns");
        assert!(markers.contains(&json!([hostile(), at(10), at(50)])), "{format}");
        assert!(markers.contains(&json!([FORMULA, at(45), at(45)])), "{format}");
        if format != "chrome" {
            same("memory", "op space address bytes time_ns");
        }
    }
}

#[test]
fn an_estimate_never_comes_back_as_a_measurement() {
    for (format, write) in READ_BACK {
        let records = round_trip(&job(), write);
        assert_eq!(fields(&records, "process", "pid").len(), 3, "{format}");
        let dispatches = fields(&records, "dispatch", "timing kernel");
        assert_eq!(dispatches.len(), 24, "{format}");
        let count = |row: Value| dispatches.iter().filter(|found| **found == row).count();
        assert_eq!(
            (count(json!(["measured", PLAIN])), count(json!(["none", PLAIN]))),
            (3, 9),
            "{format}"
        );
        assert_eq!(count(json!(["none", null])), 3, "{format}");
        let calls = fields(&records, "call", "name end_ns");
        assert!(calls.contains(&json!(["hipDeviceSynchronize", null])), "{format}");
        if format != "csv" {
            assert_eq!(
                fields(&records, "process", "rank"),
                [0, 1, 2].map(|n| json!([n])),
                "{format}"
            );
        }
    }
}

#[test]
#[ignore = "reads ../shared/data"]
fn shared_data_the_real_trace_keeps_every_name_shape_and_time() {
    let inputs = [imported(&shared_data("908_results.json.gz")).unwrap()];
    let shape = "kernel grid workgroup start_ns end_ns timing";
    let expected = fields(&inputs[0], "dispatch", shape);
    assert_eq!(expected.len(), 43_915);
    for (format, write) in READ_BACK {
        assert!(fields(&round_trip(&inputs, write), "dispatch", shape) == expected, "{format}");
    }
    let totals = json!([[43_915, 80, 4_441_741_378_u64]]);
    let query = "select count(*), count(distinct name), sum(dur) from slice";
    assert_eq!(Exported::file(&inputs, export::perfetto).perfetto("trace", [query])[0], totals);
    let query = "select count(*), count(distinct kernel), sum(end_ns - start_ns) from 'dispatch/**/*.parquet'";
    assert_eq!(Exported::directory(&inputs, export::parquet).duckdb([query])[0], totals);
    let query = "select sum(Calls), count(*), sum(TotalDurationNs) from '908_kernel_stats.csv'";
    assert_eq!(Exported::directory(&inputs, export::csv).duckdb([query])[0], totals);
    let (events, _) = Exported::directory(&inputs, export::ctf).read_with("babeltrace2", &["."]);
    assert_eq!(events.lines().count(), 2 * 43_915);
}

#[test]
#[ignore = "reads ../shared/data"]
fn shared_data_csv_headers_are_those_of_rocprofv3() {
    let exported = Exported::directory(&one_process(), export::csv);
    for table in [
        "kernel_trace",
        "hsa_api_trace",
        "marker_api_trace",
        "memory_copy_trace",
        "memory_allocation_trace",
        "hip_api_stats",
    ] {
        let sample = std::fs::read_to_string(shared_data(&format!("rocprofv3-csv/{table}.csv")));
        let ours = exported.text(&format!("100_{table}.csv"));
        assert_eq!(ours.lines().next(), sample.unwrap().lines().next());
    }
}
