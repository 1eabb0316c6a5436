//! What could not be seen, and why.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// docs/reports.md lists these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GapCode {
    ProbeFailed,
    EventsLost,
    StacksLost,
    ProcessesLost,
    NoWindows,
    KeeperNotSeen,
    MallocNotTraced,
    AllocatorNotTraced,
    HeapNotWalked,
    OlderMemoryReleased,
    UnknownInterpreter,
    HoldersNotCompared,
    HoldersCapped,
    SwappedObjects,
    NoWatchpoints,
    StoreNotSeen,
    NvmlUnavailable,
    GpuLost,
    GpuMemoryUnavailable,
    GpuNotTraced,
    GpuTracedInPart,
    PinnedNotCounted,
    TargetExited,
    ProcessOomKilled,
    OtherUsers,
    RollupsIncomplete,
    BinaryUnreadable,
    LimitUnreadable,
    StartUpLeftOut,
    ReadHangs,
    InvestigationFailed,
    RecordingCutOff,
    NotSampled,
    EarlierFindings,
    HistoryTooShort,
    SampledInPart,
    EndNotSeen,
    ObjectsSampled,
    UnknownTensorLayout,
    ProcessesNotRead,
    ChangedWhileRead,
    PeakNotExplained,
    NoBpf,
    NoPerfEvents,
    MemoryUnreadable,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Gap {
    pub code: GapCode,
    pub message: String,
}

impl Gap {
    pub fn new(code: GapCode, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
        }
    }
}

/// The first few distinct items, for a message.
pub fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    let distinct: BTreeSet<_> = items.into_iter().map(|item| item.to_string()).collect();
    distinct.into_iter().take(8).collect::<Vec<_>>().join(", ")
}
