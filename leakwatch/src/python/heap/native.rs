//! What objects that are written in C keep. Their layouts are unknown, so any word that points to a
//! live object or to the start of a live block is taken for a reference.

use super::blocks::block_bytes;
use super::graph::Origin;
use super::paths::{INTERNAL, ITEM};
use super::source::Objects;
use super::walk::{Items, Walk};
use crate::observation::{Content, LengthWord};

/// An image's pixels lie three blocks behind its object. Going further, a scan would stray over the
/// whole of a library's state.
const MAX_DEPTH: u32 = 3;
/// A block is left after this many words in a row that point nowhere: it holds data.
const MAX_MISSES: u64 = 64;
/// A block that points to this many objects is a table of items, not a struct.
const MIN_ITEMS: u64 = 16;
/// A count lies this near the pointer to its table.
const NEARBY_WORDS: u64 = 3;
const OBJECT_HEADER_BYTES: u64 = 16;

#[derive(Clone, Copy)]
struct Block {
    start: u64,
    end: u64,
    depth: u32,
}

impl<M: Objects> Walk<'_, M> {
    pub fn follow_blocks(&mut self) {
        let mut objects = std::mem::take(&mut self.natives);
        objects.sort_unstable_by_key(|object| self.graph.address(object.node));
        for batch in objects.chunks(256).take_while(|_| !(self.must_stop)()) {
            for object in batch {
                self.scan_object(*object);
            }
        }
    }

    fn scan_object(&mut self, object: Origin) -> Option<()> {
        let address = self.graph.address(object.node);
        let index = self.type_of(address)?;
        let end = address + self.types.all[index].kind.basic_bytes;
        let mut longest = None;
        self.scan_block(
            object,
            Block {
                start: address + OBJECT_HEADER_BYTES,
                end,
                depth: 0,
            },
            &mut longest,
        );
        self.tally_items(object, index, longest?);
        Some(())
    }

    /// Returns how many objects the block itself points to, and the type of the last.
    fn scan_block(
        &mut self,
        from: Origin,
        block: Block,
        longest: &mut Option<Items>,
    ) -> (u64, Option<usize>) {
        let (mut objects, mut item_kind, mut misses) = (0, None, 0);
        let first_queued = self.queue.len();
        for word in (block.start..block.end.saturating_sub(7)).step_by(8) {
            let Some(target) = self.memory.word(word, 0).filter(|_| misses < MAX_MISSES) else {
                break;
            };
            misses += 1;
            if !self.memory.is_allocatable(target) {
                continue;
            }
            if let Some(index) = self.type_of(target) {
                objects += 1;
                item_kind = Some(index);
                self.add(from, INTERNAL, target);
            } else if !self.add_torch_pointer(from, target, Content::Tensors)
                && (block.depth == MAX_DEPTH
                    || self.add_block(from, block, word, longest).is_none())
            {
                continue;
            }
            misses = 0;
        }
        if objects >= MIN_ITEMS && block.depth > 0 {
            for pending in self.queue[first_queued..]
                .iter_mut()
                .filter(|pending| pending.from.node == from.node)
            {
                pending.step = ITEM;
            }
        }
        (objects, item_kind)
    }

    /// `word`, in `outer`, may point to a block.
    fn add_block(
        &mut self,
        from: Origin,
        outer: Block,
        word: u64,
        longest: &mut Option<Items>,
    ) -> Option<()> {
        let start = self.memory.word(word, 0)?;
        let bytes = block_bytes(self.memory, self.heap.offsets.minor, start)?;
        let Some(node) = self.add_part(from, start) else {
            return Some(());
        };
        self.charge_buffer(node, Content::Buffers, start, bytes);
        // Beyond a vector's end lie stale pointers.
        let vector_end = self
            .memory
            .field::<[u64; 2]>(word, 8)
            .and_then(|[end, limit]| {
                let is_vector = word + 24 <= outer.end
                    && (start..=limit).contains(&end)
                    && limit <= start + bytes;
                (is_vector && start + bytes - limit < bytes / 2).then_some(end)
            });
        let block = Block {
            start,
            end: vector_end.unwrap_or(start + bytes),
            depth: outer.depth + 1,
        };
        let (objects, item_kind) = self.scan_block(node, block, longest);
        if objects >= MIN_ITEMS
            && longest
                .as_ref()
                .is_none_or(|longest| longest.length < objects)
        {
            let (length, length_word) = match vector_end {
                Some(_) => (objects, LengthWord::VectorEnd(word + 8)),
                None => self
                    .find_count(outer, word, objects / 2..=bytes / 8)
                    .unwrap_or((objects, LengthWord::Unknown)),
            };
            *longest = Some(Items {
                length,
                followed: length,
                length_word,
                item_kind,
            });
        }
        Some(())
    }

    /// The smallest likely number near the pointer to a table: a larger one is its capacity.
    fn find_count(
        &mut self,
        outer: Block,
        pointer: u64,
        likely: std::ops::RangeInclusive<u64>,
    ) -> Option<(u64, LengthWord)> {
        let nearby = (pointer - 8 * NEARBY_WORDS).max(outer.start)
            ..(pointer + 8 * NEARBY_WORDS + 8).min(outer.end);
        let counts = nearby
            .step_by(8)
            .filter_map(|word| Some((self.memory.word(word, 0)?, word)));
        let (count, word) = counts.filter(|(count, _)| likely.contains(count)).min()?;
        Some((count, LengthWord::Count(word)))
    }
}
