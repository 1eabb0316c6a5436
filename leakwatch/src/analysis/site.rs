//! Which frame of a stack is the one to show the user.

use rustc_hash::FxHashMap;
use std::sync::Arc;

use crate::observation::{Frame, Language, StackId};
use crate::report::Site;

pub const ALLOCATOR_MODULES: [&str; 4] = ["libjemalloc", "libtcmalloc", "libmimalloc", "ld-musl"];
pub const RUNTIME_MODULES: [&str; 8] = [
    "libc.so",
    "libc-2",
    "ld-",
    "libstdc++",
    "libc++",
    "libpthread",
    "libcuda.so",
    "libcudart",
];
const ALLOCATOR_FUNCTIONS: [&str; 10] = [
    "malloc",
    "malloc_impl",
    "default_malloc",
    "calloc",
    "realloc",
    "memalign",
    "aligned_alloc",
    "operator new",
    "_rjem_",
    "mi_",
];
/// What a statically linked libc or CUDA runtime runs on its caller's behalf, and where PyTorch is probed.
const RUNTIME_FUNCTIONS: [&str; 14] = [
    "libcudart_static_",
    "c10::reportMemoryUsageToProfiler",
    "mem",
    "str",
    "mmap",
    "mremap",
    "syscall",
    "sysmalloc",
    "alloc_",
    "clone",
    "fork",
    "pthread_",
    "read",
    "write",
];

pub type Names = FxHashMap<StackId, NamedStack>;

pub struct NamedStack {
    /// Innermost first.
    pub frames: Vec<Arc<Frame>>,
    pub truncated: bool,
    pub searched: bool,
    pub site: Option<Site>,
    /// In a PyTorch model.
    pub module_path: Option<String>,
}

pub fn site_of(names: &Names, stack: Option<StackId>) -> Option<&Site> {
    names.get(&stack?)?.site.as_ref()
}

fn module_is(frame: &Frame, prefixes: &[&str]) -> bool {
    frame
        .module
        .as_ref()
        .is_some_and(|module| prefixes.iter().any(|prefix| module.starts_with(prefix)))
}

pub fn is_interpreter(frame: &Frame) -> bool {
    module_is(frame, &["python", "libpython"])
}

pub fn is_allocator(frame: &Frame) -> bool {
    let is_named_so = |name: &String| {
        let name = name
            .trim_start_matches("__libc_")
            .trim_start_matches("posix_")
            .trim_start_matches("je_")
            .trim_start_matches("tc_");
        ALLOCATOR_FUNCTIONS
            .iter()
            .any(|known| name == *known || (known.ends_with(['_', 'w']) && name.starts_with(known)))
    };
    frame.language == Language::Native
        && (module_is(frame, &ALLOCATOR_MODULES)
            || frame.function.as_ref().is_some_and(is_named_so))
}

/// Frames that say nothing about who wanted the memory.
pub fn is_plumbing(frame: &Frame) -> bool {
    let is_static_runtime = |name: &String| {
        let is_known = |known: &&str| {
            name.strip_prefix(known)
                .is_some_and(|rest| known.ends_with('_') || rest.len() <= 4)
        };
        frame.file.is_none()
            && (name.starts_with("__")
                || name.starts_with("_int_")
                || RUNTIME_FUNCTIONS.iter().any(is_known))
    };
    is_allocator(frame)
        || module_is(frame, &RUNTIME_MODULES)
        || frame.function.as_ref().is_none_or(is_static_runtime)
}

impl NamedStack {
    pub fn new(frames: Vec<Arc<Frame>>, truncated: bool) -> Self {
        // Whatever an allocator calls is the allocator's own business, in a static binary too.
        let native_run = frames
            .iter()
            .take_while(|frame| frame.language == Language::Native && frame.line.is_none());
        let callers = &frames[native_run
            .take(12)
            .enumerate()
            .filter(|(_, frame)| is_allocator(frame))
            .last()
            .map_or(0, |(index, _)| index + 1)..];
        let first = |wanted: &dyn Fn(&Frame) -> bool| callers.iter().find(|frame| wanted(frame));
        let frame = first(&|frame| frame.user_code && frame.line.is_some() && !is_allocator(frame))
            .or_else(|| first(&|frame| frame.language == Language::Python && frame.line.is_some()))
            .or_else(|| first(&|frame| frame.user_code && !is_plumbing(frame)))
            .or_else(|| first(&|frame| !is_plumbing(frame)));
        let site = frame.map(|frame| Site {
            file: frame.file.clone(),
            line: frame.line,
            function: frame.function.clone(),
            cell: None,
        });
        // In a stripped program the address is all there is to tell its call sites apart.
        let site = site.or_else(|| {
            let frame = first(&|frame| frame.user_code)?;
            Some(Site {
                file: None,
                line: None,
                function: Some(format!("{}+{:#x}", frame.module.as_ref()?, frame.offset?)),
                cell: None,
            })
        });
        Self {
            frames,
            truncated,
            searched: false,
            site,
            module_path: None,
        }
    }

    /// The innermost Python function below the site, which a library ran on the site's behalf.
    pub fn library_function(&self) -> Option<&Frame> {
        let inner = self
            .frames
            .iter()
            .take_while(|frame| !self.site.as_ref().is_some_and(|site| site.is_at(frame)));
        inner
            .map(|frame| &**frame)
            .find(|frame| frame.language == Language::Python && frame.function.is_some())
    }

    pub fn passes_through(&self, module: &str) -> bool {
        self.frames.iter().any(|frame| module_is(frame, &[module]))
    }

    /// On arm64, PyTorch has a mimalloc of its own, which no symbol gives away.
    pub fn may_use_bundled_allocator(&self) -> bool {
        self.passes_through("libc10.so") || self.passes_through("libtorch_cpu.so")
    }

    pub fn passes_through_allocator(&self) -> bool {
        self.frames
            .iter()
            .take_while(|frame| frame.language == Language::Native)
            .any(|frame| is_allocator(frame))
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// A stack of one frame for each line, with the line as its id.
    pub fn at_lines(lines: impl IntoIterator<Item = u32>) -> Names {
        let stack = |line| {
            NamedStack::new(
                vec![Arc::new(Frame {
                    line: Some(line),
                    ..python("/a.py", "f")
                })],
                false,
            )
        };
        lines
            .into_iter()
            .map(|line| (StackId(line), stack(line)))
            .collect()
    }

    /// Only what lies in /srv and /home is the user's.
    fn native(module: &str, function: &str, source: Option<&str>) -> Frame {
        Frame {
            function: Some(function.into()),
            module: module.rsplit('/').next().map(str::to_owned),
            file: source.map(str::to_owned),
            line: source.map(|_| 1),
            user_code: ["/srv", "/home"]
                .iter()
                .any(|folder| source.unwrap_or(module).starts_with(folder)),
            ..Frame::default()
        }
    }

    pub fn python(file: &str, function: &str) -> Frame {
        Frame {
            language: Language::Python,
            module: None,
            ..native("", function, Some(file))
        }
    }

    fn site(frames: &[Frame]) -> String {
        NamedStack::new(frames.iter().cloned().map(Arc::new).collect(), false)
            .site
            .unwrap()
            .function
            .unwrap()
    }

    #[test]
    fn the_site_is_the_innermost_frame_of_the_users_own() {
        let library = [
            native("/usr/lib/libc.so.6", "malloc", None),
            native(
                "/opt/conda/lib/libz.so.1",
                "inflateInit",
                Some("/build/inflate.c"),
            ),
            python(
                "/opt/conda/lib/python3.12/site-packages/torch/nn/linear.py",
                "forward",
            ),
            python("<frozen runpy>", "run"),
        ];
        assert_eq!(
            site(&[&library[..], &[python("/home/ml/train.py", "step")]].concat()),
            "step"
        );
        assert_eq!(site(&library), "forward");
        assert_eq!(site(&library[..2]), "inflateInit");
    }

    #[test]
    fn inlined_headers_and_a_static_libc_are_not_the_users() {
        let inlined = [
            native("/srv/app", "push_back", Some("/usr/include/c++/12/vector")),
            native("/srv/app", "load", Some("/srv/a.cc")),
        ];
        assert_eq!(site(&inlined), "load");
        assert_eq!(
            site(
                &["sysmalloc", "grow", "malloc", "load"].map(|name| native("/srv/app", name, None))
            ),
            "load"
        );
        assert_eq!(
            site(&["memset", "memoize_result"].map(|name| native("/srv/app", name, None))),
            "memoize_result"
        );
    }
}
