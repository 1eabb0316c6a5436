//! Everything in the daemon that is specific to the processor.

#[cfg(not(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("leakwatch runs on Linux only, on x86-64 or arm64");

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod native;

pub use self::native::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    pub address: u64,
    /// The kernel emulates this instruction, which is several times cheaper than stepping it.
    pub emulated: bool,
}

pub enum Call {
    Direct(u64),
    Indirect,
}
