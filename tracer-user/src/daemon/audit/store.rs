//! Writes the audit log. What a full disk refuses waits in bounded memory.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fs::{self, File},
    io::{self, Write},
    path::Path,
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, ensure};

use super::{
    Entry, Gap, HOST, LOCK, Line, NOT_RUNNING, RUNNING_ENDING, SEGMENT_ENDING, gap, read, rfc3339,
};
use crate::daemon::{
    directory::{Directory, LOG, RUNNING, numbered},
    settings,
};

/// The log is cut into this many segments, so that it can go a piece at a time.
const SEGMENTS: u32 = 16;
const MAX_SEGMENT_BYTES: u64 = 8 << 20;
const MAX_WAITING_BYTES: usize = 16 << 20;
const PRUNE_EVERY: Duration = Duration::from_secs(3600);

pub struct Store {
    log: Directory,
    running: Directory,
    lock: File,
    limits: settings::Audit,
    /// Each run starts a new segment, so that nothing is ever added to a torn line.
    segment: Option<Segment>,
    /// Lines for the log, each with the file that it replaces.
    waiting: VecDeque<(Vec<u8>, Option<String>)>,
    /// The files of running processes, by name.
    unsaved: BTreeMap<String, Vec<u8>>,
    waiting_bytes: usize,
    unsynced: BTreeSet<String>,
    /// When a line was first dropped, until a gap says so.
    dropping_since: Option<SystemTime>,
    pruned: Option<Instant>,
    /// Until this is set, the gap since the last run goes on, so a failed start is a gap too.
    pub is_watching: bool,
    /// Why the last write failed, until one succeeds.
    pub failure: Option<io::Error>,
    pub dropped_lines: u64,
}

struct Segment {
    file: File,
    bytes: u64,
    began: Instant,
    is_synced: bool,
}

/// What the daemon's last run left.
#[derive(Default)]
pub struct LastRun {
    /// The processes that it did not see end.
    pub unfinished: Vec<Entry>,
    /// The time since it stopped.
    pub gap: Option<Gap>,
}

impl Store {
    pub fn open(top: &Path, limits: settings::Audit) -> anyhow::Result<(Self, LastRun)> {
        let (log, running) = (Directory::create(top, LOG)?, Directory::create(top, RUNNING)?);
        let last_alive = fs::metadata(running.path(LOCK)).and_then(|about| about.modified()).ok();
        let lock =
            running.append(LOCK).with_context(|| format!("cannot write in {}", top.display()))?;
        // `hsatrace audit` holds the lock for an instant.
        let is_locked = (0..20).any(|_| {
            lock.try_lock().inspect_err(|_| thread::sleep(Duration::from_millis(25))).is_ok()
        });
        ensure!(is_locked, "another daemon uses {}; stop it, or give another --dir", top.display());

        let host = crate::host::host_name().unwrap_or_default();
        // A full disk is reported when the first line is written.
        let _ = running.replace(HOST, |out| out.write_all(host.as_bytes()));
        let mut unfinished = read::running(&running)?;
        // The last run may have died between adding a line and removing its file.
        for (name, _) in log.list(SEGMENT_ENDING)?.iter().rev().take(2) {
            if unfinished.is_empty() {
                break;
            }
            read::read_file(&log, name, |line| {
                if let Line::Process(entry) = line
                    && unfinished.remove(&entry.id).is_some()
                {
                    fs::remove_file(running.path(&file_name(&entry)))?;
                }
                Ok(())
            })?;
        }
        let store = Self {
            log,
            running,
            lock,
            limits,
            segment: None,
            waiting: VecDeque::new(),
            unsaved: BTreeMap::new(),
            waiting_bytes: 0,
            unsynced: BTreeSet::new(),
            dropping_since: None,
            pruned: None,
            is_watching: false,
            failure: None,
            dropped_lines: 0,
        };
        let gap = last_alive.map(|since| gap(Some(rfc3339(since)), None, NOT_RUNNING));
        let unfinished = unfinished.into_values().map(|entry| *entry).collect();
        Ok((store, LastRun { unfinished, gap }))
    }

    pub fn set_limits(&mut self, limits: settings::Audit) {
        (self.limits, self.pruned) = (limits, None);
    }

    /// A running process goes to its own file, and all else to the log.
    pub fn write(&mut self, line: &Line) {
        let (bytes, entry) =
            (line.to_bytes(), if let Line::Process(e) = line { Some(e) } else { None });
        let name = entry.map(|entry| file_name(entry));
        let older = name.as_ref().and_then(|name| self.unsaved.remove(name));
        self.waiting_bytes -= older.map_or(0, |older| older.len());
        let is_running = entry.is_some_and(|entry| entry.state == super::State::Running);
        if self.waiting_bytes > MAX_WAITING_BYTES {
            // A running process is written again before long.
            if !is_running {
                self.dropped_lines += 1;
                self.dropping_since.get_or_insert_with(SystemTime::now);
                // Without its line, its file would show it running for ever.
                name.iter().for_each(|name| _ = fs::remove_file(self.running.path(name)));
            }
            return;
        }
        self.waiting_bytes += bytes.len();
        match name {
            Some(name) if is_running => _ = self.unsaved.insert(name, bytes),
            name => self.waiting.push_back((bytes, name)),
        }
        if self.failure.is_none() {
            self.flush();
        }
    }

    /// Retries what failed, makes all survive a power cut, and notes that we are still here.
    pub fn tick(&mut self) {
        self.flush();
        if self.failure.is_none()
            && let Some(since) = self.dropping_since.take()
        {
            let [start, end] = [since, SystemTime::now()].map(|time| Some(rfc3339(time)));
            self.write(&Line::Gap(gap(start, end, "the audit log could not be written")));
        }
        // What is still waiting would die with us, so that time must not count as watched.
        if self.is_watching && self.failure.is_none() {
            let _ = self.lock.set_modified(SystemTime::now());
        }
        if let Some(segment) = self.segment.as_mut().filter(|segment| !segment.is_synced) {
            segment.is_synced = segment.file.sync_data().is_ok();
            self.log.sync([]);
        }
        if !self.unsynced.is_empty() {
            self.running.sync(std::mem::take(&mut self.unsynced));
        }
        let max_age = self.limits.max_age;
        self.segment.take_if(|segment| segment.began.elapsed() > max_age / SEGMENTS);
        if self.pruned.is_none_or(|pruned| pruned.elapsed() > PRUNE_EVERY.min(max_age / SEGMENTS)) {
            self.prune();
        }
    }

    fn segment_bytes(&self) -> u64 {
        (self.limits.max_size / u64::from(SEGMENTS)).min(MAX_SEGMENT_BYTES)
    }

    /// Leaves room for one more segment.
    fn prune(&mut self) {
        let room = self.limits.max_size - self.segment_bytes();
        if let Err(error) = self.log.prune(SEGMENT_ENDING, room, self.limits.max_age, |_, _| false)
        {
            log::warn!("cannot trim {}: {error}", self.log.name.display());
        }
        self.pruned = Some(Instant::now());
    }

    fn flush(&mut self) {
        let (failure, name) = (self.write_waiting().err(), self.log.name.display());
        match (&self.failure, &failure) {
            (None, Some(error)) => log::warn!(
                "cannot write {name}: {error}; up to 16 MiB of lines wait in memory until there is room"
            ),
            (Some(_), None) => log::info!("{name} is being written again"),
            _ => {}
        }
        self.failure = failure;
    }

    fn write_waiting(&mut self) -> io::Result<()> {
        while let Some((bytes, name)) = self.waiting.pop_front() {
            if let Err(error) = self.append(&bytes) {
                self.waiting.push_front((bytes, name));
                return Err(error);
            }
            self.waiting_bytes -= bytes.len();
            if let Some(name) = name {
                let _ = fs::remove_file(self.running.path(&name));
                self.unsynced.remove(&name);
            }
        }
        while let Some(first) = self.unsaved.first_entry() {
            self.running.replace(first.key(), |out| out.write_all(first.get()))?;
            let (name, bytes) = first.remove_entry();
            self.waiting_bytes -= bytes.len();
            self.unsynced.insert(name);
        }
        Ok(())
    }

    fn append(&mut self, line: &[u8]) -> io::Result<()> {
        let room = self.segment_bytes().saturating_sub(line.len() as u64);
        if let Some(full) = self.segment.take_if(|segment| segment.bytes > room) {
            let _ = full.file.sync_data();
        }
        let segment = self.segment.take().map_or_else(|| self.next_segment(), Ok)?;
        let segment = self.segment.insert(segment);
        if let Err(error) = segment.file.write_all(line) {
            if segment.file.set_len(segment.bytes).is_err() {
                self.segment = None;
            }
            return Err(error);
        }
        (segment.bytes, segment.is_synced) = (segment.bytes + line.len() as u64, false);
        Ok(())
    }

    fn next_segment(&mut self) -> io::Result<Segment> {
        let last = self.log.numbers(SEGMENT_ENDING)?.into_iter().max().unwrap_or(0);
        self.prune();
        let file = self.log.append(&numbered(last + 1, SEGMENT_ENDING))?;
        Ok(Segment { file, bytes: 0, began: Instant::now(), is_synced: true })
    }
}

fn file_name(entry: &Entry) -> String {
    format!("{}{RUNNING_ENDING}", entry.id.replace('/', "_"))
}
