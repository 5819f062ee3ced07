//! `stuck` on a large job that hangs: eight ranks in Python, on the real RCCL. It needs 20 GiB.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    process::Stdio,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{
    rig::{Rig, Started},
    rounds::{self, Rounds},
};
use crate::{run::command, setup, softgpu::built, test::overlay};

const RANKS: usize = 8;
const THREADS: usize = 200;
const HEAP_MIB: usize = 2048;
const WATCH_S: f64 = 2.0;
const ABSENT: usize = 2;
const REAL_RCCL: &str = "LD_LIBRARY_PATH=/usr/lib/x86_64-linux-gnu NCCL_P2P_DISABLE=1 \
    NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0 HSA_NO_SCRATCH_RECLAIM=1";

pub fn run(rig: &Rig) -> Result<()> {
    // Each rank's second all-reduce hangs. The absent rank gets only the first line.
    let script = format!(
        r#"for rank in $(seq 0 {last}); do mkfifo in.$rank; {REAL_RCCL} {program} $rank {RANKS} <in.$rank 2>/dev/null & done
        trap 'kill $(jobs -p) 2>/dev/null' EXIT
        tee >(sed -u '2,$d' >in.{ABSENT}) $(ls in.* | grep -v {ABSENT}) >/dev/null"#,
        last = RANKS - 1,
        program = built("hip-rank").display(),
    );
    let words = overlay(&setup::newest_rocm()?);
    let mut device = command(&words[0]);
    device.args(&words[1..]).arg(built("softgpu-run")).current_dir(&rig.scratch);
    device.args(["--gpus", "8", "--hang", "ncclDevKernel=8", "--", "bash", "-c", &script]);
    let mut job = Started(device.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
    let mut lines = job.0.stdin.take().context("no stdin")?;
    let mut log = BufReader::new(job.0.stdout.take().context("no stdout")?).lines();
    let mut step = |line: &str, event: &str, ranks: usize| -> Result<Vec<String>> {
        writeln!(lines, "{line}")?;
        let mut pids = Vec::new();
        while pids.len() < ranks {
            let record: Value =
                serde_json::from_str(&log.next().context("the ranks have ended")??)?;
            pids.extend((record["ev"] == event).then(|| record["pid"].to_string()));
        }
        Ok(pids)
    };
    let set_up = format!("init world; crowd {THREADS} {HEAP_MIB}; all_reduce world 1024; sync");
    let pids = step(&set_up, "did", RANKS)?.join(",");
    println!("{RANKS} ranks, each with {THREADS} threads and {HEAP_MIB} MiB of heap");
    step("all_reduce world 1024", "did", RANKS - 1)?;
    measure(rig, &pids, "the ranks sleep")?;
    step("sync", "began", RANKS - 1)?;
    measure(rig, &pids, "the ranks spin in hipStreamSynchronize")?;
    drop(lines);
    job.0.wait()?;
    Ok(())
}

fn measure(rig: &Rig, pids: &str, state: &str) -> Result<()> {
    let [mut beyond, mut cpu, mut mib]: [Rounds; 3] = Default::default();
    for _ in 0..rounds::count() {
        let mut time = command("time");
        time.args(["--quiet", "--format=%U %S %M", "--output=time"]).arg(&rig.programs["hsatrace"]);
        time.args(["stuck", "--format", "json", "-p", pids]).current_dir(&rig.scratch);
        let began = Instant::now();
        let output = time.output()?;
        beyond.0.push(began.elapsed().as_secs_f64() - WATCH_S);
        let all: Vec<Value> = serde_json::from_slice(&output.stdout)?;
        let suspects = all.iter().filter(|it| it["suspect"] == true).map(|it| &it["rank"]);
        ensure!(suspects.eq([ABSENT]), "the verdict is wrong");
        let threads = all.iter().filter_map(|it| it["threads"].as_array()).flatten();
        let whole = threads.filter(|it| {
            it["cut"] == false && it["frames"].as_array().is_some_and(|it| it.len() > 30)
        });
        ensure!(whole.count() >= RANKS * THREADS, "stacks are missing");
        let used = fs::read_to_string(rig.scratch.join("time"))?;
        let used = used.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        cpu.0.push(used[0] + used[1]);
        mib.0.push(used[2] / 1024.0);
    }
    println!("{state}: {beyond} s beyond the watch, {cpu} s of CPU, {mib:.0} MiB");
    Ok(())
}
