//! Writes the manual pages and the shell completions into a folder, for `cargo xtask package`.

use clap_complete::Shell;

fn main() -> std::io::Result<()> {
    let folder = std::env::args_os()
        .nth(1)
        .ok_or(std::io::Error::other("give a folder"))?;
    clap_mangen::generate_to(leakwatch::cli::command(), &folder)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut leakwatch::cli::command(), "leakwatch", &folder)?;
    }
    Ok(())
}
