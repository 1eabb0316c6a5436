//! Records and constants that the kernel programs and the daemon share.
#![no_std]

pub mod arch;

/// Declares a record that crosses the kernel boundary as plain bytes.
macro_rules! record {
    ($(#[$doc:meta])* pub struct $name:ident $fields:tt) => {
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy)]
        #[cfg_attr(feature = "user", derive(Debug, bytemuck::Pod, bytemuck::Zeroable))]
        pub struct $name $fields
    };
}

mod device;
mod event;
mod state;

pub use device::*;
pub use event::*;
pub use state::*;
