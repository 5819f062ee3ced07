//! A compact encoding for values that this process writes and reads back. It is never kept.

use std::sync::Arc;

pub(crate) trait Pack: Sized {
    fn pack(&self, out: &mut Vec<u8>);
    fn unpack(bytes: &mut &[u8]) -> Option<Self>;
}

/// Implements [`Pack`] for a struct by the named fields. Any others come back as their defaults.
macro_rules! pack_fields {
    ($type:ty: $($field:ident)*) => {
        impl $crate::spill::Pack for $type {
            #[inline]
            fn pack(&self, out: &mut Vec<u8>) {
                $($crate::spill::Pack::pack(&self.$field, out);)*
            }
            #[inline]
            fn unpack(bytes: &mut &[u8]) -> Option<Self> {
                let mut value = Self::default();
                $(value.$field = $crate::spill::Pack::unpack(bytes)?;)*
                Some(value)
            }
        }
    };
}
pub(crate) use pack_fields;

/// Implements [`Pack`] for enums without fields, which serde can build from a variant's number.
macro_rules! pack_variants {
    ($($type:ty),*) => {$(
        impl $crate::spill::Pack for $type {
            #[inline(always)]
            fn pack(&self, out: &mut Vec<u8>) {
                out.push(*self as u8);
            }
            #[inline(always)]
            fn unpack(bytes: &mut &[u8]) -> Option<Self> {
                use serde::de::value::{Error, U32Deserializer};
                let variant = u32::from(*bytes.split_off_first()?);
                serde::Deserialize::deserialize(U32Deserializer::<Error>::new(variant)).ok()
            }
        }
    )*};
}
pub(crate) use pack_variants;

/// Appends a number seven bits at a time, as Protocol Buffers do.
#[inline(always)]
pub(crate) fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

impl Pack for u64 {
    #[inline(always)]
    fn pack(&self, out: &mut Vec<u8>) {
        put_varint(out, *self);
    }
    #[inline(always)]
    fn unpack(bytes: &mut &[u8]) -> Option<Self> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = *bytes.split_off_first()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }
}

macro_rules! pack_as_u64 {
    ($($type:ty),*) => {$(
        impl Pack for $type {
            #[inline(always)]
            fn pack(&self, out: &mut Vec<u8>) {
                put_varint(out, *self as u64);
            }
            #[inline(always)]
            fn unpack(bytes: &mut &[u8]) -> Option<Self> {
                u64::unpack(bytes).map(|value| value as Self)
            }
        }
    )*};
}
pack_as_u64!(u32, usize, i64);

impl Pack for bool {
    #[inline(always)]
    fn pack(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
    #[inline(always)]
    fn unpack(bytes: &mut &[u8]) -> Option<Self> {
        Some(*bytes.split_off_first()? != 0)
    }
}

impl Pack for String {
    fn pack(&self, out: &mut Vec<u8>) {
        self.len().pack(out);
        out.extend_from_slice(self.as_bytes());
    }
    fn unpack(bytes: &mut &[u8]) -> Option<Self> {
        let length = usize::unpack(bytes)?;
        Self::from_utf8(bytes.split_off(..length)?.to_vec()).ok()
    }
}

impl<T: Pack> Pack for Option<T> {
    #[inline(always)]
    fn pack(&self, out: &mut Vec<u8>) {
        self.is_some().pack(out);
        if let Some(value) = self {
            value.pack(out);
        }
    }
    #[inline(always)]
    fn unpack(bytes: &mut &[u8]) -> Option<Self> {
        if bool::unpack(bytes)? { T::unpack(bytes).map(Some) } else { Some(None) }
    }
}

impl<T: Pack> Pack for Arc<T> {
    #[inline(always)]
    fn pack(&self, out: &mut Vec<u8>) {
        T::pack(self, out);
    }
    #[inline(always)]
    fn unpack(bytes: &mut &[u8]) -> Option<Self> {
        T::unpack(bytes).map(Self::new)
    }
}

impl<T: Pack> Pack for Vec<T> {
    fn pack(&self, out: &mut Vec<u8>) {
        self.len().pack(out);
        self.iter().for_each(|item| item.pack(out));
    }
    fn unpack(bytes: &mut &[u8]) -> Option<Self> {
        (0..usize::unpack(bytes)?).map(|_| T::unpack(bytes)).collect()
    }
}

impl<T: Pack + Copy + Default, const N: usize> Pack for [T; N] {
    #[inline(always)]
    fn pack(&self, out: &mut Vec<u8>) {
        self.iter().for_each(|item| item.pack(out));
    }
    #[inline(always)]
    fn unpack(bytes: &mut &[u8]) -> Option<Self> {
        let mut items = [T::default(); N];
        for item in &mut items {
            *item = T::unpack(bytes)?;
        }
        Some(items)
    }
}
