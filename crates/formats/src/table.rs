//! Writes a Parquet table a row at a time, in bounded memory, and reads one back.

use std::{fs::File, io::Write, sync::Arc, time::UNIX_EPOCH};

use bytes::Bytes;
use parquet::{
    basic::{Compression, ZstdLevel},
    data_type::{BoolType, ByteArray, ByteArrayType, DoubleType, Int64Type},
    file::{
        properties::{EnabledStatistics, WriterProperties},
        serialized_reader::SerializedFileReader,
        writer::{SerializedColumnWriter, SerializedFileWriter},
    },
    schema::parser::parse_message_type,
};
use rustc_hash::FxHashMap;
use serde_json::Value;

use crate::error::Result;

/// A group of rows is written when it has this many, or holds this much distinct text.
const GROUP_ROWS: usize = 65_536;
const GROUP_TEXT_BYTES: usize = 4 << 20;

/// What a column holds. Any cell may be null.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    /// A signed 64-bit integer.
    Integer,
    /// A double.
    Real,
    /// True or false.
    Flag,
    /// A string. An object, or a list of them, is written as its JSON.
    Text,
    /// A time, which is given as RFC 3339 text and kept to the microsecond.
    Timestamp,
    /// A list of integers.
    Integers,
    /// A list of strings.
    Texts,
}

/// Each row of a table, as the object that [`Table::push_object`] takes.
pub fn rows(file: File) -> Result<impl Iterator<Item = Result<Value>>> {
    Ok(SerializedFileReader::new(file)?.into_iter().map(|row| Ok(row?.to_json_value())))
}

/// A table being written. It is no Parquet file until [`Table::finish`].
pub struct Table<W: Write + Send> {
    writer: SerializedFileWriter<W>,
    columns: Vec<Column>,
    rows: usize,
}

impl<W: Write + Send> Table<W> {
    /// The columns' names are plain identifiers.
    pub fn new(out: W, columns: &[(&'static str, Type)]) -> Result<Self> {
        let declare = |&(name, column_type): &(&str, Type)| {
            let list = |element| {
                format!("optional group {name} (LIST) {{ repeated group list {{ {element} }} }}")
            };
            match column_type {
                Type::Integer => format!("optional int64 {name};"),
                Type::Timestamp => format!("optional int64 {name} (TIMESTAMP(MICROS,true));"),
                Type::Real => format!("optional double {name};"),
                Type::Flag => format!("optional boolean {name};"),
                Type::Text => format!("optional binary {name} (STRING);"),
                Type::Integers => list("required int64 element;"),
                Type::Texts => list("required binary element (STRING);"),
            }
        };
        let fields: String = columns.iter().map(declare).collect();
        let schema = Arc::new(parse_message_type(&format!("message schema {{ {fields} }}"))?);
        let properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(ZstdLevel::try_new(1)?))
            .set_statistics_enabled(EnabledStatistics::Chunk);
        // Times and ids seldom repeat, and a dictionary of them only costs time.
        let unique = |name: &&str| name.ends_with("_ns") || ["index", "correlation"].contains(name);
        let properties = columns
            .iter()
            .map(|(name, _)| *name)
            .filter(unique)
            .fold(properties, |properties, name| {
                properties.set_column_dictionary_enabled(name.into(), false)
            });
        Ok(Self {
            writer: SerializedFileWriter::new(out, schema, Arc::new(properties.build()))?,
            columns: columns.iter().map(|&(name, of)| Column::new(name, of)).collect(),
            rows: 0,
        })
    }

    /// Adds a row from the fields of a JSON object. A field that is absent is null.
    pub fn push_object(&mut self, object: &Value) -> Result<()> {
        for column in &mut self.columns {
            column.push_json(&object[column.name]);
        }
        self.end_row()
    }

    /// Adds a row faster. `fill` gives a cell to each column, in order.
    pub(crate) fn push(&mut self, fill: impl FnOnce(&mut Row<'_>)) -> Result<()> {
        let mut row = Row(self.columns.iter_mut());
        fill(&mut row);
        assert!(row.0.next().is_none(), "a row has a cell for each column");
        self.end_row()
    }

    fn end_row(&mut self) -> Result<()> {
        self.rows += 1;
        let text_bytes: usize = self.columns.iter().map(|column| column.text_bytes).sum();
        if self.rows >= GROUP_ROWS || text_bytes >= GROUP_TEXT_BYTES {
            self.write_group()
        } else {
            Ok(())
        }
    }

    fn write_group(&mut self) -> Result<()> {
        let mut group = self.writer.next_row_group()?;
        for column in &mut self.columns {
            let mut writer = group.next_column()?.expect("the schema was made of these columns");
            column.write(&mut writer)?;
            writer.close()?;
        }
        group.close()?;
        self.rows = 0;
        Ok(())
    }

    /// Writes the last rows and the footer.
    pub fn finish(mut self) -> Result<()> {
        if self.rows > 0 {
            self.write_group()?;
        }
        Ok(self.writer.into_inner()?.flush()?)
    }
}

struct Column {
    name: &'static str,
    of: Type,
    /// The bits of each value, or the place of a string in `texts`.
    values: Vec<i64>,
    texts: FxHashMap<Bytes, i64>,
    text_bytes: usize,
    /// Parquet's levels. Defined: 0 for null, 1 for a value or an empty list, 2 for an element.
    /// Repeated: 1 for an element after its list's first.
    defined: Vec<i16>,
    repeated: Vec<i16>,
}

impl Column {
    fn new(name: &'static str, of: Type) -> Self {
        let (values, texts, defined, repeated) = Default::default();
        Self { name, of, values, texts, text_bytes: 0, defined, repeated }
    }

    #[inline]
    fn push(&mut self, value: Option<i64>) {
        self.defined.push(value.is_some().into());
        self.values.extend(value);
    }

    fn push_list(&mut self, list: Option<&[i64]>) {
        let elements = list.unwrap_or_default();
        if elements.is_empty() {
            self.defined.push(list.is_some().into());
            self.repeated.push(0);
        }
        self.values.extend(elements);
        self.defined.extend(elements.iter().map(|_| 2));
        self.repeated.extend((0..elements.len()).map(|place| i16::from(place > 0)));
    }

    fn intern(&mut self, text: &[u8]) -> i64 {
        if let Some(&place) = self.texts.get(text) {
            return place;
        }
        let place = self.texts.len() as i64;
        self.texts.insert(Bytes::copy_from_slice(text), place);
        self.text_bytes += text.len();
        place
    }

    /// The bits of a value, or of a list's element.
    fn encode(&mut self, value: &Value) -> Option<i64> {
        match (self.of, value) {
            (_, Value::Null) => None,
            (Type::Integer | Type::Integers, _) => {
                value.as_i64().or(value.as_u64().map(|n| n as i64))
            }
            (Type::Timestamp, _) => {
                let time = humantime::parse_rfc3339(value.as_str()?).ok()?;
                time.duration_since(UNIX_EPOCH).ok()?.as_micros().try_into().ok()
            }
            (Type::Real, _) => value.as_f64().map(|real| real.to_bits() as i64),
            (Type::Flag, _) => value.as_bool().map(i64::from),
            (_, Value::String(text)) => Some(self.intern(text.as_bytes())),
            _ => Some(self.intern(value.to_string().as_bytes())),
        }
    }

    fn push_json(&mut self, value: &Value) {
        if matches!(self.of, Type::Integers | Type::Texts) {
            let elements = |list: &Vec<_>| list.iter().filter_map(|v| self.encode(v)).collect();
            let list: Option<Vec<_>> = value.as_array().map(elements);
            self.push_list(list.as_deref());
        } else {
            let value = self.encode(value);
            self.push(value);
        }
    }

    fn write(&mut self, writer: &mut SerializedColumnWriter<'_>) -> Result<()> {
        let Self { values, texts, defined, repeated, .. } =
            std::mem::replace(self, Self::new(self.name, self.of));
        let (defined, repeated) =
            (Some(&defined[..]), (!repeated.is_empty()).then_some(&repeated[..]));
        match self.of {
            Type::Integer | Type::Integers | Type::Timestamp => {
                writer.typed::<Int64Type>().write_batch(&values, defined, repeated)?
            }
            Type::Real => {
                let values: Vec<_> =
                    values.iter().map(|&bits| f64::from_bits(bits as u64)).collect();
                writer.typed::<DoubleType>().write_batch(&values, defined, repeated)?
            }
            Type::Flag => {
                let values: Vec<_> = values.iter().map(|&bits| bits != 0).collect();
                writer.typed::<BoolType>().write_batch(&values, defined, repeated)?
            }
            Type::Text | Type::Texts => {
                let mut texts: Vec<_> = texts.into_iter().collect();
                texts.sort_unstable_by_key(|(_, place)| *place);
                let text = |&place: &i64| ByteArray::from(texts[place as usize].0.clone());
                let values: Vec<_> = values.iter().map(text).collect();
                writer.typed::<ByteArrayType>().write_batch(&values, defined, repeated)?
            }
        };
        Ok(())
    }
}

/// The cells of a row that are still to be given.
pub(crate) struct Row<'a>(std::slice::IterMut<'a, Column>);

impl Row<'_> {
    #[inline]
    fn next(&mut self, of: Type) -> &mut Column {
        self.0.next().filter(|column| column.of == of).expect("cells follow their columns")
    }

    pub fn signed(&mut self, number: Option<i64>) -> &mut Self {
        self.next(Type::Integer).push(number);
        self
    }

    pub fn integer(&mut self, number: Option<impl Into<u64>>) -> &mut Self {
        self.signed(number.map(|number| number.into() as i64))
    }

    pub fn flag(&mut self, flag: bool) -> &mut Self {
        self.next(Type::Flag).push(Some(flag.into()));
        self
    }

    pub fn text(&mut self, text: Option<impl AsRef<[u8]>>) -> &mut Self {
        let column = self.next(Type::Text);
        let place = text.map(|text| column.intern(text.as_ref()));
        column.push(place);
        self
    }

    pub fn sizes(&mut self, sizes: Option<[u32; 3]>) -> &mut Self {
        self.next(Type::Integers)
            .push_list(sizes.map(|s| s.map(i64::from)).as_ref().map(|s| &s[..]));
        self
    }

    pub fn texts(&mut self, texts: impl Iterator<Item = String>) -> &mut Self {
        let column = self.next(Type::Texts);
        let places: Vec<_> = texts.map(|text| column.intern(text.as_bytes())).collect();
        column.push_list(Some(&places));
        self
    }
}
