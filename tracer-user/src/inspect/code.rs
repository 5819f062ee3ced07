//! The thread that reads, hashes and demangles one program's code.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering, mpsc},
    thread,
    time::{Duration, Instant},
};

use hsatrace_trace::Kernel;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Config, Event, Program};
use crate::{
    correlate::{
        Change, CodeAnswer, CodeRequest, Extent, ListRequest, Listed, Listing, Span, Unloaded,
    },
    host::{
        Root,
        clock::now_ns,
        timeout::{Source, read_with_timeout},
    },
    process::{
        Memory, Target,
        code::{self, CodeObject, ListEntry},
        code_source,
    },
};

/// How long the loader's list is tried again.
const RETRIES: Duration = Duration::from_millis(100);

pub(super) fn serve(program: &Program, config: &Config, requests: mpsc::Receiver<CodeRequest>) {
    let (target, mut list) = (program.wait().map(Arc::as_ref), CodeList::default());
    let last_unload_ns =
        || config.targets.as_ref().map_or(0, |it| it.last_unload_ns(program.number));
    for request in requests {
        let wants_hash = config.tuning().hashes_code;
        let loader =
            |target| Loader::of(target, program.loader_state.load(Ordering::Relaxed), wants_hash);
        let answer = match request {
            CodeRequest::Load { time_ns, base, uri, copy } => {
                let loaded =
                    target.and_then(|it| code_source::read(it, base, Some(&uri), wants_hash));
                let image = loaded
                    .filter(|_| last_unload_ns() < time_ns)
                    .or_else(|| code::read_file(&copy, wants_hash));
                let image = image.or_else(|| {
                    // A process that has gone most likely shared our root.
                    let root = target.and_then(|target| Root::open(&target.path("root")).ok());
                    let (root, uri) =
                        (root.or_else(|| Root::open("/".as_ref()).ok())?, uri.clone());
                    let read = move || code_source::read_unloaded(&root, &uri, time_ns, wants_hash);
                    read_with_timeout(Source::Process(program.pid), read).ok()?
                });
                let object = image.map(|image| CodeObject { base, uri: Some(uri), image });
                reported(object, base, time_ns, last_unload_ns())
            }
            CodeRequest::Others(known) => {
                let listing = retry(target, |target| loader(target).others(&known));
                let last_unload_ns = last_unload_ns();
                CodeAnswer::List(listing.map(|it| Listing { last_unload_ns, ..it }))
            }
            CodeRequest::Changes(request) => {
                CodeAnswer::List(retry(target, |target| list.changes(&loader(target), request)))
            }
            CodeRequest::Demangle(kernel) => CodeAnswer::Demangled(demangled(&kernel)),
        };
        (config.send)(program.number, Event::Code(answer));
    }
}

/// The answer for a load that the probe reported. Until the last unload, another object may have
/// been at its base.
pub fn reported(object: Option<CodeObject>, base: u64, time_ns: u64, unload_ns: u64) -> CodeAnswer {
    let (window, since_ns) = (Span::at(time_ns), unload_ns.min(time_ns));
    let load = object.map(|object| Change::Load { object, window, since_ns });
    CodeAnswer::Load(load.unwrap_or(Change::Doubt(base)))
}

/// Reads the loader's list, which makes no sense while objects are being removed from it.
pub fn retry<'a>(
    target: Option<&'a Target>,
    mut read: impl FnMut(&'a Target) -> Option<Listing>,
) -> Option<Listing> {
    let (target, began) = (target?, Instant::now());
    loop {
        let listing = read(target);
        if listing.is_some() || began.elapsed() > RETRIES || target.has_lost_memory() {
            return listing;
        }
        thread::sleep(Duration::from_millis(1));
    }
}

pub fn demangled(kernel: &Kernel) -> Arc<Kernel> {
    Arc::new(Kernel { kernel: hsatrace_formats::names::demangle(&kernel.symbol), ..kernel.clone() })
}

/// ROCr's loader in a process, and the means to read what it lists.
pub struct Loader<'a, M> {
    pub memory: &'a M,
    /// The address of `_amdgpu_r_debug`.
    pub state: u64,
    pub read: Box<dyn Fn(ListEntry) -> Option<CodeObject> + 'a>,
    pub now_ns: &'a dyn Fn() -> u64,
}

impl<'a> Loader<'a, Target> {
    pub fn of(target: &'a Target, state: u64, wants_hash: bool) -> Self {
        let read = move |entry: ListEntry| {
            let uri = entry.uri(target);
            let image = code_source::read(target, entry.base, uri.as_deref(), wants_hash)?;
            Some(CodeObject { base: entry.base, uri, image })
        };
        Self { memory: target, state, read: Box::new(read), now_ns: &now_ns }
    }
}

impl<M: Memory> Loader<'_, M> {
    /// `None` also if the object was unloaded while it was read.
    fn object(&self, entry: ListEntry) -> Option<CodeObject> {
        (self.read)(entry).filter(|_| entry.is_listed(self.memory))
    }

    /// The objects that are at none of the `known` bases, and the bases that have no object.
    pub fn others(&self, known: &FxHashSet<u64>) -> Option<Listing> {
        let (start_ns, entries) = ((self.now_ns)(), code::list(self.memory, self.state, None)?);
        let present = entries.iter().map(|entry| entry.base).collect();
        let unknown = entries.into_iter().filter(|entry| !known.contains(&entry.base));
        let listed = |entry| Some(Listed { object: self.object(entry)?, is_new: true });
        let objects = unknown.filter_map(listed).collect();
        let unloaded = known.difference(&present).map(|&base| Unloaded { base, present_ns: 0 });
        let span = Span { start_ns, end_ns: (self.now_ns)() };
        Some(Listing { span, objects, unloaded: unloaded.collect(), ..Listing::default() })
    }
}

struct Known {
    entry: ListEntry,
    /// `None` if it could not be read.
    fingerprint: Option<u64>,
    /// When it was last read. Its entry proves nothing, since another object can have the same.
    present_ns: u64,
}

/// The loader's list as it was last read. A load appends to that list, so only its end is read again.
#[derive(Default)]
pub struct CodeList {
    /// By a place that rises with each entry.
    known: BTreeMap<u64, Known>,
    /// By base.
    places: FxHashMap<u64, u64>,
    last_place: u64,
    /// Entries that have been added since the whole list was read.
    added: usize,
}

impl CodeList {
    pub fn changes(
        &mut self,
        loader: &Loader<impl Memory>,
        request: ListRequest,
    ) -> Option<Listing> {
        if request.extent == Extent::Afresh {
            *self = Self::default();
        }
        let mut listing = Listing { span: Span::at((loader.now_ns)()), ..Listing::default() };
        // Only the whole list shows every unload. It is read so seldom that a load's share does not grow.
        let is_whole = request.extent != Extent::Tail || self.added > 64.max(self.known.len() / 2);
        let tail = (!is_whole).then(|| self.tail(loader, request.newest as usize)).flatten();
        let (from, entries) = match tail {
            Some(tail) => tail,
            None => (0, code::list(loader.memory, loader.state, None)?),
        };
        let mut old: FxHashMap<_, _> =
            self.known.split_off(&from).into_values().map(|it| (it.entry.base, it)).collect();
        let mut gone = Vec::new();
        old.keys().for_each(|base| _ = self.places.remove(base));
        self.last_place += entries.len() as u64;
        // The newest first, since it may not stay long.
        for (&entry, later) in entries.iter().rev().zip(0..) {
            let before = old
                .remove(&entry.base)
                .or_else(|| self.known.remove(self.places.get(&entry.base)?));
            let same = before.as_ref().filter(|it| it.entry == entry).map(|it| it.fingerprint);
            let (mut fingerprint, mut present_ns) =
                (same.flatten(), before.as_ref().map_or(0, |it| it.present_ns));
            if same.is_none() || later < request.newest {
                let object = loader.object(entry);
                fingerprint = object.as_ref().map(|object| object.image.fingerprint);
                present_ns = listing.span.start_ns;
                let is_new = same != Some(fingerprint);
                gone.extend(before.filter(|_| is_new));
                listing.objects.extend(object.map(|object| Listed { object, is_new }));
            }
            self.known.insert(self.last_place - later, Known { entry, fingerprint, present_ns });
            self.places.insert(entry.base, self.last_place - later);
            self.added += usize::from(same.is_none());
        }
        let unloaded = |it: Known| Unloaded { base: it.entry.base, present_ns: it.present_ns };
        listing.unloaded.extend(gone.into_iter().chain(old.into_values()).map(unloaded));
        if from == 0 {
            (self.added, listing.is_all_read) = (0, listing.objects.len() == entries.len());
        }
        listing.span.end_ns = (loader.now_ns)();
        Some(listing)
    }

    /// The list from an entry that is older than its `newest`, with that entry's place.
    fn tail(&self, loader: &Loader<impl Memory>, newest: usize) -> Option<(u64, Vec<ListEntry>)> {
        let mut skipped = 0;
        loop {
            let (&place, Known { entry, .. }) = self.known.iter().nth_back(skipped)?;
            let rest = || code::list(loader.memory, loader.state, Some(*entry));
            let entries = entry.is_listed(loader.memory).then(rest).flatten();
            // A new object can have the very entry of an old one, and is then among the newest.
            if let Some(entries) = entries.filter(|it| it.len() > newest && it[0] == *entry) {
                let walked: FxHashSet<_> = entries.iter().collect();
                let is_passed =
                    |it: &Known| !walked.contains(&it.entry) && it.entry.is_listed(loader.memory);
                if !self.known.range(place..).any(|(_, it)| is_passed(it)) {
                    return Some((place, entries));
                }
            }
            skipped = 2 * skipped + 1;
        }
    }
}
