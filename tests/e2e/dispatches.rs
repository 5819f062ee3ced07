//! "Which kernels is this process running?"

use std::{collections::BTreeSet, fs};

use serde_json::Value;

use crate::support::{
    Fields, Machine, Recording, Records, Signal, Trace, barriers, built, dispatches, now_ns,
    senders,
};

/// A recorded run in which every dispatch was right, and none went to the wrong thread.
struct Run {
    trace: Trace,
    truth: Records,
    log: Records,
}

impl Run {
    #[track_caller]
    fn new(device: &str, workload: &str) -> Self {
        let machine = Machine::boot(device);
        let mut workload = machine.start(workload);
        let trace = Trace::of_run(&mut workload, "--trace dispatch");
        let run = Self { trace, truth: machine.truth(), log: workload.finish() };
        let sent = senders(&dispatches(&run.trace, &run.truth).exact(), &run.log);
        assert_eq!(sent.len(), run.log.of("dispatch").count());
        for (seen, sent) in sent {
            assert!(seen["tid"].is_null() || seen["tid"] == sent["tid"], "{seen}\n{sent}");
        }
        run
    }

    /// Requires that nothing was lost, and that each was seen at a doorbell of its own thread.
    /// Only a packet of a batch that the GPU had finished by then may have no thread.
    #[track_caller]
    fn assert_all_probed(&self) {
        self.trace.assert_lossless();
        let pairs = dispatches(&self.trace, &self.truth).exact();
        for &(seen, ran) in &pairs {
            let was_gone = ran.number("end_ns") < seen.number("submit_ns");
            assert!(
                seen["source"] == "probe" && (was_gone || !seen["tid"].is_null()),
                "{seen}\n{ran}"
            );
        }
        for (seen, sent) in senders(&pairs, &self.log) {
            assert!(seen.number("submit_ns") >= sent.number("ns"), "{seen}\n{sent}");
        }
    }
}

#[test]
fn several_threads_queues_and_gpus_from_before_the_attach() {
    let run =
        Run::new("--gpus 3", "hsa-load --threads 3 --queues 6 --count 1500 --barrier-every 50");
    run.assert_all_probed();
    assert_eq!(barriers(&run.trace, &run.truth).exact().len(), 3 * 30);

    let gpus: Vec<_> = run.truth.of("gpu").collect();
    for made in run.log.of("queue") {
        let seen = run.trace.of("queue").filter(|queue| queue["queue"] == made["hsa_id"]);
        let seen: Vec<_> = seen.map(|q| (q.number("ring"), &q["size"], &q["gpu_id"])).collect();
        let gpu_id = &gpus[made.number("gpu") as usize]["gpu_id"];
        assert_eq!(seen, [(made.number("ring"), &made["size"], gpu_id)]);
    }
}

#[test]
fn a_hip_program_with_graphs_and_the_runtimes_own_kernels() {
    let load = "hip-load --threads 2 --queues 4 --count 240 --barrier-every 20 --copy-every 60";
    let run = Run::new("--gpus 2", &format!("{load} --graph 3"));
    run.assert_all_probed();
    barriers(&run.trace, &run.truth).exact();
    let is_fill =
        |d: &Value| d["symbol"].as_str().is_some_and(|s| s.starts_with("__amd_rocclr_fill"));
    assert!(run.trace.of("dispatch").any(is_fill));
}

#[test]
fn kernels_have_their_demangled_names_and_resources() {
    let run = Run::new("", "hsa-load --count 6");
    let names: Vec<_> = run.trace.of("dispatch").map(|dispatch| dispatch.text("kernel")).collect();
    let expected = [
        "vector_add",
        "scale(stamp, float*)",
        "void blas::gemm<float, 16>(stamp, float*)",
        "void blas::gemm<double, 32>(stamp, double*)",
        "void nn::attention::softmax_forward<nn::attention::config<float, 64>, true>(stamp, float*)",
        "all_reduce_ring",
    ];
    assert_eq!(names, expected);

    // The compiler's notes say what each kernel uses, and the descriptor rounds that up.
    let notes = String::from_utf8_lossy(&fs::read(built("kernels.hsaco")).unwrap()).into_owned();
    for (dispatch, lds_bytes) in run.trace.of("dispatch").zip([0, 0, 1024, 8192, 0, 0]) {
        let kernel =
            run.trace.of("kernel").find(|k| k["kernel_id"] == dispatch["kernel_id"]).unwrap();
        let (before, after) = notes.split_once(&format!("{}.kd", kernel.text("symbol"))).unwrap();
        let sgprs = u64::from(before.rsplit_once(".sgpr_count").unwrap().1.as_bytes()[0]);
        let vgprs = u64::from(after.split_once(".vgpr_count").unwrap().1.as_bytes()[0]);
        assert_eq!(kernel.number("vgprs"), vgprs.next_multiple_of(4), "{kernel}");
        assert_eq!((kernel.number("vgprs") + kernel.number("accum_vgprs")) % 8, 0, "{kernel}");
        assert!((sgprs..=sgprs + 16).contains(&kernel.number("sgprs")), "{sgprs}: {kernel}");
        assert_eq!(kernel["lds_bytes"], lds_bytes);
        assert_eq!(kernel["scratch_bytes"], dispatch["scratch_bytes"]);

        let mut code = run.trace.of("code_object");
        let code = code.find(|code| code["code_object"] == kernel["code_object"]).unwrap();
        assert!(code.text("uri").contains("/kernels.hsaco"), "{code}");
        assert_eq!(code["gpu_id"], dispatch["gpu_id"]);
    }
}

#[test]
fn batches_rung_by_their_last_index() {
    Run::new("", "hsa-load --count 3000 --batch 30 --queue-size 256 --kernel-us 1")
        .assert_all_probed();
}

#[test]
fn batches_of_512_rung_by_their_first_index_across_the_wrap() {
    // The barriers shift the batches, so that some straddle the ring's end.
    let batches = "--count 4096 --batch 512 --queue-size 1024 --barrier-every 512";
    Run::new("", &format!("hsa-load {batches} --ring-first --kernel-us 1")).assert_all_probed();
}

#[test]
fn threads_that_share_a_ring() {
    Run::new("", "hsa-load --threads 4 --count 1500 --queue-size 2048 --kernel-us 1")
        .assert_all_probed();
}

/// With batches, a packet may be given to no thread. A full ring may be written again before the
/// doorbell of a packet that the GPU has taken already, and then that packet is counted as lost.
#[test]
fn threads_that_share_a_small_ring_in_batches() {
    for order in ["", "--ring-first"] {
        let machine = Machine::boot("");
        let load = "hsa-load --threads 4 --count 1600 --batch 8 --queue-size 64 --kernel-us 1";
        let mut workload = machine.start(&format!("{load} {order}"));
        let trace = Trace::of_run(&mut workload, "--trace dispatch");
        let (truth, log) = (machine.truth(), workload.finish());
        let pairing = dispatches(&trace, &truth).none_wrong();
        assert_eq!(pairing.missing.len(), trace.lost("dispatch"));
        let mut owned = senders(&pairing.pairs, &log);
        owned.retain(|(seen, _)| !seen["tid"].is_null());
        assert!(owned.len() >= 6400 / 8 - pairing.missing.len());
        for (seen, sent) in owned {
            assert_eq!(seen["tid"], sent["tid"], "{order}: {seen}");
        }
    }
}

#[test]
fn packets_that_the_gpu_consumed_before_their_doorbell() {
    let load = "hsa-load --count 16000 --batch 2000 --ring-late --no-signal --kernel-us 0";
    Run::new("--eager", load).trace.assert_lossless();

    // A poll can see any of them before the GPU does. A stopped tracer leaves them all to the probe.
    let machine = Machine::boot("--eager");
    let mut workload = machine.start(load);
    let recording = Recording::attach(&workload, "--trace dispatch");
    recording.freeze();
    workload.run();
    recording.signal(Signal::CONT);
    let trace = recording.stop();
    trace.assert_lossless();
    assert_eq!(dispatches(&trace, &machine.truth()).exact().len(), 16000);
    for dispatch in trace.of("dispatch").filter(|dispatch| dispatch.number("index") % 2000 < 1000) {
        assert_eq!(dispatch["recovered"], true, "{dispatch}");
    }
}

#[test]
fn extended_dispatches_are_decoded_and_unknown_packets_counted() {
    let run = Run::new("", "hsa-load --count 600 --extended-every 2 --vendor-every 20");
    assert_eq!(run.truth.of("packet").filter(|packet| packet["extended"] == true).count(), 300);
    assert_eq!((run.trace.lost("packet"), run.trace.lost("dispatch")), (30, 0));
    assert_eq!(run.trace.of("barrier").count(), 0);
}

#[test]
fn doorbells_rung_by_silent_stores() {
    Run::new("", "hsa-load --silent --count 600").assert_all_probed();
}

#[test]
fn a_reserved_slot_is_not_read_before_it_is_published() {
    let machine = Machine::boot("");
    let mut workload = machine.start("hsa-stall --on unpublished");
    let recording = Recording::attach(&workload, "--trace dispatch");
    workload.release();
    workload.until_logged("stalled", 1);
    workload.run();
    let trace = recording.stop();
    assert_eq!(dispatches(&trace, &machine.truth()).exact().len(), 71);
    trace.assert_lossless();
}

#[test]
fn queues_that_come_and_go_after_the_attach() {
    let run = Run::new("", "hsa-queues --count 300 --every 5");
    run.assert_all_probed();
    let queues: BTreeSet<_> = run.trace.of("dispatch").map(|d| d.number("queue")).collect();
    assert_eq!(queues.len(), 60);
}

#[test]
fn code_that_is_loaded_at_its_first_launch() {
    Run::new("--gpus 2", "hip-load --lazy --queues 2 --count 24").assert_all_probed();
}

#[test]
fn code_from_files_that_is_replaced_at_the_same_address() {
    Run::new("", "hsa-reload --from file --count 300 --every 5").assert_all_probed();
}

#[test]
fn code_from_one_buffer_that_is_replaced_at_the_same_address() {
    Run::new("", "hsa-reload --from memory --count 300 --every 5").assert_all_probed();
}

#[test]
fn code_that_came_and_went_while_the_tracer_was_held_up() {
    for source in ["file", "memory"] {
        let machine = Machine::boot("");
        let mut workload =
            machine.start(&format!("hsa-reload --from {source} --count 50 --every 5"));
        let recording = Recording::attach(&workload, "--trace dispatch");
        recording.freeze();
        workload.run();
        recording.signal(Signal::CONT);
        dispatches(&recording.stop(), &machine.truth()).exact();
    }
}

#[test]
fn new_kernels_are_named_in_a_backlog_of_more_packets_than_can_wait_for_a_name() {
    let machine = Machine::boot_alone("");
    let mut workload = machine.start("hsa-load --count 200000 --kernel-us 0 --no-signal --quiet");
    let recording = Recording::attach(&workload, "--trace dispatch");
    recording.freeze();
    workload.run();
    recording.signal(Signal::CONT);
    recording.signal(Signal::INT);
    recording.until_stderr("hsatrace: next:");
    let said = recording.stderr();
    assert!(said.contains(" 200,000 dispatches and 0 calls"), "{said}");
}

#[test]
fn an_attach_and_a_detach_in_full_flow_leave_no_gap_between_them() {
    let machine = Machine::boot("");
    let mut workload = machine.start("hsa-load --threads 2 --queues 2 --rate 2000 --duration 600");
    workload.release();
    workload.until_logged("dispatch", 100);
    let recording = Recording::attach(&workload, "--trace dispatch");
    let attached_ns = now_ns();
    workload.until_logged("dispatch", workload.log().of("dispatch").count() + 1000);
    let trace = recording.stop();
    // Each packet in the trace has run once its thread has used all its signals again.
    workload.until_logged("dispatch", workload.log().of("dispatch").count() + 600);

    let (truth, log) = (machine.truth(), workload.log());
    let pairing = dispatches(&trace, &truth).none_wrong();
    assert!(pairing.missing.is_empty(), "{:?}", pairing.missing);
    let sent = senders(&pairing.pairs, &log);
    assert!(sent.iter().filter(|(_, sent)| sent.number("ns") > attached_ns).count() >= 998);
    trace.assert_lossless();
}

#[test]
fn the_report_names_every_kernel_with_its_count() {
    let run = Run::new("--gpus 2", "hsa-load --queues 2 --count 603 --profile");
    let (report, text) =
        (run.trace.view("report --format json").json(), run.trace.view("report").stdout);
    let kernels = report["kernels"].as_array().unwrap();
    assert_eq!(kernels.len(), 6);
    for kernel in kernels {
        let sent = run.log.of("dispatch").filter(|sent| sent["kernel"] == kernel["symbol"]);
        assert_eq!(kernel["dispatches"], sent.count(), "{kernel}");
    }
    for name in
        ["vector_add", "scale", "gemm<float", "gemm<double", "softmax_forward", "all_reduce_ring"]
    {
        assert!(text.contains(name), "{name} is not in\n{text}");
    }
}
