//! The paths by which objects were reached. All items of a container share one, so many containers
//! that lie alike are tallied as one row, and no index or key is ever part of a path.

use std::collections::HashMap;
use std::rc::Rc;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::observation::{ContainerId, ContainerRow, Seconds};

/// A linked list would have a path for each link.
const MAX_DEPTH: u8 = 24;
const MAX_PATHS: usize = 600_000;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Step {
    Text(Rc<str>),
    /// The address of a name that code has.
    Variable(u64),
    /// The address of a key in a namespace. `setattr` can put data there.
    Attribute(u64),
}

pub type StepId = u32;
pub type PathId = u32;

pub const TOP: PathId = 0;
pub const NOTHING: StepId = 0;
pub const ITEM: StepId = 1;
pub const KEY: StepId = 2;
pub const INTERNAL: StepId = 3;
pub const ANY_ATTRIBUTE: StepId = 4;
const FURTHER: StepId = 5;
const FIXED_STEPS: [&str; 6] = ["", "[*]", ".<key>", ".<internal>", ".*", "…"];

pub struct Containers {
    pub count: u64,
    pub items: u64,
    pub items_followed: u64,
    pub largest: (u64, ContainerId),
    pub read_at: Seconds,
    /// Indices of types.
    pub kind: usize,
    pub item_kind: Option<usize>,
    pub is_users: bool,
}

#[derive(Default)]
pub struct Path {
    parent: PathId,
    pub step: StepId,
    depth: u8,
    pub bytes: u64,
    pub opacity: u64,
    pub containers: Option<Box<Containers>>,
}

pub struct Paths {
    pub all: Vec<Path>,
    by_step: FxHashMap<(PathId, StepId), PathId>,
    pub steps: IndexSet<Step, FxBuildHasher>,
    /// Every name that some function or running frame mentions.
    pub names_in_code: FxHashSet<u64>,
}

impl Default for Paths {
    fn default() -> Self {
        let steps = FIXED_STEPS.into_iter().map(|text| Step::Text(text.into())).collect();
        Self { all: vec![Path::default()], by_step: FxHashMap::default(), steps, names_in_code: FxHashSet::default() }
    }
}

impl Paths {
    pub fn step(&mut self, step: Step) -> StepId {
        let found = if self.steps.len() < MAX_PATHS {
            Some(self.steps.insert_full(step).0)
        } else {
            self.steps.get_index_of(&step)
        };
        found.map_or(FURTHER, |index| index as StepId)
    }

    pub fn text(&mut self, text: &str) -> StepId {
        self.step(Step::Text(text.into()))
    }

    pub fn root(&mut self, label: &str) -> PathId {
        let step = self.text(label);
        self.child(TOP, step)
    }

    pub fn parent(&self, path: PathId) -> PathId {
        self.all[path as usize].parent
    }

    pub fn child(&mut self, parent: PathId, step: StepId) -> PathId {
        let Path { depth, step: last, .. } = self.all[parent as usize];
        if step == NOTHING || last == FURTHER {
            return parent;
        }
        let is_full = self.all.len() >= MAX_PATHS && !self.by_step.contains_key(&(parent, step));
        let step = if depth >= MAX_DEPTH || is_full { FURTHER } else { step };
        *self.by_step.entry((parent, step)).or_insert_with(|| {
            self.all.push(Path { parent, step, depth: depth + 1, ..Path::default() });
            self.all.len() as PathId - 1
        })
    }

    /// Each row's bytes include all that lies below it.
    pub fn rows(
        mut self,
        mut name_at: impl FnMut(u64) -> Option<String>,
        type_name: impl Fn(usize) -> String,
    ) -> Vec<ContainerRow> {
        for index in (1..self.all.len()).rev() {
            let Path { parent, bytes, opacity, .. } = self.all[index];
            let parent = &mut self.all[parent as usize];
            (parent.bytes, parent.opacity) = (parent.bytes.saturating_add(bytes), parent.opacity + opacity);
        }
        let mut texts: FxHashMap<StepId, Rc<str>> = FxHashMap::default();
        let mut rows: HashMap<(String, usize), ContainerRow> = HashMap::new();
        for (id, path) in (0..).zip(&self.all) {
            let Some(found) = &path.containers else { continue };
            let ancestry: Vec<_> =
                std::iter::successors(Some(id), |id| Some(self.parent(*id))).take_while(|id| *id != TOP).collect();
            let mut text = String::new();
            for step in ancestry.into_iter().rev().map(|id| self.all[id as usize].step) {
                text += texts.entry(step).or_insert_with(|| match &self.steps[step as usize] {
                    Step::Text(text) => text.clone(),
                    Step::Variable(name) => name_at(*name).unwrap_or("?".into()).into(),
                    Step::Attribute(name) => format!(
                        ".{}",
                        self.names_in_code.contains(name).then(|| name_at(*name)).flatten().as_deref().unwrap_or("*")
                    )
                    .into(),
                });
            }
            let row = rows.entry((text.clone(), found.kind)).or_insert_with(|| ContainerRow {
                path: text,
                container: type_name(found.kind),
                item_type: found.item_kind.map(&type_name),
                largest: found.largest.1,
                is_users: found.is_users,
                read_at: found.read_at,
                ..ContainerRow::default()
            });
            let scaled = |sum: u64| sum as f64 * found.items as f64 / found.items_followed.max(1) as f64;
            (row.containers, row.items) = (row.containers + found.count, row.items.saturating_add(found.items));
            (row.bytes, row.opacity) = (row.bytes + scaled(path.bytes), row.opacity + scaled(path.opacity));
            row.is_sampled |= found.items_followed < found.items;
        }
        rows.into_values().collect()
    }
}
