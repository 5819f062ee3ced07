//! `hsatrace dump`: a trace as JSON Lines.

use std::{
    io::{self, BufWriter, IsTerminal, Write},
    path::PathBuf,
    process::ExitCode,
};

use hsatrace_trace::text::write_json_line;

use super::input;

/// Print a trace's records as JSON Lines
#[derive(clap::Args)]
pub struct Args {
    #[arg(help = input::FILE_HELP)]
    file: PathBuf,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let records = input::open(&args.file)?;
    if io::stdout().is_terminal() {
        records.observer().hide_progress();
    }
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    records.visit(|record| anyhow::Ok(write_json_line(&mut out, record)?))?;
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}
