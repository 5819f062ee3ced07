//! Which of some targets use a GPU now, and which of them we may not look at.

use std::io::ErrorKind;

use hsatrace_trace::text::counted;

use super::{Error, Targets, attach};
use crate::{
    host::{processes, selector::Selector, usage},
    probe,
    target::Target,
};

const MAX_PIDS_TOLD: usize = 16;

#[derive(Default)]
pub struct Scan {
    pub pids: Vec<u32>,
    /// Those that the driver lists, and that we may not look at.
    pub denied: Vec<u32>,
    /// Where the driver lists none: how many processes we may not look at.
    pub hidden: usize,
}

pub fn take(targets: &Targets, with_children: bool) -> Result<Scan, Error> {
    attach::check_machine()?;
    let selector =
        attach::selector(targets).map_err(|error| Error::Config(format!("{error:#}")))?;
    let Targets::Pids(ids) = targets else {
        return Ok(selector.as_ref().map(scan).unwrap_or_default());
    };
    let (mut scan, mut unvisited) = (Scan::default(), Vec::new());
    for &id in ids {
        let pid = attach::process_of(id)?;
        Target::open(pid).map_err(|error| attach::refusal(pid, error))?;
        unvisited.push(pid);
    }
    while let Some(pid) = unvisited.pop() {
        scan.consider(pid, &Selector::All);
        unvisited.extend(if with_children { processes::children(pid) } else { Vec::new() });
    }
    scan.pids.sort_unstable();
    scan.pids.dedup();
    Ok(scan)
}

/// Looks at every process.
pub fn scan(selector: &Selector) -> Scan {
    let mut scan = Scan::default();
    processes::all().into_iter().for_each(|pid| scan.consider(pid, selector));
    if let Some(denied) = denied(selector) {
        (scan.denied, scan.hidden) = (denied, 0);
    }
    scan
}

/// The processes that the driver lists and that we may not look at, if it lists them to us.
pub fn denied(selector: &Selector) -> Option<Vec<u32>> {
    let is_denied = |&pid: &u32| {
        processes::uses_gpu(pid).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
            && selector.matches(pid)
    };
    Some(usage::pids()?.into_iter().filter(is_denied).collect())
}

impl Scan {
    fn consider(&mut self, pid: u32, selector: &Selector) {
        match processes::uses_gpu(pid) {
            Ok(true) if !processes::is_tracer(pid) && selector.matches(pid) => self.pids.push(pid),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => self.hidden += 1,
            _ => {}
        }
    }

    /// What we may not see, and the fix.
    pub fn blind_spot(&self) -> Option<String> {
        let whom = if !self.denied.is_empty() {
            let pids: Vec<_> = self.denied.iter().take(MAX_PIDS_TOLD).map(u32::to_string).collect();
            let number =
                counted(self.denied.len() as u64, "process that uses", "processes that use");
            let more = if self.denied.len() > pids.len() { ", …" } else { "" };
            format!("{number} a GPU (pid {}{more})", pids.join(", "))
        } else if self.hidden > 0 && !probe::has_privileges() {
            let number = counted(self.hidden as u64, "process", "processes");
            format!("{number} of other users, which may use a GPU")
        } else {
            return None;
        };
        Some(format!("no permission to look at {whom}; run it with sudo to see everything"))
    }

    /// Tells "not permitted" from "none".
    pub fn tell(&self) {
        match self.blind_spot() {
            Some(blind_spot) => log::warn!("{blind_spot}"),
            None if self.pids.is_empty() => log::info!("no such process uses a GPU"),
            None => {}
        }
    }
}
