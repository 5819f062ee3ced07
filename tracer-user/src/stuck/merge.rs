//! Reads the JSON of many machines, as `srun`, `pdsh` and the like leave it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use hsatrace_trace::{Frame, secrets::mask_command};
use rustc_hash::FxHashSet;
use serde_json::{Deserializer, Value};

use super::Observation;

/// Programs whose notices can land in the middle of a document.
const NOTIFIERS: [&str; 3] = ["hsatrace: ", "srun: ", "slurmstepd"];

/// What a file holds.
#[derive(Debug, Default)]
pub struct Contents {
    pub observations: Vec<Observation>,
    /// The errors and warnings of the runs that wrote it, which say what they could not see, and a
    /// line for each machine that gave no answer.
    pub complaints: Vec<String>,
    /// How many machines saw no process.
    pub empty: usize,
}

/// The lines that one task printed. They are joined without their ends, which JSON does not need,
/// because `srun --label` breaks a long line into several.
#[derive(Default)]
struct Stream {
    text: String,
    /// Where each line starts in `text`, and its number in the file.
    lines: Vec<(usize, usize)>,
}

pub fn parse(text: &str) -> Result<Contents> {
    let (mut streams, mut contents) = (BTreeMap::<_, Stream>::new(), Contents::default());
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
        let (label, rest) = if is_notice(line) { ("", line) } else { split_label(line) };
        if rest.starts_with("hsatrace: error") || rest.starts_with("hsatrace: warning") {
            contents.complaints.push(line.trim().to_owned());
        }
        let stream = streams.entry(label).or_default();
        if !is_notice(rest) {
            stream.lines.push((stream.text.len(), number));
            stream.text.push_str(rest);
        }
    }
    let (mut documents, mut answered, mut stacks) =
        (Vec::new(), BTreeSet::new(), Stacks::default());
    for (&label, stream) in &streams {
        let before = documents.len();
        stream.documents(&mut documents, &mut stacks)?;
        answered.extend((documents.len() > before && !label.is_empty()).then(|| machine(label)));
    }
    // Chatter can look like a label, but not like those of the machines that answered.
    let has_tasks = answered.first().map(Result::is_ok);
    let failed = text.lines().flat_map(failed_tasks).map(Ok);
    let labels = streams.keys().filter(|label| !label.is_empty()).map(|label| machine(label));
    let asked: BTreeSet<_> =
        labels.chain(failed).filter(|it| Some(it.is_ok()) == has_tasks).collect();
    contents.complaints.extend(asked.difference(&answered).map(|silent| match silent {
        Ok(task) => format!("task {task} gave no JSON"),
        Err(host) => format!("{host} gave no JSON"),
    }));
    ensure!(
        !documents.is_empty(),
        "it holds no JSON; make it with `hsatrace stuck --format json`{}",
        contents.complaints.first().map(|line| format!(", which said: {line}")).unwrap_or_default()
    );
    documents.sort_by_key(|document| document.0);
    for (_, observations) in documents {
        contents.empty += usize::from(observations.is_empty());
        contents.observations.extend(observations);
    }
    Ok(contents)
}

/// The stacks so far. The ranks of a job have much the same, which are then held once.
type Stacks = FxHashSet<Arc<[Frame]>>;

fn observations(document: Value, stacks: &mut Stacks) -> serde_json::Result<Vec<Observation>> {
    let records = if let Value::Array(records) = document { records } else { vec![document] };
    let read = |record| {
        let mut seen: Observation = serde_json::from_value(record)?;
        mask_command(&mut seen.process.command);
        for thread in &mut seen.threads {
            match stacks.get(&thread.frames) {
                Some(known) => thread.frames = known.clone(),
                None => _ = stacks.insert(thread.frames.clone()),
            }
        }
        Ok(seen)
    };
    records.into_iter().map(read).collect()
}

/// The number of srun's task, or else the name of a host.
fn machine(label: &str) -> Result<u16, &str> {
    label.parse().or(Err(label))
}

/// The tasks that a line names, such as `srun: error: n2: tasks 0-1,3: Killed`.
fn failed_tasks(line: &str) -> impl Iterator<Item = u16> {
    let rest = line.strip_prefix("srun: error: ").and_then(|rest| rest.split_once(": task"));
    let list = rest.and_then(|(_, rest)| rest.trim_start_matches(['s', ' ']).split(':').next());
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.unwrap_or_default().split(',').filter_map(range).flatten()
}

fn is_notice(line: &str) -> bool {
    NOTIFIERS.iter().any(|name| line.starts_with(name))
}

/// A label is a task's number or a host's name. No line of JSON starts like one.
fn split_label(line: &str) -> (&str, &str) {
    let is_label = |label: &str| {
        !label.is_empty() && label.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let labelled = line.trim_start().split_once(": ").filter(|(label, _)| is_label(label));
    labelled.unwrap_or(("", line))
}

impl Stream {
    /// Adds each document, with its line. What lies between documents is someone's chatter.
    fn documents(
        &self,
        documents: &mut Vec<(usize, Vec<Observation>)>,
        stacks: &mut Stacks,
    ) -> Result<()> {
        let mut end = 0;
        for &(start, _) in &self.lines {
            if start < end {
                continue;
            }
            end = start;
            while starts_document(&self.text[end..]) {
                let line = self.lines[self.lines.partition_point(|line| line.0 <= end) - 1].1;
                let mut values = Deserializer::from_str(&self.text[end..]).into_iter();
                let Some(value) = values.next() else { break };
                let value = value.ok().with_context(|| {
                    format!(
                        "the JSON that starts at line {line} is cut short, or mixed with another \
                         task's; run srun with --label, or with a file for each machine"
                    )
                })?;
                let observations = observations(value, stacks).with_context(|| {
                    format!("the JSON at line {line} is not that of `hsatrace stuck --format json`")
                })?;
                documents.push((line, observations));
                end += values.byte_offset();
            }
        }
        Ok(())
    }
}

fn starts_document(text: &str) -> bool {
    let mut marks = text.chars().filter(|c| !c.is_whitespace());
    matches!(
        (marks.next(), marks.next()),
        (Some('['), Some('{' | ']') | None) | (Some('{'), Some('"'))
    )
}

/// Keeps the last observation of each process: `srun` runs once for each task unless it is told
/// otherwise, so a machine often answers several times.
pub fn distinct(all: Vec<Observation>) -> Vec<Observation> {
    let key = |it: &Observation| (it.host.clone(), it.process.owner.pid, it.process.start_ns);
    BTreeMap::from_iter(all.into_iter().map(|seen| (key(&seen), seen))).into_values().collect()
}
