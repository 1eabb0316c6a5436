//! The Prometheus view of a snapshot. It is built anew for each scrape, so what ended has no series.

use leakwatch_common::SYSCALL_NAMES;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};
use prometheus::{Encoder, TextEncoder};

use crate::engine::{JobView, Snapshot};
use crate::health::{ReadFailure, Stage};
use crate::observation::{Gpu, GpuCapacity};
use crate::report::label;
use crate::store::Store;

#[derive(Default)]
struct Families(Vec<MetricFamily>);

type Labels = Vec<(&'static str, String)>;

impl Families {
    /// Names that end in `_total` are counters.
    fn add(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, f64)>) {
        let is_counter = name.ends_with("_total");
        let metric = |(labels, value): (Labels, f64)| {
            let mut metric = Metric::default();
            let pair = |(name, value): (&str, String)| {
                let mut pair = LabelPair::default();
                pair.set_name(name.to_owned());
                pair.set_value(value);
                pair
            };
            metric.set_label(labels.into_iter().map(pair).collect());
            let (mut counter, mut gauge) = (Counter::default(), Gauge::default());
            counter.set_value(value);
            gauge.set_value(value);
            if is_counter {
                metric.set_counter(counter)
            } else {
                metric.set_gauge(gauge)
            }
            metric
        };
        let mut family = MetricFamily::default();
        family.set_name(format!("leakwatch_{name}"));
        family.set_help(help.to_owned());
        family.set_field_type(if is_counter {
            MetricType::COUNTER
        } else {
            MetricType::GAUGE
        });
        family.set_metric(series.into_iter().map(metric).collect());
        if !family.get_metric().is_empty() {
            self.0.push(family);
        }
    }

    /// A job for which `value` is unknown has no series.
    fn add_for_jobs(
        &mut self,
        name: &str,
        help: &str,
        jobs: &[JobView],
        value: impl Fn(&JobView) -> Option<f64>,
    ) {
        self.add(
            name,
            help,
            jobs.iter().filter_map(|job| {
                Some((vec![("job_id", job.summary.job_id.clone())], value(job)?))
            }),
        );
    }
}

fn process_labels(job: &JobView, pid: u32, name: &str, extra: (&'static str, String)) -> Labels {
    vec![
        ("pid", pid.to_string()),
        ("name", name.to_owned()),
        ("job_id", job.summary.job_id.clone()),
        extra,
    ]
}

pub fn encode(
    snapshot: &Snapshot,
    gpus: Option<&[Gpu]>,
    store: &Store,
) -> prometheus::Result<Vec<u8>> {
    let mut families = Families::default();
    add_jobs(&mut families, &snapshot.jobs);
    add_processes(&mut families, &snapshot.jobs);
    add_gpus(&mut families, snapshot, gpus);
    add_gpu_users(
        &mut families,
        if gpus.is_some() { &snapshot.jobs } else { &[] },
    );
    add_oom_kills(&mut families, snapshot);
    add_health(&mut families, snapshot, store);
    let mut text = Vec::new();
    TextEncoder::new().encode(&families.0, &mut text)?;
    Ok(text)
}

fn add_health(families: &mut Families, snapshot: &Snapshot, store: &Store) {
    let probes = snapshot.probes.iter().map(|(family, status)| {
        (
            vec![("probe", family.name().to_owned())],
            f64::from(status.is_ok()),
        )
    });
    families.add("probe_up", "Whether a family of probes is working.", probes);
    for (name, help, value) in [
        (
            "events_lost_total",
            "Events, stacks and processes that did not fit a kernel buffer.",
            snapshot.events_lost,
        ),
        (
            "jobs_omitted",
            "Jobs that have no series because of the cap.",
            snapshot.jobs_left_out as u64,
        ),
        (
            "jobs_waiting",
            "Growing jobs that wait for their turn to be sampled.",
            snapshot.jobs_waiting as u64,
        ),
        (
            "worker_failures_total",
            "Investigations whose worker crashed or stopped answering.",
            snapshot.worker_failures,
        ),
        (
            "store_up",
            "Whether reports can be saved.",
            store.is_up().into(),
        ),
        (
            "reports_lost_total",
            "Reports that were dropped because they could not be saved.",
            store.reports_lost(),
        ),
    ] {
        families.add(name, help, [(vec![], value as f64)]);
    }
    let failures = ReadFailure::LABELS
        .iter()
        .zip(snapshot.health.read_failures);
    let failures =
        failures.map(|(reason, count)| (vec![("reason", reason.to_string())], count as f64));
    families.add(
        "read_failures_total",
        "Reads of watched jobs that failed, which is routine for some reasons.",
        failures,
    );
    let stages = Stage::LABELS.iter().zip(snapshot.health.stage_seconds);
    let stages = stages.map(|(stage, seconds)| (vec![("stage", stage.to_string())], seconds));
    families.add(
        "stage_seconds_total",
        "Time that the daemon and its workers spent in each stage.",
        stages,
    );
    families.add(
        "build_info",
        "The daemon's version.",
        [(vec![("version", env!("CARGO_PKG_VERSION").to_owned())], 1.0)],
    );
}

fn add_oom_kills(families: &mut Families, snapshot: &Snapshot) {
    families.add(
        "oom_kills_total",
        "Watched processes that the OOM killer chose.",
        [(vec![], snapshot.oom_kill_count as f64)],
    );
    let kills = snapshot.oom_kills.iter().map(|kill| {
        (
            vec![
                ("job_id", kill.job_id.clone()),
                ("site", kill.site.clone().unwrap_or("unknown".into())),
            ],
            kill.unix_seconds,
        )
    });
    families.add(
        "job_oom_kill_timestamp_seconds",
        "When a process of a job was OOM-killed, for 15 minutes afterwards.",
        kills,
    );
}

fn add_jobs(families: &mut Families, jobs: &[JobView]) {
    let help = "Anonymous, shared and swapped memory of a job, with shared pages counted once.";
    families.add_for_jobs("job_memory_bytes", help, jobs, |job| {
        Some(job.summary.memory_bytes? as f64)
    });
    let help = "The highest memory of a job since it was first watched, between readings too.";
    families.add_for_jobs("job_peak_memory_bytes", help, jobs, |job| {
        Some(job.summary.peak_bytes? as f64)
    });
    let help = "A job's peak as a share of its cgroup's limit, or of the host's memory.";
    families.add_for_jobs("job_peak_limit_ratio", help, jobs, |job| {
        job.summary.peak_limit_ratio
    });
    let help = "How fast the floor of a job's memory rises; 0 while no growth shows.";
    families.add_for_jobs("job_growth_bytes_per_second", help, jobs, |job| {
        Some(job.summary.growth_bytes_per_second? as f64)
    });
    let help = "Whether a job's host memory is taken to leak.";
    families.add_for_jobs("job_leak_suspected", help, jobs, |job| {
        Some(job.summary.leak_suspected.into())
    });
    let help = "Whether a job's history says that it will reach its limit.";
    families.add_for_jobs("job_limit_alert", help, jobs, |job| {
        Some(job.summary.limit_alert.into())
    });
    let answers = jobs
        .iter()
        .map(|job| &job.summary)
        .filter(|job| job.holder.is_some() || job.top_site.is_some());
    let answers = answers.map(|job| {
        let parts = [
            ("holder", &job.holder),
            ("kept_at", &job.kept_at),
            ("site", &job.top_site),
            ("role", &job.role),
        ];
        let labels = parts
            .into_iter()
            .map(|(name, value)| (name, value.clone().unwrap_or_default()));
        (
            [("job_id", job.job_id.clone())]
                .into_iter()
                .chain(labels)
                .collect(),
            1.0,
        )
    });
    families.add(
        "job_answer_info",
        "The variable that keeps a job's growth, its storing line and the confirmed allocating line.",
        answers,
    );
    let help = "When a growing job will reach its tightest limit.";
    families.add_for_jobs("job_seconds_to_limit", help, jobs, |job| {
        Some(job.summary.seconds_to_limit? as f64)
    });
    let help = "The share of a job's time that leakwatch takes, estimated from counted events.";
    families.add_for_jobs("job_overhead_ratio", help, jobs, |job| {
        Some(job.overhead_ratio)
    });
    let sites = jobs.iter().flat_map(|job| {
        job.sites.iter().map(|((kind, site), rate)| {
            (
                vec![
                    ("job_id", job.summary.job_id.clone()),
                    ("kind", label(kind)),
                    ("site", site.clone()),
                ],
                *rate as f64,
            )
        })
    });
    families.add(
        "site_growth_bytes_per_second",
        "The growth of a job that comes from one line.",
        sites,
    );
    let help = "Processes of a job that have no series because of the cap.";
    families.add_for_jobs("job_processes_omitted", help, jobs, |job| {
        (job.processes_left_out > 0).then_some(job.processes_left_out as f64)
    });
}

fn add_processes(families: &mut Families, jobs: &[JobView]) {
    let processes = || {
        jobs.iter()
            .flat_map(|job| job.processes.iter().map(move |process| (job, process)))
    };
    let memory = processes().flat_map(|(job, process)| {
        let counters = process.counters;
        [
            ("anonymous", counters.anonymous),
            ("shared", counters.shared),
            ("swap", counters.swap),
            ("file", counters.file),
        ]
        .map(|(kind, bytes)| {
            (
                process_labels(job, process.pid, &process.name, ("type", kind.to_owned())),
                bytes as f64,
            )
        })
    });
    families.add(
        "process_memory_bytes",
        "Resident or swapped memory of a process, by type.",
        memory,
    );
    let roles = processes().filter_map(|(job, process)| {
        let mut labels = process_labels(
            job,
            process.pid,
            &process.name,
            ("role", process.role.label()?),
        );
        labels.push((
            "rank",
            process
                .role
                .rank
                .map(|rank| rank.to_string())
                .unwrap_or_default(),
        ));
        Some((labels, 1.0))
    });
    families.add(
        "process_info",
        "The rank and role of a process that has one.",
        roles,
    );
    let calls = processes().flat_map(|(job, process)| {
        let counts = SYSCALL_NAMES.into_iter().zip(process.calls);
        counts.map(|(call, count)| {
            (
                process_labels(
                    job,
                    process.pid,
                    &process.name,
                    ("syscall", call.to_owned()),
                ),
                count as f64,
            )
        })
    });
    families.add(
        "process_syscalls_total",
        "Memory system calls of a process since it was first watched.",
        calls,
    );
}

fn add_gpus(families: &mut Families, snapshot: &Snapshot, gpus: Option<&[Gpu]>) {
    families.add(
        "gpu_up",
        "Whether NVML answers.",
        [(vec![], f64::from(gpus.is_some()))],
    );
    let gpus = gpus.unwrap_or_default();
    let answering = gpus.iter().map(|gpu| {
        (
            vec![("gpu", gpu.name.clone())],
            f64::from(gpu.memory.is_some() && gpu.processes.is_some()),
        )
    });
    families.add("gpu_device_up", "Whether a GPU answers.", answering);
    let labels = |gpu: &Gpu| vec![("gpu", gpu.name.clone()), ("uuid", gpu.uuid.clone())];
    let memory = |pick: fn(GpuCapacity) -> u64| {
        gpus.iter()
            .filter_map(move |gpu| Some((labels(gpu), pick(gpu.memory?) as f64)))
    };
    families.add(
        "gpu_memory_used_bytes",
        "Memory in use on a GPU.",
        memory(|memory| memory.used),
    );
    families.add(
        "gpu_memory_capacity_bytes",
        "Memory that a GPU has.",
        memory(|memory| memory.total),
    );
    let of_others = gpus.iter().filter_map(|gpu| {
        Some((
            labels(gpu),
            *snapshot.gpu_bytes_of_others.get(&gpu.name)? as f64,
        ))
    });
    families.add(
        "gpu_memory_unwatched_bytes",
        "Memory on a GPU of processes that the daemon does not see.",
        of_others,
    );
}

fn add_gpu_users(families: &mut Families, jobs: &[JobView]) {
    let processes = jobs
        .iter()
        .flat_map(|job| job.processes.iter().map(move |process| (job, process)));
    let by_process = processes.flat_map(|(job, process)| {
        process.gpus.iter().filter_map(|(gpu, bytes)| {
            Some((
                process_labels(job, process.pid, &process.name, ("gpu", gpu.clone())),
                (*bytes)? as f64,
            ))
        })
    });
    families.add(
        "process_gpu_memory_bytes",
        "Memory that a process holds on a GPU.",
        by_process,
    );
    let help = "Memory that a job holds on all GPUs.";
    families.add_for_jobs("job_gpu_memory_bytes", help, jobs, |job| {
        Some(job.summary.gpu.as_ref()?.memory_bytes as f64)
    });
    let help = "How fast the floor of a job's GPU memory rises; 0 while no growth shows.";
    families.add_for_jobs("job_gpu_growth_bytes_per_second", help, jobs, |job| {
        Some(job.summary.gpu.as_ref()?.growth_bytes_per_second? as f64)
    });
    let help = "Whether a job's GPU memory is taken to leak.";
    families.add_for_jobs("job_gpu_leak_suspected", help, jobs, |job| {
        Some(job.summary.gpu.as_ref()?.leak_suspected.into())
    });
    let help = "When the first GPU of a growing job will be full.";
    families.add_for_jobs("job_gpu_seconds_to_limit", help, jobs, |job| {
        Some(job.summary.gpu.as_ref()?.seconds_to_limit? as f64)
    });
}
