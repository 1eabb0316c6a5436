//! Reads one object's length between scans, in a few system calls.

use super::buffers::Array;
use super::torch::Tensor;
use super::types::{LENGTH, is_alive};
use crate::observation::{ContainerId, LengthWord, Measure};
use crate::target::{Memory, Readable};

/// Reading an absent page would make the kernel map one.
struct Resident<'a>(&'a Memory);

impl Readable for Resident<'_> {
    fn read_into(&mut self, address: u64, buffer: &mut [u8]) -> Option<()> {
        let residency = self
            .0
            .residency(&(address..address.checked_add(buffer.len() as u64)?))?;
        residency
            .into_iter()
            .all(|is_resident| is_resident)
            .then(|| self.0.read(address, buffer))?
    }
}

impl ContainerId {
    /// `None` if something else lies there now, and 0 for a live object that has no length.
    pub fn length(&self, memory: &Memory) -> Option<u64> {
        let memory = &mut Resident(memory);
        let address = match self.length_word {
            LengthWord::InVariable { slot, .. } => memory.word(slot, 0)? & !7,
            _ => self.address,
        };
        let [references, kind, second]: [u64; 3] = memory.field(address, 0)?;
        if !is_alive(references) || kind != self.type_address {
            return None;
        }
        match self.length_word {
            LengthWord::Unknown => Some(0),
            LengthWord::Count(word) if word == address + u64::from(LENGTH) => Some(second),
            LengthWord::Count(word) => memory.word(word, 0),
            LengthWord::VectorEnd(word) => {
                let [start, end]: [u64; 2] = memory.field(word.checked_sub(8)?, 0)?;
                Some(end.checked_sub(start)? / 8)
            }
            LengthWord::InVariable { slot, measure } => {
                let length = measure_of(memory, address, measure)?;
                // Had the variable been rebound meanwhile, that would be of a freed object.
                (memory.word(slot, 0)? & !7 == address).then_some(length)
            }
        }
    }
}

fn measure_of(memory: &mut Resident, address: u64, measure: Measure) -> Option<u64> {
    match measure {
        Measure::Length => memory.word(address, LENGTH),
        Measure::Array => Some(Array::read(memory, address)?.extent_bytes),
        Measure::Tensor {
            vtables,
            depth_offset,
        } => {
            let (_, tensor) = Tensor::of_object(memory, vtables, address)?;
            let grad_fn = match tensor.grad_fn_word() {
                Some(word) => memory.word(word, 0)?,
                None => 0,
            };
            let depth = match depth_offset {
                Some(offset) if grad_fn != 0 => memory.word(grad_fn, offset)?,
                _ => 0,
            };
            tensor.storage.bytes.checked_add(depth)
        }
    }
}
