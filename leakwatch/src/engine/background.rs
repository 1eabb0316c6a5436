//! A read of a job that the engine does not wait for. It may never end: a job whose page fault
//! waits for a dead mount holds the lock that /proc's memory files need.

use std::thread::JoinHandle;

use crate::clock;
use crate::observation::Seconds;

/// Several times what the rollup of a process of 100 GiB takes.
const HUNG_AFTER: Seconds = 5.0;

pub struct Background<T> {
    running: Option<(Seconds, JoinHandle<T>)>,
}

impl<T> Default for Background<T> {
    fn default() -> Self {
        Self { running: None }
    }
}

impl<T: Send + 'static> Background<T> {
    /// One at a time, so a job can keep only one thread stuck.
    pub fn start(&mut self, read: impl FnOnce() -> T + Send + 'static) {
        if self.running.is_none() {
            let thread = std::thread::Builder::new().name("read".into()).spawn(read);
            self.running = thread.ok().map(|thread| (clock::now(), thread));
        }
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn is_finished(&self) -> bool {
        self.running
            .as_ref()
            .is_some_and(|(_, thread)| thread.is_finished())
    }

    pub fn hangs(&self, now: Seconds) -> bool {
        self.running
            .as_ref()
            .is_some_and(|(started, _)| now - started > HUNG_AFTER)
            && !self.is_finished()
    }

    /// The result, once. A panic has been printed, and gives none.
    pub fn take(&mut self) -> Option<T> {
        self.running
            .take_if(|(_, thread)| thread.is_finished())?
            .1
            .join()
            .ok()
    }
}
