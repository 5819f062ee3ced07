//! The one place where offline commands open FILE.

use std::{
    fs::File,
    path::{Path, PathBuf},
    time::Duration,
};

use hsatrace_analysis::Selection;
pub use hsatrace_formats::input::opened_by;
use hsatrace_formats::{
    Error,
    input::{Input, Observer},
};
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
    pub fn selection(&self) -> Selection {
        if self.to.is_some_and(|to| to <= self.from.unwrap_or(0)) {
            super::usage_error("--to must be later than --from: both count from the trace's start");
        }
        Selection { from_ns: self.from, to_ns: self.to }
    }
}

fn offset(text: &str) -> anyhow::Result<u64> {
    Ok(crate::units::duration(text)?.as_nanos().try_into()?)
}

/// Shows on a terminal, until it is dropped, how far some work has got.
pub fn progress_bar(work: &'static str) -> ProgressBar {
    let bar = ProgressBar::no_length().with_style(style("{msg} {wide_bar} {percent}%, {eta} left"));
    bar.with_message(work).with_finish(ProgressFinish::AndClear)
}

/// Shows on a terminal, until it is dropped, that work of unknown length goes on.
pub fn spinner(work: &'static str) -> ProgressBar {
    spin(progress_bar(work))
}

fn spin(bar: ProgressBar) -> ProgressBar {
    bar.set_style(style("{msg} {spinner} {elapsed}"));
    bar.enable_steady_tick(Duration::from_millis(100));
    bar
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is valid")
}

/// A file for each run.
pub fn distinct(files: &[PathBuf]) -> Vec<PathBuf> {
    hsatrace_formats::input::distinct(files, &mut |warning| log::warn!("{warning}"))
}

pub fn open(path: &Path) -> Result<Input<Terminal>, Error> {
    Input::open(path, Terminal(progress_bar("reading")))
}

/// Shows the progress of a read, and its warnings.
pub struct Terminal(ProgressBar);

impl Terminal {
    /// For a command that prints to the same terminal while it reads.
    pub fn hide_progress(&self) {
        self.0.finish_and_clear();
        self.0.set_draw_target(indicatif::ProgressDrawTarget::hidden());
    }
}

impl Observer for Terminal {
    type File = ProgressBarIter<File>;

    fn reading(&self, file: File, bytes: u64) -> Self::File {
        self.0.set_length(bytes);
        self.0.wrap_read(file)
    }

    fn importing(&self) {
        spin(self.0.clone().with_message("importing"));
    }

    fn finished(&self) {
        self.0.finish_and_clear();
    }

    fn warn(&self, warning: &str) {
        self.0.suspend(|| log::warn!("{warning}"));
    }
}
