//! A `TensorImpl` and its storage.

use super::layout::Layout;
use super::layouts::LAYOUTS;
use crate::observation::TorchVtables;
use crate::python::heap::shape::MAX_BYTES;
use crate::target::Readable;

/// With more, the sizes lie in a block of their own.
const INLINE_DIMENSIONS: u64 = 5;
const MAX_DIMENSIONS: u64 = 64;
/// In libstdc++'s new ABI. A short string's characters follow its pointer and its length.
const STRING_BYTES: u32 = 32;
const INLINE_CHARACTERS: u32 = 16;
/// By `c10::ScalarType`, which only ever gains entries, with the bytes of an element.
const DTYPES: [(&str, u64); 30] = [
    ("uint8", 1),
    ("int8", 1),
    ("int16", 2),
    ("int32", 4),
    ("int64", 8),
    ("float16", 2),
    ("float32", 4),
    ("float64", 8),
    ("complex32", 4),
    ("complex64", 8),
    ("complex128", 16),
    ("bool", 1),
    ("qint8", 1),
    ("quint8", 1),
    ("qint32", 4),
    ("bfloat16", 2),
    ("quint4x2", 1),
    ("quint2x4", 1),
    ("bits1x8", 1),
    ("bits2x4", 1),
    ("bits4x2", 1),
    ("bits8", 1),
    ("bits16", 2),
    ("float8_e5m2", 1),
    ("float8_e4m3fn", 1),
    ("float8_e5m2fnuz", 1),
    ("float8_e4m3fnuz", 1),
    ("uint16", 2),
    ("uint32", 4),
    ("uint64", 8),
];

pub struct Storage {
    /// Views share it.
    pub address: u64,
    pub data: u64,
    pub bytes: u64,
    /// A `c10::DeviceType`, and an index.
    pub device: [u8; 2],
}

impl Storage {
    pub fn is_on_host(&self) -> bool {
        self.device[0] == 0
    }

    pub fn device_name(&self) -> String {
        match self.device {
            [0, _] => "cpu".into(),
            [1, index] => format!("cuda:{index}"),
            [6, index] => format!("hip:{index}"),
            [9, _] => "meta".into(),
            [12, index] => format!("xpu:{index}"),
            [kind, index] => format!("device type {kind}:{index}"),
        }
    }
}

pub struct Tensor {
    /// 0 if autograd has never known of it.
    pub autograd: u64,
    pub storage: Storage,
    /// Of its own elements.
    pub used_bytes: u64,
    dtype: u16,
    /// The address of its sizes, and their number.
    sizes: (u64, u32),
    layout: &'static Layout,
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
        // The oldest first: a newer layout has its count of dimensions where an older one can have a null pointer.
        LAYOUTS
            .iter()
            .rev()
            .find_map(|layout| Self::read_as(memory, vtables, address, layout))
    }

    /// `None` unless the storage is one, and the count of elements is the product of the sizes.
    fn read_as(
        memory: &mut impl Readable,
        vtables: TorchVtables,
        address: u64,
        layout: &'static Layout,
    ) -> Option<Self> {
        let storage = memory.word(address, layout.storage)?;
        // Older releases have a copy of this vtable in each library, and all point to the one `type_info`.
        let vtable = memory.word(storage, 0)?;
        let mut class = |vtable: u64| memory.word(vtable.checked_sub(8)?, 0);
        (vtable == vtables.storage || class(vtable)? == class(vtables.storage)?).then_some(())?;
        let dimensions = memory
            .word(address, layout.dimensions)
            .filter(|count| *count <= MAX_DIMENSIONS)?;
        let sizes = match dimensions {
            ..=INLINE_DIMENSIONS => address + u64::from(layout.sizes),
            _ => memory.word(address, layout.sizes)?,
        };
        let elements = (0..dimensions as u32).try_fold(1_u64, |product, axis| {
            product.checked_mul(memory.word(sizes, 8 * axis)?)
        })?;
        (memory.word(address, layout.elements)? == elements).then_some(())?;
        let autograd = memory.word(address, layout.autograd)?;
        if let Some(name) = memory.word(autograd, layout.name).filter(|_| autograd != 0) {
            let is_inline = name == autograd + u64::from(layout.name + INLINE_CHARACTERS);
            (is_inline == (layout.grad - layout.name == STRING_BYTES)).then_some(())?;
        }
        let data = memory.word(storage, layout.storage_data)?;
        let bytes = match data {
            0 => 0,
            _ => memory
                .word(storage, layout.storage_bytes)
                .filter(|bytes| *bytes < MAX_BYTES)?,
        };
        let dtype: u16 = memory.field(address, layout.dtype)?;
        let element_bytes = DTYPES
            .get(usize::from(dtype))
            .map_or(1, |(_, bytes)| *bytes);
        Some(Self {
            autograd,
            storage: Storage {
                address: storage,
                data,
                bytes,
                device: memory.field(storage, layout.storage_device)?,
            },
            used_bytes: elements.saturating_mul(element_bytes),
            dtype,
            sizes: (sizes, dimensions as u32),
            layout,
        })
    }

    pub fn shape(&self, memory: &mut impl Readable) -> Option<Vec<u64>> {
        (0..self.sizes.1)
            .map(|axis| memory.word(self.sizes.0, 8 * axis))
            .collect()
    }

    pub fn dtype_name(&self) -> Option<&'static str> {
        Some(DTYPES.get(usize::from(self.dtype))?.0)
    }

    /// Of half of its storage or less.
    pub fn is_small_view(&self) -> bool {
        self.storage.bytes > 0 && self.used_bytes <= self.storage.bytes / 2
    }

    pub fn grad_word(&self) -> Option<u64> {
        self.autograd
            .checked_add(self.layout.grad.into())
            .filter(|_| self.autograd != 0)
    }

    pub fn grad_fn_word(&self) -> Option<u64> {
        self.autograd
            .checked_add(self.layout.grad_fn.into())
            .filter(|_| self.autograd != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VTABLES: TorchVtables = TorchVtables {
        tensor: 0x7000,
        storage: 0x7100,
    };
    const STORAGE: u32 = 256;
    const AUTOGRAD: u32 = 384;

    struct Words([u64; 64]);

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

    /// A float32 view of 2 by 3 into 4,096 bytes on the second GPU.
    fn view(layout: &Layout) -> Words {
        let name = if layout.grad - layout.name == STRING_BYTES {
            AUTOGRAD + layout.name + 16
        } else {
            0x5000
        };
        let mut words = [0; 64];
        for (offset, value) in [
            (0, VTABLES.tensor as u32),
            (layout.storage, STORAGE),
            (layout.autograd, AUTOGRAD),
            (layout.dimensions, 2),
            (layout.sizes, 2),
            (layout.sizes + 8, 3),
            (layout.elements, 6),
            (layout.dtype, 6),
            (STORAGE, VTABLES.storage as u32),
            (STORAGE + layout.storage_data, 0x9000),
            (STORAGE + layout.storage_device, 0x0101),
            (STORAGE + layout.storage_bytes, 4096),
            (AUTOGRAD + layout.name, name),
        ] {
            words[offset as usize / 8] = value.into();
        }
        Words(words)
    }

    #[test]
    fn no_known_layout_is_taken_for_another() {
        for layout in LAYOUTS {
            let memory = &mut view(layout);
            let tensor = Tensor::read(memory, VTABLES, 0).unwrap();
            assert_eq!((tensor.used_bytes, tensor.storage.bytes), (24, 4096));
            assert_eq!(tensor.shape(memory).unwrap(), [2, 3]);
            assert_eq!(
                (tensor.dtype_name(), &*tensor.storage.device_name()),
                (Some("float32"), "cuda:1")
            );
            assert_eq!(
                tensor.grad_fn_word(),
                Some((AUTOGRAD + layout.grad_fn).into())
            );
        }
    }

    #[test]
    fn an_unknown_layout_gives_no_number() {
        let moved = Layout {
            dimensions: 88,
            sizes: 96,
            elements: 200,
            dtype: 208,
            ..LAYOUTS[0]
        };
        assert!(Tensor::read(&mut view(&moved), VTABLES, 0).is_none());
    }
}
