//! A JSON value of no fixed type, in bounded memory.

use std::{fmt, ops::Deref};

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value};

use super::{Held, MAX_VALUE_BYTES, value_too_large};

/// No importer looks past a list's third item, and a fourth tells that it is no triple. A GPU's
/// hundreds of caches would otherwise be most of the memory.
const KEPT_ITEMS: usize = 4;
/// What a field is taken to cost beside its text. An object's first costs a whole node of a tree.
const FIELD_BYTES: usize = 128;
const OBJECT_BYTES: usize = 512;

/// A value whose lists are cut to [`KEPT_ITEMS`].
#[derive(Default)]
pub(crate) struct Loose {
    value: Value,
    bytes: usize,
}

impl Deref for Loose {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.value
    }
}

impl Held for Loose {
    fn heap_bytes(&self) -> usize {
        self.bytes
    }
}

impl<'de> Deserialize<'de> for Loose {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let mut kept = Kept { bytes: 0 };
        let value = from.deserialize_any(&mut kept)?;
        Ok(Self { value, bytes: kept.bytes })
    }
}

struct Kept {
    bytes: usize,
}

impl Kept {
    fn add<E: Error>(&mut self, bytes: usize) -> Result<(), E> {
        self.bytes += bytes;
        if self.bytes > MAX_VALUE_BYTES { Err(E::custom(value_too_large())) } else { Ok(()) }
    }
}

impl<'de> DeserializeSeed<'de> for &mut Kept {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Value, D::Error> {
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Kept {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Value, E> {
        self.add(text.len()).map(|()| text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        self.add::<A::Error>(KEPT_ITEMS * size_of::<Value>())?;
        let mut list = Vec::new();
        while list.len() < KEPT_ITEMS {
            let Some(item) = items.next_element_seed(&mut *self)? else { return Ok(list.into()) };
            list.push(item);
        }
        IgnoredAny.visit_seq(items).map(|_| list.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Value, A::Error> {
        self.add::<A::Error>(OBJECT_BYTES)?;
        let mut object = Map::new();
        while let Some(name) = fields.next_key::<String>()? {
            self.add::<A::Error>(FIELD_BYTES + name.len())?;
            object.insert(name, fields.next_value_seed(&mut *self)?);
        }
        Ok(object.into())
    }
}
