//! Each export of the sample, through a reader that is not ours.

use hsatrace_analysis::synthetic::Job;
use hsatrace_formats::export::{self, Selection};
use hsatrace_trace::Record;
use serde_json::{Value, json};

use crate::{
    readers::Exported,
    sample::{COLLECTIVE, FORMULA, PLAIN, at, drawn_dispatches, hostile, job, one_process},
};

/// What the trace processor must find in a timeline of the job, in either of its formats.
fn check_timeline(exported: &Exported, kernel_category: &str, prefix: &str) {
    let kernels = format!(
        "select s.name, ts, dur, extract_arg(s.arg_set_id, '{prefix}.timing') from slice s
         where category = '{kernel_category}' order by ts, dur"
    );
    let lost = "select name, dur from slice where name glob 'lost*'";
    let [kernels, flows, open, nested, lost, processes] = exported.perfetto(
        "trace",
        [
            &kernels,
            "select a.name, count(*), count(distinct a.id), min(b.ts - a.ts) from flow
         join slice a on a.id = slice_out join slice b on b.id = slice_in group by 1 order by 1",
            "select distinct name from slice where dur < 0 order by 1",
            "select distinct a.name, a.dur, b.dur from slice a join slice b on b.parent_id = a.id
         where b.name glob 'hsa_*'",
            lost,
            "select name from process where name glob 'python3*' order by 1",
        ],
    );
    // The second host's clock is a second behind the first's.
    let later = |mut slice: Value| {
        slice[1] = json!(slice[1].as_u64().unwrap() + 1_000_000_000);
        slice
    };
    let first_host = drawn_dispatches().into_iter().flat_map(|slice| [slice.clone(), slice]);
    assert_eq!(
        kernels,
        Value::from_iter(first_host.chain(drawn_dispatches().into_iter().map(later)))
    );
    let expected = json!([
        ["hipGraphLaunch", 9, 3, 10_000],
        ["hipLaunchKernel", 12, 12, 5000],
        ["hipMemcpyAsync", 3, 3, 20_000]
    ]);
    assert_eq!(flows, expected);
    assert_eq!(open, json!([["hipDeviceSynchronize"], ["open"]]));
    assert_eq!(nested, json!([["hipLaunchKernel", 10_000, 9000]]));
    assert_eq!(lost, json!(vec![("lost: 12 dispatch records", 80_000); 3]));
    let titles = ["0, pid 100 on node-a", "1, pid 200 on node-a", "2, pid 100 on node-b"];
    assert_eq!(processes, json!(titles.map(|title| [format!("python3 (rank {title})")])));
    assert!(exported.warnings[0].starts_with("9 dispatches are drawn as an estimate"));
}

#[test]
fn perfetto_has_true_times_flows_gaps_and_counters() {
    check_timeline(&Exported::file(&job(), export::perfetto), "kernel_dispatch", "debug");
    let [counters] = Exported::file(&one_process(), export::perfetto).perfetto("trace", [
        "select distinct name, value from counter join counter_track t on t.id = track_id order by 1",
    ]);
    let expected = json!([
        ["ALLOCATE BYTES on Agent [2] (GPU), net", 64],
        ["Agent [2] power (watts)", 512.5],
        ["PENDING PACKETS in QUEUE [1]", 2]
    ]);
    assert_eq!(counters, expected);
}

#[test]
fn chrome_opens_in_perfetto_with_true_times_flows_and_gaps() {
    check_timeline(&Exported::file(&job(), export::chrome), "kernel", "args");
}

#[test]
fn holistic_trace_analysis_loads_each_rank() {
    let exported = Exported::directory(&job(), export::chrome_by_rank);
    assert_eq!(exported.names(), ["rank-0.json", "rank-1.json", "rank-2.json"]);
    let (out, _) = exported.read_with("python3", &["TOOLS/hta_breakdown.py", "."]);
    let rows: Value = serde_json::from_str(out.lines().last().unwrap()).unwrap();
    // Compute is 100 to 300 and 410 to 482. The rest is the collective and the copy.
    assert_eq!(rows, json!([0, 1, 2].map(|rank| [rank, 8, 7, 272, 128])));
}

#[test]
fn two_runs_of_one_rank_get_a_file_each() {
    let exported =
        Exported::directory(&[one_process(), one_process()].concat(), export::chrome_by_rank);
    assert_eq!(exported.names(), ["rank-0.json", "rank-1.json"]);
    assert!(exported.warnings.last().unwrap().ends_with("is written as rank 1"));
}

#[test]
fn csv_has_a_row_for_each_dispatch_and_says_which_are_estimates() {
    let exported = Exported::directory(&job(), export::csv);
    let traces = exported.names().into_iter().filter(|name| name.ends_with("_kernel_trace.csv"));
    let expected =
        ["node-a_100", "node-a_200", "node-b_100"].map(|p| format!("{p}_kernel_trace.csv"));
    assert_eq!(traces.collect::<Vec<_>>(), expected);
    let [kernels, markers, calls, agents, others] = exported.duckdb([
        "select Kernel_Name, k.Start_Timestamp, End_Timestamp - k.Start_Timestamp,
             coalesce(Timing, 'measured') from 'node-b_100_kernel_trace.csv' k
         left join 'node-b_100_kernel_timing.csv' t on t.Row = Dispatch_Id order by Dispatch_Id",
        "select \"Function\" from 'node-b_100_marker_api_trace.csv'",
        "select Name, Calls, TotalDurationNs from 'node-b_100_hip_api_stats.csv'",
        "select Node_Id, Agent_Type, Cu_Count, Gpu_Id, Name from 'node-b_100_agent_info.csv'",
        "select Source_Agent_Id, Destination_Agent_Id, Address
         from 'node-b_100_memory_copy_trace.csv', read_csv('*b_100*allocation_trace.csv', all_varchar = true)",
    ]);
    let (mut expected, guarded) = (drawn_dispatches(), format!("'{FORMULA}"));
    expected[2][0] = json!(guarded);
    assert_eq!(kernels, json!(expected));
    assert_eq!(markers, json!([["(unknown text)"], [hostile()], ["42"], [guarded], ["open"]]));
    let expected = json!([
        ["hipLaunchKernel", 4, 40_000],
        ["hipGraphLaunch", 1, 30_000],
        ["hipMemcpyAsync", 1, 10_000]
    ]);
    assert_eq!(calls, expected);
    assert_eq!(agents, json!([[0, "CPU", 0, 0, null], [2, "GPU", 304, 7001, "gfx942"]]));
    assert_eq!(others, json!([["Agent 0", "Agent 2", "0x000000000ffff000"]]));
    assert!(exported.text("node-b_100_marker_api_trace.csv").contains(",\"42\","));
    assert!(exported.text("node-b_100_notes.txt").contains("lacks 12 dispatch records"));
}

#[test]
fn kernel_statistics_total_the_rows_and_give_no_spread_for_estimates() {
    let statistics = |inputs: &[Vec<Record>]| {
        let query = "select Name, Calls, TotalDurationNs, MaxNs from '100_kernel_stats.csv'";
        let exported = Exported::directory(inputs, export::csv);
        (exported.duckdb([query])[0].clone(), exported.text("100_notes.txt"))
    };
    let mut inputs = one_process();
    let (rows, notes) = statistics(&inputs);
    assert_eq!(rows[0], json!([PLAIN, 3, 182_000, null]));
    assert_eq!(rows[1], json!([COLLECTIVE, 1, 118_000, null]));
    assert!(notes.contains("3 dispatches are drawn as an estimate"), "{notes}");

    inputs[0].retain(|record| !matches!(record, Record::QueueSample(_)));
    let (rows, notes) = statistics(&inputs);
    let measured = [(PLAIN.into(), 110_000), (hostile(), 100_000), (format!("'{FORMULA}"), 30_000)];
    assert_eq!(rows, json!(measured.map(|(name, ns)| (name, 1, ns, ns))));
    assert!(notes.contains("5 dispatches are drawn with no length"), "{notes}");
}

#[test]
fn json_names_its_records_through_its_tables() {
    let exported = Exported::directory(&job(), export::json);
    assert_eq!(exported.names().len(), 3);
    let run =
        "(select unnest(\"rocprofiler-sdk-tool\", max_depth := 2) from 'node-a_200_results.json')";
    let [kernels, calls] = exported.duckdb([
        &format!(
            "select kernel_symbols[d.dispatch_info.kernel_id + 1].formatted_kernel_name,
                 d.start_timestamp, d.end_timestamp - d.start_timestamp, coalesce(d.timing, 'measured')
             from (select kernel_symbols, unnest(buffer_records.kernel_dispatch) as d from {run})
             order by d.dispatch_info.dispatch_id"
        ),
        &format!(
            "select strings.buffer_records[c.kind + 1].operations[c.operation + 1], c.thread_id
             from (select strings, unnest(buffer_records.hsa_api) as c from {run})"
        ),
    ]);
    assert_eq!(kernels, json!(drawn_dispatches()));
    assert_eq!(calls, json!([["hsa_signal_store_screlease", 200]]));
}

#[test]
fn rocpd_is_whole_and_its_views_lose_no_row() {
    let exported = Exported::directory(&job(), export::rocpd);
    assert_eq!(exported.names().len(), 3);
    let name = "node-a_200_results.db";
    let checks = "pragma integrity_check; pragma foreign_key_check";
    assert_eq!(exported.read_with("sqlite3", &[name, checks]).0, "ok\n");
    let rows = |columns, rest: &str| exported.sqlite(name, columns, rest);
    let kernels = rows("name, start, duration, timing", "FROM kernels ORDER BY dispatch_id");
    assert_eq!(kernels, json!(drawn_dispatches()));
    assert_eq!(rows("count(*)", "FROM sqlite_schema WHERE name GLOB 'rocpd_*'"), json!([[40]]));
    assert_eq!(rows("sum(total_duration)", "FROM top_kernels"), json!([[430.0]]));
    assert_eq!(rows("agent_id, GpuTime, WallTime", "FROM busy"), json!([[2, 440_000, 580_000]]));
    let agent =
        rows("json_extract(extdata, '$.gpu_id')", "FROM rocpd_info_agent WHERE type = 'GPU'");
    assert_eq!(agent, json!([[7001]]));
    let mark = rows("json_extract(extdata, '$.message'), timestamp", "FROM samples");
    assert_eq!(mark, json!([[FORMULA, at(45)]]));
    assert_eq!(
        rows("value", "FROM region_args WHERE name = 'stream' GROUP BY 1"),
        json!([["0xab0"]])
    );
    for (view, count) in [
        ("regions_and_samples", 13),
        ("memory_copies", 1),
        ("memory_allocations", 1),
        ("kernel_symbols", 5),
        ("code_objects", 2),
        ("processes", 1),
        ("threads", 2),
        ("top", 11),
    ] {
        assert_eq!(rows("count(*)", &format!("FROM {view}")), json!([[count]]), "{view}");
    }
}

#[test]
fn babeltrace2_reads_begins_ends_losses_and_the_wall_clock() {
    let exported = Exported::directory(&job(), export::ctf);
    let (events, warnings) =
        exported.read_with("babeltrace2", &["--clock-gmt", "--clock-date", "."]);
    let named = |name: &str| -> Vec<_> {
        events.lines().filter(|line| line.contains(&format!(" {name}: "))).collect()
    };
    let counts = [
        ("hip_op_begin", 8),
        ("hip_op_end", 8),
        ("hipLaunchKernelBegin", 4),
        ("hipLaunchKernelEnd", 4),
        ("hipDeviceSynchronizeBegin", 1),
        ("hipDeviceSynchronizeEnd", 0),
        ("hsa_signal_store_screlease_end", 1),
        ("roctx_begin", 4),
        ("roctx_end", 3),
        ("allocate", 1),
        ("loss", 1),
    ];
    for (name, count) in counts {
        assert_eq!(named(name).len(), 3 * count, "{name}");
    }
    let first = named("hip_op_begin")[0];
    assert!(
        first.starts_with("[2026-01-01 00:00:00.000100000]") && first.contains(PLAIN),
        "{first}"
    );
    assert!(named("hip_op_end")[23].starts_with("[2026-01-01 00:00:01.000705000]"));
    assert!(named("hipGraphLaunchBegin")[0].contains("stream = \"0xab0\", size = \"\""));
    assert_eq!(warnings.matches("discarded 12 events").count(), 3, "{warnings}");
}

#[test]
fn parquet_has_every_field_of_every_record() {
    let mut inputs = job();
    inputs[1].extend(hsatrace_trace::testing::newer_kinds());
    let exported = Exported::directory(&inputs, export::parquet);
    let kinds = exported.names();
    assert_eq!(kinds.len(), 32);
    let table = |kind| {
        format!(
            "select '{kind}', to_json(t)::text from read_parquet('{kind}/host=node-b/*/*', hive_partitioning = false) t"
        )
    };
    let [rows, partitions] = exported.duckdb([
        &kinds.iter().map(table).collect::<Vec<_>>().join(" union all "),
        "select host, session, pid, count(*) from 'dispatch/**/*.parquet' group by all order by all",
    ]);
    let expected =
        [("node-a", "id-0", 100, 8), ("node-a", "id-0", 200, 8), ("node-b", "id-1", 100, 8)];
    assert_eq!(partitions, json!(expected));
    let mut rows = rows.as_array().unwrap().clone();
    for record in &inputs[1] {
        let Value::Object(mut fields) = json!(record) else { unreachable!() };
        let kind = fields.remove("kind").unwrap();
        let row = rows.remove(rows.iter().position(|row| row[0] == kind).unwrap());
        let row: Value = serde_json::from_str(row[1].as_str().unwrap()).unwrap();
        for (name, value) in fields {
            let cell = row.get(&name).unwrap_or_else(|| panic!("{kind} lacks {name}"));
            let nested =
                cell.as_str().filter(|_| !value.is_string()).map(|text| text.parse().unwrap());
            assert_eq!(nested.as_ref().unwrap_or(cell), &value, "{kind}.{name}");
        }
    }
    assert_eq!(rows, [] as [Value; 0]);
}

#[test]
fn a_window_keeps_whole_what_overlaps_it() {
    let window = Selection { from_ns: Some(260_000), to_ns: Some(450_000) };
    let exported = Exported::within(window, &one_process(), export::rocpd);
    let kernels =
        exported.sqlite("100_results.db", "name, start, duration, timing", "FROM kernels");
    assert_eq!(kernels, json!([drawn_dispatches()[1], [PLAIN, at(410), 58_333, "bounded"]]));
    let exported = Exported::within(window, &one_process(), export::parquet);
    assert_eq!(
        exported.duckdb(["select index from 'dispatch/**/*.parquet'"]),
        [json!([[1], [15], [16], [17]])]
    );
}

#[test]
fn an_empty_or_cut_trace_is_said_to_be_so() {
    let session = one_process()[0][..1].to_vec();
    let exported = Exported::file(&[session], export::perfetto);
    assert!(
        exported.warnings[0].contains("cut short") && exported.warnings[1].contains("no events")
    );
    let [slices] = exported.perfetto("trace", ["select name from slice"]);
    assert_eq!(slices, json!([["lost: an unknown number of records"]]));
}

#[test]
fn chrome_gives_rccls_kernels_the_arguments_that_kineto_does() {
    let records = Job { ranks: 2, ..Job::default() }.steps(3).collect();
    let trace: Value = Exported::file(&[records], export::chrome).text("trace").parse().unwrap();
    let events = trace["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["args"]["Collective name"].is_string());
    let facts = events.map(|it| {
        json!([
            it["name"],
            it["args"]["Collective name"],
            it["args"]["In msg nelems"],
            it["args"]["Group size"]
        ])
    });
    assert_eq!(
        Vec::from_iter(facts),
        vec![json!(["ncclDevKernel_Generic_1", "allreduce", 50_000_000, 2]); 6]
    );
}
