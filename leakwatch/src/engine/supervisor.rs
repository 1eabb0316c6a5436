//! The engine's side of one investigation: what its worker has been asked, and whether it still answers.

use std::fs::File;
use std::path::PathBuf;

use rustix::event::PollFd;
use serde_bytes::ByteBuf;

use super::link::Link;
use crate::clock;
use crate::observation::{Fact, Joiner, Pid, Record, Seconds, Setup, Uid};
use crate::probes::events;
use crate::report::Report;
use crate::worker::protocol::{Orders, Preparation, Reply, Request, Standing, Tick};

/// Ten times what naming the stacks of a large PyTorch job takes on a busy host.
const PATIENCE: Seconds = 30.0;
const SLOW: Seconds = 2.0;
/// A scan stops by itself after 30 s.
const LONGEST_SCAN: Seconds = 35.0;
const TICK_INTERVAL: Seconds = 0.02;
/// Behind by the first, a worker gets events without their stacks, as the kernel's own ring would
/// give them; by the second, no events; and by the third it is given up.
const MAX_BACKLOG: [usize; 3] = [28 << 20, 36 << 20, 64 << 20];

/// What an investigation is asked to do.
#[derive(Clone)]
pub struct Terms {
    /// Who will read the report.
    pub viewer: Uid,
    pub budget: f64,
    pub min_growth: u64,
    pub seconds: Option<Seconds>,
    pub is_awaited: bool,
    /// The root has not run yet.
    pub is_from_start: bool,
    /// What it gains in this time at first is no growth.
    pub warm_up: Seconds,
    pub own_code: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Preparing,
    Running,
    /// It is to have a last look once its window has closed.
    Stopping,
    LastLook,
    /// It will be asked for its last report once the rings have been drained again.
    LookedLast,
    Reporting,
    Over,
}

pub enum News {
    Prepared,
    Orders(Box<Orders>),
    Report(Box<Report>),
    Failed(String),
}

#[derive(Clone, Copy, Default)]
pub struct Losses {
    pub events: u64,
    pub stacks: u64,
}

pub struct Supervisor {
    pub terms: Terms,
    pub phase: Phase,
    /// When it was started, and then when its observation began.
    pub began: Seconds,
    pub standing: Standing,
    /// The kernel's counters at the start.
    pub losses_before: leakwatch_common::Counters,
    /// Of what the worker was too far behind to be sent.
    pub dropped: Losses,
    /// Those whose program changed while the worker was opening the old one.
    pub execs_while_preparing: Vec<Pid>,
    /// It has been told that the host has no malloc probes.
    pub knows_of_refusal: bool,
    link: Option<Link>,
    /// When the scan that it runs now began.
    scanning_since: Option<Seconds>,
    was_offered_scan: bool,
    failure_to_start: Option<String>,
    is_tick_out: bool,
    is_report_out: bool,
    ticked: Seconds,
    /// Of the time that the engine ran, so that a daemon that was itself stopped blames no worker.
    unanswered_for: Seconds,
    polled: Seconds,
}

impl Supervisor {
    pub fn start(
        terms: Terms,
        members: Vec<Joiner>,
        recording: Option<File>,
        watchpoint_program: Option<Result<u32, String>>,
        losses_before: leakwatch_common::Counters,
    ) -> Self {
        let (viewer, own_code, is_recorded) =
            (terms.viewer, terms.own_code.clone(), recording.is_some());
        let link = Link::start(recording);
        let mut supervisor = Self {
            terms,
            phase: Phase::Preparing,
            began: clock::now(),
            standing: Standing::default(),
            losses_before,
            dropped: Losses::default(),
            execs_while_preparing: Vec::new(),
            failure_to_start: link
                .as_ref()
                .err()
                .map(|error| format!("it could not be started: {error}")),
            link: link.ok(),
            knows_of_refusal: false,
            scanning_since: None,
            was_offered_scan: false,
            is_tick_out: true,
            is_report_out: false,
            ticked: 0.0,
            unanswered_for: 0.0,
            polled: clock::now(),
        };
        supervisor.send(&Request::Prepare(Preparation {
            viewer,
            members,
            own_code,
            is_recorded,
            watchpoint_program,
            warm_up: supervisor.terms.warm_up,
        }));
        supervisor
    }

    fn send(&mut self, request: &Request) {
        if let Some(link) = &mut self.link {
            link.send(request);
        }
    }

    pub fn flush(&mut self) {
        if let Some(link) = &mut self.link {
            link.flush();
        }
    }

    pub fn poll_fd(&self) -> Option<PollFd<'_>> {
        self.link.as_ref().map(Link::poll_fd)
    }

    pub fn worker_pid(&self) -> Option<Pid> {
        self.link.as_ref().map(|link| link.pid)
    }

    pub fn is_observing(&self) -> bool {
        Phase::Preparing < self.phase && self.phase < Phase::Reporting
    }

    pub fn is_past_deadline(&self, now: Seconds) -> bool {
        self.phase > Phase::Preparing
            && self
                .terms
                .seconds
                .is_some_and(|seconds| now >= self.began + seconds)
    }

    pub fn begin(&mut self, setup: Setup) {
        self.began = setup.time;
        self.phase = Phase::Running;
        self.send(&Request::Begin(setup));
    }

    pub fn record(&mut self, time: Seconds, fact: Fact) {
        if self.is_observing() {
            self.send(&Request::Record(Record { time, fact }));
        }
    }

    pub fn route(&mut self, activity: &[u8]) {
        let Some(link) = self
            .link
            .as_mut()
            .filter(|_| Phase::Preparing < self.phase && self.phase < Phase::Reporting)
        else {
            return;
        };
        let bytes = match link.backlog() {
            backlog if backlog < MAX_BACKLOG[0] => activity,
            backlog if backlog < MAX_BACKLOG[1] => events::bare(activity),
            _ => return self.dropped.events += 1,
        };
        self.dropped.stacks += u64::from(bytes.len() < activity.len());
        link.send(&Request::Activity(ByteBuf::from(bytes)));
    }

    /// Nobody waits for a worker that may be stuck.
    pub fn is_slow(&self) -> bool {
        self.unanswered_for > SLOW
    }

    /// From the offer until the scan ends, or is overdue.
    pub fn holds_scan_turn(&self) -> bool {
        let is_starting = self.was_offered_scan && self.is_tick_out && !self.is_slow();
        is_starting
            || self
                .scanning_since
                .is_some_and(|since| clock::now() - since < LONGEST_SCAN)
    }

    pub fn is_tick_due(&self, now: Seconds) -> bool {
        !self.is_tick_out
            && (self.phase == Phase::Stopping
                || (self.phase == Phase::Running && now - self.ticked >= TICK_INTERVAL))
    }

    pub fn tick(&mut self, tick: Tick) {
        if tick.is_last {
            self.phase = Phase::LastLook;
        }
        self.was_offered_scan = tick.may_scan;
        self.is_tick_out = true;
        self.ticked = clock::now();
        self.send(&Request::Tick(tick));
    }

    pub fn stop(&mut self) {
        if self.phase == Phase::Running {
            self.phase = Phase::Stopping;
        }
    }

    /// Returns whether one will come.
    pub fn ask_for_report(&mut self) -> bool {
        if self.phase == Phase::Running && !std::mem::replace(&mut self.is_report_out, true) {
            self.send(&Request::Report { is_last: false });
        }
        self.is_report_out
    }

    pub fn is_report_out(&self) -> bool {
        self.is_report_out
    }

    pub fn ask_for_last_report(&mut self) {
        self.phase = Phase::Reporting;
        self.send(&Request::Report { is_last: true });
    }

    /// Ends the worker.
    pub fn give_up(&mut self, cause: String) -> News {
        if self.phase == Phase::Preparing {
            self.began = clock::now();
        }
        self.end();
        News::Failed(cause)
    }

    fn end(&mut self) {
        self.phase = Phase::Over;
        self.standing = Standing {
            seconds_to_repay: self.standing.seconds_to_repay,
            ..Standing::default()
        };
        self.is_report_out = false;
        self.link = None;
    }

    pub fn poll(&mut self) -> Vec<News> {
        if let Some(cause) = self.failure_to_start.take() {
            return vec![self.give_up(cause)];
        }
        let Some(link) = &mut self.link else {
            return Vec::new();
        };
        let (replies, is_swamped) = (link.receive(), link.backlog() > MAX_BACKLOG[2]);
        let ran_for = (clock::now() - std::mem::replace(&mut self.polled, clock::now())).min(1.0);
        let is_asked = self.is_tick_out || self.is_report_out || self.phase == Phase::Reporting;
        self.unanswered_for = if is_asked && replies.is_empty() {
            self.unanswered_for + ran_for
        } else {
            0.0
        };
        let mut news = Vec::new();
        for reply in replies {
            if self.phase != Phase::Over {
                self.hear(reply, &mut news);
            }
        }
        if self.phase != Phase::Over && (self.unanswered_for > PATIENCE || is_swamped) {
            news.push(
                self.give_up("it stopped answering, as when a file of the job is damaged or lies on a mount that hangs".into()),
            );
        }
        news
    }

    fn hear(&mut self, reply: Reply, news: &mut Vec<News>) {
        match reply {
            Reply::Status(status) => {
                status.health.add_to_ours();
                self.standing = status.standing;
                self.scanning_since = self
                    .standing
                    .is_scanning
                    .then(|| self.scanning_since.unwrap_or(clock::now()));
                self.is_tick_out = false;
                match self.phase {
                    Phase::Preparing => news.push(News::Prepared),
                    Phase::LastLook => self.phase = Phase::LookedLast,
                    _ => {}
                }
                news.push(News::Orders(Box::new(status.orders)));
            }
            Reply::Report { json, is_last } => match serde_json::from_slice(&json) {
                Ok(report) => {
                    self.is_report_out = false;
                    news.push(News::Report(report));
                    if is_last {
                        self.end();
                    }
                }
                Err(error) => {
                    news.push(self.give_up(format!("its report makes no sense: {error}")))
                }
            },
            Reply::Holdings(_) | Reply::Peak(_) => {}
            Reply::Failed(cause) => news.push(self.give_up(cause)),
        }
    }
}
