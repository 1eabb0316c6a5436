//! Finds where probes go in a process, and makes sure that they are safe there.
//!
//! The kernel takes the instruction under a probe from the file. In a process that has written a
//! jump over it, as CUDA-aware UCX does, that would run half of each, and crash the job.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use super::sampled::Sampled;
use super::sampled::SampledSet;
use crate::arch::TRAP;
use crate::observation::PageState;
use crate::observation::Pid;
use crate::probes::locate_out_of_memory;
use crate::probes::{Located, ProbeOrder, locate_gpu_probes};
use crate::stacks::{Allocator, Binary};

pub enum Verdict {
    Safe(ProbeOrder),
    /// Ask again shortly.
    NotYet,
    Unsafe(String),
}

#[derive(Default)]
pub struct Orders {
    /// By what is looked for, and the address of each `Binary`, which the value keeps alive, and open for the engine.
    searches: HashMap<(&'static str, usize), Search>,
    /// How often each process was considered for the probe on out-of-memory errors.
    tries: HashMap<Pid, u32>,
}

/// A process that still has a trap there after this many has another investigation's probe, which serves all.
const MAX_TRIES: u32 = 50;

type Locate = fn(Arc<Binary>) -> Option<Located>;
type Search = (Arc<Binary>, Arc<OnceLock<Option<Located>>>);

impl Orders {
    pub fn for_malloc(&mut self, sampled: &Sampled) -> Verdict {
        match &sampled.allocator {
            Some(Allocator::Glibc(library) | Allocator::Other(library)) => {
                self.judge(sampled, library, ("malloc", Located::allocator))
            }
            _ => Verdict::NotYet,
        }
    }

    pub fn for_gpu(&mut self, sampled: &Sampled) -> Vec<Verdict> {
        let has_ucx = has_ucx(sampled);
        let judge = |library: &Arc<Binary>| match library.name().starts_with("libcuda") && has_ucx {
            true => Verdict::Unsafe("the job uses UCX, which may patch libcuda at any time".into()),
            false => self.judge(sampled, library, ("gpu", locate_gpu_probes)),
        };
        sampled
            .gpu_libraries()
            .map(|module| &module.binary)
            .map(judge)
            .collect()
    }

    /// For those of `users` that run PyTorch. An order is repeated until its trap shows, since the engine may drop it.
    pub fn for_out_of_memory(
        &mut self,
        users: &[Pid],
        sampled: &SampledSet,
    ) -> Vec<(Pid, ProbeOrder)> {
        self.tries.retain(|pid, _| sampled.by_pid.contains_key(pid));
        let order = |pid: &Pid| {
            let own = sampled.by_pid.get(pid)?;
            let library = own
                .gpu_libraries()
                .find(|module| module.binary.name().starts_with("libc10"))?;
            *Some(self.tries.entry(*pid).or_default()).filter(|tries| **tries < MAX_TRIES)? += 1;
            let Verdict::Safe(order) = self.judge(
                own,
                &library.binary,
                ("out of memory", locate_out_of_memory),
            ) else {
                return None;
            };
            Some((*pid, order))
        };
        users.iter().filter_map(order).collect()
    }

    fn judge(
        &mut self,
        sampled: &Sampled,
        library: &Arc<Binary>,
        (what, locate): (&'static str, Locate),
    ) -> Verdict {
        let (_, found) = self
            .searches
            .entry((what, Arc::as_ptr(library) as usize))
            .or_insert_with(|| {
                let found = Arc::new(OnceLock::new());
                let (result, binary) = (found.clone(), library.clone());
                let search = move || {
                    result
                        .set(std::panic::catch_unwind(|| locate(binary)).ok().flatten())
                        .is_ok()
                };
                if std::thread::Builder::new()
                    .name("locate".into())
                    .spawn(search)
                    .is_err()
                {
                    let _ = found.set(None);
                }
                (library.clone(), found)
            });
        match found.get() {
            None => Verdict::NotYet,
            Some(None) => Verdict::Unsafe(format!(
                "the functions to probe were not found in {}",
                library.name()
            )),
            Some(Some(located)) => compare(sampled, located).unwrap_or(Verdict::NotYet),
        }
    }
}

fn has_ucx(sampled: &Sampled) -> bool {
    sampled
        .space
        .modules()
        .iter()
        .any(|module| module.binary.name().starts_with("libucm"))
}

/// Changes when GPU probes that are on must come off.
pub fn gpu_libraries_of(sampled: &Sampled) -> (Vec<usize>, bool) {
    (
        sampled
            .gpu_libraries()
            .map(|module| Arc::as_ptr(&module.binary) as usize)
            .collect(),
        has_ucx(sampled),
    )
}

/// `None` if the process cannot be read.
fn compare(sampled: &Sampled, located: &Located) -> Option<Verdict> {
    let (memory, library) = (sampled.memory.as_ref()?, &located.library);
    let mut has_traps = false;
    // The kernel probes every mapping of the file.
    for module in sampled
        .space
        .modules()
        .iter()
        .filter(|module| Arc::ptr_eq(&module.binary, library))
    {
        for (function, code) in &located.prologues {
            let length = (1..=(code.end - code.start) as usize)
                .rfind(|length| library.bytes_at(code.start, *length).is_some())?;
            let (start, expected) = (
                code.start.wrapping_add(module.bias),
                library.bytes_at(code.start, length)?,
            );
            // Only a private copy can differ from the file, and reading any other page could fault it in.
            let pages = memory
                .page_states(&[start, start.checked_add(length as u64 - 1)?])
                .ok()?;
            if pages
                .iter()
                .all(|page| matches!(page, PageState::Absent | PageState::FileOrShared))
            {
                continue;
            }
            let mut actual = vec![0; length];
            memory.read(start, &mut actual)?;
            let mut changed = actual
                .chunks(TRAP.len())
                .zip(expected.chunks(TRAP.len()))
                .filter(|(is, was)| is != was)
                .map(|(is, _)| is)
                .peekable();
            has_traps |= changed.peek().is_some();
            if changed.any(|code| code != TRAP) {
                let library = library.name();
                return Some(Verdict::Unsafe(format!(
                    "the job has patched {function} in {library}, where a probe could crash it"
                )));
            }
        }
    }
    Some(if has_traps {
        Verdict::NotYet
    } else {
        Verdict::Safe(located.order())
    })
}
