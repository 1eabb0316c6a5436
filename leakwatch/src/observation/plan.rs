//! What `analysis` asks of the probes, and what their parts cost.

use leakwatch_common::SIZE_OCTAVES;
use serde::{Deserialize, Serialize};

use super::Seconds;

/// Measured: copying 32 KiB of stack and walking the Python frames, with the caches that this evicts.
pub const STACK_COST: Seconds = 10e-6;

/// A watchpoint switches itself off in each thread after this many hits: a few steps of a loop that
/// both appends and pops.
pub const WATCHPOINT_HITS: u32 = 24;

/// A phase ends when it has lasted `max_seconds` or stalled the job for `allowance`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Phase {
    pub max_seconds: Seconds,
    pub allowance: Seconds,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WindowPlan {
    pub record: Phase,
    /// Only frees are watched, so that temporaries are seen to die.
    pub follow: Phase,
    pub interval_bytes: [u32; SIZE_OCTAVES],
}
