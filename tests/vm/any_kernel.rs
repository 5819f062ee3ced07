//! What holds with either kind of link.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    process::Command,
};

use super::{
    NO_GPU_OPTIONS, assert_calls_of_both_threads, attach, no_gpu, record, without_the_drivers_btf,
};
use crate::support::{
    Fields, Finished, Recording, Running, Signal, audit, built, eventually, hsatrace, logged_ioctls,
};

#[test]
#[ignore = "runs in a guest"]
fn ioctls_are_taken_in_the_real_driver() {
    assert_ioctls_are_exact(hsatrace(""), false);
}

#[test]
#[ignore = "runs in a guest"]
fn ioctls_are_taken_by_kprobe_in_a_driver_that_has_no_btf() {
    assert_ioctls_are_exact(without_the_drivers_btf(), true);
}

fn assert_ioctls_are_exact(hsatrace: Command, is_by_kprobe: bool) {
    let workload = no_gpu();
    let recording = record(hsatrace, &format!("-p {} --trace kfd", workload.pid()));
    let log = workload.finish();
    let trace = recording.wait().succeeded();
    let said = &trace.tracer.stderr;
    assert_eq!(said.contains("kfd_ioctl is hooked by kprobe"), is_by_kprobe, "{said}");
    assert!(!said.contains("cannot be hooked"), "{said}");
    trace.assert_lossless();
    let pairing = logged_ioctls(&trace, &log);
    assert!(pairing.missing.is_empty(), "{:#?}\n{:#?}", pairing.missing, pairing.wrong);
    assert_eq!(pairing.pairs.len(), 4);
    for (seen, made) in pairing.pairs {
        let (arguments, words) = (&seen["args"], &made["words"]);
        if made["name"] == "GET_VERSION" {
            assert_eq!((&seen["result"], &arguments["major_version"]), (&0.into(), &1.into()));
            assert_eq!(arguments["minor_version"], words[1]);
        } else {
            assert_eq!(seen["result"], -libc::EINVAL);
            assert_eq!(arguments["queue_id"], words[0]);
        }
    }
    // The rest are ROCr's own, and so not those that went to the other device.
    assert_eq!(log.of("ioctl").filter(|made| made["dev"] == "other").count(), 2);
    for seen in pairing.wrong {
        let mut around = log.of("call").filter(|call| call["tid"] == seen["tid"]);
        let at = seen.number("start_ns");
        assert!(around.any(|c| (c.number("start_ns")..c.number("ns")).contains(&at)), "{seen}");
    }
}

#[test]
#[ignore = "runs in a guest"]
fn a_command_is_traced_from_its_first_call_to_its_exit() {
    let functions = "hsa_init,hsa_status_string,hsa_queue_create,hsa_shut_down";
    let line = format!("--calls {functions} -- {} {NO_GPU_OPTIONS}", built("no-gpu").display());
    // As in a container: only there do the programs translate pids.
    let mut contained = Command::new("unshare");
    contained.args(["--pid", "--fork", "--mount-proc"]).arg(hsatrace("").get_program());
    let trace = record(contained, &format!("{line} --wait stdin")).wait().succeeded();
    assert_calls_of_both_threads(&trace, &trace.tracer.records());
    assert_eq!(trace.of("exit").last().expect("an exit")["code"], 0);
}

#[test]
#[ignore = "runs in a guest"]
fn only_the_target_is_probed_and_no_probe_outlasts_the_tracer() {
    let (mut target, bystander) = (no_gpu(), no_gpu());
    let original = runtime_code(target.pid());
    let recording = attach(&target, "");
    recording.assert_easy_to_verify();
    assert!(runtime_code(target.pid()) != original);
    assert!(runtime_code(bystander.pid()) == original);
    target.run();
    let trace = recording.stop();
    assert_eq!(trace.one("process").number("pid"), u64::from(target.pid()));
    assert!(runtime_code(target.pid()) == original);
    target.finish();
}

#[test]
#[ignore = "runs in a guest"]
fn the_verifier_takes_the_programs_that_copy_stacks_and_a_profile_leaves_no_probe() {
    let target = no_gpu();
    let original = runtime_code(target.pid());
    let profile = Recording::profile(hsatrace(""), &target, "");
    eventually("a probe", || (runtime_code(target.pid()) != original).then_some(()));
    profile.assert_easy_to_verify();
    let said = profile.stop().tracer.stderr;
    assert!(!said.contains("refused") && runtime_code(target.pid()) == original, "{said}");
    attach(&target, "--stacks").assert_easy_to_verify();
}

#[test]
#[ignore = "runs in a guest"]
fn a_fatal_signal_gives_its_threads_stack() {
    let target = no_gpu();
    let recording = attach(&target, "--trace dispatch");
    // Its files are opened beside the attach.
    recording.until_saved(|trace| trace.of("process").count() > 0);
    target.signal(Signal::SEGV);
    let trace = recording.wait().succeeded();
    let death = trace.one("death");
    assert!(death["from_outside"] == true && death["cut"] == false, "{death}");
}

#[test]
#[ignore = "runs in a guest"]
fn the_daemon_hears_from_the_real_driver_of_each_open_and_of_no_other_process() {
    let start = |mut hsatrace: Command, state| {
        let daemon = Running::spawn(hsatrace.args(["daemon", "--verbose", "--dir", state]));
        daemon.until_stderr("hsatrace: attached");
        (daemon, state)
    };
    let daemons =
        [start(hsatrace(""), "/tmp/fentry"), start(without_the_drivers_btf(), "/tmp/kprobe")];
    let has_kprobe = |daemon: &Running| daemon.stderr().contains("kfd_open is hooked by kprobe");
    assert_eq!(daemons.each_ref().map(|(daemon, _)| has_kprobe(daemon)), [false, true]);
    Finished::run(Command::new("sh").args(["-c", "exec 3</dev/null"])).code(0);
    // fanotify would not see a node of its own, and no library of ROCm gives it away.
    let script = "cp -a /dev/kfd /tmp/kfd; exec 3</tmp/kfd; exit 7";
    let opener = Running::spawn(Command::new("sh").args(["-c", script]));
    let pid = opener.pid();
    opener.wait().code(7);

    for (_, state) in &daemons {
        let log = eventually("its end in the log", || {
            let log = audit(state.as_ref());
            log.iter().any(|line| line["state"] == "ended").then_some(log)
        });
        assert_eq!(
            (log.one("process").number("pid"), log.one("process").number("code")),
            (pid.into(), 7)
        );
    }
}

/// ROCr's instructions, as they are in the memory of `pid`.
fn runtime_code(pid: u32) -> Vec<u8> {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).expect("a live process");
    let line = maps.lines().find(|line| line.contains("r-xp") && line.contains("libhsa-runtime"));
    let mut bounds = line.expect("ROCr").split(['-', ' ']).flat_map(|n| u64::from_str_radix(n, 16));
    let (start, end) = bounds.next().zip(bounds.next()).expect("a range");
    let mut code = vec![0; (end - start) as usize];
    let memory = File::open(format!("/proc/{pid}/mem")).expect("a live process");
    memory.read_exact_at(&mut code, start).expect("mapped code");
    code
}
