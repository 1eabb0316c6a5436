//! The observations that someone waits for: when each shows its progress, stops and is delivered.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use super::process_set::ProcessSet;
use super::processes::SetId;
use super::requests::{self, EngineError, Inspection};
use super::roster::Roster;
use super::supervisor::Phase;
use crate::clock;
use crate::observation::{Seconds, Uid};
use crate::probes::Probes;
use crate::report::Report;

/// Of an inspection that shows what it knows as it goes.
const PROGRESS_INTERVAL: Seconds = 4.0;

/// Each with the latest report of its worker.
#[derive(Default)]
pub struct Inspections(BTreeMap<SetId, (Inspection, Option<Report>)>);

impl Inspections {
    pub fn check_room(&self, viewer: Uid) -> Result<(), EngineError> {
        let viewers: Vec<_> = self
            .0
            .values()
            .map(|(other, _)| other.terms.viewer)
            .collect();
        requests::check_room(viewer, &viewers)
    }

    pub fn add(&mut self, id: SetId, inspection: Inspection) {
        self.0.insert(id, (inspection, None));
    }

    pub fn has(&self, id: SetId) -> bool {
        self.0.contains_key(&id)
    }

    pub fn is_cut_short(&self, id: SetId) -> bool {
        self.0
            .get(&id)
            .is_some_and(|(inspection, _)| inspection.finish_early.load(Ordering::Relaxed))
    }

    pub fn cut_short(&self) {
        for (inspection, _) in self.0.values() {
            inspection.finish_early.store(true, Ordering::Relaxed);
        }
    }

    pub fn attend(&self, roster: &mut Roster, probes: &Probes) {
        let now = clock::now();
        for (id, (inspection, _)) in &self.0 {
            let Some(set) = roster.sets.get_mut(id) else {
                continue;
            };
            let Some(investigation) = set
                .investigation
                .as_mut()
                .filter(|found| found.phase == Phase::Running)
            else {
                continue;
            };
            if investigation.is_past_deadline(now) || self.is_cut_short(*id) {
                investigation.stop();
                if !set.has_ended() {
                    set.meter.hasten();
                    set.measure(&mut roster.processes, probes, false);
                    set.read_limits(&roster.processes);
                }
            } else if inspection.progress.is_some() && set.reports.is_due(now) {
                // A report takes longer as the observation does.
                set.reports.done(
                    now,
                    now,
                    1.0,
                    PROGRESS_INTERVAL.max((now - investigation.began) / 20.0),
                );
                investigation.ask_for_report();
            }
        }
    }

    pub fn note_report(&mut self, id: SetId, report: Report) {
        let Some((inspection, latest)) = self.0.get_mut(&id) else {
            return;
        };
        if let Some(progress) = &inspection.progress {
            // Whoever showed the progress may have stopped listening.
            let _ = progress.send(report.clone());
        }
        *latest = Some(report);
    }

    pub fn deliver(&mut self, id: SetId, mut set: ProcessSet) {
        match self.0.remove(&id) {
            Some((inspection, Some(report))) if set.failure.is_none() => {
                (inspection.deliver)(report)
            }
            Some((inspection, earlier)) => (inspection.deliver)(
                set.report_without_worker(inspection.terms.min_growth, earlier.as_ref()),
            ),
            None => {}
        }
    }
}
