//! Where along its path each gain accumulates. Every path that runs through a growing container grows
//! as well, so a gain goes to the innermost path that is still the same few objects.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::rise::{CONVINCING_READINGS, Rise};
use super::track::{Point, Track};
use crate::observation::{Content, MIB, RowKey, Seconds, WatchTarget, WordKind};
use crate::report::Payload;

/// How much the rate may vary for a rise to be steady. Bytes come in coarser steps than items.
const MAX_ITEM_UNEVENNESS: f64 = 1.6;
const MAX_BYTE_UNEVENNESS: f64 = 2.5;
/// A smaller gain in bytes alone is within what one step's temporaries vary by.
const MIN_BYTES_GAINED: f64 = MIB as f64;
/// Below this, not even a watchpoint is worth it.
const MIN_BYTES_WATCHED: f64 = 64.0 * 1024.0;
/// Where lengths show the growth, and the scans only measure it.
const MIN_READINGS_WITH_AN_OUTLIER: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Certainty {
    /// It has risen and not fallen, which is worth a watchpoint.
    Risen,
    /// It rose at two separate times or more, which counts if it also explains the job's growth.
    Stepwise,
    Steady,
}

pub struct Grower<'a> {
    pub key: RowKey,
    pub track: &'a Track,
    pub certainty: Certainty,
    /// It gains items, not only bytes.
    pub is_container: bool,
    first: Point,
    last: Point,
}

/// `probed_at` is when the length probes were last read.
pub fn find(tracks: &BTreeMap<RowKey, Track>, probed_at: Seconds) -> Vec<Grower<'_>> {
    let mut innermost_first: Vec<_> = tracks
        .iter()
        .filter(|(_, track)| track.points.len() >= 2)
        .collect();
    innermost_first.sort_by_key(|(key, track)| (Reverse(track.row.path.len()), **key));
    // For each path, the bytes a second that paths within it account for.
    let mut claimed: BTreeMap<RowKey, f64> = BTreeMap::new();
    let mut growers = Vec::new();
    for (key, track) in innermost_first {
        let within = claimed.get(key).copied().unwrap_or(0.0);
        let by_items = in_items(*key, track, probed_at);
        let by_bytes = in_bytes(*key, track, probed_at)
            .filter(|grower| within < grower.bytes_per_second() / 2.0);
        // A container whose new items are its gain is judged by them, even if they prove nothing.
        let claim = by_bytes
            .as_ref()
            .filter(|grower| grower.is_in_new_items())
            .map(Grower::bytes_per_second);
        let by_bytes = by_bytes.filter(|_| claim.is_none() && !is_part_of_parent(track, tracks));
        let grower = [by_bytes, by_items]
            .into_iter()
            .flatten()
            .max_by_key(|grower| grower.certainty);
        if let Some(parent) = track.parent {
            let own = grower
                .as_ref()
                .map(Grower::bytes_per_second)
                .or(claim)
                .unwrap_or(0.0);
            *claimed.entry(parent).or_default() += own.max(within);
        }
        growers.extend(grower);
    }
    growers
}

fn in_items(key: RowKey, track: &Track, probed_at: Seconds) -> Option<Grower<'_>> {
    let items = track.readings(|point| point.items as f64);
    // A length is one word and cannot be misread, unless the container was replaced meanwhile.
    let may_be_misread = track.is_rebound && !track.has_shrunk();
    let rise = if may_be_misread {
        Rise::of_all_but_one(&items, CONVINCING_READINGS)
    } else {
        Rise::of(&items)
    }?;
    let (first, last) = (track.points[rise.first], track.points[rise.last]);
    let gained = (last.items - first.items) as f64;
    // More containers of the usual size are the growth of whatever holds them.
    let usual_items = if first.containers == 0 {
        0.0
    } else {
        first.items as f64 / first.containers as f64
    };
    if last.containers.saturating_sub(first.containers) as f64 * usual_items >= gained / 2.0 {
        return None;
    }
    let is_probed = track.keeps_rising(probed_at);
    let certainty = if gained >= 2.0 && (is_probed || rise.unevenness <= MAX_ITEM_UNEVENNESS) {
        Certainty::Steady
    } else if track.has_shrunk() {
        return None;
    } else if rise.steps >= 2 {
        Certainty::Stepwise
    } else {
        Certainty::Risen
    };
    let mut grower = Grower {
        key,
        track,
        certainty,
        is_container: true,
        first,
        last,
    };
    // One scan may have counted the items but missed what they lead to.
    if let Some(bytes) =
        Rise::of_all_but_one(&track.readings(Point::bytes), MIN_READINGS_WITH_AN_OUTLIER)
        && track.points[bytes.last].items > track.points[bytes.first].items
    {
        grower.first = track.points[bytes.first];
        grower.last = track.points[bytes.last];
    }
    Some(grower)
}

fn in_bytes(key: RowKey, track: &Track, probed_at: Seconds) -> Option<Grower<'_>> {
    let is_probed = track.row.containers == 0 && track.keeps_rising(probed_at);
    let enough = if is_probed {
        MIN_READINGS_WITH_AN_OUTLIER
    } else {
        CONVINCING_READINGS
    };
    let readings = track.readings(Point::bytes);
    let rise = Rise::of_all_but_one(&readings, enough)?;
    // Only an even rise shows a fall to be a misreading. A variable that each step rebinds does fall.
    let has_fallen = track.has_shrunk() || track.is_rebound && Rise::of(&readings).is_none();
    let (first, last) = (track.points[rise.first], track.points[rise.last]);
    // One buffer that has become more resident, and is not full yet, is no temporary.
    let capacity = |point: &Point| {
        point
            .reached
            .total_bytes()
            .saturating_add(point.reached.untouched_bytes)
    };
    let is_filling = !track.is_rebound
        && last.reached.untouched_bytes > 0
        && capacity(&first) == capacity(&last);
    let certainty = match rise {
        _ if last.bytes() - first.bytes() < MIN_BYTES_WATCHED => return None,
        _ if is_probed && !track.has_shrunk() => Certainty::Steady,
        _ if last.bytes() - first.bytes() < MIN_BYTES_GAINED => Certainty::Risen,
        _ if rise.unevenness <= MAX_BYTE_UNEVENNESS => Certainty::Steady,
        Rise { steps: 2.., .. } if !has_fallen => Certainty::Stepwise,
        _ if is_filling => Certainty::Stepwise,
        _ => Certainty::Risen,
    };
    let grower = Grower {
        key,
        track,
        certainty,
        is_container: false,
        first,
        last,
    };
    (!track.row.is_temporary && !grower.is_in_new(|point| point.objects)).then_some(grower)
}

/// `frame = concat([frame, more])` is about `frame`, not about the array within each new frame.
fn is_part_of_parent(track: &Track, tracks: &BTreeMap<RowKey, Track>) -> bool {
    let ancestry = std::iter::successors(Some(track), |track| tracks.get(&track.parent?));
    let mut outer = ancestry.skip(1).take(tracks.len());
    track.row.is_internal || outer.any(|outer| outer.is_rebound && outer.row.slot.is_some())
}

impl Grower<'_> {
    fn gain(&self, of: impl Fn(&Point) -> u64) -> f64 {
        of(&self.last) as f64 - of(&self.first) as f64
    }

    fn rate(&self, of: impl Fn(&Point) -> u64) -> f64 {
        self.gain(of).max(0.0) / (self.last.time - self.first.time)
    }

    /// Whether the gain in bytes comes of there being more of something, each of the usual size.
    fn is_in_new(&self, count: impl Fn(&Point) -> u64) -> bool {
        let usual_bytes = self.last.bytes() / count(&self.last).max(1) as f64;
        self.gain(count) * usual_bytes >= self.bytes_gained() / 2.0
    }

    fn is_in_new_items(&self) -> bool {
        self.gain(|point| point.containers) <= 1.0 && self.is_in_new(|point| point.items)
    }

    pub fn bytes_gained(&self) -> f64 {
        self.gain(|point| point.reached.total_bytes())
    }

    pub fn bytes_per_second(&self) -> f64 {
        self.rate(|point| point.reached.total_bytes())
    }

    pub fn retained_bytes(&self) -> u64 {
        self.last.retained_bytes
    }

    pub fn retained_bytes_per_second(&self) -> f64 {
        self.rate(|point| point.retained_bytes)
            .min(self.bytes_per_second())
    }

    pub fn items_per_second(&self) -> f64 {
        if self.is_container {
            self.rate(|point| point.items)
        } else {
            0.0
        }
    }

    pub fn opaque_objects_per_second(&self) -> f64 {
        self.rate(|point| point.reached.opaque_objects)
    }

    /// What most of its new bytes are.
    pub fn payload(&self) -> Option<Payload> {
        let gain = |content: &Content| self.gain(|point| point.reached.bytes[*content as usize]);
        let most = Content::ALL
            .into_iter()
            .max_by(|a, b| gain(a).total_cmp(&gain(b)))
            .filter(|most| gain(most) > 0.0)?;
        let is_one_buffer = !self.is_container
            && self.last.reached.buffers > 0
            && self.gain(|point| point.reached.buffers) <= 1.0;
        let is_filling =
            -self.gain(|point| point.reached.untouched_bytes) >= self.bytes_gained() / 2.0;
        Some(match most {
            Content::Graph => Payload::AutogradGraph,
            Content::Traceback => Payload::Traceback,
            Content::Objects => Payload::Objects,
            _ if is_filling && !self.is_container => Payload::FillingBuffer,
            _ if is_one_buffer => Payload::GrowingBuffer,
            Content::Buffers => Payload::Objects,
            Content::Tensors => Payload::Tensors,
            Content::TensorViews => Payload::TensorViews,
            Content::Arrays => Payload::Arrays,
            Content::ArrayViews => Payload::ArrayViews,
        })
    }

    /// The words that are written when it gains something, the likeliest first.
    pub fn watch_targets(&self, tracks: &BTreeMap<RowKey, Track>) -> Vec<WatchTarget> {
        let (key, row) = (self.key, &self.track.row);
        let slot_of = |track: &Track| {
            track.row.slot.map(|slot| WatchTarget {
                key,
                word: slot.word,
                kind: WordKind::Pointer,
                owner: slot.owner,
            })
        };
        let payload = self.payload();
        let is_resized = self.is_container || payload == Some(Payload::GrowingBuffer);
        let is_in_place = !self.track.is_rebound || row.slot.is_none();
        if let Some(length) = length_target(key, self.track).filter(|_| is_resized && is_in_place) {
            return vec![length];
        }
        if payload == Some(Payload::FillingBuffer) {
            return Vec::new();
        }
        let grad_fn = row
            .grad_fn_word
            .filter(|_| payload == Some(Payload::AutogradGraph));
        let grad_fn = grad_fn.map(|word| WatchTarget {
            key,
            word,
            kind: WordKind::Pointer,
            owner: Some(row.largest),
        });
        // An object that stays the same grows through its heaviest field, as an exception does by its traceback.
        let fields = tracks
            .values()
            .filter(|track| track.parent == Some(key) && !self.track.is_rebound);
        let field = fields
            .max_by_key(|track| track.row.reached.total_bytes())
            .and_then(slot_of);
        [field.or_else(|| slot_of(self.track)), grad_fn]
            .into_iter()
            .flatten()
            .collect()
    }
}

pub fn length_target(key: RowKey, track: &Track) -> Option<WatchTarget> {
    let owner = track.row.largest;
    Some(WatchTarget {
        key,
        word: owner.length_word.address()?,
        kind: WordKind::Length,
        owner: Some(owner),
    })
}
