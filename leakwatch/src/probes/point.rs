//! One place in a file to probe.

use leakwatch_common::cookie;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Point {
    pub file_offset: u64,
    /// Tells the kernel program which function this is.
    pub cookie: u64,
}

impl Point {
    pub fn allocates(&self) -> bool {
        self.cookie & !cookie::STEPPED != cookie::FREE
    }

    pub fn frees(&self) -> bool {
        matches!(
            self.cookie & !cookie::STEPPED,
            cookie::FREE | cookie::REALLOC
        )
    }
}
