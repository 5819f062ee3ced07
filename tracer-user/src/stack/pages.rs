//! A process's memory through a cache of pages, for one look at one thread or a short time.

use std::cell::RefCell;

use rustc_hash::FxHashMap;

use super::module::Loaded;
use crate::process::{Memory, Target};

const PAGE: usize = 4096;
/// A full cache is emptied. Each frame of a deep stack may have its code object on another page.
const MAX_PAGES: usize = 2048;

/// It reads only pages that are present or swapped out, so never a GPU's memory. Reading one that
/// is swapped out brings it back in.
pub struct Pages<'a> {
    target: &'a Target,
    /// A page of this file that the process has not touched is read from the file. Python has
    /// names and line tables there.
    file: Option<Loaded>,
    pages: RefCell<Cache>,
    /// Those from before [`Self::renew`], in case the process ends before they are read again.
    older: Cache,
}

type Cache = FxHashMap<u64, Option<Vec<u8>>>;

impl<'a> Pages<'a> {
    pub fn of(target: &'a Target) -> Self {
        Self::new(target, None)
    }

    pub(super) fn new(target: &'a Target, file: Option<Loaded>) -> Self {
        Self {
            target,
            file: file.filter(Loaded::is_file),
            pages: RefCell::default(),
            older: Cache::default(),
        }
    }

    pub fn renew(&mut self) {
        self.older = self.pages.take();
    }

    /// Reads a piece of one page from what is left of a process that has ended.
    fn read_remains(&self, address: u64, piece: &mut [u8]) -> Option<()> {
        self.target.dump.get().and_then(|dump| dump.read_into(address, piece)).or_else(|| {
            let within = address as usize % PAGE;
            let page = self.older.get(&(address - within as u64))?.as_ref()?;
            self.target
                .has_lost_memory()
                .then(|| piece.copy_from_slice(&page[within..][..piece.len()]))
        })
    }

    fn fetch(&self, page: u64) -> Option<Vec<u8>> {
        self.target.residence.has_page(page).then_some(())?;
        self.target.faulting().read_many(page, PAGE)
    }
}

impl Memory for &Pages<'_> {
    fn read_into(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        Pages::read_into(self, address, buffer)
    }
}

impl Memory for Pages<'_> {
    fn read_into(&self, mut address: u64, mut buffer: &mut [u8]) -> Option<()> {
        let mut pages = self.pages.borrow_mut();
        while !buffer.is_empty() {
            if pages.len() == MAX_PAGES {
                pages.clear();
            }
            let within = address as usize % PAGE;
            let (piece, rest) = buffer.split_at_mut(buffer.len().min(PAGE - within));
            match pages.entry(address - within as u64).or_insert_with_key(|&at| self.fetch(at)) {
                Some(page) => piece.copy_from_slice(&page[within..][..piece.len()]),
                None => self
                    .read_remains(address, piece)
                    .or_else(|| self.file.as_ref()?.read_into(address, piece))?,
            }
            (address, buffer) = (address.checked_add(piece.len() as u64)?, rest);
        }
        Some(())
    }
}
