//! The one `Report`. Every output is a view of it, and its JSON form is a public interface.

mod answer;
mod finding;
mod gpu;
mod holders;
mod holdings;
mod peak;

use serde::{Deserialize, Serialize};

pub use self::answer::*;
pub use self::finding::*;
pub use self::gpu::*;
pub use self::holders::*;
pub use self::holdings::*;
pub use self::peak::*;
pub use crate::observation::{Ending, Frame, Gap, GapCode, Language};
use crate::observation::{LimitKind, Pid, Seconds};

pub const SCHEMA_VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub schema_version: u32,
    pub pid: Pid,
    pub name: String,
    pub job_id: String,
    /// `None` unless the job grows, and a holder or a confirmed line is known.
    #[serde(default)]
    pub answer: Option<Answer>,
    pub observed_seconds: Seconds,
    pub verdict: Verdict,
    pub reason: Reason,
    /// The reason as a sentence.
    pub explanation: String,
    pub memory_bytes: Option<u64>,
    pub growth_bytes_per_second: Option<i64>,
    /// What it has gained in all. `None` unless it is rising.
    #[serde(default)]
    pub growth_bytes: Option<u64>,
    pub unexplained_bytes_per_second: Option<i64>,
    pub cycle: Option<Cycle>,
    pub limit: Option<Limit>,
    /// Set while the daemon takes the growth for a leak.
    pub suspicion: Option<Suspicion>,
    pub comparison: Option<Comparison>,
    pub ended: Option<Ending>,
    /// Set if it ended for lack of memory.
    #[serde(default)]
    pub death: Option<Death>,
    #[serde(default)]
    pub peak: Option<Peak>,
    pub timeline: Vec<TimelinePoint>,
    pub processes: Vec<ProcessGrowth>,
    pub findings: Vec<Finding>,
    pub holders: Vec<Holder>,
    /// What it means that there are no holders, or that the collector is off.
    pub holders_note: Option<String>,
    pub python_heaps: Vec<PythonHeap>,
    /// What the job held when the daemon saw it near its limit.
    #[serde(default)]
    pub holdings: Option<Holdings>,
    pub gpu: Option<Gpu>,
    pub overhead: Option<Overhead>,
    pub gaps: Vec<Gap>,
}

impl Report {
    pub fn update_unexplained(&mut self) {
        let explained: u64 = self
            .findings
            .iter()
            .map(|finding| finding.bytes_per_second)
            .sum();
        self.unexplained_bytes_per_second = self
            .growth_bytes_per_second
            .map(|rate| (rate - explained as i64).max(0));
    }

    /// On the host or on a GPU.
    pub fn is_growing(&self) -> bool {
        self.verdict == Verdict::Growing || self.growing_gpu().is_some()
    }

    pub fn growing_gpu(&self) -> Option<&Gpu> {
        self.gpu
            .as_ref()
            .filter(|gpu| gpu.verdict == Verdict::Growing)
    }

    pub fn is_suspected(&self) -> bool {
        self.suspicion.is_some() || self.gpu.as_ref().is_some_and(|gpu| gpu.suspicion.is_some())
    }

    pub fn take_findings_from(&mut self, earlier: &Self) {
        (self.findings, self.holders, self.overhead) = (
            earlier.findings.clone(),
            earlier.holders.clone(),
            earlier.overhead,
        );
        self.holders_note.clone_from(&earlier.holders_note);
        self.python_heaps.clone_from(&earlier.python_heaps);
        self.answer.clone_from(&earlier.answer);
        if earlier
            .gpu
            .as_ref()
            .is_some_and(|gpu| !gpu.findings.is_empty())
        {
            self.gpu.clone_from(&earlier.gpu);
        }
        self.update_unexplained();
    }

    /// Those of the host, then those of the GPU.
    pub fn all_findings(&self) -> impl Iterator<Item = &Finding> {
        self.findings
            .iter()
            .chain(self.gpu.iter().flat_map(|gpu| &gpu.findings))
    }

    /// Those of the GPU if it grows faster than the host, or if the host has none.
    pub fn leading_findings(&self) -> &[Finding] {
        let leads = |gpu: &&Gpu| {
            let is_faster = self.verdict != Verdict::Growing
                || gpu.growth_bytes_per_second > self.growth_bytes_per_second;
            self.findings.is_empty()
                || gpu.verdict == Verdict::Growing && is_faster && !gpu.findings.is_empty()
        };
        let gpu = self.gpu.as_ref().filter(leads);
        gpu.map_or(&self.findings, |gpu| &gpu.findings)
    }

    /// Those of the host's peak, then those of the GPU's.
    pub fn peak_findings(&self) -> impl Iterator<Item = &Finding> {
        let on_gpu = self
            .gpu
            .iter()
            .flat_map(|gpu| &gpu.peak)
            .flat_map(|peak| &peak.findings);
        self.peak
            .iter()
            .flat_map(|peak| &peak.findings)
            .chain(on_gpu)
    }

    /// All that it shows, each with a process whose source it is.
    pub fn lines(&self) -> impl Iterator<Item = (&Site, Pid)> {
        let of_holders = self
            .holders
            .iter()
            .flat_map(|holder| holder.kept_at.iter().map(|line| (&line.site, holder.pid)));
        let of_error = self
            .gpu
            .as_ref()
            .and_then(|gpu| gpu.out_of_memory.as_ref()?.line());
        self.all_findings()
            .chain(self.peak_findings())
            .filter_map(Finding::line)
            .chain(of_holders)
            .chain(of_error)
    }

    /// With the peaks' findings in place of the growth's, for a profile.
    pub fn at_its_peak(&self) -> Self {
        let mut report = self.clone();
        report.findings = report
            .peak
            .iter()
            .flat_map(|peak| peak.findings.clone())
            .collect();
        if let Some(gpu) = &mut report.gpu {
            gpu.findings = gpu
                .peak
                .iter()
                .flat_map(|peak| peak.findings.clone())
                .collect();
        }
        report
    }

    /// The line that allocates, or else the one that made a spike, but never an unconfirmed one.
    pub fn top_site(&self) -> Option<String> {
        let spike = self
            .peak
            .as_ref()
            .filter(|peak| peak.is_spike || self.death.is_some())
            .and_then(|peak| peak.findings.first());
        let of_spike = spike
            .filter(|finding| finding.confirmed != Some(false))
            .and_then(|found| found.site.as_ref());
        let largest = self
            .leading_findings()
            .iter()
            .chain(self.all_findings())
            .find(|finding| finding.site.is_some());
        let confirmed = largest
            .filter(|finding| finding.confirmed != Some(false))
            .and_then(|found| found.site.as_ref());
        let answered = self
            .answer
            .as_ref()
            .and_then(|answer| answer.allocated_at.as_ref());
        confirmed
            .or(answered.map(|line| &line.site))
            .or(of_spike)
            .map(Site::to_string)
    }

    /// The part that a process plays in the job, if it has one.
    pub fn role_of(&self, pid: Pid) -> Option<&str> {
        self.processes
            .iter()
            .find(|process| process.pid == pid)?
            .role
            .as_deref()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Suspicion {
    pub cause: Cause,
    pub since_unix_seconds: Seconds,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    FloorRose,
    Lasted,
    LimitNear,
}

/// The two ends of the time that `--since` asked about.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Comparison {
    pub from: TimelinePoint,
    pub to: TimelinePoint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Growing,
    Steady,
    Undecided,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    Rising,
    Flat,
    Shrinking,
    LevelledOff,
    SteppedUp,
    ReleasedEachCycle,
    PageCache,
    OnlyReserved,
    TooShort,
    BelowMinimum,
    RecentStep,
    Slowing,
    WithinEarlierPeak,
    /// It rose lately, but the daemon's test over its whole history sees no growth.
    NotLasting,
}

impl Reason {
    pub fn verdict(self) -> Verdict {
        use Reason::*;
        match self {
            Rising => Verdict::Growing,
            Flat | Shrinking | LevelledOff | SteppedUp | ReleasedEachCycle | PageCache
            | OnlyReserved => Verdict::Steady,
            TooShort | BelowMinimum | RecentStep | Slowing | WithinEarlierPeak | NotLasting => {
                Verdict::Undecided
            }
        }
    }
}

/// Growth that comes in steps: `bytes` every `seconds`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cycle {
    pub bytes: u64,
    pub seconds: Seconds,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limit {
    pub kind: LimitKind,
    pub bytes: u64,
    pub seconds_left: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TimelinePoint {
    pub unix_seconds: Seconds,
    pub bytes: MemoryByType,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MemoryByType {
    pub anonymous: u64,
    pub shared: u64,
    pub swap: u64,
    pub file: u64,
}

impl MemoryByType {
    /// Without page cache, which the kernel can take back.
    pub fn held(&self) -> u64 {
        self.anonymous + self.shared + self.swap
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessGrowth {
    pub pid: Pid,
    pub name: String,
    /// `None` for the root.
    pub parent: Option<Pid>,
    #[serde(default)]
    pub rank: Option<u32>,
    /// Such as "rank 1" or "DataLoader worker of rank 1".
    #[serde(default)]
    pub role: Option<String>,
    pub growth_bytes_per_second: Option<i64>,
}

/// The job's slowdown as the governor reckons it from counted events and their timed costs.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Overhead {
    pub estimated_ratio: f64,
    pub budget_ratio: f64,
    pub windows: u32,
}

/// The name that an enum of the report has in JSON.
pub fn label(value: &impl Serialize) -> String {
    serde_json::to_value(value)
        .ok()
        .and_then(|name| name.as_str().map(str::to_owned))
        .unwrap_or_default()
}
