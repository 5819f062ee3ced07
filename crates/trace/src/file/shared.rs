//! The functions, kernels and strings that a chunk carries for its rows to refer to.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    chunk::{COMMON, MAX_JSON_BYTES},
    column::{Column, Columns, Cursor},
};
use crate::{Function, Kernel};

const FUNCTIONS: u8 = 2;
const KERNELS: u8 = 3;
const STRINGS: u8 = 4;

/// The most entries in each of a chunk's three lists.
const MAX_ENTRIES: usize = 1 << 18;
/// What an entry is taken to cost beyond its bytes, so that many small ones also fill a chunk.
const ENTRY_BYTES: usize = 32;
/// How much a reader remembers of earlier chunks' functions, and of their kernels.
const CACHE_BYTES: usize = 16 << 20;

/// Values told apart by address, which is far quicker than by their long names.
pub struct ByAddress<T> {
    /// Holding each value keeps its address from being reused.
    places: FxHashMap<usize, (u32, Arc<T>)>,
    entries: Column,
}

impl<T> Default for ByAddress<T> {
    fn default() -> Self {
        Self { places: FxHashMap::default(), entries: Column::default() }
    }
}

impl<T: Serialize> ByAddress<T> {
    #[inline(always)]
    pub fn place(&mut self, value: &Arc<T>) -> u32 {
        let known = self.places.get(&Arc::as_ptr(value).addr());
        known.map(|known| known.0).unwrap_or_else(|| self.define(value))
    }

    #[cold]
    fn define(&mut self, value: &Arc<T>) -> u32 {
        let place = self.places.len() as u32;
        self.places.insert(Arc::as_ptr(value).addr(), (place, value.clone()));
        self.entries.blob(&serde_json::to_vec(value).expect("records have only string keys"));
        place
    }
}

#[derive(Default)]
pub struct SharedWriter {
    pub functions: ByAddress<Function>,
    pub kernels: ByAddress<Kernel>,
    string_places: FxHashMap<Arc<String>, u32>,
    strings: Column,
}

impl SharedWriter {
    pub fn string(&mut self, text: &Arc<String>) -> u32 {
        if let Some(&place) = self.string_places.get(text) {
            return place;
        }
        let place = self.string_places.len() as u32;
        self.string_places.insert(text.clone(), place);
        self.strings.blob(text.as_bytes());
        place
    }

    pub fn bytes(&self) -> usize {
        let strings = self.strings.0.len() + self.string_places.len() * ENTRY_BYTES;
        self.functions.entries.0.len() + self.kernels.entries.0.len() + strings
    }

    pub fn drain_into(&mut self, body: &mut Column) {
        self.functions.entries.drain_into(body, COMMON, FUNCTIONS);
        self.kernels.entries.drain_into(body, COMMON, KERNELS);
        self.strings.drain_into(body, COMMON, STRINGS);
        *self = Self::default();
    }
}

/// A chunk's list of values. Most were in the last chunk too, and are not parsed again.
#[derive(Default)]
pub struct Parsed<T> {
    list: Vec<Option<Arc<T>>>,
    cache: FxHashMap<Vec<u8>, Option<Arc<T>>>,
    cache_bytes: usize,
}

impl<T: DeserializeOwned> Parsed<T> {
    fn load(&mut self, mut column: Cursor) -> Option<()> {
        self.list.clear();
        while !column.is_empty() && self.list.len() < MAX_ENTRIES {
            let json = column.blob().filter(|json| json.len() <= MAX_JSON_BYTES)?;
            let value = self.cache.get(json).cloned().unwrap_or_else(|| self.parse(json));
            self.list.push(value);
        }
        Some(())
    }

    fn parse(&mut self, json: &[u8]) -> Option<Arc<T>> {
        if self.cache_bytes > CACHE_BYTES {
            self.cache.clear();
            self.cache_bytes = 0;
        }
        let value = serde_json::from_slice(json).ok();
        self.cache.insert(json.to_vec(), value.clone());
        self.cache_bytes += json.len() + ENTRY_BYTES;
        value
    }

    #[inline(always)]
    pub fn get(&self, place: u64) -> Option<&Arc<T>> {
        self.list.get(place as usize)?.as_ref()
    }
}

#[derive(Default)]
pub struct SharedReader {
    pub functions: Parsed<Function>,
    pub kernels: Parsed<Kernel>,
    strings: Vec<Arc<String>>,
}

impl SharedReader {
    pub fn load(&mut self, columns: &mut Columns) -> Option<()> {
        self.functions.load(columns.take(COMMON, FUNCTIONS))?;
        self.kernels.load(columns.take(COMMON, KERNELS))?;
        let mut strings = columns.take(COMMON, STRINGS);
        self.strings.clear();
        while !strings.is_empty() && self.strings.len() < MAX_ENTRIES {
            self.strings.push(Arc::new(String::from_utf8_lossy(strings.blob()?).into_owned()));
        }
        Some(())
    }

    pub fn string(&self, place: u64) -> Option<Arc<String>> {
        self.strings.get(place as usize).cloned()
    }
}
