//! JSON's lists, in bounded memory.

use std::{fmt, io, marker::PhantomData};

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, Error as _, SeqAccess, Visitor},
};

use crate::{
    error::{Result, refuse},
    spill::{Key, Pack, Sorted, Sorter},
};

/// The most that a list may take if it is held in memory. Lists of events and symbols are not.
const MAX_TABLE_BYTES: usize = 16 << 20;

/// Hands each item of a list to a function.
pub(super) struct Each<T, F>(F, PhantomData<T>);

impl<T, F: FnMut(T) -> Result<()>> Each<T, F> {
    pub fn new(take: F) -> Self {
        Self(take, PhantomData)
    }
}

impl<'de, T: Deserialize<'de>, F: FnMut(T) -> Result<()>> DeserializeSeed<'de> for Each<T, F> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_seq(self)
    }
}

impl<'de, T: Deserialize<'de>, F: FnMut(T) -> Result<()>> Visitor<'de> for Each<T, F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element()? {
            (self.0)(item).map_err(A::Error::custom)?;
        }
        Ok(())
    }
}

/// An item of a [`Short`] list.
pub(crate) trait Held {
    /// About how much memory it points to.
    fn heap_bytes(&self) -> usize;
}

impl Held for String {
    fn heap_bytes(&self) -> usize {
        self.len()
    }
}

impl<T: Held> Held for Short<T> {
    fn heap_bytes(&self) -> usize {
        self.0.iter().map(cost).sum()
    }
}

fn cost<T: Held>(item: &T) -> usize {
    size_of::<T>() + item.heap_bytes()
}

/// A list that takes at most [`MAX_TABLE_BYTES`].
pub(crate) struct Short<T>(pub Vec<T>);

impl<T> Default for Short<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de> + Held> Deserialize<'de> for Short<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let (mut items, mut bytes) = (Vec::new(), 0);
        from.deserialize_seq(Each::new(|item| {
            bytes += cost(&item);
            if bytes > MAX_TABLE_BYTES {
                refuse!("a table passes the limit of {} MiB", MAX_TABLE_BYTES >> 20);
            }
            items.push(item);
            Ok(())
        }))?;
        Ok(Self(items))
    }
}

/// An item of a [`Spilled`] list.
pub(crate) trait Item: Pack {
    /// Its place among the others, or `None` if it is of no use.
    fn order(&self) -> Option<Key> {
        Some(Key::default())
    }
}

/// A list of any length, which waits in a temporary file for the tables that explain it.
pub(crate) struct Spilled<T>(Option<Sorted>, PhantomData<T>);

impl<T> Default for Spilled<T> {
    fn default() -> Self {
        Self(None, PhantomData)
    }
}

impl<'de, T: Deserialize<'de> + Item> Deserialize<'de> for Spilled<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let mut sorter = Sorter::new(4 << 20);
        let keep = |item: T| match item.order() {
            Some(order) => Ok(sorter.push(order, |out| item.pack(out))?),
            None => Ok(()),
        };
        from.deserialize_seq(Each::new(keep))?;
        Ok(Self(Some(sorter.finish().map_err(D::Error::custom)?), PhantomData))
    }
}

impl<T: Item> Spilled<T> {
    pub fn next(&mut self) -> io::Result<Option<T>> {
        let Some(sorted) = &mut self.0 else { return Ok(None) };
        Ok(sorted.next()?.map(|(_, item)| item))
    }

    /// Skips to the first item whose [`Item::order`] is `order`, and takes it.
    pub fn find(&mut self, order: Key) -> io::Result<Option<T>> {
        self.0.as_mut().map_or(Ok(None), |sorted| sorted.find(order))
    }
}
