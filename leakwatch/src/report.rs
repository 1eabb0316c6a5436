//! The one `Report`. Every output is a view of it, and its JSON form is a public interface.

use serde::{Deserialize, Serialize};

use crate::observation::{LimitKind, Pid, Seconds};

pub const SCHEMA_VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub schema_version: u32,
    pub pid: Pid,
    pub name: String,
    pub job_id: String,
    pub observed_seconds: Seconds,
    pub verdict: Verdict,
    pub reason: Reason,
    /// The reason as a sentence.
    pub explanation: String,
    pub memory_bytes: Option<u64>,
    pub growth_bytes_per_second: Option<i64>,
    pub unexplained_bytes_per_second: Option<i64>,
    pub cycle: Option<Cycle>,
    pub limit: Option<Limit>,
    pub ended: Option<Ending>,
    pub timeline: Vec<TimelinePoint>,
    pub processes: Vec<ProcessGrowth>,
    pub findings: Vec<Finding>,
    pub holders: Vec<Holder>,
    pub gpu: Option<Gpu>,
    pub overhead: Option<Overhead>,
    pub gaps: Vec<Gap>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Growing,
    Steady,
    Undecided,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    Rising,
    Flat,
    Shrinking,
    LevelledOff,
    SteppedUp,
    ReleasedEachCycle,
    PageCache,
    OnlyReserved,
    TooShort,
    BelowMinimum,
    RecentStep,
    Slowing,
    WithinEarlierPeak,
}

impl Reason {
    pub fn verdict(self) -> Verdict {
        use Reason::*;
        match self {
            Rising => Verdict::Growing,
            Flat | Shrinking | LevelledOff | SteppedUp | ReleasedEachCycle | PageCache | OnlyReserved => {
                Verdict::Steady
            }
            TooShort | BelowMinimum | RecentStep | Slowing | WithinEarlierPeak => Verdict::Undecided,
        }
    }
}

/// Growth that comes in steps: `bytes` every `seconds`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cycle {
    pub bytes: u64,
    pub seconds: Seconds,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limit {
    pub kind: LimitKind,
    pub bytes: u64,
    pub seconds_left: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub unix_seconds: Seconds,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub oom_killed: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TimelinePoint {
    pub unix_seconds: Seconds,
    pub bytes: MemoryByType,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MemoryByType {
    pub anonymous: u64,
    pub shared: u64,
    pub swap: u64,
    pub file: u64,
}

impl MemoryByType {
    /// Without page cache, which the kernel can take back.
    pub fn held(&self) -> u64 {
        self.anonymous + self.shared + self.swap
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessGrowth {
    pub pid: Pid,
    pub name: String,
    /// `None` for the root. Processes of one parent and name are like workers.
    pub parent: Option<Pid>,
    pub growth_bytes_per_second: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Heap,
    PythonObjects,
    Mmap,
    Fragmentation,
    CopyOnWrite,
    SharedMemory,
    Threads,
    Processes,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Evidence {
    Malloc,
    FirstTouch,
    Mapping,
    Counters,
}

/// What a heap block is for, by the native code that asked for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    AutogradGraph,
    TensorStorage,
    TensorObjects,
    Numpy,
    Onednn,
    Interpreter,
    CExtension,
    Native,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    pub kind: Kind,
    pub pids: Vec<Pid>,
    pub bytes: u64,
    pub bytes_per_second: u64,
    pub blocks_per_second: Option<f64>,
    pub samples: u64,
    pub evidence: Evidence,
    pub site: Option<Site>,
    /// The text of the site's line.
    pub source: Option<String>,
    /// What the memory is, in a few words.
    pub title: String,
    pub origin: Option<Origin>,
    pub block_bytes: Option<u64>,
    pub pinned_by: Option<Site>,
    pub heap: Option<HeapUse>,
    pub shared: Option<SharedUse>,
    pub started_per_second: Option<f64>,
    pub stacks: Vec<Stack>,
    pub advice: String,
}

/// The part of a fragmenting heap that was walked.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct HeapUse {
    pub live_bytes: u64,
    pub resident_bytes: u64,
    pub live_bytes_per_second: i64,
    pub resident_bytes_per_second: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SharedUse {
    pub creator: Option<Site>,
    pub creator_pids: Vec<Pid>,
    pub holder_pids: Vec<Pid>,
    pub segments: u64,
    pub descriptors: u64,
    /// Segments that no process of the job maps or has open, and the paths of a few.
    pub orphaned: u64,
    pub orphaned_paths: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Site {
    pub file: Option<String>,
    pub line: Option<u32>,
    pub function: Option<String>,
}

impl std::fmt::Display for Site {
    /// `file:line`, or the function where there is no debug info.
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(out, "{file}:{line}"),
            (file, _) => out.write_str(file.as_ref().or(self.function.as_ref()).map_or("unknown", String::as_str)),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stack {
    pub bytes: u64,
    pub blocks: Option<u64>,
    /// The outermost frames are missing.
    pub truncated: bool,
    /// The innermost code has no unwind tables: its caller was found by search, and may be wrong.
    pub searched: bool,
    pub frames: Vec<Frame>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Language {
    #[default]
    Native,
    Python,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    pub language: Language,
    pub function: Option<String>,
    pub module: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The address within `module`.
    pub offset: Option<u64>,
    /// Whether this is the user's own code, not a library's.
    pub user_code: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Holder {
    pub pid: Pid,
    pub path: String,
    #[serde(rename = "type")]
    pub container: String,
    pub items: u64,
    pub items_per_second: f64,
    pub item_type: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gpu {
    pub verdict: Verdict,
    pub growth_bytes_per_second: Option<i64>,
    pub findings: Vec<Finding>,
}

/// The job's slowdown as the governor reckons it from counted events and their timed costs.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Overhead {
    pub estimated_ratio: f64,
    pub budget_ratio: f64,
    pub windows: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    pub code: String,
    pub message: String,
}

impl Gap {
    pub fn new(code: &str, message: impl Into<String>) -> Self {
        Self { code: code.to_owned(), message: message.into() }
    }
}

/// The name that an enum of the report has in JSON.
pub fn label(value: &impl Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|name| name.as_str().map(str::to_owned)).unwrap_or_default()
}
