//! The header of one of glibc malloc's chunks.

use crate::observation::PAGE_SIZE;

pub const HEADER_BYTES: u64 = 16;
pub const MIN_CHUNK_BYTES: u64 = 32;
/// 16 TiB: a larger size is taken for damage.
pub const MAX_CHUNK_BYTES: u64 = 1 << 44;
/// `MMAP_HP`, which glibc 2.43 and later set in the first word of a chunk that is mapped with huge pages.
const HUGE_PAGES: u64 = 1;

/// The two words before each block.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Header {
    /// Meaningful only if the chunk before is free.
    pub previous_bytes: u64,
    bytes_and_flags: u64,
}

impl Header {
    pub fn bytes(self) -> u64 {
        self.bytes_and_flags & !0b111
    }

    pub fn follows_free_chunk(self) -> bool {
        self.bytes_and_flags & 1 == 0
    }

    pub fn is_mapped(self) -> bool {
        self.bytes_and_flags & 2 != 0
    }

    pub fn could_be_in_heap(self) -> bool {
        !self.is_mapped()
            && self.bytes().is_multiple_of(16)
            && (MIN_CHUNK_BYTES..MAX_CHUNK_BYTES).contains(&self.bytes())
    }

    /// The size of the mapping that begins with this chunk, if the chunk has one to itself.
    pub fn mapping_bytes(self) -> Option<u64> {
        if self.bytes_and_flags & 0b111 != 2 || !(1..MAX_CHUNK_BYTES).contains(&self.bytes()) {
            return None;
        }
        match (self.previous_bytes, self.bytes() % PAGE_SIZE) {
            (0, 0) => Some(self.bytes()),
            // From glibc 2.43 on, the size leaves the header out (`mmap_set_chunk`).
            (0 | HUGE_PAGES, rest) if rest == PAGE_SIZE - HEADER_BYTES => {
                Some(self.bytes() + HEADER_BYTES)
            }
            _ => None,
        }
    }
}
