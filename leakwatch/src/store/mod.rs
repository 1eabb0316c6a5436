//! Saved reports and job histories, in one SQLite file.

mod database;
#[cfg(test)]
mod tests;
mod writer;

use std::path::PathBuf;

pub use self::database::{Database, Retention};
pub use self::writer::{Store, Update};

pub const DEFAULT_STATE_DIR: &str = "/var/lib/leakwatch";

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{} was written by a newer leakwatch (schema {found}; this one knows {}), and is left as it is: upgrade leakwatch, or choose another --state-dir", path.display(), database::SCHEMA_VERSION)]
    Newer { path: PathBuf, found: i64 },
    #[error(
        "the database is corrupt ({0}): restart the daemon, which sets it aside and rescues what can be read"
    )]
    Corrupt(String),
    #[error("the disk of --state-dir is full: free some space, or lower --max-state-size")]
    Full,
    #[error("cannot use {}: {cause}. Check --state-dir, and that you are root", path.display())]
    Folder {
        path: PathBuf,
        cause: std::io::Error,
    },
    #[error("the database cannot be used: {0}. Check the disk of --state-dir")]
    Other(String),
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        use rusqlite::ErrorCode::*;
        match error.sqlite_error_code() {
            Some(DatabaseCorrupt | NotADatabase) => Self::Corrupt(error.to_string()),
            Some(DiskFull) => Self::Full,
            _ => Self::Other(error.to_string()),
        }
    }
}
