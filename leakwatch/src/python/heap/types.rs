//! Reads each type object once.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::containers;
pub use super::shape::*;
use super::source::Objects;
use crate::python::code::string;
use crate::python::layout::Offsets;

const MAX_KNOWN: usize = 400_000;
const MAX_TYPES: usize = 100_000;
const MAX_BASES: usize = 64;
const MAX_MEMBERS: u32 = 256;

/// With the objects that the walk reached, and those found in the allocator's pools.
pub struct Counted {
    pub kind: Rc<Type>,
    pub reached: u64,
    pub allocated: u64,
}

#[derive(Default)]
pub struct Types {
    /// `None` for an address that proved to be no type.
    known: FxHashMap<u64, Option<u32>>,
    pub all: Vec<Counted>,
}

/// A freed block begins with a pointer or with zero, where a live object has its reference count.
pub fn is_alive(references: u64) -> bool {
    references as u32 != 0 && (references >> 32) as u16 == 0
}

impl Types {
    /// The index of the type of the live object at `address`, if there is one.
    #[inline]
    pub fn of(
        &mut self,
        memory: &mut impl Objects,
        offsets: &Offsets,
        address: u64,
    ) -> Option<usize> {
        let [references, kind]: [u64; 2] = memory.field(address, 0)?;
        if !is_alive(references) || !kind.is_multiple_of(8) || kind < 0x1_0000 {
            return None;
        }
        if let Some(known) = self.known.get(&kind) {
            return known.map(|index| index as usize);
        }
        let found = read(memory, offsets, kind)
            .filter(|_| self.all.len() < MAX_TYPES)
            .map(|read| {
                self.all.push(Counted {
                    kind: Rc::new(read),
                    reached: 0,
                    allocated: 0,
                });
                self.all.len() - 1
            });
        if found.is_some() || self.known.len() < MAX_KNOWN {
            self.known.insert(kind, found.map(|index| index as u32));
        }
        found
    }
}

fn c_string(memory: &mut impl Objects, base: u64, offset: u32) -> Option<String> {
    let address = memory.word(base, offset)?;
    let bytes = memory.text(address)?;
    Some(
        String::from_utf8_lossy(
            bytes
                .split(|byte| *byte == 0)
                .next()
                .filter(|name| !name.is_empty())?,
        )
        .into_owned(),
    )
}

fn read(memory: &mut impl Objects, offsets: &Offsets, address: u64) -> Option<Type> {
    // Only `type` is its own type, and every type's chain of types ends there.
    let metatypes: Vec<_> =
        std::iter::successors(Some(address), |kind| memory.word(*kind, TYPE_OF))
            .take(6)
            .collect();
    let flags = memory
        .word(address, offsets.type_flags)
        .filter(|flags| flags & flag::READY != 0)?;
    if metatypes.get(4)? != metatypes.get(5)?
        || memory.word(metatypes[1], offsets.type_flags)? & flag::IS_METATYPE == 0
    {
        return None;
    }
    let basic_bytes = memory
        .word(address, offsets.type_basic_size)
        .filter(|bytes| (16..1 << 20).contains(bytes))?;
    let base_of = |kind: &u64| {
        memory
            .word(*kind, offsets.type_base)
            .filter(|base| *base != 0)
    };
    let bases: Vec<_> = std::iter::successors(Some(address), base_of)
        .take(MAX_BASES)
        .collect();
    // The last base is `object`.
    let root = bases[bases.len().saturating_sub(2)];
    let root_name = c_string(memory, root, offsets.type_name)?;
    let is_heap_type = memory.word(root, offsets.type_flags)? & flag::HEAP_TYPE != 0;
    // A class statement adds no fields but its slots, a dict and a list of weak references.
    let most_bytes = 32 + 8 * slots(memory, offsets, root).len() as u64;
    let is_pythons = is_heap_type
        && !root_name.contains('.')
        && memory.word(root, offsets.type_basic_size)? <= most_bytes;
    let shape = if is_pythons {
        Shape::Instance
    } else {
        shape_of(&root_name)
    };
    let offset = |offset: u64| (16..basic_bytes).contains(&offset).then_some(offset as u32);
    let dict_offset = offset(memory.word(address, offsets.type_dict_offset)?);
    let mut members = Vec::new();
    if !matches!(
        shape,
        Shape::Leaf
            | Shape::Module
            | Shape::Class
            | Shape::Function
            | Shape::Code
            | Shape::Cell
            | Shape::Generator
            | Shape::Traceback
            | Shape::Frame
    ) {
        members.extend(
            bases
                .iter()
                .flat_map(|base| slots(memory, offsets, *base))
                .filter_map(|(at, name)| Some((offset(at)?, Some(format!(".{name}").into())))),
        );
    }
    if flags & flag::IS_EXCEPTION != 0 {
        // They follow the dict and the arguments, and since 3.11 the notes.
        let first = if offsets.minor <= 10 { 32 } else { 40 };
        let names = [".__traceback__", ".__context__", ".__cause__"];
        members.extend(
            (first..)
                .step_by(8)
                .zip(names.map(|name| Some(name.into()))),
        );
    }
    if shape == Shape::Native
        && (flags & flag::COLLECTED != 0
            || ["functools._lru_list_elem", "_thread._localdummy"].contains(&&*root_name))
    {
        let weak_references = offset(memory.word(address, offsets.type_weak_list_offset)?);
        let is_known = |at: &u32| {
            [dict_offset, weak_references].contains(&Some(*at))
                || members.iter().any(|(known, _)| known == at)
        };
        let words: Vec<_> = (16..basic_bytes.min(512) as u32)
            .step_by(8)
            .filter(|at| !is_known(at))
            .collect();
        members.extend(words.into_iter().map(|at| (at, None)));
    }
    members.retain(|(at, _)| Some(*at) != dict_offset);
    let managed = match offsets.minor {
        ..=10 => 0,
        11 => flags & flag::MANAGED_DICT,
        _ => flags & (flag::MANAGED_DICT | flag::MANAGED_WEAKREF),
    };
    Some(Type {
        address,
        torch_class: bases
            .iter()
            .find_map(|base| torch_class(memory, offsets, *base)),
        name: full_name(memory, offsets, address, flags)?,
        shape,
        flags,
        basic_bytes,
        item_bytes: memory.word(address, offsets.type_item_size)?.min(1 << 16),
        bytes_before: 16 * (u64::from(flags & flag::COLLECTED != 0) + u64::from(managed != 0)),
        dict_offset,
        // The interpreter's own types have names in lower case, apart from its exceptions and singletons.
        may_own_blocks: shape == Shape::Native
            && (is_heap_type
                || root_name.contains('.')
                || (root_name.starts_with(char::is_uppercase)
                    && flags & flag::IS_EXCEPTION == 0
                    && basic_bytes > LENGTH.into())),
        members,
    })
}

fn torch_class(memory: &mut impl Objects, offsets: &Offsets, kind: u64) -> Option<TorchClass> {
    let class = match &*c_string(memory, kind, offsets.type_name)? {
        "Parameter" => TorchClass::Parameter,
        "Optimizer" => TorchClass::Optimizer,
        _ => return None,
    };
    full_name(memory, offsets, kind, flag::HEAP_TYPE)?
        .starts_with("torch.")
        .then_some(class)
}

fn shape_of(native_base: &str) -> Shape {
    match native_base {
        "str" => Shape::Text,
        "bytearray" => Shape::ByteArray,
        "numpy.ndarray" => Shape::Array,
        "torch._C.TensorBase" | "torch._C._TensorBase" => Shape::Tensor,
        "list" => Shape::List,
        "tuple" => Shape::Tuple,
        "dict" => Shape::Dict,
        "set" | "frozenset" => Shape::Set,
        "collections.deque" => Shape::Deque,
        "module" => Shape::Module,
        "type" => Shape::Class,
        "function" => Shape::Function,
        "code" => Shape::Code,
        "cell" => Shape::Cell,
        "generator" | "coroutine" | "async_generator" => Shape::Generator,
        "traceback" => Shape::Traceback,
        "frame" => Shape::Frame,
        "mmap.mmap" => Shape::Mapping,
        "object" | "NoneType" | "int" | "float" | "complex" | "bytes" | "range"
        | "numpy.generic" | "decimal.Decimal" => Shape::Leaf,
        name if name.starts_with("weak")
            || name.starts_with("numpy.dtype")
            || name.starts_with("datetime.")
            || name.ends_with("_descriptor") =>
        {
            Shape::Leaf
        }
        _ => Shape::Native,
    }
}

/// The offsets and names of the members that hold objects, `__slots__` among them.
fn slots(memory: &mut impl Objects, offsets: &Offsets, kind: u64) -> Vec<(u64, String)> {
    const ENTRY_BYTES: u32 = 40;
    const HOLD_OBJECTS: [u32; 2] = [6, 16];
    let table = memory.word(kind, offsets.type_members).unwrap_or(0);
    let entry = |index: u32| {
        let name = c_string(memory, table, index * ENTRY_BYTES)?;
        Some((
            memory.field::<u32>(table, index * ENTRY_BYTES + 8)?,
            memory.word(table, index * ENTRY_BYTES + 16)?,
            name,
        ))
    };
    let entries = (0..MAX_MEMBERS)
        .map_while(entry)
        .filter(|(code, _, name)| HOLD_OBJECTS.contains(code) && name != "__weakref__");
    entries.map(|(_, offset, name)| (offset, name)).collect()
}

/// A class written in Python keeps its module apart from its name.
fn full_name(
    memory: &mut impl Objects,
    offsets: &Offsets,
    kind: u64,
    flags: u64,
) -> Option<String> {
    let name = c_string(memory, kind, offsets.type_name)?;
    let is_pythons = flags & flag::HEAP_TYPE != 0 && !name.contains('.');
    let module = is_pythons.then(|| {
        let namespace = memory.word(kind, offsets.type_dict)?;
        let module = containers::look_up(memory, offsets, namespace, "__module__")?;
        string(memory, offsets, module)
            .filter(|module| !["builtins", "__main__", "__mp_main__"].contains(&module.as_str()))
    });
    Some(
        module
            .flatten()
            .map_or(name.clone(), |module| format!("{module}.{name}")),
    )
}
