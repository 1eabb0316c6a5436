//! Keeps the scans of one process, and the lengths that were read between them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::growers::{self, Grower};
use super::probes::LengthProbe;
use super::track::Track;
use super::type_counts::TypeCounts;
use crate::observation::{ContainerId, HeapScan, LengthWord, Pid, RowKey, Seconds, WatchTarget};
use crate::report::PythonHeap;

/// A word takes two system calls to read, and a variable's tensor about thirty.
const MAX_WORD_PROBES: usize = 400;
const MAX_VARIABLE_PROBES: usize = 24;
/// `import torch` alone makes a scan take about this long.
const SLOW_SCAN: Seconds = 1.0;

#[derive(Clone, Default)]
pub struct HolderLedger {
    tracks: BTreeMap<RowKey, Track>,
    /// Of the latest scan's rows: the key, and the index of the parent.
    rows: Vec<(RowKey, Option<u32>)>,
    type_counts: TypeCounts,
    /// When the length probes were last read.
    probed_at: Seconds,
    pub scans: u32,
    /// Those that included the libraries, and the latest of them without its rows, types and answers.
    pub whole_scans: u32,
    pub latest_whole: HeapScan,
    /// Without its rows and types.
    pub latest: HeapScan,
}

impl HolderLedger {
    pub fn note_scan(&mut self, mut scan: HeapScan) {
        self.scans += 1;
        self.rows.clear();
        for track in self
            .tracks
            .values_mut()
            .filter(|track| track.row.is_users || !scan.is_users_only)
        {
            track.misses += 1;
        }
        let known: BTreeMap<_, _> = self
            .tracks
            .iter()
            .map(|(key, track)| (track.row.identity, *key))
            .collect();
        for mut row in std::mem::take(&mut scan.rows) {
            let lacks_names = scan.is_users_only && row.path.contains(".*");
            let named = known
                .get(&row.identity)
                .filter(|_| lacks_names)
                .map(|key| &self.tracks[key].row.path);
            let is_usable = !lacks_names || named.is_some();
            row.path = named.cloned().unwrap_or(row.path);
            let key = FxBuildHasher.hash_one(&row.path);
            row.parent = row
                .parent
                .filter(|parent| (*parent as usize) < self.rows.len());
            let parent = row.parent.map(|parent| self.rows[parent as usize].0);
            self.rows.push((key, row.parent));
            match self.tracks.get_mut(&key) {
                _ if !is_usable => {}
                Some(track) if row.read_at > track.row.read_at && track.misses > 0 => {
                    track.note(row, parent)
                }
                Some(_) => {}
                None => _ = self.tracks.insert(key, Track::new(row, parent)),
            }
        }
        // A row can be missing from a scan or two because something on its path changed under the read.
        self.tracks
            .retain(|_, track| track.misses <= 1 + u32::from(track.has_grown()));
        self.place_probes(scan.started + scan.seconds);
        if !scan.is_users_only {
            self.whole_scans += 1;
            self.type_counts
                .note(std::mem::take(&mut scan.types), scan.started);
            self.latest_whole = HeapScan {
                answers: Vec::new(),
                ..scan.clone()
            };
        }
        self.latest = scan;
    }

    /// Where a whole scan is slow, those in between leave out the libraries. Most holders are the user's own,
    /// and are so compared even when there is no time for a second whole scan.
    pub fn is_slow_to_scan(&self) -> bool {
        self.latest_whole.seconds > SLOW_SCAN
    }

    fn place_probes(&mut self, now: Seconds) {
        let mut tracks: Vec<_> = self.tracks.values_mut().collect();
        // Before anything has grown, the likeliest are those nearest to the user's variables.
        tracks.sort_by_cached_key(|track| {
            let size = (track.row.items, track.row.reached.total_bytes());
            (
                !track.has_grown(),
                track.row.path.matches(['.', '[']).count(),
                Reverse(size),
            )
        });
        let (mut for_words, mut for_variables) = (MAX_WORD_PROBES, MAX_VARIABLE_PROBES);
        for track in tracks {
            let (earlier, id) = (track.probe.take(), track.row.largest);
            track.shrank_at = earlier
                .and_then(|probe| probe.shrank_at())
                .or(track.shrank_at);
            let is_wanted =
                id.length_word != LengthWord::Unknown && (track.has_grown() || track.row.is_users);
            let room = if id.is_in_variable() {
                &mut for_variables
            } else {
                &mut for_words
            };
            if is_wanted && *room > 0 {
                *room -= 1;
                let is_same = |probe: &LengthProbe| {
                    probe.id.length_word == id.length_word
                        || (probe.rises > 0 && !id.is_in_variable())
                };
                let kept = earlier.filter(|probe| probe.ended.is_none() && is_same(probe));
                track.probe = Some(kept.unwrap_or(LengthProbe::new(id, now)));
            }
        }
    }

    /// The containers whose lengths are wanted between scans.
    pub fn probed(&self) -> Vec<ContainerId> {
        let probes = self.tracks.values().filter_map(|track| track.probe);
        probes
            .filter(|probe| probe.ended.is_none())
            .map(|probe| probe.id)
            .collect()
    }

    /// In the order of [`Self::probed`]. Any other number of lengths is ignored.
    pub fn note_lengths(&mut self, lengths: &[Option<u64>], now: Seconds) {
        let probes = self
            .tracks
            .values_mut()
            .filter_map(|track| track.probe.as_mut());
        let probes: Vec<_> = probes.filter(|probe| probe.ended.is_none()).collect();
        if probes.len() == lengths.len() {
            self.probed_at = now;
            for (probe, length) in probes.into_iter().zip(lengths) {
                probe.note(*length, now);
            }
        }
    }

    /// An interpreter that shuts down frees its containers, which refutes nothing.
    pub fn rewind(&mut self, moment: Seconds) {
        for probe in self
            .tracks
            .values_mut()
            .filter_map(|track| track.probe.as_mut())
        {
            probe.ended = probe.ended.filter(|(time, _)| *time < moment);
        }
    }

    /// As if no scan had been made before that moment.
    pub fn since(&self, moment: Seconds) -> Self {
        let mut later = self.clone();
        later.tracks.retain(|_, track| {
            track.points.retain(|point| point.time >= moment);
            !track.points.is_empty()
        });
        later
    }

    /// Whether the row led to an address that the latest scan was asked about.
    pub fn holds(&self, key: RowKey, address: u64) -> bool {
        let answers = &self.latest.answers;
        let answers = answers[answers.partition_point(|(asked, _)| *asked < address)..].iter();
        answers
            .take_while(|(asked, _)| *asked == address)
            .any(|(_, index)| {
                let row = |index: u32| self.rows.get(index as usize);
                std::iter::successors(row(*index), |(_, parent)| row((*parent)?))
                    .any(|(outer, _)| *outer == key)
            })
    }

    pub(super) fn growers(&self) -> Vec<Grower<'_>> {
        growers::find(&self.tracks, self.probed_at)
    }

    /// The most bytes gained first. Last come the containers that only a length probe has seen grow.
    pub fn watch_targets(&self) -> Vec<WatchTarget> {
        let mut growers = self.growers();
        growers.sort_by(|a, b| {
            b.bytes_gained()
                .total_cmp(&a.bytes_gained())
                .then(a.key.cmp(&b.key))
        });
        let mut targets: Vec<_> = growers
            .iter()
            .flat_map(|grower| grower.watch_targets(&self.tracks))
            .collect();
        for (key, track) in &self.tracks {
            let has_risen = track
                .probe
                .is_some_and(|probe| probe.ended.is_none() && probe.rises > 0);
            if has_risen && !track.has_shrunk() && growers.iter().all(|grower| grower.key != *key) {
                targets.extend(growers::length_target(*key, track));
            }
        }
        targets
    }

    pub fn summary(&self, pid: Pid) -> PythonHeap {
        let HeapScan {
            objects,
            seconds,
            collector_enabled,
            ..
        } = self.latest;
        PythonHeap {
            pid,
            scans: self.scans,
            objects,
            scan_seconds: (seconds * 100.0).round() / 100.0,
            collector_enabled,
            growing_types: self.type_counts.growing(self.latest_whole.is_capped),
        }
    }
}
