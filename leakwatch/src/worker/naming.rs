//! Unwinds each stack as it comes, and names those that matter when a report is due.

use std::collections::HashSet;

use leakwatch_common::StackCapture;

use super::journal::Journal;
use super::own_code::OwnCode;
use super::sampled::SampledSet;
use super::stack_table::StackTable;
use crate::arch::UnwindCache;
use crate::health::Stage;
use crate::observation::{Fact, GapCode, Pid, StackId};
use crate::python::PythonStack;
use crate::report::{Report, Site};
use crate::stacks::{self, Symbolizer};

const MAX_LINE_CHARACTERS: usize = 160;

pub struct Naming {
    pub own_code: OwnCode,
    table: StackTable,
    symbolizer: Symbolizer,
    cache: UnwindCache,
    /// The lines whose text has been looked for.
    looked_up: HashSet<(String, u32)>,
}

impl Naming {
    pub fn new(own_code: OwnCode) -> Self {
        let (table, symbolizer, looked_up) = Default::default();
        Self {
            own_code,
            table,
            symbolizer,
            cache: UnwindCache::new(),
            looked_up,
        }
    }

    /// Also says whether a library is being imported there. `None` if the stack is empty, or the table is full.
    pub fn intern(
        &mut self,
        pid: Pid,
        capture: &StackCapture,
        sampled: &mut SampledSet,
    ) -> Option<(StackId, bool)> {
        let mut own = sampled.by_pid.remove(&pid)?;
        own.refresh(&mut sampled.binaries);
        let inherited = own
            .forked_from
            .and_then(|parent| sampled.by_pid.get(&parent)?.memory.as_ref());
        let memories: Vec<_> = own.memory.iter().chain(inherited).collect();
        let interned = Stage::Unwind.time(|| {
            let python = own
                .interpreter
                .as_mut()
                .map(|python| python.name(capture, &memories))
                .unwrap_or_default();
            let id = self.table.intern(
                &stacks::unwind(&own.space, capture, &mut self.cache),
                &python,
            )?;
            Some((id, self.is_import(&python)))
        });
        sampled.by_pid.insert(pid, own);
        interned
    }

    pub fn is_full(&self) -> bool {
        self.table.is_full()
    }

    /// A module of the user's may do all its work while it is imported, so their code ends the search.
    fn is_import(&self, stack: &PythonStack) -> bool {
        let files = || {
            stack
                .frames
                .iter()
                .filter_map(|frame| Some(&*frame.location.function.as_ref()?.file))
        };
        let importer = files().position(|file| file.starts_with("<frozen importlib"));
        !stack.borrowed
            && importer.is_some_and(|depth| {
                !files()
                    .take(depth)
                    .any(|file| self.own_code.has_python(file))
            })
    }

    pub fn name_stacks(&mut self, journal: &mut Journal) {
        self.symbolizer
            .filesystem
            .clone_from(&self.own_code.filesystem);
        let mut unnamed = journal.state().ledgers.stacks_to_name();
        unnamed.retain(|id| !journal.state().names.stacks.contains_key(id));
        for id in unnamed {
            for fact in
                Stage::Symbols.time(|| self.table.name(id, &mut self.symbolizer, &self.own_code))
            {
                journal.note(fact);
            }
        }
    }

    /// Of the lines that the report shows, and of no others.
    pub fn read_sources(&mut self, report: &Report, journal: &mut Journal, sampled: &SampledSet) {
        let of_findings = report
            .all_findings()
            .filter_map(|finding| finding.site.as_ref().zip(finding.pids.first()));
        let of_holders = report
            .holders
            .iter()
            .flat_map(|holder| holder.kept_at.iter().map(|line| (&line.site, &holder.pid)));
        for (Site { file, line, .. }, pid) in of_findings.chain(of_holders) {
            let Some((file, line)) = file.clone().zip(*line) else {
                continue;
            };
            if self.looked_up.insert((file.clone(), line))
                && let Some((cell, text)) = self.source(&file, line, *pid, sampled)
            {
                let text = text.trim().chars().take(MAX_LINE_CHARACTERS).collect();
                journal.note(Fact::Source {
                    file,
                    line,
                    text,
                    cell,
                });
            }
        }
        if self
            .own_code
            .filesystem
            .as_ref()
            .is_some_and(|filesystem| filesystem.has_hung())
        {
            journal.note_gap(
                GapCode::ReadHangs,
                "A filesystem of the job does not answer, so source lines are missing.",
            );
        }
    }

    fn source(
        &self,
        file: &str,
        line: u32,
        pid: Pid,
        sampled: &SampledSet,
    ) -> Option<(Option<u32>, String)> {
        let index = line.checked_sub(1)? as usize;
        let in_notebook = || {
            let own = sampled.by_pid.get(&pid)?;
            let (cell, lines) = own
                .interpreter
                .as_ref()?
                .heap(&own.space)
                .cell_sources(own.process.as_ref()?, file)?;
            Some((cell, lines.into_iter().nth(index)?))
        };
        in_notebook().or_else(|| {
            Some((
                None,
                self.own_code
                    .filesystem
                    .as_ref()?
                    .with_lines(file, move |lines| lines.nth(index))??,
            ))
        })
    }
}
