//! What a session of the whole machine does with each process.

use std::path::{Path, PathBuf};

use hsatrace_trace::Process;
use wildmatch::WildMatch;

/// It can be replaced while the session runs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    /// A process is probed if any of these picks it, and else only polled.
    pub rules: Vec<Rule>,
    pub sample_rate: u32,
    pub hashes_code: bool,
}

/// Picks the processes that match all that it gives.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule {
    pub uid: Option<u32>,
    /// That cgroup, or one below it. It starts with `/`.
    pub cgroup: Option<PathBuf>,
    /// For the words of the command, with spaces between.
    pub command: Option<WildMatch>,
}

impl Policy {
    pub fn probes(&self, process: &Process) -> bool {
        let cgroup = process.cgroup.as_ref().map(Path::new);
        self.rules.iter().any(|rule| {
            rule.uid.is_none_or(|uid| process.uid == Some(uid))
                && rule.cgroup.as_ref().is_none_or(|top| cgroup.is_some_and(|c| c.starts_with(top)))
                && rule.command.as_ref().is_none_or(|glob| glob.matches(&process.command.join(" ")))
        })
    }
}
