//! How processes are named in a sentence.

use std::collections::BTreeSet;

use hsatrace_trace::{Process, text::counted};

use super::Observation;

/// For a kernel's name.
pub const NAME_WIDTH: usize = 56;
const MAX_PIDS_LISTED: usize = 8;

/// `ranks 0-2,4`, or by pid if they do not each have a rank of their own. One alone has its label.
pub fn who<'a>(members: impl IntoIterator<Item = &'a Observation>) -> String {
    let members: Vec<_> = members.into_iter().map(|seen| &seen.process).collect();
    let ranks: BTreeSet<_> = members.iter().filter_map(|process| process.rank).collect();
    let plural = if members.len() == 1 { "" } else { "s" };
    if ranks.len() == members.len() {
        format!("rank{plural} {}", ranges(ranks))
    } else if let [Process { label: Some(label), owner, .. }] = members[..] {
        format!("pid {} ({label})", owner.pid)
    } else if members.len() > MAX_PIDS_LISTED {
        counted(members.len() as u64, "process", "processes")
    } else {
        let pids: Vec<_> = members.iter().map(|process| process.owner.pid.to_string()).collect();
        format!("pid{plural} {}", pids.join(","))
    }
}

/// `0-2,4`.
pub fn ranges(numbers: impl IntoIterator<Item = u32>) -> String {
    let numbers = Vec::from_iter(BTreeSet::from_iter(numbers));
    let runs = numbers.chunk_by(|a, b| b - a == 1).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// The same, and for one alone where to find it: `rank 2 (pid 1612 on node7)`.
pub fn who_and_where<'a>(members: impl IntoIterator<Item = &'a Observation>) -> String {
    let members = Vec::from_iter(members);
    let [only] = members[..] else { return who(members) };
    let host = only.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
    match only.process.rank {
        Some(rank) => format!("rank {rank} (pid {}{host})", only.process.owner.pid),
        None => format!("{}{host}", who(members)),
    }
}

pub fn capitalized(sentence: &str) -> String {
    let mut characters = sentence.chars();
    characters
        .next()
        .map(|first| first.to_ascii_uppercase())
        .into_iter()
        .chain(characters)
        .collect()
}
