//! The code that one process has mapped, and unwinding through it from `.eh_frame`.

use std::ops::Range;
use std::sync::Arc;

use framehop::{FrameAddress, Module as UnwindModule, Unwinder as _};
use leakwatch_common::StackCapture;

use super::binary::{Binaries, Binary, Bytes};
use crate::arch::{UnwindCache, UnwindRegisters, Unwinder};
use crate::observation::PAGE_SIZE;
use crate::target::Process;

const MAX_NATIVE_FRAMES: usize = 192;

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
    unwinder: Unwinder<Bytes>,
}

#[derive(Clone)]
pub enum Allocator {
    Glibc(Arc<Binary>),
    /// Named for the user.
    Other(String),
}

/// Innermost first: each frame's file, and an address within its current instruction.
pub struct Unwound<'a> {
    pub frames: Vec<(&'a Arc<Binary>, u64)>,
    pub reached_the_end: bool,
}

impl AddressSpace {
    pub fn refresh(&mut self, process: &Process, binaries: &mut Binaries) {
        let Ok(regions) = process.regions() else { return };
        let code = regions.iter().filter(|region| region.executable);
        let current: Vec<_> = code
            .filter_map(|region| {
                let binary = binaries.get(process, region)?;
                Some(Module { range: region.range.clone(), bias: binary.bias(region)?, binary })
            })
            .collect();
        // A process that has just ended shows no mappings, but its last stacks may still be queued.
        if current.is_empty() {
            return;
        }
        let lacks = |modules: &[Module], module: &Module| {
            !modules.iter().any(|other| other.range == module.range && Arc::ptr_eq(&other.binary, &module.binary))
        };
        for gone in self.modules.iter().filter(|module| lacks(&current, module)) {
            self.unwinder.remove_module(gone.range.start);
        }
        for Module { range, bias, binary } in current.iter().filter(|module| lacks(&self.modules, module)) {
            let base = bias.wrapping_add(binary.base_address());
            self.unwinder.add_module(UnwindModule::new(String::new(), range.clone(), base, binary.unwind_sections()));
        }
        self.modules = current;
    }

    pub fn modules(&self) -> &[Module] {
        &self.modules
    }

    fn module_at(&self, address: u64) -> Option<&Module> {
        let candidate = self.modules.get(self.modules.partition_point(|module| module.range.end <= address))?;
        candidate.range.contains(&address).then_some(candidate)
    }

    /// Whose malloc the process calls. A preloaded one cannot be told from one that some library
    /// merely links, but the heap then shows which it is.
    pub fn allocator(&self) -> Allocator {
        let named = |prefixes: &[&str]| {
            let mut binaries = self.modules.iter().map(|module| &module.binary);
            binaries.find(|binary| prefixes.iter().any(|prefix| binary.name().starts_with(prefix)))
        };
        match (named(&["libjemalloc", "libtcmalloc", "libmimalloc", "ld-musl"]), named(&["libc.so.6", "libc-2."])) {
            (Some(other), _) if other.exported("malloc").is_some() => Allocator::Other(other.name().to_owned()),
            (_, Some(glibc)) => Allocator::Glibc(glibc.clone()),
            _ => Allocator::Other("a statically linked allocator".to_owned()),
        }
    }

    pub fn unwind(&self, capture: &StackCapture, cache: &mut UnwindCache) -> Unwound<'_> {
        let first_page = capture.stack_pointer & !(PAGE_SIZE - 1);
        let copied = &capture.memory[..(capture.pages as usize * PAGE_SIZE as usize).min(capture.memory.len())];
        let mut read = |address: u64| {
            let bytes =
                copied.get(address.wrapping_sub(first_page) as usize..).and_then(<[u8]>::first_chunk).ok_or(())?;
            let word = u64::from_ne_bytes(*bytes);
            // While our return probe is armed, the allocator's return address points at a trampoline.
            let is_replaced = address == capture.replaced_slot && self.module_at(word).is_none();
            Ok(if is_replaced { capture.replaced_return } else { word })
        };
        let mut registers =
            UnwindRegisters::new(capture.instruction_pointer, capture.stack_pointer, capture.frame_pointer);
        let mut address = FrameAddress::from_instruction_pointer(capture.instruction_pointer);
        let mut unwound = Unwound { frames: Vec::with_capacity(64), reached_the_end: false };
        while unwound.frames.len() < MAX_NATIVE_FRAMES
            && let Some(module) = self.module_at(address.address_for_lookup())
        {
            unwound.frames.push((&module.binary, address.address_for_lookup().wrapping_sub(module.bias)));
            match self.unwinder.unwind_frame(address, &mut registers, cache, &mut read) {
                Ok(Some(caller)) if let Some(caller) = FrameAddress::from_return_address(caller) => address = caller,
                Ok(_) => unwound.reached_the_end = true,
                Err(_) => break,
            }
            if unwound.reached_the_end {
                break;
            }
        }
        unwound
    }
}
