//! What people ask of the engine, and why it may refuse.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::supervisor::Terms;
use crate::observation::{Pid, ROOT, Seconds, Uid};
use crate::probes::ProbeError;
use crate::report::Report;
use crate::target::TargetError;

/// Each has a worker process, and they share one malloc window.
const MAX_INSPECTIONS: usize = 8;
/// So that no user can take all of them, and all users together leave some to root.
const MAX_INSPECTIONS_PER_USER: usize = 2;
const RESERVED_FOR_ROOT: usize = 2;

#[derive(Debug, thiserror::Error)]
pub enum EngineError {
    #[error(transparent)]
    Probes(#[from] ProbeError),
    #[error(transparent)]
    Target(#[from] TargetError),
    #[error("process {0} is outside what the daemon watches")]
    OutOfScope(Pid),
    #[error(
        "{0} inspections are already running, which is the most allowed: try again when one has ended"
    )]
    Busy(usize),
    #[error("the daemon is explaining other jobs: try again shortly")]
    TooManyLooks,
    #[error("process {0} is not yours: ask its owner, or run this with sudo")]
    NotYours(Pid),
    #[error(
        "the job of process {0} is mostly another user's: add --for 20s to inspect your part of it"
    )]
    JobNotYours(Pid),
    #[error("cannot start sampling: {0:#}. `leakwatch doctor` says more")]
    Sampling(anyhow::Error),
}

pub type Deliver = Box<dyn FnOnce(Report) + Send>;

/// An observation of one process and its descendants that someone waits for.
pub struct Inspection {
    pub pid: Pid,
    pub terms: Terms,
    pub recording: Option<File>,
    /// Set this to get the report now.
    pub finish_early: Arc<AtomicBool>,
    /// Gets a report of what is known every few seconds.
    pub progress: Option<std::sync::mpsc::Sender<Report>>,
    pub deliver: Deliver,
}

/// For what is known of a job, without observing any longer.
pub struct Question {
    pub pid: Pid,
    pub viewer: Uid,
    pub since_unix: Option<Seconds>,
    pub min_growth: Option<u64>,
    pub deliver: Deliver,
}

/// `viewers` are those of the inspections that are running.
pub fn check_room(viewer: Uid, viewers: &[Uid]) -> Result<(), EngineError> {
    let (all, own) = (
        viewers.len(),
        viewers.iter().filter(|other| **other == viewer).count(),
    );
    match viewer {
        ROOT if all >= MAX_INSPECTIONS => Err(EngineError::Busy(all)),
        ROOT => Ok(()),
        _ if own >= MAX_INSPECTIONS_PER_USER => Err(EngineError::Busy(own)),
        _ if all >= MAX_INSPECTIONS - RESERVED_FOR_ROOT => Err(EngineError::Busy(all)),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_user_takes_all_places_and_root_keeps_some() {
        assert!(check_room(7, &[7]).is_ok() && check_room(7, &[7, 7]).is_err());
        let six = [1, 1, 2, 2, 3, 3];
        assert!(check_room(7, &six).is_err() && check_room(ROOT, &six).is_ok());
        assert!(check_room(ROOT, &[ROOT; 8]).is_err());
    }
}
