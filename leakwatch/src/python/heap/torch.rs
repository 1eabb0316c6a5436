//! PyTorch's C++ objects. Their layouts differ between releases, so each offset is found in the live
//! objects or checked against them, and an object that fails the check gives no number.

use rustc_hash::FxHashMap;

use super::source::Objects;
use super::types::MAX_BYTES;
use crate::observation::TorchVtables;
use crate::target::Readable;

/// The vtable pointer and the reference counts, which newer releases pack into one word.
const HEADER_BYTES: [u32; 2] = [16, 24];
/// From the end of a `TensorImpl`'s header to its number of dimensions: the slot for its Python
/// object has one word or two.
const DIMENSIONS: [u32; 2] = [40, 48];
/// From there: five sizes and five strides lie inline, and then the offset into the storage.
const INLINE_DIMENSIONS: u64 = 5;
const ELEMENT_COUNT: u32 = 96;
const MAX_DIMENSIONS: u64 = 64;
/// By `c10::ScalarType`, up to bfloat16. Most later ones have one byte.
const ELEMENT_BYTES: [u64; 16] = [1, 1, 2, 4, 8, 2, 4, 8, 4, 8, 16, 1, 1, 1, 4, 2];
/// In an `AutogradMeta`, after its vtable pointer and its name.
const GRAD: u32 = 40;
const GRAD_FN: u32 = 48;
/// A `Node`'s edges follow its counters and its mutex.
const EDGES: [u32; 4] = [88, 96, 80, 104];
/// An edge has an index and a pointer, which is a `shared_ptr` of two words in older releases.
const EDGE_BYTES: [u64; 2] = [16, 24];
/// From its distance to the furthest leaf, `topological_nr_`, to its edges.
const DEPTH_TO_EDGES: u32 = 64;
const MAX_EDGES: u64 = 1 << 20;
const MAX_CLASSES: usize = 50_000;
const MAX_BASES: usize = 8;

pub struct Storage {
    /// Views share it.
    pub address: u64,
    pub data: u64,
    pub bytes: u64,
    pub is_on_host: bool,
}

pub struct Tensor {
    /// 0 if autograd has never known of it.
    pub autograd: u64,
    pub storage: Storage,
    /// Of its own elements.
    pub used_bytes: u64,
}

impl Tensor {
    /// The one that a Python object wraps, and its address. Older releases have a flag before the pointer.
    pub fn of_object(
        memory: &mut impl Readable,
        vtables: TorchVtables,
        object: u64,
    ) -> Option<(u64, Self)> {
        let pointers: [u64; 2] = memory.field(object, 16)?;
        pointers
            .into_iter()
            .find_map(|address| Some((address, Self::read(memory, vtables, address)?)))
    }

    pub fn read(memory: &mut impl Readable, vtables: TorchVtables, address: u64) -> Option<Self> {
        (memory.word(address, 0)? == vtables.tensor).then_some(())?;
        let (header, storage) = HEADER_BYTES.into_iter().find_map(|header| {
            let storage = memory.word(address, header)?;
            (memory.word(storage, 0)? == vtables.storage).then_some((header, storage))
        })?;
        let used_bytes = DIMENSIONS
            .into_iter()
            .find_map(|offset| used_bytes(memory, address, header + offset))?;
        // A `DataPtr` has the data, a deleter, its context and the device.
        let [data, _, _, device, bytes]: [u64; 5] = memory.field(storage, header)?;
        let bytes = if data == 0 {
            0
        } else {
            Some(bytes).filter(|bytes| *bytes < MAX_BYTES)?
        };
        let storage = Storage {
            address: storage,
            data,
            bytes,
            is_on_host: device as u8 == 0,
        };
        Some(Self {
            autograd: memory.word(address, header + 8)?,
            storage,
            used_bytes,
        })
    }

    pub fn grad_word(&self) -> Option<u64> {
        self.autograd
            .checked_add(GRAD.into())
            .filter(|_| self.autograd != 0)
    }

    pub fn grad_fn_word(&self) -> Option<u64> {
        self.autograd
            .checked_add(GRAD_FN.into())
            .filter(|_| self.autograd != 0)
    }
}

/// `None` unless the count of elements is the product of the sizes.
fn used_bytes(memory: &mut impl Readable, tensor: u64, offset: u32) -> Option<u64> {
    let dimensions = memory
        .word(tensor, offset)
        .filter(|count| *count <= MAX_DIMENSIONS)?;
    let inline = tensor + u64::from(offset) + 8;
    let sizes = if dimensions <= INLINE_DIMENSIONS {
        inline
    } else {
        memory.word(inline, 0)?
    };
    let product = (0..dimensions as u32).try_fold(1_u64, |product, axis| {
        product.checked_mul(memory.word(sizes, 8 * axis)?)
    })?;
    let [elements, dtype]: [u64; 2] = memory.field(tensor, offset + ELEMENT_COUNT)?;
    let element_bytes = ELEMENT_BYTES.get(usize::from(dtype as u16)).unwrap_or(&1);
    (elements == product).then(|| elements.saturating_mul(*element_bytes))
}

/// Where a node's edges lie, and how large each is.
#[derive(Clone, Copy)]
struct EdgeLayout {
    offset: u32,
    edge_bytes: u64,
}

pub struct Edges {
    pub start: u64,
    pub end: u64,
    pub edge_bytes: u64,
    /// The address of the node's first field after them.
    pub rest: u64,
}

/// The C++ classes that derive from `torch::autograd::Node`.
#[derive(Default)]
pub struct NodeClasses {
    by_vtable: FxHashMap<u64, bool>,
    layout: Option<EdgeLayout>,
}

impl NodeClasses {
    pub fn is_node(&mut self, memory: &mut impl Objects, address: u64) -> bool {
        let Some(vtable) = memory
            .word(address, 0)
            .filter(|vtable| (0x1_0000..1 << 47).contains(vtable))
        else {
            return false;
        };
        if let Some(known) = self.by_vtable.get(&vtable) {
            return *known;
        }
        if !vtable.is_multiple_of(8) || memory.is_allocatable(vtable) {
            return false;
        }
        let is_node = derives_from_node(memory, vtable).is_some();
        if is_node || self.by_vtable.len() < MAX_CLASSES {
            self.by_vtable.insert(vtable, is_node);
        }
        is_node
    }

    /// Where a node has the depth of the graph below it.
    pub fn depth_offset(&self) -> Option<u32> {
        Some(self.layout?.offset - DEPTH_TO_EDGES)
    }

    /// The first node with an edge to another settles the layout.
    pub fn edges(&mut self, memory: &mut impl Objects, node: u64) -> Option<Edges> {
        if let Some(layout) = self.layout {
            return read_edges(memory, node, layout);
        }
        let layouts = EDGES
            .into_iter()
            .flat_map(|offset| EDGE_BYTES.map(|edge_bytes| EdgeLayout { offset, edge_bytes }));
        let fitting: Vec<_> = layouts
            .filter(|layout| self.fits(memory, node, *layout))
            .collect();
        let edges = read_edges(memory, node, *fitting.first()?);
        // Three short edges are as long as two long ones.
        if let [only] = fitting[..] {
            self.layout = Some(only);
        }
        edges
    }

    fn fits(&mut self, memory: &mut impl Objects, node: u64, layout: EdgeLayout) -> bool {
        let Some(edges) = read_edges(memory, node, layout) else {
            return false;
        };
        let mut has_node = false;
        for edge in (edges.start..edges.end).step_by(edges.edge_bytes as usize) {
            match memory.word(edge, 0) {
                Some(0) => {}
                Some(next) if self.is_node(memory, next) => has_node = true,
                _ => return false,
            }
        }
        has_node
    }
}

fn read_edges(
    memory: &mut impl Readable,
    node: u64,
    EdgeLayout { offset, edge_bytes }: EdgeLayout,
) -> Option<Edges> {
    let [start, end, limit]: [u64; 3] = memory.field(node, offset)?;
    let bytes = end.checked_sub(start)?;
    (end <= limit && bytes.is_multiple_of(edge_bytes) && bytes / edge_bytes <= MAX_EDGES).then(
        || Edges {
            start,
            end,
            edge_bytes,
            rest: node + u64::from(offset) + 24,
        },
    )
}

/// By the Itanium C++ ABI, a class's `type_info` lies before its first method, and has a vtable
/// pointer, the mangled name and the base class's `type_info`.
fn derives_from_node(memory: &mut impl Objects, vtable: u64) -> Option<()> {
    const NAME: &[u8] = b"N5torch8autograd4NodeE\0";
    let [offset_to_top, mut class]: [u64; 2] = memory.field(vtable - 16, 0)?;
    for _ in (0..MAX_BASES).take_while(|_| offset_to_top == 0) {
        let [_, name, base]: [u64; 3] = memory.field(class, 0)?;
        if memory.text(name)?.starts_with(NAME) {
            return Some(());
        }
        class = base;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    const VTABLES: TorchVtables = TorchVtables {
        tensor: 0x7000,
        storage: 0x7100,
    };
    const STORAGE: usize = 32;

    struct Words([u64; 48]);

    impl Readable for Words {
        fn read_into(&mut self, address: u64, buffer: &mut [u8]) -> Option<()> {
            buffer.copy_from_slice(
                bytemuck::bytes_of(&self.0)
                    .get(address as usize..)?
                    .get(..buffer.len())?,
            );
            Some(())
        }
    }

    /// A float32 view of 2 by 3 into 4,096 bytes. The arguments count words.
    fn view(header: usize, dimensions: usize) -> Words {
        let mut words = [0; 48];
        words[0] = VTABLES.tensor;
        words[header] = 8 * STORAGE as u64;
        words[dimensions..][..3].copy_from_slice(&[2, 2, 3]);
        words[dimensions + 12..][..2].copy_from_slice(&[6, 6]);
        words[STORAGE] = VTABLES.storage;
        words[STORAGE + header..][..5].copy_from_slice(&[0x9000, 0, 0, 0xff00, 4096]);
        Words(words)
    }

    #[test]
    fn each_known_layout_is_read_and_an_unknown_one_gives_no_number() {
        for (header, dimensions) in [(2, 7), (2, 8), (3, 9)] {
            let tensor = Tensor::read(&mut view(header, dimensions), VTABLES, 0).unwrap();
            assert_eq!(
                (
                    tensor.used_bytes,
                    tensor.storage.bytes,
                    tensor.storage.is_on_host
                ),
                (24, 4096, true)
            );
        }
        assert!(Tensor::read(&mut view(2, 11), VTABLES, 0).is_none());
    }
}
