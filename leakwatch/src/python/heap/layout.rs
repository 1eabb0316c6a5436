//! Where an interpreter's objects begin, and how they are laid out.

use crate::observation::TorchVtables;
use crate::python::layout::Offsets;
use crate::stacks::AddressSpace;

/// All that a scan needs to know of an interpreter, so that it can run on another thread.
#[derive(Clone, Copy)]
pub struct Heap {
    pub(super) offsets: &'static Offsets,
    pub(super) runtime: u64,
    pub(super) interpreter: u64,
    pub(super) thread_list: u64,
    pub(super) torch: Option<TorchVtables>,
    pub(super) is_users_only: bool,
}

impl TorchVtables {
    pub fn find(space: &AddressSpace) -> Option<Self> {
        /// An object points past the first two entries of its class's table.
        const FIRST_METHOD: u64 = 16;
        let module = space
            .modules()
            .iter()
            .find(|module| module.binary.name() == "libc10.so")?;
        let vtable = |name| {
            Some(
                module
                    .binary
                    .exported(name)?
                    .wrapping_add(module.bias)
                    .wrapping_add(FIRST_METHOD),
            )
        };
        Some(Self {
            tensor: vtable("_ZTVN3c1010TensorImplE")?,
            storage: vtable("_ZTVN3c1011StorageImplE")?,
        })
    }
}
