//! The steps of a walk that only an inventory takes.

use super::graph::Origin;
use super::lookup::MAX_ENTRIES;
use super::notes::{NotedStorage, NotedTensor, Role, TensorKind};
use super::paths::{Path, Root};
use super::source::Objects;
use super::torch::Tensor;
use super::types::{LENGTH, Shape};
use super::walk::Walk;
use crate::observation::Content;
use crate::python::code::string;

/// A dict with no more entries is a record, whose keys are as good as attributes.
const MAX_NAMED_KEYS: u64 = 32;
const MAX_KEY_CHARACTERS: u64 = 32;

impl<M: Objects> Walk<'_, M> {
    pub fn note_role(&mut self, Tensor { storage, .. }: &Tensor, role: Role) {
        if let Some(notes) = &mut self.notes {
            let new = NotedStorage {
                role,
                bytes: storage.bytes,
                is_on_host: storage.is_on_host(),
            };
            let noted = notes.storages.entry(storage.address).or_insert(new);
            noted.role = noted.role.min(role);
        }
    }

    /// `storage` is `None` if another tensor has led there already.
    pub fn note_tensor(
        &mut self,
        inner: Origin,
        storage: Option<Origin>,
        tensor: &Tensor,
        content: Content,
    ) -> Option<()> {
        self.notes.as_ref()?;
        let node = tensor
            .grad_fn_word()
            .and_then(|word| self.memory.word(word, 0));
        let grad_fn = node
            .and_then(|node| self.classes.node_name(self.memory, node))
            .cloned();
        let is_saved = content == Content::Graph;
        if is_saved || grad_fn.is_some() {
            self.note_role(tensor, Role::Activation);
        }
        let notes = self.notes.as_mut()?;
        let kind = notes.kind(TensorKind {
            shape: tensor.shape(self.memory)?,
            dtype: tensor.dtype_name(),
            device: tensor.storage.device_name(),
            grad_fn,
            is_view: tensor.is_small_view(),
            is_saved,
        })?;
        notes.tensors.push(NotedTensor {
            node: storage.unwrap_or(inner).node,
            kind,
            storage_bytes: storage.map_or(0, |_| tensor.storage.bytes),
        });
        Some(())
    }

    /// A checkpoint's dict may lead to the same tensors by a shorter path, so they are looked up here.
    pub fn note_optimizer(&mut self, optimizer: u64) -> Option<()> {
        self.notes.as_ref()?;
        let (vtables, state) = (self.heap.torch?, self.attribute(optimizer, "state")?);
        for of_parameter in self
            .entries(state, MAX_ENTRIES)?
            .into_iter()
            .take_while(|_| !(self.must_stop)())
        {
            for entry in self
                .entries(of_parameter.value, MAX_NAMED_KEYS)
                .into_iter()
                .flatten()
            {
                if let Some((_, tensor)) = Tensor::of_object(self.memory, vtables, entry.value) {
                    self.note_role(&tensor, Role::OptimizerState);
                }
            }
        }
        Some(())
    }

    /// Gives a path of its own to each value of the user's whose key is short and interned, as a literal is and data is not.
    pub fn add_by_keys(&mut self, dict: Origin, address: u64, length: u64) -> Option<()> {
        let Path {
            root, is_plural, ..
        } = self.paths.all[dict.path as usize];
        (self.notes.is_some() && root == Root::Users && !is_plural && length <= MAX_NAMED_KEYS)
            .then_some(())?;
        let offsets = self.heap.offsets;
        for entry in self.entries(address, MAX_NAMED_KEYS)? {
            if self.shape(entry.key) == Some(Shape::Text)
                && self.memory.word(entry.key, LENGTH)? <= MAX_KEY_CHARACTERS
                && self.is_interned(entry.key)
                && let Some(key) = string(self.memory, offsets, entry.key)
            {
                let step = self.paths.text(&format!("[{key:?}]"));
                self.add(dict, step, entry.value);
            }
        }
        Some(())
    }
}
