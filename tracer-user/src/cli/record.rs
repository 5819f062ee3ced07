//! `hsatrace record`: write a trace.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    sync::mpsc,
    time::{Duration, Instant},
};

use hsatrace_trace::{Record, Writer};

use super::{
    live::{self, Tally},
    output,
};
use crate::{Config, Error, Session, host, session::Sink};

/// With the collector's own delays, a record is in the file within a second.
const FLUSH_EVERY: Duration = Duration::from_millis(500);
/// How many pieces of the file wait for a slow disk before the collector does.
const WAITING_PIECES: usize = 8;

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
    write_trace(args.options.config(), args.output, |path| {
        log::info!("next: hsatrace report {}", shell_word(path));
        Ok(())
    })
}

/// Records to `output`, and gives its path to `then` once the probes are gone.
pub fn write_trace(
    config: Result<Config, Error>,
    output: Option<PathBuf>,
    then: impl FnOnce(&Path) -> anyhow::Result<()>,
) -> ExitCode {
    let path = output.unwrap_or_else(default_path);
    let (pieces, encoded) = mpsc::sync_channel(WAITING_PIECES);
    live::run(config, Some(encode(pieces)), |session| {
        record(session, encoded, &path)?;
        then(&path)
    })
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

/// What the collector's thread hands to the one that writes the file.
enum Piece {
    Bytes(Vec<u8>),
    /// The last.
    End(io::Result<Tally>),
}

struct Pieces(mpsc::SyncSender<Piece>);

impl Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send(Piece::Bytes(bytes.to_vec())).or(Err(io::ErrorKind::BrokenPipe))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn encode(pieces: mpsc::SyncSender<Piece>) -> Sink {
    let mut writer = Writer::new(Pieces(pieces.clone())).expect("there is room for the header");
    let (mut tally, mut flush_at) = (Tally::default(), Instant::now());
    Box::new(move |records| {
        let is_last = matches!(records.last(), Some(Record::End(_)));
        records.iter().for_each(|record| tally.add(record));
        let mut written = records.iter().try_for_each(|record| writer.write(record));
        if is_last || Instant::now() >= flush_at {
            written = written.and_then(|()| writer.flush());
            flush_at = Instant::now() + FLUSH_EVERY;
        }
        let goes_on = written.is_ok() && !is_last;
        if !goes_on {
            let _ = pieces.send(Piece::End(written.map(|()| std::mem::take(&mut tally))));
        }
        goes_on
    })
}

fn record(session: &mut Session, pieces: mpsc::Receiver<Piece>, path: &Path) -> anyhow::Result<()> {
    let explain = |error: io::Error| output::explain(error.into(), path);
    let mut file = output::create(path)?;
    let mut write_next = || match pieces.recv().map_err(io::Error::other)? {
        Piece::Bytes(bytes) => file.write_all(&bytes).map(|()| None),
        Piece::End(tally) => tally.map(Some),
    };
    // The header shows whether the file can be written, before a command is started.
    write_next().map_err(explain)?;
    let began = live::begin(session, &format!("recording to {}", path.display()));
    if began.is_err() {
        session.handle().stop_because("error");
    }
    let tally = loop {
        if let Some(tally) = write_next().map_err(explain)? {
            break tally;
        }
    };
    began?;
    let size = file.metadata().ok().filter(|about| about.is_file()).map(|about| about.len());
    if size.is_some() {
        file.sync_all().map_err(explain)?;
    }
    let size =
        size.map(|bytes| format!(" ({})", hsatrace_trace::text::bytes(bytes))).unwrap_or_default();
    log::info!("wrote {}{size}: {}", path.display(), tally.totals());
    tally.close(&session.finish());
    Ok(())
}

pub fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    let is_plain = text.chars().all(|c| c.is_alphanumeric() || "/._-+,:@".contains(c));
    if is_plain { text.into_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
