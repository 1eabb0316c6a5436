//! A process's part in a distributed job. Of its environment, only a rank's number is kept.

use crate::observation::Role;

/// The innermost launcher's comes first: torchrun's ranks all inherit the one that srun gave torchrun.
const RANK_VARIABLES: [&str; 5] = [
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "LOCAL_RANK",
    "SLURM_PROCID",
];

pub fn parse(environment: &[u8], arguments: &[u8], name: &str, is_fork: bool) -> Role {
    let rank_in = |variable: &&str| {
        let mut entries = environment.split(|byte| *byte == 0);
        let value = entries
            .find_map(|entry| entry.strip_prefix(variable.as_bytes())?.strip_prefix(b"="))?;
        str::from_utf8(value).ok()?.parse().ok()
    };
    let is_spawned = arguments
        .split(|byte| *byte == 0)
        .any(|word| word == b"--multiprocessing-fork");
    Role {
        rank: RANK_VARIABLES.iter().find_map(rank_in),
        is_worker: is_fork || is_spawned,
        // PyTorch names its workers so.
        loads_data: name == "pt_data_worker",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_launcher_names_the_rank() {
        let label =
            |environment, name, is_fork| parse(environment, b"python\0", name, is_fork).label();
        assert_eq!(
            label(b"SLURM_PROCID=0\0LOCAL_RANK=1\0RANK=9\0", "python", false).unwrap(),
            "rank 9"
        );
        assert_eq!(
            label(b"SLURM_PROCID=3\0", "pt_data_worker", true).unwrap(),
            "DataLoader worker of rank 3"
        );
        assert_eq!(label(b"RANK=secret\0RANKS=2\0", "python", true), None);
    }
}
