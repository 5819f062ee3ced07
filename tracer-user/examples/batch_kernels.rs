//! Polls a running process, and takes its records in batches: of at least 1,000, or of however
//! many there are when Enter is pressed. The end of the input stops it.
//!
//! `sudo batch_kernels PID`

use std::{env, io, ops::ControlFlow, thread};

use anyhow::Context;
use hsatrace::{Config, Session, Targets, records::Record};

const WATERMARK: usize = 1000;

fn main() -> anyhow::Result<()> {
    let pid = env::args().nth(1).context("give a pid")?.parse()?;
    let mut config = Config::new(Targets::Pids(vec![pid]));
    config.probes = false;
    let session = Session::start(config)?;
    let (gpus, now_ns) = (hsatrace::agents()?, hsatrace::timestamp_ns());
    let gpus = gpus.iter().filter_map(|agent| agent.gpu_id).count();
    eprintln!("hsatrace {} attached at {now_ns} ns; GPUs: {gpus}", hsatrace::VERSION);

    let handle = session.handle();
    thread::spawn(move || {
        io::stdin().lines().map_while(Result::ok).for_each(|_| handle.flush());
        handle.stop();
    });
    session.for_each_batch(WATERMARK, |batch| {
        let kernels = batch.iter().filter(|record| matches!(record, Record::Dispatch(_)));
        println!("{} records, {} dispatches", batch.len(), kernels.count());
        ControlFlow::Continue(())
    })?;
    Ok(())
}
