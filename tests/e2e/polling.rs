//! Dispatches with no probe, and those that probes cannot see.

use std::fs;

use crate::support::*;

fn polled(machine: &Machine, line: &str) -> Trace {
    let mut workload = machine.start(line);
    let recording = Recording::attach(&workload, "--no-probes");
    workload.run();
    recording.stop()
}

fn lost(trace: &Trace) -> u64 {
    trace
        .of("loss")
        .filter(|loss| loss["what"] == "dispatch")
        .map(|loss| loss.number("count"))
        .sum()
}

#[test]
fn twenty_thousand_a_second_are_all_right() {
    let machine = Machine::boot("--gpus 2");
    for line in [
        "hip-load --barrier-every 100",
        "hsa-load --queue-size 16384 --extended-every 7 --barrier-every 500",
    ] {
        let trace = polled(
            &machine,
            &format!("{line} --count 5000 --threads 2 --queues 3 --rate 20000 --kernel-us 2"),
        );
        let truth = machine.truth();
        trace.assert_lossless();
        barriers(&trace, &truth).exact();
        for (seen, _) in dispatches(&trace, &truth).exact() {
            assert_eq!(seen["source"], "poll");
            assert!(
                ["tid", "correlation", "submit_ns"].iter().all(|field| seen[field].is_null()),
                "{seen}"
            );
        }
    }
}

#[test]
fn a_small_ring_is_polled_faster_and_what_is_missed_is_counted() {
    let machine = Machine::boot("");
    let trace = polled(
        &machine,
        "hsa-load --count 5000 --threads 4 --queues 1 --queue-size 64 --rate 20000 --kernel-us 2",
    );
    let truth = machine.truth();
    let pairing = dispatches(&trace, &truth).none_wrong();
    assert_eq!(pairing.pairs.len() as u64 + lost(&trace), 20_000);
    assert!(pairing.pairs.len() >= 10_000, "only {} arrived", pairing.pairs.len());
}

#[test]
fn code_that_is_replaced_at_the_same_address_never_gives_a_wrong_name() {
    // Flat out, an object can be gone before any poll, so only the paced runs must have names.
    for (options, least_named) in [
        ("--count 600 --every 3", 0),
        ("--count 600 --every 3 --from memory", 0),
        ("--count 300 --every 3 --rate 300", 30),
        ("--count 300 --every 3 --rate 300 --from memory", 30),
        ("--count 600 --every 100 --rate 500 --from memory", 500),
    ] {
        // An object that lives for 10 ms is named only if the tracer gets a core in that time.
        let machine = if least_named > 0 { Machine::boot_alone("") } else { Machine::boot("") };
        let (trace, truth) = (polled(&machine, &format!("hsa-reload {options}")), machine.truth());
        let pairing = dispatches(&trace, &truth);
        assert!(
            pairing.wrong.iter().all(|seen| seen["symbol"].is_null()),
            "{options}: {:?}",
            pairing.wrong.iter().find(|seen| seen["symbol"].is_string())
        );
        assert_eq!(
            pairing.missing.len() as u64,
            pairing.wrong.len() as u64 + lost(&trace),
            "{options}"
        );
        let named = pairing.pairs.iter().filter(|(seen, _)| seen["symbol"].is_string()).count();
        assert!(named >= least_named, "{options}: only {named} were named");
    }
}

#[test]
fn queues_that_come_and_go_are_followed_or_said_to_be_missed() {
    let machine = Machine::boot("");
    let (trace, truth) =
        (polled(&machine, "hsa-queues --count 1200 --every 300 --rate 1000"), machine.truth());
    let pairing = dispatches(&trace, &truth).none_wrong();
    assert!(pairing.pairs.len() >= 1000, "only {} arrived", pairing.pairs.len());
    assert!(trace.of("loss").filter(|loss| loss["count"].is_null()).count() >= 3);

    let (trace, truth) = (polled(&machine, "hsa-queues --count 400 --every 2"), machine.truth());
    let missing = dispatches(&trace, &truth).none_wrong().missing.len();
    assert!(
        missing == 0 || trace.of("loss").any(|loss| loss["count"].is_null()),
        "{missing} went missing in silence"
    );
}

#[test]
fn a_user_without_root_follows_a_command_and_its_children_with_no_bpf() {
    let machine = Machine::boot("");
    fs::write(machine.path("job"), "hsa-load --count 1000 --rate 2000 --quiet; exit 7")
        .expect("a script");
    let trace = Recording::start(machine.unprivileged("hsatrace"), "--no-probes -- sh job").wait();
    assert_eq!(trace.tracer.status.code(), Some(7), "{}", trace.tracer.stderr);
    let truth = machine.truth();
    let named = dispatches(&trace, &truth)
        .none_wrong()
        .pairs
        .into_iter()
        .filter(|(seen, _)| seen["symbol"].is_string());
    assert!(
        named.count() >= 900,
        "{:#?}\n{}",
        trace.only(|r| r["index"].is_null()),
        trace.tracer.stderr
    );
    assert_eq!(trace.of("exit").filter(|exit| exit["code"] == 7).count(), 1);
}

#[test]
fn polling_loads_no_program_and_faults_no_page_in() {
    let machine = Machine::boot("");
    let workload = machine.start("hsa-load --mappings 40000");
    let anonymous = || {
        let status =
            fs::read_to_string(format!("/proc/{}/status", workload.pid())).expect("a status");
        status
            .lines()
            .filter(|line| line.starts_with("RssAnon") || line.starts_with("VmPTE"))
            .collect::<String>()
    };
    let before = anonymous();
    let recording = Recording::attach(&workload, "--no-probes");
    let descriptors = fs::read_dir(format!("/proc/{}/fd", recording.pid())).expect("descriptors");
    let mut files =
        descriptors.filter_map(|descriptor| fs::read_link(descriptor.ok()?.path()).ok());
    assert!(!files.any(|file| file.to_string_lossy().starts_with("anon_inode:bpf")));
    assert!(recording.stop().of("queue").count() >= 1);
    assert_eq!(anonymous(), before);
}

#[test]
fn with_probes_on_doorbells_that_are_written_directly_are_recovered_once() {
    let machine = Machine::boot("");
    let mut workload = machine
        .start("hsa-load --count 2000 --threads 2 --queues 2 --direct-doorbell --rate 10000");
    let recording = Recording::attach(&workload, "");
    workload.run();
    let (trace, truth) = (recording.stop(), machine.truth());
    assert!(
        dispatches(&trace, &truth)
            .exact()
            .iter()
            .all(|(seen, _)| seen["source"] == "poll" && seen["tid"].is_null())
    );
    trace.assert_lossless();
}
