//! What NVML says of a job over time.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::analysis::series::Series;
use crate::analysis::trend::net_rate;
use crate::analysis::watch::{Thresholds, Watch};
use crate::observation::{Ceiling, GpuCapacity, GpuShare, LimitKind, Seconds};
use crate::report::{GpuLimit, Suspicion};

const HISTORY_POINTS: usize = 768;
const DEVICE_POINTS: usize = 96;
/// Loading a model fills a GPU quickly, and is no leak.
const MIN_GROWTH_NEAR_LIMIT: Seconds = 60.0;

/// Stored with the job's other history.
#[derive(Clone, Serialize, Deserialize)]
pub struct GpuHistory {
    pub readings: Series<u64>,
    pub watch: Watch,
    pub suspicion: Option<Suspicion>,
}

pub struct GpuUsage {
    pub past: GpuHistory,
    /// `None` while NVML does not list the job, or does not say how much it has.
    pub latest: Option<u64>,
    pub has_unavailable_figures: bool,
    devices: BTreeMap<String, (Series<u64>, Option<GpuCapacity>)>,
}

impl Default for GpuUsage {
    fn default() -> Self {
        let past = GpuHistory {
            readings: Series::new(HISTORY_POINTS),
            watch: Watch::default(),
            suspicion: None,
        };
        Self {
            past,
            latest: None,
            has_unavailable_figures: false,
            devices: BTreeMap::new(),
        }
    }
}

impl GpuUsage {
    pub fn note(&mut self, time: Seconds, shares: &[GpuShare]) {
        self.has_unavailable_figures = shares.iter().any(|share| share.bytes.is_none());
        self.latest = shares
            .iter()
            .filter_map(|share| share.bytes)
            .reduce(u64::saturating_add);
        let Some(total) = self.latest else { return };
        self.past
            .readings
            .push_ageing(time, total, |bytes| *bytes as f64);
        let mut by_device: BTreeMap<&String, (u64, Option<GpuCapacity>)> = BTreeMap::new();
        for share in shares {
            by_device.entry(&share.gpu).or_insert((0, share.capacity)).0 +=
                share.bytes.unwrap_or(0);
        }
        self.devices.retain(|name, _| by_device.contains_key(name));
        for (name, (bytes, capacity)) in by_device {
            let device = self
                .devices
                .entry(name.clone())
                .or_insert_with(|| (Series::new(DEVICE_POINTS), None));
            device.0.push_ageing(time, bytes, |bytes| *bytes as f64);
            device.1 = capacity;
        }
    }

    /// The job's `rate` is divided as its devices have grown since `since`, or else evenly.
    pub fn first_limit(
        &self,
        rate: Option<f64>,
        since: Seconds,
    ) -> Option<(GpuLimit, GpuCapacity)> {
        let gain = |series: &Series<u64>| {
            net_rate(
                &series
                    .since(since)
                    .into_iter()
                    .map(|(time, bytes)| (time, bytes as f64))
                    .collect::<Vec<_>>(),
            )
            .unwrap_or(0.0)
            .max(1.0)
        };
        let total: f64 = self.devices.values().map(|(series, _)| gain(series)).sum();
        let limits = self
            .devices
            .iter()
            .filter_map(|(name, (series, capacity))| {
                let capacity = (*capacity)?;
                let seconds_left = rate
                    .filter(|rate| *rate > 0.0)
                    .map(|rate| (capacity.free as f64 / (rate * gain(series) / total)) as u64);
                Some((
                    GpuLimit {
                        gpu: name.clone(),
                        bytes: capacity.total,
                        seconds_left,
                    },
                    capacity,
                ))
            });
        limits.min_by_key(|(limit, capacity)| (limit.seconds_left, capacity.free))
    }

    /// Runs the always-on trend test on the latest reading, and returns the limit of a job that grows.
    pub fn judge(
        &mut self,
        now: Seconds,
        unix_now: Seconds,
        age: Seconds,
        thresholds: &Thresholds,
    ) -> Option<GpuLimit> {
        self.past.watch.push(age, self.latest? as f64, thresholds);
        let earlier = self.past.suspicion.take();
        let growth = self.past.watch.growth()?;
        let first = self.first_limit(Some(growth.rate), now - growth.seconds);
        let is_near = first.as_ref().is_some_and(|(limit, capacity)| {
            let ceiling = Ceiling {
                kind: LimitKind::Host,
                bytes: capacity.total,
                headroom: capacity.free,
            };
            growth.seconds >= MIN_GROWTH_NEAR_LIMIT
                && limit
                    .seconds_left
                    .is_some_and(|left| growth.is_near(&ceiling, left as f64, thresholds))
        });
        self.past.suspicion = growth.renew_suspicion(earlier, is_near, unix_now);
        first.map(|(limit, _)| limit)
    }
}
