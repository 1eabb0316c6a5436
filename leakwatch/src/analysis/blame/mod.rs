//! Puts growth down to kinds of memory, lines and holders.

pub mod answer;
mod attribution;
pub mod conclusion;
pub mod death;
mod diagnosis;
mod findings;
mod heap;
pub mod held;
pub mod holders;
pub mod job_report;
pub mod peak;
pub mod start_up;
