//! Records the current thread's Python frames, which are gone by the time the daemon could look.

use aya_ebpf::helpers::generated::bpf_probe_read_user;
use leakwatch_common::arch::PAGE_SIZE;
use leakwatch_common::{
    ABSENT, POINTER_TAG, PythonFrame, PythonLayout, StackCapture, code_identity,
};

use crate::kernel::{self, layout};

const MAX_THREADS_SEARCHED: u32 = 64;

/// Unlike `kernel::read_user` this has no branch, which the verifier would follow for each frame.
#[inline(always)]
fn word(base: u64, offset: u32) -> u64 {
    let mut value = 0_u64;
    // SAFETY: the destination holds eight bytes, which the helper zeroes if the source is bad.
    unsafe { bpf_probe_read_user((&raw mut value).cast(), 8, (base + u64::from(offset)) as _) };
    value
}

/// The thread's own state, not the GIL holder's: torch allocates with the GIL released.
#[inline(always)]
fn thread_state(python: &PythonLayout) -> u64 {
    let thread_pointer: u64 = kernel::read(kernel::current_task(), layout!(task_thread_pointer));
    if python.state_slot != ABSENT {
        return word(
            thread_pointer.wrapping_add_signed((python.state_slot as i32).into()),
            0,
        );
    }
    let mut state = word(python.thread_list, 0);
    for _ in 0..MAX_THREADS_SEARCHED {
        // Python knows a thread by libc's descriptor of it, which lies at the thread pointer or just below.
        if state == 0
            || thread_pointer.wrapping_sub(word(state, python.state_thread_id)) < PAGE_SIZE
        {
            return state;
        }
        state = word(state, python.state_next);
    }
    0
}

#[inline(always)]
fn frame_of(python: &PythonLayout, state: u64) -> u64 {
    let frame = word(state, python.state_frame);
    if python.cframe_frame == ABSENT {
        frame
    } else {
        word(frame, python.cframe_frame)
    }
}

#[inline(never)]
fn innermost_frame(python: &PythonLayout) -> u64 {
    if python.thread_list == 0 {
        0
    } else {
        frame_of(python, thread_state(python))
    }
}

/// Whether a frame's function is named like those from which torch enters its autograd engine:
/// `_engine_run_backward`, or in older versions `backward` and `grad`. The daemon checks the whole name and the file.
#[inline(always)]
fn may_run_backward(python: &PythonLayout, frame: u64) -> bool {
    let code = word(frame, python.frame_code) & !POINTER_TAG;
    let name = word(word(code, python.code_name), python.string_data).to_le_bytes();
    matches!(
        &name,
        b"_engine_" | b"backward" | [b'g', b'r', b'a', b'd', 0, ..]
    )
}

/// The innermost frame of the one thread that waits in a backward pass. With several there is no telling whose work
/// the current thread does, and the result is 0.
#[inline(never)]
fn waiting_frame(python: &PythonLayout) -> u64 {
    let mut state = word(python.thread_list, 0);
    let mut found = 0;
    for _ in 0..MAX_THREADS_SEARCHED {
        if state == 0 {
            return found;
        }
        let frame = frame_of(python, state);
        if may_run_backward(python, frame) {
            if found != 0 {
                return 0;
            }
            found = frame;
        }
        state = word(state, python.state_next);
    }
    0
}

/// Tells the current line and its nearest callers from others, for a fraction of what a stack costs.
#[inline(always)]
pub fn fingerprint(python: &PythonLayout, salt: u64) -> u64 {
    const FRAMES: u32 = 5;
    const MIX: u64 = 0x9E37_79B9_7F4A_7C15;
    let (mut frame, mut hash) = (innermost_frame(python), salt.wrapping_mul(MIX));
    for _ in 0..FRAMES {
        if frame == 0 {
            break;
        }
        hash = (hash.rotate_left(23) ^ u64::from(word(frame, python.frame_instruction) as u32))
            .wrapping_mul(MIX);
        frame = word(frame, python.frame_previous);
    }
    hash >> 32
}

#[inline(always)]
pub fn walk(python: &PythonLayout, stack: &mut StackCapture) {
    let mut frame = innermost_frame(python);
    stack.python_borrowed = (frame == 0).into();
    if frame == 0 && python.thread_list != 0 {
        frame = waiting_frame(python);
    }
    stack.python_depth = 0;
    for slot in &mut stack.python {
        if frame == 0 {
            break;
        }
        let code = word(frame, python.frame_code) & !POINTER_TAG;
        *slot = PythonFrame {
            code,
            instruction: word(frame, python.frame_instruction),
            first_variable: word(frame, python.frame_locals) & !POINTER_TAG,
            identity: code_identity(
                word(code, python.code_filename),
                word(code, python.code_line_table),
            ),
            marker: word(frame, python.frame_marker) as u32 & 0xff,
        };
        stack.python_depth += 1;
        frame = word(frame, python.frame_previous);
    }
    stack.python_cut = (frame != 0).into();
}
