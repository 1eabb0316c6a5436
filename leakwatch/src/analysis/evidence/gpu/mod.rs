//! A job's GPU memory: NVML's figures, PyTorch's own totals, and the sampled blocks that divide them.

mod ledger;
mod usage;

pub use self::ledger::DeviceLedger;
pub use self::usage::{GpuHistory, GpuUsage};
use crate::analysis::contribution::Contribution;
use crate::analysis::series;
use crate::analysis::site::Names;
use crate::analysis::trend::{Point, Trend, net_rate};
use crate::observation::Seconds;
use crate::report::{Gpu, GpuMemory, GpuPoint, Kind, Reason, Verdict};

const TIMELINE_POINTS: usize = 200;
/// Below this share of what PyTorch reserves anew, the surplus is the rounding of its segments.
const FRAGMENTED: f64 = 0.25;

/// Each series may be empty.
#[derive(Default)]
pub struct GpuSeries {
    pub used: Vec<Point>,
    pub allocated: Vec<Point>,
    pub reserved: Vec<Point>,
    /// Sampled driver blocks, of the processes that have no totals of PyTorch's.
    pub driver: Vec<Point>,
}

impl GpuSeries {
    /// Of whichever grows fastest: tensors can pile up for long inside a cache that NVML shows as flat.
    pub fn trend(&self, min_growth: u64) -> Option<Trend> {
        let all = [&self.driver, &self.reserved, &self.used, &self.allocated];
        let rank = |trend: &Trend| match trend.reason.verdict() {
            Verdict::Growing => (3, trend.rate as u64),
            Verdict::Undecided if trend.reason != Reason::TooShort => (2, trend.rate as u64),
            Verdict::Steady => (1, 0),
            Verdict::Undecided => (0, 0),
        };
        all.into_iter()
            .filter_map(|points| Trend::of(points, min_growth as f64))
            .max_by_key(rank)
    }

    /// Without findings, limit or suspicion. `None` if nothing of a GPU was seen.
    pub fn report(&self, trend: Option<&Trend>, unix_offset: Seconds) -> Option<Gpu> {
        let all = [&self.used, &self.allocated, &self.reserved, &self.driver];
        let times = || all.into_iter().flatten().map(|point| point.0);
        let (start, end) = (times().reduce(f64::min)?, times().reduce(f64::max)?);
        let at = |time: Seconds| {
            let value = |points: &[Point]| series::value_at(points, time).map(|bytes| bytes as u64);
            GpuMemory {
                used: value(&self.used),
                reserved: value(&self.reserved),
                allocated: value(&self.allocated),
            }
        };
        let point = |number: usize| {
            let time = start + (end - start) * number as f64 / (TIMELINE_POINTS - 1) as f64;
            GpuPoint {
                unix_seconds: ((time + unix_offset) * 1000.0).round() / 1000.0,
                bytes: at(time),
            }
        };
        let reason = trend.map_or(Reason::TooShort, |trend| trend.reason);
        Some(Gpu {
            verdict: reason.verdict(),
            reason,
            growth_bytes_per_second: trend.map(|trend| trend.rate as i64),
            growth_bytes: trend.and_then(Trend::gain),
            cycle: trend.and_then(|trend| trend.cycle),
            bytes: at(end),
            limit: None,
            suspicion: None,
            timeline: (0..TIMELINE_POINTS)
                .map(point)
                .filter(|point| point.bytes != GpuMemory::default())
                .collect(),
            findings: Vec::new(),
            peak: self
                .used
                .iter()
                .rev()
                .max_by(|a, b| a.1.total_cmp(&b.1))
                .map(|(time, bytes)| crate::report::GpuPeak {
                    bytes: *bytes as u64,
                    pid: None,
                    unix_seconds: time + unix_offset,
                    findings: Vec::new(),
                }),
            out_of_memory: None,
        })
    }

    /// Tensors never claim more than PyTorch's own total gained, and its cache gets what it reserved beyond that.
    pub fn contributions(
        &self,
        ledger: &DeviceLedger,
        names: &Names,
        since: Seconds,
    ) -> Vec<Contribution> {
        let rate = |points: &[Point]| {
            net_rate(&points[points.partition_point(|point| point.0 < since)..])
                .unwrap_or(0.0)
                .max(0.0)
        };
        let (allocated, reserved) = (rate(&self.allocated), rate(&self.reserved));
        let mut contributions = ledger.contributions(Kind::Tensors, names, since);
        let scale = (allocated
            / contributions
                .iter()
                .map(|contribution| contribution.rate)
                .sum::<f64>())
        .min(1.0);
        contributions
            .iter_mut()
            .for_each(|contribution| contribution.scale(scale));
        if reserved - allocated > FRAGMENTED * reserved {
            contributions.extend(ledger.cache_contributions(reserved - allocated, since));
        }
        contributions.extend(ledger.contributions(Kind::Driver, names, since));
        contributions
    }
}
