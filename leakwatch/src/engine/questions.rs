//! Questions about a job, which are answered from its history and findings once those are fresh.

use super::gaps;
use super::monitor::Monitor;
use super::processes::SetId;
use super::requests::{EngineError, Question};
use super::roster::Roster;
use crate::analysis::blame::job_report::FRESH;
use crate::clock;
use crate::gpu::GpuMonitor;
use crate::observation::{Seconds, may_see};
use crate::probes::Probes;

/// How long a question waits for fresh findings before it gets the last ones.
const PATIENCE: Seconds = 3.0;

/// Each with its job, and when it is answered at the latest.
#[derive(Default)]
pub struct Questions(Vec<(SetId, Seconds, Question)>);

impl Questions {
    pub fn add(&mut self, question: Question, roster: &mut Roster) -> Result<(), EngineError> {
        let (pid, viewer) = (question.pid, question.viewer);
        let Roster {
            processes, sets, ..
        } = roster;
        // A shell is a job of its own, but whoever names it means what it has started.
        let tree = if processes
            .get(pid)
            .is_some_and(|tracked| tracked.starts_jobs)
        {
            processes.tree(pid)
        } else {
            vec![pid]
        };
        let rank = |id: &SetId| {
            let set = sets.get(id)?;
            set.job.as_ref().map(|job| {
                (
                    may_see(viewer, job.owner),
                    job.fastest_rate().map(|rate| rate as u64),
                    set.usage.held(),
                )
            })
        };
        let foremost = tree
            .into_iter()
            .filter_map(|pid| processes.get(pid)?.job)
            .max_by_key(rank);
        let (id, set) = foremost
            .and_then(|id| Some((id, sets.get_mut(&id)?)))
            .ok_or(EngineError::OutOfScope(pid))?;
        let job = set
            .job
            .as_ref()
            .filter(|job| may_see(viewer, job.owner))
            .ok_or(EngineError::JobNotYours(pid))?;
        let is_stale = job
            .findings
            .as_ref()
            .is_none_or(|(made, _)| clock::now() - made > FRESH / 3.0);
        let will_be_fresh = is_stale
            && set
                .investigation
                .as_mut()
                .is_some_and(|found| found.ask_for_report());
        // A job that grows has a new peak at every question, and naming one takes a while.
        let is_worth_naming = set
            .recorder
            .as_ref()
            .is_some_and(|recorder| recorder.is_rested())
            || set.has_spiked();
        let latest = if (is_worth_naming && set.ask_recorder()) || will_be_fresh {
            clock::now() + PATIENCE
        } else {
            0.0
        };
        self.0.push((id, latest, question));
        Ok(())
    }

    pub fn answer(
        &mut self,
        monitor: &Monitor,
        roster: &mut Roster,
        probes: &Probes,
        gpus: &GpuMonitor,
    ) {
        let Roster {
            sets, processes, ..
        } = roster;
        let is_waiting = |id: &SetId| {
            sets.get(id).is_some_and(|set| {
                set.investigation
                    .as_ref()
                    .is_some_and(|found| found.is_report_out())
                    || set
                        .recorder
                        .as_ref()
                        .is_some_and(|recorder| recorder.is_asked())
            })
        };
        let due: Vec<_> = self
            .0
            .extract_if(.., |(id, latest, _)| {
                clock::now() >= *latest || !is_waiting(id)
            })
            .collect();
        for (id, _, question) in due {
            let Some(set) = sets.get_mut(&id) else {
                continue;
            };
            set.read_limits(processes);
            gaps::refresh(set, processes, probes, gpus);
            let Some(of_job) = monitor.report(set, question.min_growth) else {
                continue;
            };
            let mut report = match question.since_unix {
                Some(since) => of_job.since(since - clock::unix_offset()),
                None => of_job.latest(),
            };
            if set.usage.accounting.members.contains_key(&question.pid) {
                report.pid = question.pid;
            }
            (question.deliver)(report);
        }
    }
}
