//! The trace file, as `docs/format.md` specifies it.
//!
//! From the bytes up: `frame` finds intact chunks, `column` and `table` hold numbers, `rows` maps
//! records onto them, and `encoder` and `decoder` keep records in order.

mod chunk;
mod column;
mod decoder;
mod encoder;
mod frame;
mod held;
mod reader;
mod rows;
mod shared;
mod table;
#[cfg(test)]
mod tests;
mod writer;

#[doc(hidden)]
pub use encoder::Encoder;
#[doc(hidden)]
pub use frame::Chunk;
pub use reader::Reader;
pub use writer::Writer;

/// The version of the file format that this crate writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 1;

/// Why a trace cannot be read. Damage is no error while any chunk is intact.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file could not be opened or read.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// It has no bytes.
    #[error("the file is empty: record it again, or copy it again if it came from elsewhere")]
    Empty,
    /// It is some other kind of file.
    #[error("this is not a trace: give a file that `hsatrace record` wrote")]
    NotATrace,
    /// It is in this later version of the format.
    #[error(
        "the trace has format version {0}, and this hsatrace reads up to version \
         {FORMAT_VERSION}: upgrade hsatrace"
    )]
    NewerVersion(u32),
    /// It is a trace, but none of its chunks is intact.
    #[error(
        "the trace is damaged or cut short, and nothing in it is readable: record it again, or \
         copy it again if it came from elsewhere"
    )]
    NothingReadable,
}
