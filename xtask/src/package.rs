//! `cargo xtask package`: a .deb and a tarball of the same files, in `target/package`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{self, cargo, output, run};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const CONFIG: &str = "etc/leakwatch/leakwatch.toml";

/// The daemon watches the whole host, so it is left to the operator to start it.
const SCRIPTS: [(&str, &str); 3] = [
    ("postinst", "[ ! -d /run/systemd/system ] || { systemctl daemon-reload; systemctl try-restart leakwatch; }"),
    ("prerm", "[ \"$1\" != remove ] || [ ! -d /run/systemd/system ] || systemctl disable --now leakwatch"),
    ("postrm", "[ \"$1\" != purge ] || rm -rf \"$DPKG_ROOT/var/lib/leakwatch\""),
];

fn write(path: PathBuf, contents: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    fs::create_dir_all(path.parent().context("a file has a folder")?)?;
    fs::write(&path, contents)?;
    Ok(fs::set_permissions(path, Permissions::from_mode(mode))?)
}

fn files_in(folder: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
    Ok(fs::read_dir(folder)?.flatten().map(|entry| entry.path()).filter(|path| path.is_file()).collect())
}

fn stage(root: &Path, generated: &Path) -> Result<()> {
    let install = |source: &Path, folder: &str| {
        write(root.join(folder).join(source.file_name().unwrap_or_default()), fs::read(source)?, 0o644)
    };
    write(root.join("usr/bin/leakwatch"), fs::read(shell::build_leakwatch()?)?, 0o755)?;
    run(Command::new("strip").arg(root.join("usr/bin/leakwatch")))?;
    install(Path::new("deploy/leakwatch.toml"), "etc/leakwatch")?;
    install(Path::new("deploy/leakwatch.service"), "lib/systemd/system")?;
    fs::create_dir_all(generated)?;
    run(cargo("run --release --locked --package leakwatch --example manual --").arg(generated))?;
    write(
        root.join("usr/share/bash-completion/completions/leakwatch"),
        fs::read(generated.join("leakwatch.bash"))?,
        0o644,
    )?;
    install(&generated.join("_leakwatch"), "usr/share/zsh/vendor-completions")?;
    install(&generated.join("leakwatch.fish"), "usr/share/fish/vendor_completions.d")?;
    for page in
        files_in(generated)?.into_iter().filter(|path| path.extension().is_some_and(|extension| extension == "1"))
    {
        run(Command::new("gzip").arg("-9n").arg(&page))?;
        install(&page.with_added_extension("gz"), "usr/share/man/man1")?;
    }
    for folder in ["docs", "deploy"] {
        files_in(folder)?.iter().try_for_each(|file| install(file, &format!("usr/share/doc/leakwatch/{folder}")))?;
    }
    let texts = ["README.md", "LICENSE-MIT", "LICENSE-APACHE", "leakwatch-ebpf/LICENSE-GPL2"];
    texts.into_iter().try_for_each(|file| install(Path::new(file), "usr/share/doc/leakwatch"))
}

pub fn build() -> Result<()> {
    let out = shell::target_directory().join("package");
    let _ = fs::remove_dir_all(&out);
    let name = format!("leakwatch-{VERSION}-x86_64-linux");
    let root = out.join(&name);
    stage(&root, &out.join("generated"))?;
    run(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(&root))?;
    run(Command::new("tar")
        .args(["--owner=0", "--group=0", "-czf", &format!("{name}.tar.gz"), &name])
        .current_dir(&out))?;

    let glibc = output(Command::new("getconf").arg("GNU_LIBC_VERSION")).context("cannot tell glibc's version")?;
    let control = format!(
        "Package: leakwatch\nVersion: {VERSION}\nArchitecture: amd64\nSection: admin\nPriority: optional\n\
         Maintainer: The leakwatch developers\nDepends: libc6 (>= {}), libgcc-s1\n\
         Description: finds why a running job's memory grows\n It names the job, the rate, the line and the variable, and exports them to Prometheus.\n",
        glibc.trim_start_matches("glibc ")
    );
    write(root.join("DEBIAN/control"), control, 0o644)?;
    write(root.join("DEBIAN/conffiles"), format!("/{CONFIG}\n"), 0o644)?;
    for (script, line) in SCRIPTS {
        write(root.join("DEBIAN").join(script), format!("#!/bin/sh\nset -e\n{line}\n"), 0o755)?;
    }
    run(Command::new("dpkg-deb").args(["--root-owner-group", "--build"]).arg(&root).arg(&out))?;
    [root, out.join("generated")].into_iter().try_for_each(fs::remove_dir_all)?;
    files_in(out)?.iter().for_each(|file| println!("{}", file.display()));
    Ok(())
}
