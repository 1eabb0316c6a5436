//! x86-64.

use std::collections::BTreeSet;

use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, OpAccess,
    Register,
};

use framehop::x86_64::UnwindRegsX86_64 as UnwindRegisters;
pub use framehop::x86_64::{CacheX86_64 as UnwindCache, UnwinderX86_64 as Unwinder};
use framehop::{Error, FrameAddress, Unwinder as _};
use leakwatch_common::StackCapture;

use super::{Call, Placement};

pub static PROGRAMS: &[u8] = aya::include_bytes_aligned!("../probes/leakwatch.x86_64.bpf.o");
pub const SYSCALL_PREFIX: &str = "__x64_sys_";
/// The programs that hear of page faults, each with where it is attached.
pub const FAULT_TRACEPOINTS: &[(&str, &str)] = &[
    ("on_user_fault", "page_fault_user"),
    ("on_kernel_fault", "page_fault_kernel"),
];
pub const FAULT_FUNCTIONS: &[(&str, &str)] = &[];
pub const FAULT_PROBES_NEED: &str = "CONFIG_BPF_EVENTS";
/// `int3`, with which the kernel or a debugger marks a probe.
pub const TRAP: &[u8] = &[0xcc];
/// The path to the user's thread pointer within `task_struct`.
pub const THREAD_POINTER_FIELD: &[&str] = &["thread", "fsbase"];
/// libc's descriptor of a thread begins where the thread pointer points.
pub const DESCRIPTOR_LIES_BELOW: bool = false;
pub const WATCHPOINT_PRECEDES_STORE: bool = false;

/// With the instruction that libc and the kernel use for large blocks.
pub fn fill(buffer: &mut [u8]) {
    // SAFETY: it writes the buffer's bytes and no others.
    unsafe {
        std::arch::asm!(
            "rep stosb",
            inout("rdi") buffer.as_mut_ptr() => _,
            inout("rcx") buffer.len() => _,
            in("al") 1_u8,
            options(nostack, preserves_flags),
        );
    }
}

/// Perf's mask for the registers that [`set_pointers`] takes.
pub const PERF_POINTERS: u64 = 0b111 << 6;

pub fn set_pointers(stack: &mut StackCapture, sampled: &[u64]) -> Option<()> {
    [
        stack.frame_pointer,
        stack.stack_pointer,
        stack.instruction_pointer,
    ] = *sampled.first_chunk()?;
    Some(())
}

pub fn unwind_registers(
    address: FrameAddress,
    stack_pointer: u64,
    capture: &StackCapture,
) -> UnwindRegisters {
    UnwindRegisters::new(address.address(), stack_pointer, capture.frame_pointer)
}

/// Whether the stack pointer that unwinding has come to can be `known`.
pub fn may_be_frame(unwound: u64, known: u64) -> bool {
    unwound == known
}

/// By the unwind tables, since libc, CPython and torch keep no frame pointers.
pub fn unwind_frame<Bytes: std::ops::Deref<Target = [u8]>>(
    unwinder: &Unwinder<Bytes>,
    address: FrameAddress,
    registers: &mut UnwindRegisters,
    cache: &mut UnwindCache,
    read: &mut impl FnMut(u64) -> Result<u64, ()>,
) -> Result<Option<u64>, Error> {
    unwinder.unwind_frame(address, registers, cache, read)
}

/// For each function entry in `text`, the cheapest place to probe that is provably the same as the
/// entry: every call passes it exactly once, with its `arguments` and stack pointer untouched.
pub fn probe_placements(
    text: &[u8],
    text_address: u64,
    entries: &[u64],
    arguments: usize,
) -> Vec<Placement> {
    let mut jumped_to = BTreeSet::new();
    let near_an_entry = |target: u64| {
        entries
            .iter()
            .any(|entry| (entry + 1..entry + 128).contains(&target))
    };
    for instruction in Decoder::with_ip(64, text, text_address, DecoderOptions::NONE) {
        if near_an_entry(instruction.near_branch_target()) {
            jumped_to.insert(instruction.near_branch_target());
        }
    }
    let place = |entry: u64| {
        let body = text.get(usize::try_from(entry.checked_sub(text_address)?).ok()?..)?;
        for instruction in Decoder::with_ip(64, body, entry, DecoderOptions::NONE)
            .into_iter()
            .take(8)
        {
            if instruction.ip() != entry && jumped_to.contains(&instruction.ip()) {
                break;
            }
            if is_emulated(&instruction) {
                return Some(Placement {
                    address: instruction.ip(),
                    emulated: true,
                });
            }
            if !leaves_call_intact(&instruction, arguments) {
                break;
            }
        }
        None
    };
    entries
        .iter()
        .map(|&entry| {
            place(entry).unwrap_or(Placement {
                address: entry,
                emulated: false,
            })
        })
        .collect()
}

/// Nops are left out: since Linux 6.18 a probed one may become a system call, which seccomp sees.
fn is_emulated(instruction: &Instruction) -> bool {
    (instruction.code() == Code::Push_r64 && instruction.len() <= 2)
        || instruction.is_jcc_short_or_near()
        || instruction.is_jmp_short_or_near()
}

fn leaves_call_intact(instruction: &Instruction, arguments: usize) -> bool {
    let needed = &[
        Register::RSP,
        Register::RDI,
        Register::RSI,
        Register::RDX,
        Register::RCX,
        Register::R8,
    ][..=arguments];
    let writes = |access| {
        !matches!(
            access,
            OpAccess::None | OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess
        )
    };
    let mut factory = InstructionInfoFactory::new();
    let info = factory.info(instruction);
    instruction.flow_control() == FlowControl::Next
        && !info
            .used_memory()
            .iter()
            .any(|memory| writes(memory.access()))
        && !info
            .used_registers()
            .iter()
            .any(|used| writes(used.access()) && needed.contains(&used.register().full_register()))
}

pub const MAX_INSTRUCTION_BYTES: u64 = 15;
pub const MAX_CALL_BYTES: usize = 7;

/// The call instruction with which `code` ends at address `end`, if it does.
pub fn call_ending(code: &[u8], end: u64) -> Option<Call> {
    [5, 6, 2, 3, 7, 4].into_iter().find_map(|length: usize| {
        let start = end.checked_sub(length as u64)?;
        let instruction = Decoder::with_ip(
            64,
            code.get(code.len().checked_sub(length)?..)?,
            start,
            DecoderOptions::NONE,
        )
        .decode();
        match instruction.flow_control() {
            _ if instruction.len() != length => None,
            _ if instruction.is_call_near() => Some(Call::Direct(instruction.near_branch_target())),
            FlowControl::IndirectCall => Some(Call::Indirect),
            _ => None,
        }
    })
}

/// Functions of our own on which the cost of each kind of trap is timed.
pub mod specimen {
    use std::arch::naked_asm;

    // SAFETY: each body is a complete function that preserves all callee-saved registers.
    #[unsafe(naked)]
    pub extern "C" fn emulated(_: u64) {
        naked_asm!("push rbx", "pop rbx", "ret")
    }

    #[unsafe(naked)]
    pub extern "C" fn stepped(_: u64) {
        naked_asm!("test rdi, rdi", "ret")
    }

    #[unsafe(naked)]
    pub extern "C" fn returning(_: u64) {
        naked_asm!("push rbp", "pop rbp", "xor eax, eax", "ret")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placement(code: &[u8]) -> (u64, bool) {
        let found = probe_placements(code, 0x1000, &[0x1000], 3)[0];
        (found.address - 0x1000, found.emulated)
    }

    #[test]
    fn moves_past_instructions_that_change_nothing_needed() {
        assert_eq!(placement(&[0x55, 0xc3]), (0, true));
        // endbr64; test rdi,rdi; je
        assert_eq!(
            placement(&[0xf3, 0x0f, 0x1e, 0xfa, 0x48, 0x85, 0xff, 0x74, 0x00, 0xc3]),
            (7, true)
        );
    }

    #[test]
    fn stays_at_the_entry_without_proof() {
        // mov edi,esi; push rbp
        assert_eq!(placement(&[0x89, 0xf7, 0x55, 0xc3]), (0, false));
        // sub rsp,8; push rbp
        assert_eq!(placement(&[0x48, 0x83, 0xec, 0x08, 0x55, 0xc3]), (0, false));
        // test rdi,rdi; again: push rbp; jmp again
        assert_eq!(placement(&[0x48, 0x85, 0xff, 0x55, 0xeb, 0xfd]), (0, false));
    }
}
