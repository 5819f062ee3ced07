//! The audit log for people: a row for each process, or for each user, job or namespace.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    time::Duration,
};

use hsatrace_trace::text::{Table, bytes, count, counted, cut, signal_name, write_json_line};
use serde_json::json;

use crate::{
    cli::ps::placement,
    daemon::audit::{Entry, Gap, Group, Holder, Holdings, Line, Query, State, Timelines},
    host::identity::marked,
};

/// A longer listing comes in several tables, each in order.
const MAX_ROWS: usize = 50_000;
const MAX_COMMAND_CHARS: usize = 120;

fn time(text: Option<&String>) -> String {
    text.and_then(|text| text.get(..19)).unwrap_or_default().replace('T', " ")
}

#[derive(Default)]
pub struct Listing(Vec<[String; 10]>);

impl Listing {
    pub fn add(&mut self, line: &Line, out: &mut dyn Write) -> io::Result<()> {
        match line {
            Line::Process(entry) => self.0.push(process_row(entry)),
            Line::Gap(gap) => self.0.push(gap_row(gap)),
            Line::Unknown => {}
        }
        if self.0.len() < MAX_ROWS { Ok(()) } else { self.print(out) }
    }

    #[rustfmt::skip]
    const HEADINGS: [&str; 10] = [
        "STARTED (UTC)", "ENDED", ">PID", "USER", "JOB/POD", "GPU", ">PEAK VRAM", ">DISPATCHES",
        "EXIT", "COMMAND",
    ];

    pub fn print(&mut self, out: &mut dyn Write) -> io::Result<()> {
        self.0.sort_by(|a, b| a[0].cmp(&b[0]));
        let mut table = Table::new(&Self::HEADINGS);
        self.0.drain(..).for_each(|row| table.row(row));
        if table.is_empty() { Ok(()) } else { write!(out, "{table}") }
    }
}

fn process_row(entry: &Entry) -> [String; 10] {
    let exit = match entry.state {
        State::Running => Some("running".into()),
        State::Exec => Some("exec".into()),
        _ => entry.signal.map(signal_name).or(entry.code.map(|code| code.to_string())),
    };
    [
        time(entry.start_time.as_ref().or(Some(&entry.open_time))),
        time(entry.end_time.as_ref()),
        entry.process.owner.pid.to_string(),
        entry.user().unwrap_or_default(),
        placement(&entry.process),
        entry.gpu_ids.iter().map(u32::to_string).collect::<Vec<_>>().join(","),
        entry.peak_vram_bytes.map(bytes).unwrap_or_default(),
        at_least(entry.dispatches, entry.complete),
        exit.unwrap_or("unknown".into()),
        cut(&entry.process.command.join(" "), MAX_COMMAND_CHARS),
    ]
}

fn at_least(number: u64, is_complete: bool) -> String {
    format!("{}{}", if is_complete { "" } else { "≥" }, count(number))
}

fn gap_row(gap: &Gap) -> [String; 10] {
    let mut row: [String; 10] = Default::default();
    (row[0], row[1]) = (time(gap.start_time.as_ref()), time(gap.end_time.as_ref()));
    row[9] = format!("(gap: {})", gap.cause);
    row
}

#[derive(Default)]
pub struct Sums {
    sums: BTreeMap<Holder, Sum>,
    timelines: Timelines,
    holdings: Holdings,
    gaps: u64,
}

#[derive(Default)]
struct Sum {
    processes: u64,
    gpu_time: Duration,
    dispatches: u64,
    is_short: bool,
}

impl Sums {
    pub fn add(&mut self, group: Group, line: &Line, query: &Query) {
        let Line::Process(entry) = line else { return self.gaps += 1 };
        let holder = self.holdings.number(group, entry);
        let gpu_time = self.holdings.add(holder, &self.timelines.hold(entry, query));
        let sum = self.sums.entry(group.holder(entry)).or_default();
        sum.processes += 1;
        sum.gpu_time = sum.gpu_time.saturating_add(gpu_time);
        sum.dispatches = sum.dispatches.saturating_add(entry.dispatches);
        sum.is_short |= !entry.complete;
    }

    pub fn print(self, group: Group, mut out: &mut dyn Write, as_json: bool) -> io::Result<()> {
        if self.gaps > 0 {
            let gaps = counted(self.gaps, "gap", "gaps");
            log::info!("the log has {gaps} in this time, so the sums may be short");
        }
        let (field, heading) = match group {
            Group::User => ("user", "USER"),
            Group::Job => ("job", "JOB/POD"),
            Group::Namespace => ("namespace", "NAMESPACE"),
        };
        let mut sums: Vec<_> = self.sums.into_iter().collect();
        sums.sort_by_key(|(_, sum)| std::cmp::Reverse(sum.gpu_time));
        let mut table = Table::new(&[heading, ">GPU HOURS", ">PROCESSES", ">DISPATCHES"]);
        for (key, Sum { processes, gpu_time, dispatches, is_short }) in sums {
            let hours = gpu_time.as_secs_f64() / 3600.0;
            if as_json {
                let (name, is_claimed) = key.unzip();
                let sum = json!({
                    field: name, "claimed": is_claimed == Some(true), "gpu_hours": hours, "processes": processes,
                    "dispatches": dispatches, "complete": !is_short,
                });
                write_json_line(&mut out, &sum)?;
            } else {
                let (key, hours) = (key.map(marked).unwrap_or_default(), format!("{hours:.3}"));
                table.row([key, hours, count(processes), at_least(dispatches, !is_short)]);
            }
        }
        if table.is_empty() { Ok(()) } else { write!(out, "{table}") }
    }
}
