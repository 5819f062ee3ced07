//! What spans refer to by number: their lanes, and their names.

use hsatrace_trace::{Domain, Owner, status_name, text::bytes};
use serde::Serialize;

use crate::{collect::context::kept, registry::Registry, words};

/// What a lane's spans are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Lost,
    Unwatched,
    Event,
    Marker,
    Call,
    /// Where a thread was while its GPU was idle.
    Idle,
    Kernel,
    Barrier,
    Sample,
    Copy,
}

/// What their times mean. Spans merge only within a lane, so merging never blurs this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Look {
    Measured,
    /// Measured, of a call that failed.
    Failed,
    Bounded,
    Sampled,
    /// One end was not seen, and it is drawn to the edge of the trace.
    Open,
    /// It has no known length.
    Instant,
}

/// Spans of one sort on one thread or queue.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct Lane {
    pub group: usize,
    pub kind: Kind,
    /// The thread or the queue.
    pub id: u64,
    pub look: Look,
}

/// A process, or what concerns all of a file's.
#[derive(Default, Serialize)]
pub struct Group {
    pub file: usize,
    pub pid: Option<u32>,
    pub rank: Option<u32>,
    pub program: Option<String>,
    pub exit_ns: Option<u64>,
}

#[derive(Default, Serialize)]
pub struct File {
    pub name: String,
    pub host: Option<String>,
    pub start_time: Option<String>,
    /// The selected part.
    pub extent: (u64, u64),
}

/// The line that a span adds to its name.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Detail {
    Shape([u32; 3], [u32; 3]),
    Status(Domain, i64),
    Bytes(u64),
    Text(String),
}

impl Detail {
    pub fn text(&self) -> String {
        match *self {
            Self::Shape(grid, group) => words::shape(grid, group),
            Self::Status(domain, status) => match status_name(domain, status) {
                Some(name) => format!("failed with {name}"),
                None => format!("failed with status {status}"),
            },
            Self::Bytes(size) => bytes(size),
            Self::Text(ref text) => text.clone(),
        }
    }
}

/// Texts, numbered from 1. Number 0 stands for any that found no room.
#[derive(Default)]
pub struct Texts(Registry<String, String, { 1 << 15 }>);

impl Texts {
    pub fn id(&mut self, text: &str) -> u32 {
        let known = self.0.find(text);
        let id = known.or_else(|| {
            let text = kept(text);
            self.0.id(text.as_str(), || text.clone())
        });
        id.map_or(0, |id| id as u32 + 1)
    }
}

impl Serialize for Texts {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let texts = self.0.iter().map(String::as_str);
        to.collect_seq(["[more names than a page holds]"].into_iter().chain(texts))
    }
}

/// `Legend` in `web/types.d.ts`.
#[derive(Default, Serialize)]
pub struct Legend {
    pub files: Vec<File>,
    pub groups: Registry<(usize, Option<Owner>), Group, { 1 << 14 }>,
    pub lanes: Registry<Lane, Lane, { 1 << 16 }>,
    /// Each with its group and its id.
    pub threads: Registry<(usize, u32), (usize, u32, Option<String>), { 1 << 15 }>,
    pub queues: Registry<(usize, u64), Queue, { 1 << 15 }>,
    pub markers: Texts,
    /// The names of all but kernels and markers, which ever new markers must not crowd out.
    pub names: Texts,
    pub details: Registry<Detail, String, { 1 << 15 }>,
    pub spans: usize,
    pub grain_ns: u64,
    /// Events that have no time, or for which a table had no room.
    pub not_drawn: u64,
}

#[derive(Default, Serialize)]
pub struct Queue {
    pub group: usize,
    pub id: u64,
    pub gpu_id: Option<u32>,
    /// The slice of its latest packet.
    #[serde(skip)]
    pub last: (u64, u64),
}

impl<K, V: Serialize, const LIMIT: usize> Serialize for Registry<K, V, LIMIT> {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(self.iter())
    }
}
