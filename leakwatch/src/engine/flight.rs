//! The engine's side of a job's flight recorder: a worker that is sent its levels and stacks, and names its peak.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::event::PollFd;
use serde_bytes::ByteBuf;

use super::link::Link;
use crate::analysis::policy::governor::Pacer;
use crate::clock;
use crate::observation::{Fact, Measurement, Record, Seconds, Uid};
use crate::probes::events;
use crate::report::Recorded;
use crate::worker::protocol::{Orders, Reply, Request};

/// Each is a process of a few MiB, and some tens while it names a peak of PyTorch's. The largest jobs get them.
pub const MAX_RECORDERS: usize = 16;
/// Ten times what naming the stacks of a large PyTorch job takes on a busy host.
const PATIENCE: Seconds = 30.0;
/// Behind by the first, it gets levels without their stacks, and by the second it is given up.
const MAX_BACKLOG: [usize; 2] = [8 << 20, 12 << 20];
/// While nobody waits, peaks are named with this share of a CPU, and at most this often.
const NAMING: (f64, Seconds) = (0.005, 10.0);

/// For recorders that were behind.
pub static STACKS_DROPPED: AtomicU64 = AtomicU64::new(0);

pub enum News {
    Orders(Box<Orders>),
    Peak(Box<Recorded>),
    Failed(String),
}

pub struct FlightRecorder {
    pub viewer: Uid,
    link: Link,
    asked_at: Option<Seconds>,
    /// The job's peak and its count of out-of-memory errors when it was last asked.
    asked_for: (u64, u64),
    namings: Pacer,
}

impl FlightRecorder {
    pub fn start(viewer: Uid, own_code: Vec<PathBuf>) -> std::io::Result<Self> {
        let mut link = Link::start(None)?;
        link.send(&Request::RecordFlight { viewer, own_code });
        Ok(Self {
            viewer,
            link,
            asked_at: None,
            asked_for: (0, 0),
            namings: Pacer::default(),
        })
    }

    pub fn pid(&self) -> crate::observation::Pid {
        self.link.pid
    }

    pub fn poll_fd(&self) -> PollFd<'_> {
        self.link.poll_fd()
    }

    pub fn note(&mut self, time: Seconds, measurement: Measurement) {
        self.link.send(&Request::Record(Record {
            time,
            fact: Fact::Measured(measurement),
        }));
    }

    pub fn route(&mut self, record: &[u8]) {
        let bytes = if self.link.backlog() < MAX_BACKLOG[0] {
            record
        } else {
            STACKS_DROPPED.fetch_add(
                (events::bare(record).len() < record.len()).into(),
                Ordering::Relaxed,
            );
            events::bare(record)
        };
        self.link.send(&Request::Activity(ByteBuf::from(bytes)));
    }

    pub fn is_rested(&self) -> bool {
        self.namings.is_due(clock::now())
    }

    /// Asks for the names unless it has given those of this state, and returns whether any are to come.
    pub fn ask(&mut self, state: (u64, u64)) -> bool {
        if self.asked_at.is_none() && std::mem::replace(&mut self.asked_for, state) != state {
            self.asked_at = Some(clock::now());
            self.link.send(&Request::Report { is_last: false });
            self.link.flush();
        }
        self.is_asked()
    }

    pub fn is_asked(&self) -> bool {
        self.asked_at.is_some()
    }

    pub fn poll(&mut self) -> Vec<News> {
        self.link.flush();
        let mut news = Vec::new();
        for reply in self.link.receive() {
            match reply {
                Reply::Status(status) => {
                    status.health.add_to_ours();
                    news.push(News::Orders(Box::new(status.orders)));
                }
                Reply::Peak(json) => {
                    self.namings.done(
                        self.asked_at.take().unwrap_or(0.0),
                        clock::now(),
                        NAMING.0,
                        NAMING.1,
                    );
                    news.push(
                        serde_json::from_slice(&json)
                            .map_or_else(|error| News::Failed(error.to_string()), News::Peak),
                    );
                }
                Reply::Failed(cause) => news.push(News::Failed(cause)),
                _ => {}
            }
        }
        if self.link.backlog() > MAX_BACKLOG[1]
            || self
                .asked_at
                .is_some_and(|asked| clock::now() - asked > PATIENCE)
        {
            news.push(News::Failed("it stopped answering".into()));
        }
        news
    }
}
