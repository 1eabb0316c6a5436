//! Which processes make up one job, and what the job is called.

use crate::observation::Pid;

/// Programs that start jobs without being part of them.
const LAUNCHERS: [&str; 27] = [
    "sh",
    "bash",
    "dash",
    "ash",
    "zsh",
    "fish",
    "ksh",
    "csh",
    "tcsh",
    "tmux",
    "screen",
    "busybox",
    "sshd",
    "sshd-session",
    "login",
    "su",
    "sudo",
    "systemd",
    "init",
    "cron",
    "crond",
    "tini",
    "docker-init",
    "slurmd",
    "conmon",
    "supervisord",
    "leakwatch",
];

/// `program` is the executable's name, and `name` the kernel's `comm`, which shows a script's.
pub fn is_launcher(program: &str, name: &str) -> bool {
    LAUNCHERS.contains(&program)
        || ["jupyter", "containerd-shim", "supervisord"]
            .iter()
            .any(|known| name.starts_with(known))
}

/// What a cgroup path says about the job in it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Enclosure {
    /// Everything in it is one job: a Slurm job or a Kubernetes pod.
    Allocation(String),
    /// It may host several jobs: a container or a systemd service.
    Host(String),
}

/// Its number, or from Slurm 26.05 on its SLUID: an `s` and 13 digits of base 32.
fn slurm_job(path: &str) -> Option<&str> {
    let is_sluid = |name: &str| {
        name.len() == 14
            && name.strip_prefix('s').is_some_and(|id| {
                id.bytes()
                    .all(|c| c.is_ascii_digit() || c.is_ascii_uppercase())
            })
    };
    let mut parts = path.split('/').skip_while(|part| !part.contains("slurm"));
    parts.find_map(|part| part.strip_prefix("job_").or(is_sluid(part).then_some(part)))
}

/// From `podUID`, `kubepods-QOS-podUID.slice` or `kubepods-QOS-podUID.slice:RUNTIME:CONTAINER`.
fn pod_uid(folder: &str) -> Option<String> {
    let (_, uid) = folder
        .split(':')
        .next()?
        .trim_end_matches(".slice")
        .rsplit_once("pod")?;
    let is_uid = uid.len() >= 32
        && uid
            .chars()
            .all(|c| c.is_ascii_hexdigit() || c == '-' || c == '_');
    is_uid.then(|| uid.replace('_', "-"))
}

fn enclosure(path: &str) -> Option<Enclosure> {
    let parts = || path.split('/');
    let slurm = slurm_job(path);
    // Seen from another pod's cgroup namespace, the path climbs only as far as the two share.
    let pod = parts()
        .filter(|_| path.contains("kubepods") || path.starts_with("/.."))
        .find_map(pod_uid);
    let container = parts().find_map(|part| {
        let id = part.trim_end_matches(".scope").rsplit(['-', ':']).next()?;
        (id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit())).then(|| &id[..12])
    });
    let service = parts()
        .next_back()
        .and_then(|part| part.strip_suffix(".service"));
    // Below this, a user names cgroups as they like, and must not join another's job by that.
    if let Some(user) =
        parts().find_map(|part| part.strip_prefix("user@")?.strip_suffix(".service"))
    {
        let name = container
            .map(|id| format!("container-{id}"))
            .or(service.map(|name| format!("unit-{name}")));
        return name.map(|name| Enclosure::Host(format!("{name}@{user}")));
    }
    let allocation = slurm
        .map(|id| format!("slurm-{id}"))
        .or(pod.map(|uid| format!("pod-{uid}")));
    let host = container
        .map(|id| format!("container-{id}"))
        .or(service.map(|name| format!("unit-{name}")));
    allocation
        .map(Enclosure::Allocation)
        .or(host.map(Enclosure::Host))
}

/// The most telling of a process's cgroup paths.
pub fn enclosure_of<'a>(paths: impl Iterator<Item = &'a str>) -> Option<Enclosure> {
    paths.filter_map(enclosure).min()
}

pub struct Newcomer<'a> {
    pub pid: Pid,
    /// The executable's name: unlike `comm`, a process cannot change it.
    pub program: &'a str,
    pub is_launcher: bool,
    pub start_ticks: u64,
    pub enclosure: Option<&'a Enclosure>,
    /// `None` if the parent is not watched.
    pub parent: Option<Parent<'a>>,
}

pub struct Parent<'a> {
    pub job_id: &'a str,
    /// A launcher that no job started. A shell that a job runs, as system() does, passes that job on.
    pub starts_jobs: bool,
    pub enclosure: Option<&'a Enclosure>,
}

/// Made only of facts that outlast the daemon, so that it is the same after a restart.
pub fn job_id(process: &Newcomer) -> String {
    let own = || {
        let name: String = process
            .program
            .chars()
            .map(|c| {
                if c.is_ascii_alphanumeric() || c == '.' {
                    c
                } else {
                    '_'
                }
            })
            .collect();
        format!("{name}-{}-{}", process.pid, process.start_ticks)
    };
    let inside = process
        .parent
        .as_ref()
        .filter(|parent| parent.enclosure == process.enclosure);
    match (process.enclosure, inside) {
        (Some(Enclosure::Allocation(id)), _) => id.clone(),
        (_, Some(parent)) if !parent.starts_jobs => parent.job_id.to_owned(),
        (Some(Enclosure::Host(id)), None) if process.parent.is_some() && !process.is_launcher => {
            id.clone()
        }
        (Some(Enclosure::Host(id)), _) => format!("{id}-{}", own()),
        (None, _) => own(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cgroup_paths_name_jobs() {
        let hex = "0123456789abcdef".repeat(4);
        let uid = "1f0e2d3c-0000-4000-8000-00000000abcd";
        for (path, id) in [
            (
                "/slurm/uid_1000/job_88123/step_0".to_owned(),
                "slurm-88123".to_owned(),
            ),
            (
                "/system.slice/slurmstepd.scope/job_7/step_batch/user".into(),
                "slurm-7".into(),
            ),
            (
                "/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0/user/task_0".into(),
                "slurm-sEKNKTV3WPV500".into(),
            ),
            (
                "/system.slice/n1_slurmstepd.scope/sEKNKTV3WPV500/step_batch/slurm".into(),
                "slurm-sEKNKTV3WPV500".into(),
            ),
            (
                format!(
                    "/system.slice/containerd.service/kubepods-burstable-pod{}.slice:cri-containerd:{hex}",
                    uid.replace('-', "_")
                ),
                format!("pod-{uid}"),
            ),
            (format!("/../../pod{uid}/{hex}"), format!("pod-{uid}")),
            (
                format!("/kubepods/burstable/pod{uid}/{hex}"),
                format!("pod-{uid}"),
            ),
            (
                format!(
                    "/kubepods.slice/kubepods-pod{}.slice/cri-containerd-{hex}.scope",
                    uid.replace('-', "_")
                ),
                format!("pod-{uid}"),
            ),
        ] {
            assert_eq!(enclosure(&path), Some(Enclosure::Allocation(id)));
        }
        assert_eq!(
            enclosure(&format!("/system.slice/docker-{hex}.scope")),
            Some(Enclosure::Host("container-0123456789ab".into()))
        );
        assert_eq!(
            enclosure("/system.slice/train.service"),
            Some(Enclosure::Host("unit-train".into()))
        );
        assert_eq!(
            enclosure(&format!(
                "/system.slice/containerd.service/system.slice:docker:{hex}"
            )),
            Some(Enclosure::Host("container-0123456789ab".into()))
        );
        assert_eq!(enclosure("/system.slice/slurmstepd.scope/system"), None);
        assert_eq!(
            enclosure(
                "/user.slice/user-7.slice/user@7.service/slurmstepd.scope/sEKNKTV3WPV500/step_0"
            ),
            None
        );
        assert_eq!(
            enclosure("/user.slice/user-1000.slice/session-3.scope"),
            None
        );
    }

    #[test]
    fn a_shell_separates_jobs_and_any_other_parent_passes_its_own_on() {
        let id = |pid, starts_jobs| {
            let parent = Some(Parent {
                job_id: "parent",
                starts_jobs,
                enclosure: None,
            });
            job_id(&Newcomer {
                pid,
                program: "python",
                is_launcher: false,
                start_ticks: 9,
                enclosure: None,
                parent,
            })
        };
        assert_eq!(
            [id(5, true), id(6, true), id(7, false)],
            ["python-5-9", "python-6-9", "parent"]
        );
    }
}
