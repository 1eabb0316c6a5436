//! The daemon's two doors: HTTP for Prometheus, and a Unix socket for queries.

pub mod client;
pub mod http;
pub mod socket;

use serde::{Deserialize, Serialize};

use crate::observation::{Pid, Seconds};
use crate::report::Report;

pub const DEFAULT_SOCKET: &str = "/run/leakwatch/leakwatch.sock";

/// One line of JSON. Anything that the client sends after it, or its hanging up, ends an observation.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "query", rename_all = "kebab-case")]
pub enum Query {
    Inspect { pid: Pid, seconds: Option<Seconds>, budget: f64, min_growth: Option<u64> },
    Ping,
}

/// One line of JSON.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Answer {
    Report(Box<Report>),
    Pong { version: String, pid: Pid },
    OutOfScope,
    Error(String),
}
