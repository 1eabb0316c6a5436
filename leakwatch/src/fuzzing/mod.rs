//! What must hold of our own parsers for any input. The fuzz targets and the property tests both call these.

mod elf;
mod glibc;
mod heap;

pub use self::elf::elf_file;
pub use self::glibc::glibc_heap;
pub use self::heap::object_graph;
use crate::api::Query;
use crate::config::Options;
use crate::daemon::queries::{Terms, refusal};
use crate::python::lines;
use crate::target::Regions;
use crate::target::proc_text::{self, Stat, Table};
use crate::units;

pub fn line_tables(bytes: &[u8]) {
    for (minor, first_line) in [(9, 1), (10, 70_000), (12, u32::MAX)] {
        assert!(lines::decode(minor, bytes, first_line).is_sorted_by_key(|run| run.end));
    }
}

pub fn proc_text(bytes: &[u8]) {
    let table = Table(bytes.to_vec());
    let _ = (
        Stat::parse(bytes),
        table.counters(),
        proc_text::mounts(bytes),
    );
    assert!(
        table
            .rollup()
            .is_none_or(|rollup| rollup.private <= rollup.proportional)
    );
    let regions = Regions::parse(bytes);
    for region in regions.iter() {
        assert!(!region.range.is_empty());
        assert!(
            regions
                .containing(region.range.start)
                .is_none_or(|found| found.range.contains(&region.range.start))
        );
    }
}

pub fn requests(bytes: &[u8]) {
    const TERMS: Terms = Terms {
        min_growth: 1,
        max_user_budget: 0.05,
    };
    if let Ok(Query::Inspect {
        seconds: Some(seconds),
        budget: Some(budget),
        ..
    }) = serde_json::from_slice(bytes)
        && refusal(1000, seconds, budget, TERMS).is_none()
    {
        assert!(
            budget > 0.0 && budget <= TERMS.max_user_budget && seconds > 0.0 && seconds <= 3600.0
        );
    }
}

pub fn config(bytes: &[u8]) {
    if let Err(message) = Options::parse(bytes) {
        assert!(
            message.starts_with("line ") || message.contains("rule"),
            "{message}"
        );
    }
    let text = String::from_utf8_lossy(bytes);
    assert!(
        units::parse_duration(&text)
            .ok()
            .is_none_or(|seconds| seconds > 0.0 && seconds.is_finite())
    );
    assert!(
        units::parse_percent(&text)
            .ok()
            .is_none_or(|share| share > 0.0 && share <= 1.0)
    );
    assert!(units::parse_size(&text) != Ok(0));
    let _ = units::parse_past_time(&text).map(units::date);
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed, TestRunner};

    /// Each case is one of `samples`, with some of its bytes replaced, added or removed.
    fn holds(property: fn(&[u8]), cases: u32, samples: &[Vec<u8>]) {
        let mut runner = TestRunner::new(Config {
            cases,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        });
        let edits = vec(
            (
                any::<prop::sample::Index>(),
                0..3_usize,
                prop_oneof![
                    vec(any::<u8>(), 0..3),
                    "[0-9e. %-]{0,20}".prop_map(String::into_bytes)
                ],
            ),
            0..5,
        );
        let outcome = runner.run(
            &(prop::sample::select(samples.to_vec()), edits),
            |(mut bytes, edits)| {
                for (place, removed, added) in edits {
                    let start = place.index(bytes.len() + 1);
                    bytes.splice(start..(start + removed).min(bytes.len()), added);
                }
                property(&bytes);
                Ok(())
            },
        );
        outcome.unwrap();
    }

    fn noise(count: usize, length: usize) -> Vec<Vec<u8>> {
        let mut random = fastrand::Rng::with_seed(1);
        (0..count)
            .map(|_| (0..length).map(|_| random.u8(..)).collect())
            .collect()
    }

    #[test]
    fn any_line_table_gives_ordered_runs() {
        holds(super::line_tables, 5000, &noise(500, 80));
    }

    #[test]
    fn any_proc_text_is_read_or_refused() {
        let read = |name| std::fs::read(format!("/proc/self/{name}")).unwrap();
        holds(
            super::proc_text,
            5000,
            &["stat", "status", "smaps_rollup", "maps", "mountinfo"].map(read),
        );
    }

    #[test]
    fn no_request_gets_a_user_past_the_caps() {
        holds(
            super::requests,
            20_000,
            &[br#"{"query":"inspect","pid":1,"seconds":20,"budget":0.05}"#.to_vec()],
        );
    }

    #[test]
    fn any_config_is_read_or_its_mistake_is_named() {
        let shipped = include_str!("../../../deploy/leakwatch.toml")
            .lines()
            .filter(|line| line.contains(" = ") || line.contains("[["));
        let every_key = shipped
            .map(|line| format!("{}\n", line.trim_start_matches("# ")))
            .collect::<String>()
            .replace("postgres", "root");
        assert!(crate::config::Options::parse(every_key.as_bytes()).is_ok());
        holds(
            super::config,
            10_000,
            &[
                every_key.into(),
                "1.5 GiB".into(),
                "2m".into(),
                "1 %".into(),
                "2026-01-31 03:00".into(),
            ],
        );
    }

    #[test]
    fn a_damaged_glibc_heap_is_walked_to_an_end() {
        holds(
            super::glibc_heap,
            3000,
            &[noise(1000, 64 + 9 * 4), noise(1000, 64 + 9 * 40)].concat(),
        );
    }

    /// As `cargo xtask fuzz` builds it.
    fn seed_binary() -> Vec<u8> {
        let folder = tempfile::tempdir().unwrap();
        let built = folder.path().join("binary.so");
        let mut compiler = std::process::Command::new("cc");
        compiler.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../fuzz/seeds"));
        // This keeps the checkout's path out of the file, so that the same bytes are damaged everywhere.
        compiler.env("PWD", "/proc/self/cwd");
        assert!(
            compiler
                .args(["@binary.flags", "-o"])
                .arg(&built)
                .status()
                .unwrap()
                .success()
        );
        std::fs::read(built).unwrap()
    }

    #[test]
    fn a_damaged_binary_is_unwound_and_named_or_refused() {
        let whole = seed_binary();
        let stacks = super::elf::named_stacks(&whole).unwrap();
        let frames: Vec<_> = stacks
            .iter()
            .flat_map(|stack| stack.frames.iter())
            .collect();
        assert!(
            frames
                .iter()
                .any(|frame| frame.function.as_deref() == Some("inlined") && frame.line.is_some())
        );
        assert!(
            stacks.iter().any(|stack| stack.frames.len() > 3),
            "the undamaged file is unwound"
        );

        // Bytes are overwritten in place: any that were added would shift every table, and leave none to read.
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let mut bytes = whole.clone();
            for _ in 0..random.usize(1..12) {
                let value = [0, 0x7f, 0x80, 0xff, random.u8(..), random.u8(..)][random.usize(..6)];
                let length = [1, 1, 4, 8][random.usize(..4)];
                let start = random.usize(..whole.len() - length);
                bytes[start..start + length].fill(value);
            }
            super::elf_file(&bytes);
        }
        for length in (0..whole.len()).step_by(61) {
            super::elf_file(&whole[..length]);
        }
    }

    #[test]
    fn a_damaged_object_graph_is_walked_to_an_end() {
        holds(super::object_graph, 100, &noise(100, 9 * 200));
    }
}
