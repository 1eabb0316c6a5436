//! The schema, and every statement on it. Each write is one transaction.

use std::fs::{DirBuilder, File};
use std::io::Read;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use rusqlite::types::Value;
use rusqlite::{Connection, OpenFlags, OptionalExtension, params, params_from_iter};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::StoreError;
use crate::analysis::policy::job::History;
use crate::clock;
use crate::observation::{Seconds, Uid};
use crate::report::{Ending, Gap, GapCode, Report};
use crate::summary::ReportSummary;

type Result<T> = std::result::Result<T, StoreError>;

/// A job's id, with its history, or with its report and who may read that.
type Remembered = (String, Option<History>, Option<(Uid, Report)>);

pub const SCHEMA_VERSION: i64 = 1;
const FILE_NAME: &str = "leakwatch.db";
const MAX_LISTED: i64 = 1000;

/// `report` and `past` are gzipped JSON, whose checksum shows damage. `boot_id` scopes job ids,
/// which hold pids. `weight` says which reports go last when space runs out.
const SCHEMA: &str = "
    PRAGMA auto_vacuum = FULL;
    BEGIN;
    CREATE TABLE reports (
        id INTEGER PRIMARY KEY AUTOINCREMENT, boot_id TEXT NOT NULL, job_id TEXT NOT NULL, owner INTEGER NOT NULL,
        is_open INTEGER NOT NULL, weight INTEGER NOT NULL, saved REAL NOT NULL, summary TEXT NOT NULL, report BLOB NOT NULL
    );
    CREATE INDEX open_reports ON reports (job_id) WHERE is_open;
    CREATE TABLE histories (job_id TEXT PRIMARY KEY, boot_id TEXT NOT NULL, past BLOB NOT NULL);
    PRAGMA user_version = 1;
    COMMIT;
";

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub seconds: Seconds,
    pub bytes: u64,
}

pub struct Database {
    connection: Connection,
    boot_id: String,
}

fn pack(value: &impl Serialize) -> Result<Vec<u8>> {
    let packed = || -> std::io::Result<_> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        std::io::Write::write_all(&mut encoder, &serde_json::to_vec(value)?)?;
        encoder.finish()
    };
    packed().map_err(|error| StoreError::Other(error.to_string()))
}

fn unpack<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let mut json = Vec::new();
    let unpacked = GzDecoder::new(bytes)
        .read_to_end(&mut json)
        .and_then(|_| Ok(serde_json::from_slice(&json)?));
    unpacked.map_err(|error| StoreError::Corrupt(error.to_string()))
}

impl Database {
    fn connect(path: &Path, flags: OpenFlags) -> Result<(Self, i64)> {
        let connection =
            Connection::open_with_flags(path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
        connection.busy_timeout(Duration::from_secs(5))?;
        let found = connection.query_row("PRAGMA user_version", [], |row| row.get(0))?;
        if found > SCHEMA_VERSION {
            return Err(StoreError::Newer {
                path: path.to_owned(),
                found,
            });
        }
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
            .unwrap_or_default()
            .trim()
            .to_owned();
        Ok((
            Self {
                connection,
                boot_id,
            },
            found,
        ))
    }

    /// `None` if nothing was ever saved there.
    pub fn open_existing(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE_NAME);
        match File::open(&path) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(StoreError::Folder { path, cause }),
            // Writable, because a write that was cut short must be rolled back before anything is read.
            Ok(_) => Self::connect(&path, OpenFlags::SQLITE_OPEN_READ_WRITE)
                .map(|(database, version)| (version > 0).then_some(database)),
        }
    }

    /// A corrupt file is set aside, and the reports that can still be read are carried over.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE_NAME);
        let cause = match Self::open_whole(folder, &path) {
            Err(StoreError::Corrupt(cause)) => cause,
            result => return result,
        };
        let aside = PathBuf::from(format!(
            "{}.corrupt-{:.3}",
            path.display(),
            clock::unix_now()
        ));
        std::fs::rename(&path, &aside).map_err(|cause| StoreError::Folder {
            path: path.clone(),
            cause,
        })?;
        let database = Self::open_whole(folder, &path)?;
        let rescued = database.rescue(&aside);
        log::error!(
            "the database is corrupt ({cause}): it is kept as {}, and {rescued} reports were rescued",
            aside.display()
        );
        Ok(database)
    }

    fn open_whole(folder: &Path, path: &Path) -> Result<Self> {
        let mut options = File::options();
        options
            .create(true)
            .append(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW);
        let created = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)
            .and_then(|()| options.open(path));
        created.map(drop).map_err(|cause| StoreError::Folder {
            path: path.to_owned(),
            cause,
        })?;
        let (database, version) = Self::connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        if version == 0 {
            database.connection.execute_batch(SCHEMA)?;
        }
        match database
            .connection
            .query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0))?
        {
            verdict if verdict == "ok" => Ok(database),
            verdict => Err(StoreError::Corrupt(verdict)),
        }
    }

    /// Row by row, so that a bad page costs only its own rows.
    fn rescue(&self, damaged: &Path) -> usize {
        const MAX_MISSING_IN_A_ROW: i64 = 100_000;
        let Ok(old) = Connection::open_with_flags(damaged, OpenFlags::SQLITE_OPEN_READ_ONLY) else {
            return 0;
        };
        // This lets a file that is shorter than its header says be read.
        let _ = old.execute_batch("PRAGMA writable_schema = ON");
        let Ok(mut select) = old.prepare("SELECT * FROM reports WHERE id = ?") else {
            return 0;
        };
        let first = old
            .query_row("SELECT min(id) FROM reports", [], |row| row.get(0))
            .unwrap_or(1);
        let (mut rescued, mut last_found, mut id) = (0, first, first);
        let _ = self.connection.execute_batch("BEGIN");
        while id - last_found < MAX_MISSING_IN_A_ROW {
            if let Ok(values) = select.query_row([id], |row| {
                (0..9)
                    .map(|column| row.get(column))
                    .collect::<rusqlite::Result<Vec<Value>>>()
            }) && matches!(&values[8], Value::Blob(report) if unpack::<Report>(report).is_ok())
            {
                let insert = "INSERT INTO reports VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)";
                (rescued, last_found) = (
                    rescued
                        + self
                            .connection
                            .execute(insert, params_from_iter(values))
                            .unwrap_or(0),
                    id,
                );
            }
            id += 1;
        }
        self.connection
            .execute_batch("COMMIT")
            .map_or(0, |()| rescued)
    }

    /// A running job has one report, which each save replaces until one says that it ended.
    pub fn save_report(&self, owner: Uid, report: &Report) -> Result<()> {
        let open = "SELECT id FROM reports WHERE is_open AND job_id = ? AND boot_id = ?";
        let id = self
            .connection
            .query_row(open, [&report.job_id, &self.boot_id], |row| row.get(0))
            .optional()?;
        self.write_report(id, owner, report, clock::unix_now())
    }

    fn write_report(
        &self,
        id: Option<i64>,
        owner: Uid,
        report: &Report,
        saved: Seconds,
    ) -> Result<()> {
        let weight = u8::from(
            report.is_suspected()
                || report.death.is_some()
                || report.ended.is_some_and(|ending| ending.oom_killed),
        );
        let summary = serde_json::to_string(&ReportSummary::of(report, saved))
            .map_err(|error| StoreError::Other(error.to_string()))?;
        let values = params![
            id,
            self.boot_id,
            report.job_id,
            owner,
            report.ended.is_none(),
            weight,
            saved,
            summary,
            pack(report)?
        ];
        self.connection.execute(
            "INSERT OR REPLACE INTO reports VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            values,
        )?;
        Ok(())
    }

    pub fn save_past(&self, job_id: &str, past: Option<&History>) -> Result<()> {
        match past {
            Some(past) => self.connection.execute(
                "INSERT OR REPLACE INTO histories VALUES (?, ?, ?)",
                params![job_id, self.boot_id, pack(past)?],
            ),
            None => self
                .connection
                .execute("DELETE FROM histories WHERE job_id = ?", [job_id]),
        }?;
        Ok(())
    }

    /// Returns what is stored of the jobs that still run, and closes the reports of all others.
    pub fn resume(&self, running: &[(String, Seconds)]) -> Result<Vec<Remembered>> {
        // A service or a requeued job has the same id in each run.
        let goes_on = |job_id: &String, boot_id: &String, saved: Seconds| {
            *boot_id == self.boot_id
                && running
                    .iter()
                    .any(|(id, started)| id == job_id && *started <= saved)
        };
        let mut found = Vec::new();
        let mut open = self.connection.prepare(
            "SELECT job_id, boot_id, report, id, owner, saved FROM reports WHERE is_open",
        )?;
        let open: Vec<(String, String, Vec<u8>, i64, Uid, Seconds)> = open
            .query_map([], |row| row.try_into())?
            .collect::<rusqlite::Result<_>>()?;
        for (job_id, boot_id, report, id, owner, saved) in open {
            let Ok(mut report) = unpack::<Report>(&report) else {
                continue;
            };
            if goes_on(&job_id, &boot_id, saved) {
                found.push((job_id, None, Some((owner, report))));
                continue;
            }
            report.ended = Some(Ending {
                unix_seconds: saved,
                exit_code: None,
                signal: None,
                oom_killed: false,
            });
            report
                .limit
                .iter_mut()
                .for_each(|limit| limit.seconds_left = None);
            report.gaps.push(Gap::new(
                GapCode::EndNotSeen,
                "The job ended, or left the daemon's scope, while no daemon ran: when and how is unknown.",
            ));
            // On a full disk it stays open until the next start, which must not cost the others their history.
            let _ = self.write_report(Some(id), owner, &report, saved);
        }
        let mut histories = self
            .connection
            .prepare("SELECT job_id, boot_id, past FROM histories")?;
        let histories: Vec<(String, String, Vec<u8>)> = histories
            .query_map([], |row| row.try_into())?
            .collect::<rusqlite::Result<_>>()?;
        for (job_id, boot_id, past) in histories {
            match unpack(&past)
                .ok()
                .filter(|_| goes_on(&job_id, &boot_id, Seconds::INFINITY))
            {
                Some(past) => found.push((job_id, Some(past), None)),
                None => drop(self.save_past(&job_id, None)),
            }
        }
        Ok(found)
    }

    /// Past the size, reports of jobs that were not suspected and did not die of memory go first, oldest
    /// first. Those of running jobs stay.
    pub fn prune(&self, retention: Retention) -> Result<()> {
        self.connection.execute(
            "DELETE FROM reports WHERE NOT is_open AND saved < ?",
            [clock::unix_now() - retention.seconds],
        )?;
        let size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
        let report = "DELETE FROM reports WHERE id = (SELECT id FROM reports WHERE NOT is_open ORDER BY weight, saved LIMIT 1)";
        let history = "DELETE FROM histories WHERE rowid = (SELECT min(rowid) FROM histories)";
        while self
            .connection
            .query_row(size, [], |row| row.get::<_, i64>(0))? as u64
            > retention.bytes
            && (self.connection.execute(report, [])? > 0
                || self.connection.execute(history, [])? > 0)
        {}
        Ok(())
    }

    /// Newest first.
    pub fn list(&self, viewer: Uid) -> Result<Vec<ReportSummary>> {
        let mut select = self.connection.prepare(
            "SELECT id, summary FROM reports WHERE ? IN (0, owner) ORDER BY saved DESC LIMIT ?",
        )?;
        let summary = |row: rusqlite::Result<(i64, String)>| {
            let (id, json) = row?;
            Ok(ReportSummary {
                id,
                ..serde_json::from_str(&json)
                    .map_err(|error| StoreError::Corrupt(error.to_string()))?
            })
        };
        select
            .query_map(params![viewer, MAX_LISTED], |row| row.try_into())?
            .map(summary)
            .collect()
    }

    /// By its number, or the newest of a job.
    pub fn report(&self, viewer: Uid, id: &str) -> Result<Option<Report>> {
        let select = "SELECT report FROM reports WHERE ?1 IN (0, owner) AND ?2 IN (CAST(id AS TEXT), job_id) ORDER BY saved DESC";
        let packed: Option<Vec<u8>> = self
            .connection
            .query_row(select, params![viewer, id], |row| row.get(0))
            .optional()?;
        packed.map(|packed| unpack(&packed)).transpose()
    }
}
