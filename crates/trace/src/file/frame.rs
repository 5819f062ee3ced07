//! The file's header and the frames around its chunks: checksums, and finding the way past damage.

use std::io::{self, Read, Write};

use bytes::Bytes;

use super::{Error, FORMAT_VERSION};

const MAGIC: [u8; 8] = *b"\x89HSAT\r\n\x1a";
const MARKER: [u8; 8] = *b"\xc4\x9bhsac\xe7\x01";
const FILE_HEADER_BYTES: usize = 16;
const CHUNK_HEADER_BYTES: usize = 32;
/// The largest chunk, both compressed and not.
const MAX_CHUNK_BYTES: usize = 32 << 20;
/// How far to look for a chunk in a file that does not start as a trace does.
const SEARCH_BYTES: usize = 1 << 20;
const ZSTD_LEVEL: i32 = 1;

pub fn file_header(version: u32) -> Vec<u8> {
    with_checksum([&MAGIC[..], &version.to_le_bytes()].concat())
}

fn with_checksum(mut header: Vec<u8>) -> Vec<u8> {
    header.extend(crc32fast::hash(&header).to_le_bytes());
    header
}

fn is_intact(header: &[u8]) -> bool {
    header.split_last_chunk().is_some_and(|(rest, sum)| crc32fast::hash(rest).to_le_bytes() == *sum)
}

fn field<const N: usize>(header: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|i| header[at + i])
}

/// A sealed chunk, which needs no other to be read. Not a stable interface.
#[derive(Clone, Debug)]
pub struct Chunk {
    compressed: Bytes,
    body_bytes: u32,
}

impl Chunk {
    pub(super) fn compress(body: &[u8]) -> io::Result<Self> {
        if zstd::zstd_safe::compress_bound(body.len()) > MAX_CHUNK_BYTES {
            let limit = MAX_CHUNK_BYTES >> 20;
            return Err(io::Error::other(format!("a record does not fit a chunk of {limit} MiB")));
        }
        let compressed = zstd::bulk::compress(body, ZSTD_LEVEL)?.into_boxed_slice().into();
        Ok(Self { compressed, body_bytes: body.len() as u32 })
    }

    /// Its size in a file, and about its size in memory.
    pub fn bytes(&self) -> usize {
        CHUNK_HEADER_BYTES + self.compressed.len()
    }

    pub(super) fn write(&self, sequence: u64, to: &mut impl Write) -> io::Result<()> {
        let mut header = [MARKER, sequence.to_le_bytes()].concat();
        let sum = crc32fast::hash(&self.compressed);
        for number in [self.compressed.len() as u32, self.body_bytes, sum] {
            header.extend(number.to_le_bytes());
        }
        to.write_all(&with_checksum(header))?;
        to.write_all(&self.compressed)
    }
}

/// What is wrong between one intact chunk and the next.
#[derive(Default)]
pub struct Damage {
    pub skipped_bytes: u64,
    pub missing_chunks: u64,
}

enum Found {
    Chunk {
        sequence: u64,
        body: Vec<u8>,
        bytes: usize,
    },
    Garbage {
        bytes: usize,
    },
    /// The start of a chunk, and then the end of the file.
    Cut,
}

/// Finds the intact chunks of a file.
pub struct Frames<R> {
    input: R,
    buffer: Vec<u8>,
    at: usize,
    next_sequence: u64,
    /// Bytes that we may yet checksum in vain. It keeps a file of false headers from taking
    /// quadratic time.
    budget: usize,
    pub damage: Damage,
}

impl<R: Read> Frames<R> {
    pub fn new(input: R) -> Result<Self, Error> {
        let (buffer, damage, budget) = (Vec::new(), Damage::default(), 4 * MAX_CHUNK_BYTES);
        let mut frames = Self { input, buffer, at: 0, next_sequence: 0, budget, damage };
        let header = frames.peek(FILE_HEADER_BYTES)?;
        if header.is_empty() {
            return Err(Error::Empty);
        }
        let ours = header.iter().zip(MAGIC).all(|(&found, magic)| found == magic);
        if ours && header.len() == FILE_HEADER_BYTES && is_intact(header) {
            let version = u32::from_le_bytes(field(header, MAGIC.len()));
            if version > FORMAT_VERSION {
                return Err(Error::NewerVersion(version));
            }
            frames.at = FILE_HEADER_BYTES;
        } else if !ours {
            let mut headers = frames.peek(SEARCH_BYTES)?.windows(CHUNK_HEADER_BYTES);
            if !headers.any(|header| header.starts_with(&MARKER) && is_intact(header)) {
                return Err(Error::NotATrace);
            }
        }
        Ok(frames)
    }

    /// The body of the next intact chunk. What lay before it is added to `damage`.
    pub fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        // Bytes since a chunk that the file's end cut. They are damage only if another follows.
        let mut tail = None;
        while !self.peek(1)?.is_empty() {
            let bytes = match self.examine()? {
                Found::Chunk { sequence, body, bytes } => {
                    self.at += bytes;
                    self.damage.skipped_bytes += tail.unwrap_or(0);
                    let missing = sequence.saturating_sub(self.next_sequence);
                    self.damage.missing_chunks = self.damage.missing_chunks.saturating_add(missing);
                    self.next_sequence = sequence.saturating_add(1);
                    return Ok(Some(body));
                }
                Found::Garbage { bytes } => bytes,
                Found::Cut => {
                    tail.get_or_insert(0);
                    1
                }
            };
            self.at += bytes;
            self.budget = self.budget.saturating_add(bytes);
            *tail.as_mut().unwrap_or(&mut self.damage.skipped_bytes) += bytes as u64;
        }
        Ok(None)
    }

    fn examine(&mut self) -> io::Result<Found> {
        let header = self.peek(CHUNK_HEADER_BYTES)?;
        if !header.iter().zip(MARKER).all(|(&found, marker)| found == marker) {
            let rest = &self.buffer[self.at + 1..];
            let others = rest.iter().position(|&byte| byte == MARKER[0]).unwrap_or(rest.len());
            return Ok(Found::Garbage { bytes: 1 + others });
        }
        if header.len() < CHUNK_HEADER_BYTES {
            return Ok(Found::Cut);
        }
        let sequence = u64::from_le_bytes(field(header, 8));
        let [stored, body_bytes, sum] =
            [16, 20, 24].map(|at| u32::from_le_bytes(field(header, at)));
        if !is_intact(header) || stored.max(body_bytes) as usize > MAX_CHUNK_BYTES {
            return Ok(Found::Garbage { bytes: 1 });
        }
        let bytes = CHUNK_HEADER_BYTES + stored as usize;
        let Some(compressed) = self.peek(bytes)?.get(CHUNK_HEADER_BYTES..bytes) else {
            return Ok(Found::Cut);
        };
        if crc32fast::hash(compressed) != sum {
            // If bytes were dropped from this chunk, the next one starts inside it.
            self.budget = self.budget.saturating_sub(bytes);
            return Ok(Found::Garbage { bytes: if self.budget > 0 { 1 } else { bytes } });
        }
        Ok(match zstd::bulk::decompress(compressed, body_bytes as usize) {
            Ok(body) => Found::Chunk { sequence, body, bytes },
            Err(_) => Found::Garbage { bytes },
        })
    }

    /// The next `wanted` bytes, or all that are left. It waits for no more than those.
    fn peek(&mut self, wanted: usize) -> io::Result<&[u8]> {
        let held = self.buffer.len() - self.at;
        if held < wanted {
            if self.at >= held {
                self.buffer.drain(..self.at);
                self.at = 0;
            }
            (&mut self.input).take((wanted - held) as u64).read_to_end(&mut self.buffer)?;
        }
        Ok(&self.buffer[self.at..self.buffer.len().min(self.at + wanted)])
    }
}
