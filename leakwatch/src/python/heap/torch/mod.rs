//! PyTorch's C++ objects. Their layouts differ between releases and builds, so each known one is checked
//! against the live objects, and an object that fits none gives no number.

mod layout;
mod layouts;
mod nodes;
mod tensor;

pub use self::nodes::NodeLayout;
pub use self::tensor::Tensor;
