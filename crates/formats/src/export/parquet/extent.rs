//! Whether an export holds all that the one which it would replace does.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use parquet::file::{
    reader::FileReader, serialized_reader::SerializedFileReader, statistics::Statistics,
};

use crate::error::Result;

/// The rows of one file, and the first and last of their times.
struct Extent {
    rows: i64,
    first_ns: i64,
    last_ns: i64,
}

impl Extent {
    fn of(path: &Path) -> Result<Self> {
        let reader = SerializedFileReader::new(File::open(path)?)?;
        let rows = reader.metadata().file_metadata().num_rows();
        let mut extent = Self { rows, first_ns: i64::MAX, last_ns: i64::MIN };
        let columns = reader.metadata().row_groups().iter().flat_map(|group| group.columns());
        for column in columns.filter(|column| column.column_descr().name().ends_with("_ns")) {
            if let Some(Statistics::Int64(times)) = column.statistics() {
                extent.first_ns = extent.first_ns.min(*times.min_opt().unwrap_or(&i64::MAX));
                extent.last_ns = extent.last_ns.max(*times.max_opt().unwrap_or(&i64::MIN));
            }
        }
        Ok(extent)
    }

    fn covers(&self, other: &Self) -> bool {
        self.rows >= other.rows && self.first_ns <= other.first_ns && self.last_ns >= other.last_ns
    }
}

/// A file in `destination` of a session in `staged`, whose rows `staged` does not all have.
pub fn wider_parquet(staged: &Path, destination: &Path) -> Result<Option<PathBuf>> {
    let kinds = names(destination)?;
    for partition in partitions(&staged.join("session"))? {
        for folder in kinds.iter().map(|kind| kind.join(&partition)) {
            for file in names(&destination.join(&folder))?.iter().map(|name| folder.join(name)) {
                let (new, old) = (staged.join(&file), destination.join(&file));
                let is_ours = old.is_file() && file.extension().is_some_and(|it| it == "parquet");
                // One that cannot be read has nothing to lose.
                if let Some(Ok(extent)) = is_ours.then(|| Extent::of(&old))
                    && !(new.exists() && Extent::of(&new)?.covers(&extent))
                {
                    return Ok(Some(old));
                }
            }
        }
    }
    Ok(None)
}

/// Each `host=HOST/session=ID` of a table.
fn partitions(table: &Path) -> io::Result<Vec<PathBuf>> {
    let mut all = Vec::new();
    for host in names(table)? {
        all.extend(names(&table.join(&host))?.iter().map(|session| host.join(session)));
    }
    Ok(all)
}

fn names(directory: &Path) -> io::Result<Vec<PathBuf>> {
    match directory.is_dir() {
        true => fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name().into())).collect(),
        false => Ok(Vec::new()),
    }
}
