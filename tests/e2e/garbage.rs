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
