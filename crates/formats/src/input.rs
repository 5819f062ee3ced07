//! Opens whatever a path holds: a trace of hsatrace, or files of another tool.

use std::{
    collections::HashSet,
    fmt::Display,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use hsatrace_trace::{Loss, Reader, Record, gaps::LossKind, secrets::mask_command};

use crate::{
    Records,
    error::{Error, Result, refuse},
    import,
};

/// A file for each run. Overlapping globs, or several files of one CSV set, would count it twice.
/// `warn` is told of the stray files of a directory.
pub fn distinct(files: &[PathBuf], warn: &mut dyn FnMut(&str)) -> Vec<PathBuf> {
    // A directory that cannot be listed stays, and opening it gives the error.
    let files = import::runs(files, warn).unwrap_or_else(|_| files.to_vec());
    let mut seen = HashSet::new();
    let is_new = |file: &&PathBuf| seen.insert(file.canonicalize().unwrap_or((*file).clone()));
    files.iter().filter(is_new).cloned().collect()
}

/// Every file that reading `paths` opens, which no output may replace.
pub fn opened_by(paths: &[PathBuf]) -> Vec<PathBuf> {
    let runs = distinct(paths, &mut |_| {});
    runs.iter().flat_map(|run| import::files_of(run)).chain(paths.iter().cloned()).collect()
}

/// Is told how a read goes.
pub trait Observer {
    type File: Read;

    /// A file of this size is about to be read, through what this returns.
    fn reading(&self, file: File, bytes: u64) -> Self::File;
    /// It is another tool's, so all of it is read before the first record comes.
    fn importing(&self);
    fn finished(&self);
    fn warn(&self, warning: &str);
}

enum Source<R: Read> {
    Ours(Box<Reader<R>>),
    Imported(Records),
}

/// The records of a file, with the secrets masked that an earlier release or another tool kept. It
/// warns of a trace that is damaged or cut short.
pub struct Input<O: Observer> {
    source: Source<O::File>,
    watch: Watch<O>,
}

struct Watch<O> {
    path: PathBuf,
    observer: O,
    /// Whether the trace's `end` has come, or its absence has been warned of.
    ended: bool,
}

fn source<O: Observer>(path: &Path, observer: &O) -> Result<Source<O::File>> {
    use hsatrace_trace::Error::NotATrace;
    let imported = || {
        observer.importing();
        import::open(path).map(Source::Imported)
    };
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_dir() {
        let is_ours = |run: &PathBuf| run.extension().is_some_and(|ending| ending == "hsat");
        return match &import::runs(&[path.into()], &mut |it| observer.warn(it))?[..] {
            [only] => source(only, observer).map_err(|error| import::in_file(only, &error)),
            runs if runs.iter().any(is_ours) => refuse!("it holds {} traces: name one", runs.len()),
            _ => imported(),
        };
    }
    match Reader::new(observer.reading(file, metadata.len())) {
        Ok(reader) => Ok(Source::Ours(Box::new(reader))),
        Err(NotATrace) if metadata.is_file() => imported(),
        Err(NotATrace) => refuse!("only a trace of hsatrace can be piped in: give a file"),
        Err(error) => Err(Error::Input(error.into())),
    }
}

#[cold]
fn cannot_read(path: &Path, error: impl Display) -> Error {
    Error::Input(format!("cannot read {}: {error}", path.display()).into())
}

impl<O: Observer> Input<O> {
    pub fn open(path: &Path, observer: O) -> Result<Self> {
        let source = source(path, &observer).map_err(|error| cannot_read(path, error))?;
        Ok(Self { source, watch: Watch { path: path.into(), observer, ended: false } })
    }

    pub fn observer(&self) -> &O {
        &self.watch.observer
    }

    /// Lends each record to `visit`, which is quicker than iterating.
    pub fn visit<E: From<Error>>(
        mut self,
        mut visit: impl FnMut(&Record) -> Result<(), E>,
    ) -> Result<(), E> {
        let Source::Ours(reader) = &mut self.source else {
            return self.try_for_each(|record| visit(&record?));
        };
        while let Some(record) = reader.next_ref() {
            let record = record.map_err(|error| cannot_read(&self.watch.path, error))?;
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

impl<O: Observer> Iterator for Input<O> {
    type Item = Result<Record>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let path = &self.watch.path;
        let next = match &mut self.source {
            Source::Ours(ours) => ours.next().map(|it| it.map_err(|e| cannot_read(path, e))),
            Source::Imported(other) => other.next().map(|it| it.map_err(|e| cannot_read(path, e))),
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

impl<O: Observer> Watch<O> {
    #[inline(always)]
    fn saw(&mut self, record: &Record) {
        match record {
            Record::End(_) => self.ended = true,
            Record::Loss(loss) => self.lost(loss),
            Record::Session(session) => session.notices.iter().for_each(|notice| self.warn(notice)),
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
        self.observer.finished();
        if !std::mem::replace(&mut self.ended, true) {
            self.warn("the trace was cut short, so what came after its last record is unknown");
        }
    }

    fn warn(&self, problem: &str) {
        self.observer.warn(&format!("{}: {problem}", self.path.display()));
    }
}
