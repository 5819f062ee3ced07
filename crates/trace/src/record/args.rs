//! The arguments of a call.

use std::{
    ops::{Deref, DerefMut},
    slice,
};

use smallvec::SmallVec;

use super::Value;

/// The arguments of a [`Call`](super::Call), used as a slice.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Args(SmallVec<[Value; Args::INLINE]>);

impl Args {
    /// So many take no allocation.
    #[doc(hidden)]
    pub const INLINE: usize = 6;

    /// Adds one at the end.
    #[inline]
    pub fn push(&mut self, value: Value) {
        self.0.push(value);
    }

    /// Drops those past `count`, or adds unknown ones up to it.
    #[inline]
    pub fn resize(&mut self, count: usize) {
        self.0.resize_with(count, Value::default);
    }
}

impl Deref for Args {
    type Target = [Value];

    #[inline]
    fn deref(&self) -> &[Value] {
        &self.0
    }
}

impl DerefMut for Args {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Value] {
        &mut self.0
    }
}

impl FromIterator<Value> for Args {
    #[inline]
    fn from_iter<I: IntoIterator<Item = Value>>(values: I) -> Self {
        Self(values.into_iter().collect())
    }
}

impl<'a> IntoIterator for &'a Args {
    type Item = &'a Value;
    type IntoIter = slice::Iter<'a, Value>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}
