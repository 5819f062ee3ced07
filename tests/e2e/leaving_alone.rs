//! "What does it do to my machine?" It must not hold a GPU, give it work, or keep it awake.

use std::{collections::BTreeSet, fs, path::Path, thread, time::Duration};

use crate::support::{
    Daemon, Fields, Finished, Machine, Recording, Running, eventually, hsatrace, now_ns,
};

const CARD: &str = "/sys/class/drm/renderD128/device";

/// How many of the driver's event streams a process has open.
fn streams(process: &Running) -> usize {
    let files = fs::read_dir(format!("/proc/{}/fd", process.pid())).unwrap().flatten();
    let paths = files.flat_map(|file| fs::read_link(file.path()));
    paths.filter(|path| path.to_string_lossy().contains("/stream-")).count()
}

#[test]
fn no_tracer_stays_a_process_of_the_driver_or_enters_the_audit_log() {
    let machine = Machine::boot("");
    let daemon = Daemon::start(&machine, "");
    let mut workload = machine.start("hsa-load --profile");
    let recording = Recording::start(machine.hsatrace(""), &format!("-p {}", workload.pid()));
    workload.run();
    assert_eq!([streams(&daemon), streams(&recording)], [3, 3]);

    let truth = machine.truth();
    let callers = truth.of("ioctl").filter(|ioctl| ioctl["dev"] == "kfd");
    let mut others: BTreeSet<_> = callers.map(|ioctl| ioctl.number("pid") as u32).collect();
    others.remove(&workload.pid());
    assert_eq!(others.len(), 2, "{others:?}");
    assert!(truth.of("open").all(|open| open["pid"] != recording.pid()));
    // The driver forgets a process once it has no memory.
    let has_memory = |pid: &u32| fs::read_link(format!("/proc/{pid}/exe")).is_ok();
    eventually("the end of each opener", || (!others.iter().any(has_memory)).then_some(()));
    assert!(recording.stop().of("dispatch").any(|dispatch| dispatch["timing"] == "measured"));

    let pid = workload.pid();
    workload.finish();
    daemon.entry(pid, |entry| entry["state"] == "ended");
    assert!(
        daemon
            .run("audit --format jsonl")
            .records()
            .iter()
            .all(|entry| !others.iter().any(|&other| entry["pid"] == other))
    );
}

#[test]
fn gpus_that_can_be_partitioned_are_held_only_while_in_use_and_are_found_again() {
    let machine = Machine::boot("--gpus 2");
    fs::write(machine.inner_path(&format!("{CARD}/current_compute_partition")), "SPX\n").unwrap();
    let daemon = Daemon::start(&machine, "");
    assert_eq!(streams(&daemon), 0);
    let workload = machine.start("hsa-load");
    daemon.until("its streams", |daemon| streams(daemon) == 6);
    workload.finish();
    let clients = || fs::read_dir(machine.inner_path("/sys/class/kfd/kfd/proc")).unwrap().count();
    daemon.until("their end", |daemon| streams(daemon) == 0 && clients() == 0);

    let topology = machine.inner_path("/sys/class/kfd/kfd/topology");
    fs::remove_dir_all(topology.join("nodes/2")).unwrap();
    fs::write(topology.join("generation_id"), "99\n").unwrap();
    let _workload = machine.start("hsa-load");
    daemon.until("the streams of the one GPU", |daemon| streams(daemon) == 3);
}

#[test]
fn only_a_gpu_whose_stamps_are_needed_has_its_clock_read() {
    let machine = Machine::boot("--gpus 2");
    let mut workload = machine.start("hsa-load --profile");
    let recording = Recording::start(machine.hsatrace(""), &format!("-p {}", workload.pid()));
    workload.run();
    let reads = || machine.truth().only(|it| it["dev"] == "drm" && it["pid"] == recording.pid());
    eventually("an end to the reads", || {
        thread::sleep(Duration::from_millis(500));
        (reads().last()?.number("end_ns") + 2_000_000_000 < now_ns()).then_some(())
    });
    let gpus: BTreeSet<_> = reads().iter().map(|read| read.number("gpu_id")).collect();
    let trace = recording.stop();
    let measured = trace.of("dispatch").filter(|dispatch| dispatch["timing"] == "measured");
    assert_eq!(gpus, measured.map(|dispatch| dispatch.number("gpu_id")).collect());
    assert_eq!(gpus.len(), 1);
}

#[test]
fn no_read_of_vram_is_long_enough_to_become_a_job_of_the_gpu() {
    let machine = Machine::boot("");
    let mut workload = machine.start("hip-load --count 2000");
    workload.run();
    let maps = fs::read_to_string(format!("/proc/{}/maps", workload.pid())).unwrap();
    let vram = maps.lines().filter(|line| line.contains("/dev/dri/")).map(|line| {
        let mut ends = line.split([' ', '-']).map(|end| u64::from_str_radix(end, 16).unwrap());
        ends.next().unwrap()..ends.next().unwrap()
    });
    let vram: Vec<_> = vram.collect();

    let mut strace = std::process::Command::new("strace");
    strace.args(["-ff", "-y", "-s0", "-e", "trace=pread64", "-o"]).arg(machine.path("reads"));
    strace.arg(hsatrace("").get_program()).args(["stuck", "--for=0.1", "--format=json", "-p"]);
    let seen = Finished::run(strace.arg(workload.pid().to_string())).code(0).stdout;
    assert!(seen.contains("gemm"), "{seen}");
    let is_log = |path: &Path| path.file_stem().is_some_and(|stem| stem == "reads");
    let logs = fs::read_dir(machine.path("")).unwrap().map(|file| file.unwrap().path());
    let text: String =
        logs.filter(|it| is_log(it)).map(|it| fs::read_to_string(it).unwrap()).collect();
    let reads = text.lines().filter(|line| line.contains("/mem>")).filter_map(|line| {
        let mut numbers = line.rsplit_once(')')?.0.rsplit(", ").map(|it| it.parse::<u64>().ok());
        Some((numbers.next()??, numbers.next()??))
    });
    let reads: Vec<_> = reads.collect();
    let is_of_vram = |read: &&(u64, u64)| vram.iter().any(|range| range.contains(&read.0));
    // The symbols come from the program's file, and only samples of them from VRAM.
    let of_vram: Vec<_> = reads.iter().filter(is_of_vram).collect();
    assert!(!of_vram.is_empty() && of_vram.iter().all(|read| read.1 <= 1024), "{of_vram:x?}");
    // A ring may be in VRAM too.
    let is_of_ring = |read: &&(u64, u64)| {
        let truth = machine.truth();
        truth.of("packet").any(|it| (it.number("ring")..it.number("ring") + 4096).contains(&read.0))
    };
    let long = reads.iter().filter(|read| read.1 >= 4096);
    assert_eq!(long.filter(|read| is_of_vram(read) || is_of_ring(read)).count(), 0);
}
