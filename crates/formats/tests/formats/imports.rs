//! Files as tools write them, as people change them, and damaged.

use std::{fs, io::Write};

use hsatrace_formats::{Error, export, import};
use hsatrace_trace::{
    Record,
    testing::{cases, shared_data},
};
use serde_json::json;

use crate::{
    readers::{Exported, fields, imported},
    round_trips::READ_BACK,
    sample::one_process,
};

fn read(content: impl AsRef<[u8]>) -> Result<Vec<Record>, Error> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(content.as_ref()).unwrap();
    imported(file.path())
}

#[track_caller]
fn refused(content: impl AsRef<[u8]>, cause: &str) {
    let error = read(content).map(|records| records.len()).unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// In the dialect of ROCm 6.2.
const KERNELS: &str = r#""Kind","Agent_Id","Queue_Id","Kernel_Name","Start_Timestamp","End_Timestamp","Group_Segment_Size"
"KERNEL_DISPATCH",4,1,"_Z1kv.kd",1550151853029637,1550151853042431,1024
"#;

#[test]
fn a_csv_that_went_through_a_spreadsheet_gives_the_same_records() {
    let records = read(KERNELS).unwrap();
    let expected = json!(["k()", "_Z1kv", 4, 1024, 1550151853029637_u64, "import", "measured"]);
    let names = "kernel symbol gpu_id lds_bytes start_ns source timing";
    assert_eq!(fields(&records, "dispatch", names), [expected]);
    let bare = KERNELS.replace('"', "");
    for variant in [
        format!("\u{feff}{}", bare.replace('\n', "\r\n")),
        bare.replace(',', ";").replace("1024", "1.024"),
        bare.replace(',', "\t").replace("1024", "1,024.00"),
        format!(
            "My run\n\n{}\n,,,,,,,\n",
            bare.to_lowercase().replace("_z", "_Z").replace('\n', ",\n")
        ),
        bare.replace(',', " , "),
    ] {
        assert_eq!(read(&variant).unwrap(), records, "{variant}");
    }
}

#[test]
fn what_a_spreadsheet_spoilt_is_named() {
    let bare = KERNELS.replace('"', "");
    refused(
        bare.replace("1550151853029637", "1.55015E+15"),
        "line 2: start_timestamp is 1.55015E+15",
    );
    refused(
        bare.replace("637", "630").replace("431", "430"),
        "rounded its timestamps to 15 digits",
    );
    refused(bare.clone() + "Total,4,1,,1,2,1024\n", "line 3: `TOTAL` is no kind of event");
    refused(&bare[..bare.len() - 12], "line 2: it has 6 cells");
}

#[test]
fn a_set_of_csv_files_is_one_run_however_it_is_named() {
    let exported = Exported::directory(&one_process(), export::csv);
    let whole = imported(&exported.path("")).unwrap();
    let csv_files = exported.names().into_iter().filter(|name| name.ends_with(".csv"));
    let files: Vec<_> = csv_files.map(|name| exported.path(&name)).collect();
    assert_eq!(import::runs(&files, &mut |_| {}).unwrap(), files[..1]);
    for file in &files {
        assert_eq!(imported(file).unwrap(), whole, "{}", file.display());
    }
    let other = Exported::directory(&one_process(), export::rocpd);
    fs::copy(other.path("100_results.db"), exported.path("100_results.db")).unwrap();
    assert_eq!(
        import::runs(&[exported.path("")], &mut |_| {}).unwrap(),
        [exported.path("100_results.db")]
    );
}

#[test]
fn json_is_read_whatever_the_order_of_its_keys() {
    let text = Exported::directory(&one_process(), export::json).text("100_results.json");
    let sorted = serde_json::to_string_pretty(&text.parse::<serde_json::Value>().unwrap()).unwrap();
    assert_eq!(read(sorted).unwrap(), read(&text).unwrap());
    refused(&text[..text.len() / 2], "cut short");
}

#[test]
fn kineto_grids_become_work_items_and_times_stay_exact() {
    let launch = |id, name| {
        [
            json!({"ph": "X", "cat": "kernel", "name": "k", "pid": 2, "tid": 0, "dur": 0.001,
                "ts": 6520618853487.683 + f64::from(id),
                "args": {"device": 2, "correlation": id, "grid": [512, 1, 1], "block": [256, 1, 1]}}),
            json!({"ph": "X", "cat": "cuda_runtime", "name": name, "pid": 9, "tid": 9, "ts": 1,
                "dur": 1, "args": {"correlation": id, "stream": "0x0"}}),
        ]
    };
    let events = [launch(1, "hipLaunchKernel"), launch(2, "hipExtModuleLaunchKernel")].concat();
    let file = json!({"traceEvents": events, "distributedInfo": {"rank": 3}});
    let records = read(file.to_string()).unwrap();
    assert_eq!(fields(&records, "process", "pid rank"), [json!([9, 3])]);
    let expected = [(131_072, 6520618853488683_u64, 0), (512, 6520618853489683, 1)];
    let expected = expected.map(|(x, start, index)| json!([9, [x, 1, 1], start, start + 1, index]));
    assert_eq!(fields(&records, "dispatch", "pid grid start_ns end_ns index"), expected);
}

#[test]
fn kinetos_collectives_keep_their_names_sizes_and_groups_both_ways() {
    let collective = json!({"Collective name": "_allgather_base", "In msg nelems": 1024, "Out msg nelems": 8192,
        "dtype": "BFloat16", "Group size": 8, "Process Group Name": "3", "Seq": 41});
    let mut args = collective.clone();
    [args["correlation"], args["device"], args["grid"], args["block"]] =
        [json!(5), json!(0), json!([1 << 30, 1, 1]), json!([256, 1, 1])];
    let kernel = json!({"ph": "X", "cat": "kernel", "name": "ncclDevKernel_Generic", "ts": 14, "dur": 9, "args": args});
    let launch = json!({"ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernelExC", "pid": 9, "tid": 9, "ts": 10, "dur": 2, "args": {"correlation": 5}});
    for events in [vec![&kernel, &launch], vec![&kernel]] {
        let records = read(json!({"traceEvents": events}).to_string()).unwrap();
        let args = json!({"count": 1024, "out_count": 8192, "datatype": "bfloat16", "bytes": 2048, "world_size": 8, "comm_id": "3", "sequence": 41});
        let calls = fields(&records, "call", "domain name args");
        assert!(calls.contains(&json!(["rccl", "_allgather_base", args])), "{calls:?}");
        assert_eq!(calls.contains(&json!(["cuda", "cudaLaunchKernelExC", {}])), events.len() == 2);
        assert_eq!(
            fields(&records, "dispatch", "grid"),
            [json!([null])],
            "it has over 2^32 work-items"
        );
        let again: serde_json::Value =
            Exported::file(&[records], export::chrome).text("trace").parse().unwrap();
        let kernel = again["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["cat"] == "kernel")
            .unwrap();
        assert!(
            collective
                .as_object()
                .unwrap()
                .iter()
                .all(|(name, value)| kernel["args"][name] == *value),
            "{kernel}"
        );
    }
}

#[test]
fn kernels_of_a_graph_or_of_two_streams_may_overlap() {
    let kernel = |correlation, stream, ts, dur| json!({"ph": "X", "cat": "kernel", "name": "k", "ts": ts, "dur": dur, "args": {"correlation": correlation, "stream": stream}});
    let first_end = |[second, third]: [u32; 2], stream| {
        let events =
            [kernel(1, 0, 10, 90), kernel(second, stream, 20, 5), kernel(third, stream, 30, 5)];
        fields(&read(json!({"traceEvents": events}).to_string()).unwrap(), "dispatch", "end_ns")[0]
            [0]
        .clone()
    };
    assert_eq!(
        [first_end([1, 1], 0), first_end([2, 3], 7), first_end([2, 3], 0)],
        [100_000, 100_000, 20_000]
    );
}

#[test]
fn other_files_of_amds_profilers_are_refused_by_name() {
    refused(r#"{"traceEvents": [{}, {"ph": "X", "args": {"BeginNs": "1"}}]}"#, "rocprof v1");
    refused("Index,KernelName,gpu-id\n0,k,2\n", "but not their times");
    let directory = tempfile::TempDir::new().unwrap();
    for (name, format) in [("1_results.pftrace", "Perfetto"), ("1_results.otf2", "OTF2")] {
        fs::write(directory.path().join(name), b"\n\x80\x01").unwrap();
        let error = imported(&directory.path().join(name)).unwrap_err().to_string();
        assert!(error.contains(format), "{error}");
    }
}

#[test]
fn input_past_a_limit_or_of_another_kind_is_refused() {
    let long = "x".repeat(5 << 20);
    refused(format!("{{\"a\": {}", "[".repeat(1000)), "nesting passes the limit of 100");
    refused(format!("{{\"a\": \"{long}\"}}"), "limit of 4 MiB");
    refused(format!("{KERNELS}\"{long}"), "a row passes the limit");
    refused(KERNELS.replace("1550151853042431", &u64::MAX.to_string()), "is not a time");
    refused(&long, "this is not a trace");
    refused("{\"a\": 1}", "neither");
    refused("\"Name\",\"Calls\",\"TotalDurationNs\"\n", "totals, not events");
    refused(KERNELS.lines().next().unwrap(), "no dispatch");
}

#[test]
fn no_part_of_a_json_file_is_held_whatever_its_size() {
    // None of these ends, so each is refused before all of it is read.
    let run = r#"{"rocprofiler-sdk-tool": [{"#;
    let (word, object) =
        (format!("\"{}\",", "x".repeat(1 << 20)), r#""a": {"b": 0},"#.repeat(9999));
    let kind = format!(r#"{{"kind": "", "operations": [{}""]}},"#, r#""","#.repeat(99_999));
    for (start, part, count, limit) in [
        (r#"{"deviceProperties": ["#.into(), "{},", 400_000, "table passes the limit of 16"),
        (
            r#"{"traceEvents": [{"args": {"grid": {"#.into(),
            &object,
            1,
            "value passes the limit of 4",
        ),
        (format!(r#"{run}"agents": [{{"#), &object, 1, "value passes the limit of 4"),
        (format!(r#"{run}"agents": ["#), "{},", 40_000, "table passes the limit of 16"),
        (format!(r#"{run}"metadata": {{"command": ["#), &word, 17, "table passes the limit of 16"),
        (format!(r#"{run}"strings": {{"buffer_records": ["#), &kind, 8, "passes the limit of 16"),
    ] {
        refused(start + &part.repeat(count), limit);
    }
    let event = json!({"ph": "X", "cat": "kernel", "name": "k", "ts": 1, "dur": 1,
        "args": {"grid": vec![1; 200_000], "block": [1, 1, 1]}});
    let records = read(json!({"traceEvents": [event]}).to_string()).unwrap();
    assert_eq!(fields(&records, "dispatch", "grid"), [json!([null])]);
}

/// Whatever is accepted must be a trace that other code can rely on.
fn check_shape(records: &[Record], seed: u64) {
    let [Record::Session(_), middle @ .., Record::End(_)] = records else { panic!("seed {seed}") };
    let (mut owners, mut kernels, mut queues) = (Vec::new(), Vec::new(), Vec::new());
    for record in middle {
        match record {
            Record::Process(process) => owners.push(process.owner),
            Record::Kernel(kernel) => kernels.push(kernel),
            Record::Queue(queue) => queues.push((queue.owner, queue.queue)),
            Record::Call(call) => assert!(call.end_ns.is_none_or(|end| end >= call.start_ns)),
            Record::Dispatch(dispatch) => {
                let packet = dispatch.packet;
                assert!(packet.start_ns <= packet.end_ns, "seed {seed}");
                assert!(queues.contains(&(packet.owner, packet.queue)), "seed {seed}");
                assert!(
                    dispatch.kernel.iter().all(|kernel| kernels.contains(&kernel)),
                    "seed {seed}"
                );
            }
            _ => {}
        }
        assert!(record.owner().is_none_or(|owner| owners.contains(&owner)), "seed {seed}");
    }
}

#[test]
fn property_a_damaged_file_gives_an_error_or_a_sound_trace_that_exports() {
    let mut files = Vec::new();
    for (_, write) in READ_BACK {
        let exported = Exported::directory(&one_process(), write);
        let names = exported.names().into_iter();
        let is_trace =
            |name: &String| ["_trace.csv", ".json", ".db"].iter().any(|e| name.ends_with(e));
        let contents = names.filter(is_trace).map(|name| fs::read(exported.path(&name)).unwrap());
        files.push(contents.collect::<Vec<_>>());
    }
    for file in files.iter().flatten() {
        assert_eq!(read(gzip(file)).unwrap(), read(file).unwrap());
    }
    let numbers = ["0", "-1", "1e30", "4294967295", "9223372036854775807", "18446744073709551615"];
    for seed in cases(400) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let format = rng.choice(&files).unwrap();
        let mut bytes = rng.choice(format).unwrap().clone();
        for _ in 0..rng.usize(1..4) {
            // Digits and a database's sparse contents are where damage goes unnoticed.
            let from = rng.usize(..bytes.len());
            let at = from + bytes[from..].iter().position(u8::is_ascii_digit).unwrap_or(0);
            let digits = bytes[at..].iter().take_while(|byte| byte.is_ascii_digit()).count();
            match rng.u8(..8) {
                0 => bytes.truncate(from + 1),
                1 | 2 => bytes[at.saturating_sub(rng.usize(..40))] = rng.u8(..),
                _ if bytes.starts_with(b"SQLite") => bytes[at] = rng.u8(..),
                _ => drop(bytes.splice(at..at + digits, rng.choice(numbers).unwrap().bytes())),
            }
        }
        let Ok(records) = read(&bytes) else { continue };
        check_shape(&records, seed);
        let inputs = [records];
        Exported::file(&inputs, export::perfetto);
        let [csv, json, rocpd, chrome] = READ_BACK.map(|(_, write)| write);
        let formats = [csv, json, rocpd, chrome, export::ctf, export::parquet];
        Exported::directory(&inputs, rng.choice(formats).unwrap());
    }
}

#[test]
#[ignore = "reads ../shared/data"]
fn shared_data_rocprofv3s_json_gives_the_dispatches_of_its_replay() {
    let records = imported(&shared_data("908_results.json.gz")).unwrap();
    let mut found = fields(&records, "dispatch", "symbol queue grid lds_bytes start_ns end_ns tid");
    let replay = fs::File::open(shared_data("pytorch-mi350x-replay.csv.gz")).unwrap();
    let row = |row: std::collections::HashMap<String, String>| {
        let number = |name: &str| row[name].parse::<u64>().unwrap();
        let (start, grid) =
            (63857982592000 + number("start_ns"), ["grid_x", "grid_y", "grid_z"].map(number));
        let (symbol, end) =
            (row["mangled_name"].strip_suffix(".kd"), start + number("duration_ns"));
        json!([symbol, number("queue"), grid, number("lds"), start, end, number("thread")])
    };
    let rows = csv::Reader::from_reader(flate2::read::GzDecoder::new(replay)).into_deserialize();
    let mut expected: Vec<_> = rows.map(|fields| row(fields.unwrap())).collect();
    for list in [&mut found, &mut expected] {
        list.sort_by_key(|row| (row[4].as_u64(), row[1].as_u64()));
    }
    assert!(found == expected);
    let gpu = json!([12605, "gfx950", "0000:75:00.0", 256]);
    assert_eq!(fields(&records, "agent", "gpu_id name pci compute_units")[2], gpu);
}

#[test]
#[ignore = "reads ../shared/data"]
fn shared_data_the_other_real_files_give_all_their_events() {
    for (name, kind, count) in [
        ("kineto-mi300x-bert.json.gz", "call", 161),
        ("kineto-mi300x-bert.json.gz", "dispatch", 60),
        ("kineto-vllm-graph-decode.json.gz", "dispatch", 425),
        ("rocprofv3-csv/kernel_trace.csv", "dispatch", 9),
        ("rocprofv3-csv/hip_trace.csv", "call", 17),
        ("rocprofv3-csv/rccl_trace.csv", "call", 21),
        ("rocprofv3-csv/rocpd-to-csv.csv", "call", 13),
        ("rocprofv3-csv/marker_api_trace.csv", "marker", 5),
        ("rocprofv3-csv/memory_copy_trace.csv", "copy", 4),
        ("rocprofv3-csv/memory_allocation_trace.csv", "memory", 4),
    ] {
        let records = imported(&shared_data(name)).unwrap();
        check_shape(&records, 0);
        assert_eq!(fields(&records, kind, "pid").len(), count, "{name}");
    }
}

#[test]
fn kinetos_operators_and_python_functions_are_the_stacks_of_its_calls() {
    let event = |category: &str, name: &str, tid: u32, start: u32, length: u32| {
        json!({"ph": "X", "cat": category, "name": name, "pid": 7, "tid": tid, "ts": start,
            "dur": length, "args": {"correlation": start}})
    };
    let events = [
        event("cuda_runtime", "hipLaunchKernel", 7, 13, 1),
        event("cpu_op", "aten::addmm", 7, 12, 5),
        event("cpu_op", "aten::linear", 7, 11, 8),
        event("python_function", "model.py(12): forward", 7, 10, 20),
        event("cpu_op", "aten::relu", 8, 1, 99),
        event("cuda_runtime", "hipLaunchKernel", 7, 40, 1),
    ];
    let records = read(json!({"traceEvents": events}).to_string()).unwrap();
    let stacks = fields(&records, "stack", "stack frames");
    let frames =
        stacks[0][1].as_array().unwrap().iter().map(|it| json!([it["function"], it["line"]]));
    assert_eq!(
        json!(Vec::from_iter(frames)),
        json!([["aten::addmm", null], ["aten::linear", null], ["forward", 12]])
    );
    assert_eq!(fields(&records, "call", "stack"), [json!([stacks[0][0]]), json!([null])]);
}
