//! Decides. Observations and the time go in; plans and conclusions come out. There is no I/O here.

pub mod accounting;
mod attribution;
mod blocks;
pub mod conclusion;
mod diagnosis;
pub mod dossier;
mod findings;
pub mod governor;
pub mod gpu;
mod heap;
pub mod holders;
pub mod jobs;
mod lives;
pub mod pages;
mod segments;
pub mod series;
pub mod site;
mod tasks;
pub mod trend;
pub mod watch;
