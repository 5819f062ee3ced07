//! The audit log as Parquet tables, with a file for each host, so that hosts can share a directory.
//!
//! An export adds to what the host's files hold, so they outlast the log's own limits.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs::{self, File},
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
use serde_json::{Value, json};

use super::{Entry, Holdings, Line, Query, State};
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
    ]),
    ("kernel", &[("id", Text), ("symbol", Text), ("kernel", Text), ("dispatches", Integer)]),
    ("code_object", &[("id", Text), ("hash", Text), ("uri", Text), ("bytes", Integer)]),
    ("gap", &[("host", Text), ("start_time", Text), ("end_time", Text), ("cause", Text)]),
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

    pub fn finish(mut self) -> Result<()> {
        // A query needs a file of each table, even an empty one.
        if self.hosts.is_empty() {
            self.host(None)?;
        }
        self.hosts.into_values().try_for_each(Host::finish)
    }
}

/// How far a process had got. Of two rows with one id, the greater is kept.
type Progress = (bool, String);

struct Host {
    tables: [Table<File>; 4],
    earlier: [PathBuf; 4],
    /// The earlier processes that no new row has replaced, by id.
    kept: HashMap<String, Progress>,
    /// By start and cause.
    gaps: BTreeMap<[String; 2], Value>,
    of_users: Holdings<Option<String>>,
    of_jobs: Holdings<Option<(String, bool)>>,
}

impl Host {
    fn create(staging: &Path, destination: &Path, file: &str) -> Result<Self> {
        let [a, b, c, d] = TABLES.map(|(name, columns)| {
            fs::create_dir_all(staging.join(name))?;
            anyhow::Ok(Table::new(File::create(staging.join(name).join(file))?, columns)?)
        });
        let earlier = TABLES.map(|(name, _)| destination.join(name).join(file));
        let (kept, gaps, of_users, of_jobs) = Default::default();
        let tables = [a?, b?, c?, d?];
        let mut host = Self { tables, earlier: earlier.clone(), kept, gaps, of_users, of_jobs };
        read_earlier(&earlier[0], |row| {
            let entry = entry_of(row)?;
            host.kept.insert(entry.id.clone(), progress(&entry));
            Ok(())
        })?;
        read_earlier(&earlier[3], |row| {
            host.add_gap(row);
            Ok(())
        })?;
        Ok(host)
    }

    fn add_gap(&mut self, gap: Value) {
        // One that has no start is told from others by its end.
        let start = gap["start_time"].as_str().or(gap["end_time"].as_str()).unwrap_or_default();
        let known = self.gaps.entry([start.into(), gap["cause"].to_string()]).or_default();
        if known["end_time"].is_null() {
            *known = gap;
        }
    }

    fn push(&mut self, entry: Entry) -> Result<()> {
        if self.kept.get(&entry.id).is_some_and(|earlier| *earlier > progress(&entry)) {
            return Ok(());
        }
        self.kept.remove(&entry.id);
        self.add_process(&entry)?;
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
        Ok(())
    }

    fn add_process(&mut self, entry: &Entry) -> Result<()> {
        let (mut row, whole) = (serde_json::to_value(entry)?, &Query::default());
        for (column, time) in [
            ("gpu_seconds", Holdings::default().add((), entry, whole)),
            ("user_gpu_seconds", self.of_users.add(entry.user(), entry, whole)),
            ("job_gpu_seconds", self.of_jobs.add(entry.workload(), entry, whole)),
        ] {
            row[column] = time.as_secs_f64().into();
        }
        Ok(self.tables[0].push_object(&row)?)
    }

    fn finish(mut self) -> Result<()> {
        let kept: HashSet<_> = std::mem::take(&mut self.kept).into_keys().collect();
        let is_kept = |row: &Value| row["id"].as_str().is_some_and(|id| kept.contains(id));
        for (place, path) in self.earlier.clone().iter().enumerate().take(3) {
            read_earlier(path, |row| match place {
                _ if !is_kept(&row) => Ok(()),
                0 => self.add_process(&entry_of(row)?),
                _ => Ok(self.tables[place].push_object(&row)?),
            })?;
        }
        self.gaps.values().try_for_each(|gap| self.tables[3].push_object(gap))?;
        Ok(self.tables.into_iter().try_for_each(Table::finish)?)
    }
}

fn progress(entry: &Entry) -> Progress {
    (entry.state != State::Running, entry.last_seen_time.clone())
}

fn entry_of(mut row: Value) -> Result<Entry> {
    row["libraries"] = serde_json::from_str(row["libraries"].as_str().unwrap_or("[]"))?;
    // These are in no column, or in a table of their own.
    [row["format_version"], row["process"]] = [0.into(), 0.into()];
    [row["kernels"], row["code_objects"]] = [json!({}), json!([])];
    let mut entry: Entry = serde_json::from_value(row)?;
    entry.migrate();
    Ok(entry)
}

fn read_earlier(path: &Path, mut take: impl FnMut(Value) -> Result<()>) -> Result<()> {
    let mut read = || {
        if !path.try_exists()? {
            return Ok(());
        }
        let place = Place::of(path, &[])?;
        ensure!(place.found == Found::File, "it is not a file");
        table::rows(File::open(place.path())?)?.try_for_each(|row| take(row?))
    };
    read().with_context(|| {
        format!("cannot add to {}; move it away, or give another -o", path.display())
    })
}
