//! What the engine and a worker say to each other. Both are the same binary.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::health::Health;
use crate::observation::{FileId, Joiner, Pid, Record, Seconds, Setup, Space, Uid, WindowPlan};
use crate::probes::ProbeOrder;
use crate::report::Holdings;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Opening binaries takes a while, and must not count as time observed. Answered by [`Reply::Status`].
    Prepare(Preparation),
    Begin(Setup),
    Record(Record),
    /// As the kernel sent it.
    Activity(serde_bytes::ByteBuf),
    /// Answered by [`Reply::Status`].
    Tick(Tick),
    /// Answered by [`Reply::Report`]. After the last, the worker exits.
    Report {
        is_last: bool,
    },
    /// In place of all the others. Answered by [`Reply::Holdings`].
    Look(LookRequest),
    /// In place of `Prepare` and `Begin`. Records and activity follow, and `Report` is answered by [`Reply::Peak`].
    RecordFlight {
        viewer: Uid,
        own_code: Vec<PathBuf>,
    },
}

#[derive(Serialize, Deserialize)]
pub struct LookRequest {
    pub viewer: Uid,
    /// The root first, and parents before their children.
    pub members: Vec<Joiner>,
    pub own_code: Vec<PathBuf>,
    /// NVML's figures.
    pub gpu_bytes: BTreeMap<Pid, u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Preparation {
    /// Who will read the report: other users' processes are measured, but not sampled.
    pub viewer: Uid,
    /// Parents come before their children.
    pub members: Vec<Joiner>,
    pub own_code: Vec<PathBuf>,
    pub is_recorded: bool,
    pub warm_up: Seconds,
    /// Its id, or why there is none. `None` if the engine has no BPF at all, and the worker samples by itself.
    pub watchpoint_program: Option<Result<u32, String>>,
}

/// What the host has room for now.
#[derive(Default, Serialize, Deserialize)]
pub struct Tick {
    /// All events until then have been sent.
    pub heard_until: Seconds,
    /// No probes are being attached or detached.
    pub may_walk: bool,
    pub may_scan: bool,
    /// If a window may open: how long its traps stay after it is told to close.
    pub window_tail: Option<Seconds>,
    /// If GPU probes can be had: the job's processes that have them.
    pub gpu_probed: Option<Vec<Pid>>,
    pub is_last: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Status(Box<Status>),
    /// As JSON.
    Report {
        json: serde_bytes::ByteBuf,
        is_last: bool,
    },
    Holdings(Box<Holdings>),
    /// As JSON.
    Peak(serde_bytes::ByteBuf),
    Failed(String),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Status {
    pub orders: Orders,
    pub standing: Standing,
    pub health: Health,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Orders {
    /// Each is the bytes of a [`leakwatch_common::Sampling`] that has changed.
    pub sampling: Vec<(Pid, Vec<u8>)>,
    /// Where only the worker hears of mappings: the shared files that each process has mapped.
    pub shared_files: Vec<(Pid, FileId)>,
    pub forget_blocks: Vec<(Pid, Option<Space>, u64)>,
    pub window: Option<(Pid, ProbeOrder, WindowPlan)>,
    pub gpu_probes: Vec<(Pid, Vec<ProbeOrder>)>,
    pub out_of_memory_probes: Vec<(Pid, ProbeOrder)>,
    /// The stall that each process's GPU probes may cause in all.
    pub gpu_allowances: Vec<(Pid, Seconds)>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Standing {
    /// A heap walk waits for a moment without a window.
    pub awaits_quiet: bool,
    pub wants_scan: bool,
    pub is_scanning: bool,
    pub overhead_ratio: f64,
    pub is_deep_in_debt: bool,
    pub seconds_to_repay: Seconds,
}
