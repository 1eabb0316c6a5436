//! Views of a report, and the tables of jobs and saved reports.

mod finding;
mod holdings;
mod html;
mod pprof;
mod profile;
mod section;
mod sentences;
mod summary;
pub mod table;

use std::fmt::Write;

pub use self::holdings::text as holdings_text;
pub use self::html::{holdings_html, html};
pub use self::pprof::pprof;
pub use self::profile::folded;
pub use self::sentences::known_so_far;
pub use self::summary::text;
use crate::doctor::{Check, Grade};
use crate::report::Report;

const WIDTH: usize = 100;

#[derive(Clone, Copy, Default)]
pub struct Style {
    pub color: bool,
    /// Fold nothing away.
    pub full: bool,
}

impl Style {
    fn paint(self, code: &str, text: &str) -> String {
        if self.color {
            format!("\x1b[{code}m{text}\x1b[0m")
        } else {
            text.to_owned()
        }
    }

    fn bold(self, text: &str) -> String {
        self.paint("1", text)
    }

    fn dim(self, text: &str) -> String {
        self.paint("2", text)
    }
}

pub fn wants_color() -> bool {
    std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// JSON allows some characters raw that a terminal acts on, so those are escaped too.
pub fn json(value: &impl serde::Serialize) -> serde_json::Result<String> {
    let escape = |c: char| {
        if c != '\n' && is_steering(c) {
            format!("\\u{:04x}", c as u32)
        } else {
            c.to_string()
        }
    };
    Ok(serde_json::to_string_pretty(value)?
        .chars()
        .map(escape)
        .chain(["\n".into()])
        .collect())
}

fn is_steering(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Names come from the watched job, and must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.chars()
        .flat_map(|c| {
            if is_steering(c) {
                c.escape_default().collect()
            } else {
                vec![c]
            }
        })
        .collect()
}

/// Appends `text` after `lead`, with further lines indented as far.
fn wrap(out: &mut String, lead: &str, text: &str) {
    let (indent, mut line) = (lead.chars().count(), lead.to_owned());
    for (index, word) in printable(text).split(' ').enumerate() {
        if index > 0 && line.chars().count() + 1 + word.chars().count() > WIDTH {
            let _ = writeln!(out, "{line}");
            line = " ".repeat(indent);
        } else if index > 0 {
            line.push(' ');
        }
        line.push_str(word);
    }
    let _ = writeln!(out, "{line}");
}

fn count(number: usize, singular: &str, plural: &str) -> String {
    format!("{number} {}", if number == 1 { singular } else { plural })
}

fn pids(pids: &[u32], report: &Report) -> String {
    let with_role = |pid: &u32| {
        report
            .role_of(*pid)
            .map_or(pid.to_string(), |role| format!("{pid} [{role}]"))
    };
    let shown: Vec<_> = pids.iter().take(4).map(with_role).collect();
    let more = if pids.len() > shown.len() {
        format!(" and {} more", pids.len() - shown.len())
    } else {
        String::new()
    };
    format!(
        "{} {}{more}",
        if pids.len() == 1 { "pid" } else { "pids" },
        shown.join(", ")
    )
}

pub fn checks(checks: &[Check]) -> String {
    let mut out = String::new();
    for Check { grade, topic, text } in checks {
        let grade = match grade {
            Grade::Works => "ok",
            Grade::Limited => "limited",
            Grade::Broken => "BROKEN",
        };
        wrap(&mut out, &format!("{grade:<8}{topic:<18}"), text);
    }
    out
}

#[cfg(test)]
mod tests {
    #[test]
    fn escape_codes_stay_text() {
        assert_eq!(super::printable("a\x1b[2J\nü"), "a\\u{1b}[2J\\nü");
    }
}
