//! What was seen of a job, filed into ledgers.

pub mod accounting;
pub mod blocks;
pub mod ledgers;
pub mod lives;
pub mod pages;
pub mod segments;
pub mod tasks;
