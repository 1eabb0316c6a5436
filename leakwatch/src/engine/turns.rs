//! How investigations begin and end, and where their reports go.

use super::processes::SetId;
use super::supervisor::Phase;
use super::{Engine, gaps, monitor};
use crate::clock;
use crate::report::Report;

impl Engine {
    pub(super) fn note_report(&mut self, id: SetId, report: Report) {
        if self.inspections.has(id) {
            self.inspections.note_report(id, report);
        } else if let Some((monitor, set)) =
            self.monitor.as_mut().zip(self.roster.sets.get_mut(&id))
        {
            monitor.note_report(set, report);
        }
    }

    /// Ends the turns whose workers are done, and the sets that are over.
    pub(super) fn conclude(&mut self) {
        let (now, mut over) = (clock::now(), Vec::new());
        for (id, set) in &mut self.roster.sets {
            let has_ended = set.has_ended();
            match &mut set.investigation {
                Some(found) if found.phase != Phase::Over && has_ended => found.stop(),
                Some(found) if found.phase != Phase::Over => {}
                // An inspection whose worker failed goes on with the counters.
                Some(found) if self.inspections.has(*id) => {
                    let is_over = has_ended
                        || self.inspections.is_cut_short(*id)
                        || found.is_past_deadline(now);
                    over.extend(is_over.then_some(*id));
                }
                _ if has_ended => over.push(*id),
                _ => {
                    if let Some(monitor) = &self.monitor {
                        monitor.end_turn(set);
                    }
                }
            }
        }
        for id in over {
            if self.roster.sets.get_mut(&id).is_some_and(|set| {
                set.recorder.is_some() && monitor::leaves_report(set) && set.ask_recorder()
            }) {
                continue;
            }
            let Some(mut set) = self.roster.remove_set(id, &mut self.probes) else {
                continue;
            };
            gaps::refresh(
                &mut set,
                &self.roster.processes,
                &self.probes,
                &self.gpus.monitor,
            );
            match &mut self.monitor {
                Some(monitor) if set.job.is_some() => monitor.close(set),
                _ => self.inspections.deliver(id, set),
            }
        }
    }

    pub(super) fn take_turns(&mut self) {
        let Some(monitor) = &self.monitor else { return };
        let placed = monitor.take_turns(&mut self.roster.sets);
        let starts: Vec<_> = placed
            .into_iter()
            .filter_map(|id| Some((id, monitor.terms_for(self.roster.sets.get(&id)?)?)))
            .collect();
        for (id, terms) in starts {
            self.is_sampling = true;
            if let Err(error) = self.dispatch().start(id, terms, None) {
                log::debug!("cannot start sampling: {error:#}");
                if let Some(job) = self
                    .roster
                    .sets
                    .get_mut(&id)
                    .and_then(|set| set.job.as_mut())
                {
                    job.calm_down();
                }
            }
        }
    }
}
