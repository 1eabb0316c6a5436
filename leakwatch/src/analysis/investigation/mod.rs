//! One investigation of one job: a stream of records goes in, and a report comes out. The
//! [`planner`] reads the same state to say what should be looked at next.

mod gaps;
pub mod planner;
mod report;
mod state;

pub use self::state::{Forgotten, Investigation, READ_STALL};
