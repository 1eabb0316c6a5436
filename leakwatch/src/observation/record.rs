//! The one stream in which all that is seen of a job reaches `analysis`.
//!
//! Recordings hold these types as they are, so a change to any of them needs a new
//! `recording::VERSION`, unless it adds a variant at the end of an enum.

use serde::{Deserialize, Serialize};

use super::*;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub time: Seconds,
    pub fact: Fact,
}

/// What an investigation begins with.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Setup {
    pub time: Seconds,
    /// Add this to a time to get a Unix time.
    pub unix_offset: Seconds,
    pub root: Pid,
    pub name: String,
    pub job_id: String,
    /// How long the root had run by then. `None` if it is watched from its first instruction.
    pub age: Option<Seconds>,
    /// `None` if it goes on until it is told to stop.
    pub seconds: Option<Seconds>,
    /// Someone waits for the report.
    pub is_awaited: bool,
    pub budget: f64,
    pub min_growth: u64,
    pub page_seed: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Fact {
    Measured(Measurement),
    Activity {
        pid: Pid,
        thread: ThreadId,
        what: Activity,
        stack: Option<StackId>,
    },
    /// Each frame is named once; stacks refer to frames by their order here.
    Frame(Frame),
    Stack {
        id: StackId,
        frames: Vec<u32>,
        truncated: bool,
        searched: bool,
    },
    /// The text of a line, and the number of its cell if it lies in a notebook.
    Source {
        file: String,
        line: u32,
        text: String,
        cell: Option<u32>,
    },
    /// A page was touched by an import.
    Importing {
        pid: Pid,
    },
    Software {
        pid: Pid,
        software: Software,
    },
    PageThreshold(u32),
    /// `heard_until` is the time up to which all events were known when the questions were chosen.
    Check {
        heard_until: Seconds,
        answers: Vec<Answers>,
    },
    /// `None` if the walk was given up.
    HeapWalk {
        pid: Pid,
        walk: Option<HeapWalk>,
    },
    Scan {
        pid: Pid,
        scan: Box<HeapScan>,
    },
    /// Of containers, by address. `None` if something else lies there now.
    Lengths {
        pid: Pid,
        lengths: Vec<(u64, Option<u64>)>,
    },
    Window(Box<WindowOutcome>),
    WindowRefused {
        pid: Pid,
        cause: String,
    },
    GpuProbes(GpuProbeReading),
    GpuProbesClosed,
    /// With no `pid`, only the driver's functions were left alone.
    GpuProbesRefused {
        pid: Option<Pid>,
        cause: String,
    },
    /// `length` is the word's value just before.
    WatchpointSet {
        pid: Pid,
        target: WatchTarget,
        length: u64,
    },
    /// Hits count only if the object `is_intact`: its address may have passed to another.
    WatchpointCleared {
        pid: Pid,
        word: u64,
        is_intact: bool,
    },
    /// Time that the job ran for and lost.
    Stall(Seconds),
    /// How much of the CPU time that it wanted the job has been getting.
    CpuShare(f64),
    Gap(Gap),
    /// Nothing more is observed. Only names follow.
    Stop,
    End,
    /// The module of a PyTorch model in which a named stack runs.
    ModulePath {
        stack: StackId,
        path: String,
    },
    /// The user is shown what is known so far.
    Shown,
    /// The most that a process's tensors have taken since its GPU probes were attached, and when.
    GpuHighest {
        pid: Pid,
        time: Seconds,
        allocated: u64,
    },
    /// How long the user says that the job's start-up lasts.
    WarmUp(Seconds),
    /// Comes first. Without it, the host is as x86-64 is.
    Host {
        page_bytes: u64,
        watchpoint_precedes_store: bool,
    },
    /// The value of a length that a watchpoint is on, where a hit tells only the value before.
    WatchedLength {
        pid: Pid,
        word: u64,
        length: u64,
    },
}

/// What is known of any watched job, investigated or not.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Measurement {
    /// Also after an exec.
    Join(Joiner),
    /// With no ending, the process has moved to another job.
    Leave {
        pid: Pid,
        ending: Option<Ending>,
    },
    /// Another process now stands for the job.
    Root {
        pid: Pid,
        name: String,
    },
    Role {
        pid: Pid,
        role: Role,
    },
    Counters {
        pid: Pid,
        counters: Counters,
    },
    /// With the counters of the same moment.
    Rollup {
        pid: Pid,
        counters: Counters,
        rollup: Rollup,
    },
    RoundAbandoned,
    RoundComplete,
    Segments(Vec<Segment>),
    /// The measurements so far make one reading.
    Total,
    Limits(Vec<Ceiling>),
    Gpus(Vec<GpuShare>),
    /// Those of the host. Each list replaces the last.
    Gaps(Vec<Gap>),
    /// Time for which a read could hold up the job's mmap calls.
    Blocked(Seconds),
    Level(super::Level),
    GpuFull(super::GpuFull),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Joiner {
    pub pid: Pid,
    pub start_ticks: u64,
    pub name: String,
    /// 0 if it is not watched.
    pub parent: Pid,
    pub is_fork: bool,
    pub owner: Uid,
    pub counters: Counters,
}

/// What a sampled process runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Software {
    pub malloc: Malloc,
    pub python: Python,
    /// libc10 or libcuda.
    pub has_gpu_library: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Python {
    #[default]
    Absent,
    /// It is mapped, but no running interpreter was found in it.
    Unread,
    Running,
}

/// What one check found in one process.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Answers {
    pub pid: Pid,
    pub pages: Vec<(u64, PageState, Option<Place>)>,
    pub blocks: Vec<(u64, BlockState)>,
}
