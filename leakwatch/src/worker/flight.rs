//! A flight recorder's worker: unwinds the few stacks of a job that nobody investigates, and names those of its peak.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::path::PathBuf;

use anyhow::{Result, bail};
use leakwatch_common::{MIN_RECORDED_BYTES, StackCapture};

use super::naming::Naming;
use super::own_code::OwnCode;
use super::protocol::{Orders, Reply, Request, Status};
use super::sampled::SampledSet;
use crate::analysis::blame::peak;
use crate::analysis::evidence::names::NameLedger;
use crate::analysis::evidence::usage::Usage;
use crate::health::{self, Health};
use crate::observation::{Fact, Joiner, Measurement, Pid, Seconds, StackId, Uid};
use crate::probes::events;
use crate::report::Finding;
use crate::report::Recorded;
use crate::{clock, framing};

/// A few MiB. A job runs for weeks, and must not have used up the table by the time of its spike.
const MAX_STACKS: usize = 5000;
/// A process's mappings are read again this long after it has loaded something, or a share of its time here.
const REFRESH: (Seconds, f64) = (0.5, 0.1);

pub fn serve(
    viewer: Uid,
    own_code: Vec<PathBuf>,
    mut requests: impl Read,
    mut replies: impl Write,
) -> Result<()> {
    let mut recorder = Recorder {
        viewer,
        usage: Usage::default(),
        unopened: BTreeMap::new(),
        read: BTreeMap::new(),
        sampled: SampledSet::default(),
        naming: Naming::new(OwnCode::declaring(own_code)),
        names: NameLedger::default(),
        capture: Box::new(bytemuck::Zeroable::zeroed()),
        orders: super::orders::Orders::default(),
    };
    loop {
        let reply = match framing::read(&mut requests)? {
            Request::Record(crate::observation::Record {
                time,
                fact: Fact::Measured(measurement),
            }) => recorder.measure(time, &measurement),
            Request::Activity(bytes) => recorder.sample(&bytes),
            Request::Report { .. } => {
                Some(Reply::Peak(serde_json::to_vec(&recorder.report())?.into()))
            }
            _ => bail!("the engine took it for another worker"),
        };
        if let Some(reply) = reply {
            replies.write_all(&framing::encode(&reply)?)?;
        }
    }
}

struct Recorder {
    viewer: Uid,
    usage: Usage,
    /// Processes that are too small to have stacks.
    unopened: BTreeMap<Pid, Joiner>,
    /// When each process was opened, and when its mappings were last read.
    read: BTreeMap<Pid, (Seconds, Seconds)>,
    sampled: SampledSet,
    naming: Naming,
    names: NameLedger,
    capture: Box<StackCapture>,
    orders: super::orders::Orders,
}

impl Recorder {
    fn measure(&mut self, time: Seconds, measurement: &Measurement) -> Option<Reply> {
        self.usage.apply(time, measurement);
        match measurement {
            Measurement::Join(Joiner { pid, .. }) | Measurement::Leave { pid, .. } => {
                self.unopened.remove(pid);
                self.read.remove(pid);
                self.sampled.by_pid.remove(pid);
                self.naming.forget(*pid);
            }
            Measurement::Total | Measurement::Gpus(_) => return self.orders(),
            _ => {}
        }
        let Measurement::Join(joiner) = measurement else {
            return None;
        };
        self.unopened.insert(joiner.pid, joiner.clone());
        // A fork can be gone within a second, and is named by way of its parent.
        (joiner.is_fork && self.read.contains_key(&joiner.parent) && self.open(joiner.pid))
            .then(|| self.orders())?
    }

    /// Returns whether that is news.
    fn open(&mut self, pid: Pid) -> bool {
        let is_open = self
            .unopened
            .remove(&pid)
            .is_some_and(|joiner| self.sampled.join(&joiner, self.viewer));
        if is_open {
            self.read.insert(pid, (clock::now(), clock::now()));
        }
        is_open
    }

    fn sample(&mut self, bytes: &[u8]) -> Option<Reply> {
        let is_new = self.open(events::envelope(bytes)?.pid);
        let (time, measurement) =
            self.naming
                .flight(bytes, &mut self.capture, &mut self.sampled)?;
        self.usage.apply(time, &measurement);
        if self.naming.stack_count() > MAX_STACKS {
            self.make_room();
        }
        is_new.then(|| self.orders())?
    }

    fn orders(&mut self) -> Option<Reply> {
        let (now, members) = (clock::now(), &self.usage.accounting.members);
        let counters: Vec<_> = members
            .iter()
            .map(|(pid, member)| (*pid, member.last))
            .collect();
        for (pid, counters) in &counters {
            if counters.anonymous + counters.shared >= MIN_RECORDED_BYTES
                || self.usage.gpu_users.contains(pid)
            {
                self.open(*pid);
            }
            if let Some(((opened, read), own)) =
                self.read.get_mut(pid).zip(self.sampled.by_pid.get_mut(pid))
                && now - *read > REFRESH.0.max((now - *opened) * REFRESH.1).min(60.0)
                && own.note_page_cache(counters.file)
            {
                *read = now;
            }
        }
        let sampling = self.sampled.changed_sampling(0, 0);
        self.naming.follow(
            &self.sampled,
            counters
                .iter()
                .map(|(pid, counters)| (*pid, counters.anonymous)),
        );
        let out_of_memory_probes = self
            .orders
            .for_out_of_memory(&self.usage.gpu_users, &self.sampled);
        (!sampling.is_empty() || !out_of_memory_probes.is_empty()).then(|| {
            let orders = Orders {
                sampling,
                out_of_memory_probes,
                ..Orders::default()
            };
            Reply::Status(Box::new(Status {
                orders,
                health: Health::take(),
                ..Status::default()
            }))
        })
    }

    /// Names all the stacks that are still needed, and gives back the memory that naming takes.
    fn make_room(&mut self) {
        let wanted: BTreeSet<StackId> = self
            .usage
            .stacks_to_name()
            .chain(self.usage.peaks.live_stacks())
            .collect();
        for fact in self.naming.name_stacks(&wanted, &self.names.stacks) {
            self.names.file(fact);
        }
        self.names.keep_only(&wanted);
        self.naming.clear();
        health::release_freed_memory();
    }

    fn report(&mut self) -> Recorded {
        self.make_room();
        let draft = peak::named(&self.usage, &self.names, clock::unix_offset());
        let lines = draft
            .peak
            .iter()
            .flat_map(|peak| &peak.findings)
            .filter_map(Finding::line);
        let of_error = draft.out_of_memory.as_ref().and_then(|error| error.line());
        for fact in self
            .naming
            .read_sources(lines.chain(of_error), &self.sampled)
        {
            self.names.file(fact);
        }
        peak::named(&self.usage, &self.names, clock::unix_offset())
    }
}
