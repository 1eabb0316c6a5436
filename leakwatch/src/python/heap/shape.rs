//! What a type's objects look like.

use std::rc::Rc;

pub mod flag {
    pub const INLINE_VALUES: u64 = 1 << 2;
    pub const MANAGED_WEAKREF: u64 = 1 << 3;
    pub const MANAGED_DICT: u64 = 1 << 4;
    pub const HEAP_TYPE: u64 = 1 << 9;
    pub const READY: u64 = 1 << 12;
    pub const COLLECTED: u64 = 1 << 14;
    pub const IS_EXCEPTION: u64 = 1 << 30;
    pub const IS_METATYPE: u64 = 1 << 31;
}

pub const TYPE_OF: u32 = 8;
/// The field that follows an object's header, and the one after it.
pub const FIRST_FIELD: u32 = 16;
pub const SECOND_FIELD: u32 = 24;
/// Of any object with items, and of a dict.
pub const LENGTH: u32 = 16;
/// No real buffer is larger.
pub const MAX_BYTES: u64 = 1 << 44;
/// Where the kernel maps memory unless it is asked for higher addresses: up to 2^47 on x86-64, and 2^48 on arm64.
pub const ADDRESSES: std::ops::Range<u64> = 0x1_0000..1 << 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Leaf,
    Text,
    ByteArray,
    /// An `mmap.mmap`.
    Mapping,
    Array,
    Tensor,
    List,
    Tuple,
    Dict,
    Set,
    Deque,
    Module,
    Class,
    Function,
    Code,
    Cell,
    Generator,
    Traceback,
    Frame,
    /// Its class is written in Python, and derives from no native one.
    Instance,
    /// Its layout is unknown: any word may be a pointer, and it may own any amount of memory.
    Native,
}

/// The classes of PyTorch's that say what a tensor is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TorchClass {
    Parameter,
    Optimizer,
}

pub struct Type {
    pub address: u64,
    /// That it derives from.
    pub torch_class: Option<TorchClass>,
    pub name: String,
    pub shape: Shape,
    pub flags: u64,
    pub basic_bytes: u64,
    pub item_bytes: u64,
    /// The collector's header and a managed dict's pointers lie before the object.
    pub bytes_before: u64,
    pub dict_offset: Option<u32>,
    /// It comes from an extension module, and its words may point to blocks that it owns.
    pub may_own_blocks: bool,
    /// Slots with their step in a path, and without one the words of a native layout.
    pub members: Vec<(u32, Option<Rc<str>>)>,
}

impl Type {
    /// PyTorch makes such a class for each custom function, whose saved tensors its objects hold.
    pub fn is_autograd_context(&self) -> bool {
        self.may_own_blocks && self.name.ends_with("Backward")
    }
}
