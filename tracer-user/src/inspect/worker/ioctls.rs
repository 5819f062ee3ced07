//! Probes `ioctl` in a process's own libc, where the driver cannot be hooked.
//!
//! To place a probe, the kernel visits every process that maps the file. So of the programs that
//! begin during a session, only those that load ROCm or open a GPU get one.

use std::{
    collections::hash_map::Entry,
    fs::File,
    io::{self, ErrorKind::NotFound},
};

use super::{Event, Purpose, Worker};
use crate::{
    host::{clock::now_ns, processes},
    probe::{FileId, Links},
    process::{
        device::FileIdentity,
        libraries,
        maps::{self, Mapping},
    },
};

/// How the search for a program's `ioctl` stands.
#[derive(Default)]
pub struct IoctlSearch {
    is_over: bool,
    /// Since when its probes have been needed.
    needed_since_ns: Option<u64>,
    /// Whether they have been said to be missing.
    is_missed: bool,
}

impl Worker<'_> {
    /// `absent_ns` is when it last had no use for a GPU, or `None` at the first scan of a program
    /// from before the session.
    pub(super) fn find_ioctl(&mut self, maps: &[Mapping], absent_ns: Option<u64>) {
        if !self.has_ioctls_in_libc() || self.seen.ioctl.is_over {
            return;
        }
        let target = self.target;
        let has_opened = || processes::uses_gpu(target.pid).unwrap_or(false);
        if self.seen.libraries.is_empty() && !has_opened() {
            if absent_ns.is_none() {
                // If it fails here it fails again when it is needed, and is reported then.
                let _ = self.attach_ioctl_among(maps);
            }
            return;
        }
        if let Some(file) = FileIdentity::of_kfd(target.pid, &target.path("root")) {
            self.send(Event::Kfd(file));
        }
        let mut outcome = self.attach_ioctl_among(maps);
        // The loader may have yet to map libc. By the time that a GPU is open, it has.
        let is_sure = outcome.is_err() && has_opened();
        if is_sure {
            outcome = maps::read(target).and_then(|maps| self.attach_ioctl_among(&maps));
        }
        let selection = self.config.attacher.iter().map(|attacher| &attacher.selection);
        let traces = selection.flat_map(|it| it.served_by_ioctls()).collect();
        let search = &mut self.seen.ioctl;
        let absent_ns = search.needed_since_ns.or(absent_ns);
        search.needed_since_ns = absent_ns.or_else(|| Some(now_ns()));
        match outcome {
            Ok(time_ns) => {
                search.is_over = true;
                let late_from_ns = absent_ns.filter(|&absent_ns| absent_ns < time_ns);
                self.send(Event::Probed { traces, sees_loads: false, late_from_ns, time_ns });
            }
            Err(error)
                if target.has_lost_memory()
                    || !search.is_missed && (is_sure || error.kind() != NotFound) =>
            {
                // A file that did not answer may do so at the next scan.
                (search.is_missed, search.is_over) =
                    (true, error.kind() != NotFound || target.has_lost_memory());
                self.unprobed(traces, format!("its ioctls cannot be traced: {error}"));
            }
            Err(_) => {}
        }
    }

    fn attach_ioctl_among(&mut self, maps: &[Mapping]) -> io::Result<u64> {
        let target = self.target;
        let mut outcomes =
            libraries::exporters_of_ioctl(target, maps).map(|file| self.attach_ioctl(file));
        let is_libc = |it: &io::Result<_>| !it.as_ref().is_err_and(|e| e.kind() == NotFound);
        outcomes.find(is_libc).unwrap_or_else(|| {
            Err(io::Error::new(NotFound, "no libc is found in it, as in a static program"))
        })
    }

    pub(super) fn has_ioctls_in_libc(&self) -> bool {
        self.config.attacher.as_ref().is_some_and(|attacher| attacher.has_ioctls_in_libc)
    }

    /// Probes a file's `ioctl`, unless that has been done, and gives since when it is probed. It is
    /// not found in a file that only wraps it.
    pub(super) fn attach_ioctl(&mut self, file: File) -> io::Result<u64> {
        let attacher = self.config.attacher.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        let place = match self.attachments.entry((FileId::of(&file)?, Purpose::Ioctl)) {
            Entry::Occupied(attached) => return Ok(attached.get().placed_ns),
            Entry::Vacant(place) => place,
        };
        if attacher.links == Links::ForAll || self.target.has_lost_leader() {
            return Err(io::Error::other(
                "the kernel cannot keep a probe to this process, and one in libc would slow every other",
            ));
        }
        let mut attachment = attacher.prepare_ioctl(file, self.target.pid)?;
        if !attachment.has_sites() {
            return Err(NotFound.into());
        }
        attacher.set_tiers(&mut attachment, |tier| !self.seen.shed.contains(&tier))?;
        attachment.placed_ns = now_ns();
        Ok(place.insert(attachment).placed_ns)
    }
}
