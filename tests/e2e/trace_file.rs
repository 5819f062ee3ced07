//! "Can I trust this file, whatever happened while it was written?"

use std::{
    collections::HashSet,
    ffi::OsStr,
    fs,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
};

use serde_json::Value;

use crate::support::{
    Fields, Finished, Machine, Recording, Running, Signal, Trace, Workload, barriers, built, calls,
    dispatches, hsatrace, perfetto_rows,
};

#[test]
fn with_a_small_buffer_and_the_tracer_stopped_received_plus_lost_is_emitted() {
    let machine = Machine::boot("--gpus 2");
    let load = "hsa-load --log-calls --threads 2 --queues 2 --count 3000 --queue-size 256";
    let mut workload = machine.start(&format!("{load} --barrier-every 100 --kernel-us 1"));
    let recording = Recording::attach(&workload, "--trace dispatch,hsa --hot --buffer-size 64KiB");
    recording.freeze();
    workload.run();
    recording.signal(Signal::CONT);
    let trace = recording.stop();
    let (truth, log) = (machine.truth(), workload.finish());

    let kinds = [
        ("dispatch", dispatches(&trace, &truth)),
        ("barrier", barriers(&trace, &truth)),
        ("call", calls(&trace, &log, "hsa")),
    ];
    for (kind, pairing) in kinds {
        let pairing = pairing.none_wrong();
        assert!(!pairing.missing.is_empty(), "no {kind} was lost");
        assert_eq!(trace.lost(kind), pairing.missing.len(), "{kind}");
    }
    // What the buffer held is kept: the first packets, which their rings no longer hold.
    let probed = trace.of("dispatch").filter(|dispatch| dispatch["source"] == "probe");
    assert!(probed.filter(|dispatch| dispatch.number("index") < 256).count() >= 10);
    assert!(trace.of("call").count() >= 100);
    assert!(trace.tracer.stderr.contains("--buffer-size"), "{}", trace.tracer.stderr);
    assert!(trace.view("report").stdout.to_lowercase().contains("lost"));
}

#[test]
fn an_overflow_between_an_attach_and_a_detach_inside_ranges_is_a_counted_gap_in_perfetto() {
    let machine = Machine::boot("");
    let mut workload =
        machine.start("hip-markers --log-calls --rate 200 --kernel-us 900 --until-term");
    let until_more = |workload: &Workload, markers| {
        workload.until_logged("marker", workload.log().of("marker").count() + markers)
    };
    workload.release();
    until_more(&workload, 10);
    let recording = Recording::attach(&workload, "--buffer-size 16KiB");
    recording.freeze();
    until_more(&workload, 200);
    recording.signal(Signal::CONT);
    until_more(&workload, 100);
    let trace = recording.stop();
    workload.signal(Signal::TERM);
    let log = workload.finish();

    assert!(!calls(&trace, &log, "hip").none_wrong().pairs.is_empty());
    for seen in trace.of("marker").filter(|seen| seen["state"] == "complete") {
        let real = log.of("marker").find(|real| real["text"] == seen["text"]).unwrap();
        let times = [(real, "start_ns"), (seen, "start_ns"), (seen, "end_ns"), (real, "ns")];
        assert!(times.map(|(of, field)| of.number(field)).is_sorted(), "{seen} {real}");
    }
    assert!(trace.lost("call") > 0);
    for format in ["perfetto", "chrome"] {
        trace.view(&format!("export --format {format} -o {}", machine.path(format).display()));
        let query = "select sum(cast(replace(substr(name, 7), ',', '') as int)) from slice
            where name glob 'lost: * call record*'";
        assert_eq!(perfetto_rows(&machine.path(format), query)[0][0], trace.lost("call"));
    }
}

#[test]
fn hostile_names_from_a_target_drive_no_terminal_and_a_cut_is_marked() {
    let machine = Machine::boot("");
    let (mut kernels, mut markers) = (
        machine.command("hsa-load --quiet --count 12 --code-object"),
        machine.command("hip-markers --quiet --count 1 --text"),
    );
    kernels.arg(built("hostile.hsaco"));
    markers.arg(OsStr::from_bytes(&[b"\x1b[2J\xff\r".as_slice(), &[b'x'; 5000]].concat()));
    let workloads = [kernels, markers].map(Workload::start);
    let target = format!("-p {},{}", workloads[0].pid(), workloads[1].pid());
    let live = Running::spawn(&mut hsatrace(&format!("trace {target}")));
    let recording = Recording::start(hsatrace(""), &target);
    live.until_stderr("hsatrace: attached");
    workloads.into_iter().for_each(|workload| drop(workload.wait().code(0)));
    let trace = recording.wait().succeeded();

    let symbols: HashSet<_> = trace.of("dispatch").filter_map(|d| d["symbol"].as_str()).collect();
    for symbol in
        ["line\nbreak\r\nand\ttab", "invalid\u{fffd}\u{fffd}utf8\u{fffd}", &"long_".repeat(400)]
    {
        assert!(symbols.contains(symbol), "{symbol} is not in {symbols:?}");
    }
    let text = trace.of("marker").find_map(|marker| marker["text"].as_str()).unwrap();
    assert!(text.starts_with("\x1b[2J\u{fffd}\rx") && text.ends_with("x…"), "{text:?}");
    for printed in [live.wait().code(0), trace.view("dump"), trace.view("report")] {
        assert!(printed.stdout.contains("[2J"), "{}", printed.stdout);
        let drives = |c: char| c.is_control() && c != '\n' || c == '\u{202e}';
        assert_eq!((printed.stdout + &printed.stderr).matches(drives).next(), None);
    }
}

#[test]
fn a_killed_tracer_leaves_all_that_it_had_flushed_marked_as_cut_short() {
    let machine = Machine::boot("");
    let mut workload = machine.start("hsa-load --count 50");
    let recording = Recording::attach(&workload, "");
    workload.run();
    // The target is quiet now, so only the timer can flush.
    recording.until_saved(|trace| trace.of("dispatch").count() == 50);
    let trace = recording.stop_with(Signal::KILL);

    dispatches(&trace, &machine.truth()).exact();
    assert_eq!(trace.of("end").count(), 0);
    trace.view("dump").says("cut short");
    assert!(trace.view("report").stdout.contains("cut short"));
    workload.finish();
}

#[test]
fn each_signal_and_the_duration_give_a_complete_file() {
    let machine = Machine::boot("");
    let workload = machine.start("hsa-load");
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let trace = Recording::attach(&workload, "").stop_with(signal).succeeded();
        assert_eq!(trace.one("end")["reason"], "signal");
    }
    let trace = Recording::attach(&workload, "--duration 300ms").wait().succeeded();
    let end = trace.one("end");
    assert_eq!(end["reason"], "duration");
    assert!(end.number("time_ns") - trace.one("session").number("start_ns") >= 300_000_000);
    assert!(trace.tracer.stderr.contains("no events"), "{}", trace.tracer.stderr);
}

#[test]
fn a_record_comes_before_the_first_that_refers_to_it() {
    let machine = Machine::boot("--gpus 2");
    let (trace, _) = Trace::of_rest(machine.start("hsa-reload --count 30"), "");
    assert_eq!(trace[0]["kind"], "session");
    let mut known = HashSet::new();
    let defined = [
        ("process", "process"),
        ("agent", "gpu_id"),
        ("queue", "queue"),
        ("code_object", "code_object"),
        ("kernel", "kernel_id"),
    ];
    for record in trace.iter() {
        for (kind, id) in defined.into_iter().filter(|(_, id)| record[id] != Value::Null) {
            if record["kind"] == kind {
                known.insert((id, record.number(id)));
            }
            assert!(known.contains(&(id, record.number(id))), "no {kind} before {record}");
        }
    }
    assert!(defined.iter().all(|(_, id)| known.iter().any(|(known, _)| known == id)));
}

#[test]
fn the_default_file_is_private_and_the_next_command_is_given() {
    let machine = Machine::boot("");
    let recorded = Finished::run(&mut machine.hsatrace("record -- hsa-load --quiet")).code(0);
    let (_, next) = recorded.stderr.split_once("hsatrace report ").expect("the next command");
    let name = next.trim();
    assert!(name.starts_with("hsatrace-") && name.ends_with(".hsat"), "{name}");
    assert_eq!(fs::metadata(machine.path(name)).unwrap().mode() & 0o777, 0o600);

    // It stands alone: the machine is gone, and so is the process.
    let copy = tempfile::NamedTempFile::new().unwrap();
    fs::copy(machine.path(name), &copy).unwrap();
    drop(machine);
    assert!(
        Finished::run(hsatrace("report").arg(copy.path())).code(0).stdout.contains("vector_add")
    );
}

#[test]
fn damage_costs_only_the_chunk_that_it_touches() {
    let machine = Machine::boot("");
    let mut workload = machine.start("hsa-load --count 50");
    let recording = Recording::attach(&workload, "--trace dispatch");
    recording.until_saved(|trace| !trace.is_empty());
    let first_chunk_end = fs::metadata(recording.path()).unwrap().len() as usize;
    workload.run();
    let trace = recording.stop();

    let mut bytes = fs::read(&trace.path).unwrap();
    bytes[first_chunk_end - 5] ^= 1;
    fs::write(&trace.path, bytes).unwrap();
    let damaged = trace.view("dump").says("records are missing").records();
    assert_eq!(damaged.of("dispatch").count(), 50);
    assert!(damaged.of("dispatch").eq(trace.of("dispatch")));
}
