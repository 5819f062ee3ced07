//! Which lines of the audit log are wanted.

use std::{collections::HashMap, ops::Range, time::SystemTime};

use wildmatch::WildMatch;

use super::{Entry, Line, time};
use crate::host::{pod::PodName, slurm::JobName};

/// Demangled names are remembered, since every run of a program has the same symbols.
const MAX_SYMBOLS: usize = 1 << 16;

/// A process must match all that is given, and a gap only the times.
#[derive(Default)]
pub struct Query {
    pub since: Option<SystemTime>,
    pub until: Option<SystemTime>,
    /// A login name or a uid.
    pub user: Option<String>,
    pub gpu_id: Option<u32>,
    pub workload: Option<Workload>,
    /// A job's own id, which leaves out the rest of its array or heterogeneous job.
    pub raw_job: Option<u32>,
    /// For a symbol or its demangled name.
    pub kernel: Option<WildMatch>,
    pub matched_symbols: HashMap<String, bool>,
}

/// A name of a job or a pod. A number may be either.
#[derive(Clone)]
pub struct Workload {
    job: Option<JobName>,
    pod: Option<PodName>,
}

impl Workload {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        match JobName::parse(text) {
            Ok(job) => Ok(Self { job: Some(job), pod: PodName::parse(text).ok() }),
            // No pod has these in its name.
            Err(error) if text.contains(['_', '+', '[']) => Err(error),
            Err(_) => Ok(Self { job: None, pod: Some(PodName::parse(text)?) }),
        }
    }
}

impl Query {
    pub fn matches(&mut self, line: &Line) -> bool {
        match line {
            Line::Process(entry) => {
                let start = entry.start_time.as_ref().unwrap_or(&entry.open_time);
                let end =
                    Some(&entry.last_seen_time).filter(|_| entry.state != super::State::Running);
                self.overlaps(Some(start), end) && self.picks(entry)
            }
            Line::Gap(gap) => self.overlaps(gap.start_time.as_ref(), gap.end_time.as_ref()),
            Line::Unknown => false,
        }
    }

    fn overlaps(&self, start: Option<&String>, end: Option<&String>) -> bool {
        let [start, end] = [start, end].map(|text| time(text?));
        start.zip(self.until).is_none_or(|(start, until)| start <= until)
            && end.zip(self.since).is_none_or(|(end, since)| end >= since)
    }

    fn picks(&mut self, entry: &Entry) -> bool {
        let process = &entry.process;
        let is_user = |user: &String| {
            entry.user.as_ref() == Some(user) || user.parse().is_ok_and(|u| process.uid == Some(u))
        };
        let is_workload = |Workload { job, pod }: &Workload| {
            job.iter().any(|job| job.holds(process)) || pod.iter().any(|pod| pod.holds(process))
        };
        self.user.as_ref().is_none_or(is_user)
            && self.workload.as_ref().is_none_or(is_workload)
            && self.raw_job.is_none_or(|id| process.job == Some(id.to_string()))
            && self.gpu_id.is_none_or(|gpu_id| entry.gpu_ids.contains(&gpu_id))
            && (self.kernel.is_none() || entry.kernels.keys().any(|symbol| self.is_kernel(symbol)))
    }

    fn is_kernel(&mut self, symbol: &str) -> bool {
        if let Some(&known) = self.matched_symbols.get(symbol) {
            return known;
        }
        let matches = self.kernel.as_ref().is_some_and(|glob| {
            glob.matches(symbol) || glob.matches(&hsatrace_formats::names::demangle(symbol))
        });
        if self.matched_symbols.len() < MAX_SYMBOLS {
            self.matched_symbols.insert(symbol.to_owned(), matches);
        }
        matches
    }

    /// From when to when the process held its GPUs, within the query's times.
    pub fn held(&self, entry: &Entry) -> Option<Range<SystemTime>> {
        let start = time(&entry.open_time)?.max(self.since.unwrap_or(SystemTime::UNIX_EPOCH));
        let end =
            time(&entry.last_seen_time).map(|last| self.until.map_or(last, |u| u.min(last)))?;
        (start <= end).then_some(start..end)
    }

    pub fn gpus(&self, entry: &Entry) -> impl Iterator<Item = u32> {
        entry.gpu_ids.iter().copied().filter(|&id| self.gpu_id.is_none_or(|wanted| wanted == id))
    }
}
