//! Unwinds a copied stack.

use std::sync::Arc;

use framehop::FrameAddress;
use leakwatch_common::StackCapture;

use super::{AddressSpace, Binary};
use crate::arch::{self, Call, UnwindCache};
use crate::observation::PAGE_SIZE;

const MAX_FRAMES: usize = 192;
const MAX_SCANNED_WORDS: u64 = 512;
/// A whole stack has at least a function, `main` and what started it.
const MIN_BELIEVABLE_DEPTH: usize = 3;

#[derive(Default)]
pub struct Unwound<'a> {
    /// Innermost first: each frame's file, and an address within its current instruction.
    pub frames: Vec<(&'a Arc<Binary>, u64)>,
    pub reached_the_end: bool,
    /// The innermost code had no unwind tables, and its caller was found by searching the stack.
    pub searched: bool,
}

struct Unwinding<'a, 'b> {
    space: &'a AddressSpace,
    capture: &'b StackCapture,
    cache: &'b mut UnwindCache,
}

pub fn unwind<'a>(
    space: &'a AddressSpace,
    capture: &StackCapture,
    cache: &mut UnwindCache,
) -> Unwound<'a> {
    let mut unwinding = Unwinding {
        space,
        capture,
        cache,
    };
    let start = match FrameAddress::from_return_address(capture.instruction_pointer) {
        Some(caller) if capture.returned_from != 0 => caller,
        _ => FrameAddress::from_instruction_pointer(capture.instruction_pointer),
    };
    let mut unwound = unwinding.from(start, capture.stack_pointer);
    if unwound.frames.len() < MIN_BELIEVABLE_DEPTH
        && let Some(mut found) = unwinding.search()
    {
        found.frames.splice(..0, unwound.frames.first().copied());
        unwound = found;
    }
    if unwound.frames.is_empty() {
        crate::health::ReadFailure::Unwind.count();
    }
    unwound
        .frames
        .splice(..0, unwinding.frame(capture.returned_from));
    unwound
}

fn word(capture: &StackCapture, address: u64) -> Option<u64> {
    let copied = capture
        .memory
        .get(..capture.pages as usize * PAGE_SIZE as usize)?;
    let offset = address.wrapping_sub(capture.stack_pointer & !(PAGE_SIZE - 1));
    Some(u64::from_ne_bytes(
        *copied.get(offset as usize..)?.first_chunk()?,
    ))
}

impl<'a> Unwinding<'a, '_> {
    fn frame(&self, address: u64) -> Option<(&'a Arc<Binary>, u64)> {
        self.space
            .module_at(address)
            .map(|module| (&module.binary, address.wrapping_sub(module.bias)))
    }

    /// While our return probe is armed, the allocator's return address points at a trampoline.
    fn caller(&self, found: u64, stack_pointer: u64) -> Option<FrameAddress> {
        let is_replaced = arch::may_be_frame(stack_pointer, self.capture.replaced_frame)
            && self.space.module_at(found).is_none();
        FrameAddress::from_return_address(if is_replaced {
            self.capture.replaced_return
        } else {
            found
        })
    }

    fn from(&mut self, mut address: FrameAddress, stack_pointer: u64) -> Unwound<'a> {
        let mut registers = arch::unwind_registers(address, stack_pointer, self.capture);
        let mut read = |address| word(self.capture, address).ok_or(());
        let mut unwound = Unwound::default();
        while unwound.frames.len() < MAX_FRAMES
            && !unwound.reached_the_end
            && let Some(frame) = self.frame(address.address_for_lookup())
        {
            unwound.frames.push(frame);
            match arch::unwind_frame(
                &self.space.unwinder,
                address,
                &mut registers,
                self.cache,
                &mut read,
            ) {
                Ok(Some(caller)) if let Some(caller) = self.caller(caller, registers.sp()) => {
                    address = caller
                }
                Ok(_) => unwound.reached_the_end = true,
                Err(_) => break,
            }
        }
        unwound
    }

    /// musl and generated code have no unwind tables. The way out is the first word on the stack
    /// that follows a call, and from which unwinding leads to another such address.
    fn search(&mut self) -> Option<Unwound<'a>> {
        let call_before = |(binary, last_byte): (&Arc<Binary>, u64)| {
            let start = last_byte.checked_sub(arch::MAX_CALL_BYTES as u64 - 1)?;
            arch::call_ending(binary.bytes_at(start, arch::MAX_CALL_BYTES)?, last_byte + 1)
        };
        (0..MAX_SCANNED_WORDS).find_map(|index| {
            let slot = self.capture.stack_pointer.wrapping_add(index * 8);
            let (found, above) = (word(self.capture, slot)?, slot.wrapping_add(8));
            // Any other word that is no address of code would pass for the trampoline.
            let address = match above == self.capture.replaced_frame {
                true => self.caller(found, above)?,
                false => FrameAddress::from_return_address(found)?,
            };
            let frame = self.frame(address.address_for_lookup())?;
            let call = call_before(frame)?;
            let mut found = self.from(address, above);
            found.frames.get(1).copied().and_then(call_before)?;
            if let Call::Direct(callee) = call {
                found.frames.insert(0, (frame.0, callee));
            }
            Some(Unwound {
                searched: true,
                ..found
            })
        })
    }
}
