//! Who may have an answer over HTTP, by the web config file as it stands now.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use headers::authorization::Basic;
use headers::{Authorization, HeaderMapExt};
use hyper::{HeaderMap, StatusCode};

use crate::clock;
use crate::config::WebConfig;
use crate::observation::Seconds;

/// A new certificate or password applies this soon, without a restart.
const REREAD_AFTER: Seconds = 1.0;
const MAX_REMEMBERED: usize = 100;

pub struct ConfigFile {
    path: Option<PathBuf>,
    read_at: Seconds,
    config: Option<Arc<WebConfig>>,
}

impl ConfigFile {
    pub fn open(path: Option<PathBuf>) -> Result<Self> {
        let config = path
            .as_deref()
            .map(WebConfig::read)
            .transpose()?
            .unwrap_or_default();
        Ok(Self {
            path,
            read_at: clock::now(),
            config: Some(config.into()),
        })
    }

    /// `None` while the file is bad: what it was meant to forbid is unknown.
    pub fn current(&mut self) -> Option<Arc<WebConfig>> {
        if let Some(path) = self
            .path
            .as_ref()
            .filter(|_| clock::now() - self.read_at > REREAD_AFTER)
        {
            let config = WebConfig::read(path);
            if let (Err(error), Some(_)) = (&config, &self.config) {
                log::error!("{error:#}. No metrics are served until that is mended");
            }
            (self.read_at, self.config) = (clock::now(), config.ok().map(Arc::new));
        }
        self.config.clone()
    }
}

#[derive(Default)]
pub struct Guard {
    /// Hashes with the passwords that were found to match them, since bcrypt takes a tenth of a second.
    verified: Mutex<HashSet<(String, String)>>,
    /// So that wrong passwords take one CPU at most.
    turn: Arc<tokio::sync::Mutex<()>>,
    /// The time until which requests have used up the rate limit.
    rationed_until: Mutex<Seconds>,
}

impl Guard {
    pub async fn refusal(&self, config: &WebConfig, headers: &HeaderMap) -> Option<StatusCode> {
        if let Some((interval, burst)) = config.rate_limit {
            let (now, mut until) = (
                clock::now(),
                self.rationed_until
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner),
            );
            if *until > now + interval.as_secs_f64() * f64::from(burst - 1) {
                return Some(StatusCode::TOO_MANY_REQUESTS);
            }
            *until = until.max(now) + interval.as_secs_f64();
        }
        let any_hash = config.users.values().next()?;
        let Some(Authorization::<Basic>(login)) = headers.typed_get() else {
            return Some(StatusCode::UNAUTHORIZED);
        };
        let own_hash = config.users.get(login.username());
        // A name that is unknown takes as long as one that is known.
        let matches = self
            .matches(own_hash.unwrap_or(any_hash), login.password())
            .await;
        (!matches || own_hash.is_none()).then_some(StatusCode::UNAUTHORIZED)
    }

    async fn matches(&self, hash: &str, password: &str) -> bool {
        let (pair, verified) = ((hash.to_owned(), password.to_owned()), || {
            self.verified.lock().unwrap_or_else(PoisonError::into_inner)
        });
        if verified().contains(&pair) {
            return true;
        }
        let turn = self.turn.clone().lock_owned().await;
        // The turn ends with the work, even if the connection is dropped before.
        let verify = move || {
            let _turn = turn;
            bcrypt::verify(&pair.1, &pair.0)
                .unwrap_or(false)
                .then_some(pair)
        };
        let Ok(Some(pair)) = tokio::task::spawn_blocking(verify).await else {
            return false;
        };
        let mut verified = verified();
        if verified.len() >= MAX_REMEMBERED {
            verified.clear();
        }
        verified.insert(pair);
        true
    }
}
