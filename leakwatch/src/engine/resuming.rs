//! What the engine gives to the store, and takes back from it after a restart.

use std::sync::Arc;

use super::Engine;
use crate::analysis::policy::job::History;
use crate::clock;
use crate::observation::{Seconds, Uid};
use crate::report::Report;
use crate::store::Update;

impl Engine {
    pub fn take_updates(&mut self) -> Vec<Update> {
        self.monitor
            .as_mut()
            .map(|monitor| std::mem::take(&mut monitor.updates))
            .unwrap_or_default()
    }

    /// Each job's id, and the Unix time at which it started.
    pub fn job_starts(&self) -> Vec<(String, Seconds)> {
        let sets = self.roster.sets.values();
        sets.filter_map(|set| {
            Some((
                set.usage.job_id.clone(),
                set.job.as_ref()?.started + clock::unix_offset(),
            ))
        })
        .collect()
    }

    /// Takes up a job where an earlier daemon left it.
    pub fn restore(
        &mut self,
        job_id: &str,
        history: Option<History>,
        report: Option<(Uid, Report)>,
    ) {
        let Some(set) = self
            .roster
            .jobs
            .get(job_id)
            .and_then(|id| self.roster.sets.get_mut(id))
        else {
            return;
        };
        let Some(job) = &mut set.job else { return };
        if let Some(history) = history {
            job.resume(history, &mut set.usage);
        }
        if let Some((owner, report)) =
            report.filter(|(_, report)| report.all_findings().next().is_some())
        {
            let made = report
                .timeline
                .last()
                .map_or(0.0, |point| point.unix_seconds - clock::unix_offset());
            job.owner = owner;
            job.findings = Some((made, Arc::new(report)));
        }
    }
}
