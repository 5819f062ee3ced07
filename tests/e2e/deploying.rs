//! The daemon as systemd and Kubernetes run it, on a machine whose driver comes and goes.

use std::{
    fs,
    net::TcpStream,
    os::unix::{fs::symlink, net::UnixDatagram},
    process::Command,
};

use serde_json::json;

use crate::support::{
    Daemon, Finished, Machine, Running, Signal, TIMEOUT, audit, built, eventually, hsatrace, http,
};

fn until_metric(daemon: &Daemon, name: &str, value: f64) {
    eventually(name, || (daemon.metric(name) == value).then_some(()));
}

#[test]
fn it_is_ready_once_it_watches_and_follows_a_config_map() {
    let machine = Machine::boot("");
    let systemd = UnixDatagram::bind(machine.path("notify")).unwrap();
    systemd.set_read_timeout(Some(TIMEOUT)).unwrap();
    // The kubelet swaps the link `data`.
    let publish = |version: &str, text: &str| {
        fs::create_dir(machine.path(version)).unwrap();
        fs::write(machine.path(version).join("config"), text).unwrap();
        symlink(version, machine.path("next")).unwrap();
        fs::rename(machine.path("next"), machine.path("data")).unwrap();
    };
    publish("first", "");
    symlink("data/config", machine.path("config.toml")).unwrap();
    let mut command = machine.command("sh -c");
    command.args([r#"exec "$0" "$@" --hostname node-7"#]).arg(hsatrace("").get_program());
    command.env("NOTIFY_SOCKET", machine.path("notify"));
    let daemon = Daemon::start_with(command, &machine, "");
    let mut message = [0; 7];
    systemd.recv(&mut message).unwrap();
    assert_eq!(&message, b"READY=1");
    assert_eq!(["seeing_opens", "watching_events"].map(|name| daemon.metric(name)), [1.0; 2]);

    let mut workload = machine.start("hsa-load");
    assert_eq!(
        daemon.entry(workload.pid(), |entry| entry["gpu_ids"] != json!([]))["host"],
        "node-7"
    );
    workload.run();
    eventually("kernels", || (daemon.metric("kernel_dispatches_total") > 0.0).then_some(()));
    publish("second", "[metrics]\nkernel_names = false");
    daemon.until_stderr("reloaded the config");
    // More than it serves at once.
    let _idle: Vec<_> = (0..300).map(|_| TcpStream::connect(daemon.address()).unwrap()).collect();
    let (status, page) = http(&daemon.address(), "GET /metrics");
    assert!(status == 200 && page.contains(r#"hostname="node-7""#) && !page.contains("gemm"));
    assert!(daemon.metric("sampled_seconds_total") >= daemon.metric("busy_seconds_total"));
    let dir = daemon.dir.clone();
    daemon.end(Signal::TERM).code(0);
    assert_eq!(audit(&dir).one("gap")["host"], "node-7");
}

#[test]
fn a_driver_that_loads_later_is_watched_from_then_on() {
    let machine = Machine::boot("");
    let shell = |line: &str| Finished::run(machine.command("sh -ec").arg(line)).code(0);
    shell("mkdir dev; mount --rbind /dev dev; mount -t tmpfs none /dev; mount -t tmpfs none /sys/class/kfd
           for name in null urandom; do touch /dev/$name; mount --bind dev/$name /dev/$name; done");
    let mut command = machine.hsatrace("");
    command.env("LD_PRELOAD", built("libsoftgpu-shim.so"));
    let daemon = Daemon::start_with(command, &machine, "");
    daemon.until_stderr("opens of /dev/kfd cannot be watched");
    assert_eq!(["seeing_opens", "watching_events"].map(|name| daemon.metric(name)), [0.0; 2]);

    shell("umount /sys/class/kfd; umount --lazy /dev");
    until_metric(&daemon, "watching_events", 1.0);
    until_metric(&daemon, "seeing_opens", 1.0);
    let opener = Running::spawn(&mut machine.command("kfd-open --exit 5"));
    assert_eq!(daemon.entry(opener.pid(), |entry| entry["state"] == "ended")["code"], 5);
    machine.control("smi 0 0 3 1:5");
    until_metric(&daemon, "gpu_events_total", 1.0);
}

#[test]
fn opens_that_it_cannot_see_are_a_gap() {
    let machine = Machine::boot("");
    // As in a container, its node is a copy that nobody else opens.
    let mut command = machine.command("unshare --mount --propagation slave sh -ec");
    command.arg(r#"touch copy; mount --bind copy /dev/kfd; exec "$0" "$@""#);
    command.arg(hsatrace("").get_program());
    let daemon = Daemon::start_with(command, &machine, "");
    daemon.until_stderr("GPU faults and resets are not seen");
    std::thread::sleep(std::time::Duration::from_millis(20));
    let workload = machine.start("hsa-load");
    daemon.entry(workload.pid(), |_| true);
    until_metric(&daemon, "seeing_opens", 0.0);
    assert_eq!(daemon.metric("watching_events"), 0.0);
    let gap = eventually("a gap", || audit(&daemon.dir).of("gap").next().cloned());
    assert!(gap["cause"].to_string().contains("not watched"), "{gap}");
}

#[test]
fn a_daemon_that_has_stopped_polling_says_so() {
    let machine = Machine::boot("");
    let daemon = Daemon::start(&machine, "");
    let threads = fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap().flatten();
    let is_collector =
        |path: &std::path::Path| fs::read(path.join("comm")).is_ok_and(|it| it == b"collector\n");
    let collector = threads.into_iter().find(|thread| is_collector(&thread.path())).unwrap();
    let mut hold = Command::new("strace");
    hold.args(["-o", "/dev/null", "-e", "inject=ppoll:delay_enter=600s", "-p"])
        .arg(collector.file_name());
    let held = Running::spawn(&mut hold);
    eventually("an old turn", || (daemon.metric("last_turn_age_seconds") > 3.0).then_some(()));
    drop(held);
    eventually("a new one", || (daemon.metric("last_turn_age_seconds") < 2.0).then_some(()));
}
