//! What a job's processes run: their allocators and interpreters.

use std::collections::BTreeSet;

use super::Investigation;
use crate::analysis::evidence::accounting::Accounting;
use crate::analysis::evidence::ledgers::Profile;
use crate::engine::processes::ProcessTable;
use crate::observation::Pid;
use crate::stacks::Allocator;

/// What was found out about the job's programs, for the report's gaps and for naming.
#[derive(Default)]
pub struct Software {
    pub unsupported_interpreters: BTreeSet<String>,
    pub unread_interpreters: BTreeSet<Pid>,
    pub allocators: BTreeSet<String>,
    pub has_static_allocator: bool,
    pub unsampled: BTreeSet<Pid>,
    pub has_other_users: bool,
    /// Why the CUDA driver's calls were not traced.
    pub blind_to_driver: BTreeSet<String>,
    pub interpreter_prefixes: BTreeSet<String>,
}

impl Investigation {
    pub(super) fn note_software(&mut self, accounting: &Accounting, processes: &ProcessTable) {
        let (sharers, software) = (accounting.sharers(), &mut self.software);
        software.unread_interpreters.clear();
        software.unsampled.clear();
        // The largest process's view, since a job's root may be a launcher outside its container.
        let members = accounting.members.keys().filter_map(|pid| processes.get(*pid));
        let largest =
            members.filter(|tracked| tracked.is_open_to(self.viewer)).max_by_key(|tracked| tracked.counters.anonymous);
        if let Some(tracked) = largest.filter(|tracked| self.viewed_through != (tracked.process.pid(), tracked.owner)) {
            self.filesystem = tracked.process.filesystem().ok().or(self.filesystem.take());
            self.viewed_through = (tracked.process.pid(), tracked.owner);
        }
        for (&pid, member) in &accounting.members {
            let Some(tracked) = processes.get(pid) else { continue };
            software.has_other_users |= !tracked.is_open_to(self.viewer);
            let Some(sampled) = tracked.sampled.as_ref().filter(|_| tracked.is_open_to(self.viewer)) else { continue };
            let profile = self.ledgers.profiles.entry(pid).or_default();
            *profile = Profile {
                peer_group: (member.parent, member.name.clone()),
                malloc: sampled.malloc(),
                has_shared_pages: profile.has_shared_pages || sharers.binary_search(&pid).is_ok(),
            };
            // A program that has only just started has neither its libc nor its interpreter yet.
            if member.series.points().len() < 5 {
                continue;
            }
            software.unsampled.extend(sampled.published.is_none().then_some(pid));
            match &sampled.allocator {
                Some(Allocator::Other(library)) => drop(software.allocators.insert(library.name().to_owned())),
                Some(Allocator::Static) => software.has_static_allocator = true,
                _ => {}
            }
            match &sampled.runtime {
                Some(Ok(runtime)) => {
                    software.interpreter_prefixes.insert(runtime.prefix.clone());
                    software.unread_interpreters.extend(sampled.interpreter.is_none().then_some(pid));
                }
                Some(Err(unsupported)) => drop(software.unsupported_interpreters.insert(unsupported.0.clone())),
                None => {}
            }
        }
    }
}
