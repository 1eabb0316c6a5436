//! The names that a PyTorch model has for its modules, as `named_modules()` gives them.

use std::collections::{HashMap, VecDeque};

use super::lookup::MAX_ENTRIES;
use super::source::Objects;
use super::walk::Walk;
use crate::python::code::string;

/// A model of 61 layers with 256 experts in each has about this many.
const MAX_MODULES: usize = 80_000;

impl<M: Objects> Walk<'_, M> {
    /// By address. Each path begins with the model's class.
    pub fn submodules(&mut self, model: u64) -> Option<HashMap<u64, String>> {
        let index = self.type_of(model)?;
        let class = self.types.all[index].kind.name.rsplit('.').next()?;
        let mut paths = HashMap::from([(model, class.to_owned())]);
        let mut queue = VecDeque::from([model]);
        while let Some(module) = queue.pop_front() {
            let table = self.attribute(module, "_modules");
            let children = table.and_then(|table| self.entries(table, MAX_ENTRIES));
            for child in children.into_iter().flatten() {
                if paths.len() < MAX_MODULES
                    && !paths.contains_key(&child.value)
                    && let Some(name) = string(self.memory, self.heap.offsets, child.key)
                    && paths[&module].len() + name.len() < 256
                {
                    paths.insert(child.value, format!("{}.{name}", paths[&module]));
                    queue.push_back(child.value);
                }
            }
        }
        Some(paths)
    }
}
