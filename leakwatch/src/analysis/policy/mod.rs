//! What to look at, when, and at what cost to the job.

pub mod governor;
pub mod job;
pub mod jobs;
pub mod patience;
pub mod turns;
