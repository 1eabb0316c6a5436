//! Turns captured stacks into named frames. Unwinding happens at once, so that raw stack bytes are
//! never kept; naming waits until a stack is known to matter.

mod binary;

mod space;
mod symbols;

mod truncation;
mod unwind;

pub use self::binary::{Binaries, Binary};
pub use self::space::{AddressSpace, Allocator, Module};
pub use self::symbols::Symbolizer;

pub use self::unwind::{Unwound, unwind};
