//! Reads the audit log, while the daemon may be writing it.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::Context;

use super::{
    Entry, Gap, HOST, LOCK, Line, NOT_RUNNING, RUNNING_ENDING, SEGMENT_ENDING, gap, migrate,
    rfc3339,
};
use crate::daemon::directory::{Directory, LOG, RUNNING};

/// Far more than the daemon's own limits let a line have.
const MAX_LINE_BYTES: u64 = 64 << 20;
/// How far the wall clock may have been set back between a segment's lines.
const SET_BACK: Duration = Duration::from_secs(3600);

/// Calls `take` with each line in the order written, then the processes that have not ended, and
/// then a gap if no daemon runs. Segments that were last written before `since` are not read.
pub fn read(
    top: &Path,
    since: Option<SystemTime>,
    mut take: impl FnMut(Line) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let log = Directory::open(top, LOG)?;
    // A copy of the log alone is as good. These come first, so that one that ends now is not missed.
    let folder = top.join(RUNNING).exists().then(|| Directory::open(top, RUNNING)).transpose()?;
    let mut running = folder.as_ref().map(running).transpose()?.unwrap_or_default();
    for (name, about) in log.list(SEGMENT_ENDING)? {
        if Some(about.modified()? + SET_BACK) < since {
            continue;
        }
        read_file(&log, &name, |line| {
            if let Line::Process(entry) = &line {
                running.remove(&entry.id);
            }
            take(line)
        })?;
    }
    let mut running: Vec<_> = running.into_values().collect();
    running.sort_by(|a, b| a.open_time.cmp(&b.open_time));
    running.into_iter().try_for_each(|entry| take(Line::Process(entry)))?;
    let Some(folder) = folder else { return Ok(()) };
    match File::open(folder.path(LOCK)) {
        Ok(lock) if lock.try_lock_shared().is_ok() => {
            let since = rfc3339(lock.metadata()?.modified()?);
            drop(lock);
            let gap = gap(Some(since), None, NOT_RUNNING);
            let host = fs::read_to_string(folder.path(HOST)).ok().or(gap.host.clone());
            take(Line::Gap(Gap { host, ..gap }))
        }
        _ => Ok(()),
    }
}

/// The processes that have not been seen to end, by id.
pub(super) fn running(folder: &Directory) -> anyhow::Result<BTreeMap<String, Box<Entry>>> {
    let mut entries = BTreeMap::new();
    for (name, _) in folder.list(RUNNING_ENDING)? {
        read_file(folder, &name, |line| {
            if let Line::Process(entry) = line {
                entries.insert(entry.id.clone(), entry);
            }
            Ok(())
        })?;
    }
    Ok(entries)
}

/// A file that has just been removed has no lines.
pub(super) fn read_file(
    folder: &Directory,
    name: &str,
    mut take: impl FnMut(Line) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let path = folder.name.join(name);
    let failed = || format!("cannot read {}", path.display());
    let mut file = match File::open(folder.path(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        file => BufReader::new(file.with_context(failed)?),
    };
    let mut bytes = Vec::new();
    for number in 1u64.. {
        bytes.clear();
        let mut line = (&mut file).take(MAX_LINE_BYTES);
        if line.read_until(b'\n', &mut bytes).with_context(failed)? == 0 {
            break;
        }
        match Line::parse(&bytes).with_context(failed)? {
            Some(Line::Unknown) => {}
            Some(Line::Process(mut entry)) => {
                migrate(&mut entry);
                take(Line::Process(entry))?;
            }
            Some(line) => take(line)?,
            // A torn last line is no loss, since its process still has its own file.
            None if !bytes.ends_with(b"\n") || bytes.trim_ascii().is_empty() => {}
            None => log::warn!("line {number} of {} is damaged, and is left out", path.display()),
        }
    }
    Ok(())
}
