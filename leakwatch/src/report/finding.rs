//! A share of the growth, with its kind, its line and its stacks.

use serde::{Deserialize, Serialize};

use crate::observation::{Frame, Pid};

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
    Pinned,
    Unknown,
    Tensors,
    Cache,
    Driver,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Evidence {
    Malloc,
    FirstTouch,
    Mapping,
    GpuAllocator,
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
    /// False if only first touch speaks for the site, which may then have made a temporary.
    #[serde(default)]
    pub confirmed: Option<bool>,
    /// The library's Python function that allocates on the site's behalf.
    #[serde(default)]
    pub library_function: Option<String>,
    /// The module of a PyTorch model that allocates, with a `*` where several do alike.
    #[serde(default)]
    pub module_path: Option<String>,
    /// The text of the site's line.
    pub source: Option<String>,
    /// What the memory is, in a few words.
    pub title: String,
    pub origin: Option<Origin>,
    /// The autograd node, such as `MulBackward0`, if most of the bytes were allocated by one in a backward pass.
    #[serde(default)]
    pub backward_node: Option<String>,
    pub block_bytes: Option<u64>,
    pub pinned_by: Option<Site>,
    pub heap: Option<HeapUse>,
    pub shared: Option<SharedUse>,
    pub started_per_second: Option<f64>,
    pub stacks: Vec<Stack>,
    pub advice: String,
}

impl Finding {
    /// With a process whose source it is.
    pub fn line(&self) -> Option<(&Site, Pid)> {
        self.site.as_ref().zip(self.pids.first().copied())
    }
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
    /// The number of the notebook's cell that `file` stands for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cell: Option<u32>,
}

impl Site {
    pub fn is_at(&self, frame: &Frame) -> bool {
        (&self.file, self.line, &self.function) == (&frame.file, frame.line, &frame.function)
    }
}

impl std::fmt::Display for Site {
    /// `file:line`, or the function where there is no debug info.
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (&self.file, self.line) {
            (_, Some(line)) if let Some(cell) = self.cell => write!(out, "In[{cell}]:{line}"),
            (Some(file), Some(line)) => write!(out, "{file}:{line}"),
            (file, _) => out.write_str(
                file.as_ref()
                    .or(self.function.as_ref())
                    .map_or("unknown", String::as_str),
            ),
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
