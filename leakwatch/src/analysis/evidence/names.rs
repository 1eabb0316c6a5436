//! The names of the stacks that matter, and the text of their lines.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::analysis::site::{NamedStack, Names};
use crate::observation::{Fact, Frame, StackId};
use crate::report::{Line, Site};

#[derive(Default)]
pub struct NameLedger {
    frames: Vec<Arc<Frame>>,
    pub stacks: Names,
    /// By file and line: the text, and the number of a notebook's cell.
    sources: BTreeMap<(String, u32), (String, Option<u32>)>,
}

impl NameLedger {
    /// Other facts than names are ignored.
    pub fn file(&mut self, fact: Fact) {
        match fact {
            Fact::Frame(frame) => self.frames.push(Arc::new(frame)),
            Fact::Stack {
                id,
                frames,
                truncated,
                searched,
            } => {
                let frames = frames
                    .iter()
                    .filter_map(|index| self.frames.get(*index as usize).cloned())
                    .collect();
                self.stacks.insert(
                    id,
                    NamedStack {
                        searched,
                        ..NamedStack::new(frames, truncated)
                    },
                );
            }
            Fact::Source {
                file,
                line,
                text,
                cell,
            } => _ = self.sources.insert((file, line), (text, cell)),
            Fact::ModulePath { stack, path } => {
                if let Some(named) = self.stacks.get_mut(&stack) {
                    named.module_path = Some(path);
                }
            }
            _ => {}
        }
    }

    pub fn add_source_to(&self, finding: &mut crate::report::Finding) {
        if let Some(line) = finding.site.as_ref().map(|site| self.line(site)) {
            finding.site = Some(line.site);
            finding.source = line.source;
        }
    }

    /// For a new table of stacks, whose frames are numbered anew.
    pub fn keep_only(&mut self, stacks: &std::collections::BTreeSet<StackId>) {
        self.frames.clear();
        self.stacks.retain(|id, _| stacks.contains(id));
    }

    pub fn line(&self, site: &Site) -> Line {
        let source = site
            .file
            .clone()
            .zip(site.line)
            .and_then(|place| self.sources.get(&place));
        Line {
            site: Site {
                cell: source.and_then(|(_, cell)| *cell),
                ..site.clone()
            },
            source: source.map(|(text, _)| text.clone()),
        }
    }
}
