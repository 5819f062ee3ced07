//! Which processes the daemon probes. It only polls the others.

use std::path::{Path, PathBuf};

use hsatrace_trace::Process;
use wildmatch::WildMatch;

use crate::inspect::ProbeFilter;

/// Picks the processes that match all that it gives.
#[derive(Clone, Debug, Default, PartialEq, serde::Deserialize)]
#[serde(try_from = "super::settings::WrittenProbe")]
pub struct Rule {
    pub uid: Option<u32>,
    /// That cgroup, or one below it. It starts with `/`.
    pub cgroup: Option<PathBuf>,
    /// For the words of the command, with spaces between.
    pub command: Option<WildMatch>,
}

/// A process is probed if any rule picks it.
impl ProbeFilter for Vec<Rule> {
    fn picks(&self, process: &Process) -> bool {
        let cgroup = process.cgroup.as_ref().map(Path::new);
        self.iter().any(|rule| {
            rule.uid.is_none_or(|uid| process.uid == Some(uid))
                && rule.cgroup.as_ref().is_none_or(|top| cgroup.is_some_and(|c| c.starts_with(top)))
                && rule.command.as_ref().is_none_or(|glob| glob.matches(&process.command.join(" ")))
        })
    }
}
