//! What is particular to IPython: its names for past results, and the sources of its cells.

use super::containers::{self, Entry};
use super::source::Objects;
use super::types::{LENGTH, SECOND_FIELD, Shape};
use super::walk::Walk;
use crate::python::code::string;

const MAX_LINES: u64 = 10_000;
const TERMINAL_PREFIX: &str = "<ipython-input-";

/// A kernel names a cell by a hash of its text, in a folder that has the kernel's pid in its name.
pub fn is_cell(file: &str) -> bool {
    file.starts_with(TERMINAL_PREFIX)
        || file
            .rsplit('/')
            .nth(1)
            .is_some_and(|folder| folder.starts_with("ipykernel_"))
}

/// `_7`, `_` and `_oh` are other names for what `Out` has, and `_i7` and `_ih` for what `In` has.
fn is_history_alias(name: &str) -> bool {
    let is_number = |digits: &str| digits.bytes().all(|byte| byte.is_ascii_digit());
    ["__", "___", "_oh", "_ih", "_ii", "_iii"].contains(&name)
        || ["_", "_i"]
            .iter()
            .any(|prefix| name.strip_prefix(prefix).is_some_and(is_number))
}

impl<M: Objects> Walk<'_, M> {
    /// Leaves `Out` as the one way to past results, if these are an IPython session's globals.
    pub fn prefer_notebook_names(&mut self, entries: &mut Vec<Entry>) {
        if self.find(entries, "_oh").is_none() || self.find(entries, "Out").is_none() {
            return;
        }
        entries.retain(|entry| {
            !string(self.memory, self.heap.offsets, entry.key)
                .is_some_and(|name| is_history_alias(&name))
        });
    }

    pub fn cell(&mut self, file: &str) -> Option<(Option<u32>, Vec<String>)> {
        let offsets = self.heap.offsets;
        let cache = self.global("linecache", "cache")?;
        let entry = self
            .value(cache, file)
            .filter(|entry| self.shape(*entry) == Some(Shape::Tuple))?;
        // An entry has a size, a time, the lines and a name.
        self.memory
            .word(entry, LENGTH)
            .filter(|length| *length == 4)?;
        let list = self.memory.word(entry, offsets.tuple_items + 16)?;
        self.shape(list).filter(|shape| *shape == Shape::List)?;
        let count = containers::length(self.memory, Shape::List, list)?.min(MAX_LINES);
        let mut lines = Vec::new();
        containers::items(
            self.memory,
            offsets,
            Shape::List,
            list,
            count,
            &mut |entry| lines.push(entry.value),
        )?;
        let text = |line| {
            string(self.memory, offsets, line)
                .unwrap_or_default()
                .trim_end()
                .to_owned()
        };
        let lines = lines.into_iter().map(text).collect();
        let in_name = file
            .strip_prefix(TERMINAL_PREFIX)
            .and_then(|rest| rest.split('-').next()?.parse().ok());
        Some((in_name.or_else(|| self.cell_number(file)), lines))
    }

    /// A cell that was run several times has the number of its last run.
    fn cell_number(&mut self, file: &str) -> Option<u32> {
        // A bound method's object follows its function, and an int's digits follow its length.

        let method = self.global("__main__", "get_ipython")?;
        let shell = self.memory.word(method, SECOND_FIELD)?;
        let compiler = self.attribute(shell, "compile")?;
        let numbers = self.attribute(compiler, "_filename_map")?;
        let number = self.value(numbers, file)?;
        self.type_of(number)
            .filter(|index| self.types.all[*index].kind.name == "int")?;
        self.memory.field(number, SECOND_FIELD)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ipythons_own_names_are_aliases_and_cells() {
        assert!(
            ["_", "__", "_7", "_i", "_i12", "_oh"]
                .into_iter()
                .all(is_history_alias)
        );
        assert!(
            !["Out", "_cache", "_index", "x7", "__name__"]
                .into_iter()
                .any(is_history_alias)
        );
        assert!(is_cell("/tmp/ipykernel_8194/3189354137.py") && is_cell("<ipython-input-3-a1b2>"));
        assert!(!is_cell("/srv/train.py") && !is_cell("/lib/ipykernel_launcher.py"));
    }
}
