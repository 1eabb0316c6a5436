//! The store against kills, damage and its own limits.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use super::{Database, Retention};
use crate::observation::ROOT;
use crate::report::Report;

const WRITER_FOLDER: &str = "LEAKWATCH_TEST_WRITES_TO";

/// Of an ended job, as the first release saved it.
fn report(job_id: &str) -> Report {
    let saved: Report =
        serde_json::from_str(include_str!("../../../tests/fixtures/schema-1.report.json")).unwrap();
    Report {
        job_id: job_id.into(),
        ..saved
    }
}

fn job_ids(database: &Database) -> Vec<String> {
    database
        .list(ROOT)
        .unwrap()
        .into_iter()
        .map(|summary| summary.job_id)
        .collect()
}

#[test]
fn fifty_kills_during_writes_lose_no_saved_report() {
    if let Some(folder) = std::env::var_os(WRITER_FOLDER) {
        let (database, mut report) = (Database::open(Path::new(&folder)).unwrap(), report(""));
        loop {
            report.job_id = format!("job-{}", fastrand::u64(..));
            database.save_report(ROOT, &report).unwrap();
            println!("\nsaved {}", report.job_id);
        }
    }
    let (folder, mut saved, mut random) = (
        tempfile::tempdir().unwrap(),
        Vec::new(),
        fastrand::Rng::with_seed(1),
    );
    for _ in 0..50 {
        let mut writer = Command::new(std::env::current_exe().unwrap());
        writer
            .args(["--nocapture", "fifty_kills"])
            .env(WRITER_FOLDER, folder.path())
            .stdout(Stdio::piped());
        let mut writer = writer.spawn().unwrap();
        let lines = BufReader::new(writer.stdout.take().unwrap())
            .lines()
            .map_while(Result::ok);
        let mut confirmed = lines.filter_map(|line| Some(line.strip_prefix("saved ")?.to_owned()));
        saved.push(confirmed.next().unwrap());
        std::thread::sleep(std::time::Duration::from_micros(random.u64(..15_000)));
        writer.kill().unwrap();
        writer.wait().unwrap();
        saved.extend(confirmed);
    }
    let database = Database::open(folder.path()).unwrap();
    assert!(saved.iter().all(|job_id| {
        database
            .report(ROOT, job_id)
            .unwrap()
            .is_some_and(|report| !report.findings.is_empty())
    }));
    assert!(
        std::fs::read_dir(&folder)
            .unwrap()
            .flatten()
            .all(|entry| !entry.path().to_string_lossy().contains("corrupt"))
    );
}

#[test]
fn a_damaged_file_is_kept_and_its_whole_reports_are_rescued() {
    let folder = tempfile::tempdir().unwrap();
    let database = Database::open(folder.path()).unwrap();
    (0..60).for_each(|number| {
        database
            .save_report(ROOT, &report(&format!("job-{number}")))
            .unwrap()
    });
    drop(database);
    let path = folder.path().join("leakwatch.db");
    let mut damaged = std::fs::read(&path).unwrap();
    let middle = damaged.len() / 8192 * 4096;
    damaged[middle..middle + 8192].fill(0x55);
    std::fs::write(&path, &damaged).unwrap();

    assert!((54..60).contains(&job_ids(&Database::open(folder.path()).unwrap()).len()));
    assert!(
        std::fs::read_dir(&folder)
            .unwrap()
            .flatten()
            .any(|entry| std::fs::read(entry.path()).unwrap() == damaged)
    );
}

#[test]
fn the_size_cap_spares_suspects_longest_and_running_jobs_always() {
    let folder = tempfile::tempdir().unwrap();
    let database = Database::open(folder.path()).unwrap();
    database
        .save_report(
            ROOT,
            &Report {
                ended: None,
                ..report("running")
            },
        )
        .unwrap();
    database.save_report(ROOT, &report("suspected")).unwrap();
    (0..100).for_each(|number| {
        database
            .save_report(
                ROOT,
                &Report {
                    suspicion: None,
                    ..report(&format!("job-{number}"))
                },
            )
            .unwrap()
    });

    database
        .prune(Retention {
            seconds: 1e6,
            bytes: 100 << 10,
        })
        .unwrap();
    let kept = job_ids(&database);
    assert!(
        ["running", "suspected", "job-99"]
            .iter()
            .all(|id| kept.contains(&id.to_string()))
            && !kept.contains(&"job-0".into())
    );
    assert!(
        std::fs::metadata(folder.path().join("leakwatch.db"))
            .unwrap()
            .len()
            <= 100 << 10
    );
    database
        .prune(Retention {
            seconds: 0.0,
            bytes: u64::MAX,
        })
        .unwrap();
    assert_eq!(job_ids(&database), ["running"]);
}

#[test]
fn the_history_in_the_first_schema_can_still_be_read() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("leakwatch.db");
    std::fs::write(&path, include_bytes!("../../../tests/fixtures/schema-1.db")).unwrap();
    let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let adopt = "UPDATE histories SET boot_id = ?, job_id = 'running'";
    assert_eq!(
        rusqlite::Connection::open(path)
            .unwrap()
            .execute(adopt, [boot_id.trim()]),
        Ok(1)
    );
    let resumed = Database::open(folder.path())
        .unwrap()
        .resume(&[("running".into(), 0.0)])
        .unwrap();
    assert!(
        resumed[0]
            .1
            .as_ref()
            .is_some_and(|past| past.readings.points().len() > 20)
    );
}
