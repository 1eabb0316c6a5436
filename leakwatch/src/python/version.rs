//! Which Python a process runs, judged by what its binaries export, so stripping does not matter.

use leakwatch_common::ABSENT;

use super::layout::Offsets;
use super::offsets::VERSIONS;
use crate::stacks::{AddressSpace, Binary};

#[derive(Clone)]
pub struct Runtime {
    /// The folder above the interpreter's own: what lies in its `bin` and `lib` is not the user's code.
    pub prefix: String,
    /// Of `_PyRuntime`.
    pub(super) address: u64,
    pub(super) offsets: &'static Offsets,
    /// From libc's descriptor of a thread up to the thread pointer.
    pub(super) descriptor_distance: Option<u32>,
}

/// Names an interpreter whose frames cannot be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unsupported(pub String);

impl Runtime {
    /// For an interpreter that tells its version and the address itself.
    #[cfg(any(test, fuzzing))]
    pub fn at(minor: u32, address: u64) -> Option<Self> {
        Some(Self {
            prefix: String::new(),
            descriptor_distance: None,
            address,
            offsets: VERSIONS.iter().find(|offsets| offsets.minor == minor)?,
        })
    }

    /// `None` if the process has no Python in it.
    pub fn find(space: &AddressSpace) -> Option<Result<Self, Unsupported>> {
        // The interpreter is a libpython, or is linked into the program, which is mapped first.
        let modules = space.modules().iter().enumerate();
        let mut candidates =
            modules.filter(|(index, module)| *index == 0 || module.binary.name().contains("py"));
        candidates.find_map(|(_, module)| {
            let binary = &module.binary;
            if binary.exported("Py_GetVersion").is_none() {
                return binary
                    .exported("PyPy_GetVersion")
                    .map(|_| Err(Unsupported("PyPy".into())));
            }
            let prefix = binary
                .path
                .rsplitn(3, '/')
                .last()
                .unwrap_or_default()
                .to_owned();
            Some(identify(binary).map(|(runtime, offsets)| Self {
                prefix,
                address: runtime.wrapping_add(module.bias),
                descriptor_distance: descriptor_distance(space),
                offsets,
            }))
        })
    }
}

fn descriptor_distance(space: &AddressSpace) -> Option<u32> {
    if !crate::arch::DESCRIPTOR_LIES_BELOW {
        return Some(0);
    }
    // glibc has exported this for debuggers since 2.34.
    let libc = &space
        .modules()
        .iter()
        .find(|module| module.binary.name().starts_with("libc.so"))?
        .binary;
    let size = libc.bytes_at(libc.exported("_thread_db_sizeof_pthread")?, 4)?;
    Some(bytemuck::pod_read_unaligned(size))
}

fn identify(binary: &Binary) -> Result<(u64, &'static Offsets), Unsupported> {
    // `Py_Version` came with 3.11. Before that, each version is known by a function that it added.
    const ADDED: [(&str, u32); 3] = [
        ("PyIter_Send", 10),
        ("PyFrame_GetCode", 9),
        ("PyCode_NewWithPosOnlyArgs", 8),
    ];
    let stated = binary
        .exported("Py_Version")
        .and_then(|address| binary.bytes_at(address, 4))
        .map(|bytes| bytes[2].into());
    let minor = stated.or_else(|| {
        ADDED
            .iter()
            .find(|(name, _)| binary.exported(name).is_some())
            .map(|(_, minor)| *minor)
    });
    let minor = minor.ok_or_else(|| Unsupported("a CPython older than 3.8".into()))?;
    let find = |runtime: u64| {
        let is_free_threaded = |offset: u32| {
            offset != ABSENT && binary.bytes_at(runtime + u64::from(offset), 1) == Some(&[1])
        };
        let fits = |offsets: &&Offsets| {
            offsets.minor == minor
                && is_free_threaded(offsets.published_free_threaded) == (offsets.free_threaded == 1)
        };
        Some((runtime, VERSIONS.iter().find(fits)?))
    };
    binary
        .exported("_PyRuntime")
        .and_then(find)
        .ok_or_else(|| Unsupported(format!("CPython 3.{minor}")))
}
