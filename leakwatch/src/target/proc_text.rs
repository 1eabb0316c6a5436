//! Parsers of /proc's text. A process chooses its own name, so nothing here assumes UTF-8.

use crate::clock;
use crate::observation::{Counters, Pid, Rollup, Seconds};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stat {
    pub name: String,
    pub parent: Pid,
    pub start_ticks: u64,
    /// It has not exec'd since it was forked, so it may share pages with its parent.
    pub is_fork: bool,
    /// It leads a session that has a terminal.
    pub leads_terminal: bool,
    pub is_kernel_thread: bool,
    pub has_ended: bool,
    /// Minor ones.
    pub faults: u64,
    /// Where it ran last.
    pub cpu: u32,
    /// Each exec chooses another. 0 for a process that is not ours to read.
    pub stack_start: u64,
    pub wait_status: Option<i32>,
}

impl Stat {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        const FORKED_WITHOUT_EXEC: u64 = 0x40;
        const KERNEL_THREAD: u64 = 0x20_0000;
        // The name may hold parentheses and spaces; nothing after it does.
        let (open, close) = (
            bytes.iter().position(|b| *b == b'(')?,
            bytes.iter().rposition(|b| *b == b')')?,
        );
        let fields: Vec<_> = str::from_utf8(&bytes[close + 1..])
            .ok()?
            .split_ascii_whitespace()
            .collect();
        let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
        Some(Self {
            name: String::from_utf8_lossy(bytes.get(open + 1..close)?).into_owned(),
            parent: number(1)?.try_into().ok()?,
            start_ticks: number(19)?,
            is_fork: number(6)? & FORKED_WITHOUT_EXEC != 0,
            leads_terminal: bytes[..open].trim_ascii() == fields.get(3)?.as_bytes()
                && *fields.get(4)? != "0",
            is_kernel_thread: number(6)? & KERNEL_THREAD != 0,
            has_ended: matches!(fields[0], "Z" | "X") && number(17)? <= 1,
            faults: number(7)?,
            cpu: number(36).unwrap_or(0) as u32,
            stack_start: number(25).unwrap_or(0),
            wait_status: number(49).map(|status| status as i32),
        })
    }

    pub fn started_unix_seconds(&self) -> Seconds {
        clock::unix_boot_time() + self.started_since_boot()
    }

    pub fn started_since_boot(&self) -> Seconds {
        self.start_ticks as f64 / rustix::param::clock_ticks_per_second() as f64
    }
}

/// A file of `Key: value` or `key value` lines.
pub struct Table(pub Vec<u8>);

impl Table {
    pub fn from_file(path: impl AsRef<std::path::Path>) -> Option<Self> {
        std::fs::read(path).ok().map(Self)
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.0.split(|byte| *byte == b'\n').find_map(|line| {
            let (separator, value) = line.strip_prefix(key.as_bytes())?.split_first()?;
            b": "
                .contains(separator)
                .then(|| str::from_utf8(value).ok())
                .flatten()
        })
    }

    pub fn numbers(&self, key: &str) -> impl Iterator<Item = u64> {
        self.text(key)
            .unwrap_or_default()
            .split_ascii_whitespace()
            .map_while(|word| word.parse().ok())
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        self.numbers(key).next()
    }

    /// Of a value that is given in KiB.
    pub fn bytes(&self, key: &str) -> Option<u64> {
        self.number(key)?.checked_mul(1024)
    }

    /// `None` once the process has given up its memory.
    pub fn counters(&self) -> Option<Counters> {
        Some(Counters {
            anonymous: self.bytes("RssAnon")?,
            shared: self.bytes("RssShmem")?,
            file: self.bytes("RssFile")?,
            swap: self.bytes("VmSwap")?,
            address_space: self.bytes("VmSize")?,
            copied: 0,
        })
    }

    pub fn rollup(&self) -> Option<Rollup> {
        let swap = self.bytes("SwapPss")?;
        let proportional = self.bytes("Pss_Anon")?.checked_add(swap)?;
        // Shared memory that only this process maps is among its private pages too.
        let private = self
            .bytes("Private_Dirty")?
            .saturating_sub(self.bytes("Pss_Shmem")?)
            .saturating_add(swap);
        Some(Rollup {
            proportional,
            private: private.min(proportional),
        })
    }
}

pub struct Mount {
    pub device: u64,
    /// The part of the filesystem that is mounted.
    pub root: String,
    pub point: String,
    pub filesystem: String,
    pub options: String,
}

pub fn device(text: &str, radix: u32) -> Option<u64> {
    let (major, minor) = text.split_once(':')?;
    Some(rustix::fs::makedev(
        u32::from_str_radix(major, radix).ok()?,
        u32::from_str_radix(minor, radix).ok()?,
    ))
}

pub fn mounts(mountinfo: &[u8]) -> Vec<Mount> {
    let unescape = |path: &str| {
        path.replace("\\040", " ")
            .replace("\\011", "\t")
            .replace("\\134", "\\")
    };
    let mount = |line: &str| {
        let (mount, superblock) = line.split_once(" - ")?;
        let (mut mount, mut superblock) = (mount.split(' ').skip(2), superblock.split(' '));
        Some(Mount {
            device: device(mount.next()?, 10)?,
            root: unescape(mount.next()?),
            point: unescape(mount.next()?),
            filesystem: superblock.next()?.to_owned(),
            options: superblock.nth(1)?.to_owned(),
        })
    };
    String::from_utf8_lossy(mountinfo)
        .lines()
        .filter_map(mount)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_other_fields() {
        let stat = Stat::parse(b"7 (a) Z 1 \xff) S 42 7 7 0 -1 64 0 0 0 0 0 0 0 0 20 0 1 0 991 0")
            .unwrap();
        assert_eq!(
            (&*stat.name, stat.parent, stat.start_ticks),
            ("a) Z 1 \u{fffd}", 42, 991)
        );
        assert!(stat.is_fork && !stat.has_ended);
    }

    #[test]
    fn a_key_is_matched_whole() {
        let table = Table(b"Pss_Anon:  4 kB\nPss:  8 kB\nfile_mapped 1\nfile 2\n".to_vec());
        assert_eq!(
            (
                table.bytes("Pss"),
                table.number("file"),
                table.number("Swap")
            ),
            (Some(8192), Some(2), None)
        );
    }
}
