//! The inside of the `leakwatch` program. Nothing here is a public interface.
#![doc(hidden)]

mod analysis;
mod api;
mod arch;
pub mod cli;
mod clock;
mod config;
mod daemon;
mod doctor;
mod engine;
mod framing;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod gpu;
mod health;
mod metrics;
mod observation;
mod probes;
mod python;
mod recording;
mod render;
mod report;
mod stacks;
mod store;
mod summary;
mod target;
mod units;
mod worker;
