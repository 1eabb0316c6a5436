//! What the readers of allocator headers need of a job's memory, so that they run on a fake one too.

use std::ops::Range;

pub trait MemorySource {
    /// Fills all of `buffer`, or fails.
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()>;

    /// For each page that the range touches.
    fn residency(&self, range: &Range<u64>) -> Option<Vec<bool>>;

    fn value<T: bytemuck::Pod>(&self, address: u64) -> Option<T> {
        let mut value = T::zeroed();
        self.read(address, bytemuck::bytes_of_mut(&mut value))
            .map(|()| value)
    }

    /// For a guess at an address: reading an absent page would make the kernel map one.
    fn resident_value<T: bytemuck::Pod>(&self, address: u64) -> Option<T> {
        self.residency(&(address..address.checked_add(1)?))?[0].then(|| self.value(address))?
    }
}
