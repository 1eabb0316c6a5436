//! Which paths a person would call variables. Every other path is a part of the nearest one that it runs through.

use std::collections::HashSet;

use super::paths::{Path, PathId, Root, TOP, is_named};
use super::source::Objects;
use super::walk::Walk;

/// A few callbacks or handlers in a list each have attributes worth naming. A table's rows are the table's.
const MAX_OBJECTS: u64 = 16;
/// Where a PyTorch module has what makes it a model.
const MODEL_TABLES: [&str; 3] = ["._parameters", "._buffers", "._modules"];

impl<M: Objects> Walk<'_, M> {
    /// For each path, the innermost variable on it. A frame or a module stands for its own.
    pub fn variables_of_paths(&mut self) -> Vec<PathId> {
        let users_modules = self.users_modules();
        let mut variables = vec![TOP; self.paths.all.len()];
        // What a library keeps in private attributes is its own business: a DataFrame is one thing.
        let mut is_hidden = vec![false; self.paths.all.len()];
        for id in 1..variables.len() {
            let Path { parent, step, .. } = self.paths.all[id];
            let (own, outer) = (
                &self.paths.all[id].tally,
                &self.paths.all[parent as usize].tally,
            );
            let is_users = |kind: usize| {
                let module = self.types.all[kind].kind.name.rsplit_once('.');
                module.is_none_or(|(module, _)| users_modules.contains(module))
            };
            let (is_few, is_object) = (own.objects <= MAX_OBJECTS, own.largest.is_some());
            let is_submodule = own.is_module && outer.is_module;
            let (is_in_module, is_in_library) = (
                outer.is_module,
                outer.largest.is_some_and(|outer| !is_users(outer.kind)),
            );
            let is_users_class = own.largest.is_some_and(|own| {
                let kind = &self.types.all[own.kind].kind;
                kind.shape == super::types::Shape::Instance && is_users(own.kind)
            });
            let name = match is_in_module || is_in_library {
                true => self.name_of_step(&self.paths.steps[step as usize].clone()),
                false => String::new(),
            };
            let is_private = (is_in_library && name.starts_with("._") && !name.starts_with(".__"))
                || MODEL_TABLES.contains(&&*name);
            is_hidden[id] =
                !is_few || ((is_hidden[parent as usize] || is_private) && !is_users_class);
            let is_variable =
                parent == TOP || (is_named(step) && is_object && !is_hidden[id] && !is_submodule);
            variables[id] = if is_variable {
                id as PathId
            } else {
                variables[parent as usize]
            };
        }
        variables
    }

    fn users_modules(&mut self) -> HashSet<String> {
        let is_users_root = |id: &usize| {
            self.paths.all[*id].parent == TOP && self.paths.all[*id].root == Root::Users
        };
        let roots: Vec<_> = (1..self.paths.all.len()).filter(is_users_root).collect();
        roots
            .into_iter()
            .map(|id| self.name(id as PathId))
            .collect()
    }
}
