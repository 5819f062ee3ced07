//! Which of some targets use a GPU now, and which of them we may not look at.

use std::io::ErrorKind;

use hsatrace_trace::text::counted;

use super::{Error, Targets, attach};
use crate::{
    host::{
        processes,
        selector::{Proof, Selector},
        slurm, usage,
    },
    probe,
    target::Target,
};

const MAX_PIDS_TOLD: usize = 16;

#[derive(Default)]
pub struct Scan {
    pub pids: Vec<u32>,
    /// What says that those, and the claimants, are targets.
    pub proofs: Vec<Proof>,
    /// Those that only claim a job or a pod which is really here.
    claimants: Vec<u32>,
    /// Those that the driver lists or the user named, and that we may not look at.
    pub denied: Vec<u32>,
    /// Where the driver lists none: how many processes we may not look at.
    pub hidden: usize,
    /// Those that the user named, and that do not exist.
    pub gone: Vec<u32>,
    /// Those that the user named, and in whose trees nothing uses a GPU.
    without_gpu: Vec<u32>,
}

/// Fails if a named process is gone, or may not be read.
pub fn take(targets: &Targets, with_children: bool) -> Result<Scan, Error> {
    let scan = take_what_there_is(targets, with_children)?;
    let Targets::Pids(ids) = targets else { return Ok(scan) };
    let open = |&id: &u32| Target::open(id).map(drop).map_err(|error| attach::refusal(id, error));
    ids.iter()
        .filter(|id| scan.pids.contains(id) || scan.denied.contains(id))
        .try_for_each(open)?;
    scan.gone.first().copied().map_or(Ok(scan), |pid| Err(Error::NoSuchProcess(pid)))
}

pub fn take_what_there_is(targets: &Targets, with_children: bool) -> Result<Scan, Error> {
    attach::check_machine()?;
    let selector =
        attach::selector(targets).map_err(|error| Error::Config(format!("{error:#}")))?;
    let Targets::Pids(ids) = targets else {
        return Ok(selector.as_ref().map(scan).unwrap_or_default());
    };
    let (mut scan, listed) = (Scan::default(), usage::pids());
    for &id in ids {
        let Some(top) = attach::process_of(id).ok().filter(|&pid| !processes::is_ending(pid))
        else {
            scan.gone.push(id);
            continue;
        };
        let (mut unvisited, found) = (vec![top], scan.pids.len() + scan.denied.len());
        while let Some(pid) = unvisited.pop() {
            match (scan.consider(pid, &Selector::All), &listed) {
                (Ok(()), _) => {}
                (Err(Denied), _) if pid == top => scan.denied.push(pid),
                (Err(Denied), Some(listed)) => {
                    scan.denied.extend(listed.iter().find(|&&it| it == pid))
                }
                (Err(Denied), None) => scan.hidden += 1,
            }
            unvisited.extend(if with_children { processes::children(pid) } else { Vec::new() });
        }
        scan.without_gpu.extend((scan.pids.len() + scan.denied.len() == found).then_some(top));
    }
    for pids in [&mut scan.pids, &mut scan.denied] {
        pids.sort_unstable();
        pids.dedup();
    }
    Ok(scan)
}

/// Looks at every process.
pub fn scan(selector: &Selector) -> Scan {
    let (mut scan, denied) = (Scan::default(), denied(selector));
    for pid in processes::all() {
        let may_matter =
            || denied.is_none() && selector.matches(pid) && slurm::job_of_stepd(pid).is_none();
        scan.hidden += usize::from(scan.consider(pid, selector).is_err() && may_matter());
    }
    scan.denied = denied.unwrap_or_default();
    let mut holds = scan.proofs.iter().map(|proof| proof.holds_among(&scan.proofs));
    scan.claimants = scan.pids.extract_if(.., |_| holds.next() == Some(false)).collect();
    scan
}

/// We may not look at a process's descriptors.
struct Denied;

/// The processes that the driver lists and that we may not look at, if it lists them to us.
pub fn denied(selector: &Selector) -> Option<Vec<u32>> {
    let is_denied = |&pid: &u32| {
        processes::uses_gpu(pid).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
            && selector.matches(pid)
    };
    Some(usage::pids()?.into_iter().filter(is_denied).collect())
}

impl Scan {
    fn consider(&mut self, pid: u32, selector: &Selector) -> Result<(), Denied> {
        match processes::uses_gpu(pid) {
            Ok(true) if !processes::is_tracer(pid) => {
                if let Some(proof) = selector.proof(pid) {
                    self.pids.push(pid);
                    self.proofs.push(proof);
                }
                Ok(())
            }
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(Denied),
            _ => Ok(()),
        }
    }

    /// What we may not see, and the fix.
    pub fn blind_spot(&self) -> Option<String> {
        let whom = if !self.denied.is_empty() {
            let number =
                counted(self.denied.len() as u64, "process that uses", "processes that use");
            format!("{number} a GPU (pid {})", listed(&self.denied))
        } else if self.hidden > 0 && !probe::has_privileges() {
            let number = counted(self.hidden as u64, "process", "processes");
            format!("{number} of other users, which may use a GPU")
        } else {
            return None;
        };
        Some(format!("no permission to look at {whom}; run it with sudo to see everything"))
    }

    pub fn tell_of_claimants(&self) {
        if !self.claimants.is_empty() {
            let pids = listed(&self.claimants);
            log::info!(
                "left out, since no cgroup bears out its claim to be of the target: pid {pids}"
            );
        }
    }

    /// Tells "not permitted" from "none".
    pub fn tell(&self) {
        self.tell_of_claimants();
        match self.blind_spot() {
            Some(blind_spot) => log::warn!("{blind_spot}"),
            None if self.pids.is_empty() => log::info!("no such process uses a GPU"),
            None if self.without_gpu.is_empty() => {}
            None => log::info!("left out, since it uses no GPU: pid {}", listed(&self.without_gpu)),
        }
    }
}

/// The first few of these pids.
pub fn listed(pids: &[u32]) -> String {
    let told: Vec<_> = pids.iter().take(MAX_PIDS_TOLD).map(u32::to_string).collect();
    told.join(", ") + if pids.len() > told.len() { ", …" } else { "" }
}
