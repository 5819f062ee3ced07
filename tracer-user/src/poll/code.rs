//! Keeps a process's kernel names current, reading each loaded image as seldom as it can.
//!
//! With a probe on the loader, each load is reported. Without one, the loader's list can look the
//! same after an object has been replaced, but each load also sends a PM4 packet. A load appends to
//! the list, so after N such packets only the last N objects need to be read again.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    correlate::{Change, CodeImage, CodeObject, Names},
    host::{
        Root,
        clock::now_ns,
        timeout::{Source, read_with_timeout},
    },
    process::{
        Target,
        code::{self, ListEntry},
        code_source,
    },
};

const MAX_MISSES: usize = 4096;
/// How long a load may take from its PM4 packet to its place in the list.
const LOADING_NS: u64 = 1_000_000_000;

#[derive(Default)]
pub struct Code {
    /// The address of `_amdgpu_r_debug`.
    pub loader_state: Option<u64>,
    pub wants_hashes: bool,
    /// With a probe on the loader: gives the time at which the process last began an unload.
    pub last_unload_ns: Option<Box<dyn Fn() -> u64 + Send>>,
    /// Without one: the list as it was last read, with each image's fingerprint.
    known: FxHashMap<ListEntry, u64>,
    /// When a PM4 packet was seen whose object has not appeared yet.
    loading_ns: Option<u64>,
    /// Until then, an object that was never seen may have been at any free address.
    unseen_until_ns: u64,
    /// Addresses that were looked for in vain, such as those of ROCr's own copy kernels.
    misses: FxHashSet<u64>,
    pruned_ns: u64,
}

impl Code {
    /// Starts or stops relying on the loader's probe.
    pub fn set_hook(&mut self, last_unload_ns: Option<Box<dyn Fn() -> u64 + Send>>) {
        self.last_unload_ns = last_unload_ns;
        self.known.clear();
        self.loading_ns = None;
    }

    /// How many objects were loaded at the last look, without the loader's probe.
    pub fn objects(&self) -> usize {
        self.known.len()
    }

    pub fn is_hooked(&self) -> bool {
        self.last_unload_ns.is_some()
    }

    fn list(&self, target: &Target) -> Option<Vec<ListEntry>> {
        (0..3).find_map(|_| code::list(target, self.loader_state?))
    }

    /// Looks again if code has been loaded, or some of `kernels` are in no known object.
    /// `is_racing` says that the loads came while the last look was being made.
    pub fn check(
        &mut self,
        target: &Target,
        names: &mut Names,
        kernels: impl Iterator<Item = u64>,
        loads: usize,
        is_racing: bool,
        polled_ns: u64,
    ) {
        if loads > 0 || self.misses.len() > MAX_MISSES {
            self.misses.clear();
        }
        let missing: Vec<_> = kernels
            .filter(|kernel| !names.covers(*kernel) && !self.misses.contains(kernel))
            .collect();
        let has_looked = match self.is_hooked() {
            true => !missing.is_empty() && self.add_unknown(target, names),
            false => {
                (loads > 0 || !missing.is_empty())
                    && self.compare(target, names, loads, is_racing, polled_ns)
            }
        };
        // An object that is still being loaded may be about to take one of these addresses.
        if has_looked && self.loading_ns.is_none() {
            self.misses.extend(missing);
        }
    }

    /// Reads whatever is loaded and not yet known.
    pub fn read_all(&mut self, target: &Target, names: &mut Names) {
        self.misses.clear();
        if self.is_hooked() {
            self.add_unknown(target, names);
        } else {
            self.compare(target, names, 0, false, 0);
        }
    }

    fn add_unknown(&mut self, target: &Target, names: &mut Names) -> bool {
        let Some((list, last_unload_ns)) = self.list(target).zip(self.last_unload_ns.as_ref())
        else {
            return false;
        };
        let unknown = list.iter().filter(|entry| !names.covers(entry.base));
        let objects: Vec<_> =
            unknown.filter_map(|entry| read(target, entry, self.wants_hashes)).collect();
        // What is there now has been since the last unload, if it was there at all.
        let since_ns = last_unload_ns();
        objects.into_iter().for_each(|object| {
            names.schedule(since_ns, Change::Load(CodeObject { since_ns, ..object }))
        });
        true
    }

    fn compare(
        &mut self,
        target: &Target,
        names: &mut Names,
        loads: usize,
        is_racing: bool,
        polled_ns: u64,
    ) -> bool {
        let loads = loads
            + usize::from(self.loading_ns.is_some_and(|seen_ns| polled_ns < seen_ns + LOADING_NS));
        let read_suspects = |list: Vec<ListEntry>| {
            let is_suspect = |(place, entry): &(usize, &ListEntry)| {
                place + loads >= list.len() || !self.known.contains_key(entry)
            };
            let read: Vec<_> = list
                .iter()
                .enumerate()
                .filter(is_suspect)
                .map(|(_, entry)| (*entry, read(target, entry, self.wants_hashes)))
                .collect();
            (self.list(target)? == list).then_some((list, read))
        };
        let Some((list, suspects)) = (0..3).find_map(|_| read_suspects(self.list(target)?)) else {
            if loads > 0 {
                self.known.clear();
                (self.loading_ns, self.unseen_until_ns) = (Some(polled_ns), polled_ns);
                names.schedule(polled_ns, Change::Doubt(0));
            }
            return false;
        };

        let fingerprint = |object: &Option<CodeObject>| {
            object.as_ref().map_or(0, |object| object.image.fingerprint)
        };
        let is_new = |known: &FxHashMap<_, _>, entry: &ListEntry, object: &_| {
            known.get(entry) != Some(&fingerprint(object))
        };
        let news =
            suspects.iter().filter(|(entry, object)| is_new(&self.known, entry, object)).count();
        // More loads than new objects: one may have come and gone unseen, at any of these addresses.
        let is_unexplained = is_racing || loads > news;
        self.loading_ns =
            (loads > news).then(|| self.loading_ns.filter(|_| loads == 1).unwrap_or(polled_ns));
        if loads > news + 1 {
            self.unseen_until_ns = polled_ns;
        }
        let present: FxHashSet<_> = list.iter().map(|entry| entry.base).collect();
        for (gone, _) in self.known.extract_if(|entry, _| !list.contains(entry)) {
            // It can still name what this poll took, unless something else may have been there.
            if !present.contains(&gone.base) {
                names.schedule(polled_ns + u64::from(!is_unexplained), Change::Unload(gone.base));
            }
        }
        for (entry, object) in suspects {
            let is_new = is_new(&self.known, &entry, &object);
            let since_ns = match is_racing || is_unexplained && (is_new || loads > 1) {
                true => polled_ns,
                false if is_new => self.unseen_until_ns,
                false => 0,
            };
            self.known.insert(entry, fingerprint(&object));
            let change = object.map_or(Change::Unload(entry.base), |object| {
                Change::Load(CodeObject { since_ns, ..object })
            });
            names.schedule(polled_ns, change);
        }
        true
    }

    /// The loader's probe reported an object, with a copy of its file if that was small.
    pub fn loaded(
        &mut self,
        target: Option<&Target>,
        names: &mut Names,
        time_ns: u64,
        base: u64,
        uri: String,
        copy: &Vec<u8>,
    ) {
        self.misses.clear();
        let is_still_there =
            |_: &CodeImage| self.last_unload_ns.as_ref().is_some_and(|last| last() < time_ns);
        let wants_hash = self.wants_hashes;
        let from_file = || {
            // A process that has gone most likely shared our root.
            let root = target.and_then(|target| Root::open(&target.path("root")).ok());
            let (root, uri) = (root.or_else(|| Root::open("/".as_ref()).ok())?, uri.clone());
            let source = Source::Process(names.pid());
            read_with_timeout(source, move || {
                code_source::read_unloaded(&root, &uri, time_ns, wants_hash)
            })
            .ok()?
        };
        let loaded =
            target.and_then(|target| code_source::read(target, base, Some(&uri), wants_hash));
        let loaded = loaded.filter(is_still_there);
        let change = match loaded.or_else(|| code::read_file(copy, wants_hash)).or_else(from_file) {
            Some(image) => Change::Load(CodeObject { base, uri: Some(uri), image, since_ns: 0 }),
            None => Change::Doubt(base),
        };
        names.schedule(time_ns, change);
    }

    /// Forgets the objects that have been unloaded, so that a program that compiles kernels all day
    /// costs no more as it goes.
    pub fn prune(&mut self, target: &Target, names: &mut Names) {
        let time_ns = now_ns();
        if self.last_unload_ns.as_ref().is_some_and(|last| last() >= self.pruned_ns.max(1))
            && let Some(list) = self.list(target)
        {
            let present: FxHashSet<_> = list.iter().map(|entry| entry.base).collect();
            let gone: Vec<_> = names.bases().filter(|base| !present.contains(base)).collect();
            gone.into_iter().for_each(|base| names.schedule(time_ns, Change::Unload(base)));
            self.pruned_ns = time_ns;
        }
    }
}

fn read(target: &Target, entry: &ListEntry, wants_hash: bool) -> Option<CodeObject> {
    let uri = entry.uri(target);
    let image = code_source::read(target, entry.base, uri.as_deref(), wants_hash)?;
    Some(CodeObject { base: entry.base, uri, image, since_ns: 0 })
}
