//! The audit log as Parquet tables, with a file for each host, so that hosts can share a directory.
//!
//! An export adds to what the host's files hold, so they outlast the log's own limits.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs::{self, File, TryLockError},
    io::{BufReader, BufWriter, Seek},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use hsatrace_formats::{
    names::demangle,
    table::{
        self, Table,
        Type::{self, Flag, Integer, Integers, Real, Text, Texts},
    },
};
use serde_json::{Deserializer, Value, json};

use super::{Entry, Group, Holdings, Line, Query, State, Timelines, holdings::Hold};
use crate::host::place::{Found, Place};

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
        ("namespace_gpu_seconds", Real),
    ]),
    ("kernel", &[("id", Text), ("symbol", Text), ("kernel", Text), ("dispatches", Integer)]),
    ("code_object", &[("id", Text), ("hash", Text), ("uri", Text), ("bytes", Integer)]),
    ("gap", &[("host", Text), ("start_time", Text), ("end_time", Text), ("cause", Text)]),
];
/// The columns that count a GPU once for its holder.
const SHARES: [(&str, Group); 3] = [
    ("user_gpu_seconds", Group::User),
    ("job_gpu_seconds", Group::Job),
    ("namespace_gpu_seconds", Group::Namespace),
];

pub struct Tables {
    staging: PathBuf,
    /// Where the files will go, and where the earlier ones are.
    destination: PathBuf,
    /// By the name of their files.
    hosts: BTreeMap<String, Host>,
}

impl Tables {
    pub fn new(staging: &Path, destination: &Path) -> Self {
        Self { staging: staging.into(), destination: destination.into(), hosts: BTreeMap::new() }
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

    fn host(&mut self, name: Option<String>) -> Result<&mut Host> {
        let name = name.or_else(crate::host::host_name).unwrap_or_default();
        let file = format!("host-{}.parquet", name.replace('/', "_"));
        if !self.hosts.contains_key(&file) {
            self.hosts.insert(file.clone(), Host::create(&self.staging, &self.destination, &file)?);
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

struct Host {
    tables: [Table<File>; 4],
    earlier: [PathBuf; 4],
    lock: Option<File>,
    /// The progress of each process in the earlier files, by id.
    progress: HashMap<String, Progress>,
    /// The ids of the processes that this export has.
    new: HashSet<String>,
    /// By start and cause.
    gaps: BTreeMap<[String; 2], Value>,
    /// The processes' rows wait here for their shares, which need all the others.
    rows: BufWriter<File>,
    /// For each of those rows: what the process held, and its holders.
    holds: Vec<(Hold, [usize; 3])>,
    timelines: Timelines,
    holdings: [Holdings; 3],
}

impl Host {
    fn create(staging: &Path, destination: &Path, file: &str) -> Result<Self> {
        let [a, b, c, d] = TABLES.map(|(name, columns)| {
            fs::create_dir_all(staging.join(name))?;
            anyhow::Ok(Table::new(File::create(staging.join(name).join(file))?, columns)?)
        });
        let earlier = TABLES.map(|(name, _)| destination.join(name).join(file));
        let mut host = Self {
            tables: [a?, b?, c?, d?],
            earlier: earlier.clone(),
            lock: lock(&earlier[0])?,
            progress: HashMap::new(),
            new: HashSet::new(),
            gaps: BTreeMap::new(),
            rows: BufWriter::new(tempfile::tempfile_in(staging)?),
            holds: Vec::new(),
            timelines: Timelines::default(),
            holdings: Default::default(),
        };
        read_earlier(&earlier[0], |row| {
            let entry = entry_of(row)?;
            host.progress.insert(entry.id.clone(), progress(&entry));
            Ok(())
        })?;
        read_earlier(&earlier[3], |row| {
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
        let holders = [0, 1, 2].map(|at| self.holdings[at].number(SHARES[at].1, entry));
        self.holds.push((self.timelines.hold(entry, &Query::default()), holders));
        Ok(serde_json::to_writer(&mut self.rows, entry)?)
    }

    fn finish(mut self) -> Result<Option<File>> {
        for (place, path) in self.earlier.clone().iter().enumerate().take(3) {
            read_earlier(path, |row| match place {
                _ if row["id"].as_str().is_some_and(|id| self.new.contains(id)) => Ok(()),
                0 => self.add_process(&entry_of(row)?),
                _ => Ok(self.tables[place].push_object(&row)?),
            })?;
        }
        // Shared time goes to the process that came first, so that all exports agree.
        let mut order: Vec<_> = (0..self.holds.len()).collect();
        order.sort_by_key(|&place| {
            (self.holds[place].0.span_ns.start, self.holds[place].0.span_ns.end)
        });
        let mut shares = vec![[0.0; 3]; order.len()];
        for place in order {
            let (hold, holders) = &self.holds[place];
            shares[place] =
                [0, 1, 2].map(|at| self.holdings[at].add(holders[at], hold).as_secs_f64());
        }
        let mut file = self.rows.into_inner()?;
        file.rewind()?;
        let rows = Deserializer::from_reader(BufReader::new(file)).into_iter::<Value>();
        for ((row, shares), (hold, _)) in rows.zip(shares).zip(&self.holds) {
            let mut row = row?;
            row["gpu_seconds"] = hold.time().as_secs_f64().into();
            SHARES.iter().zip(shares).for_each(|((name, _), share)| row[name] = share.into());
            self.tables[0].push_object(&row)?;
        }
        self.gaps.values().try_for_each(|gap| self.tables[3].push_object(gap))?;
        self.tables.into_iter().try_for_each(Table::finish)?;
        Ok(self.lock)
    }
}

fn progress(entry: &Entry) -> Progress {
    (entry.state != State::Running, entry.last_seen_time.clone())
}

fn entry_of(mut row: Value) -> Result<Entry> {
    row["libraries"] = serde_json::from_str(row["libraries"].as_str().unwrap_or("[]"))?;
    // These fields are in no column, or in a table of their own.
    [row["format_version"], row["process"]] = [0.into(), 0.into()];
    [row["kernels"], row["code_objects"]] = [json!({}), json!([])];
    let mut entry: Entry = serde_json::from_value(row)?;
    entry.migrate();
    Ok(entry)
}

/// Opens a file of an earlier export, if there is one. NFS locks only what is open for writing.
fn open_earlier(path: &Path) -> Result<Option<File>> {
    if !path.try_exists()? {
        return Ok(None);
    }
    let place = Place::of(path, &[])?;
    ensure!(place.found == Found::File, "it is not a file");
    let mut options = File::options();
    Ok(Some(options.read(true).write(true).custom_flags(libc::O_NOFOLLOW).open(place.path())?))
}

fn cannot_add(path: &Path) -> String {
    format!("cannot add to {}; move it away, or give another -o", path.display())
}

fn lock(path: &Path) -> Result<Option<File>> {
    let Some(file) = open_earlier(path).with_context(|| cannot_add(path))? else { return Ok(None) };
    // A file system that has no locks gives another error.
    let is_ours = !matches!(file.try_lock(), Err(TryLockError::WouldBlock))
        && file.metadata()?.ino() == fs::metadata(path)?.ino();
    ensure!(is_ours, "another export is replacing {}; run this one after it", path.display());
    Ok(Some(file))
}

fn read_earlier(path: &Path, mut take: impl FnMut(Value) -> Result<()>) -> Result<()> {
    let mut read = || match open_earlier(path)? {
        Some(file) => table::rows(file)?.try_for_each(|row| take(row?)),
        None => Ok(()),
    };
    read().with_context(|| cannot_add(path))
}
