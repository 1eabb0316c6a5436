//! The objects in pymalloc's pools. That includes those to which nothing leads.

use std::ops::Range;

use super::blocks;
use super::source::Objects;
use super::walk::Walk;
use crate::observation::PAGE_SIZE;
use crate::target::Memory;
use crate::target::pymalloc::{HEADER_BYTES, PoolHeader};

/// Half of the smallest arena, so that an arena covers at least one end of each stretch that it touches.
pub const STRETCH_BYTES: u64 = 128 << 10;
/// What can lie between a block's start and its object.
pub const BYTES_BEFORE: [u64; 3] = [0, 16, 32];

pub struct Pool {
    pub range: Range<u64>,
    pub block_bytes: u64,
    header: PoolHeader,
}

impl Pool {
    pub fn bytes_in_use(&self) -> u64 {
        (u64::from(self.header.blocks_in_use) * self.block_bytes)
            .min(self.range.end - self.range.start)
    }

    /// All that were ever used, unless none is now.
    pub fn blocks(&self) -> impl Iterator<Item = u64> + use<> {
        let PoolHeader {
            blocks_in_use,
            next_offset,
            last_offset,
            ..
        } = self.header;
        let end = if blocks_in_use > 0 {
            next_offset.min(last_offset + 1)
        } else {
            0
        };
        (self.range.start + HEADER_BYTES..self.range.start + u64::from(end))
            .step_by(self.block_bytes as usize)
    }
}

/// Whether one of the ranges, which are sorted and do not overlap, covers all of `part`.
fn covers(ranges: &[Range<u64>], part: Range<u64>) -> bool {
    ranges
        .get(ranges.partition_point(|range| range.end < part.end))
        .is_some_and(|range| range.start <= part.start)
}

impl<M: Objects> Walk<'_, M> {
    /// The starts of the stretches that have pools. None is looked for within the sorted `buffers`.
    pub fn stretches_with_pools(&mut self, buffers: &[Range<u64>]) -> Vec<u64> {
        let pool_bytes = blocks::pool_bytes(self.heap.offsets.minor);
        let has_pools = |memory: &Memory, start: u64| {
            if covers(buffers, start..start + STRETCH_BYTES) {
                return false;
            }
            let is_pool = |pool| {
                memory
                    .resident_value::<PoolHeader>(pool)
                    .and_then(|header| header.block_bytes(pool_bytes))
                    .is_some()
            };
            // An arena is filled from its start, so the youngest may not have reached the stretch's end.
            let resident = memory
                .residency(&(start..start + STRETCH_BYTES))
                .unwrap_or_default();
            let last = resident.iter().rposition(|is_resident| *is_resident);
            last.is_some_and(|page| {
                is_pool(start) || is_pool(start + page as u64 * PAGE_SIZE / pool_bytes * pool_bytes)
            })
        };
        self.memory
            .stretches(STRETCH_BYTES, self.must_stop, &has_pools)
    }

    pub fn for_each_pool(&mut self, stretches: &[u64], mut visit: impl FnMut(&mut Self, &Pool)) {
        let (pool_bytes, must_stop) = (blocks::pool_bytes(self.heap.offsets.minor), self.must_stop);
        for stretch in stretches.iter().take_while(|_| !must_stop()) {
            for start in (*stretch..stretch + STRETCH_BYTES).step_by(pool_bytes as usize) {
                if let Some(header) = self.memory.field::<PoolHeader>(start, 0)
                    && let Some(block_bytes) = header.block_bytes(pool_bytes)
                {
                    visit(
                        self,
                        &Pool {
                            range: start..start + pool_bytes,
                            block_bytes,
                            header,
                        },
                    );
                }
            }
        }
    }

    /// The address and the type of the live object in a block, if it has one.
    pub fn object_in(&mut self, block: u64, block_bytes: u64) -> Option<(u64, usize)> {
        BYTES_BEFORE
            .into_iter()
            .filter(|before| *before < block_bytes)
            .find_map(|before| {
                let index = self.type_of(block + before)?;
                (self.types.all[index].kind.bytes_before == before)
                    .then_some((block + before, index))
            })
    }

    pub fn count_pooled_objects(&mut self) {
        let stretches = self.stretches_with_pools(&[]);
        self.for_each_pool(&stretches, |walk, pool| {
            for block in pool.blocks() {
                if let Some((_, index)) = walk.object_in(block, pool.block_bytes) {
                    walk.types.all[index].allocated += 1;
                }
            }
        });
    }
}
