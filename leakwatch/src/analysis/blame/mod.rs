//! Puts growth down to kinds of memory, lines and holders.

pub mod attribution;
pub mod conclusion;
mod diagnosis;
mod findings;
pub mod heap;
pub mod holders;
