//! What the samples that lie in a holder's payloads say about the line that allocated them.

use std::collections::BTreeSet;

use crate::analysis::site::{Names, site_of};
use crate::observation::{PAGE_SIZE, StackId};
use crate::report::{Payload, Site};

/// The stacks of the samples that scans found inside one holder's payloads.
#[derive(Default)]
pub struct HeldSamples {
    touchers: BTreeSet<StackId>,
    small_blocks: BTreeSet<StackId>,
    large_blocks: BTreeSet<StackId>,
}

#[derive(Default)]
pub struct HeldSites {
    /// They allocated a part of the payloads, or are keeping lines that first touched one.
    pub all: BTreeSet<Site>,
    /// Those for which that vouches for the growth that first touch gives them.
    pub confirmed: BTreeSet<Site>,
}

impl HeldSamples {
    pub fn note_pages(&mut self, touchers: impl Iterator<Item = StackId>) {
        self.touchers.extend(touchers);
    }

    pub fn note_block(&mut self, stack: StackId, bytes: u64) {
        match bytes {
            // A tensor's or an array's bookkeeping, and not its data.
            ..PAGE_SIZE => self.small_blocks.insert(stack),
            _ => self.large_blocks.insert(stack),
        };
    }

    /// A block that a window saw allocated is the holder's beyond doubt. A page may have been a temporary's before,
    /// even in a function that the keeping line calls: an allocator hands a freed block to the next one of its size.
    pub fn sites(&self, payload: Option<Payload>, keepers: &[&Site], stacks: &Names) -> HeldSites {
        let sites_of = |ids: &BTreeSet<StackId>| -> BTreeSet<Site> {
            ids.iter()
                .filter_map(|id| site_of(stacks, Some(*id)))
                .cloned()
                .collect()
        };
        let (small, mut confirmed) = (sites_of(&self.small_blocks), sites_of(&self.large_blocks));
        let touchers = sites_of(&self.touchers).into_iter();
        confirmed.extend(touchers.filter(|site| keepers.contains(&site)));
        let all = &small | &confirmed;
        match payload {
            // The line that adds to a graph makes nodes and temporaries. Earlier lines made what the graph saves.
            Some(Payload::AutogradGraph) => confirmed.retain(|site| !keepers.contains(&site)),
            Some(Payload::Objects | Payload::Traceback) | None => confirmed.extend(small),
            Some(_) => {}
        }
        HeldSites { all, confirmed }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::analysis::site::NamedStack;
    use crate::analysis::site::tests::python;
    use crate::observation::Frame;

    const KEEPER: u32 = 20;
    const CALLED_BY_KEEPER: u32 = 5;
    const ELSEWHERE: u32 = 19;

    /// A stack's id is its innermost line.
    fn confirmed(payload: Payload, touchers: &[u32], blocks: &[(u32, u64)]) -> Vec<u32> {
        let frame = |line: &u32| {
            Arc::new(Frame {
                line: Some(*line),
                ..python("/srv/a.py", "f")
            })
        };
        let stacks: Names = [&[KEEPER][..], &[CALLED_BY_KEEPER, KEEPER], &[ELSEWHERE]]
            .into_iter()
            .map(|lines| {
                (
                    StackId(lines[0]),
                    NamedStack::new(lines.iter().map(frame).collect(), false),
                )
            })
            .collect();
        let mut held = HeldSamples::default();
        held.note_pages(touchers.iter().copied().map(StackId));
        for (line, bytes) in blocks {
            held.note_block(StackId(*line), *bytes);
        }
        let keeper = site_of(&stacks, Some(StackId(KEEPER))).unwrap();
        let sites = held.sites(Some(payload), &[keeper], &stacks);
        sites
            .confirmed
            .iter()
            .filter_map(|site| site.line)
            .collect()
    }

    #[test]
    fn a_first_touch_confirms_only_the_keeping_line_and_never_for_a_graph() {
        let by_touch = |payload| confirmed(payload, &[CALLED_BY_KEEPER, ELSEWHERE, KEEPER], &[]);
        assert_eq!(by_touch(Payload::Objects), [KEEPER]);
        assert_eq!(by_touch(Payload::Arrays), [KEEPER]);
        assert_eq!(by_touch(Payload::AutogradGraph), [0; 0]);
    }

    #[test]
    fn small_blocks_confirm_a_line_for_objects_but_not_for_tensors() {
        let blocks = [(CALLED_BY_KEEPER, 400), (ELSEWHERE, 1 << 20)];
        assert_eq!(
            confirmed(Payload::Objects, &[], &blocks),
            [CALLED_BY_KEEPER, ELSEWHERE]
        );
        assert_eq!(confirmed(Payload::Tensors, &[], &blocks), [ELSEWHERE]);
        assert_eq!(confirmed(Payload::AutogradGraph, &[], &blocks), [ELSEWHERE]);
    }
}
