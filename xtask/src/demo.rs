//! `cargo xtask demo`: needs a C compiler and nothing else.

use std::process::{Command, Stdio};

use anyhow::Result;

use crate::shell::{self, as_root, run as run_command};

pub fn run() -> Result<()> {
    run_command(&mut shell::cargo(
        "build --release --locked --package leakwatch",
    ))?;
    let leakwatch = shell::target_directory().join("release/leakwatch");
    let program = shell::target_directory().join("demo-server");
    let source = shell::workspace().join("xtask/demo_server.c");
    run_command(
        Command::new("cc")
            .args(["-O2", "-g", "-o"])
            .arg(&program)
            .arg(source),
    )?;
    // It ends when its standard input closes, so it cannot outlive this process.
    let mut server = Command::new(&program).stdin(Stdio::piped()).spawn()?;
    let result =
        run_command(as_root(leakwatch).args(["inspect", &server.id().to_string(), "--for", "10s"]));
    server.wait()?;
    result
}
