//! The `_timing.csv` file of an export of ours, which keeps an estimate from being read back as
//! a measurement.

use std::{
    io::BufRead,
    path::{Path, PathBuf},
};

use super::{files, in_file, sheet::Sheet, unpacked};
use crate::error::{Result, refuse};

/// The rows of a `_trace.csv` file that its `_timing.csv` file lists. Both are read side by side.
#[derive(Default)]
pub(super) struct Unmeasured {
    list: Option<(PathBuf, Sheet<Box<dyn BufRead>>)>,
    rows: u64,
}

impl Unmeasured {
    pub fn beside(trace: &Path) -> Result<Self> {
        let Some(path) = files::timing_of(trace) else { return Ok(Self::default()) };
        let open = || -> Result<_> {
            let mut list = Sheet::open(Box::new(unpacked(&path)?.0) as Box<dyn BufRead>)?;
            Ok(list.advance()?.then_some(list))
        };
        let list = open().map_err(|error| in_file(&path, &error))?;
        Ok(Self { list: list.map(|list| (path, list)), rows: 0 })
    }

    /// Whether the trace's next row, which is `row`, is not listed.
    pub fn spares(&mut self, row: &Sheet<impl BufRead>) -> Result<bool> {
        self.rows += 1;
        let Some((path, list)) = &mut self.list else { return Ok(true) };
        if list.required::<u64>("row")? > self.rows {
            return Ok(true);
        }
        if list.required::<u64>("start_timestamp")? != row.required::<u64>("start_timestamp")? {
            let path = path.display();
            refuse!(
                "its rows have been moved, so {path} no longer tells which are estimates: export it again"
            );
        }
        if !list.advance()? {
            self.list = None;
        }
        Ok(false)
    }
}
