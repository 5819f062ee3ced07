//! Why a file could not be read or written.

use std::io;

/// Why an import or an export failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The system refused a read or a write.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The input cannot be used. The text names the cause and, where there is one, the fix.
    #[error("{0}")]
    Invalid(String),
    /// SQLite failed on a rocpd database.
    #[error("rocpd database: {0}")]
    Database(String),
    /// A Parquet table could not be written.
    #[error("Parquet table: {0}")]
    Table(String),
    /// The caller's source of records failed.
    #[error(transparent)]
    Input(Box<dyn std::error::Error + Send + Sync>),
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        Self::Database(error.to_string())
    }
}

impl From<parquet::errors::ParquetError> for Error {
    fn from(error: parquet::errors::ParquetError) -> Self {
        Self::Table(error.to_string())
    }
}

/// Returns [`Error::Invalid`] with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::Error::Invalid(format!($($message)*)))
    };
}
pub(crate) use refuse;
