//! Reads a code object's name, file and line table. It may have been freed since it was seen.

use std::sync::Arc;

use leakwatch_common::{PythonFrame, code_identity};

use super::layout::Offsets;
use super::lines::{self, LineRun};
use crate::target::{Memory, Readable};

/// Longer than any real path or name.
const MAX_NAME_CHARACTERS: u64 = 1024;
const MAX_LINE_TABLE_BYTES: u64 = 4 << 20;

#[derive(PartialEq, Eq, Hash)]
pub struct Function {
    pub name: String,
    pub file: String,
}

pub struct Code {
    pub function: Arc<Function>,
    first_line: u32,
    lines: Vec<LineRun>,
}

impl Code {
    pub fn read(
        memory: &Memory,
        offsets: &Offsets,
        frame: &PythonFrame,
        working_directory: Option<&str>,
    ) -> Option<Self> {
        let (mut memory, code) = (memory, frame.code);
        let (filename, table) = (
            memory.word(code, offsets.code_filename)?,
            memory.word(code, offsets.code_line_table)?,
        );
        if frame.identity != 0 && frame.identity != code_identity(filename, table) {
            return None;
        }
        let mut file = string(&mut memory, offsets, filename)?;
        if let Some(folder) = working_directory.filter(|_| !file.starts_with(['/', '<'])) {
            file = format!("{folder}/{}", file.trim_start_matches("./"));
        }
        let name = memory
            .word(code, offsets.code_name)
            .and_then(|name| string(&mut memory, offsets, name))?;
        let first_line = memory.field(code, offsets.code_first_line)?;
        let length = memory
            .word(table, offsets.bytes_length)
            .filter(|length| *length <= MAX_LINE_TABLE_BYTES)?;
        let lines = lines::decode(
            offsets.minor,
            &memory.bytes(table, offsets.bytes_data, length)?,
            first_line,
        );
        Some(Self {
            function: Arc::new(Function { name, file }),
            first_line,
            lines,
        })
    }

    /// Of our own memory.
    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + self.function.name.len()
            + self.function.file.len()
            + size_of_val(&self.lines[..])
    }

    pub fn line_at(&self, instruction: i64) -> Option<u32> {
        let Ok(instruction) = u32::try_from(instruction) else {
            return Some(self.first_line);
        };
        self.lines
            .get(self.lines.partition_point(|run| run.end <= instruction))?
            .line
    }
}

pub fn string(memory: &mut impl Readable, offsets: &Offsets, address: u64) -> Option<String> {
    let length = memory
        .word(address, offsets.string_length)
        .filter(|length| *length <= MAX_NAME_CHARACTERS)?;
    // Bit fields: kind:3 (bytes to a character), compact:1, ascii:1.
    let state = memory.field::<u16>(address, offsets.string_state)? >> offsets.string_kind_bit;
    let (width, is_compact, is_ascii) = (state & 7, state & 0x8 != 0, state & 0x10 != 0);
    if !is_compact || ![1, 2, 4].contains(&width) {
        return None;
    }
    let data = if is_ascii {
        offsets.string_ascii_data
    } else {
        offsets.string_compact_data
    };
    let character = |bytes: &[u8]| {
        let code_point = bytes
            .iter()
            .rev()
            .fold(0, |value, byte| value << 8 | u32::from(*byte));
        char::from_u32(code_point).unwrap_or(char::REPLACEMENT_CHARACTER)
    };
    Some(
        memory
            .bytes(address, data, length * u64::from(width))?
            .chunks(width.into())
            .map(character)
            .collect(),
    )
}
