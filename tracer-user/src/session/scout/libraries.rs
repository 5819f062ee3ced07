//! Identifies the libraries that a process maps, and probes them.

use std::{
    collections::{BTreeSet, hash_map::Entry},
    fs::File,
    io,
};

use super::{Purpose, Scouting};
use crate::{
    catalog::Family,
    host::clock::now_ns,
    probe::{Attachment, FileId},
    process::{
        Memory,
        elf::Image,
        libraries::{self, Mapped},
        maps::Mapping,
    },
    session::{Trace, inbox::News},
    sites::Live,
};

impl Scouting {
    pub(super) fn find_libraries(&mut self, maps: &[Mapping], last_look_ns: Option<u64>) {
        let absent_ns = self.seen.unread_since_ns.or(last_look_ns).or(self.subject.born_ns);
        let found = self.identify_new(maps, absent_ns);
        if found.is_empty() {
            return self.find_ioctl(maps, absent_ns);
        }
        let seen = &mut self.seen;
        for library in &found {
            seen.loader_state = library.loader_state.or(seen.loader_state);
            if !seen.libraries.contains(&library.record) {
                seen.libraries.push(library.record.clone());
            }
        }
        let (all, loader_state) = (seen.libraries.clone(), seen.loader_state);
        self.tell(News::Libraries { all, loader_state });
        self.find_ioctl(maps, absent_ns);
        // A library that has only just been mapped may not be relocated yet.
        let is_loaded = last_look_ns.is_none() && self.subject.is_settled;
        let served = |library: &Mapped| {
            let selection = self.brief.attacher.iter().map(|attacher| &attacher.selection);
            selection
                .flat_map(|selection| {
                    library.families.iter().flat_map(|&family| selection.served_by(family))
                })
                .collect::<BTreeSet<_>>()
        };
        let mut pending: Vec<_> =
            found.into_iter().map(|library| (served(&library), library)).collect();
        // ROCr goes first. What two libraries serve is covered once both are probed.
        pending.sort_by_key(|(_, library)| library.loader_state.is_some());
        while let Some((mut traces, library)) = pending.pop() {
            traces.retain(|&trace| pending.iter().all(|later| !later.0.contains(&trace)));
            self.probe(library, Vec::from_iter(traces), is_loaded, absent_ns);
        }
    }

    /// The ROCm libraries among the code that has been mapped since the last look. A file that does
    /// not answer is tried again at the next.
    fn identify_new(&mut self, maps: &[Mapping], absent_ns: Option<u64>) -> Vec<Mapped> {
        let (target, seen) = (&self.subject.target, &mut self.seen);
        let (known, mut found, mut unread) = (std::mem::take(&mut seen.code), Vec::new(), None);
        for (index, code) in maps.iter().enumerate().filter(|(_, it)| it.is_code_of_a_file()) {
            let key = (code.range.start, code.inode);
            match (!known.contains(&key)).then(|| libraries::identify(target, maps, index)) {
                Some(Err(error)) => unread = Some(libraries::unread(target, code, &error)),
                library => {
                    found.extend(library.and_then(Result::ok).flatten());
                    seen.code.insert(key);
                }
            }
        }
        let has_changed = known != seen.code && !(found.is_empty() && seen.libraries.is_empty());
        let since_ns = unread.is_some().then(|| absent_ns.unwrap_or_else(now_ns));
        let was_read = std::mem::replace(&mut seen.unread_since_ns, since_ns).is_none();
        if was_read == unread.is_some() {
            self.tell(News::Unread(unread));
        }
        if has_changed {
            self.tell(News::Code);
        }
        found
    }

    fn probe(
        &mut self,
        library: Mapped,
        traces: Vec<Trace>,
        is_loaded: bool,
        absent_ns: Option<u64>,
    ) {
        if self.brief.attacher.is_none() || !self.subject.is_probed {
            return;
        }
        let target = self.subject.target.clone();
        let live =
            Live { load_bias: library.load_bias, read_word: &|address| target.read(address) };
        let file = library.file.ok_or_else(|| io::Error::other("its file cannot be opened"));
        match file.and_then(|file| self.attach(file, &library.families, is_loaded.then_some(&live)))
        {
            Ok(attachment) => {
                log::debug!("pid {}: probing {}", target.pid, library.record.path);
                let (sees_loads, time_ns) = (attachment.sees_loads(), attachment.placed_ns);
                // Probes that were kept over an exec can still be later than it.
                let late_from_ns = absent_ns.filter(|&absent_ns| absent_ns < time_ns);
                self.tell(News::Probed { traces, sees_loads, late_from_ns, time_ns });
            }
            Err(error) => {
                let cause = match target.has_lost_memory() {
                    true => "it ended before its probes were in place".to_owned(),
                    false => format!("cannot probe {}: {error}", library.record.path),
                };
                self.tell(News::Unprobed { traces, cause });
            }
        }
    }

    /// Probes a file that is yet to be mapped. If that fails, it fails again when the file is
    /// mapped, and is reported then.
    pub(super) fn expect(&mut self, file: File) {
        if self.has_ioctls_in_libc() && libraries::exports_ioctl(&file) {
            let _ = file.try_clone().and_then(|file| self.attach_ioctl(file));
        }
        let families = Image::in_file(&file).map(|image| libraries::families(&image));
        if let Some(families) = families.filter(|families| !families.is_empty()) {
            let _ = self.attach(file, &families, None);
        }
    }

    /// Probes a file, unless that has been done.
    fn attach(
        &mut self,
        file: File,
        families: &[Family],
        live: Option<&Live>,
    ) -> io::Result<&Attachment> {
        let (attacher, target) =
            (self.brief.attacher.as_ref().ok_or(io::ErrorKind::Unsupported)?, &self.subject.target);
        let place = match self.attachments.entry((FileId::of(&file)?, Purpose::Rocm)) {
            Entry::Occupied(attached) => return Ok(attached.into_mut()),
            Entry::Vacant(place) => place,
        };
        let for_all = target.has_lost_leader() && !target.has_lost_memory();
        if for_all {
            log::info!(
                "the first thread of pid {} has exited, so its probes also cost other users of its libraries a trap",
                target.pid
            );
        }
        let mut attachment = attacher.prepare(file, families, live, target.pid, for_all)?;
        attacher.set_tiers(&mut attachment, |tier| !self.seen.shed.contains(&tier))?;
        attachment.placed_ns = now_ns();
        Ok(place.insert(attachment))
    }

    pub(super) fn apply_tiers(&mut self) {
        for (attachment, attacher) in
            self.attachments.values_mut().zip(self.brief.attacher.iter().cycle())
        {
            if let Err(error) =
                attacher.set_tiers(attachment, |tier| !self.seen.shed.contains(&tier))
            {
                log::warn!(
                    "pid {}: some probes cannot be restored: {error}",
                    self.subject.target.pid
                );
            }
        }
    }
}
