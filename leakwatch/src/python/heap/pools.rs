//! Counts the objects in pymalloc's pools by type. That includes those to which nothing leads.

use super::blocks;
use super::source::Objects;
use super::walk::Walk;
use crate::observation::PAGE_SIZE;
use crate::target::Memory;
use crate::target::pymalloc::{HEADER_BYTES, PoolHeader};

/// Half of the smallest arena, so that an arena covers at least one end of each stretch that it touches.
const STRETCH_BYTES: u64 = 128 << 10;

pub fn count<M: Objects>(walk: &mut Walk<M>) {
    let offsets = walk.heap.offsets;
    let pool_bytes = blocks::pool_bytes(offsets.minor);
    let has_pools = |memory: &Memory, start: u64| {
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
    for start in walk
        .memory
        .stretches(STRETCH_BYTES, walk.must_stop, &has_pools)
    {
        if (walk.must_stop)() {
            break;
        }
        for pool in (start..start + STRETCH_BYTES).step_by(pool_bytes as usize) {
            let Some(header) = walk
                .memory
                .field::<PoolHeader>(pool, 0)
                .filter(|header| header.blocks_in_use > 0)
            else {
                continue;
            };
            let Some(block_bytes) = header.block_bytes(pool_bytes) else {
                continue;
            };
            for block in (pool + HEADER_BYTES
                ..pool + header.next_offset.min(header.last_offset + 1) as u64)
                .step_by(block_bytes as usize)
            {
                let found = [0, 16, 32]
                    .into_iter()
                    .filter(|before| *before < block_bytes)
                    .find_map(|before| {
                        walk.types
                            .of(walk.memory, offsets, block + before)
                            .filter(|index| walk.types.all[*index].kind.bytes_before == before)
                    });
                if let Some(index) = found {
                    walk.types.all[index].allocated += 1;
                }
            }
        }
    }
}
