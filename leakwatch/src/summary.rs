//! One line each for a running job and a saved report. Their JSON forms are a public interface.

use serde::{Deserialize, Serialize};

use crate::observation::{Pid, Seconds};
use crate::report::{Ending, Report, Verdict};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSummary {
    pub job_id: String,
    pub pid: Pid,
    pub name: String,
    pub processes: usize,
    /// As `inspect` gives it. `None` while the job is too new.
    #[serde(default)]
    pub verdict: Option<Verdict>,
    pub memory_bytes: Option<u64>,
    #[serde(default)]
    pub peak_bytes: Option<u64>,
    /// The peak's share of its tightest limit.
    #[serde(default)]
    pub peak_limit_ratio: Option<f64>,
    /// 0 while the trend test sees none.
    pub growth_bytes_per_second: Option<i64>,
    pub leak_suspected: bool,
    pub seconds_to_limit: Option<u64>,
    /// It will reach its limit, as far as its history can tell.
    #[serde(default)]
    pub limit_alert: bool,
    pub top_site: Option<String>,
    #[serde(default)]
    pub holder: Option<String>,
    #[serde(default)]
    pub kept_at: Option<String>,
    /// Of the process that grows.
    #[serde(default)]
    pub role: Option<String>,
    /// `None` for a job that NVML does not list.
    pub gpu: Option<GpuSummary>,
    /// At even intervals over the time watched.
    pub history_bytes: Vec<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuSummary {
    pub memory_bytes: u64,
    pub growth_bytes_per_second: Option<i64>,
    pub leak_suspected: bool,
    pub seconds_to_limit: Option<u64>,
}

impl JobSummary {
    /// On the host or on a GPU.
    pub fn is_suspected(&self) -> bool {
        self.leak_suspected || self.gpu.as_ref().is_some_and(|gpu| gpu.leak_suspected)
    }

    pub fn is_growing(&self) -> bool {
        self.growth_bytes_per_second > Some(0)
            || self
                .gpu
                .as_ref()
                .is_some_and(|gpu| gpu.growth_bytes_per_second > Some(0))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReportSummary {
    pub id: i64,
    pub job_id: String,
    pub pid: Pid,
    pub name: String,
    pub saved_unix_seconds: Seconds,
    pub verdict: Verdict,
    pub memory_bytes: Option<u64>,
    pub growth_bytes_per_second: Option<i64>,
    pub gpu_growth_bytes_per_second: Option<i64>,
    pub leak_suspected: bool,
    pub ended: Option<Ending>,
    #[serde(default)]
    pub peak_bytes: Option<u64>,
    #[serde(default)]
    pub death: Option<crate::report::DeathCause>,
    pub top_site: Option<String>,
    #[serde(default)]
    pub holder: Option<String>,
    #[serde(default)]
    pub kept_at: Option<String>,
}

impl ReportSummary {
    pub fn of(report: &Report, saved_unix_seconds: Seconds) -> Self {
        Self {
            id: 0,
            job_id: report.job_id.clone(),
            pid: report.pid,
            name: report.name.clone(),
            saved_unix_seconds,
            verdict: report.verdict,
            memory_bytes: report.memory_bytes,
            growth_bytes_per_second: report.growth_bytes_per_second,
            gpu_growth_bytes_per_second: report
                .gpu
                .as_ref()
                .and_then(|gpu| gpu.growth_bytes_per_second),
            leak_suspected: report.is_suspected(),
            ended: report.ended,
            peak_bytes: report.peak.as_ref().map(|peak| peak.bytes),
            death: report.death.as_ref().map(|death| death.cause),
            top_site: report.top_site(),
            holder: report
                .answer
                .as_ref()
                .and_then(|answer| answer.holder.clone()),
            kept_at: report
                .answer
                .as_ref()
                .and_then(|answer| Some(answer.kept_at.as_ref()?.site.to_string())),
        }
    }
}
