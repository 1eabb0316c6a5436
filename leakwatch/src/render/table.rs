//! The tables of running jobs and of saved reports.

use super::{printable, sentences};
use crate::summary::{JobSummary, ReportSummary};
use crate::units;

const SPARKLINE_WIDTH: usize = 12;
/// These columns are left out where no row has anything for them.
const OPTIONAL: [&str; 3] = ["ROLE", "HELD BY", "STORED AT"];
const UNKNOWN: &str = "-";

pub struct Column<Row> {
    pub title: &'static str,
    pub is_number: bool,
    /// On a narrow terminal, the highest go first.
    pub dispensable: u8,
    pub cell: fn(&Row) -> Option<String>,
}

impl<Row> Column<Row> {
    const fn text(title: &'static str, dispensable: u8, cell: fn(&Row) -> Option<String>) -> Self {
        Self {
            title,
            is_number: false,
            dispensable,
            cell,
        }
    }

    const fn number(
        title: &'static str,
        dispensable: u8,
        cell: fn(&Row) -> Option<String>,
    ) -> Self {
        Self {
            title,
            is_number: true,
            dispensable,
            cell,
        }
    }

    pub fn show(&self, row: &Row) -> String {
        (self.cell)(row).map_or(UNKNOWN.into(), |text| printable(&text))
    }

    pub fn width(&self, rows: &[Row]) -> usize {
        rows.iter()
            .map(|row| self.show(row).chars().count())
            .fold(self.title.len(), usize::max)
    }
}

fn growth(rate: Option<i64>) -> Option<String> {
    rate.map(|rate| {
        if rate == 0 {
            "0".into()
        } else {
            format!("{}/s", units::change(rate as f64))
        }
    })
}

fn short_site(site: &Option<String>) -> Option<String> {
    site.as_ref()?.rsplit('/').next().map(str::to_owned)
}

/// A range under 8 MiB is drawn as that, so that noise looks level.
fn sparkline(values: &[u64]) -> Option<String> {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let low = *values.iter().min()?;
    let range = (values.iter().max()? - low).max(8 << 20);
    let bar = |place: usize| {
        BARS[((values[place * (values.len() - 1) / (SPARKLINE_WIDTH - 1)] - low) * 7 / range)
            as usize]
    };
    Some((0..SPARKLINE_WIDTH).map(bar).collect())
}

fn state(job: &JobSummary) -> Option<String> {
    let state = match job.verdict {
        _ if job.limit_alert => "ALERT",
        _ if job.is_suspected() => "LEAK?",
        _ if job.is_growing() => "growing",
        verdict => return verdict.map(|verdict| crate::report::label(&verdict)),
    };
    Some(state.to_owned())
}

fn soonest_limit(job: &JobSummary) -> Option<String> {
    let soonest = job
        .seconds_to_limit
        .into_iter()
        .chain(job.gpu.as_ref().and_then(|gpu| gpu.seconds_to_limit))
        .min()?;
    Some(units::duration(soonest as f64))
}

/// The GPU's columns are left out where no job uses one.
pub fn job_columns(jobs: &[JobSummary]) -> Vec<Column<JobSummary>> {
    let mut columns: Vec<Column<JobSummary>> = vec![
        Column::number("PID", 0, |job| Some(job.pid.to_string())),
        Column::text("NAME", 2, |job| Some(job.name.clone())),
        Column::text("ROLE", 7, |job| job.role.clone()),
        Column::text("JOB", 9, |job| Some(job.job_id.clone())),
        Column::text("STATE", 5, state),
        Column::number("MEMORY", 3, |job| {
            Some(units::bytes(job.memory_bytes? as f64))
        }),
        Column::text("HISTORY", 7, |job| sparkline(&job.history_bytes)),
        Column::number("GROWTH", 0, |job| growth(job.growth_bytes_per_second)),
        Column::number("LIMIT IN", 4, soonest_limit),
        Column::number("GPU", 6, |job| {
            Some(units::bytes(job.gpu.as_ref()?.memory_bytes as f64))
        }),
        Column::number("GPU GROWTH", 8, |job| {
            growth(job.gpu.as_ref()?.growth_bytes_per_second)
        }),
        Column::text("HELD BY", 4, |job| job.holder.clone()),
        Column::text("STORED AT", 2, |job| short_site(&job.kept_at)),
        Column::text("TOP LINE", 1, |job| short_site(&job.top_site)),
    ];
    columns.retain(|column| {
        !OPTIONAL.contains(&column.title) || jobs.iter().any(|job| (column.cell)(job).is_some())
    });
    columns.retain(|column| {
        !column.title.starts_with("GPU") || jobs.iter().any(|job| job.gpu.is_some())
    });
    columns
}

fn plain<Row>(columns: &[Column<Row>], rows: &[Row]) -> String {
    let widths: Vec<_> = columns.iter().map(|column| column.width(rows)).collect();
    let line = |cell: &dyn Fn(&Column<Row>) -> String| {
        let pad = |(column, width): (&Column<Row>, &usize)| {
            if column.is_number {
                format!("{:>width$}", cell(column))
            } else {
                format!("{:width$}", cell(column))
            }
        };
        columns
            .iter()
            .zip(&widths)
            .map(pad)
            .collect::<Vec<_>>()
            .join("  ")
            .trim_end()
            .to_owned()
            + "\n"
    };
    line(&|column| column.title.into())
        + &rows
            .iter()
            .map(|row| line(&|column| column.show(row)))
            .collect::<String>()
}

pub fn jobs(jobs: &[JobSummary]) -> String {
    plain(&job_columns(jobs), jobs)
}

/// A process that the user may have meant.
pub struct Candidate {
    pub pid: crate::observation::Pid,
    pub parent: crate::observation::Pid,
    pub bytes: u64,
    pub name: String,
    pub arguments: Vec<String>,
}

pub fn candidates(candidates: &[Candidate]) -> String {
    let columns: [Column<Candidate>; 3] = [
        Column::number("PID", 0, |process| Some(process.pid.to_string())),
        Column::number("MEMORY", 0, |process| {
            Some(crate::units::bytes(process.bytes as f64))
        }),
        Column::text("COMMAND", 0, |process| {
            Some(process.arguments.join(" ").chars().take(100).collect())
        }),
    ];
    plain(&columns, candidates)
}

pub fn saved_reports(reports: &[ReportSummary]) -> String {
    if reports.is_empty() {
        return "No reports are saved: the daemon saves one for each job that grows, spikes or dies for lack of memory.\n".into();
    }
    let fate = |report: &ReportSummary| {
        let ending = report
            .ended
            .as_ref()
            .map_or("running".into(), sentences::how_it_ended);
        Some(format!(
            "{}{}",
            ending.trim_start_matches("was "),
            if report.leak_suspected {
                ", suspected"
            } else {
                ""
            }
        ))
    };
    let mut columns: Vec<Column<ReportSummary>> = vec![
        Column::number("ID", 0, |report| Some(report.id.to_string())),
        Column::text("SAVED", 0, |report| {
            Some(units::date(report.saved_unix_seconds))
        }),
        Column::text("JOB", 0, |report| Some(report.job_id.clone())),
        Column::text("FATE", 0, fate),
        Column::number("MEMORY", 0, |report| {
            Some(units::bytes(report.memory_bytes? as f64))
        }),
        Column::number("PEAK", 0, |report| {
            Some(units::bytes(report.peak_bytes? as f64))
        }),
        Column::number("GROWTH", 0, |report| growth(report.growth_bytes_per_second)),
        Column::number("GPU GROWTH", 0, |report| {
            growth(report.gpu_growth_bytes_per_second)
        }),
        Column::text("HELD BY", 0, |report| report.holder.clone()),
        Column::text("STORED AT", 0, |report| short_site(&report.kept_at)),
        Column::text("TOP LINE", 0, |report| short_site(&report.top_site)),
    ];
    columns.retain(|column| {
        !(column.title.starts_with("GPU") || OPTIONAL.contains(&column.title))
            || reports.iter().any(|report| (column.cell)(report).is_some())
    });
    plain(&columns, reports)
}
