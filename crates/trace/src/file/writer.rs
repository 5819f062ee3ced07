//! Writing a trace.

use std::io::{self, Write};

use super::{Chunk, Encoder, FORMAT_VERSION, frame::file_header};
use crate::Record;

/// Writes a trace.
///
/// Records stay in memory until a chunk is full or [`Writer::flush`] is called, and dropping the
/// writer loses those. The caller writes the `session` and `end` records.
///
/// ```
/// use hsatrace_trace::{End, Reader, Record, Writer};
///
/// let mut writer = Writer::new(Vec::new())?;
/// writer.write(&Record::Session(Default::default()))?;
/// writer.write(&Record::End(End::default()))?;
/// let file = writer.finish()?;
/// assert_eq!(Reader::new(file.as_slice())?.count(), 2);
/// # Ok::<(), hsatrace_trace::Error>(())
/// ```
pub struct Writer<W> {
    output: W,
    encoder: Box<Encoder>,
    chunks: u64,
}

impl<W: Write> Writer<W> {
    /// Writes the file's header. `output` need not be buffered.
    pub fn new(mut output: W) -> io::Result<Self> {
        output.write_all(&file_header(FORMAT_VERSION))?;
        Ok(Self { output, encoder: Box::default(), chunks: 0 })
    }

    /// Adds a record.
    #[inline]
    pub fn write(&mut self, record: &Record) -> io::Result<()> {
        self.encoder.push(record)?.map_or(Ok(()), |chunk| self.append(&chunk))
    }

    /// Seals the records so far as a chunk, and hands it to the output.
    pub fn flush(&mut self) -> io::Result<()> {
        if let Some(chunk) = self.encoder.seal()? {
            self.append(&chunk)?;
        }
        self.output.flush()
    }

    /// Flushes, and gives the output back.
    pub fn finish(mut self) -> io::Result<W> {
        self.flush()?;
        Ok(self.output)
    }

    /// Adds a chunk that was sealed earlier, after the records so far. Not a stable interface.
    #[doc(hidden)]
    pub fn write_chunk(&mut self, chunk: &Chunk) -> io::Result<()> {
        self.flush()?;
        self.append(chunk)
    }

    fn append(&mut self, chunk: &Chunk) -> io::Result<()> {
        self.chunks += 1;
        chunk.write(self.chunks - 1, &mut self.output)
    }
}
