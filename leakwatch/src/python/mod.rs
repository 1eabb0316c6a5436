//! CPython from outside: finds the interpreter, tells the kernel how to walk its frames, and names them.

mod code;
pub mod heap;
mod layout;
pub mod lines;
mod offsets;
mod version;

use std::collections::HashMap;
use std::sync::Arc;

use leakwatch_common::{ABSENT, PythonFrame, PythonLayout, StackCapture};

use self::code::Code;
pub use self::code::Function;
use self::layout::Offsets;
pub use self::version::{Runtime, Unsupported};
use crate::health::ReadFailure;
use crate::target::Memory;

/// About 20,000 ordinary functions. A job chooses their sizes, so bytes are counted.
const MAX_CACHED_CODE_BYTES: usize = 16 << 20;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct PythonLocation {
    /// `None` if the code object was gone before it could be read.
    pub function: Option<Arc<Function>>,
    pub line: Option<u32>,
}

pub struct PythonCall {
    pub location: PythonLocation,
    /// The address of a method's `self`.
    pub first_variable: u64,
    pub called_from_native: bool,
}

/// Innermost first.
#[derive(Default)]
pub struct PythonStack {
    pub frames: Vec<PythonCall>,
    pub truncated: bool,
    /// The frames are another thread's, which seems to wait in a backward pass.
    pub borrowed: bool,
}

/// A running interpreter. A fork's is a clone of its parent's.
#[derive(Clone)]
pub struct Interpreter {
    offsets: &'static Offsets,
    /// Of `_PyRuntime`, and of the interpreter's own state.
    runtime: u64,
    address: u64,
    layout: PythonLayout,
    working_directory: Option<Arc<str>>,
    /// By address and identity.
    code: HashMap<(u64, u32), Arc<Code>>,
    code_bytes: usize,
}

impl Interpreter {
    /// `None` while the interpreter is still starting, or if its state is not where it should be.
    pub fn attach(
        runtime: &Runtime,
        memory: &Memory,
        working_directory: Option<String>,
    ) -> Option<Self> {
        let offsets = runtime.offsets;
        let word = |base: u64, offset: u32| memory.value::<u64>(base.checked_add(offset.into())?);
        // Since 3.13 these two may move between patch releases, and the interpreter publishes them.
        let offset = |fixed, published| {
            if fixed == ABSENT {
                word(runtime.address, published)?.try_into().ok()
            } else {
                Some(fixed)
            }
        };
        let interpreter = word(
            runtime.address,
            offset(offsets.runtime_interpreter, offsets.published_interpreter)?,
        )?;
        let thread_list = interpreter
            .checked_add(offset(offsets.interpreter_threads, offsets.published_threads)?.into())?;
        let states = std::iter::successors(word(thread_list, 0), |state| {
            word(*state, offsets.state_next)
        });
        let states: Vec<_> = states
            .take(8)
            .take_while(|state| word(*state, offsets.state_interpreter) == Some(interpreter))
            .collect();
        states.first()?;
        let slot = states
            .iter()
            .find_map(|state| state_slot(memory, *state, word(*state, offsets.state_thread_id)?));
        let layout = PythonLayout {
            thread_list,
            state_slot: slot
                .zip(runtime.descriptor_distance)
                .map_or(ABSENT, |(slot, distance)| slot.wrapping_sub(distance)),
            state_next: offsets.state_next,
            state_thread_id: offsets.state_thread_id,
            state_frame: offsets.state_frame,
            cframe_frame: offsets.cframe_frame,
            frame_previous: offsets.frame_previous,
            frame_code: offsets.frame_code,
            frame_instruction: offsets.frame_instruction,
            frame_marker: if offsets.frame_marker == ABSENT {
                0
            } else {
                offsets.frame_marker
            },
            code_filename: offsets.code_filename,
            code_line_table: offsets.code_line_table,
            code_name: offsets.code_name,
            string_data: offsets.string_ascii_data,
            frame_locals: offsets.frame_locals,
        };
        Some(Self {
            offsets,
            runtime: runtime.address,
            address: interpreter,
            layout,
            working_directory: working_directory.map(Arc::from),
            code: HashMap::new(),
            code_bytes: 0,
        })
    }

    /// Without the GIL its objects lie in other heaps, which are not walked.
    pub fn has_readable_objects(&self) -> bool {
        self.offsets.free_threaded == 0
    }

    pub fn layout(&self) -> PythonLayout {
        self.layout
    }

    /// Code objects are read from the first of `memories` that still has them: a short-lived fork
    /// may be gone, but its parent has the same objects at the same addresses.
    pub fn name(&mut self, capture: &StackCapture, memories: &[&Memory]) -> PythonStack {
        let mut stack = PythonStack {
            frames: Vec::new(),
            truncated: capture.python_cut != 0,
            borrowed: capture.python_borrowed != 0,
        };
        for frame in capture.python.iter().take(capture.python_depth.into()) {
            // Since 3.12 a frame without code marks each call from native code.
            if frame.marker >= self.offsets.first_shim_owner {
                if let Some(callee) = stack.frames.last_mut() {
                    callee.called_from_native = true;
                }
                continue;
            }
            let called_from_native =
                self.offsets.minor <= 10 || (self.offsets.minor == 11 && frame.marker != 0);
            stack.frames.push(PythonCall {
                location: self.locate(frame, memories),
                first_variable: frame.first_variable,
                called_from_native,
            });
        }
        stack
    }

    fn locate(&mut self, frame: &PythonFrame, memories: &[&Memory]) -> PythonLocation {
        let key = (frame.code, frame.identity);
        let code = self.code.get(&key).cloned().or_else(|| {
            let read = |memory: &&Memory| {
                Code::read(
                    memory,
                    self.offsets,
                    frame,
                    self.working_directory.as_deref(),
                )
            };
            let code = Arc::new(ReadFailure::PythonCode.unless(memories.iter().find_map(read))?);
            self.code_bytes += code.bytes();
            if self.code_bytes > MAX_CACHED_CODE_BYTES {
                self.code.clear();
                self.code_bytes = code.bytes();
            }
            self.code.insert(key, code.clone());
            Some(code)
        });
        let line = code
            .as_ref()
            .and_then(|code| code.line_at(self.offsets.instruction_index(frame, memories)));
        PythonLocation {
            function: code.map(|code| code.function.clone()),
            line,
        }
    }
}

/// glibc keeps the first `pthread_setspecific` values, the GIL-state slot among them, in its descriptor
/// of the thread. Finding a known state there spares knowing either library's layout.
fn state_slot(memory: &Memory, state: u64, descriptor: u64) -> Option<u32> {
    let control_block: [u64; 192] = memory.value(descriptor)?;
    // Each value follows its key's sequence number, which is small and odd while the key is in use.
    let index = control_block
        .windows(2)
        .position(|pair| pair[1] == state && pair[0] % 2 == 1 && pair[0] < 1024)?;
    Some((index as u32 + 1) * 8)
}
