//! Prepares a program for its stacks to be taken.

use std::{fs::File, io, sync::Arc};

use super::{Worker, libraries::probes_all};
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

    /// Begins to sample the doorbells of each ROCr among `libraries`, if that is what is asked for.
    pub(super) fn sample_launches(&mut self, libraries: Vec<Mapped>) {
        for library in libraries.into_iter().filter(|it| it.families.contains(&Family::Hsa)) {
            if let Err(error) = self.sample_library(library.file, &library.families)
                && !self.target.has_lost_memory()
            {
                log::warn!(
                    "pid {}: its launches get no stacks, since {} cannot be probed: {error}",
                    self.target.pid,
                    library.record.path
                );
            }
        }
    }

    fn sample_library(&mut self, file: Option<File>, families: &[Family]) -> io::Result<()> {
        let (Some(attacher), Some(maps), Some(worst_percent)) =
            (&self.config.attacher, &self.config.targets, &self.config.sampling_percent)
        else {
            return Ok(());
        };
        let file = file.ok_or_else(|| io::Error::other("its file cannot be opened"))?;
        let attachment =
            attacher.prepare(file, families, None, self.target.pid, probes_all(self.target))?;
        if let Some(windows) = &self.seen.windows {
            return windows.add(attachment);
        }
        self.seen.windows = Some(Windows::start(Sampling {
            program: self.program.clone(),
            target: self.target.clone(),
            attacher: attacher.clone(),
            attachments: Arc::new(vec![attachment].into()),
            maps: maps.clone(),
            worst_percent: worst_percent.clone(),
        })?);
        Ok(())
    }
}
