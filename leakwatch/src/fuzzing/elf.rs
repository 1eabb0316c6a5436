//! Opens any bytes as a binary, unwinds stacks through it, and names their frames.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;

use bytemuck::Zeroable;
use leakwatch_common::StackCapture;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::analysis::site::NamedStack;
use crate::arch::UnwindCache;
use crate::observation::PAGE_SIZE;
use crate::stacks::{self, AddressSpace, Binary, Symbolizer};
use crate::target::Regions;

const LOADED_AT: u64 = 0x7f00_0000_0000;
const STACK: u64 = 0x7ffc_0000_0000;
/// More than the code of `fuzz/seeds/binary.c`.
const CODE_BYTES: u64 = 256;

pub fn elf_file(bytes: &[u8]) {
    for stack in named_stacks(bytes).unwrap_or_default() {
        assert!(
            stack
                .frames
                .iter()
                .all(|frame| frame.module.as_deref() == Some("damaged.so"))
        );
    }
}

/// One from every few addresses of the code, each over a stack that is full of such addresses.
pub(super) fn named_stacks(bytes: &[u8]) -> Option<Vec<NamedStack>> {
    let mut file = File::from(memfd_create("damaged.so", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    let binary = Arc::new(Binary::open(file, "/damaged.so")?);
    let text = binary.text().map_or(0, |(address, _)| address);
    if let Some(address) = binary.exported("outer") {
        assert!(
            binary
                .bytes_at(address, 16)
                .is_none_or(|code| code.len() == 16)
        );
    }
    let maps = format!(
        "{LOADED_AT:x}-{:x} r-xp 0 00:01 7 /damaged.so",
        LOADED_AT + 16 * PAGE_SIZE
    );
    let space = AddressSpace::of_one(binary, &Regions::parse(maps.as_bytes())[0])?;
    let code = |offset: u64| {
        LOADED_AT
            .wrapping_add(text)
            .wrapping_add(offset % CODE_BYTES)
    };

    let mut capture = StackCapture {
        stack_pointer: STACK,
        frame_pointer: STACK + 64,
        pages: 1,
        ..Zeroable::zeroed()
    };
    for (index, word) in (0..).zip(capture.memory[..256].as_chunks_mut().0) {
        *word = code(index * 13).to_ne_bytes();
    }
    let mut cache = UnwindCache::default();
    let mut symbolizer = Symbolizer::default();
    let name = |offset| {
        capture.instruction_pointer = code(offset);
        let unwound = stacks::unwind(&space, &capture, &mut cache);
        let frames = unwound
            .frames
            .iter()
            .flat_map(|(binary, address)| symbolizer.frames(binary, *address));
        NamedStack::new(frames.map(Arc::new).collect(), !unwound.reached_the_end)
    };
    Some((0..CODE_BYTES).step_by(5).map(name).collect())
}
