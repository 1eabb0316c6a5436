//! A process's mappings, from `/proc/PID/maps`.

use std::ops::{Deref, Range};

use super::proc_text;
use crate::observation::FileId;

#[derive(Clone, Debug)]
pub struct Region {
    pub range: Range<u64>,
    pub offset: u64,
    pub file: Option<FileId>,
    pub writable: bool,
    pub executable: bool,
    pub shared: bool,
    name: String,
}

impl Region {
    fn parse(line: &str) -> Option<Self> {
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let mut fields = line.splitn(6, ' ');
        let ((start, end), permissions) = (fields.next()?.split_once('-')?, fields.next()?);
        let (offset, device) = (hex(fields.next()?)?, proc_text::device(fields.next()?, 16)?);
        let (inode, shared) = (fields.next()?.parse().ok()?, permissions.contains('s'));
        Some(Self {
            range: Some(hex(start)?..hex(end)?).filter(|range| !range.is_empty())?,
            offset,
            // The first System V segment has inode 0.
            file: (inode != 0 || shared).then_some(FileId { device, inode }),
            writable: permissions.contains('w'),
            executable: permissions.contains('x'),
            shared,
            name: fields.next().unwrap_or_default().trim_start().to_owned(),
        })
    }

    /// Or a name in brackets, such as `[heap]`.
    pub fn path(&self) -> &str {
        self.name.strip_suffix(" (deleted)").unwrap_or(&self.name)
    }

    pub(super) fn link_name(&self) -> String {
        format!("map_files/{:x}-{:x}", self.range.start, self.range.end)
    }
}

/// In order of address.
pub struct Regions(Vec<Region>);

impl Regions {
    pub fn parse(maps: &[u8]) -> Self {
        Self(
            String::from_utf8_lossy(maps)
                .split('\n')
                .filter_map(Region::parse)
                .collect(),
        )
    }

    pub fn containing(&self, address: u64) -> Option<&Region> {
        self.0
            .get(self.0.partition_point(|region| region.range.end <= address))
            .filter(|r| r.range.contains(&address))
    }
}

impl Deref for Regions {
    type Target = [Region];

    fn deref(&self) -> &[Region] {
        &self.0
    }
}
