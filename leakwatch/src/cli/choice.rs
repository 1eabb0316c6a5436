//! Which process a command is about: by its pid, by its name, or from a list.

use std::cmp::Reverse;

use anyhow::Result;
use clap::error::ErrorKind;

use crate::observation::{Pid, may_see};
use crate::render::{
    self,
    table::{self, Candidate},
};
use crate::target::{Process, discovery, own_user};

const MAX_LISTED: usize = 20;

#[derive(clap::Args)]
pub struct Choice {
    /// A pid, or the name of a program or script of yours [default: list your large processes]
    #[arg(value_name = "PID")]
    process: Option<String>,
}

impl Choice {
    /// Unless one process is meant, this lists the candidates and exits as for any bad usage.
    pub fn pid(&self) -> Result<Pid> {
        if let Some(Ok(pid)) = self.process.as_deref().map(str::parse) {
            return Ok(pid);
        }
        let mut candidates = own_processes();
        let is_large =
            |candidate: &Candidate| candidate.bytes >= leakwatch_common::MIN_RECORDED_BYTES;
        let problem = match self
            .process
            .as_deref()
            .map(|name| (name, named(&candidates, name)))
        {
            Some((_, pids)) if pids.len() == 1 => return Ok(pids[0]),
            Some((name, pids)) if pids.len() > 1 => {
                candidates.retain(|candidate| pids.contains(&candidate.pid));
                format!(
                    "{} of your processes run {name}: give one's pid",
                    pids.len()
                )
            }
            other => {
                candidates.retain(is_large);
                other.map_or("give the pid or the name of a running job".into(), |(name, _)| format!("none of your processes runs {name}: give a pid, or a program's or script's name"))
            }
        };
        candidates.sort_by_key(|candidate| Reverse(candidate.bytes));
        candidates.truncate(MAX_LISTED);
        if !candidates.is_empty() {
            super::output::print(&table::candidates(&candidates))?;
        }
        clap::Error::raw(ErrorKind::InvalidValue, render::printable(&problem) + "\n").exit()
    }
}

fn own_processes() -> Vec<Candidate> {
    let describe = |pid| {
        let (process, stat) = Process::open(pid)
            .ok()
            .filter(|(process, _)| may_see(own_user(), process.owner()))?;
        let counters = process.counters().ok()?;
        let bytes = counters.anonymous + counters.shared + counters.swap;
        Some(Candidate {
            pid,
            parent: stat.parent,
            bytes,
            arguments: process.arguments().ok()?,
            name: stat.name,
        })
    };
    discovery::all_processes()
        .into_iter()
        .filter(|pid| *pid != std::process::id())
        .filter_map(describe)
        .collect()
}

/// Without those that a match has started: a job is its outermost process.
fn named(candidates: &[Candidate], name: &str) -> Vec<Pid> {
    let is_it = |word: &String| std::path::Path::new(word).ends_with(name) && !name.is_empty();
    // sudo, and any other leakwatch, have the name among their arguments too.
    let is_ours = |candidate: &Candidate| {
        candidate
            .arguments
            .iter()
            .any(|word| std::path::Path::new(word).ends_with("leakwatch"))
    };
    let matches = candidates.iter().filter(|candidate| {
        (candidate.name == name || candidate.arguments.iter().any(is_it)) && !is_ours(candidate)
    });
    let matches: Vec<_> = matches.collect();
    let outermost = matches
        .iter()
        .filter(|child| matches.iter().all(|other| other.pid != child.parent));
    outermost.map(|candidate| candidate.pid).collect()
}
