//! The findings of a report in groups: those of its growth and of its peak, on the host and on GPUs.

use super::count;
use crate::analysis::evidence::usage::NEAR_LIMIT;
use crate::report::{Finding, Peak, Report, Verdict};
use crate::units;

pub struct Section<'a> {
    pub title: &'static str,
    pub findings: &'a [Finding],
    pub report: &'a Report,
    /// Set for a peak, whose findings are told in bytes.
    lead: Option<String>,
    whose: &'static str,
    /// The rate or the bytes that the findings divide.
    whole: f64,
}

fn size(bytes: u64) -> String {
    units::bytes(bytes as f64)
}

impl<'a> Section<'a> {
    /// The peak comes first where it is the story. A dull one is left out, unless all is wanted.
    pub fn all_of(report: &'a Report, with_dull: bool) -> Vec<Self> {
        let of_growth = |title, whose, verdict, rate: Option<i64>, findings: &'a [Finding]| {
            (verdict == Verdict::Growing || !findings.is_empty()).then_some(Self {
                title,
                findings,
                report,
                lead: None,
                whose,
                whole: rate?.max(1) as f64,
            })
        };
        let host = of_growth(
            "Findings",
            "the growth",
            report.verdict,
            report.growth_bytes_per_second,
            &report.findings,
        );
        let gpu = report.gpu.as_ref().and_then(|gpu| {
            of_growth(
                "Findings on the GPU",
                "the GPU's growth",
                gpu.verdict,
                gpu.growth_bytes_per_second,
                &gpu.findings,
            )
        });
        let is_notable = |peak: &&Peak| {
            let is_near = peak.limit.is_some_and(|limit| limit.ratio >= NEAR_LIMIT);
            with_dull
                || peak.is_spike
                || (report.answer.is_none()
                    && (is_near
                        || report.death.is_some()
                        || report.ended.is_some() && !peak.findings.is_empty()))
        };
        let peak = report.peak.as_ref().filter(is_notable).map(|peak| Self {
            title: "The peak",
            findings: &peak.findings,
            report,
            lead: Some(lead(peak)),
            whose: "that rise",
            whole: peak.rise_bytes.max(1) as f64,
        });
        let gpu_peak = report
            .gpu
            .as_ref()
            .filter(|on_gpu| with_dull || on_gpu.out_of_memory.is_some() || gpu.is_none())
            .and_then(|gpu| gpu.peak.as_ref());
        let gpu_peak = gpu_peak
            .filter(|peak| !peak.findings.is_empty())
            .map(|peak| {
                let lead = format!(
                    "Its GPU tensors peaked at {} at {}.",
                    size(peak.bytes),
                    units::date(peak.unix_seconds)
                );
                Self {
                    title: "The peak on the GPU",
                    findings: &peak.findings,
                    report,
                    lead: Some(lead),
                    whose: "them",
                    whole: peak.bytes.max(1) as f64,
                }
            });
        // A spike passes for growth, which nobody had the time to sample.
        let host = host.filter(|growth| peak.is_none() || !growth.findings.is_empty());
        let order = if report.answer.is_some() {
            [host, gpu, peak, gpu_peak]
        } else {
            [peak, gpu_peak, host, gpu]
        };
        order.into_iter().flatten().collect()
    }

    fn part(&self, finding: &Finding) -> u64 {
        if self.lead.is_some() {
            finding.bytes
        } else {
            finding.bytes_per_second
        }
    }

    pub fn amount(&self, finding: &Finding) -> String {
        if self.lead.is_some() {
            size(finding.bytes)
        } else {
            units::rate(finding.bytes_per_second as f64)
        }
    }

    pub fn percent<'f>(&self, findings: impl IntoIterator<Item = &'f Finding>) -> f64 {
        let parts: u64 = findings.into_iter().map(|finding| self.part(finding)).sum();
        (100.0 * parts as f64 / self.whole).round().min(100.0)
    }

    pub fn heading(&self) -> String {
        let explained = format!(
            "{} {}% of {}.",
            count(self.findings.len(), "finding explains", "findings explain"),
            self.percent(self.findings),
            self.whose
        );
        match &self.lead {
            Some(lead) if self.findings.is_empty() => lead.clone(),
            Some(lead) => format!("{lead} {explained}"),
            None => explained,
        }
    }
}

fn lead(peak: &Peak) -> String {
    let limit = peak
        .limit
        .map(|limit| format!(" ({:.0}% of {})", limit.ratio * 100.0, limit.kind.phrase()))
        .unwrap_or_default();
    let rise = (peak.rise_bytes > 0).then(|| {
        format!(
            ", after a rise of {} in {}",
            size(peak.rise_bytes),
            units::duration(peak.rise_seconds)
        )
    });
    format!(
        "It peaked at {}{limit} at {}{}.",
        size(peak.bytes),
        units::date(peak.unix_seconds),
        rise.unwrap_or_default()
    )
}
