//! What a job holds, in words and as text that fits a screen.

use std::cmp::Reverse;
use std::fmt::Write;

use super::{Style, count, printable, wrap};
use crate::report::{Holdings, Owner, Part, TensorGroup, label};
use crate::units;

const LISTED_OWNERS: usize = 8;
const LISTED_TENSOR_GROUPS: usize = 2;
const LISTED_BLOCK_SIZES: usize = 5;
const INDENT: &str = "            ";

pub fn size(bytes: u64) -> String {
    units::bytes(bytes as f64)
}

pub fn headline(holdings: &Holdings) -> String {
    let others = match holdings.processes.len() {
        0 | 1 => String::new(),
        all => format!(
            ", with {}",
            count(all - 1, "more process", "more processes")
        ),
    };
    format!(
        "{} (pid {}{others}) holds {}",
        holdings.name,
        holdings.pid,
        size(holdings.memory_bytes)
    )
}

/// Largest first, without those that are empty.
pub fn parts(holdings: &Holdings) -> Vec<(Part, u64)> {
    let mut parts: Vec<_> = holdings
        .parts
        .iter()
        .map(|(part, bytes)| (*part, *bytes))
        .filter(|(_, bytes)| *bytes > 0)
        .collect();
    parts.sort_by_key(|(_, bytes)| Reverse(*bytes));
    parts
}

pub fn percent(bytes: u64, holdings: &Holdings) -> f64 {
    (100.0 * bytes as f64 / holdings.memory_bytes.max(1) as f64).round()
}

/// On the model and the GPU.
pub fn summaries(holdings: &Holdings) -> Vec<String> {
    let mut lines = Vec::new();
    for (place, is_gpu) in [("Model", false), ("Model on the GPU", true)] {
        let mut model = holdings.model.unwrap_or_default();
        let parts = model.parts().map(|(name, placed)| {
            (
                name,
                if is_gpu {
                    placed.gpu_bytes
                } else {
                    placed.host_bytes
                },
            )
        });
        let parts: Vec<_> = parts
            .into_iter()
            .filter(|(_, bytes)| *bytes > 0)
            .map(|(name, bytes)| format!("{name} {}", size(bytes)))
            .collect();
        lines.extend((!parts.is_empty()).then(|| format!("{place}: {}.", parts.join(", "))));
    }
    lines.extend(holdings.gpu.map(|gpu| {
        let used = gpu
            .used_bytes
            .map(|bytes| format!(", of {} according to NVML", size(bytes)));
        let other = gpu.other_bytes.map(|bytes| {
            format!(
                " The other {} is the context, PyTorch's cache if it has one, and what other libraries hold.",
                size(bytes)
            )
        });
        format!(
            "GPU: {} in tensors{}.{}",
            size(gpu.tensor_bytes),
            used.unwrap_or_default(),
            other.unwrap_or_default()
        )
    }));
    lines
}

pub fn weight(bytes: u64, gpu_bytes: u64) -> String {
    size(if gpu_bytes > bytes { gpu_bytes } else { bytes })
}

/// What follows an owner's path.
pub fn about(owner: &Owner, holdings: &Holdings) -> String {
    let mut parts = Vec::from_iter(owner.kind.as_ref().map(|kind| match owner.items {
        Some(items) => format!("{kind} of {}", units::grouped(items)),
        None => kind.clone(),
    }));
    if owner.gpu_bytes > owner.retained_bytes {
        parts.push("on the GPU".into());
    } else if owner.gpu_bytes > 0 {
        parts.push(format!("and {} on the GPU", size(owner.gpu_bytes)));
    }

    if owner.pid != holdings.pid {
        let process = holdings
            .processes
            .iter()
            .find(|process| process.pid == owner.pid);
        let role = process
            .and_then(|process| process.role.as_ref())
            .map(|role| format!(" [{role}]"));
        parts.push(format!("in pid {}{}", owner.pid, role.unwrap_or_default()));
    }
    parts.join(", ")
}

pub fn sharers(owner: &Owner) -> Option<String> {
    (!owner.shared_with.is_empty())
        .then(|| format!("also kept by {}", owner.shared_with.join(", ")))
}

pub fn tensors(group: &TensorGroup) -> String {
    let mut line = format!(
        "{} × {} {:?} {}",
        units::grouped(group.count),
        group.dtype.as_deref().unwrap_or("unknown dtype"),
        group.shape,
        group.device
    );
    let _ = write!(line, ", {}", size(group.storage_bytes));
    let notes = [
        group
            .is_view
            .then(|| "views, charged their whole storage".to_owned()),
        group
            .is_saved_for_backward
            .then(|| "saved for backward".to_owned()),
        group.grad_fn.as_ref().map(|name| format!("grad_fn={name}")),
    ];
    notes
        .into_iter()
        .flatten()
        .fold(line, |line, note| format!("{line}, {note}"))
}

/// Only where Python's objects leave much unexplained.
pub fn malloc_blocks(holdings: &Holdings) -> impl Iterator<Item = (String, String)> {
    let is_notable = holdings.python_objects == 0
        || percent(
            holdings.parts.get(&Part::Native).copied().unwrap_or(0),
            holdings,
        ) >= 50.0;
    let blocks = holdings.malloc_blocks.iter().filter(move |_| is_notable);
    blocks.map(|blocks| {
        (
            size(blocks.resident_bytes),
            format!(
                "{} × {}",
                units::grouped(blocks.count),
                size(blocks.block_bytes)
            ),
        )
    })
}

pub fn footer(holdings: &Holdings) -> String {
    format!(
        "One look at {}, of {} Python objects in {}.",
        units::date(holdings.unix_seconds),
        units::grouped(holdings.python_objects),
        units::duration(holdings.look_seconds)
    )
}

pub fn text(holdings: &Holdings, style: Style) -> String {
    let mut out = format!("{}\n", style.bold(&printable(&headline(holdings))));
    for (part, bytes) in parts(holdings) {
        let share = percent(bytes, holdings);
        if share > 0.0 || style.full {
            let _ = writeln!(out, "{:>10} {share:>3}%  {}", size(bytes), label(&part));
        }
        if let Some(advice) = holdings.advice.get(&part) {
            wrap(&mut out, &format!("{INDENT}     Fix: "), advice);
        }
    }
    for line in summaries(holdings) {
        wrap(&mut out, "", &line);
    }
    out.push('\n');
    owners(&mut out, holdings, LISTED_OWNERS, style);
    for (index, (bytes, blocks)) in malloc_blocks(holdings).take(LISTED_BLOCK_SIZES).enumerate() {
        let _ = writeln!(
            out,
            "{}{bytes:>10}  {blocks}",
            if index == 0 {
                "malloc's blocks by size:\n"
            } else {
                ""
            }
        );
    }
    for gap in &holdings.gaps {
        wrap(&mut out, "Not seen: ", &gap.message);
    }
    out + &style.dim(&footer(holdings)) + "\n"
}

pub fn owners(out: &mut String, holdings: &Holdings, most: usize, style: Style) {
    let is_large =
        |owner: &&Owner| owner.gpu_bytes > 0 || percent(owner.retained_bytes, holdings) >= 2.0;
    let listed = if style.full {
        holdings.owners.len()
    } else {
        holdings
            .owners
            .iter()
            .take(most)
            .take_while(is_large)
            .count()
    };
    let (listed, rest) = holdings.owners.split_at(listed);
    for (index, owner) in listed.iter().enumerate() {
        let path = style.paint("1;35", &printable(&owner.path));
        let line = format!(
            "{:>10}  {path}  {}",
            weight(owner.retained_bytes, owner.gpu_bytes),
            printable(&about(owner, holdings))
        );
        let _ = writeln!(out, "{}", line.trim_end());
        if let Some(sharers) = sharers(owner) {
            wrap(out, INDENT, &sharers);
        }
        let is_large = |group: &TensorGroup| {
            group.storage_bytes >= owner.retained_bytes.max(owner.gpu_bytes) / 20
        };
        let keeper = owner.tensors.iter().find(|group| {
            !is_large(group) && group.grad_fn.is_some() && !group.is_saved_for_backward
        });
        let large = owner
            .tensors
            .iter()
            .filter(|group| is_large(group))
            .take(LISTED_TENSOR_GROUPS);
        let groups: Vec<_> = if style.full {
            owner.tensors.iter().collect()
        } else {
            keeper.into_iter().chain(large).collect()
        };
        for group in groups {
            let _ = writeln!(out, "{INDENT}{}", style.dim(&printable(&tensors(group))));
        }
        if let Some(advice) = owner.advice.as_ref().filter(|_| {
            listed[..index]
                .iter()
                .all(|earlier| earlier.advice != owner.advice)
        }) {
            wrap(out, &format!("{INDENT}Fix: "), advice);
        }
    }
    if !rest.is_empty() {
        let bytes = rest
            .iter()
            .map(|owner| owner.retained_bytes)
            .fold(0, u64::saturating_add);
        let _ = writeln!(
            out,
            "{:>10}  {}",
            size(bytes),
            style.dim(&format!("in {} smaller (--full shows all)", rest.len()))
        );
    }
}
