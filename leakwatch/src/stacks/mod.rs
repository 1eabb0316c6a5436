//! Turns captured stacks into named frames. Unwinding happens at once, so that raw stack bytes are
//! never kept; naming waits until a stack is known to matter.

mod binary;
mod merge;
mod space;
mod symbols;
mod table;
mod truncation;
mod unwind;

pub use self::binary::{Binaries, Binary};
pub use self::space::{AddressSpace, Allocator};
pub use self::symbols::Symbolizer;
pub use self::table::StackTable;
pub use self::unwind::{Unwound, unwind};
