//! Which files make up one run of another tool.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use rustc_hash::FxHashSet;

use super::{in_file, stray};
use crate::error::{Result, refuse};

/// The CSV files of a set that are read, in order: later ones rely on the agents and the process
/// ids of earlier ones.
const TABLES: [&str; 12] = [
    "agent_info",
    "regions_trace",
    "hip_api_trace",
    "hsa_api_trace",
    "rccl_api_trace",
    "kfd_api_trace",
    "marker_api_trace",
    "kernel_trace",
    "counter_collection",
    "counter_collection_trace",
    "memory_copy_trace",
    "memory_allocation_trace",
];

/// The other files of a set. Each table may also have a `_stats` file, and in an export of ours a
/// `_timing` file.
const OTHER_TABLES: [&str; 5] = [
    "domain_stats",
    "graph_launch_trace",
    "hip_event_trace",
    "scratch_memory_trace",
    "spm_counter_collection_trace",
];

/// Endings that both traces and other files have. The last is rocprof v1's.
const VAGUE: [&str; 3] = [".json", ".db", "/results.csv"];

/// What else `out/*` brings of a run.
const COMPANIONS: [&str; 4] = ["_notes.txt", "_config.json", "_results.pftrace", "_results.otf2"];

/// One path for each run among `paths`, in their order.
///
/// A directory gives the runs in it and in its subdirectories. Files that share rocprofv3's prefix
/// are one run, so `out/*.csv` counts nothing twice. `warn` is told of the stray files of a directory.
pub fn runs(paths: &[PathBuf], warn: &mut dyn FnMut(&str)) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        let mut found = traces_in(path, 2).map_err(|error| in_file(path, &error.into()))?;
        found.sort();
        let mut strays = Vec::new();
        found.retain(|file| {
            let is_vague =
                without_gz(file).is_some_and(|it| VAGUE.iter().any(|end| it.ends_with(end)));
            let cause = is_vague.then(|| stray(file)).flatten();
            cause
                .map(|cause| strays.push(format!("{} is skipped: {cause}", file.display())))
                .is_none()
        });
        if found.is_empty() {
            let stray = strays.first().map(|it| format!(". {it}")).unwrap_or_default();
            refuse!("{} holds no trace: {}{stray}", path.display(), super::WHAT_IS_READ);
        }
        strays.iter().for_each(|notice| warn(notice));
        files.extend(found);
    }
    // Where a run was saved in several formats, CSV says the least.
    let fuller: FxHashSet<_> = files.iter().filter_map(|f| results_prefix(f).map(run_at)).collect();
    let mut seen = FxHashSet::default();
    files.retain(|file| match (results_prefix(file).map(run_at), csv_prefix(file).map(run_at)) {
        (Some(run), _) => seen.insert(run),
        (_, Some(run)) => !fuller.contains(&run) && seen.insert(run),
        _ => true,
    });
    files.retain(|file| {
        let prefix = |ending| without_gz(file)?.strip_suffix(ending);
        !COMPANIONS.into_iter().filter_map(prefix).any(|prefix| seen.contains(&run_at(prefix)))
    });
    Ok(files)
}

/// The same for every way to spell a prefix.
fn run_at(prefix: &str) -> PathBuf {
    let (directory, name) = prefix.split_at(prefix.rfind('/').map_or(0, |slash| slash + 1));
    let directory = Path::new(".").join(directory);
    directory.canonicalize().unwrap_or(directory).join(name)
}

/// The files that reading a run opens, which an export must not replace.
pub fn files_of(run: &Path) -> Vec<PathBuf> {
    [csv_set(run), vec![run.to_owned()]].concat()
}

fn traces_in(directory: &Path, depth: u32) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        let name = without_gz(&path).unwrap_or_default();
        let is_trace = VAGUE.iter().chain(&[".hsat"]).any(|end| name.ends_with(end))
            || TABLES[1..].iter().any(|table| name.ends_with(&format!("{table}.csv")));
        if path.is_dir() && depth > 0 {
            found.extend(traces_in(&path, depth - 1)?);
        } else if is_trace && path.is_file() && !name.ends_with("_config.json") {
            found.push(path);
        }
    }
    Ok(found)
}

fn without_gz(path: &Path) -> Option<&str> {
    Some(path.to_str()?.trim_end_matches(".gz"))
}

fn results_prefix(path: &Path) -> Option<&str> {
    let name = without_gz(path)?;
    name.strip_suffix("_results.json").or(name.strip_suffix("_results.db"))
}

fn without_role(name: &str) -> &str {
    ["_trace", "_stats", "_timing"].iter().find_map(|role| name.strip_suffix(role)).unwrap_or(name)
}

/// The path up to `_kernel_trace.csv` or the like.
pub(super) fn csv_prefix(path: &Path) -> Option<&str> {
    let stem = without_gz(path)?.strip_suffix(".csv")?;
    // `my_kernel.csv` is in no set.
    let has_role = |table: &&&str| (without_role(table) == **table) == (without_role(stem) == stem);
    let mut tables = OTHER_TABLES.iter().chain(&TABLES).filter(has_role);
    tables.find_map(|table| without_role(stem).strip_suffix(without_role(table))?.strip_suffix('_'))
}

/// The file of a set's table, if there is one. Of a plain and a gzipped one, `named` is taken.
fn csv_table(named: &Path, table: &str) -> Option<PathBuf> {
    let prefix = csv_prefix(named)?;
    let mut paths = ["", ".gz"].map(|end| PathBuf::from(format!("{prefix}_{table}.csv{end}")));
    paths.sort_by_key(|path| path != named);
    paths.into_iter().find(|path| path.exists())
}

/// The files to read of the set that `named` belongs to.
pub(super) fn csv_set(named: &Path) -> Vec<PathBuf> {
    // These tables repeat what another has.
    let repeats = |table: &str| match table {
        "counter_collection" => csv_table(named, "kernel_trace"),
        "counter_collection_trace" => {
            csv_table(named, "kernel_trace").or(csv_table(named, "counter_collection"))
        }
        _ => csv_table(named, "regions_trace").filter(|_| table.ends_with("_api_trace")),
    };
    TABLES.iter().filter(|it| repeats(it).is_none()).filter_map(|it| csv_table(named, it)).collect()
}

/// The `_timing.csv` file of a `_trace.csv` file, if it has one.
pub(super) fn timing_of(trace: &Path) -> Option<PathBuf> {
    let table = without_gz(trace)?.strip_prefix(csv_prefix(trace)?)?.strip_prefix('_')?;
    csv_table(trace, &format!("{}_timing", table.strip_suffix("_trace.csv")?))
}
