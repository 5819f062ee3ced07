//! `synthetic RECORDS FILE`: a made-up trace of a training job. `cargo xtask bench` runs it.

use std::fs::File;

use hsatrace_analysis::synthetic::Job;
use hsatrace_trace::Writer;

fn main() -> anyhow::Result<()> {
    let [_, records, path] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: synthetic RECORDS FILE")
    };
    let mut writer = Writer::new(File::create(path)?)?;
    Job::default().records(records.parse()?).try_for_each(|record| writer.write(&record))?;
    writer.finish()?;
    Ok(())
}
