//! What is learned from a library's file, once for all the ranks that map it.

use std::{
    collections::BTreeMap,
    fs::File,
    os::unix::fs::MetadataExt,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;

use crate::{probe::read_sparsely, sites::Library};

type Slot<T> = Arc<OnceLock<Option<Arc<T>>>>;

/// By device and inode.
pub struct PerFile<T>(Mutex<BTreeMap<(u64, u64), Slot<T>>>);

impl<T> Default for PerFile<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> PerFile<T> {
    pub fn get(&self, file: &File, learn: impl FnOnce(&Library) -> Option<T>) -> Option<Arc<T>> {
        let about = file.metadata().ok()?;
        let slot = self.0.lock().entry((about.dev(), about.ino())).or_default().clone();
        let learn = || learn(&Library::parse(&read_sparsely(file).ok()?).ok()?).map(Arc::new);
        slot.get_or_init(learn).clone()
    }
}
