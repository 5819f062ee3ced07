//! The audit log as Parquet tables, with a file for each host, so that hosts can share a directory.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    time::Duration,
};

use hsatrace_formats::{
    names::demangle,
    table::{
        Table,
        Type::{self, Flag, Integer, Integers, Real, Text, Texts},
    },
};
use serde_json::json;

use super::Line;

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
        ("hangs", Integer), ("complete", Flag),
    ]),
    ("kernel", &[("id", Text), ("symbol", Text), ("kernel", Text), ("dispatches", Integer)]),
    ("code_object", &[("id", Text), ("hash", Text), ("uri", Text), ("bytes", Integer)]),
    ("gap", &[("host", Text), ("start_time", Text), ("end_time", Text), ("cause", Text)]),
];
const UNNAMED: &str = "part.parquet";

pub struct Tables {
    directory: PathBuf,
    tables: [Table<File>; 4],
    host: Option<String>,
}

impl Tables {
    pub fn create(directory: &Path) -> anyhow::Result<Self> {
        let [a, b, c, d] = TABLES.map(|(name, columns)| {
            fs::create_dir(directory.join(name))?;
            anyhow::Ok(Table::new(File::create(directory.join(name).join(UNNAMED))?, columns)?)
        });
        Ok(Self { directory: directory.to_owned(), tables: [a?, b?, c?, d?], host: None })
    }

    pub fn push(&mut self, line: &Line, gpu_time: Duration) -> anyhow::Result<()> {
        let [processes, kernels, objects, gaps] = &mut self.tables;
        let mut row = serde_json::to_value(line)?;
        self.host = self.host.take().or_else(|| Some(row["host"].as_str()?.to_owned()));
        let Line::Process(entry) = line else { return Ok(gaps.push_object(&row)?) };
        row["gpu_seconds"] = gpu_time.as_secs_f64().into();
        processes.push_object(&row)?;
        let id = &entry.id;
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

    pub fn finish(self) -> anyhow::Result<()> {
        let host = self.host.or_else(crate::host::host_name).unwrap_or_default();
        let file = format!("host-{}.parquet", host.replace('/', "_"));
        for (table, (name, _)) in self.tables.into_iter().zip(TABLES) {
            table.finish()?;
            let folder = self.directory.join(name);
            fs::rename(folder.join(UNNAMED), folder.join(&file))?;
        }
        Ok(())
    }
}
