//! A part of a job's growth that has one kind and one stack.

use crate::observation::{Pid, StackId};
use crate::report::{Evidence, HeapUse, Kind, SharedUse, Site};

#[derive(Clone)]
pub struct Contribution {
    pub kind: Kind,
    pub evidence: Evidence,
    pub pid: Pid,
    pub stack: Option<StackId>,
    /// Bytes a second.
    pub rate: f64,
    pub samples: u64,
    /// Its pages lie among those of other blocks, so their first touch may have been a temporary's.
    pub may_be_reused: bool,
    pub blocks_per_second: Option<f64>,
    pub block_bytes: Option<u64>,
    pub started_per_second: Option<f64>,
    pub fragmentation: Option<Fragmentation>,
    pub shared: Option<std::rc::Rc<SharedUse>>,
}

impl Contribution {
    pub fn new(
        kind: Kind,
        evidence: Evidence,
        pid: Pid,
        stack: Option<StackId>,
        rate: f64,
    ) -> Self {
        let (blocks_per_second, block_bytes, started_per_second, fragmentation, shared) =
            Default::default();
        Self {
            kind,
            evidence,
            pid,
            stack,
            rate,
            samples: 1,
            may_be_reused: evidence == Evidence::FirstTouch
                && matches!(kind, Kind::Heap | Kind::PythonObjects),
            blocks_per_second,
            block_bytes,
            started_per_second,
            fragmentation,
            shared,
        }
    }

    pub fn scale(&mut self, factor: f64) {
        self.rate *= factor;
        self.blocks_per_second = self.blocks_per_second.map(|blocks| blocks * factor);
    }
}

/// Shares a positive `rate` among `items` by weight.
pub fn spread<T>(
    rate: f64,
    items: &[T],
    weight: impl Fn(&T) -> f64,
) -> impl Iterator<Item = (&T, f64)> {
    let total: f64 = items.iter().map(&weight).sum();
    items
        .iter()
        .filter(move |_| rate > 0.0 && total > 0.0)
        .map(move |item| (item, rate * weight(item) / total))
}

#[derive(Clone)]
pub struct Fragmentation {
    pub heap: HeapUse,
    pub pinned_by: Option<Site>,
    pub temporary_bytes: Option<u64>,
}
