//! Looks at what jobs hold. Each has a worker, and they take turns: one can need a GiB.

use std::collections::VecDeque;

use rustix::event::PollFd;

use super::link::Link;
use super::processes::SetId;
use super::requests::EngineError;
use crate::clock;
use crate::observation::{ROOT, Seconds};
use crate::report::Holdings;
use crate::worker::protocol::{LookRequest, Reply, Request};

/// A worker stops reading after 40 s, and then sums up.
const PATIENCE: Seconds = 55.0;
/// So that whoever waits is answered before their client gives up, and no user keeps the others out.
const MAX_WAITING: usize = 4;
const MAX_WAITING_PER_USER: usize = 1;

pub type Outcome = Result<Holdings, String>;

/// One look that is under way.
pub struct Look {
    link: Link,
    deadline: Seconds,
}

impl Look {
    pub fn start(request: LookRequest) -> Result<Self, String> {
        let mut link =
            Link::start(None).map_err(|error| format!("it could not be started: {error}"))?;
        link.send(&Request::Look(request));
        Ok(Self {
            link,
            deadline: clock::now() + PATIENCE,
        })
    }

    pub fn poll_fd(&self) -> PollFd<'_> {
        self.link.poll_fd()
    }

    pub fn outcome(&mut self) -> Option<Outcome> {
        self.link.flush();
        match self.link.receive().into_iter().next() {
            Some(Reply::Holdings(holdings)) => Some(Ok(*holdings)),
            Some(Reply::Failed(cause)) => Some(Err(cause)),
            _ => (clock::now() > self.deadline).then(|| {
                Err(
                    "it stopped answering, as when a file of the job lies on a mount that hangs"
                        .into(),
                )
            }),
        }
    }
}

pub enum Asker {
    Person(Box<dyn FnOnce(Outcome) + Send>),
    /// The daemon, for a job that nears its limit.
    Job(SetId),
}

#[derive(Default)]
pub struct Looks {
    running: Option<(Look, Asker)>,
    waiting: VecDeque<(LookRequest, Asker)>,
}

impl Looks {
    pub fn add(&mut self, request: LookRequest, asker: Asker) -> Result<(), EngineError> {
        let own = self
            .waiting
            .iter()
            .filter(|(other, _)| other.viewer == request.viewer)
            .count();
        let most = if request.viewer == ROOT {
            MAX_WAITING
        } else {
            MAX_WAITING_PER_USER
        };
        if own >= most || (request.viewer != ROOT && self.waiting.len() >= MAX_WAITING) {
            return Err(EngineError::TooManyLooks);
        }
        self.waiting.push_back((request, asker));
        Ok(())
    }

    pub fn poll_fd(&self) -> Option<PollFd<'_>> {
        Some(self.running.as_ref()?.0.poll_fd())
    }

    /// Answers people, and returns the outcome of a look that the daemon took.
    pub fn attend(&mut self) -> Option<(SetId, Outcome)> {
        let (outcome, asker) = match &mut self.running {
            Some((look, _)) => (look.outcome()?, self.running.take()?.1),
            None => {
                let (request, asker) = self.waiting.pop_front()?;
                match Look::start(request) {
                    Ok(look) => {
                        self.running = Some((look, asker));
                        return None;
                    }
                    Err(cause) => (Err(cause), asker),
                }
            }
        };
        match asker {
            Asker::Person(deliver) => {
                deliver(outcome);
                None
            }
            Asker::Job(id) => Some((id, outcome)),
        }
    }
}
