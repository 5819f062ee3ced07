//! Tools sum the slices of an export, so estimates must add up.

use std::collections::HashMap;

use hsatrace_analysis::{
    Analysis,
    report::Report,
    synthetic::{Fault, Job, View},
};
use hsatrace_formats::export::{self, Selection};
use hsatrace_trace::{Record, testing::cases};

use crate::readers::Exported;

#[test]
fn property_each_kernels_slices_add_up_to_the_report_inside_their_windows() {
    for seed in cases(12) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let faults = [None, Some(Fault::HostStall), Some(Fault::Sync), Some(Fault::SlowCollective)];
        let (view, fault) =
            ([View::Probed, View::Polled][seed as usize % 2], faults[rng.usize(..4)]);
        let records: Vec<_> = Job { seed, view, fault, ranks: 1 }.steps(100).collect();
        let window = Selection {
            from_ns: rng.bool().then_some(200_000_000),
            to_ns: rng.bool().then_some(1_200_000_000),
        };
        let mut analysis = Analysis::new(window);
        records.iter().for_each(|record| analysis.push(record));
        let report = Report::new([analysis.finish().unwrap()]);

        let exported = Exported::within(window, &[records], export::csv);
        let rows = |name| {
            csv::Reader::from_path(exported.path(name))
                .unwrap()
                .into_deserialize::<HashMap<String, String>>()
                .map(Result::unwrap)
                .collect::<Vec<_>>()
        };
        let number =
            |row: &HashMap<String, String>, column: &str| row[column].parse::<u64>().unwrap();
        let (slices, mut totals) = (rows("4000_kernel_trace.csv"), HashMap::<_, u64>::new());
        let times = |slice| (number(slice, "Start_Timestamp"), number(slice, "End_Timestamp"));
        for slice in &slices {
            *totals.entry(slice["Kernel_Name"].as_str()).or_default() +=
                times(slice).1 - times(slice).0;
        }
        assert!(
            slices.windows(2).all(|pair| times(&pair[0]).1 <= times(&pair[1]).0),
            "seed {seed}"
        );
        for bounds in rows("4000_kernel_timing.csv") {
            let (start, end) = times(&slices[number(&bounds, "Row") as usize - 1]);
            assert!(
                number(&bounds, "Earliest_Start") <= start && end <= number(&bounds, "Latest_End"),
                "seed {seed}"
            );
        }
        let all_ns: u64 = totals.values().sum();
        for row in &report.kernels {
            let Some((name, time_ns)) = row.kernel.as_deref().zip(row.time_ns) else { continue };
            assert!(
                totals[name].abs_diff(time_ns) <= all_ns / 100,
                "seed {seed}: {totals:?}\n{}",
                report.text(9)
            );
        }
    }
}

#[test]
fn a_collective_that_waits_is_drawn_long_and_rocpd_has_top_kernels() {
    let mut records: Vec<_> =
        Job { view: View::Polled, ranks: 2, fault: Some(Fault::LateHost(1)), seed: 0 }
            .steps(50)
            .collect();
    records.retain(|record: &Record| record.owner().is_none_or(|owner| owner.pid == 4000));
    let exported = Exported::directory(&[records], export::rocpd);
    let rest = "FROM kernels WHERE name GLOB 'nccl*'";
    let lengths =
        exported.sqlite("4000_results.db", "min(duration) > 4e6, max(duration) < 8e6", rest);
    assert_eq!(lengths, serde_json::json!([[1, 1]]));
    assert_eq!(
        exported.sqlite("4000_results.db", "name", "FROM top_kernels LIMIT 1"),
        serde_json::json!([["gemm"]])
    );
}
