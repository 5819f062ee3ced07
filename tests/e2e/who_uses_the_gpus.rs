//! `ps`, and `top` in a real terminal.

use std::{os::unix::process::CommandExt, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{
    Fields, Finished, Machine, Recording, Running, Signal, Workload, built, eventually, hsatrace,
    in_checkout,
};

/// Kernel names and a command line that would drive a terminal.
fn start_hostile(machine: &Machine) -> Workload {
    let mut command = machine.command("hsa-load --quiet --rate 300 --duration 300 --code-object");
    command.arg(built("hostile.hsaco")).arg0("load\x1b[2J\x1b]0;title\x07");
    let mut workload = Workload::start(command);
    workload.release();
    workload
}

#[test]
fn ps_shows_each_process_on_the_one_gpu_of_eight_that_it_uses() {
    let machine = Machine::boot("--gpus 8");
    let steps = "--quiet --duration 300 --collective-us 300000";
    let mut busy =
        machine.start(&format!("env RANK=5 WORLD_SIZE=8 SLURM_JOB_ID=7 hip-train {steps}"));
    let idle = machine.start("hsa-load");
    busy.release();
    let ps = || hsatrace(&format!("ps -p {},{}", busy.pid(), idle.pid()));
    // On a busy machine the device may get no time in which to run the step.
    let all = eventually("a step", || {
        let run = Finished::run(ps().args(["--format", "json"])).code(0);
        run.stdout.contains("ncclDevKernel").then(|| run.json())
    });
    let truth = machine.truth();
    let only_gpu = |workload: &Workload, gpu: u32| -> Value {
        let seen = all.as_array().unwrap().iter().find(|seen| seen["pid"] == workload.pid());
        let gpus = seen.unwrap()["gpus"].as_array().unwrap();
        let real = truth.of("gpu").find(|real| real["gpu"] == gpu).unwrap();
        assert_eq!(Vec::from_iter(gpus.iter().map(|gpu| &gpu["gpu_id"])), [&real["gpu_id"]]);
        let file = format!("/sys/class/kfd/kfd/proc/{}/vram_{}", workload.pid(), real["gpu_id"]);
        let held = std::fs::read_to_string(machine.inner_path(&file)).unwrap();
        assert_eq!(gpus[0]["gpu_index"], gpu);
        assert_eq!(gpus[0].number("vram_bytes").to_string(), held.trim());
        gpus[0].clone()
    };
    let (working, resting) = (only_gpu(&busy, 5), only_gpu(&idle, 0));
    assert!(working.text("top_kernel").starts_with("ncclDevKernel"), "{working}");
    let is_positive = |field| working[field].as_f64() > Some(0.0);
    assert!(is_positive("dispatches_per_s") && is_positive("busy_percent"), "{working}");
    let figures = ["dispatches_per_s", "busy_percent", "top_kernel"].map(|field| &resting[field]);
    assert_eq!(json!(figures), json!([0.0, 0.0, null]));
    let page = Finished::run(ps().args(["--for", "200ms"])).code(0).stdout;
    assert!(
        ["slurm:7?     5 ", "root", "idle", "hip-train"].iter().all(|word| page.contains(word)),
        "{page}"
    );
}

#[test]
fn workers_that_inherited_one_rank_have_none_in_ps_a_report_or_an_export() {
    let machine = Machine::boot("");
    let mut workers =
        [0, 0, 1].map(|rank| machine.start(&format!("env SLURM_PROCID={rank} hsa-load")));
    let pids = workers.each_ref().map(|worker| worker.pid().to_string()).join(",");
    let recording = Recording::start(hsatrace(""), &format!("-p {pids} --trace dispatch"));
    workers.iter_mut().for_each(Workload::run);
    let trace = recording.stop();
    let run = |line: String| Finished::run(&mut machine.hsatrace(&line)).code(0);
    let ranks = |all: &Value| {
        all.as_array().unwrap().iter().map(|it| it["rank"].clone()).collect::<Value>()
    };
    let ps = run(format!("ps --for 100ms --format json -p {pids}")).json();
    let report = run(format!("report --format json {}", trace.path.display())).json();
    let expected = json!([null, null, 1]);
    assert_eq!([ranks(&ps), ranks(&report["processes"])], [expected.clone(), expected]);
    assert_eq!(report["gpus"][0]["gpu_index"], 0);
    run(format!("export --format chrome -o ranks/ {}", trace.path.display()))
        .says("no rank of its own");
    assert_eq!(std::fs::read_dir(machine.path("ranks")).unwrap().count(), 3);
}

#[test]
fn without_root_ps_reads_ones_own_and_says_that_the_rest_is_not_permitted() {
    let machine = Machine::boot("");
    let (own, roots) =
        (Workload::start(machine.unprivileged("hsa-load")), machine.start("hsa-load"));
    let ps = Finished::run(&mut machine.unprivileged("hsatrace ps --for 200ms")).code(0);
    let row = |workload: &Workload| {
        ps.stdout.lines().find(|line| line.contains(&format!(" {} ", workload.pid()))).unwrap()
    };
    assert!(row(&own).contains(" idle ") && row(&roots).contains(" not permitted "), "{ps:?}");
    ps.says("sudo");
}

/// A shell in a tmux server of our own.
struct Terminal {
    server: Running,
    directory: TempDir,
}

impl Terminal {
    fn open(machine: &Machine, columns: u32) -> Self {
        let directory = TempDir::new().unwrap();
        let mut server = machine.command("env LANG=C.UTF-8 tmux -D -f /dev/null -S");
        let server = Running::spawn(server.arg(directory.path().join("socket")));
        server.until("its socket", |_| directory.path().join("socket").exists());
        let terminal = Self { server, directory };
        let (columns, home) = (columns.to_string(), terminal.directory.path().to_string_lossy());
        terminal.tmux(&["new-session", "-d", "-c", &home, "-x", &columns, "-y", "24", "sh"]);
        terminal
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        assert!(!self.server.has_exited());
        let mut client = Command::new("tmux");
        client.args(["-u", "-S"]).arg(self.directory.path().join("socket"));
        Finished::run(client.args(arguments)).code(0).stdout
    }

    /// Runs `top` so that its status and the terminal's settings show afterwards. Gives its pid.
    fn top(&self, target: &Workload) -> i32 {
        let (top, pid) = (hsatrace("").get_program().to_owned(), target.pid());
        let line = format!(
            "clear; was=$(stty -g); sh -c 'echo $$ >top.pid; exec {} top -d 0.3 -p {pid}'; \
             echo status $? $([ $was = $(stty -g) ] && echo restored)",
            top.display()
        );
        self.tmux(&["send-keys", &line, "Enter"]);
        self.showing(&["TOP KERNEL", " root "]);
        let directory = self.tmux(&["display", "-p", "/proc/#{pane_pid}/cwd/top.pid"]);
        std::fs::read_to_string(directory.trim()).unwrap().trim().parse().unwrap()
    }

    #[track_caller]
    fn showing(&self, words: &[&str]) -> String {
        eventually(&format!("{words:?} on the screen"), || {
            let screen = self.tmux(&["capture-pane", "-p"]);
            words.iter().all(|word| screen.contains(word)).then_some(screen)
        })
    }

    #[track_caller]
    fn assert_restored(&self) {
        self.showing(&["status 0 restored"]);
        assert_eq!(self.tmux(&["display", "-p", "#{alternate_on} #{cursor_flag}"]), "0 1\n");
    }
}

#[test]
fn top_sorts_drills_down_keeps_hostile_text_inert_and_gives_the_terminal_back() {
    let machine = Machine::boot("--gpus 2");
    let workload = start_hostile(&machine);
    let terminal = Terminal::open(&machine, 80);
    terminal.tmux(&["send-keys", &format!("cd {}", machine.path("").display()), "Enter"]);
    terminal.top(&workload);
    terminal.showing(&["GPU▲", " W ", "°C", "▁", "q quit"]);
    terminal.tmux(&["send-keys", "s"]);
    terminal.showing(&["BUSY▼"]);
    terminal.tmux(&["resize-window", "-x", "200"]);
    terminal.showing(&["HISTORY ", r"load\u{1b}[2J"]);
    terminal.tmux(&["send-keys", "Enter"]);
    terminal.showing(&["QUEUE", "SAMPLED", r"escape\u{1b}[2J", r"line\nbreak"]);
    assert!(!terminal.tmux(&["display", "-p", "#{pane_title}"]).contains("title"));
    terminal.tmux(&["send-keys", "q"]);
    terminal.assert_restored();

    terminal.top(&workload);
    terminal.tmux(&["send-keys", "C-c"]);
    terminal.assert_restored();
    let top = rustix::process::Pid::from_raw(terminal.top(&workload)).unwrap();
    rustix::process::kill_process(top, Signal::TERM).unwrap();
    terminal.assert_restored();
    terminal.top(&workload);
    workload.signal(Signal::KILL);
    terminal.assert_restored();
}

#[test]
fn tops_drill_down_says_where_the_launching_thread_is() {
    let machine = Machine::boot("");
    let program = in_checkout("tests/e2e/programs/shared_kernels.py");
    let mut workload =
        machine.start(&format!("python3 {} stalling 120 --thread", program.display()));
    workload.release();
    let terminal = Terminal::open(&machine, 120);
    terminal.top(&workload);
    terminal.tmux(&["send-keys", "Enter"]);
    terminal.showing(&[
        "launching thread ",
        " sleeps in checkpoint (shared_kernels.py:",
        "< stalling (",
    ]);
}

#[test]
fn without_a_terminal_top_points_to_ps_which_prints_no_control_character() {
    Finished::run(&mut hsatrace("top")).code(2).says("hsatrace ps");
    let machine = Machine::boot("");
    let workload = start_hostile(&machine);
    for command in ["ps", "ps --format json", "stuck", "stuck --format json"] {
        let line = format!("{command} --for 200ms -p {}", workload.pid());
        let printed = Finished::run(&mut hsatrace(&line)).stdout;
        let is_inert = printed.chars().all(|c| c == '\n' || !c.is_control());
        assert!(printed.contains(&workload.pid().to_string()) && is_inert, "{printed:?}");
    }
}
