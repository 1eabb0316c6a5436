//! Decides. Records go in; commands and reports come out. There is no I/O here, and no clock.

pub mod autograd;
pub mod blame;
mod contribution;
pub mod evidence;
pub mod holdings;
pub mod investigation;
mod limits;
pub mod policy;
pub mod series;
pub mod site;
pub mod trend;
pub mod watch;
