//! Runs a command, and counts its calls of ROCm, taking one record at a time.
//!
//! `sudo count_calls python3 train.py`

use std::{collections::BTreeMap, env, ops::ControlFlow};

use hsatrace::{Config, Session, Targets, Trace, records::Record};

fn main() -> anyhow::Result<()> {
    let mut config = Config::new(Targets::Command(env::args_os().skip(1).collect()));
    config.trace = [Trace::Hip, Trace::Hsa].into();
    let session = Session::start(config)?;
    let command = session.pids()[0];

    let (mut counts, mut status) = (BTreeMap::<_, u64>::new(), None);
    session.for_each(|record| {
        match record {
            Record::Call(call) => *counts.entry(call.function.name.clone()).or_default() += 1,
            Record::Exit(exit) if exit.owner.pid == command => status = exit.code,
            Record::Loss(loss) => eprintln!("lost some {}: {}", loss.what, loss.cause),
            _ => {}
        }
        ControlFlow::Continue(())
    })?;

    for (name, count) in counts {
        println!("{count:8} {name}");
    }
    anyhow::ensure!(status == Some(0), "the command failed, with status {status:?}");
    Ok(())
}
