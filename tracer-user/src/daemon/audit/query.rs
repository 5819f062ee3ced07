//! Which lines of the audit log are wanted.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use wildmatch::WildMatch;

use super::{Entry, Line};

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
    /// A Slurm job, or a pod as `[NAMESPACE/]NAME`.
    pub job: Option<String>,
    /// For a symbol or its demangled name.
    pub kernel: Option<WildMatch>,
    pub matched_symbols: HashMap<String, bool>,
}

fn time(text: &str) -> Option<SystemTime> {
    humantime::parse_rfc3339(text).ok()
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
        let is_job = |job: &String| {
            let (namespace, pod) =
                job.split_once('/').map_or((None, &**job), |(n, p)| (Some(n), p));
            process.job.as_ref() == Some(job)
                || process.pod.as_deref() == Some(pod)
                    && (namespace.is_none() || process.namespace.as_deref() == namespace)
        };
        self.user.as_ref().is_none_or(is_user)
            && self.job.as_ref().is_none_or(is_job)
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

    /// How long the process held GPUs within the query's times, summed over them.
    pub fn gpu_time(&self, entry: &Entry) -> Duration {
        let start = time(&entry.open_time).map(|open| self.since.map_or(open, |s| s.max(open)));
        let end = time(&entry.last_seen_time).map(|last| self.until.map_or(last, |u| u.min(last)));
        let held = start.zip(end).and_then(|(start, end)| end.duration_since(start).ok());
        let gpus = if self.gpu_id.is_some() { 1 } else { entry.gpu_ids.len() as u32 };
        held.unwrap_or_default().saturating_mul(gpus)
    }
}
