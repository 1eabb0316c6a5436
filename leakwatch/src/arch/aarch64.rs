//! arm64.

use framehop::aarch64::PtrAuthMask;
use framehop::aarch64::UnwindRegsAarch64 as UnwindRegisters;
pub use framehop::aarch64::{CacheAarch64 as UnwindCache, UnwinderAarch64 as Unwinder};
use framehop::{Error, FrameAddress, Unwinder as _};
use leakwatch_common::StackCapture;

use super::{Call, Placement};

pub static PROGRAMS: &[u8] = aya::include_bytes_aligned!("../probes/leakwatch.aarch64.bpf.o");
pub const SYSCALL_PREFIX: &str = "__arm64_sys_";
/// The programs that hear of page faults, each with where it is attached.
pub const FAULT_TRACEPOINTS: &[(&str, &str)] = &[];
pub const FAULT_FUNCTIONS: &[(&str, &str)] = &[("on_abort", "do_mem_abort")];
pub const FAULT_PROBES_NEED: &str = "CONFIG_DYNAMIC_FTRACE_WITH_DIRECT_CALLS, from Linux 6.4";
/// `brk #5`, with which the kernel marks a probe.
pub const TRAP: &[u8] = &0xd420_00a0_u32.to_le_bytes();
/// The path to the user's thread pointer within `task_struct`.
pub const THREAD_POINTER_FIELD: &[&str] = &["thread", "uw", "tp_value"];
/// libc's descriptor of a thread ends where the thread pointer points.
pub const DESCRIPTOR_LIES_BELOW: bool = true;
pub const WATCHPOINT_PRECEDES_STORE: bool = true;

pub fn fill(buffer: &mut [u8]) {
    buffer.fill(1);
}

/// Perf's mask for the registers that [`set_pointers`] takes.
pub const PERF_POINTERS: u64 = 0b1111 << 29;

pub fn set_pointers(stack: &mut StackCapture, sampled: &[u64]) -> Option<()> {
    [
        stack.frame_pointer,
        stack.link_register,
        stack.stack_pointer,
        stack.instruction_pointer,
    ] = *sampled.first_chunk()?;
    Some(())
}

/// Code is mapped below 2^48. A signed return address has its signature above.
const CODE_ADDRESS: PtrAuthMask = PtrAuthMask((1 << 48) - 1);

pub fn unwind_registers(
    _: FrameAddress,
    stack_pointer: u64,
    capture: &StackCapture,
) -> UnwindRegisters {
    UnwindRegisters::new_with_ptr_auth_mask(
        CODE_ADDRESS,
        capture.link_register,
        stack_pointer,
        capture.frame_pointer,
    )
}

/// Whether the stack pointer that unwinding has come to can be `known`.
pub fn may_be_frame(unwound: u64, known: u64) -> bool {
    unwound <= known
}

/// Every function that calls another keeps a frame record, so only the innermost needs its tables. framehop cannot
/// read those of code that signs its return address, and would lose the stack pointer there.
pub fn unwind_frame<Bytes: std::ops::Deref<Target = [u8]>>(
    unwinder: &Unwinder<Bytes>,
    address: FrameAddress,
    registers: &mut UnwindRegisters,
    cache: &mut UnwindCache,
    read: &mut impl FnMut(u64) -> Result<u64, ()>,
) -> Result<Option<u64>, Error> {
    if !address.is_return_address() {
        return unwinder.unwind_frame(address, registers, cache, read);
    }
    let record = registers.fp();
    if record == 0 {
        return Ok(None);
    }
    if record < registers.sp() {
        return Err(Error::FramepointerUnwindingMovedBackwards);
    }
    let mut word =
        |offset| read(record.wrapping_add(offset)).map_err(|()| Error::CouldNotReadStack(record));
    registers.set_fp(word(0)?);
    registers.set_lr(word(8)?);
    // The least that it can be: a frame's variables lie above its record.
    registers.set_sp(record.wrapping_add(16));
    Ok(Some(registers.lr()))
}

fn instruction(code: &[u8]) -> Option<u32> {
    code.first_chunk().copied().map(u32::from_le_bytes)
}

/// Always the entries themselves. The kernel emulates only branches, and a function seldom has one before it has
/// moved the stack pointer.
pub fn probe_placements(
    text: &[u8],
    text_address: u64,
    entries: &[u64],
    _arguments: usize,
) -> Vec<Placement> {
    // b and bl; cbz, cbnz, tbz and tbnz
    let is_branch =
        |word: u32| word & 0x7c00_0000 == 0x1400_0000 || word & 0x7c00_0000 == 0x3400_0000;
    let first = |entry: u64| instruction(text.get(entry.checked_sub(text_address)? as usize..)?);
    let place = |&address: &u64| Placement {
        address,
        emulated: first(address).is_some_and(is_branch),
    };
    entries.iter().map(place).collect()
}

pub const MAX_INSTRUCTION_BYTES: u64 = 4;
pub const MAX_CALL_BYTES: usize = 4;

/// The call instruction with which `code` ends at address `end`, if it does.
pub fn call_ending(code: &[u8], end: u64) -> Option<Call> {
    match instruction(code)? {
        // bl, with a signed count of instructions in its low 26 bits
        word if word >> 26 == 0b10_0101 => Some(Call::Direct(
            end.wrapping_add_signed(i64::from((word << 6) as i32 >> 4) - 4),
        )),
        // blr
        word if word & 0xffff_fc1f == 0xd63f_0000 => Some(Call::Indirect),
        _ => None,
    }
}

/// Functions of our own on which the cost of each kind of trap is timed.
pub mod specimen {
    use std::arch::naked_asm;

    // SAFETY: each body is a complete function that preserves all callee-saved registers.
    #[unsafe(naked)]
    pub extern "C" fn emulated(_: u64) {
        naked_asm!("b 2f", "2: ret")
    }

    #[unsafe(naked)]
    pub extern "C" fn stepped(_: u64) {
        naked_asm!("cmp x0, #0", "ret")
    }

    #[unsafe(naked)]
    pub extern "C" fn returning(_: u64) {
        naked_asm!("b 2f", "2: mov x0, #0", "ret")
    }
}
