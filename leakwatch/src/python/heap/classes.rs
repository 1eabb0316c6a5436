//! Knows C++ objects by their run-time type information.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::shape::ADDRESSES;
use super::source::Objects;

const MAX_CLASSES: usize = 50_000;
const MAX_BASES: usize = 8;
const AUTOGRAD_NODE: &[u8] = b"N5torch8autograd4NodeE\0";
/// Arrow's other buffers are slices of one of these, of a file or of a Python object.
const ARROW_BUFFER: &[u8] = b"N5arrow10PoolBufferE\0";

enum Class {
    AutogradNode(Rc<str>),
    ArrowBuffer,
}

/// By the address of the vtable.
#[derive(Default)]
pub struct Classes(FxHashMap<u64, Option<Class>>);

impl Classes {
    /// Such as `SumBackward0`, if there is an autograd node at the address.
    pub fn node_name(&mut self, memory: &mut impl Objects, address: u64) -> Option<&Rc<str>> {
        match self.of(memory, address)? {
            Class::AutogradNode(name) => Some(name),
            Class::ArrowBuffer => None,
        }
    }

    pub fn is_arrow_buffer(&mut self, memory: &mut impl Objects, address: u64) -> bool {
        matches!(self.of(memory, address), Some(Class::ArrowBuffer))
    }

    fn of(&mut self, memory: &mut impl Objects, address: u64) -> Option<&Class> {
        let vtable = memory
            .word(address, 0)
            .filter(|vtable| ADDRESSES.contains(vtable))?;
        if !self.0.contains_key(&vtable)
            && vtable.is_multiple_of(8)
            && !memory.is_allocatable(vtable)
        {
            let class = identify(memory, vtable);
            if class.is_some() || self.0.len() < MAX_CLASSES {
                self.0.insert(vtable, class);
            }
        }
        self.0.get(&vtable)?.as_ref()
    }
}

/// By the Itanium C++ ABI, a class's `type_info` lies before its first method, and has a vtable
/// pointer, the mangled name and the base class's `type_info`.
fn identify(memory: &mut impl Objects, vtable: u64) -> Option<Class> {
    let [offset_to_top, mut class]: [u64; 2] = memory.field(vtable - 16, 0)?;
    let mut own_name = None;
    for _ in (0..MAX_BASES).take_while(|_| offset_to_top == 0) {
        let [_, name, base]: [u64; 3] = memory.field(class, 0)?;
        let name = memory.text(name)?;
        let own_name = own_name.get_or_insert(name);
        if name.starts_with(AUTOGRAD_NODE) {
            return Some(Class::AutogradNode(unqualified(own_name).into()));
        } else if name.starts_with(ARROW_BUFFER) {
            return Some(Class::ArrowBuffer);
        }
        class = base;
    }
    None
}

/// The last of the names in `N5torch8autograd6PyNodeE`. The text may be cut off, so no demangler takes it.
fn unqualified(mangled: &[u8]) -> String {
    let mangled = String::from_utf8_lossy(mangled);
    let (mut rest, mut last) = (mangled.trim_start_matches(['*', 'N']), "");
    while let Some(digits) = rest.find(|c: char| !c.is_ascii_digit())
        && let Ok(length) = rest[..digits].parse()
    {
        (last, rest) = rest[digits..]
            .split_at_checked(length)
            .unwrap_or((&rest[digits..], ""));
    }
    last.to_owned()
}
