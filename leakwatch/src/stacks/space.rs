//! The code that one process has mapped.

use std::ops::Range;
use std::sync::Arc;

use framehop::{Module as UnwindModule, Unwinder as _};

use super::binary::{Binaries, Binary, Bytes};
use crate::arch::Unwinder;
use crate::target::{FileError, Memory, Process};

#[derive(Clone)]
pub struct Module {
    range: Range<u64>,
    /// The process's addresses less the file's own.
    pub bias: u64,
    pub binary: Arc<Binary>,
}

#[derive(Clone, Default)]
pub struct AddressSpace {
    /// In order of address.
    modules: Vec<Module>,
    pub(super) unwinder: Unwinder<Bytes>,
    /// The paths of mapped code that could not be opened.
    pub unreadable: Vec<(String, FileError)>,
}

#[derive(Clone)]
pub enum Allocator {
    Glibc(Arc<Binary>),
    Other(Arc<Binary>),
    /// Linked into the program, where it is not traced.
    Static,
    /// It may lie in a file that could not be opened.
    Unknown,
}

impl AddressSpace {
    pub fn refresh(&mut self, process: &Process, binaries: &mut Binaries) {
        let Ok(regions) = process.regions() else {
            return;
        };
        let code = regions.iter().filter(|region| region.executable);
        self.unreadable.clear();
        let current: Vec<_> = code
            .filter_map(|region| {
                let opened = binaries.get(process, region)?;
                let binary = opened
                    .inspect_err(|error| self.unreadable.push((region.path().to_owned(), *error)))
                    .ok()?;
                Some(Module {
                    range: region.range.clone(),
                    bias: binary.bias(region)?,
                    binary,
                })
            })
            .collect();
        // A process that has just ended shows no mappings, but its last stacks may still be queued.
        if current.is_empty() {
            return;
        }
        let lacks = |modules: &[Module], module: &Module| {
            !modules.iter().any(|other| {
                other.range == module.range && Arc::ptr_eq(&other.binary, &module.binary)
            })
        };
        for gone in self.modules.iter().filter(|module| lacks(&current, module)) {
            self.unwinder.remove_module(gone.range.start);
        }
        for Module {
            range,
            bias,
            binary,
        } in current.iter().filter(|module| lacks(&self.modules, module))
        {
            let base = bias.wrapping_add(binary.base_address());
            self.unwinder.add_module(UnwindModule::new(
                String::new(),
                range.clone(),
                base,
                binary.unwind_sections(),
            ));
        }
        self.modules = current;
    }

    /// As if a process had mapped nothing but `binary`, as `region`.
    #[cfg(any(test, fuzzing))]
    pub fn of_one(binary: Arc<Binary>, region: &crate::target::Region) -> Option<Self> {
        let (range, bias) = (region.range.clone(), binary.bias(region)?);
        let mut unwinder = Unwinder::default();
        let base = bias.wrapping_add(binary.base_address());
        unwinder.add_module(UnwindModule::new(
            String::new(),
            range.clone(),
            base,
            binary.unwind_sections(),
        ));
        Some(Self {
            modules: vec![Module {
                range,
                bias,
                binary,
            }],
            unwinder,
            unreadable: Vec::new(),
        })
    }

    pub fn modules(&self) -> &[Module] {
        &self.modules
    }

    pub(super) fn module_at(&self, address: u64) -> Option<&Module> {
        let candidate = self.modules.get(
            self.modules
                .partition_point(|module| module.range.end <= address),
        )?;
        candidate.range.contains(&address).then_some(candidate)
    }

    /// Whose malloc the process calls.
    pub fn allocator(&self, memory: Option<&Memory>) -> Allocator {
        let named = |prefixes: &'static [&str]| {
            self.modules.iter().filter(move |module| {
                prefixes
                    .iter()
                    .any(|prefix| module.binary.name().starts_with(prefix))
            })
        };
        let (glibc, loader) = (
            named(&["libc.so.6", "libc-2."]).next(),
            named(&["ld-"]).next(),
        );
        // A replacement takes effect only if it was loaded before libc. Its address does not tell: libc may fill a hole above it.
        let follows_glibc = |module: &Module, glibc: &Module| {
            let first = loader.zip(memory).and_then(|(loader, memory)| {
                load_order(loader, memory).find(|bias| [module.bias, glibc.bias].contains(bias))
            });
            first == Some(glibc.bias)
        };
        let is_in_effect = |module: &&Module| {
            glibc.is_none_or(|glibc| module.bias != glibc.bias && !follows_glibc(module, glibc))
                && module.binary.exported("malloc").is_some()
        };
        match (
            named(&[
                "libjemalloc",
                "libtcmalloc",
                "libmimalloc",
                "ld-musl",
                "libc.so",
            ])
            .find(is_in_effect),
            glibc,
        ) {
            (Some(other), _) => Allocator::Other(other.binary.clone()),
            (None, Some(glibc)) => Allocator::Glibc(glibc.binary.clone()),
            (None, None) if self.unreadable.is_empty() && !self.modules.is_empty() => {
                Allocator::Static
            }
            (None, None) => Allocator::Unknown,
        }
    }
}

/// The biases of the first modules in the loader's list, as link.h lays it out.
fn load_order(loader: &Module, memory: &Memory) -> impl Iterator<Item = u64> {
    const FIRST: u64 = 8;
    const NEXT: u64 = 24;
    /// Far more than a program links ahead of libc.
    const MAX_MODULES: usize = 256;
    let word =
        move |address: u64, offset| memory.resident_value::<u64>(address.wrapping_add(offset));
    let debug = loader.binary.exported("_r_debug");
    let first = debug.and_then(|address| word(loader.bias.wrapping_add(address), FIRST));
    std::iter::successors(first, move |entry| word(*entry, NEXT))
        .take(MAX_MODULES)
        .map_while(move |entry| word(entry, 0))
}
