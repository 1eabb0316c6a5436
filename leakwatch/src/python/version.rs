//! Which Python a process runs, judged by what its binaries export, so stripping does not matter.

use leakwatch_common::{ABSENT, PythonFrame};

use super::offsets::VERSIONS;
use crate::stacks::{AddressSpace, Binary};

/// Byte offsets into one CPython version's structs; [`ABSENT`] where it has no such field.
pub struct Offsets {
    pub minor: u32,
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
    pub bytes_length: u32,
    pub bytes_data: u32,
    pub string_length: u32,
    pub string_state: u32,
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
    pub fn instruction_index(&self, frame: &PythonFrame) -> i64 {
        match self.minor {
            ..=9 => i64::from(frame.instruction as i32) >> 1,
            10 => i64::from(frame.instruction as i32),
            _ => frame.instruction.wrapping_sub(frame.code).wrapping_sub(self.code_instructions.into()) as i64 >> 1,
        }
    }
}

#[derive(Clone)]
pub struct Runtime {
    /// The folder above the interpreter's own: what lies in its `bin` and `lib` is not the user's code.
    pub prefix: String,
    /// Of `_PyRuntime`.
    pub(super) address: u64,
    pub(super) offsets: &'static Offsets,
}

/// Names an interpreter whose frames cannot be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unsupported(pub String);

impl Runtime {
    /// For an interpreter that tells its version and the address itself.
    #[cfg(any(test, fuzzing))]
    pub fn at(minor: u32, address: u64) -> Option<Self> {
        Some(Self { prefix: String::new(), address, offsets: VERSIONS.iter().find(|offsets| offsets.minor == minor)? })
    }

    /// `None` if the process has no Python in it.
    pub fn find(space: &AddressSpace) -> Option<Result<Self, Unsupported>> {
        // The interpreter is a libpython, or is linked into the program, which is mapped first.
        let modules = space.modules().iter().enumerate();
        let mut candidates = modules.filter(|(index, module)| *index == 0 || module.binary.name().contains("py"));
        candidates.find_map(|(_, module)| {
            let binary = &module.binary;
            if binary.exported("Py_GetVersion").is_none() {
                return binary.exported("PyPy_GetVersion").map(|_| Err(Unsupported("PyPy".into())));
            }
            let prefix = binary.path.rsplitn(3, '/').last().unwrap_or_default().to_owned();
            Some(identify(binary).map(|(runtime, offsets)| Self {
                prefix,
                address: runtime.wrapping_add(module.bias),
                offsets,
            }))
        })
    }
}

fn identify(binary: &Binary) -> Result<(u64, &'static Offsets), Unsupported> {
    // `Py_Version` came with 3.11. Before that, each version is known by a function that it added.
    const ADDED: [(&str, u32); 3] = [("PyIter_Send", 10), ("PyFrame_GetCode", 9), ("PyCode_NewWithPosOnlyArgs", 8)];
    let stated =
        binary.exported("Py_Version").and_then(|address| binary.bytes_at(address, 4)).map(|bytes| bytes[2].into());
    let minor =
        stated.or_else(|| ADDED.iter().find(|(name, _)| binary.exported(name).is_some()).map(|(_, minor)| *minor));
    let minor = minor.ok_or_else(|| Unsupported("a CPython older than 3.8".into()))?;
    let known = binary.exported("_PyRuntime").zip(VERSIONS.iter().find(|offsets| offsets.minor == minor));
    let (runtime, offsets) = known.ok_or_else(|| Unsupported(format!("CPython 3.{minor}")))?;
    let published_flag = |offset: u32| binary.bytes_at(runtime + u64::from(offset), 1) == Some(&[1]);
    if offsets.published_free_threaded != ABSENT && published_flag(offsets.published_free_threaded) {
        return Err(Unsupported(format!("free-threaded CPython 3.{minor}")));
    }
    Ok((runtime, offsets))
}
