//! The way up to a peak: the layers since the job was last level, each put down to a stack.

use std::collections::BTreeMap;

use super::Top;
use super::layers::Layer;
use crate::observation::{MIB, Pid, Seconds, StackId};

/// A stretch is level if it lasts this long, and adds at most this share of all the layers.
const LEVEL: (Seconds, f64) = (2.0, 0.02);
/// What follows it is a climb of its own from this share of all the layers, and this size.
const CLIMB: (f64, u64) = (0.05, 8 * MIB);
/// And if it is this much steeper. Any short piece of a long, even climb adds little.
const STEEPER: f64 = 5.0;
/// Ten times what a thread fills with small pages between two ticks. More than this was touched unseen.
const MAX_BYTES_FOR_A_STACK: u64 = 256 * MIB;
/// A pool's thread counts only with no stack of Python's this near in time.
const HELPED_WITHIN: Seconds = 1.0;

/// The bytes of one process that one stack stands for.
#[derive(Clone, Debug)]
pub struct Share {
    pub pid: Pid,
    pub stack: StackId,
    pub is_shared: bool,
    /// Of the mapping that was being filled.
    pub mapping_bytes: Option<u64>,
    pub bytes: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Climb {
    pub bytes: u64,
    pub began: Seconds,
    /// How long the job had been level before.
    pub level_for: Seconds,
    pub shares: Vec<Share>,
}

impl Climb {
    /// Each lane is a process's private or shared layers.
    pub(super) fn of(
        mut lanes: Vec<(Pid, bool, &[Layer])>,
        watched_from: Seconds,
        top: &Top,
    ) -> Self {
        lanes.sort_by_key(|(pid, is_shared, _)| (*pid, *is_shared));
        let mut rises: Vec<_> = lanes
            .iter()
            .flat_map(|(.., layers)| *layers)
            .map(|layer| (layer.time, layer.bytes))
            .collect();
        rises.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (began, level_for) = last_start(&rises, watched_from).unwrap_or((watched_from, 0.0));
        let mut climb = Self {
            began,
            level_for,
            ..Self::default()
        };
        // Several processes touch one segment, which the job has only once.
        let mut shared_left = top.shared_bytes;
        lanes.sort_by_key(|(.., layers)| {
            layers
                .iter()
                .find(|layer| layer.time >= began)
                .map(|layer| layer.time.to_bits())
        });
        for (pid, is_shared, layers) in lanes {
            let layers = &layers[layers.partition_point(|layer| layer.time < began)..];
            let all: u64 = layers.iter().map(|layer| layer.bytes).sum();
            let counted = if is_shared { all.min(shared_left) } else { all };
            shared_left -= if is_shared { counted } else { 0 };
            climb.bytes += counted;
            let shares = divide(layers).filter_map(|(sample, bytes)| {
                let mapping_bytes = sample.mapping.as_ref().map(|range| range.end - range.start);
                let bytes = (bytes as f64 * counted as f64 / all as f64) as u64;
                Some(Share {
                    pid,
                    stack: sample.stack?,
                    is_shared,
                    mapping_bytes,
                    bytes,
                })
            });
            climb.shares.extend(shares);
        }
        climb
    }
}

/// The end of the longest level stretch that a climb follows, and how long that stretch was.
fn last_start(rises: &[(Seconds, u64)], watched_from: Seconds) -> Option<(Seconds, Seconds)> {
    let all: u64 = rises.iter().map(|(_, bytes)| bytes).sum();
    let before = |index: usize| {
        index
            .checked_sub(1)
            .map_or(watched_from, |earlier| rises[earlier].0)
    };
    let (mut first, mut within, mut left) = (0, 0, all);
    let mut longest: Option<(usize, usize, Seconds)> = None;
    for (end, (time, bytes)) in rises.iter().enumerate() {
        while within as f64 > all as f64 * LEVEL.1 {
            within -= rises[first].1;
            first += 1;
        }
        let seconds = time - before(first);
        let crept = within as f64 + (*bytes as f64).min(all as f64 * LEVEL.1);
        let is_slower =
            crept * STEEPER * (rises[rises.len() - 1].0 - time) <= left as f64 * seconds;
        if is_slower
            && left >= CLIMB.1.max((all as f64 * CLIMB.0) as u64)
            && seconds > longest.map_or(LEVEL.0, |(.., most)| most)
        {
            longest = Some((first, end, seconds));
        }
        within += bytes;
        left -= bytes;
    }
    // The stretch has swallowed the climb's first layers, which follow one another closely.
    let (first, end, seconds) = longest?;
    let start = (first..=end)
        .rfind(|index| rises[*index].0 - before(*index) > seconds / 50.0)
        .unwrap_or(end);
    Some((rises[start].0, seconds))
}

/// Gives each layer to the stack that is nearest in time.
fn divide(layers: &[Layer]) -> impl Iterator<Item = (&Layer, u64)> {
    let with_stack = || layers.iter().filter(|layer| layer.stack.is_some());
    let leading: Vec<_> = with_stack().filter(|layer| !layer.is_helpers).collect();
    let is_led = |layer: &Layer| {
        nearest(&leading, layer.time)
            .is_some_and(|index| (leading[index].time - layer.time).abs() <= HELPED_WITHIN)
    };
    let samples: Vec<_> = with_stack()
        .filter(|layer| !layer.is_helpers || !is_led(layer))
        .collect();
    // By sample: the bytes of layers that have a stack, and of those that have none.
    let mut totals: BTreeMap<usize, [u64; 2]> = BTreeMap::new();
    // A large block has layers of its own, so what is left of a temporary's was touched for a smaller one.
    let (places, of_small): (Vec<_>, Vec<_>) = samples
        .iter()
        .copied()
        .enumerate()
        .filter(|(_, sample)| sample.large_block().is_none())
        .unzip();
    for layer in layers {
        let small = nearest(&of_small, layer.time).filter(|_| layer.is_unmapped);
        if let Some(index) = small
            .map(|index| places[index])
            .or(nearest(&samples, layer.time))
        {
            totals.entry(index).or_default()[usize::from(layer.stack.is_none())] += layer.bytes;
        }
    }
    // A large block that is there at the top by chance must not take over what its neighbours in time have kept.
    let mut room = BTreeMap::new();
    totals.into_iter().map(move |(index, [seen, unseen])| {
        let (sample, mut bytes) = (samples[index], seen + unseen.min(MAX_BYTES_FOR_A_STACK));
        if let Some(block) = sample.large_block() {
            let left = room
                .entry((block.start, block.end))
                .or_insert(block.end - block.start);
            bytes = bytes.min(*left);
            *left -= bytes;
        }
        (sample, bytes)
    })
}

fn nearest(samples: &[&Layer], time: Seconds) -> Option<usize> {
    let next = samples.partition_point(|sample| sample.time < time);
    let distance = |index: &usize| (samples[*index].time - time).abs();
    (next.saturating_sub(1)..samples.len().min(next + 1))
        .min_by(|a, b| distance(a).total_cmp(&distance(b)))
}
