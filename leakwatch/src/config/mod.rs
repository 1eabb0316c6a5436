//! The daemon's settings: flags, over the config file, over the defaults.

mod checks;
mod tls;
mod values;
mod web;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use glob::Pattern;
use serde::Deserialize;

use self::values::{Duration, address, duration, paths, pattern, percent, pids, size, user};
pub use self::web::WebConfig;
use crate::analysis::watch::Thresholds;
use crate::engine::{Policy, Rule, Rules, Scope};
use crate::observation::{MIB, Pid, Uid};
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
    #[serde(deserialize_with = "pids")]
    pid: Option<Vec<Pid>>,
    /// Watch only this cgroup and those below it (repeatable)
    #[arg(long, value_name = "PATH")]
    #[serde(deserialize_with = "paths")]
    cgroup: Option<Vec<PathBuf>>,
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
    #[arg(long, value_name = "DURATION", value_parser = values::parse_duration)]
    #[serde(deserialize_with = "duration")]
    suspect_after: Option<Duration>,
    /// How long the report of an ended job is kept [default: 30d]
    #[arg(long, value_name = "DURATION", value_parser = values::parse_duration)]
    #[serde(deserialize_with = "duration")]
    retention: Option<Duration>,
    /// How large the database may get [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    #[serde(deserialize_with = "size")]
    max_state_size: Option<u64>,
    /// NVIDIA's management library, or `none` to leave it alone [default: libnvidia-ml.so.1]
    #[arg(long, value_name = "PATH")]
    nvml_library: Option<PathBuf>,
    /// Code below this folder is the user's own, even if it is installed as a library (repeatable)
    #[arg(long, value_name = "PATH")]
    #[serde(deserialize_with = "paths")]
    own_code: Option<Vec<PathBuf>>,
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
    #[serde(deserialize_with = "address")]
    listen_address: Option<String>,
    #[command(flatten)]
    config: WebConfigOption,
}

#[derive(Debug, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct WebConfigOption {
    /// TLS and basic auth, in the YAML of Prometheus's exporter toolkit
    #[arg(long = "web.config.file", value_name = "FILE")]
    file: Option<PathBuf>,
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

#[derive(Debug)]
pub struct Settings {
    pub scope: Scope,
    pub policy: Policy,
    pub listen_address: String,
    pub web_config: Option<PathBuf>,
    pub socket: PathBuf,
    pub state_dir: PathBuf,
    pub retention: Retention,
    pub max_user_budget: f64,
    pub nvml_library: Option<PathBuf>,
    /// Absolute, and as the jobs see them: they need not exist here.
    pub own_code: Vec<PathBuf>,
    /// What will run as written, but was hardly meant so.
    pub warnings: Vec<String>,
}

impl Options {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path)
            .with_context(|| format!("cannot read {}: check --config", path.display()))?;
        Self::parse(&bytes).map_err(|error| anyhow!("{}, {error}", path.display()))
    }

    /// The error begins with the line's number.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let line_at = |offset: usize| {
            bytes[..offset.min(bytes.len())]
                .iter()
                .filter(|byte| **byte == b'\n')
                .count()
                + 1
        };
        if bytes.starts_with(&[0xff, 0xfe])
            || bytes.starts_with(&[0xfe, 0xff])
            || bytes.contains(&0)
        {
            return Err("line 1: the file seems to be UTF-16: save it as UTF-8".into());
        }
        let text = str::from_utf8(bytes).map_err(|error| {
            format!(
                "line {}: this is not UTF-8: save the file as UTF-8",
                line_at(error.valid_up_to())
            )
        })?;
        let options: Self = toml::from_str(text).map_err(|error| {
            let line = line_at(error.span().map_or(0, |span| span.start));
            let written: String = text
                .lines()
                .nth(line - 1)
                .unwrap_or_default()
                .trim()
                .chars()
                .take(80)
                .collect();
            format!(
                "line {line} ({written}): {}",
                error.message().trim().replace('\n', "; ")
            )
        })?;
        let is_empty = |rule: &WrittenRule| {
            rule.name.is_none() && rule.user.is_none() && rule.cgroup.is_none()
        };
        if options.include.iter().chain(&options.exclude).any(is_empty) {
            return Err("an [[include]] or [[exclude]] rule is empty, and would match everything: give it a name, user or cgroup".into());
        }
        Ok(options)
    }

    /// A scope in the flags replaces the file's whole.
    pub fn over(self, file: Self) -> Result<Settings> {
        let has_scope = self.pid.is_some() || self.cgroup.is_some();
        let (pid, cgroup) = if has_scope {
            (self.pid, self.cgroup)
        } else {
            (file.pid, file.cgroup)
        };
        let merged = Self {
            pid,
            cgroup,
            web: Web {
                listen_address: self.web.listen_address.or(file.web.listen_address),
                config: WebConfigOption {
                    file: self.web.config.file.or(file.web.config.file),
                },
            },
            socket: self.socket.or(file.socket),
            state_dir: self.state_dir.or(file.state_dir),
            budget: self.budget.or(file.budget),
            max_user_budget: self.max_user_budget.or(file.max_user_budget),
            min_growth: self.min_growth.or(file.min_growth),
            suspect_after: self.suspect_after.or(file.suspect_after),
            retention: self.retention.or(file.retention),
            max_state_size: self.max_state_size.or(file.max_state_size),
            nvml_library: self.nvml_library.or(file.nvml_library),
            own_code: self.own_code.or(file.own_code),
            include: file.include,
            exclude: file.exclude,
        };
        let settings = merged.with_defaults()?;
        checks::listen_address(&settings.listen_address)?;
        checks::socket(&settings.socket)?;
        settings
            .web_config
            .as_deref()
            .map(WebConfig::read)
            .transpose()?;
        Ok(settings)
    }

    fn with_defaults(self) -> Result<Settings> {
        let warnings = self.warnings();
        let pids = self.pid.unwrap_or_default();
        ensure!(
            !pids.contains(&0),
            "there is no process 0: find the job's pid with `ps`"
        );
        let find = |path: &PathBuf| {
            cgroup::find_folder(path).with_context(|| {
                format!(
                    "{} is not a cgroup: give a folder under /sys/fs/cgroup",
                    path.display()
                )
            })
        };
        let cgroups = self
            .cgroup
            .iter()
            .flatten()
            .map(find)
            .collect::<Result<Vec<_>>>()?;
        let own_code = self
            .own_code
            .iter()
            .flatten()
            .map(std::path::absolute)
            .collect::<Result<_, _>>();
        let rules = |written: Vec<WrittenRule>| {
            written
                .into_iter()
                .map(|WrittenRule { name, user, cgroup }| Rule { name, user, cgroup })
                .collect()
        };
        Ok(Settings {
            scope: if pids.is_empty() && cgroups.is_empty() {
                Scope::Host
            } else {
                Scope::Only { pids, cgroups }
            },
            policy: Policy {
                thresholds: Thresholds {
                    min_growth: self.min_growth.unwrap_or(DEFAULT_MIN_GROWTH),
                    suspect_after: self.suspect_after.map_or(1800.0, |written| written.seconds),
                },
                budget: self.budget.unwrap_or(0.01),
                rules: Rules {
                    include: rules(self.include),
                    exclude: rules(self.exclude),
                },
            },
            listen_address: self.web.listen_address.unwrap_or("127.0.0.1:9847".into()),
            web_config: self
                .web
                .config
                .file
                .filter(|path| !path.as_os_str().is_empty()),
            socket: self.socket.unwrap_or(api::DEFAULT_SOCKET.into()),
            state_dir: self.state_dir.unwrap_or(DEFAULT_STATE_DIR.into()),
            retention: Retention {
                seconds: self
                    .retention
                    .map_or(30.0 * 86_400.0, |written| written.seconds),
                bytes: self.max_state_size.unwrap_or(256 * MIB),
            },
            max_user_budget: self.max_user_budget.unwrap_or(0.05),
            nvml_library: self.nvml_library,
            own_code: own_code
                .context("own-code is not a path: give the folder that holds the code")?,
            warnings,
        })
    }

    fn warnings(&self) -> Vec<String> {
        let mut found = Vec::new();
        let scope_lengths = [
            self.pid.as_ref().map(Vec::len),
            self.cgroup.as_ref().map(Vec::len),
        ];
        if scope_lengths.into_iter().flatten().max() == Some(0) {
            found.push(
                "pid and cgroup list nothing, so the whole host is watched: list what to watch, or remove the key"
                    .to_owned(),
            );
        }
        if self
            .cgroup
            .iter()
            .flatten()
            .any(|path| path.as_os_str().is_empty())
        {
            found.push(
                "a cgroup is \"\", so the whole host is watched: give its path, or remove it"
                    .to_owned(),
            );
        }
        found.extend(self.retention.and_then(checks::retention));
        found.extend(self.suspect_after.and_then(checks::suspect_after));
        found.extend(self.max_state_size.and_then(checks::max_state_size));
        found.extend(self.min_growth.and_then(checks::min_growth));
        found.extend(self.state_dir.as_deref().and_then(checks::state_dir));
        found.extend(self.nvml_library.as_deref().and_then(checks::nvml_library));
        found.extend(
            self.socket
                .as_deref()
                .and_then(|path| checks::home_folder("socket", path)),
        );
        found.extend(
            self.state_dir
                .as_deref()
                .and_then(|path| checks::home_folder("state-dir", path)),
        );
        found.extend(
            self.own_code
                .iter()
                .flatten()
                .filter_map(|path| checks::home_folder("own-code", path)),
        );
        let rules = self.include.iter().chain(&self.exclude);
        found.extend(rules.filter_map(|rule| checks::cgroup_rule(rule.cgroup.as_ref()?)));
        found
    }
}

impl std::fmt::Display for Settings {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Policy {
            thresholds,
            budget,
            rules,
        } = &self.policy;
        match &self.scope {
            Scope::Host => writeln!(out, "scope: the whole host")?,
            Scope::Only { pids, cgroups } => {
                writeln!(out, "scope: pids {pids:?}, cgroups {cgroups:?}")?
            }
        }
        writeln!(
            out,
            "rules: {} to include, {} to exclude",
            rules.include.len(),
            rules.exclude.len()
        )?;
        writeln!(out, "web.listen-address: {}", self.listen_address)?;
        writeln!(
            out,
            "socket: {}\nstate-dir: {}",
            self.socket.display(),
            self.state_dir.display()
        )?;
        writeln!(
            out,
            "budget: {}%\nmax-user-budget: {}%",
            units::number(budget * 100.0),
            units::number(self.max_user_budget * 100.0)
        )?;
        writeln!(
            out,
            "min-growth: {}",
            units::bytes(thresholds.min_growth as f64)
        )?;
        writeln!(
            out,
            "suspect-after: {}",
            units::duration(thresholds.suspect_after)
        )?;
        writeln!(
            out,
            "retention: {}",
            units::duration(self.retention.seconds)
        )?;
        writeln!(
            out,
            "max-state-size: {}",
            units::bytes(self.retention.bytes as f64)
        )?;
        if let Some(path) = &self.web_config {
            writeln!(out, "web.config.file: {}", path.display())?;
        }
        if let Some(library) = &self.nvml_library {
            writeln!(out, "nvml-library: {}", library.display())?;
        }
        self.own_code
            .iter()
            .try_for_each(|folder| writeln!(out, "own-code: {}", folder.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_file_saved_on_windows_with_values_as_people_type_them() {
        let text = "\u{feff}budget = '2 %'\r\nsuspect-after = 30\r\nmin-growth = \"1.5 GiB\"\r\nweb.listen-address = ':1'\r\n";
        let flags = Options {
            budget: Some(0.03),
            ..Options::default()
        };
        let settings = flags
            .over(Options::parse(text.as_bytes()).unwrap())
            .unwrap();
        let Policy {
            thresholds, budget, ..
        } = settings.policy;
        assert_eq!(
            (
                budget,
                thresholds.suspect_after,
                thresholds.min_growth,
                &*settings.listen_address
            ),
            (0.03, 30.0, 3 << 29, ":1")
        );
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (text, words) in [
            ("\n\nbudgett = '1%'", ["line 3", "unknown field `budgett`"]),
            ("pid = [1]\nbudget = 1", ["line 2", "not a percentage"]),
            ("budget = 1%", ["line 1", "budget = 1%"]),
            (
                "[[exclude]]\nname = 'a'\nuser = 'no such user'",
                ["line 3", "no user"],
            ),
            ("pid = '1, 2'", ["line 1", "not a pid"]),
            ("[[include]]", ["rule is empty", "name"]),
        ] {
            let error = Options::parse(text.as_bytes()).unwrap_err();
            assert!(words.iter().all(|word| error.contains(word)), "{error}");
        }
    }
}
