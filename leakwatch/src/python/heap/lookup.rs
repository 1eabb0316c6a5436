//! Looks single objects up by their names.

use super::containers::{self, Entry};
use super::source::Objects;
use super::walk::Walk;

/// More than any table that is searched has.
pub const MAX_ENTRIES: u64 = 200_000;

impl<M: Objects> Walk<'_, M> {
    pub fn find(&mut self, entries: &[Entry], name: &str) -> Option<u64> {
        containers::find(self.memory, self.heap.offsets, entries, name)
    }

    pub fn value(&mut self, dict: u64, key: &str) -> Option<u64> {
        let entries = self.entries(dict, MAX_ENTRIES)?;
        self.find(&entries, key)
    }

    pub fn global(&mut self, module: &str, name: &str) -> Option<u64> {
        let modules = self.module_table()?;
        let module = self.find(&modules, module)?;
        let namespace = self.namespace_of(module)?;
        self.value(namespace, name)
    }

    pub fn attribute(&mut self, object: u64, name: &str) -> Option<u64> {
        let index = self.type_of(object)?;
        let (kind, mut entries) = (&self.types.all[index].kind, Vec::new());
        match containers::attributes(self.memory, self.heap.offsets, kind, object, &mut |entry| {
            entries.push(entry)
        }) {
            Some(dict) => self.value(dict, name),
            None => self.find(&entries, name),
        }
    }
}
