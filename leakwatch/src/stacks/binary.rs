//! An ELF file that a process maps. It is mapped, not read: libtorch alone has 17 MiB of unwind tables.

use std::collections::HashMap;
use std::fs::File;
use std::ops::{Deref, Range};
use std::sync::{Arc, Weak};

use framehop::ExplicitModuleSectionInfo;
use object::read::elf::ElfFile64;
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol};

use super::truncation::MappedFile;
use crate::health::ReadFailure;
use crate::observation::FileId;
use crate::target::{FileError, Process, Region};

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
        Some(Self {
            path: path.to_owned(),
            file,
            map,
            segments,
        })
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
        let overlap = |bytes: &Range<u64>| {
            bytes
                .end
                .min(mapped_end)
                .saturating_sub(bytes.start.max(region.offset))
        };
        let (address, bytes) = self
            .segments
            .iter()
            .max_by_key(|(_, bytes)| overlap(bytes))?;
        Some(
            region
                .range
                .start
                .wrapping_sub(region.offset)
                .wrapping_add(bytes.start)
                .wrapping_sub(*address),
        )
    }

    pub fn file_offset(&self, address: u64) -> Option<u64> {
        self.segments.iter().find_map(|(start, bytes)| {
            Some(bytes.start.checked_add(address.checked_sub(*start)?)?)
                .filter(|offset| bytes.contains(offset))
        })
    }

    pub fn bytes_at(&self, address: u64, length: usize) -> Option<&[u8]> {
        self.map
            .get(self.file_offset(address)? as usize..)?
            .get(..length)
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
        let stored = section
            .compressed_file_range()
            .ok()
            .filter(|stored| stored.compressed_size > 0)?;
        let bytes = if stored.format == object::CompressionFormat::None {
            let range =
                stored.offset as usize..stored.offset.checked_add(stored.compressed_size)? as usize;
            self.map.get(range.clone())?;
            Bytes::Mapped(self.map.clone(), range)
        } else if stored.uncompressed_size <= MAX_DECOMPRESSED_BYTES {
            Bytes::Owned(section.uncompressed_data().ok()?.into())
        } else {
            return None;
        };
        Some((
            section.address()..section.address().saturating_add(section.size()),
            bytes,
        ))
    }

    pub(super) fn unwind_sections(&self) -> ExplicitModuleSectionInfo<Bytes> {
        let (eh_frame_svma, eh_frame) = self.section(".eh_frame").unzip();
        let (eh_frame_hdr_svma, eh_frame_hdr) = self.section(".eh_frame_hdr").unzip();
        let (text_svma, text) = self.section(".text").unzip();
        let debug_frame = eh_frame
            .is_none()
            .then(|| Some(self.section(".debug_frame")?.1))
            .flatten();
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
        self.segments
            .first()
            .map_or(0, |(address, bytes)| address.saturating_sub(bytes.start))
    }
}

/// A file, with its size and time of change: a rebuilt extension may get its old inode.
type Version = (FileId, Option<(u64, i64, u32)>);

/// Shares each file among all processes that map it, for as long as one is sampled.
#[derive(Default)]
pub struct Binaries(HashMap<Version, Result<Weak<Binary>, FileError>>);

impl Binaries {
    /// `None` for what is no ELF file, such as generated code.
    pub(super) fn get(
        &mut self,
        process: &Process,
        region: &Region,
    ) -> Option<Result<Arc<Binary>, FileError>> {
        let version = (region.file?, process.mapped_version(region));
        match self
            .0
            .get(&version)
            .map(|known| known.as_ref().map(Weak::upgrade))
        {
            Some(Ok(Some(binary))) => return Some(Ok(binary)),
            Some(Err(error)) => return Some(Err(*error)),
            Some(Ok(None)) | None => {}
        }
        self.0.retain(|_, known| {
            !known
                .as_ref()
                .is_ok_and(|binary| binary.strong_count() == 0)
        });
        let path = region.path().to_owned();
        let opened = process
            .with_mapped_file(region, move |file| Binary::open(file, &path))
            .map(Arc::new);
        match opened {
            Ok(_) => {}
            Err(FileError::Denied) => ReadFailure::BinaryDenied.count(),
            Err(FileError::Hangs) => ReadFailure::BinaryHung.count(),
            Err(FileError::Unreadable) => return ReadFailure::BinaryDamaged.unless(None),
        }
        self.0.insert(
            version,
            opened.as_ref().map(Arc::downgrade).map_err(|error| *error),
        );
        Some(opened)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_rebuilt_in_place_is_read_anew_and_the_old_one_is_dropped() {
        let copy = tempfile::NamedTempFile::new().unwrap();
        std::fs::copy("/bin/true", &copy).unwrap();
        // SAFETY: the mapping is never read.
        let map = unsafe { memmap2::Mmap::map(copy.as_file()) }.unwrap();
        let (us, mut binaries) = (
            Process::open(std::process::id()).unwrap().0,
            Binaries::default(),
        );
        let region = us
            .regions()
            .unwrap()
            .containing(map.as_ptr() as u64)
            .unwrap()
            .clone();
        let old = binaries.get(&us, &region).unwrap().unwrap();
        assert!(Arc::ptr_eq(
            &old,
            &binaries.get(&us, &region).unwrap().unwrap()
        ));
        std::fs::write(&copy, std::fs::read("/bin/cat").unwrap()).unwrap();
        assert!(!Arc::ptr_eq(
            &old,
            &binaries.get(&us, &region).unwrap().unwrap()
        ));
        drop(old);
        binaries.get(&us, &region);
        assert_eq!(binaries.0.len(), 1);
    }
}
