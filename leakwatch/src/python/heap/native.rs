//! What objects that are written in C keep. Their layouts are unknown, so any word that points to a
//! live object or to the start of a live block is taken for a reference.

use super::blocks::block_bytes;
use super::graph::Origin;
use super::paths::{INTERNAL, ITEM, Root};
use super::source::Objects;
use super::walk::{Block, Items, Walk};
use crate::observation::{Content, LengthWord};

/// An image's pixels lie three blocks behind its object. Going further, a scan would stray over the
/// whole of a library's state.
const MAX_DEPTH: u32 = 3;
/// Arrow's buffers lie behind tables, columns, chunks and nested arrays, each with a vector.
const MAX_ARROW_DEPTH: u32 = 16;
/// In an `arrow::Buffer`: the data and its size follow a vtable pointer and two flags.
const ARROW_DATA: u32 = 16;
/// A block is left after this many words in a row that point nowhere: it holds data.
const MAX_MISSES: u64 = 64;
/// A block that points to this many objects is a table of items, not a struct.
const MIN_ITEMS: u64 = 16;
/// A count lies this near the pointer to its table.
const NEARBY_WORDS: u64 = 3;
const OBJECT_HEADER_BYTES: u64 = 16;

impl<M: Objects> Walk<'_, M> {
    pub fn follow_blocks(&mut self) {
        let mut objects = std::mem::take(&mut self.natives);
        objects.sort_unstable_by_key(|object| self.graph.address(object.node));
        let (arrows, others): (Vec<_>, Vec<_>) = objects
            .into_iter()
            .filter_map(|object| Some((object, self.fields_of(object)?)))
            .partition(|(_, (_, block))| block.is_arrows);
        // Breadth first and before the others, so that no stale pointer gets to a table's blocks ahead of the table.
        self.arrow_blocks.extend(
            arrows
                .into_iter()
                .map(|(object, (_, block))| (object, block)),
        );
        while !self.arrow_blocks.is_empty() {
            for batch in std::mem::take(&mut self.arrow_blocks)
                .chunks(256)
                .take_while(|_| !(self.must_stop)())
            {
                for (owner, block) in batch {
                    self.scan_block(*owner, *block, &mut None);
                }
            }
        }
        for batch in others.chunks(256).take_while(|_| !(self.must_stop)()) {
            for (object, (index, block)) in batch {
                self.scan_object(*object, *index, *block);
            }
        }
    }

    /// With the object's type.
    fn fields_of(&mut self, object: Origin) -> Option<(usize, Block)> {
        let address = self.graph.address(object.node);
        let index = self.type_of(address)?;
        let kind = &self.types.all[index].kind;
        Some((
            index,
            Block {
                start: address + OBJECT_HEADER_BYTES,
                end: address + kind.basic_bytes,
                depth: 0,
                is_arrows: kind.name.starts_with("pyarrow."),
            },
        ))
    }

    fn scan_object(&mut self, object: Origin, index: usize, fields: Block) -> Option<()> {
        let mut longest = None;
        self.scan_block(object, fields, &mut longest);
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
        // The libraries' blocks are full of stale pointers, which would make garbage seem alive and owners seem joint.
        let is_doubtful = self.notes.is_some()
            && block.depth > 0
            && self.paths.all[from.path as usize].root != Root::Users;
        for word in (block.start..block.end.saturating_sub(7)).step_by(8) {
            let Some(target) = self.memory.word(word, 0).filter(|_| misses < MAX_MISSES) else {
                break;
            };
            misses += 1;
            if block.is_arrows
                && self.classes.is_arrow_buffer(self.memory, word)
                && let Some([data, bytes]) = self.memory.field::<[u64; 2]>(word, ARROW_DATA)
            {
                self.add_buffer(from, Content::Arrays, data, bytes);
                break;
            }
            if !self.memory.is_allocatable(target) {
                continue;
            }
            let object = self.type_of(target);
            if is_doubtful && (object.is_some() || self.is_torchs(target)) {
                continue;
            }
            if let Some(index) = object {
                objects += 1;
                item_kind = Some(index);
                self.add(from, INTERNAL, target);
            } else if !self.add_torch_pointer(from, target, Content::Tensors)
                && (block.depth
                    == if block.is_arrows {
                        MAX_ARROW_DEPTH
                    } else {
                        MAX_DEPTH
                    }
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
            ..outer
        };
        if block.is_arrows {
            self.arrow_blocks.push((node, block));
            return Some(());
        }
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
