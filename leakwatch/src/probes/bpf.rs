//! What all users of the kernel programs need to reach their maps.

use std::sync::Arc;

use aya::maps::{MapData, PerCpuArray};
use leakwatch_common::Counters;

/// Lets aya store a record of `leakwatch-common`.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Plain<T>(pub T);
// SAFETY: bytemuck's `Pod` promises all that aya's does.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

#[derive(Clone)]
pub struct CounterMap(pub Arc<PerCpuArray<MapData, Plain<Counters>>>);

impl CounterMap {
    pub fn total(&self) -> Counters {
        let mut total: Counters = bytemuck::Zeroable::zeroed();
        for cpu in self.0.get(&0, 0).iter().flat_map(|values| values.iter()) {
            let sums: &mut [u64] = bytemuck::cast_slice_mut(bytemuck::bytes_of_mut(&mut total));
            sums.iter_mut()
                .zip(bytemuck::cast_slice(bytemuck::bytes_of(&cpu.0)))
                .for_each(|(sum, n): (_, &u64)| *sum += n);
        }
        total
    }
}

/// The end of a verifier log says why; the pages before it do not.
pub fn summary(error: &anyhow::Error) -> String {
    let text = format!("{error:#}");
    log::debug!("{text}");
    let lines: Vec<_> = text.lines().collect();
    if lines.len() <= 6 {
        lines.join(" ")
    } else {
        format!("{} ... {}", lines[0], lines[lines.len() - 5..].join(" "))
    }
}
