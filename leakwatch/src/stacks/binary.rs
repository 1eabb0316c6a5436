//! An ELF file that a process maps. It is mapped, not read: libtorch alone has 17 MiB of unwind tables.

use std::collections::HashMap;
use std::fs::File;
use std::ops::{Deref, Range};
use std::sync::{Arc, Weak};

use framehop::ExplicitModuleSectionInfo;
use object::read::elf::ElfFile64;
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol};

use super::truncation::MappedFile;
use crate::observation::FileId;
use crate::target::{Process, Region};

pub(super) type Elf<'a> = ElfFile64<'a, object::Endianness>;

/// Part of a mapped file, or a section that had to be decompressed.
#[derive(Clone, Debug)]
pub enum Bytes {
    Mapped(Arc<MappedFile>, Range<usize>),
    Owned(Arc<[u8]>),
}

impl Default for Bytes {
    fn default() -> Self {
        Self::Owned(Arc::default())
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(map, range) => &map[range.clone()],
            Self::Owned(bytes) => bytes,
        }
    }
}

// SAFETY: the bytes live behind an `Arc`, so neither moving nor cloning this moves them.
unsafe impl stable_deref_trait::StableDeref for Bytes {}
// SAFETY: as above.
unsafe impl stable_deref_trait::CloneStableDeref for Bytes {}

pub struct Binary {
    pub path: String,
    file: File,
    map: Arc<MappedFile>,
    /// Each loaded segment's address in the file's own terms, and its bytes in the file.
    segments: Vec<(u64, Range<u64>)>,
}

impl Binary {
    pub fn open(file: File, path: &str) -> Option<Self> {
        let map = Arc::new(MappedFile::open(&file).ok()?);
        let segment = |segment: object::read::elf::ElfSegment64<_>| {
            let (offset, size) = segment.file_range();
            (segment.address(), offset..offset.saturating_add(size))
        };
        let segments = Elf::parse(&map[..]).ok()?.segments().map(segment).collect();
        Some(Self { path: path.to_owned(), file, map, segments })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or(&self.path)
    }

    pub(super) fn elf(&self) -> Option<Elf<'_>> {
        Elf::parse(&self.map[..]).ok()
    }

    /// What to add to the file's addresses to get those of a process that maps it as `region`.
    pub(super) fn bias(&self, region: &Region) -> Option<u64> {
        // A region starts at a page boundary, which may lie before its segment's first byte.
        let mapped_end = region.offset + (region.range.end - region.range.start);
        let overlap = |bytes: &Range<u64>| bytes.end.min(mapped_end).saturating_sub(bytes.start.max(region.offset));
        let (address, bytes) = self.segments.iter().max_by_key(|(_, bytes)| overlap(bytes))?;
        Some(region.range.start.wrapping_sub(region.offset).wrapping_add(bytes.start).wrapping_sub(*address))
    }

    pub fn file_offset(&self, address: u64) -> Option<u64> {
        self.segments.iter().find_map(|(start, bytes)| {
            Some(bytes.start.checked_add(address.checked_sub(*start)?)?).filter(|offset| bytes.contains(offset))
        })
    }

    pub fn bytes_at(&self, address: u64, length: usize) -> Option<&[u8]> {
        self.map.get(self.file_offset(address)? as usize..)?.get(..length)
    }

    /// The address of a symbol that this file defines for others.
    pub fn exported(&self, name: &str) -> Option<u64> {
        let elf = self.elf()?;
        let mut symbols = elf.dynamic_symbols();
        symbols
            .find(|symbol| !symbol.is_undefined() && symbol.name_bytes() == Ok(name.as_bytes()))
            .map(|symbol| symbol.address())
    }

    pub fn text(&self) -> Option<(u64, &[u8])> {
        let elf = self.elf()?;
        let text = elf.section_by_name(".text")?;
        Some((text.address(), text.data().ok()?))
    }

    /// A section's addresses and contents.
    pub(super) fn section(&self, name: &str) -> Option<(Range<u64>, Bytes)> {
        const MAX_DECOMPRESSED_BYTES: u64 = 96 << 20;
        let elf = self.elf()?;
        let section = elf.section_by_name(name)?;
        let stored = section.compressed_file_range().ok().filter(|stored| stored.compressed_size > 0)?;
        let bytes = if stored.format == object::CompressionFormat::None {
            let range = stored.offset as usize..stored.offset.checked_add(stored.compressed_size)? as usize;
            self.map.get(range.clone())?;
            Bytes::Mapped(self.map.clone(), range)
        } else if stored.uncompressed_size <= MAX_DECOMPRESSED_BYTES {
            Bytes::Owned(section.uncompressed_data().ok()?.into())
        } else {
            return None;
        };
        Some((section.address()..section.address().saturating_add(section.size()), bytes))
    }

    pub(super) fn unwind_sections(&self) -> ExplicitModuleSectionInfo<Bytes> {
        let (eh_frame_svma, eh_frame) = self.section(".eh_frame").unzip();
        let (eh_frame_hdr_svma, eh_frame_hdr) = self.section(".eh_frame_hdr").unzip();
        let (text_svma, text) = self.section(".text").unzip();
        let debug_frame = eh_frame.is_none().then(|| Some(self.section(".debug_frame")?.1)).flatten();
        ExplicitModuleSectionInfo {
            base_svma: self.base_address(),
            text_svma,
            text,
            eh_frame_svma,
            eh_frame,
            eh_frame_hdr_svma,
            eh_frame_hdr,
            debug_frame,
            ..Default::default()
        }
    }

    pub(super) fn base_address(&self) -> u64 {
        self.segments.first().map_or(0, |(address, bytes)| address.saturating_sub(bytes.start))
    }
}

/// Shares each file among all processes that map it, for as long as one is sampled.
#[derive(Default)]
pub struct Binaries(HashMap<FileId, Weak<Binary>>);

impl Binaries {
    pub(super) fn get(&mut self, process: &Process, region: &Region) -> Option<Arc<Binary>> {
        let id = region.file?;
        if let Some(binary) = self.0.get(&id).and_then(Weak::upgrade) {
            return Some(binary);
        }
        let binary = Arc::new(Binary::open(process.mapped_file(region).ok()?, region.path())?);
        self.0.insert(id, Arc::downgrade(&binary));
        Some(binary)
    }
}
