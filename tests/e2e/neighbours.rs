//! What one process does costs the processes beside it nothing, and what the tracer missed is said.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Read,
    ops::Range,
};

use serde_json::{Value, json};

use crate::support::*;

/// Its ring laps in 0.2 s. Its kernels keep the GPU 70% busy, so that it cannot lap much sooner by
/// catching up after a busy machine has delayed it.
const NEIGHBOUR: &str =
    "hsa-load --rate 5000 --queue-size 1024 --kernel-us 40 --until-term --quiet";

/// Runs `load` while the neighbour is at work, from before its start until after its end.
fn beside(machine: &Machine, neighbour: &mut Workload, load: impl FnOnce()) {
    let logged_bytes = || fs::metadata(machine.path("truth.jsonl")).map_or(0, |file| file.len());
    // The device logs about 400 bytes for a packet, so this is more than a lap of the ring.
    let a_lap = |neighbour: &Workload| {
        let before = logged_bytes();
        neighbour.until("a lap of its ring", |_| logged_bytes() > before + (512 << 10));
    };
    neighbour.release();
    a_lap(neighbour);
    load();
    a_lap(neighbour);
    neighbour.signal(Signal::TERM);
    neighbour.until_logged("done", 1);
}

/// A process's own kernels in a trace, against those that it launched.
#[derive(Debug, Default, PartialEq)]
struct Launches {
    named: usize,
    unnamed: usize,
    misnamed: usize,
    lost: usize,
}

impl Launches {
    fn of(pid: u32, trace: &Trace, truth: &Records) -> Self {
        let pairing = dispatches(trace, truth);
        let is_named = |record: &&&Value| record["pid"] == pid && record["kernel"].is_string();
        let named = pairing.pairs.iter().map(|(_, real)| real).filter(is_named).count();
        let misnamed = pairing.wrong.iter().filter(is_named).count();
        let unnamed = pairing.wrong.iter().filter(|seen| seen["pid"] == pid).count() - misnamed;
        let missing = pairing.missing.iter().filter(is_named).count();
        Self { named, unnamed, misnamed, lost: missing.saturating_sub(unnamed + misnamed) }
    }

    fn all_named(named: usize) -> Self {
        Self { named, ..Self::default() }
    }
}

/// The stretches in which `what` was not covered for `pid`. One that never ended has no limit.
fn uncovered(trace: &Trace, what: &str, pid: u32) -> Vec<Range<u64>> {
    let (mut stretches, mut since_ns) = (Vec::new(), None);
    for coverage in trace.of("coverage").filter(|it| it["what"] == what && concerns(it, pid)) {
        let time_ns = coverage.number("time_ns");
        if coverage["covered"] == false {
            since_ns.get_or_insert(time_ns);
        } else {
            stretches.extend(since_ns.take().map(|since_ns| since_ns..time_ns));
        }
    }
    stretches.extend(since_ns.map(|since_ns| since_ns..u64::MAX));
    stretches
}

fn concerns(record: &Value, pid: u32) -> bool {
    record["pid"].is_null() || record["pid"] == pid
}

/// Polls `load` and a neighbour. Requires that both have all their launches, by name, and that the
/// neighbour was sampled throughout. The neighbour's GPU is its own, which no load can hold up.
#[track_caller]
fn assert_no_loss_beside(machine: &Machine, mut load: Workload, launches: usize) -> Trace {
    let next_door = Machine::boot("");
    let mut neighbour = next_door.start(NEIGHBOUR);
    let targets = format!("--no-probes -p {},{}", neighbour.pid(), load.pid());
    let recording = Recording::start(hsatrace(""), &targets);
    beside(&next_door, &mut neighbour, || load.run());
    let trace = recording.stop();

    let sent = neighbour.log().one("thread").number("dispatches") as usize;
    let losses = trace.of("loss").filter(|loss| concerns(loss, neighbour.pid())).count();
    let unsampled = uncovered(&trace, "queue_sample", neighbour.pid());
    assert_eq!(
        (
            ("neighbour", Launches::of(neighbour.pid(), &trace, &next_door.truth())),
            ("its losses", losses, "its gaps in samples", unsampled),
            ("load", Launches::of(load.pid(), &trace, &machine.truth())),
        ),
        (
            ("neighbour", Launches::all_named(sent)),
            ("its losses", 0, "its gaps in samples", Vec::new()),
            ("load", Launches::all_named(launches)),
        )
    );
    assert!(trace.of("queue_sample").any(|sample| sample["pid"] == neighbour.pid()));
    trace
}

/// How many kernels the workloads' usual code object has.
const KERNELS: usize = 6;

#[test]
fn a_process_with_ten_thousand_code_objects_loads_ten_more_a_second() {
    let machine = Machine::boot_alone("");
    let load = machine.start("hsa-modules --before 10000 --count 15 --rate 10 --quiet");
    assert_no_loss_beside(&machine, load, 15 * KERNELS);
}

#[test]
fn kernels_that_are_launched_as_soon_as_they_are_loaded_have_names() {
    let machine = Machine::boot_alone("");
    let load = machine.start("hsa-modules --before 1000 --count 50 --quiet");
    assert_no_loss_beside(&machine, load, 50 * KERNELS);
}

/// Makes the code object `file`, with a kernel for each of `symbols`.
#[track_caller]
fn assemble(machine: &Machine, file: &str, symbols: &[&str], padding_bytes: usize) {
    fs::write(machine.path("symbols"), symbols.join("\n")).expect("our own directory");
    let line = format!("named-kernels symbols {file} {padding_bytes}");
    Finished::run(&mut machine.command(&line)).code(0);
}

/// Launches each symbol once, beside a neighbour, and gives the names that the trace has for them.
#[track_caller]
fn names_beside_a_neighbour(symbols: &[&str]) -> BTreeMap<String, String> {
    let machine = Machine::boot_alone("");
    assemble(&machine, "named.hsaco", symbols, 0);
    let load = machine.start("hsa-modules --code-object named.hsaco --count 1 --quiet");
    let trace = assert_no_loss_beside(&machine, load, symbols.len());
    let name = |kernel: &Value| (kernel.text("symbol").into(), kernel.text("kernel").into());
    trace.of("kernel").map(name).collect()
}

#[test]
fn thousands_of_names_with_many_back_references_are_demangled_while_samples_go_on() {
    let symbol = |n| format!("_Z10kernel{n:04}4PairIifE{}", "S0_".repeat(24));
    let symbols: Vec<_> = (0..3000).map(symbol).collect();
    let names = names_beside_a_neighbour(&symbols.iter().map(String::as_str).collect::<Vec<_>>());
    let parameters = ["Pair<int, float>"; 25].join(", ");
    for (n, symbol) in symbols.iter().enumerate() {
        assert_eq!(names[symbol], format!("kernel{n:04}({parameters})"));
    }
}

#[test]
#[ignore = "reads ../shared/data"]
fn shared_data_real_names_are_demangled_while_samples_go_on() {
    let mut table = String::new();
    let file = File::open(hsatrace_trace::testing::shared_data("kernel-names.tsv.gz")).unwrap();
    flate2::read::GzDecoder::new(file).read_to_string(&mut table).unwrap();
    let rows: Vec<Vec<_>> = table.lines().skip(1).map(|row| row.split('\t').collect()).collect();
    let symbols: Vec<_> = rows.iter().map(|row| row[0].trim_end_matches(".kd")).collect();
    assert_eq!(symbols.len(), 9883);
    let names = names_beside_a_neighbour(&symbols);
    // The libstdc++ that rocprofv3 ran with was too old for twelve of them.
    for (symbol, row) in symbols.iter().zip(&rows).filter(|it| !it.0.contains(".intern.")) {
        assert_eq!(names[*symbol], row[1]);
    }
}

#[test]
fn the_daemon_hashes_large_code_objects_and_loses_nothing_meanwhile() {
    let machine = Machine::boot_alone("");
    // Each has a size of its own, and so a hash of its own.
    for n in 0..4 {
        assemble(&machine, &format!("large.{n}"), &[&format!("large_{n}")], (60 << 20) + n * 256);
    }
    let daemon = Daemon::start(&machine, "");
    let mut neighbour = machine.start(NEIGHBOUR);
    let mut load = machine.start("hsa-modules --code-object large --numbered --count 4 --quiet");
    let pids = [neighbour.pid(), load.pid()];
    for pid in pids {
        daemon.entry(pid, |entry| entry["busy_ns"].is_number());
    }
    beside(&machine, &mut neighbour, || {
        load.run();
        let entry = daemon.entry(load.pid(), |entry| entry["code_objects"][3].is_object());
        let objects = entry["code_objects"].as_array().expect("code objects");
        assert!(objects.iter().all(|object| object["hash"].is_string()), "{entry}");
    });

    let truth = machine.truth();
    for pid in pids {
        let real = truth.of("packet").filter(|it| it["pid"] == pid && it["type"] == "dispatch");
        let (mut count, mut kernels) = (0, BTreeMap::<_, u64>::new());
        for packet in real {
            count += 1;
            packet["kernel"].as_str().into_iter().for_each(|k| *kernels.entry(k).or_default() += 1);
        }
        // The runtime's own copies during setup may have come before the first poll.
        let named: u64 = kernels.values().sum();
        let lost = || daemon.metric("lost_records_total") as u64;
        let entry = daemon.entry(pid, |entry| {
            let seen = entry["kernels"].as_object().into_iter().flat_map(|it| it.values());
            seen.flat_map(Value::as_u64).sum::<u64>() >= named
                || entry.number("dispatches") + lost() >= count
        });
        assert_eq!((lost(), &entry["kernels"]), (0, &json!(kernels)), "of {count} dispatches");
    }
}

#[track_caller]
fn assert_a_missed_process_is_admitted(options: &str) {
    let machine = Machine::boot("");
    let recording = Recording::start(machine.hsatrace(""), &format!("--all {options}"));
    recording.freeze();
    let brief = Running::spawn(&mut machine.command("hsa-load --count 500 --rate 1000 --quiet"));
    let pid = brief.pid();
    brief.wait().code(0);
    recording.signal(Signal::CONT);
    let (trace, truth) = (recording.stop(), machine.truth());

    let times =
        |field| truth.of("packet").filter(|it| it["pid"] == pid).map(move |it| it.number(field));
    let (first_ns, last_ns) = (times("start_ns").min().unwrap(), times("end_ns").max().unwrap());
    let losses = trace.of("loss").filter(|loss| loss["what"] == "process" && concerns(loss, pid));
    let mut admitted = uncovered(&trace, "process", pid);
    admitted.extend(losses.map(|loss| {
        loss["start_ns"].as_u64().unwrap_or(0)..loss["end_ns"].as_u64().unwrap_or(u64::MAX)
    }));
    let said = trace.of("loss").chain(trace.of("coverage")).map(|record| format!("\n{record}"));
    assert!(
        admitted.iter().any(|stretch| stretch.start <= first_ns && last_ns <= stretch.end),
        "process {pid} ran from {first_ns} to {last_ns}. The trace has {} of its dispatches, and:{}",
        trace.of("dispatch").filter(|dispatch| dispatch["pid"] == pid).count(),
        said.collect::<String>()
    );
}

#[test]
fn a_tracer_with_probes_that_was_held_up_admits_the_process_that_it_missed() {
    assert_a_missed_process_is_admitted("");
}

#[test]
fn a_polling_tracer_that_was_held_up_admits_the_process_that_it_missed() {
    assert_a_missed_process_is_admitted("--no-probes");
}

#[test]
fn a_process_whose_memory_cannot_be_read_holds_up_only_itself() {
    // A device reads its processes' memory too, so another one has to serve the slow file.
    let (machine, file_server) = (Machine::boot_alone(""), Machine::boot(""));
    let files = file_server.inner_path("/dev/.softgpu/fuse");
    let load = machine.start(&format!("hsa-locked --ms 1500 --files {}", files.display()));
    let pid = load.pid();
    let trace = assert_no_loss_beside(&machine, load, 24);

    let truth = machine.truth();
    let launches = truth.of("packet").filter(|it| it["pid"] == pid && it["kernel"].is_string());
    let starts: Vec<_> = launches.map(|packet| packet.number("start_ns")).collect();
    let locked_ns = starts[11].midpoint(starts[12]);
    let unsampled = uncovered(&trace, "queue_sample", pid);
    assert!(
        unsampled.iter().any(|stretch| stretch.contains(&locked_ns) && stretch.end < u64::MAX),
        "its memory was locked around {locked_ns}, and it was not sampled in {unsampled:?}"
    );
}
