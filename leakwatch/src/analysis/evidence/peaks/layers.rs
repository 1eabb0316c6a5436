//! What one process has added to one kind of its memory and still holds, oldest first.

use std::ops::Range;

use crate::observation::{Level, MIB, PAGE_SIZE, Seconds, StackId};

/// Five seconds of ticks. Beyond that, small neighbours are merged.
const MAX_LAYERS: usize = 512;
/// What a thread fills between two ticks. A layer has the address of the last of those blocks only.
const NEAR_BYTES: u64 = 32 * MIB;
/// A few ticks, on a busy host.
const UNMAPPING_SHOWS_WITHIN: Seconds = 0.05;

#[derive(Clone, Debug, Default)]
pub struct Layer {
    pub time: Seconds,
    pub bytes: u64,
    pub mapping: Option<Range<u64>>,
    pub stack: Option<StackId>,
    pub is_helpers: bool,
    /// Its mapping is gone. Bytes that are left were touched elsewhere at about its time.
    pub is_unmapped: bool,
}

impl Layer {
    /// Its mapping, if a thread takes several ticks to fill that.
    pub fn large_block(&self) -> Option<&Range<u64>> {
        self.mapping
            .as_ref()
            .filter(|block| block.end - block.start > NEAR_BYTES)
    }
    /// As yet without bytes. A level's stack and mapping belong to only one kind of memory.
    pub fn of(time: Seconds, level: &Level, is_its: bool) -> Self {
        let (mapping, stack) = if is_its {
            (level.filled.clone(), level.stack)
        } else {
            (None, None)
        };
        Self {
            time,
            mapping,
            stack,
            is_helpers: level.is_helpers,
            ..Self::default()
        }
    }
}

#[derive(Default)]
pub struct Layers {
    pub level: u64,
    layers: Vec<Layer>,
    /// A fall with no range is not taken out of any layer at once: it may be the start of an unmapping.
    owed: Option<(Seconds, u64)>,
}

impl Layers {
    pub fn at(level: u64) -> Self {
        Self {
            level,
            ..Self::default()
        }
    }

    pub fn all(&self) -> &[Layer] {
        &self.layers
    }

    pub fn gained_since(&self, time: Seconds) -> u64 {
        self.layers
            .iter()
            .filter(|layer| layer.time >= time)
            .map(|layer| layer.bytes)
            .sum()
    }

    pub fn move_to(&mut self, level: u64, layer: Layer, unmapped: Option<&Range<u64>>) {
        let before = std::mem::replace(&mut self.level, level);
        let (since, owed) = self.owed.take().unwrap_or((layer.time, 0));
        match owed + before.saturating_sub(level) {
            0 if unmapped.is_none() => {}
            bytes if unmapped.is_none() && level <= before => self.owed = Some((since, bytes)),
            bytes => self.release(bytes, unmapped),
        }
        // A reading of the counters may have taken the rise that a stack stands for.
        let bytes =
            level
                .saturating_sub(before)
                .max(if layer.stack.is_some() { PAGE_SIZE } else { 0 });
        if bytes > 0 {
            self.layers.push(Layer { bytes, ..layer });
        }
        if self.layers.len() > MAX_LAYERS {
            self.merge_small_neighbours();
        }
    }

    pub fn settle(&mut self, now: Seconds) {
        if let Some((_, bytes)) = self
            .owed
            .take_if(|(since, _)| now - *since > UNMAPPING_SHOWS_WITHIN)
        {
            self.release(bytes, None);
        }
    }

    fn release(&mut self, mut bytes: u64, unmapped: Option<&Range<u64>>) {
        // The lower, the likelier it is that the layer was freed. Among equals the newest goes first.
        let mut order = Vec::new();
        for (index, layer) in self.layers.iter_mut().enumerate().rev() {
            let distance = layer.mapping.as_ref().zip(unmapped).map(|(ours, gone)| {
                if gone.contains(&ours.start) {
                    0
                } else {
                    ours.start.abs_diff(gone.start)
                }
            });
            let rank = match (distance, &layer.mapping) {
                (Some(0), _) => {
                    *layer = Layer {
                        time: layer.time,
                        bytes: layer.bytes,
                        is_unmapped: true,
                        ..Layer::default()
                    };
                    0
                }
                _ if layer.is_unmapped => 1,
                (Some(distance), _) if distance <= NEAR_BYTES.max(bytes) => 1 + distance,
                (_, None) if unmapped.is_none() => u64::MAX - 1,
                _ => u64::MAX,
            };
            order.push((rank, index));
        }
        order.sort_by_key(|(rank, _)| *rank);
        for (_, index) in order {
            let taken = bytes.min(self.layers[index].bytes);
            self.layers[index].bytes -= taken;
            bytes -= taken;
        }
        self.layers.retain(|layer| layer.bytes > 0);
    }

    /// At least a quarter go. Of two stacks, that of the larger layer stays.
    fn merge_small_neighbours(&mut self) {
        let bytes = |pair: &[Layer]| pair.iter().map(|layer| layer.bytes).sum::<u64>();
        let mut sizes: Vec<_> = self.layers.chunks(2).map(bytes).collect();
        let middle = sizes.len() / 2;
        let median = *sizes.select_nth_unstable(middle).1;
        let merged = self.layers.chunks(2).flat_map(|pair| {
            let best = pair
                .iter()
                .max_by_key(|layer| (layer.stack.is_some(), !layer.is_helpers, layer.bytes));
            match best.filter(|_| bytes(pair) <= median) {
                Some(best) => vec![Layer {
                    bytes: bytes(pair),
                    ..best.clone()
                }],
                None => pair.to_vec(),
            }
        });
        self.layers = merged.collect();
    }
}
