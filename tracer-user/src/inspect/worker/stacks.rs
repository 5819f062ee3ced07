//! Prepares a program for its stacks to be taken.

use std::io;

use super::Worker;
use crate::{
    catalog::Family,
    inspect::windows::{Sampling, Windows},
    process::{libraries::Mapped, queues::Found},
    stack,
};

/// More than a process of many GPUs has.
const MAX_QUEUES: usize = 512;

impl Worker<'_> {
    /// Tells BPF where the program's Python frames are, unless that has been done. A program that
    /// embeds Python may start it at any time.
    pub(super) fn find_python(&mut self) {
        if !self.config.takes_stacks || self.seen.has_python {
            return;
        }
        let (pid, maps) = (self.target.pid, self.config.targets.as_ref());
        let told = stack::python_layout(self.target).and_then(|layout| {
            let told = maps.zip(layout).map(|(maps, it)| maps.set_python(self.program.number, it));
            told.transpose()
                .map_err(|error| format!("its Python frames cannot be taken: {error}"))?;
            Ok(layout.is_some())
        });
        self.seen.has_python = *told.as_ref().unwrap_or(&true);
        if let Some(notice) = told.err().filter(|_| !self.target.has_lost_memory()) {
            log::warn!("pid {pid}: {notice}");
        }
    }

    pub(super) fn share_queues(&self, found: &[Found]) {
        let mut known = self.program.queues.lock();
        for queue in found.iter().filter(|_| self.config.takes_stacks) {
            known.retain(|it| it.address != queue.address);
            if known.len() < MAX_QUEUES {
                known.push(*queue);
            }
        }
    }

    /// Begins to sample the doorbells of any ROCr among `libraries`, if that is what is asked for.
    pub(super) fn sample_launches(&mut self, libraries: Vec<Mapped>) {
        let config = self.config;
        let Some(((attacher, maps), worst_percent)) = config
            .attacher
            .as_ref()
            .zip(config.targets.as_ref())
            .zip(config.sampling_percent.as_ref())
        else {
            return;
        };
        let Some(library) = libraries.into_iter().find(|it| it.families.contains(&Family::Hsa))
        else {
            return;
        };
        self.seen.windows = None;
        let (pid, for_all) = (self.target.pid, self.target.has_lost_leader());
        let file = library.file.ok_or_else(|| io::Error::other("its file cannot be opened"));
        let windows = file.and_then(|file| {
            Windows::start(Sampling {
                program: self.program.clone(),
                target: self.target.clone(),
                attacher: attacher.clone(),
                attachment: attacher.prepare(file, &library.families, None, pid, for_all)?,
                maps: maps.clone(),
                worst_percent: worst_percent.clone(),
            })
        });
        match windows {
            Ok(windows) => self.seen.windows = Some(windows),
            Err(_) if self.target.has_lost_memory() => {}
            Err(error) => log::warn!(
                "pid {pid}: its launches get no stacks, since {} cannot be probed: {error}",
                library.record.path
            ),
        }
    }
}
