//! What to look at, when, and at what cost to the job.

pub mod governor;
pub mod jobs;
pub mod watch;
