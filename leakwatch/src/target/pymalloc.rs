//! The header of a pool of CPython's small objects.

pub const HEADER_BYTES: u64 = size_of::<PoolHeader>() as u64;

#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct PoolHeader {
    pub blocks_in_use: u32,
    links: [u32; 8],
    size_class: u32,
    /// Blocks from here on have never been used.
    pub next_offset: u32,
    pub last_offset: u32,
}

impl PoolHeader {
    /// `None` if this is no header of a pool of that size.
    pub fn block_bytes(&self, pool_bytes: u64) -> Option<u64> {
        const SIZE_CLASSES: u32 = 32;
        let bytes = (u64::from(self.size_class) + 1) * 16;
        (self.size_class < SIZE_CLASSES
            && u64::from(self.last_offset) + bytes == pool_bytes
            && self.next_offset.is_multiple_of(16))
        .then_some(bytes)
    }
}
