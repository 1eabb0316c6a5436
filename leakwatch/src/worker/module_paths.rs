//! Which of a PyTorch model's modules each stack runs in. In a library's model, all layers share their lines.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::sampled::Sampled;
use crate::observation::{Fact, Pid, StackId};
use crate::python::{PythonCall, PythonStack};

/// What `nn.Module.__call__` is since PyTorch 2.1.
const CALL: &str = "_wrapped_call_impl";
/// A loss function that is made anew at each step is a model of its own.
const MAX_MODELS: usize = 64;

#[derive(Default)]
pub struct ModulePaths {
    /// For each outermost module, the paths of those in it.
    models: HashMap<(Pid, u64), HashMap<u64, String>>,
    of_stacks: BTreeMap<StackId, String>,
    changed: BTreeSet<StackId>,
}

impl ModulePaths {
    pub fn note(&mut self, id: StackId, stack: &PythonStack, sampled: &Sampled) -> Option<()> {
        let is_call = |frame: &&PythonCall| {
            frame
                .location
                .function
                .as_ref()
                .is_some_and(|function| function.name.ends_with(CALL))
        };
        let module = stack.frames.iter().find(is_call)?.first_variable;
        let model = stack.frames.iter().rfind(is_call)?.first_variable;
        let process = sampled.process.as_ref()?;
        let key = (process.pid(), model);
        if !self.models.contains_key(&key) && self.models.len() < MAX_MODELS {
            let heap = sampled.objects()?.heap(&sampled.space);
            self.models
                .insert(key, heap.submodules(process, model).unwrap_or_default());
        }
        let path = self.models.get(&key)?.get(&module)?;
        let earlier = self.of_stacks.get(&id);
        let common = earlier.map_or(path.clone(), |earlier| in_common(earlier, path));
        if earlier != Some(&common) {
            self.of_stacks.insert(id, common);
            self.changed.insert(id);
        }
        Some(())
    }

    /// Of the stacks that are wanted, what has not been told yet.
    pub fn news(&mut self, wanted: &BTreeSet<StackId>) -> Vec<Fact> {
        let changed = self.changed.extract_if(.., |id| wanted.contains(id));
        changed
            .map(|stack| Fact::ModulePath {
                stack,
                path: self.of_stacks[&stack].clone(),
            })
            .collect()
    }
}

/// With a `*` where the two differ.
fn in_common(one: &str, other: &str) -> String {
    let pairs = one.split('.').zip(other.split('.'));
    let mut parts: Vec<_> = pairs.map(|(a, b)| if a == b { a } else { "*" }).collect();
    if one.matches('.').count() != other.matches('.').count() && parts.last() != Some(&"*") {
        parts.push("*");
    }
    parts.join(".")
}

#[cfg(test)]
mod tests {
    use super::in_common;

    #[test]
    fn layers_that_share_a_stack_share_a_path() {
        assert_eq!(in_common("Net.h.0.mlp", "Net.h.11.mlp"), "Net.h.*.mlp");
        assert_eq!(in_common("Net.h.*.mlp", "Net.h.3.mlp"), "Net.h.*.mlp");
        assert_eq!(in_common("Net.h", "Net.h.3.mlp"), "Net.h.*");
    }
}
