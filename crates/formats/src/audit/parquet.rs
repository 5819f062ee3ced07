//! The audit log as Parquet tables, with a file for each host, so that hosts can share a directory.
//!
//! An export adds to what the host's files hold, so they outlast the log's own limits.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs::{self, File, TryLockError},
    io::{self, BufReader, BufWriter, Seek},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use serde_json::{Deserializer, Value, json};

use super::{Entry, Line, State};
use crate::{
    error::{Error, Result, refuse},
    names::demangle,
    table::{
        self, Table,
        Type::{self, Flag, Integer, Integers, Real, Text, Texts, Timestamp},
    },
};

#[rustfmt::skip]
const TABLES: [(&str, &[(&str, Type)]); 4] = [
    ("process", &[
        ("id", Text), ("host", Text), ("boot_id", Text), ("pid", Integer), ("ppid", Integer),
        ("uid", Integer), ("user", Text), ("exe", Text), ("command", Texts), ("cgroup", Text),
        ("container", Text), ("pod", Text), ("namespace", Text), ("job", Text), ("rank", Integer),
        ("world_size", Integer), ("libraries", Text), ("state", Text), ("start_time", Text),
        ("open_time", Text), ("last_seen_time", Text), ("end_time", Text), ("code", Integer),
        ("signal", Integer), ("gpu_ids", Integers), ("gpu_seconds", Real),
        ("peak_vram_bytes", Integer), ("busy_ns", Integer), ("dispatches", Integer),
        ("hangs", Integer), ("complete", Flag), ("likely_complete", Flag), ("label", Text),
        ("pod_uid", Text), ("pod_verified", Flag), ("job_verified", Flag), ("job_sluid", Text),
        ("job_step", Text), ("job_array", Text), ("job_het", Text), ("boot_time", Text),
        ("sampled_ns", Integer), ("user_gpu_seconds", Real), ("job_gpu_seconds", Real),
        ("namespace_gpu_seconds", Real), ("start_timestamp", Timestamp), ("open_timestamp", Timestamp),
        ("last_seen_timestamp", Timestamp), ("end_timestamp", Timestamp), ("incidents", Text),
    ]),
    ("kernel", &[("id", Text), ("symbol", Text), ("kernel", Text), ("dispatches", Integer)]),
    ("code_object", &[("id", Text), ("hash", Text), ("uri", Text), ("bytes", Integer)]),
    ("gap", &[
        ("host", Text), ("start_time", Text), ("end_time", Text), ("cause", Text),
        ("start_timestamp", Timestamp), ("end_timestamp", Timestamp),
    ]),
];
/// A process's own GPU time, and then the columns that count a GPU once for its holder.
const GPU_TIMES: [&str; 4] =
    ["gpu_seconds", "user_gpu_seconds", "job_gpu_seconds", "namespace_gpu_seconds"];

/// Who held which GPU, among the processes of one host.
pub trait Accounting: Default {
    /// Brings up to date an entry that an earlier release may have exported.
    fn migrate(entry: &mut Entry);
    fn add(&mut self, entry: &Entry);
    /// For each entry in order: its own time, and what it adds to its user's, job's and namespace's.
    fn gpu_times(self) -> Vec<[Duration; 4]>;
}

/// Opens a file of an earlier export. NFS locks only what is open for writing.
type Open = fn(&Path) -> Result<File>;

pub struct Tables<A> {
    staging: PathBuf,
    /// Where the files will go, and where the earlier ones are.
    destination: PathBuf,
    open: Open,
    /// For lines that name no host.
    default_host: String,
    /// By the name of their files.
    hosts: BTreeMap<String, Host<A>>,
}

impl<A: Accounting> Tables<A> {
    pub fn new(staging: &Path, destination: &Path, open: Open, default_host: String) -> Self {
        let (staging, destination) = (staging.into(), destination.into());
        Self { staging, destination, open, default_host, hosts: BTreeMap::new() }
    }

    pub fn push(&mut self, line: Line) -> Result<()> {
        match line {
            Line::Process(entry) => self.host(entry.host.clone())?.push(*entry),
            Line::Gap(gap) => {
                let host = self.host(gap.host.clone())?;
                host.add_gap(json!(gap));
                Ok(())
            }
            Line::Unknown => Ok(()),
        }
    }

    fn host(&mut self, name: Option<String>) -> Result<&mut Host<A>> {
        let name = name.as_ref().unwrap_or(&self.default_host);
        let file = format!("host-{}.parquet", name.replace('/', "_"));
        if !self.hosts.contains_key(&file) {
            let host = Host::create(&self.staging, &self.destination, &file, self.open)?;
            self.hosts.insert(file.clone(), host);
        }
        Ok(self.hosts.get_mut(&file).expect("it was just added"))
    }

    /// Returns the locks that keep another export from replacing the same files.
    pub fn finish(mut self) -> Result<Vec<Option<File>>> {
        // A query needs a file of each table, even an empty one.
        if self.hosts.is_empty() {
            self.host(None)?;
        }
        self.hosts.into_values().map(Host::finish).collect()
    }
}

/// How far a process had got. Of two rows with one id, the greater is kept.
type Progress = (bool, String);

struct Host<A> {
    tables: [Table<File>; 4],
    earlier: [PathBuf; 4],
    open: Open,
    lock: Option<File>,
    /// The progress of each process in the earlier files, by id.
    progress: HashMap<String, Progress>,
    /// The ids of the processes that this export has.
    new: HashSet<String>,
    /// By start and cause.
    gaps: BTreeMap<[String; 2], Value>,
    /// The processes' rows wait here for their shares, which need all the others.
    rows: BufWriter<File>,
    accounting: A,
}

impl<A: Accounting> Host<A> {
    fn create(staging: &Path, destination: &Path, file: &str, open: Open) -> Result<Self> {
        let [a, b, c, d] = TABLES.map(|(name, columns)| {
            fs::create_dir_all(staging.join(name))?;
            Table::new(File::create(staging.join(name).join(file))?, columns)
        });
        let earlier = TABLES.map(|(name, _)| destination.join(name).join(file));
        let mut host = Self {
            tables: [a?, b?, c?, d?],
            earlier: earlier.clone(),
            open,
            lock: lock(&earlier[0], open)?,
            progress: HashMap::new(),
            new: HashSet::new(),
            gaps: BTreeMap::new(),
            rows: BufWriter::new(tempfile::tempfile_in(staging)?),
            accounting: A::default(),
        };
        read_earlier(&earlier[0], open, |row| {
            let entry = entry_of::<A>(row)?;
            host.progress.insert(entry.id.clone(), progress(&entry));
            Ok(())
        })?;
        read_earlier(&earlier[3], open, |row| {
            host.add_gap(row);
            Ok(())
        })?;
        Ok(host)
    }

    fn add_gap(&mut self, gap: Value) {
        // A gap that has no start is identified by its end.
        let start = gap["start_time"].as_str().or(gap["end_time"].as_str()).unwrap_or_default();
        let known = self.gaps.entry([start.into(), gap["cause"].to_string()]).or_default();
        if known["end_time"].is_null() {
            *known = gap;
        }
    }

    fn push(&mut self, entry: Entry) -> Result<()> {
        if self.progress.get(&entry.id).is_some_and(|earlier| *earlier > progress(&entry)) {
            return Ok(());
        }
        self.new.insert(entry.id.clone());
        let ([_, kernels, objects, _], id) = (&mut self.tables, &entry.id);
        for (symbol, count) in &entry.kernels {
            let name = demangle(symbol);
            kernels.push_object(
                &json!({"id": id, "symbol": symbol, "kernel": name, "dispatches": count}),
            )?;
        }
        for code in &entry.code_objects {
            objects.push_object(
                &json!({"id": id, "hash": code.hash, "uri": code.uri, "bytes": code.bytes}),
            )?;
        }
        self.add_process(&Entry { kernels: BTreeMap::new(), code_objects: Vec::new(), ..entry })
    }

    fn add_process(&mut self, entry: &Entry) -> Result<()> {
        self.accounting.add(entry);
        Ok(serde_json::to_writer(&mut self.rows, entry).map_err(io::Error::from)?)
    }

    fn finish(mut self) -> Result<Option<File>> {
        for (place, path) in self.earlier.clone().iter().enumerate().take(3) {
            read_earlier(path, self.open, |row| match place {
                _ if row["id"].as_str().is_some_and(|id| self.new.contains(id)) => Ok(()),
                0 => self.add_process(&entry_of::<A>(row)?),
                _ => self.tables[place].push_object(&row),
            })?;
        }
        let mut file = self.rows.into_inner().map_err(io::Error::from)?;
        file.rewind()?;
        let rows = Deserializer::from_reader(BufReader::new(file)).into_iter::<Value>();
        for (row, times) in rows.zip(self.accounting.gpu_times()) {
            let mut row = row.map_err(io::Error::from)?;
            GPU_TIMES
                .iter()
                .zip(times)
                .for_each(|(name, time)| row[name] = time.as_secs_f64().into());
            self.tables[0].push_object(&with_timestamps(row))?;
        }
        self.gaps
            .into_values()
            .try_for_each(|gap| self.tables[3].push_object(&with_timestamps(gap)))?;
        self.tables.into_iter().try_for_each(Table::finish)?;
        Ok(self.lock)
    }
}

/// The text stays beside each: Spark cannot merge files in which one column has two types, and
/// those of a host that is gone are never written again.
fn with_timestamps(mut row: Value) -> Value {
    for time in ["start", "open", "last_seen", "end"] {
        row[format!("{time}_timestamp")] = row[format!("{time}_time")].clone();
    }
    row
}

fn progress(entry: &Entry) -> Progress {
    (entry.state != State::Running, entry.last_seen_time.clone())
}

fn entry_of<A: Accounting>(mut row: Value) -> io::Result<Entry> {
    for list in ["libraries", "incidents"] {
        row[list] = serde_json::from_str(row[list].as_str().unwrap_or("[]"))?;
    }
    // These fields are in no column, or in a table of their own.
    [row["format_version"], row["process"]] = [0.into(), 0.into()];
    [row["kernels"], row["code_objects"]] = [json!({}), json!([])];
    let mut entry: Entry = serde_json::from_value(row)?;
    A::migrate(&mut entry);
    Ok(entry)
}

fn open_earlier(path: &Path, open: Open) -> Result<Option<File>> {
    path.try_exists()?.then(|| open(path)).transpose()
}

fn cannot_add(path: &Path, error: &Error) -> Error {
    let path = path.display();
    Error::Invalid(format!("cannot add to {path}; move it away, or give another -o: {error}"))
}

fn lock(path: &Path, open: Open) -> Result<Option<File>> {
    let file = open_earlier(path, open).map_err(|error| cannot_add(path, &error))?;
    let Some(file) = file else { return Ok(None) };
    // A file system that has no locks gives another error.
    let is_ours = !matches!(file.try_lock(), Err(TryLockError::WouldBlock))
        && file.metadata()?.ino() == fs::metadata(path)?.ino();
    if !is_ours {
        refuse!("another export is replacing {}; run this one after it", path.display());
    }
    Ok(Some(file))
}

fn read_earlier(path: &Path, open: Open, mut take: impl FnMut(Value) -> Result<()>) -> Result<()> {
    let mut read = || match open_earlier(path, open)? {
        Some(file) => table::rows(file)?.try_for_each(|row| take(row?)),
        None => Ok(()),
    };
    read().map_err(|error| cannot_add(path, &error))
}
