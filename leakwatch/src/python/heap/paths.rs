//! The paths by which objects were reached. All items of a container share one, so many containers
//! that lie alike are tallied as one row, and no index or key is ever part of a path.

use std::rc::Rc;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::observation::{ContainerId, Content, Reach, Seconds};

/// Lists within lists would have a path for each level.
const MAX_DEPTH: u8 = 24;
const MAX_PATHS: usize = 400_000;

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

/// Whether a variable or an attribute lies behind the step.
pub fn is_named(step: StepId) -> bool {
    step > FURTHER
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Root {
    Users,
    #[default]
    Library,
    /// A frame's value stack.
    Temporary,
}

/// The longest container on a path, or else its first object.
#[derive(Clone, Copy)]
pub struct Largest {
    pub id: ContainerId,
    /// `None` unless it is a container.
    pub length: Option<u64>,
    /// Indices of types.
    pub kind: usize,
    pub item_kind: Option<usize>,
    pub read_at: Seconds,
}

/// Of the objects that a path names, and of what they keep without a path of its own.
#[derive(Default)]
pub struct Tally {
    pub objects: u64,
    pub containers: u64,
    pub items: u64,
    pub items_followed: u64,
    pub largest: Option<Largest>,
    pub reached: Reach,
    pub retained_bytes: u64,
    pub grad_fn_word: Option<u64>,
    /// What all that it leads to counts as, whatever that is.
    pub content: Option<Content>,
    /// The part of what it reached that is small enough for pymalloc's pools.
    pub pooled_bytes: u64,
    /// Its objects are PyTorch's `nn.Module`s.
    pub is_module: bool,
}

impl Tally {
    /// How many items each one that was followed stands for.
    pub fn sampling_factor(&self) -> f64 {
        (self.items as f64 / self.items_followed.max(1) as f64).max(1.0)
    }
}

#[derive(Default)]
pub struct Path {
    pub parent: PathId,
    pub step: StepId,
    pub depth: u8,
    pub root: Root,
    /// It runs through the items of a container.
    pub is_plural: bool,
    /// The type of its first object, if that is one which could be a link of a chain or a tree.
    link_kind: Option<usize>,
    pub tally: Tally,
}

/// The first word that was seen to hold a variable or an attribute.
#[derive(Clone, Copy)]
pub struct Binding {
    pub word: u64,
    pub value: u64,
    /// 0 for a running frame.
    pub owner: u64,
}

pub struct Paths {
    pub all: Vec<Path>,
    by_step: FxHashMap<(PathId, StepId), PathId>,
    pub bindings: FxHashMap<(PathId, StepId), Binding>,
    pub steps: IndexSet<Step, FxBuildHasher>,
    /// Every name that some function or running frame mentions.
    pub names_in_code: FxHashSet<u64>,
}

impl Default for Paths {
    fn default() -> Self {
        Self {
            all: vec![Path::default()],
            by_step: FxHashMap::default(),
            bindings: FxHashMap::default(),
            steps: FIXED_STEPS
                .into_iter()
                .map(|text| Step::Text(text.into()))
                .collect(),
            names_in_code: FxHashSet::default(),
        }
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

    pub fn root(&mut self, label: &str, root: Root) -> PathId {
        let step = self.text(label);
        let path = self.child(TOP, step);
        // A library's function may have the name of one of the user's, and is added later.
        if self.all[path as usize].root != Root::Users {
            self.all[path as usize].root = root;
        }
        path
    }

    #[inline]
    pub fn tally(&mut self, path: PathId) -> &mut Tally {
        &mut self.all[path as usize].tally
    }

    pub fn bind(&mut self, parent: PathId, step: StepId, binding: Binding) {
        if is_named(step) && self.bindings.len() < MAX_PATHS {
            self.bindings.entry((parent, step)).or_insert(binding);
        }
    }

    /// The last first.
    pub fn steps_up_from(&self, id: PathId) -> impl Iterator<Item = &Step> {
        let ancestry = std::iter::successors(Some(id), |id| Some(self.all[*id as usize].parent));
        ancestry
            .take_while(|id| *id != TOP)
            .map(|id| &self.steps[self.all[id as usize].step as usize])
    }

    pub fn child(&mut self, parent: PathId, step: StepId) -> PathId {
        self.link(parent, step, None)
    }

    /// The same step to the same type again leads back to the earlier path, so that a linked list
    /// or a tree has one path for all its nodes.
    #[inline]
    pub fn link(&mut self, parent: PathId, step: StepId, link_kind: Option<usize>) -> PathId {
        let Path {
            depth,
            step: last,
            root,
            is_plural,
            ..
        } = self.all[parent as usize];
        if step == NOTHING || last == FURTHER {
            return parent;
        }
        if let Some(known) = self.by_step.get(&(parent, step)) {
            return *known;
        }
        let mut ancestry =
            std::iter::successors(Some(parent), |id| Some(self.all[*id as usize].parent))
                .take_while(|id| *id != TOP && link_kind.is_some());
        let is_alike = |id: &PathId| {
            (
                self.all[*id as usize].step,
                self.all[*id as usize].link_kind,
            ) == (step, link_kind)
        };
        let earlier = ancestry.find(is_alike);
        let is_full = self.by_step.len() >= MAX_PATHS;
        if let Some(earlier) = earlier.filter(|_| is_full) {
            return earlier;
        }
        let step = if earlier.is_none() && (depth >= MAX_DEPTH || is_full) {
            FURTHER
        } else {
            step
        };
        *self.by_step.entry((parent, step)).or_insert_with(|| {
            earlier.unwrap_or_else(|| {
                self.all.push(Path {
                    parent,
                    step,
                    depth: depth + 1,
                    root,
                    is_plural: is_plural || [ITEM, KEY, ANY_ATTRIBUTE].contains(&step),
                    link_kind,
                    tally: Tally::default(),
                });
                self.all.len() as PathId - 1
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nodes_of_a_tree_share_one_path_but_lists_within_lists_do_not() {
        let mut paths = Paths::default();
        let (root, children) = (paths.root("tree", Root::Users), paths.text(".children"));
        let list = paths.child(root, children);
        let node = paths.link(list, ITEM, Some(7));
        let inner_list = paths.child(node, children);
        assert_ne!(inner_list, list);
        assert_eq!(paths.link(inner_list, ITEM, Some(7)), node);
        assert_ne!(paths.child(node, ITEM), node);
    }
}
