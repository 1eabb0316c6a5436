//! The names of the stacks that matter, and the text of their lines.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::analysis::site::{NamedStack, Names};
use crate::observation::{Frame, StackId};
use crate::report::{Line, Site};

#[derive(Default)]
pub struct NameLedger {
    frames: Vec<Arc<Frame>>,
    pub stacks: Names,
    /// By file and line: the text, and the number of a notebook's cell.
    sources: BTreeMap<(String, u32), (String, Option<u32>)>,
}

impl NameLedger {
    pub fn add_frame(&mut self, frame: Frame) {
        self.frames.push(Arc::new(frame));
    }

    pub fn add_stack(&mut self, id: StackId, frames: &[u32], truncated: bool, searched: bool) {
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

    pub fn add_source(&mut self, file: String, line: u32, text: String, cell: Option<u32>) {
        self.sources.insert((file, line), (text, cell));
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
