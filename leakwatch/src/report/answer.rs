//! What to change: the one story that all the evidence tells.

use serde::{Deserialize, Serialize};

use super::finding::Site;
use crate::observation::Pid;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub pid: Pid,
    /// The path of the variable that keeps the memory.
    pub holder: Option<String>,
    /// Of the holder, or else of the allocating line.
    pub bytes_per_second: Option<u64>,
    pub kept_at: Option<Line>,
    pub allocated_at: Option<Line>,
    pub fix: String,
}

/// A site with its text.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Line {
    #[serde(flatten)]
    pub site: Site,
    pub source: Option<String>,
}
