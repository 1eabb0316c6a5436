//! The queries that the daemon answers on its Unix socket, and their client.

pub mod client;

use serde::{Deserialize, Serialize};

use crate::observation::{Pid, Seconds, Uid};
use crate::report::{Holdings, Report};
use crate::store::{Database, StoreError};
use crate::summary::{JobSummary, ReportSummary};

pub const DEFAULT_SOCKET: &str = "/run/leakwatch/leakwatch.sock";
/// Of an inspection.
pub const DEFAULT_BUDGET: f64 = 0.05;

/// One line of JSON. Anything that the client sends after it, or its hanging up, ends an observation.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "query", rename_all = "kebab-case")]
pub enum Query {
    Inspect {
        pid: Pid,
        seconds: Option<Seconds>,
        since_unix_seconds: Option<Seconds>,
        budget: Option<f64>,
        min_growth: Option<u64>,
        #[serde(default)]
        own_code: Vec<std::path::PathBuf>,
    },
    Explain {
        pid: Pid,
        own_code: Vec<std::path::PathBuf>,
    },
    Jobs,
    Saved {
        id: Option<String>,
    },
    Ping,
}

/// One line of JSON.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Answer {
    Report(Box<Report>),
    Holdings(Box<Holdings>),
    Jobs(Vec<JobSummary>),
    Saved(Vec<ReportSummary>),
    Pong { version: String, pid: Pid },
    OutOfScope,
    Error(String),
}

impl Answer {
    /// Another user's report is answered as one that does not exist.
    pub fn saved(database: &Database, viewer: Uid, id: Option<&str>) -> Result<Self, StoreError> {
        let Some(id) = id else {
            return database.list(viewer).map(Self::Saved);
        };
        let missing = || {
            Self::Error(format!(
                "you have no saved report '{id}': `leakwatch reports` lists them"
            ))
        };
        Ok(database
            .report(viewer, id)?
            .map_or_else(missing, |report| Self::Report(Box::new(report))))
    }
}
