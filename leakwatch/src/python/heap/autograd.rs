//! Follows tensors to their storage, their gradients and their autograd graphs.

use super::blocks::malloc_bytes;
use super::graph::Origin;
use super::notes::Role;
use super::paths::INTERNAL;
use super::source::Objects;
use super::torch::Tensor;
use super::walk::Walk;
use crate::observation::Content;

/// The largest of PyTorch's own nodes has about 1,400 bytes.
const MAX_NODE_BYTES: u64 = 4096;
/// Where malloc's headers cannot be read, saved tensors are looked for this far into a node.
const USUAL_NODE_BYTES: u64 = 768;
const MAX_SAVED_LIST_BYTES: u64 = 1 << 20;
/// `std::make_shared` puts its counts before the object.
const SHARED_COUNTS_BYTES: u64 = 16;

impl<M: Objects> Walk<'_, M> {
    pub fn add_tensor(&mut self, object: Origin, address: u64, is_parameter: bool) -> Option<()> {
        // Hooks, and the holes that its small blocks pin in the heap, cannot be read.
        self.paths.tally(object.path).reached.opaque_objects += 1;
        let read = self
            .heap
            .torch
            .and_then(|vtables| Tensor::of_object(self.memory, vtables, address));
        // A stale pointer can lead to what only looks like a tensor, which says nothing of the layout.
        let is_real = read.is_some() || (self.notes.is_some() && self.wraps_native_object(address));
        if let Some(notes) = self.notes.as_mut().filter(|_| is_real) {
            notes.count_tensor(read.is_some());
        }
        let (inner, tensor) = read?;
        if is_parameter {
            self.note_role(&tensor, Role::Parameter);
        }
        let tally = self.paths.tally(object.path);
        if tally
            .largest
            .is_some_and(|largest| largest.id.address == address)
        {
            tally.grad_fn_word = tensor.grad_fn_word();
        }
        self.add_inner_tensor(object, inner, &tensor, Content::Tensors, true)
    }

    /// A live object with a pointer to something that begins with a vtable.
    fn wraps_native_object(&mut self, object: u64) -> bool {
        let Some([references, _, first, second]) = self.memory.field::<[u64; 4]>(object, 0) else {
            return false;
        };
        (1..1 << 32).contains(&references)
            && [first, second].into_iter().any(|inner| {
                let vtable = self
                    .memory
                    .word(inner, 0)
                    .filter(|_| self.memory.is_allocatable(inner));
                vtable.is_some_and(|vtable| {
                    !self.memory.is_allocatable(vtable) && self.memory.word(vtable, 0).is_some()
                })
            })
    }

    /// A tensor, its storage or an autograd node.
    pub fn is_torchs(&mut self, address: u64) -> bool {
        let Some(vtables) = self.heap.torch else {
            return false;
        };
        [Some(vtables.tensor), Some(vtables.storage)].contains(&self.memory.word(address, 0))
            || self.classes.node_name(self.memory, address).is_some()
    }

    /// Returns whether the address is that of a tensor or of an autograd node.
    pub fn add_torch_pointer(&mut self, from: Origin, address: u64, content: Content) -> bool {
        if self.heap.torch.is_some() && self.classes.node_name(self.memory, address).is_some() {
            self.add_autograd_node(from, address);
            return true;
        }
        self.add_if_tensor(from, address, content, true)
    }

    fn add_if_tensor(
        &mut self,
        from: Origin,
        address: u64,
        content: Content,
        with_grad: bool,
    ) -> bool {
        let Some(tensor) = self
            .heap
            .torch
            .and_then(|vtables| Tensor::read(self.memory, vtables, address))
        else {
            return false;
        };
        self.add_inner_tensor(from, address, &tensor, content, with_grad);
        true
    }

    fn add_inner_tensor(
        &mut self,
        from: Origin,
        address: u64,
        tensor: &Tensor,
        content: Content,
        with_grad: bool,
    ) -> Option<()> {
        if !with_grad {
            self.note_role(tensor, Role::Gradient);
        }
        let inner = self.add_part(from, address)?;
        self.charge_block(inner, content, address);
        self.charge_block(inner, content, tensor.autograd);
        let storage = self.add_part(inner, tensor.storage.address);
        if let Some(storage) = storage {
            self.charge_block(storage, content, tensor.storage.address);
            let is_view = content == Content::Tensors && tensor.is_small_view();
            self.add_storage(
                storage,
                if is_view {
                    Content::TensorViews
                } else {
                    content
                },
                tensor,
            );
        }
        self.note_tensor(inner, storage, tensor, content);
        let grad = self.memory.word(tensor.grad_word()?, 0)?;
        if with_grad && grad != 0 {
            self.add_if_tensor(inner, grad, content, false);
        }
        let grad_fn = self.memory.word(tensor.grad_fn_word()?, 0)?;
        self.add_autograd_node(inner, grad_fn);
        Some(())
    }

    fn add_storage(&mut self, node: Origin, content: Content, Tensor { storage, .. }: &Tensor) {
        if storage.is_on_host() {
            self.add_buffer(node, content, storage.data, storage.bytes);
        } else if let Some(notes) = &mut self.notes {
            notes.on_devices.push((node.node, storage.bytes));
        } else {
            self.charge(node, content, storage.bytes);
            self.paths.tally(node.path).reached.buffers += 1;
            self.answer(
                node.path,
                storage.data..storage.data.saturating_add(storage.bytes),
            );
        }
    }

    /// Returns the block's size, if malloc's headers tell it.
    fn charge_block(&mut self, to: Origin, content: Content, start: u64) -> Option<u64> {
        let bytes = malloc_bytes(self.memory, start)?;
        if self.memory.is_counted(start) {
            self.charge(to, content, bytes + 8);
        }
        self.answer(to.path, start..start + bytes);
        Some(bytes)
    }

    fn add_autograd_node(&mut self, from: Origin, address: u64) {
        if self.graph.link(from.node, address) {
            self.autograd_nodes.push((address, from));
        }
    }

    /// All graphs advance together, so that a shared part goes to the tensor that is nearest to it.
    pub fn follow_graphs(&mut self) {
        while !self.autograd_nodes.is_empty() {
            let mut level = std::mem::take(&mut self.autograd_nodes);
            level.sort_unstable_by_key(|(address, _)| *address);
            for batch in level.chunks(1024).take_while(|_| !(self.must_stop)()) {
                for (address, from) in batch {
                    self.visit_autograd_node(*from, *address);
                }
            }
        }
    }

    fn visit_autograd_node(&mut self, from: Origin, address: u64) -> Option<()> {
        self.classes.node_name(self.memory, address)?;
        let node = self.graph.add_node(address, from.node, from.path);
        let end = [address, address - SHARED_COUNTS_BYTES]
            .into_iter()
            .find_map(|start| {
                malloc_bytes(self.memory, start).filter(|bytes| *bytes <= MAX_NODE_BYTES)?;
                Some(start + self.charge_block(node, Content::Graph, start)?)
            });
        let edges = self
            .node_layout
            .edges(self.memory, &mut self.classes, address)?;
        if end.is_none() {
            self.charge(
                node,
                Content::Graph,
                edges.rest - address + (edges.end - edges.start),
            );
        }
        self.charge_block(node, Content::Graph, edges.start);
        for edge in (edges.start..edges.end).step_by(edges.edge_bytes as usize) {
            let next = self.memory.word(edge, 0)?;
            self.add_autograd_node(node, next);
        }
        self.add_saved(node, edges.rest, end.unwrap_or(address + USUAL_NODE_BYTES))
    }

    /// Each class of node saves tensors in fields of its own, so every word is tried.
    fn add_saved(&mut self, node: Origin, start: u64, end: u64) -> Option<()> {
        for word in (start..end.saturating_sub(7)).step_by(8) {
            let target = self.memory.word(word, 0)?;
            if (start..end).contains(&target) || !self.memory.is_allocatable(target) {
                continue;
            }
            if self.add_if_tensor(node, target, Content::Graph, true) {
                continue;
            }
            // A custom function saves them in its Python object.
            if self
                .type_of(target)
                .is_some_and(|index| self.types.all[index].kind.is_autograd_context())
            {
                self.add(node, INTERNAL, target);
            } else if word + 24 <= end {
                self.add_saved_list(node, word);
            }
        }
        Some(())
    }

    /// `word` may begin a `std::vector`, of sizes or of saved tensors.
    fn add_saved_list(&mut self, node: Origin, word: u64) -> Option<()> {
        let [start, end, limit]: [u64; 3] = self.memory.field(word, 0)?;
        let capacity = limit
            .checked_sub(start)
            .filter(|bytes| (1..MAX_SAVED_LIST_BYTES).contains(bytes))?;
        ((start..=limit).contains(&end) && malloc_bytes(self.memory, start)? >= capacity)
            .then_some(())?;
        let list = self.add_part(node, start)?;
        self.charge_block(list, Content::Graph, start);
        for item in (start..end).step_by(8) {
            let target = self.memory.word(item, 0)?;
            if self.memory.is_allocatable(target) {
                self.add_if_tensor(list, target, Content::Graph, true);
            }
        }
        Some(())
    }
}
