//! Reads the Python frames of a thread that stands still, as the kernel program of the same purpose does.

use leakwatch_common::{
    ABSENT, POINTER_TAG, PythonFrame, PythonLayout, StackCapture, code_identity,
};

use crate::observation::{PAGE_SIZE, Pid};
use crate::target::Memory;

const MAX_THREADS_SEARCHED: usize = 256;

/// The words at some offsets of one object, for one read. Zeros if it cannot be read.
fn words<const N: usize>(memory: &Memory, base: u64, offsets: [u32; N]) -> [u64; N] {
    let known = offsets.into_iter().filter(|offset| *offset != ABSENT);
    let (first, last) = (known.clone().min().unwrap_or(0), known.max().unwrap_or(0));
    let mut bytes = vec![0; (last - first) as usize + 8];
    let _ = memory.read(base.wrapping_add(first.into()), &mut bytes);
    offsets.map(|offset| {
        bytes
            .get((offset - first) as usize..)
            .and_then(<[u8]>::first_chunk)
            .map_or(0, |word| u64::from_ne_bytes(*word))
    })
}

/// An address inside glibc's descriptor of the thread, which Python knows the thread by.
fn robust_list(thread: Pid) -> u64 {
    let (mut head, mut length) = (0_u64, 0_usize);
    // SAFETY: the call writes only to these two.
    unsafe {
        libc::syscall(
            libc::SYS_get_robust_list,
            thread,
            &raw mut head,
            &raw mut length,
        )
    };
    head
}

fn innermost_frame(python: &PythonLayout, memory: &Memory, thread: Pid) -> u64 {
    let (inside, [mut state]) = (robust_list(thread), words(memory, python.thread_list, [0]));
    for _ in 0..MAX_THREADS_SEARCHED {
        if state == 0 {
            break;
        }
        let [next, descriptor, frame] = words(
            memory,
            state,
            [
                python.state_next,
                python.state_thread_id,
                python.state_frame,
            ],
        );
        if descriptor != 0 && inside.wrapping_sub(descriptor) < PAGE_SIZE {
            return if python.cframe_frame == ABSENT {
                frame
            } else {
                words(memory, frame, [python.cframe_frame])[0]
            };
        }
        state = next;
    }
    0
}

pub fn walk(python: &PythonLayout, memory: &Memory, thread: Pid, stack: &mut StackCapture) {
    if python.thread_list == 0 {
        return;
    }
    let mut frame = innermost_frame(python, memory, thread);
    for slot in &mut stack.python {
        if frame == 0 {
            break;
        }
        let offsets = [
            python.frame_code,
            python.frame_instruction,
            python.frame_locals,
            python.frame_marker,
            python.frame_previous,
        ];
        let [code, instruction, first_variable, marker, previous] = words(memory, frame, offsets);
        let code = code & !POINTER_TAG;
        let [filename, line_table] =
            words(memory, code, [python.code_filename, python.code_line_table]);
        *slot = PythonFrame {
            code,
            instruction,
            first_variable: first_variable & !POINTER_TAG,
            identity: code_identity(filename, line_table),
            marker: marker as u32 & 0xff,
        };
        stack.python_depth += 1;
        frame = previous;
    }
    stack.python_cut = (frame != 0).into();
}
