//! Which kernel an address meant at a given time. Addresses are reused after an unload, and
//! packets are named some time after they were sent, so changes wait here until their time comes.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use hsatrace_trace::{Address, Kernel, Owner, Record};
use rustc_hash::FxHashMap;

use super::registers::{self, Descriptor};

/// A kernel of a [`CodeImage`].
#[derive(Clone, Debug, Hash)]
pub struct KernelSymbol {
    /// Of its descriptor, from the image's base.
    pub offset: u64,
    pub symbol: String,
    pub descriptor: Option<Descriptor>,
}

/// What was read of a code object.
#[derive(Clone, Debug, Default)]
pub struct CodeImage {
    pub bytes: u64,
    /// In order of offset.
    pub kernels: Vec<KernelSymbol>,
    /// Equal for images that would give every address the same name.
    pub fingerprint: u64,
    pub hash: Option<String>,
}

/// A code object where it is loaded.
#[derive(Clone, Debug, Default)]
pub struct CodeObject {
    pub base: u64,
    pub uri: Option<String>,
    pub image: CodeImage,
    /// Before this, something else may have been there.
    pub since_ns: u64,
}

#[derive(Debug)]
pub enum Change {
    /// It replaces whatever it overlaps.
    Load(CodeObject),
    /// The object at this base is gone.
    Unload(u64),
    /// Something may have replaced any object that reaches above this address.
    Doubt(u64),
}

struct Loaded {
    object: CodeObject,
    /// Given once its record has been.
    id: Option<u32>,
}

#[derive(Default)]
pub struct Names {
    owner: Owner,
    changes: VecDeque<(u64, Change)>,
    loaded: BTreeMap<u64, Loaded>,
    /// The kernels that have been launched, with their objects' `since_ns`.
    launched: FxHashMap<u64, (Arc<Kernel>, u64)>,
    /// When an object last went. A new one may have taken its place.
    vacated_ns: u64,
    objects_named: u32,
    kernels_named: u32,
}

impl Names {
    pub fn new(owner: Owner) -> Self {
        Self { owner, ..Self::default() }
    }

    pub fn pid(&self) -> u32 {
        self.owner.pid
    }

    /// Makes a change for packets that are seen from `time_ns` on.
    pub fn schedule(&mut self, time_ns: u64, change: Change) {
        let place = self.changes.partition_point(|(earlier, _)| *earlier <= time_ns);
        self.changes.insert(place, (time_ns, change));
    }

    /// Applies the changes that are due.
    #[inline]
    pub fn advance(&mut self, now_ns: u64, out: &mut Vec<Record>) {
        while let Some((time_ns, change)) =
            self.changes.pop_front_if(|(time_ns, _)| *time_ns <= now_ns)
        {
            match change {
                Change::Load(object) => self.load(object, time_ns, out),
                Change::Unload(base) => self.remove(time_ns, out, |object| object.base == base),
                Change::Doubt(address) => {
                    self.remove(time_ns, out, |object| end_of(object) > address)
                }
            }
        }
    }

    fn load(&mut self, mut object: CodeObject, time_ns: u64, out: &mut Vec<Record>) {
        if let Some(Loaded { object: same, .. }) = self.loaded.get_mut(&object.base)
            && same.image.fingerprint == object.image.fingerprint
            && same.uri == object.uri
        {
            if object.since_ns > same.since_ns {
                same.since_ns = object.since_ns;
                self.launched.clear();
            }
            return;
        }
        self.remove(time_ns, out, |old| old.base < end_of(&object) && object.base < end_of(old));
        object.since_ns = object.since_ns.max(self.vacated_ns);
        self.loaded.insert(object.base, Loaded { object, id: None });
    }

    fn remove(&mut self, time_ns: u64, out: &mut Vec<Record>, goes: impl Fn(&CodeObject) -> bool) {
        let gone: Vec<_> = self.loaded.extract_if(.., |_, loaded| goes(&loaded.object)).collect();
        for (base, mut loaded) in gone {
            self.vacated_ns = self.vacated_ns.max(time_ns);
            self.launched.retain(|address, _| !(base..end_of(&loaded.object)).contains(address));
            loaded.announce(self.owner, None, &mut self.objects_named, out);
        }
    }

    /// Where the objects are.
    pub fn bases(&self) -> impl Iterator<Item = u64> {
        self.loaded.keys().copied()
    }

    /// Whether some object is known to hold this address.
    pub fn covers(&self, address: u64) -> bool {
        self.launched.contains_key(&address)
            || self
                .loaded
                .range(..=address)
                .next_back()
                .is_some_and(|(_, loaded)| address < end_of(&loaded.object))
    }

    /// The kernel at `address`, if that is certain for a packet sent at any time from `sent_after_ns`.
    /// `gpu` is the id and `gfx_target_version` of the GPU that runs it.
    #[inline]
    pub fn kernel(
        &mut self,
        address: u64,
        sent_after_ns: u64,
        gpu: (Option<u32>, Option<u64>),
        out: &mut Vec<Record>,
    ) -> Option<Arc<Kernel>> {
        if let Some((kernel, since_ns)) = self.launched.get(&address) {
            return (*since_ns <= sent_after_ns).then(|| kernel.clone());
        }
        self.first_launch(address, sent_after_ns, gpu, out)
    }

    #[cold]
    fn first_launch(
        &mut self,
        address: u64,
        sent_after_ns: u64,
        gpu: (Option<u32>, Option<u64>),
        out: &mut Vec<Record>,
    ) -> Option<Arc<Kernel>> {
        let (base, loaded) = self.loaded.range_mut(..=address).next_back()?;
        let kernels = &loaded.object.image.kernels;
        let index = kernels.binary_search_by_key(&(address - base), |kernel| kernel.offset).ok()?;
        if loaded.object.since_ns > sent_after_ns {
            return None;
        }
        let code_object = Some(loaded.announce(self.owner, gpu.0, &mut self.objects_named, out));
        let KernelSymbol { symbol, descriptor, .. } = &loaded.object.image.kernels[index];
        self.kernels_named += 1;
        let mut kernel = Kernel {
            owner: self.owner,
            kernel_id: self.kernels_named,
            code_object,
            symbol: symbol.clone(),
            kernel: hsatrace_formats::names::demangle(symbol),
            ..Kernel::default()
        };
        if let Some(descriptor) = descriptor {
            registers::describe(descriptor, gpu.1, &mut kernel);
        }
        let kernel = Arc::new(kernel);
        out.push(Record::Kernel(kernel.clone()));
        self.launched.insert(address, (kernel.clone(), loaded.object.since_ns));
        Some(kernel)
    }

    /// Gives the records of the objects that nothing was launched from.
    pub fn finish(&mut self, out: &mut Vec<Record>) {
        self.advance(u64::MAX, out);
        self.remove(0, out, |_| true);
    }
}

fn end_of(object: &CodeObject) -> u64 {
    object.base.saturating_add(object.image.bytes)
}

impl Loaded {
    /// Nothing outside the runtime says which GPU an object is for, but its first launch does.
    fn announce(
        &mut self,
        owner: Owner,
        gpu_id: Option<u32>,
        named: &mut u32,
        out: &mut Vec<Record>,
    ) -> u32 {
        *self.id.get_or_insert_with(|| {
            *named += 1;
            out.push(Record::CodeObject(hsatrace_trace::CodeObject {
                owner,
                code_object: *named,
                gpu_id,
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

    fn load(base: u64, symbol: &str) -> Change {
        let kernels = vec![KernelSymbol { offset: 64, symbol: symbol.into(), descriptor: None }];
        let image =
            CodeImage { bytes: 4096, fingerprint: symbol.len() as u64, kernels, hash: None };
        Change::Load(CodeObject { base, image, ..CodeObject::default() })
    }

    fn name(names: &mut Names, address: u64, sent_after_ns: u64, seen_ns: u64) -> Option<String> {
        names.advance(seen_ns, &mut Vec::new());
        Some(names.kernel(address, sent_after_ns, (None, None), &mut Vec::new())?.symbol.clone())
    }

    #[test]
    fn a_reused_address_has_the_name_that_held_then_or_none() {
        let mut names = Names::default();
        names.schedule(200, load(4096, "second"));
        names.schedule(100, load(4096, "first"));
        assert_eq!(name(&mut names, 4160, 150, 150).as_deref(), Some("first"));
        assert_eq!(name(&mut names, 4160, 190, 210), None);
        assert_eq!(name(&mut names, 4160, 210, 210).as_deref(), Some("second"));
        assert_eq!(name(&mut names, 4160, 190, 220), None);
    }

    #[test]
    fn a_load_that_could_not_be_read_leaves_only_the_objects_below_it() {
        let mut names = Names::default();
        names.schedule(1, load(4096, "low"));
        names.schedule(1, load(65536, "high"));
        names.schedule(2, Change::Doubt(8192));
        assert_eq!(name(&mut names, 4160, 3, 3).as_deref(), Some("low"));
        assert_eq!(name(&mut names, 65600, 3, 3), None);
    }
}
