//! The daemon's events, by OTLP, to receivers that fail in each way.

use std::time::{Duration, SystemTime};

use opentelemetry_proto::tonic::collector::logs::v1::{
    ExportLogsPartialSuccess, ExportLogsServiceResponse,
};
use prost::Message;
use serde_json::{Value, json};

use crate::support::{Daemon, Fields, Finished, Machine, Receiver, Signal, eventually};

fn config(receiver: &Receiver) -> String {
    format!("[watch]\nhang_after = '1s'\n[otlp]\nendpoint = 'http://{}'", receiver.address())
}

fn unix_ns(time: &Value) -> u64 {
    let time = humantime::parse_rfc3339(time.as_str().unwrap()).unwrap();
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_nanos() as u64
}

#[test]
fn every_event_has_its_job_its_gpu_and_its_own_time() {
    let (machine, receiver) = (Machine::boot(""), Receiver::start());
    let daemon = Daemon::start(&machine, &config(&receiver));
    let mut workload = machine.start("env SLURM_JOB_ID=7 hsa-load --count 30 --hang-at 22");
    let pid = workload.pid();
    let gpu_id = daemon.entry(pid, |entry| entry["gpu_ids"] != json!([]))["gpu_ids"][0].take();
    workload.release();
    let mut events = receiver.events_until("hsatrace.hang");
    machine.control(&format!("smi 0 {pid} 1 {pid:x}:hsa-load"));
    events.extend(receiver.events_until("hsatrace.fault"));
    workload.signal(Signal::ABORT);
    events.extend(receiver.events_until("hsatrace.process.end"));

    let names: Vec<_> = events.iter().map(|event| &event.text("event")[9..]).collect();
    assert_eq!(names, ["process.start", "hang", "fault", "crash", "process.end"]);
    let entry = daemon.entry(pid, |entry| entry["state"] == "ended");
    for event in &events[1..] {
        let whose = ["id", "pid", "job", "gpu_id"].map(|field| &event[field]);
        assert_eq!(json!(whose), json!([entry["id"], pid, "7", gpu_id]), "{event}");
    }
    let times = [0, 4].map(|place| events[place].number("time_unix_nano"));
    assert_eq!(times, [unix_ns(&entry["open_time"]), unix_ns(&entry["end_time"])]);
    let most = &events[4]["kernels"][0];
    assert_eq!(entry["kernels"][most.text("name")], most["count"]);
}

#[test]
fn events_wait_as_long_as_the_receiver_asks_and_through_a_restart() {
    let (machine, receiver) = (Machine::boot(""), Receiver::start());
    let daemon = Daemon::start(&machine, &config(&receiver));
    Finished::run(&mut machine.command("kfd-open --exit 42")).code(42);
    let first = receiver.answer("429 Too Many Requests\r\nRetry-After: 2", b"");
    assert!(first.head.starts_with("POST /v1/logs HTTP/1.1"), "{}", first.head);
    let later = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(1000));
    let second = receiver.answer(&format!("503 Service Unavailable\r\nRetry-After: {later}"), b"");
    assert!(second.answered >= first.answered + Duration::from_secs(2));
    eventually("both", || (daemon.metric("otlp_failed_requests_total") == 2.0).then_some(()));
    daemon.end(Signal::TERM).code(0);

    let _daemon = Daemon::start(&machine, &config(&receiver));
    let events = receiver.events_until("hsatrace.gap");
    let names: Vec<_> = events.iter().map(|event| &event.text("event")[9..]).collect();
    assert_eq!(names, ["process.start", "process.end", "gap"]);
    assert_eq!(events[1]["code"], 42);
    assert_eq!(events[2].number("time_unix_nano"), unix_ns(&events[2]["start_time"]));
}

#[test]
fn a_request_that_is_too_large_is_split_and_no_event_is_lost() {
    let (machine, receiver) = (Machine::boot(""), Receiver::start());
    let daemon = Daemon::start(&machine, &config(&receiver));
    let log = format!("--log {}/dev/null ", "/".repeat(4000)).repeat(15);
    let workloads = [(); 10].map(|()| machine.start(&format!("kfd-open {log} --log /dev/stdout")));
    let pids = workloads.each_ref().map(|workload| workload.pid());
    pids.iter().for_each(|&pid| drop(daemon.entry(pid, |_| true)));
    drop(workloads);
    receiver.answer("503 Service Unavailable", b"");
    pids.iter().for_each(|&pid| drop(daemon.entry(pid, |entry| entry["state"] == "ended")));
    let (mut events, mut refusals) = (0, 0);
    while events < 20 {
        let status = |bytes| if bytes > 200_000 { "413 Content Too Large" } else { "200 OK" };
        match receiver.answer_by_size(status, b"") {
            request if request.body.len() <= 200_000 => events += request.events().len(),
            request => refusals += usize::from(request.body.len() < 600_000),
        }
    }
    assert!(refusals > 0 && daemon.metric("otlp_dropped_events_total") == 0.0);
}

#[test]
fn what_a_receiver_rejects_is_counted_and_its_reason_is_logged() {
    let (machine, receiver) = (Machine::boot(""), Receiver::start());
    let daemon = Daemon::start(&machine, &config(&receiver));
    let error_message = "entry too far behind".into();
    let partial_success = Some(ExportLogsPartialSuccess { rejected_log_records: 1, error_message });
    let partial = ExportLogsServiceResponse { partial_success }.encode_to_vec();
    let mut dropped = 0;
    for (status, body, reason) in [
        ("200 OK", &partial[..], "entry too far behind"),
        ("400 Bad Request", b"\x08\x03\x12\x09no tenant", "400 Bad Request: no tenant"),
        ("200 OK", b"<html>It works!</html>", "it is not OTLP"),
    ] {
        Finished::run(&mut machine.command("kfd-open")).code(0);
        let count = receiver.answer(status, body).events().len();
        daemon.until_stderr(reason);
        dropped += if body == partial { 1 } else { count };
        if count == 1 {
            receiver.events_until("hsatrace.process.end");
        }
    }
    let is_counted = || daemon.metric("otlp_dropped_events_total") == dropped as f64;
    eventually("the count", || is_counted().then_some(()));
}
