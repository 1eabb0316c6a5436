//! Unwinds each stack as it comes, and names those that matter when a report is due.

use std::collections::HashSet;

use leakwatch_common::StackCapture;

use super::module_paths::ModulePaths;
use super::own_code::OwnCode;
use super::sampled::SampledSet;
use super::stack_table::StackTable;
use crate::analysis::site::Names;
use crate::arch::UnwindCache;
use crate::health::Stage;
use crate::observation::{Event, Measurement, Seconds};
use crate::observation::{Fact, Pid, StackId};
use crate::probes::events;
use crate::python::PythonStack;
use crate::report::Site;
use crate::stacks::{self, Symbolizer};
use std::collections::BTreeSet;

const MAX_LINE_CHARACTERS: usize = 160;

pub struct Naming {
    pub own_code: OwnCode,
    table: StackTable,
    module_paths: ModulePaths,
    symbolizer: Symbolizer,
    cache: UnwindCache,
    /// The lines whose text has been looked for.
    looked_up: HashSet<(String, u32)>,
    /// Whose view of the files is used.
    viewed_through: Option<Pid>,
}

impl Naming {
    pub fn new(own_code: OwnCode) -> Self {
        let (table, symbolizer, looked_up) = Default::default();
        Self {
            own_code,
            table,
            module_paths: ModulePaths::default(),
            symbolizer,
            cache: UnwindCache::new(),
            looked_up,
            viewed_through: None,
        }
    }

    /// Learns where the job's Pythons are, and takes the view of the files that its largest process has: its
    /// root may be a launcher outside its container.
    pub fn follow(&mut self, sampled: &SampledSet, sizes: impl Iterator<Item = (Pid, u64)>) {
        let prefixes = &mut self.own_code.interpreter_prefixes;
        for runtime in sampled
            .by_pid
            .values()
            .flat_map(|own| &own.runtime)
            .flatten()
        {
            if !prefixes.contains(&runtime.prefix) {
                prefixes.insert(runtime.prefix.clone());
            }
        }
        let readable = sizes.filter_map(|(pid, bytes)| Some((bytes, sampled.readable(pid)?.0)));
        if let Some((_, process)) = readable.max_by_key(|(bytes, _)| *bytes)
            && Some(process.pid()) != self.viewed_through
            && let Ok(filesystem) = process.filesystem()
        {
            self.own_code.filesystem = Some(filesystem);
            self.viewed_through = Some(process.pid());
        }
    }

    pub fn forget(&mut self, pid: Pid) {
        self.viewed_through.take_if(|viewer| *viewer == pid);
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
            Some((id, python))
        });
        let interned = interned.map(|(id, python)| {
            self.module_paths.note(id, &python, &own);
            (id, self.is_import(&python))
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

    /// Decodes a record of the flight recorder's, with its stack if it has one.
    pub fn flight(
        &mut self,
        bytes: &[u8],
        capture: &mut StackCapture,
        sampled: &mut SampledSet,
    ) -> Option<(Seconds, Measurement)> {
        let Event {
            time,
            pid,
            mut what,
            ..
        } = events::flight(bytes)?;
        let stack = events::copy_stack(bytes, capture)
            .then(|| self.intern(pid, capture, sampled))
            .flatten()
            .map(|(stack, _)| stack);
        match &mut what {
            Measurement::Level(level) => {
                level.stack = stack;
                level.is_helpers = capture.python_depth == 0
                    && sampled
                        .by_pid
                        .get(&pid)
                        .is_some_and(|own| own.interpreter.is_some());
            }
            Measurement::GpuFull(full) => full.stack = stack,
            _ => {}
        }
        Some((time, what))
    }

    /// The facts that name those of `wanted` that are not known yet.
    pub fn name_stacks(&mut self, wanted: &BTreeSet<StackId>, known: &Names) -> Vec<Fact> {
        self.symbolizer
            .filesystem
            .clone_from(&self.own_code.filesystem);
        let unnamed = wanted.iter().filter(|id| !known.contains_key(id));
        let mut facts: Vec<_> = unnamed
            .flat_map(|id| {
                Stage::Symbols.time(|| self.table.name(*id, &mut self.symbolizer, &self.own_code))
            })
            .collect();
        facts.extend(self.module_paths.news(wanted));
        facts
    }

    pub fn stack_count(&self) -> usize {
        self.table.len()
    }

    /// Gives back the memory of the stacks and the symbol tables. What has not been named by now never will be.
    pub fn clear(&mut self) {
        self.table.clear();
        self.symbolizer = Symbolizer::default();
        self.module_paths = ModulePaths::default();
    }

    /// The facts with the text of those lines that have not been looked for yet.
    pub fn read_sources<'a>(
        &mut self,
        sites: impl Iterator<Item = (&'a Site, Pid)>,
        sampled: &SampledSet,
    ) -> Vec<Fact> {
        let mut facts = Vec::new();
        for (Site { file, line, .. }, pid) in sites {
            if let Some((file, line)) = file.clone().zip(*line)
                && self.looked_up.insert((file.clone(), line))
                && let Some((cell, text)) = self.source(&file, line, pid, sampled)
            {
                let text = text.trim().chars().take(MAX_LINE_CHARACTERS).collect();
                facts.push(Fact::Source {
                    file,
                    line,
                    text,
                    cell,
                });
            }
        }
        facts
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
                .objects()?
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
