//! A target that fills what hsatrace reads with garbage costs only its own records.

use std::fs;

use crate::support::*;

fn survives(corruption: &str, options: &str) {
    let machine = Machine::boot("");
    let mut corrupt = machine.start(&format!("hsa-corrupt --count 20 --rate 1000 {corruption}"));
    let mut sound = machine.start("hsa-load --count 2000 --rate 4000");
    let recording =
        Recording::start(hsatrace(""), &format!("-p {},{} {options}", corrupt.pid(), sound.pid()));
    corrupt.release();
    sound.run();
    corrupt.until_logged("done", 1);
    let status = fs::read_to_string(format!("/proc/{}/status", recording.pid()))
        .expect("a tracer that is alive");
    let kib: u64 = status
        .split("RssAnon:")
        .nth(1)
        .and_then(|rest| rest.split_whitespace().next()?.parse().ok())
        .expect("a size");
    assert!(kib < 200 << 10, "the tracer holds {kib} KiB");
    let (trace, truth) = (recording.stop(), machine.truth());
    let pairing = dispatches(&trace, &truth);
    assert_eq!(pairing.pairs.iter().filter(|(seen, _)| seen["pid"] == sound.pid()).count(), 2000);
    assert!(pairing.wrong.iter().all(|seen| seen["pid"] == corrupt.pid()));
    assert!(trace.of("loss").all(|loss| loss["pid"] == corrupt.pid()
        && loss["count"].as_u64().is_none_or(|count| count < 1 << 20)));
    trace.view("report");
    corrupt.finish();
}

#[test]
fn every_kind_under_probes() {
    survives("", "");
}

#[test]
fn every_kind_under_polling() {
    survives("--early", "--no-probes");
}

#[test]
fn garbage_that_changes_while_it_is_read() {
    survives("--flicker", "");
    survives("--flicker", "--no-probes");
}

#[test]
fn a_mapped_file_that_never_answers_does_not_freeze_the_daemon() {
    // Whatever looks at every process would meet this file too.
    let machine = Machine::boot_alone("");
    let mut earlier = machine.start("hsa-corrupt --silent-library --early --with silent_link");
    let daemon = Daemon::start(&machine, "");
    daemon.until_stderr("/silent, which cannot be read: its file system does not answer");
    let mut later = machine.start("hsa-corrupt --silent-library --count 10 --rate 1000");
    later.run();
    earlier.run();

    let mut sound = machine.start("hsa-load --count 500 --rate 5000");
    daemon.entry(sound.pid(), |entry| entry["gpu_ids"][0].is_number());
    sound.run();
    let pids = [earlier.pid(), later.pid(), sound.pid()];
    let stuck = format!("stuck -p {},{},{} --for 100ms --format json", pids[0], pids[1], pids[2]);
    let stuck = Finished::run(&mut machine.hsatrace(&stuck)).code(0);
    assert_eq!(stuck.json().as_array().expect("processes").len(), pids.len());
    [earlier, later, sound].into_iter().for_each(|workload| _ = workload.finish());
    let ended = pids.map(|pid| daemon.entry(pid, |entry| entry["code"] == 0));
    let kernels = ended[2]["kernels"].as_object().expect("kernels");
    assert_eq!(kernels.values().filter_map(|count| count.as_u64()).sum::<u64>(), 500);
    daemon.end(Signal::TERM).code(0);
}
