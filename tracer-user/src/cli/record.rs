//! `hsatrace record`: write a trace.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    time::{Duration, Instant},
};

use hsatrace_trace::Writer;

use super::{
    live::{self, Tally},
    output,
};
use crate::{Session, host};

/// With the collector's own delays, a record is in the file within a second.
const FLUSH_EVERY: Duration = Duration::from_millis(600);

/// Write a trace of running processes, or of a command
#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo hsatrace record -p 40211 --duration 10s
  sudo hsatrace record --job 81723 --trace dispatch,rccl -o job.hsat
  hsatrace record --no-probes -- python train.py")]
pub struct Args {
    /// The trace file [default: hsatrace-HOST-TIME.hsat]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    options: live::Options,
}

pub fn run(args: Args) -> ExitCode {
    let path = args.output.unwrap_or_else(default_path);
    live::run(args.options.config(), |session| record(session, &path))
}

/// Two sessions that start in one second get different names.
fn default_path() -> PathBuf {
    let time: String =
        host::clock::pair().time.chars().take(19).filter(|c| !"-:".contains(*c)).collect();
    let stem =
        format!("hsatrace-{}-{time}Z", host::host_name().unwrap_or_default().replace('/', "_"));
    let path = PathBuf::from(format!("{stem}.hsat"));
    if path.exists() { format!("{stem}-{}.hsat", std::process::id()).into() } else { path }
}

fn record(session: &mut Session, path: &Path) -> anyhow::Result<()> {
    let explain = |error: std::io::Error| output::explain(error.into(), path);
    let (mut writer, mut tally) =
        (Writer::new(output::create(path)?).map_err(explain)?, Tally::default());
    let began = live::begin(session, &format!("recording to {}", path.display()));
    if began.is_err() {
        session.handle().stop_because("error");
    }
    let mut flush_at = Instant::now();
    while let Some(records) = session.next(flush_at.saturating_duration_since(Instant::now())) {
        for record in &records {
            tally.add(record);
            writer.write(record).map_err(explain)?;
        }
        if Instant::now() >= flush_at {
            writer.flush().map_err(explain)?;
            flush_at = Instant::now() + FLUSH_EVERY;
        }
    }
    let file = writer.finish().map_err(explain)?;
    began?;
    let size = file.metadata().ok().filter(|about| about.is_file()).map(|about| about.len());
    let size =
        size.map(|bytes| format!(" ({})", hsatrace_trace::text::bytes(bytes))).unwrap_or_default();
    log::info!("wrote {}{size}: {}", path.display(), tally.totals());
    tally.close(session.finish().estimate);
    log::info!("next: hsatrace report {}", shell_word(path));
    Ok(())
}

fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    let is_plain = text.chars().all(|c| c.is_alphanumeric() || "/._-+,:@".contains(c));
    if is_plain { text.into_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
