//! Starts a Python program with a slow data loader, and profiles it while it runs.

use std::{
    io::{BufRead, BufReader},
    path::Path,
    process::Stdio,
    thread,
};

use anyhow::{Context, Result};

use crate::{
    run::{Run, as_root, command, root},
    setup,
    softgpu::{self, built},
};

const TRACE: &str = "target/demo.hsat";
const PAGE: &str = "target/demo.html";
/// We end it after the profile. It ends by itself only if we are killed first.
const WORKLOAD: &str = "tests/softgpu/workloads/train.py";

/// Runs the demo, on the machine's GPU if it has one.
pub fn run() -> Result<()> {
    let real_gpu = Path::new("/dev/kfd").exists();
    if !real_gpu {
        setup::kernel()?;
    }
    let fixture = thread::spawn(softgpu::build);
    command("cargo").args(["build", "--package", "hsatrace"]).run()?;
    fixture.join().expect("the build does not panic")?;

    let mut workload = as_root(if real_gpu { "env".into() } else { built("softgpu-run") });
    if !real_gpu {
        eprintln!("xtask: this machine has no AMD GPU, so ROCm runs on the software GPU");
        workload.args(["--", "env"]);
    }
    workload.arg(format!("PYTHONPATH={}", built("site-packages").display()));
    workload.args(["python3", "-B", WORKLOAD]);
    let mut workload = workload.stdout(Stdio::piped()).spawn()?;
    let mut log = BufReader::new(workload.stdout.take().context("the workload has no stdout")?);
    let ready = (&mut log).lines().map_while(Result::ok).find(|line| line.contains(r#""ready""#));
    let pid = ready.as_deref().and_then(pid).context("the workload did not start")?;

    let hsatrace = root().join("target/debug/hsatrace");
    let record = ["profile", "-p", pid, "--duration", "5s", "-o", TRACE];
    eprintln!("\n$ sudo hsatrace {}", record.join(" "));
    let recorded = as_root(&hsatrace).args(record).run();
    as_root("sh").args(["-c", "kill $0", pid]).run()?;
    log.lines().map_while(Result::ok).for_each(drop);
    workload.wait()?;
    recorded?;
    command(&hsatrace).args(["report", TRACE, "-o", PAGE]).run()?;
    eprintln!("\nxtask: the flame graph is in {PAGE}");
    Ok(())
}

/// The `pid` of a line of the workload's log.
fn pid(line: &str) -> Option<&str> {
    line.split_once(r#""pid":"#)?.1.split([',', '}']).next()
}
