//! The one place where offline commands open FILE.

use std::{
    collections::HashSet,
    fs::File,
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail};
use hsatrace_formats::import;
use hsatrace_trace::{Error, Loss, Reader, Record, gaps::LossKind, secrets::mask_command};
use indicatif::{ProgressBar, ProgressBarIter, ProgressFinish, ProgressStyle};

pub const FILE_HELP: &str = "A trace of hsatrace, or a file of rocprofv3 or Kineto";

/// The part of a trace to read.
#[derive(clap::Args)]
pub struct Window {
    /// Start this long after the trace's start, such as 2s or 1500ms
    #[arg(long, value_name = "TIME", value_parser = offset)]
    from: Option<u64>,
    /// Stop this long after the trace's start
    #[arg(long, value_name = "TIME", value_parser = offset)]
    to: Option<u64>,
}

impl Window {
    /// `--from` and `--to` in nanoseconds. If they are out of order, that is a usage error.
    pub fn offsets(&self) -> (Option<u64>, Option<u64>) {
        if self.to.is_some_and(|to| to <= self.from.unwrap_or(0)) {
            super::usage_error("--to must be later than --from: both count from the trace's start");
        }
        (self.from, self.to)
    }
}

fn offset(text: &str) -> anyhow::Result<u64> {
    Ok(crate::units::duration(text)?.as_nanos().try_into()?)
}

/// A file for each run. Overlapping globs, or several files of one CSV set, would count it twice.
pub fn distinct(files: &[PathBuf]) -> Vec<PathBuf> {
    // A directory that cannot be listed stays, and opening it gives the error.
    let files = import::runs(files).unwrap_or_else(|_| files.to_vec());
    let mut seen = HashSet::new();
    let is_new = |file: &&PathBuf| seen.insert(file.canonicalize().unwrap_or((*file).clone()));
    files.iter().filter(is_new).cloned().collect()
}

/// Every file that reading `paths` opens, which no output may replace.
pub fn opened_by(paths: &[PathBuf]) -> Vec<PathBuf> {
    let runs = distinct(paths);
    runs.iter().flat_map(|run| import::files_of(run)).chain(paths.iter().cloned()).collect()
}

/// Shows on a terminal, until it is dropped, how far some work has got.
pub fn progress_bar(work: &'static str) -> anyhow::Result<ProgressBar> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {eta} left")?;
    let bar = ProgressBar::no_length().with_style(style).with_message(work);
    Ok(bar.with_finish(ProgressFinish::AndClear))
}

/// Shows on a terminal, until it is dropped, that work of unknown length goes on.
pub fn spinner(work: &'static str) -> anyhow::Result<ProgressBar> {
    let progress = progress_bar(work)?;
    spin(&progress, work)?;
    Ok(progress)
}

fn spin(progress: &ProgressBar, work: &'static str) -> anyhow::Result<()> {
    progress.set_style(ProgressStyle::with_template("{msg} {spinner} {elapsed}")?);
    progress.set_message(work);
    progress.enable_steady_tick(Duration::from_millis(100));
    Ok(())
}

enum Records {
    Ours(Box<Reader<ProgressBarIter<File>>>),
    Imported(Box<dyn Iterator<Item = Result<Record, hsatrace_formats::Error>>>),
}

/// The records of a file, with the secrets masked that an earlier release or another tool kept. It
/// shows progress, and warns of a trace that is damaged or cut short.
pub struct Input {
    records: Records,
    watch: Watch,
}

struct Watch {
    path: PathBuf,
    progress: ProgressBar,
    /// Whether the trace's `end` has come, or its absence has been warned of.
    ended: bool,
}

pub fn open(path: &Path) -> anyhow::Result<Input> {
    let progress = progress_bar("reading")?;
    let records = records(path, &progress).with_context(|| cannot_read(path))?;
    Ok(Input { records, watch: Watch { path: path.into(), progress, ended: false } })
}

fn records(path: &Path, progress: &ProgressBar) -> anyhow::Result<Records> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_dir() {
        let is_ours = |run: &PathBuf| run.extension().is_some_and(|ending| ending == "hsat");
        return match &import::runs(&[path.into()])?[..] {
            [only] => records(only, progress).with_context(|| only.display().to_string()),
            runs if runs.iter().any(is_ours) => bail!("it holds {} traces: name one", runs.len()),
            _ => imported(path, progress),
        };
    }
    progress.set_length(metadata.len());
    match Reader::new(progress.wrap_read(file)) {
        Err(Error::NotATrace) if metadata.is_file() => imported(path, progress),
        Err(Error::NotATrace) => bail!("only a trace of hsatrace can be piped in: give a file"),
        reader => Ok(Records::Ours(Box::new(reader?))),
    }
}

fn imported(path: &Path, progress: &ProgressBar) -> anyhow::Result<Records> {
    spin(progress, "importing")?;
    Ok(Records::Imported(import::open(path)?))
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

impl Input {
    /// For a command that prints to the same terminal while it reads.
    pub fn hide_progress(&mut self) {
        self.watch.progress.finish_and_clear();
        self.watch.progress.set_draw_target(indicatif::ProgressDrawTarget::hidden());
    }

    /// Lends each record to `visit`, which is quicker than iterating.
    pub fn visit(mut self, mut visit: impl FnMut(&Record) -> io::Result<()>) -> anyhow::Result<()> {
        let Records::Ours(reader) = &mut self.records else {
            return self.try_for_each(|record| Ok(visit(&record?)?));
        };
        while let Some(record) = reader.next_ref() {
            let record = record.with_context(|| cannot_read(&self.watch.path))?;
            self.watch.saw(record);
            match record {
                Record::Process(_) => visit(&masked(record.clone()))?,
                _ => visit(record)?,
            }
        }
        self.watch.finish();
        Ok(())
    }
}

impl Iterator for Input {
    type Item = anyhow::Result<Record>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let context = || cannot_read(&self.watch.path);
        let next = match &mut self.records {
            Records::Ours(reader) => reader.next().map(|record| record.with_context(context)),
            Records::Imported(records) => records.next().map(|record| record.with_context(context)),
        };
        match &next {
            Some(Ok(record)) => self.watch.saw(record),
            Some(Err(_)) => self.watch.ended = true,
            None => self.watch.finish(),
        }
        next.map(|record| record.map(masked))
    }
}

#[inline]
fn masked(mut record: Record) -> Record {
    if let Record::Process(process) = &mut record {
        mask_command(&mut process.command);
    }
    record
}

impl Watch {
    #[inline(always)]
    fn saw(&mut self, record: &Record) {
        match record {
            Record::End(_) => self.ended = true,
            Record::Loss(loss) => self.lost(loss),
            _ => {}
        }
    }

    #[cold]
    fn lost(&self, loss: &Loss) {
        if LossKind::of(loss) == LossKind::Any {
            self.warn(&format!("records are missing: {}", loss.cause));
        }
    }

    fn finish(&mut self) {
        self.progress.finish_and_clear();
        if !std::mem::replace(&mut self.ended, true) {
            self.warn("the trace was cut short, so what came after its last record is unknown");
        }
    }

    fn warn(&self, problem: &str) {
        self.progress.suspend(|| log::warn!("{}: {problem}", self.path.display()));
    }
}
