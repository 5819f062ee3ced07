//! Columns: runs of bytes inside a chunk, each named by a kind and a number.

use rustc_hash::FxHashMap;

/// A column that is being written.
#[derive(Default)]
pub struct Column(pub Vec<u8>);

impl Column {
    /// Appends an unsigned LEB128 number.
    #[inline(always)]
    pub fn number(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }

    /// Appends eight bytes, which suits addresses: they are long, and they repeat.
    #[inline(always)]
    pub fn word(&mut self, value: u64) {
        self.0.extend_from_slice(&value.to_le_bytes());
    }

    /// Appends a length and that many bytes.
    pub fn blob(&mut self, bytes: &[u8]) {
        self.number(bytes.len() as u64);
        self.0.extend_from_slice(bytes);
    }

    /// Moves this column, under its name, to the end of a chunk's body.
    pub fn drain_into(&mut self, body: &mut Self, kind: u8, number: u8) {
        if !self.0.is_empty() {
            body.0.extend([kind, number]);
            body.blob(&self.0);
            self.0.clear();
        }
    }
}

/// A column that is being read. Reading past its end gives `None`.
#[derive(Default)]
pub struct Cursor {
    bytes: Vec<u8>,
    at: usize,
}

impl Cursor {
    pub fn is_empty(&self) -> bool {
        self.at >= self.bytes.len()
    }

    pub fn remaining(&self) -> usize {
        self.bytes.len() - self.at
    }

    #[inline(always)]
    pub fn byte(&mut self) -> Option<u8> {
        let byte = *self.bytes.get(self.at)?;
        self.at += 1;
        Some(byte)
    }

    #[inline(always)]
    pub fn number(&mut self) -> Option<u64> {
        let mut byte = self.byte()?;
        let mut value = u64::from(byte & 0x7f);
        let mut shift = 7;
        while byte >= 0x80 {
            byte = self.byte()?;
            value |= u64::from(byte & 0x7f).checked_shl(shift)?;
            shift += 7;
        }
        Some(value)
    }

    #[inline(always)]
    pub fn word(&mut self) -> Option<u64> {
        let word = u64::from_le_bytes(*self.bytes.get(self.at..)?.first_chunk()?);
        self.at += 8;
        Some(word)
    }

    pub fn blob(&mut self) -> Option<&[u8]> {
        let length = usize::try_from(self.number()?).ok()?;
        let blob = self.bytes.get(self.at..)?.get(..length)?;
        self.at += length;
        Some(blob)
    }
}

/// The columns of a chunk. Those that nobody takes are the ones that we do not know.
pub struct Columns(FxHashMap<(u8, u8), Cursor>);

impl Columns {
    pub fn split(body: Vec<u8>) -> Option<Self> {
        let mut body = Cursor { bytes: body, at: 0 };
        let mut columns = FxHashMap::default();
        while !body.is_empty() {
            let name = (body.byte()?, body.byte()?);
            columns.insert(name, Cursor { bytes: body.blob()?.to_vec(), at: 0 });
        }
        Some(Self(columns))
    }

    /// An absent column is an empty one.
    pub fn take(&mut self, kind: u8, number: u8) -> Cursor {
        self.0.remove(&(kind, number)).unwrap_or_default()
    }
}

/// Maps numbers near zero, of either sign, to small ones.
#[inline(always)]
pub fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

#[inline(always)]
pub fn unzigzag(value: u64) -> i64 {
    (value >> 1) as i64 ^ -((value & 1) as i64)
}
