//! What was seen of a job, filed into ledgers.

pub mod accounting;
pub mod blocks;
pub mod gpu;
pub mod heap_walks;
pub mod ledgers;
pub mod lives;
pub mod names;
pub mod pages;
pub mod peaks;
pub mod segments;
pub mod stores;
pub mod tasks;
pub mod usage;
