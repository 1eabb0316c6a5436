//! Reads the config file's values as the flags of the same names read theirs.

use std::path::PathBuf;

use glob::Pattern;
use serde::Deserialize;
use serde::de::{Deserializer, Error};

use crate::observation::{Pid, Seconds, Uid};
use crate::units;

#[derive(Clone, Copy, Debug)]
pub struct Duration {
    pub seconds: Seconds,
    /// A bare number is seconds, which its writer may not have meant.
    pub is_bare: bool,
}

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    Ok(Duration {
        seconds: units::parse_duration(text)?,
        is_bare: text.trim().parse::<f64>().is_ok(),
    })
}

fn parse_pid(text: &str) -> Result<Pid, String> {
    text.trim().parse().map_err(|_| {
        format!("'{text}' is not a pid: write it like 4242, or several like [4242, 4243]")
    })
}

fn parse_user(name: &str) -> Result<Uid, String> {
    let known = name
        .parse()
        .ok()
        .or_else(|| uzers::get_user_by_name(name).map(|user| user.uid()));
    known.ok_or_else(|| {
        format!("there is no user '{name}': give a name that `id` knows, or a number")
    })
}

fn text<E: Error>(value: toml::Value) -> Result<String, E> {
    match value {
        toml::Value::String(text) => Ok(text),
        toml::Value::Integer(number) => Ok(number.to_string()),
        toml::Value::Float(number) => Ok(number.to_string()),
        other => Err(E::custom(format!(
            "expected text in quotes, found {}",
            other.type_str()
        ))),
    }
}

/// Reads a string or a bare number.
macro_rules! one {
    ($name:ident, $parsed:ty, $parse:expr) => {
        pub fn $name<'de, D: Deserializer<'de>>(
            deserializer: D,
        ) -> Result<Option<$parsed>, D::Error> {
            $parse(&text::<D::Error>(toml::Value::deserialize(deserializer)?)?)
                .map(Some)
                .map_err(D::Error::custom)
        }
    };
}
one!(percent, f64, units::parse_percent);
one!(size, u64, units::parse_size);
one!(duration, Duration, parse_duration);
one!(pattern, Pattern, Pattern::new);
one!(user, Uid, parse_user);
one!(address, String, str::parse::<String>);

/// Reads a list, or one item without the brackets.
macro_rules! one_or_many {
    ($name:ident, $parsed:ty, $parse:expr) => {
        pub fn $name<'de, D: Deserializer<'de>>(
            deserializer: D,
        ) -> Result<Option<Vec<$parsed>>, D::Error> {
            let items = match toml::Value::deserialize(deserializer)? {
                toml::Value::Array(items) => items,
                item => vec![item],
            };
            let parse = |item| $parse(&text::<D::Error>(item)?).map_err(D::Error::custom);
            items
                .into_iter()
                .map(parse)
                .collect::<Result<_, _>>()
                .map(Some)
        }
    };
}
one_or_many!(pids, Pid, parse_pid);
one_or_many!(paths, PathBuf, str::parse::<PathBuf>);
