//! `--web.config.file`: TLS and basic auth, in the format of Prometheus's exporter toolkit.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;

use super::tls::{Tls, WrittenTls, read_small};

const SETTABLE_HEADERS: [&str; 5] = [
    "content-security-policy",
    "strict-transport-security",
    "x-content-type-options",
    "x-frame-options",
    "x-xss-protection",
];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Written {
    tls_server_config: Option<WrittenTls>,
    http_server_config: Option<WrittenHttp>,
    basic_auth_users: Option<BTreeMap<String, String>>,
    rate_limit: Option<WrittenRate>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct WrittenHttp {
    /// HTTP/1.1 is all that is offered, and every client falls back to it.
    #[serde(rename = "http2")]
    _http2: Option<bool>,
    headers: Option<BTreeMap<String, String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct WrittenRate {
    interval: Option<String>,
    burst: u32,
}

#[derive(Default)]
pub struct WebConfig {
    pub tls: Option<Tls>,
    pub headers: HeaderMap,
    /// With the bcrypt hash of each one's password.
    pub users: BTreeMap<String, String>,
    /// One request in this time, and how many may be saved up.
    pub rate_limit: Option<(Duration, u32)>,
}

impl WebConfig {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path).with_context(|| format!("--web.config.file {}", path.display()))
    }

    fn parse(path: &Path) -> Result<Self> {
        let text = read_small(path)?;
        let written =
            serde_yaml_ng::from_str::<Option<Written>>(text.trim_start_matches('\u{feff}'))?
                .unwrap_or_default();
        let users = written.basic_auth_users.unwrap_or_default();
        for (user, hash) in &users {
            let is_hash = hash
                .parse::<bcrypt::HashParts>()
                .is_ok_and(|parts| (4..=31).contains(&parts.get_cost()));
            ensure!(
                is_hash,
                "the password of {user} in basic_auth_users is no bcrypt hash: make one with `htpasswd -nBC 10 {user}`"
            );
        }
        let mut headers = HeaderMap::new();
        for (name, value) in written
            .http_server_config
            .and_then(|http| http.headers)
            .unwrap_or_default()
        {
            let known = SETTABLE_HEADERS
                .into_iter()
                .find(|known| name.eq_ignore_ascii_case(known));
            let known = known.with_context(|| {
                format!(
                    "the header {name} cannot be set: choose from {}",
                    SETTABLE_HEADERS.join(", ")
                )
            })?;
            headers.insert(
                HeaderName::from_static(known),
                HeaderValue::try_from(value)
                    .with_context(|| format!("the header {name} must be one line of text"))?,
            );
        }
        let rate = written.rate_limit.unwrap_or_default();
        let interval = rate
            .interval
            .map(|text| humantime::parse_duration(&text))
            .transpose()
            .context("write the interval of rate_limit like 1s")?;
        let rate_limit = interval
            .filter(|interval| !interval.is_zero())
            .map(|interval| (interval, rate.burst));
        ensure!(
            rate_limit.is_none() || rate.burst > 0,
            "rate_limit would let no request through: give it a burst of 1 or more"
        );
        let folder = path.parent().unwrap_or(path);
        let tls = written
            .tls_server_config
            .map(|tls| tls.load(folder))
            .transpose()
            .context("tls_server_config")?
            .flatten();
        Ok(Self {
            tls,
            headers,
            users,
            rate_limit,
        })
    }
}
