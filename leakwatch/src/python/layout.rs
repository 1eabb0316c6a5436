//! Where the fields of CPython's structs lie.

use leakwatch_common::{ABSENT, PythonFrame};

use crate::target::{Memory, Readable};

/// Byte offsets into one CPython version's structs; `ABSENT` where it has no such field.
pub struct Offsets {
    pub minor: u32,
    /// 1 for a build without the GIL.
    pub free_threaded: u32,
    pub runtime_interpreter: u32,
    pub interpreter_threads: u32,
    /// Where in the runtime the interpreter itself publishes an offset or a flag.
    pub published_interpreter: u32,
    pub published_threads: u32,
    pub published_free_threaded: u32,
    pub state_next: u32,
    pub state_interpreter: u32,
    pub state_thread_id: u32,
    pub state_frame: u32,
    pub cframe_frame: u32,
    pub frame_previous: u32,
    pub frame_code: u32,
    pub frame_instruction: u32,
    pub frame_marker: u32,
    /// Not an offset: markers from this value up are frames without code.
    pub first_shim_owner: u32,
    pub code_filename: u32,
    pub code_name: u32,
    pub code_first_line: u32,
    pub code_line_table: u32,
    pub code_instructions: u32,
    /// Without the GIL, threads run copies of the instructions.
    pub code_thread_copies: u32,
    pub bytes_length: u32,
    pub bytes_data: u32,
    pub string_length: u32,
    pub string_state: u32,
    /// Not an offset: the bit of the state at which its kind begins.
    pub string_kind_bit: u32,
    pub string_ascii_data: u32,
    pub string_compact_data: u32,
    pub interpreter_modules: u32,
    pub published_modules: u32,
    /// In the runtime in 3.8, and in the interpreter since.
    pub collector: u32,
    pub published_collector: u32,
    pub collector_enabled: u32,
    pub frame_locals: u32,
    pub code_names: u32,
    pub code_variables: u32,
    pub code_cell_variables: u32,
    pub code_free_variables: u32,
    pub code_stack_size: u32,
    pub function_code: u32,
    pub function_defaults: u32,
    pub function_keyword_defaults: u32,
    pub function_closure: u32,
    pub generator_frame: u32,
    pub generator_state: u32,
    /// Not an offset: in any higher state a generator has finished.
    pub generator_running: u32,
    pub tuple_items: u32,
    pub keys_entry_count: u32,
    pub keys_indices: u32,
    pub values_items: u32,
    pub type_name: u32,
    pub type_basic_size: u32,
    pub type_item_size: u32,
    pub type_flags: u32,
    pub type_weak_list_offset: u32,
    pub type_members: u32,
    pub type_base: u32,
    pub type_dict: u32,
    pub type_dict_offset: u32,
    pub type_cached_keys: u32,
}

impl Offsets {
    /// In two-byte code units; negative before the first instruction.
    pub fn instruction_index(&self, frame: &PythonFrame, memories: &[&Memory]) -> i64 {
        match self.minor {
            ..=9 => i64::from(frame.instruction as i32) >> 1,
            10 => i64::from(frame.instruction as i32),
            _ => {
                let start = memories
                    .iter()
                    .find_map(|memory| self.thread_copy(frame, memory));
                frame.instruction.wrapping_sub(
                    start.unwrap_or(frame.code.wrapping_add(self.code_instructions.into())),
                ) as i64
                    >> 1
            }
        }
    }

    /// Where the copy of the instructions begins that the frame runs: the nearest below it.
    fn thread_copy(&self, frame: &PythonFrame, mut memory: &Memory) -> Option<u64> {
        const MAX_COPIES: u64 = 4096;
        let table = memory.word(
            frame.code,
            Some(self.code_thread_copies).filter(|offset| *offset != ABSENT)?,
        )?;
        let count = memory.word(table, 0)?.min(MAX_COPIES);
        let starts: Vec<u64> = memory
            .bytes(table, 8, count * 8)?
            .chunks_exact(8)
            .map(bytemuck::pod_read_unaligned)
            .collect();
        starts
            .into_iter()
            .filter(|start| *start <= frame.instruction)
            .max()
    }
}
