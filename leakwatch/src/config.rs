//! The daemon's settings: flags, over the config file, over the defaults.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use glob::Pattern;
use serde::Deserialize;
use serde::de::{Deserializer, Error};

use crate::analysis::policy::watch::Thresholds;
use crate::engine::{Policy, Rule, Rules, Scope};
use crate::observation::{MIB, Pid, Seconds, Uid};
use crate::store::{DEFAULT_STATE_DIR, Retention};
use crate::target::cgroup;
use crate::{api, units};

pub const DEFAULT_MIN_GROWTH: u64 = 8 * MIB;

/// Each is a flag, and a key of the same name in the file.
#[derive(Debug, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Options {
    /// Watch only this process and its descendants (repeatable)
    #[arg(long, value_name = "PID")]
    pid: Vec<Pid>,
    /// Watch only this cgroup and those below it (repeatable)
    #[arg(long, value_name = "PATH")]
    cgroup: Vec<PathBuf>,
    #[command(flatten)]
    web: Web,
    /// Where to answer queries [default: /run/leakwatch/leakwatch.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Where to keep reports and history [default: /var/lib/leakwatch]
    #[arg(long, value_name = "PATH")]
    state_dir: Option<PathBuf>,
    /// The slowdown that a job may suffer with no one asking [default: 1%]
    #[arg(long, value_name = "PERCENT", value_parser = units::parse_percent)]
    #[serde(deserialize_with = "percent")]
    budget: Option<f64>,
    /// The largest --budget that a user other than root may ask for [default: 5%]
    #[arg(long, value_name = "PERCENT", value_parser = units::parse_percent)]
    #[serde(deserialize_with = "percent")]
    max_user_budget: Option<f64>,
    /// The least that a job must gain in all to count as growing [default: 8MiB]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    #[serde(deserialize_with = "size")]
    min_growth: Option<u64>,
    /// How long growth must last to be suspected; two thirds of it pass for warm-up [default: 30m]
    #[arg(long, value_name = "DURATION", value_parser = units::parse_duration)]
    #[serde(deserialize_with = "duration")]
    suspect_after: Option<Seconds>,
    /// How long the report of an ended job is kept [default: 30d]
    #[arg(long, value_name = "DURATION", value_parser = units::parse_duration)]
    #[serde(deserialize_with = "duration")]
    retention: Option<Seconds>,
    /// How large the database may get [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    #[serde(deserialize_with = "size")]
    max_state_size: Option<u64>,
    /// NVIDIA's management library [default: libnvidia-ml.so.1]
    #[arg(long, value_name = "PATH")]
    nvml_library: Option<PathBuf>,
    #[arg(skip)]
    include: Vec<WrittenRule>,
    #[arg(skip)]
    exclude: Vec<WrittenRule>,
}

#[derive(Debug, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct Web {
    /// Where to serve /metrics and /healthz [default: 127.0.0.1:9847]
    #[arg(long = "web.listen-address", value_name = "HOST:PORT")]
    listen_address: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct WrittenRule {
    #[serde(deserialize_with = "pattern")]
    name: Option<Pattern>,
    #[serde(deserialize_with = "user")]
    user: Option<Uid>,
    #[serde(deserialize_with = "pattern")]
    cgroup: Option<Pattern>,
}

/// Reads a string or a bare number as the flag of the same name would.
macro_rules! read_as_text {
    ($name:ident, $parsed:ty, $parse:expr) => {
        fn $name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<$parsed>, D::Error> {
            let text = match toml::Value::deserialize(deserializer)? {
                toml::Value::String(text) => text,
                toml::Value::Integer(number) => number.to_string(),
                toml::Value::Float(number) => number.to_string(),
                other => return Err(D::Error::custom(format!("expected text in quotes, found {}", other.type_str()))),
            };
            $parse(&text).map(Some).map_err(D::Error::custom)
        }
    };
}
read_as_text!(percent, f64, units::parse_percent);
read_as_text!(size, u64, units::parse_size);
read_as_text!(duration, Seconds, units::parse_duration);
read_as_text!(pattern, Pattern, Pattern::new);
read_as_text!(user, Uid, user_id);

fn user_id(name: &str) -> Result<Uid, String> {
    let known = name.parse().ok().or_else(|| uzers::get_user_by_name(name).map(|user| user.uid()));
    known.ok_or_else(|| format!("there is no user '{name}': give a name that `id` knows, or a number"))
}

#[derive(Debug)]
pub struct Settings {
    pub scope: Scope,
    pub policy: Policy,
    pub listen_address: String,
    pub socket: PathBuf,
    pub state_dir: PathBuf,
    pub retention: Retention,
    pub max_user_budget: f64,
    pub nvml_library: Option<PathBuf>,
}

impl Options {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {}: check --config", path.display()))?;
        Self::parse(&bytes).map_err(|error| anyhow!("{}, {error}", path.display()))
    }

    /// The error begins with the line's number.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let line_at =
            |offset: usize| bytes[..offset.min(bytes.len())].iter().filter(|byte| **byte == b'\n').count() + 1;
        if bytes.starts_with(&[0xff, 0xfe]) || bytes.starts_with(&[0xfe, 0xff]) || bytes.contains(&0) {
            return Err("line 1: the file seems to be UTF-16: save it as UTF-8".into());
        }
        let text = str::from_utf8(bytes).map_err(|error| {
            format!("line {}: this is not UTF-8: save the file as UTF-8", line_at(error.valid_up_to()))
        })?;
        let options: Self = toml::from_str(text).map_err(|error| {
            let line = line_at(error.span().map_or(0, |span| span.start));
            let written: String = text.lines().nth(line - 1).unwrap_or_default().trim().chars().take(80).collect();
            format!("line {line} ({written}): {}", error.message().trim().replace('\n', "; "))
        })?;
        let is_empty = |rule: &WrittenRule| rule.name.is_none() && rule.user.is_none() && rule.cgroup.is_none();
        if options.include.iter().chain(&options.exclude).any(is_empty) {
            return Err("an [[include]] or [[exclude]] rule is empty, and would match everything: give it a name, user or cgroup".into());
        }
        Ok(options)
    }

    /// A scope in the flags replaces the file's whole.
    pub fn over(self, file: Self) -> Result<Settings> {
        let (pids, cgroups) = if self.pid.is_empty() && self.cgroup.is_empty() {
            (file.pid, file.cgroup)
        } else {
            (self.pid, self.cgroup)
        };
        let find = |path: &PathBuf| {
            cgroup::find_folder(path)
                .with_context(|| format!("{} is not a cgroup: give a folder under /sys/fs/cgroup", path.display()))
        };
        let cgroups = cgroups.iter().map(find).collect::<Result<Vec<_>>>()?;
        let rules = |written: Vec<WrittenRule>| {
            written.into_iter().map(|WrittenRule { name, user, cgroup }| Rule { name, user, cgroup }).collect()
        };
        Ok(Settings {
            scope: if pids.is_empty() && cgroups.is_empty() { Scope::Host } else { Scope::Only { pids, cgroups } },
            policy: Policy {
                thresholds: Thresholds {
                    min_growth: self.min_growth.or(file.min_growth).unwrap_or(DEFAULT_MIN_GROWTH),
                    suspect_after: self.suspect_after.or(file.suspect_after).unwrap_or(1800.0),
                },
                budget: self.budget.or(file.budget).unwrap_or(0.01),
                rules: Rules { include: rules(file.include), exclude: rules(file.exclude) },
            },
            listen_address: self.web.listen_address.or(file.web.listen_address).unwrap_or("127.0.0.1:9847".into()),
            socket: self.socket.or(file.socket).unwrap_or(api::DEFAULT_SOCKET.into()),
            state_dir: self.state_dir.or(file.state_dir).unwrap_or(DEFAULT_STATE_DIR.into()),
            retention: Retention {
                seconds: self.retention.or(file.retention).unwrap_or(30.0 * 86_400.0),
                bytes: self.max_state_size.or(file.max_state_size).unwrap_or(256 * MIB),
            },
            max_user_budget: self.max_user_budget.or(file.max_user_budget).unwrap_or(0.05),
            nvml_library: self.nvml_library.or(file.nvml_library),
        })
    }
}

impl std::fmt::Display for Settings {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Policy { thresholds, budget, rules } = &self.policy;
        match &self.scope {
            Scope::Host => writeln!(out, "scope: the whole host")?,
            Scope::Only { pids, cgroups } => writeln!(out, "scope: pids {pids:?}, cgroups {cgroups:?}")?,
        }
        writeln!(out, "rules: {} to include, {} to exclude", rules.include.len(), rules.exclude.len())?;
        writeln!(out, "web.listen-address: {}", self.listen_address)?;
        writeln!(out, "socket: {}\nstate-dir: {}", self.socket.display(), self.state_dir.display())?;
        writeln!(
            out,
            "budget: {}%\nmax-user-budget: {}%",
            units::number(budget * 100.0),
            units::number(self.max_user_budget * 100.0)
        )?;
        writeln!(out, "min-growth: {}", units::bytes(thresholds.min_growth as f64))?;
        writeln!(out, "suspect-after: {}", units::duration(thresholds.suspect_after))?;
        writeln!(out, "retention: {}", units::duration(self.retention.seconds))?;
        writeln!(out, "max-state-size: {}", units::bytes(self.retention.bytes as f64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_file_saved_on_windows_with_values_as_people_type_them() {
        let text =
            "\u{feff}budget = '2 %'\r\nsuspect-after = 30\r\nmin-growth = \"1.5 GiB\"\r\nweb.listen-address = ':1'\r\n";
        let flags = Options { budget: Some(0.03), ..Options::default() };
        let settings = flags.over(Options::parse(text.as_bytes()).unwrap()).unwrap();
        let Policy { thresholds, budget, .. } = settings.policy;
        assert_eq!(
            (budget, thresholds.suspect_after, thresholds.min_growth, &*settings.listen_address),
            (0.03, 30.0, 3 << 29, ":1")
        );
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (text, words) in [
            ("\n\nbudgett = '1%'", ["line 3", "unknown field `budgett`"]),
            ("pid = [1]\nbudget = 1", ["line 2", "not a percentage"]),
            ("budget = 1%", ["line 1", "budget = 1%"]),
            ("[[exclude]]\nname = 'a'\nuser = 'no such user'", ["line 3", "no user"]),
            ("[[include]]", ["rule is empty", "name"]),
        ] {
            let error = Options::parse(text.as_bytes()).unwrap_err();
            assert!(words.iter().all(|word| error.contains(word)), "{error}");
        }
    }
}
