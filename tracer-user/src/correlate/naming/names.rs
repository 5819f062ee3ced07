//! Which kernel an address meant at a given time. Addresses are reused after an unload, and
//! packets are named some time after they were sent, so changes wait here until their time comes.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use hsatrace_trace::{Address, Kernel, Owner, Record};
use rustc_hash::{FxHashMap, FxHashSet};

use super::registers;
use crate::{
    correlate::{Gpu, Span},
    process::code::{CodeObject, KernelSymbol},
};

const MAX_MISSES: usize = 4096;

#[derive(Debug)]
pub enum Change {
    /// The object replaces whatever it overlaps, at some time in `window`. Before `since_ns`, an
    /// object that was never seen may have been at its address.
    Load { object: CodeObject, window: Span, since_ns: u64 },
    /// Before `since_ns`, an object that was never seen may have been in the place of this one.
    Since { base: u64, since_ns: u64 },
    /// The object at this base is gone.
    Unload(u64),
    /// Something may have replaced any object that reaches above this address.
    Doubt(u64),
}

struct Loaded {
    object: CodeObject,
    since_ns: u64,
    /// Set once its record has been emitted.
    id: Option<u32>,
}

#[derive(Default)]
pub struct Names {
    owner: Owner,
    changes: VecDeque<(u64, Change)>,
    loaded: BTreeMap<u64, Loaded>,
    /// By address: the kernels that have been launched, with their objects' `since_ns`.
    launched: FxHashMap<u64, (Arc<Kernel>, u64)>,
    /// Addresses that the loader's list does not cover, such as those of ROCr's own copy kernels.
    misses: FxHashSet<u64>,
    /// When the loader's list was last read. A packet from before then needs no new reading.
    pub listed_ns: u64,
    /// When an object last went. A new one may have taken its place.
    vacated_ns: u64,
    objects_named: u32,
    kernels_named: u32,
    built_in: Option<Arc<Kernel>>,
}

impl Names {
    pub fn new(owner: Owner) -> Self {
        Self { owner, ..Self::default() }
    }

    /// Makes a change for packets that are seen from `time_ns` on.
    pub fn schedule(&mut self, time_ns: u64, change: Change) {
        let place = self.changes.partition_point(|(earlier, _)| *earlier <= time_ns);
        self.changes.insert(place, (time_ns, change));
    }

    /// Applies the changes that are due.
    #[inline]
    pub fn advance(&mut self, now_ns: u64, out: &mut Vec<Record>) {
        while self.changes.front().is_some_and(|(time_ns, _)| *time_ns <= now_ns)
            && self.apply_next(now_ns, out).is_some()
        {}
    }

    #[cold]
    fn apply_next(&mut self, now_ns: u64, out: &mut Vec<Record>) -> Option<()> {
        if let (_, Change::Load { object, window, .. }) = self.changes.front()?
            && now_ns < window.start_ns
            && !self.overlapping(object.base, object.end()).is_empty()
        {
            return None;
        }
        match self.changes.pop_front()? {
            (_, Change::Load { object, window, since_ns }) => {
                self.load(Loaded { object, since_ns, id: None }, window.end_ns, out)
            }
            (_, Change::Since { base, since_ns }) => self.trust_from(base, since_ns),
            (time_ns, Change::Unload(base)) => self.remove(vec![base], time_ns, out),
            (time_ns, Change::Doubt(address)) => {
                (self.misses, self.listed_ns) = Default::default();
                self.remove(self.overlapping(address, u64::MAX), time_ns, out)
            }
        }
        Some(())
    }

    /// The bases of the objects that reach into these addresses.
    fn overlapping(&self, start: u64, end: u64) -> Vec<u64> {
        let below = self.loaded.range(..end.max(start.saturating_add(1))).rev();
        let reaching = below.take_while(|(base, it)| it.object.end() > start || **base >= start);
        reaching.map(|(&base, _)| base).collect()
    }

    fn load(&mut self, mut new: Loaded, replaced_ns: u64, out: &mut Vec<Record>) {
        let CodeObject { base, uri, image } = &new.object;
        if let Some(same) = self.loaded.get(base)
            && (same.object.image.fingerprint, &same.object.uri) == (image.fingerprint, uri)
        {
            return self.trust_from(*base, new.since_ns);
        }
        self.remove(self.overlapping(*base, new.object.end()), replaced_ns, out);
        new.since_ns = new.since_ns.max(self.vacated_ns);
        self.loaded.insert(*base, new);
    }

    fn trust_from(&mut self, base: u64, since_ns: u64) {
        let Some(loaded) = self.loaded.get_mut(&base) else { return };
        loaded.since_ns = loaded.since_ns.max(since_ns);
        for address in loaded.addresses() {
            self.launched.entry(address).and_modify(|kernel| kernel.1 = loaded.since_ns);
        }
    }

    fn remove(&mut self, bases: Vec<u64>, time_ns: u64, out: &mut Vec<Record>) {
        for mut gone in bases.iter().rev().filter_map(|base| self.loaded.remove(base)) {
            self.vacated_ns = self.vacated_ns.max(time_ns);
            gone.addresses().for_each(|address| _ = self.launched.remove(&address));
            gone.emit(self.owner, Gpu::default(), &mut self.objects_named, out);
        }
    }

    /// Where the objects are.
    pub fn bases(&self) -> impl ExactSizeIterator<Item = u64> {
        self.loaded.keys().copied()
    }

    /// Whether the loader's list must be read for an address that a packet had at `time_ns`.
    pub fn needs_list(&mut self, address: u64, time_ns: u64) -> bool {
        if !self.overlapping(address, address).is_empty() || self.misses.contains(&address) {
            return false;
        }
        if self.misses.len() == MAX_MISSES {
            self.misses.clear();
        }
        time_ns > self.listed_ns || !self.misses.insert(address)
    }

    /// An object may have been loaded at an address that was a miss.
    pub fn forget_misses(&mut self) {
        self.misses.clear();
    }

    /// The kernel at `address`, if it has been launched before, and is certain for a packet that
    /// was sent at any time from `sent_after_ns`.
    #[inline]
    pub fn launched(&self, address: u64, sent_after_ns: u64) -> Option<&Arc<Kernel>> {
        self.launched.get(&address).filter(|it| it.1 <= sent_after_ns).map(|it| &it.0)
    }

    /// The same for a kernel's first launch. Its name is its symbol, and its record is not emitted.
    pub fn first_launch(
        &mut self,
        address: u64,
        sent_after_ns: u64,
        gpu: Gpu,
        out: &mut Vec<Record>,
    ) -> Option<Arc<Kernel>> {
        let (base, loaded) = self.loaded.range_mut(..=address).next_back()?;
        let kernels = &loaded.object.image.kernels;
        let index = kernels.binary_search_by_key(&(address - base), |kernel| kernel.offset).ok()?;
        (loaded.since_ns <= sent_after_ns).then_some(())?;
        let code_object = Some(loaded.emit(self.owner, gpu, &mut self.objects_named, out));
        let KernelSymbol { symbol, descriptor, .. } = &loaded.object.image.kernels[index];
        self.kernels_named += 1;
        let mut kernel = Kernel {
            owner: self.owner,
            kernel_id: self.kernels_named,
            code_object,
            symbol: symbol.clone(),
            kernel: symbol.clone(),
            ..Kernel::default()
        };
        descriptor.inspect(|it| registers::describe(it, gpu.gfx_version, &mut kernel));
        let kernel = Arc::new(kernel);
        self.launched.insert(address, (kernel.clone(), loaded.since_ns));
        Some(kernel)
    }

    /// What stands for ROCr's own kernels, unless `address` is in a code object.
    pub fn built_in(&mut self, address: u64, out: &mut Vec<Record>) -> Option<Arc<Kernel>> {
        self.overlapping(address, address).is_empty().then_some(())?;
        let kernel = self.built_in.get_or_insert_with(|| {
            self.kernels_named += 1;
            let (owner, kernel_id) = (self.owner, self.kernels_named);
            let (symbol, kernel) = (Kernel::BUILT_IN.into(), Kernel::BUILT_IN.into());
            let kernel = Arc::new(Kernel { owner, kernel_id, symbol, kernel, ..Kernel::default() });
            out.push(Record::Kernel(kernel.clone()));
            kernel
        });
        Some(kernel.clone())
    }

    /// Replaces a launched kernel by its demangled self, unless it has been unloaded.
    pub fn rename(&mut self, address: u64, kernel: &Arc<Kernel>) {
        let same = self.launched.get_mut(&address).filter(|it| it.0.kernel_id == kernel.kernel_id);
        same.into_iter().for_each(|it| it.0 = kernel.clone());
    }

    /// Emits the records of the objects that nothing was launched from.
    pub fn finish(&mut self, out: &mut Vec<Record>) {
        self.schedule(u64::MAX, Change::Doubt(0));
        self.advance(u64::MAX, out);
    }
}

impl Loaded {
    fn addresses(&self) -> impl Iterator<Item = u64> {
        self.object.image.kernels.iter().map(|kernel| self.object.base.wrapping_add(kernel.offset))
    }

    /// Nothing outside the runtime says which GPU an object is for, but its first launch does.
    fn emit(&mut self, owner: Owner, gpu: Gpu, named: &mut u32, out: &mut Vec<Record>) -> u32 {
        *self.id.get_or_insert_with(|| {
            *named += 1;
            out.push(Record::CodeObject(hsatrace_trace::CodeObject {
                owner,
                code_object: *named,
                gpu_id: gpu.id,
                uri: self.object.uri.clone(),
                address: Some(Address(self.object.base)),
                bytes: Some(self.object.image.bytes),
                hash: self.object.image.hash.clone(),
            }));
            *named
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::code::CodeImage;

    fn load(names: &mut Names, time_ns: u64, base: u64, symbol: &str) {
        let kernels = vec![KernelSymbol { offset: 64, symbol: symbol.into(), descriptor: None }];
        let image =
            CodeImage { bytes: 4096, fingerprint: symbol.len() as u64, kernels, hash: None };
        let (object, window) = (CodeObject { base, image, uri: None }, Span::at(time_ns));
        names.schedule(time_ns, Change::Load { object, window, since_ns: 0 });
    }

    fn name(names: &mut Names, address: u64, sent_after_ns: u64, seen_ns: u64) -> Option<String> {
        names.advance(seen_ns, &mut Vec::new());
        let known = names.launched(address, sent_after_ns).cloned();
        let first = || names.first_launch(address, sent_after_ns, Gpu::default(), &mut Vec::new());
        Some(known.or_else(first)?.symbol.clone())
    }

    #[test]
    fn a_reused_address_has_the_name_that_held_then_or_none() {
        let mut names = Names::default();
        load(&mut names, 200, 4096, "second");
        load(&mut names, 100, 4096, "first");
        assert_eq!(name(&mut names, 4160, 150, 150).as_deref(), Some("first"));
        assert_eq!(name(&mut names, 4160, 190, 210), None);
        assert_eq!(name(&mut names, 4160, 210, 210).as_deref(), Some("second"));
        assert_eq!(name(&mut names, 4160, 190, 220), None);
    }

    #[test]
    fn a_load_that_could_not_be_read_leaves_only_the_objects_below_it() {
        let mut names = Names::default();
        load(&mut names, 1, 4096, "low");
        load(&mut names, 1, 65536, "high");
        names.schedule(2, Change::Doubt(8192));
        assert_eq!(name(&mut names, 4160, 3, 3).as_deref(), Some("low"));
        assert_eq!(name(&mut names, 65600, 3, 3), None);
    }
}
