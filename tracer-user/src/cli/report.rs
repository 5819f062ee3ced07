//! `hsatrace report`: where the time went, and findings.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, ensure};
use hsatrace_analysis::{Analysis, Part, Selection, report::Report};
use hsatrace_trace::text::write_json_line;

use super::{input, output};

/// Say where the time went, and what to try
#[derive(clap::Args)]
pub struct Args {
    /// Traces of hsatrace, or files of rocprofv3 or Kineto. Several are the ranks of one job
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    window: input::Window,
    /// What to write
    #[arg(long, value_enum, ignore_case = true, default_value = "text")]
    format: Format,
    /// The most rows in each table of the text
    #[arg(long, default_value_t = 15, value_name = "ROWS")]
    top: usize,
    /// Write to this file
    #[arg(short, long, value_name = "OUT", default_value = "-", hide_default_value = true)]
    output: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (from_ns, to_ns) = args.window.offsets();
    let files = input::distinct(&args.files);
    output::write_file(&args.output, &files, |mut out| {
        let mut failure = Ok(());
        let parts = files.iter().map(|file| analyse(file, Selection { from_ns, to_ns }));
        let report = Report::new(parts.map_while(|part| part.map_err(|e| failure = Err(e)).ok()));
        failure?;
        ensure!(
            report.duration_ns > 0 || from_ns.is_none_or(|from| from == 0),
            "--from is past the end of the trace: it counts from the trace's start"
        );
        match args.format {
            Format::Text => write!(out, "{}", report.text(args.top))?,
            Format::Json => write_json_line(&mut out, &report)?,
        }
        Ok(ExitCode::SUCCESS)
    })
}

pub fn analyse(file: &Path, selection: Selection) -> anyhow::Result<Part> {
    let mut analysis = Analysis::new(selection);
    let mut records = input::open(file)?;
    records.try_for_each(|record| record.map(|record| analysis.push(&record)))?;
    let _spinner = input::spinner("analysing")?;
    analysis.finish().with_context(|| {
        let directory = std::env::temp_dir();
        format!("cannot use {} for sorting; set TMPDIR to a place with room", directory.display())
    })
}
