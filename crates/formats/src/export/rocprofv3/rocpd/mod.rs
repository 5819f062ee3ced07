//! rocprofv3's rocpd database.

mod batch;
mod events;
mod info;
mod schema;

use std::path::Path;

use batch::Batch;
use events::Events;
use rusqlite::Connection;

use super::Table;
use crate::{
    error::Result,
    export::{
        Request,
        subjects::{Subject, Trace},
        timeline::{self, Order},
    },
    rocprofv3::uuid_of,
};

/// The views drop a row that has no agent, so work on an unknown one is given this.
const UNKNOWN_AGENT: u64 = 1 << 32;

/// Writes `PID_results.db` for each process.
pub fn rocpd(request: Request<'_>, directory: &Path) -> Result<Vec<String>> {
    let window = (request.window.from_ns, request.window.to_ns);
    let order = Order::ProcessAndSection(|record| Table::of(record).map(|_| 0));
    let (subjects, mut timeline) = timeline::load(request, order)?;
    while let Some(subject) = timeline.next_subject(&subjects) {
        let trace = &subjects.traces[subject.trace];
        let guid = uuid_of((&trace.session.id, subject.process.owner, &subject.prefix, window));
        let suffix = format!("_{}", guid.replace('-', "_"));
        let database = Connection::open(directory.join(format!("{}_results.db", subject.prefix)))?;
        // A file that fails is thrown away, so nothing needs to be undone. What rows refer to is
        // written after them.
        database.execute_batch(
            "PRAGMA page_size = 16384; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
             PRAGMA foreign_keys = OFF; BEGIN",
        )?;
        database.execute_batch(&schema::create(&guid, &suffix))?;
        let run = Run { database: &database, suffix: &suffix, subject, trace };
        let mut events = Events::new(run);
        while let Some(slice) = timeline.next(subject)? {
            events.add(&slice)?;
        }
        info::write(run, &guid, &events.finish()?, &subjects.notes([subject]))?;
        database.execute_batch("COMMIT")?;
    }
    Ok(subjects.warnings())
}

/// The database of one process. As in rocprofv3's, the id of a process's row is its pid, that of a
/// thread's its tid, and that of an agent's its node.
#[derive(Clone, Copy)]
struct Run<'a> {
    database: &'a Connection,
    suffix: &'a str,
    subject: &'a Subject,
    trace: &'a Trace,
}

impl<'a> Run<'a> {
    fn batch(&self, table: &str, columns: &str) -> Batch<'a> {
        Batch::new(self.database, &format!("rocpd_{table}{}", self.suffix), columns)
    }

    /// For a table whose rows name their machine and their process.
    fn owned_batch(&self, table: &str, columns: &str) -> Batch<'a> {
        self.batch(table, &format!("nid=0 pid={} {columns}", self.subject.process.owner.pid))
    }
}
