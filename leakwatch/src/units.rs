//! Durations, sizes and percentages, as people type and read them.

use crate::observation::Seconds;

fn number_and_unit(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let end = text
        .find(|c: char| !c.is_ascii_digit() && c != '.')
        .unwrap_or(text.len());
    let number = text[..end]
        .parse()
        .ok()
        .filter(|number: &f64| *number < 1e18)?;
    Some((number, text[end..].trim().to_lowercase()))
}

pub fn parse_duration(text: &str) -> Result<Seconds, String> {
    const YEAR: Seconds = 365.0 * 86_400.0;
    let seconds = match number_and_unit(text) {
        Some((seconds, unit)) if unit.is_empty() => Some(seconds),
        _ => humantime::parse_duration(&text.trim().to_lowercase())
            .ok()
            .map(|duration| duration.as_secs_f64()),
    };
    // "2M" is two months to systemd and two minutes to others, unless hours or seconds stand beside it.
    let units = || text.split(|c: char| !c.is_alphabetic());
    if units().any(|unit| unit == "M") && !units().any(|unit| ["h", "H", "s", "S"].contains(&unit))
    {
        return Err(format!(
            "'{text}' is not a duration: M can mean minutes or months, so write it like 2m or 60d"
        ));
    }
    seconds.filter(|seconds| *seconds > 0.0 && *seconds <= 10.0 * YEAR).ok_or_else(|| {
        format!("'{text}' is not a duration above zero: write it like 30s, 2m, 1.5h or 7d (a bare number is seconds)")
    })
}

/// A duration ago, or a date and time in UTC. Returns Unix seconds.
pub fn parse_past_time(text: &str) -> Result<Seconds, String> {
    let (text, now) = (
        text.trim().trim_end_matches("ago").trim(),
        crate::clock::unix_now(),
    );
    let stated = ["", ":00", " 00:00:00"]
        .iter()
        .find_map(|rest| humantime::parse_rfc3339_weak(&format!("{text}{rest}")).ok());
    let stated = stated
        .and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok())
        .map(|time| time.as_secs_f64());
    stated.or(parse_duration(text).ok().map(|ago| now - ago)).filter(|time| *time < now).ok_or_else(|| {
        format!("'{text}' is not a time in the past: write it like 10m, or in UTC like '2026-01-31 03:00'")
    })
}

/// To the second, in UTC.
pub fn date(unix_seconds: Seconds) -> String {
    const YEAR_9999: Seconds = 253_402_000_000.0;
    let time = std::time::UNIX_EPOCH
        + std::time::Duration::from_secs(unix_seconds.clamp(0.0, YEAR_9999) as u64);
    humantime::format_rfc3339_seconds(time)
        .to_string()
        .replace('T', " ")
        .replace('Z', " UTC")
}

pub fn parse_size(text: &str) -> Result<u64, String> {
    let parsed = number_and_unit(text).and_then(|(number, unit)| {
        let (prefix, base) = match unit.strip_suffix("ib") {
            Some(prefix) => (prefix, 1024.0_f64),
            None => unit
                .strip_suffix('b')
                .map_or((&*unit, 1024.0), |prefix| (prefix, 1000.0)),
        };
        let power = ["", "k", "m", "g", "t"]
            .iter()
            .position(|known| *known == prefix.trim_end_matches('i'))?;
        Some((number * base.powi(power as i32)) as u64)
    });
    parsed
        .filter(|bytes| *bytes > 0)
        .ok_or_else(|| format!("'{text}' is not a size above zero: write it like 8MiB or 1.5 GiB"))
}

/// Returns a fraction. The percent sign is required, since a bare 1 could mean 1% or 100%.
pub fn parse_percent(text: &str) -> Result<f64, String> {
    match number_and_unit(text) {
        Some((percent, unit)) if unit == "%" && percent > 0.0 && percent <= 100.0 => {
            Ok(percent / 100.0)
        }
        _ => Err(format!(
            "'{text}' is not a percentage above 0% and up to 100%: write it like 1% or 0.5%"
        )),
    }
}

/// Two or three significant digits.
pub fn number(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        ..0.995 => format!("{value:.2}"),
        ..9.95 => format!("{value:.1}"),
        _ => format!("{value:.0}"),
    }
}

pub fn bytes(value: f64) -> String {
    const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];
    let power = (0..UNITS.len())
        .rfind(|power| value.abs() >= 1024_f64.powi(*power as i32))
        .unwrap_or(0);
    if power == 0 {
        return format!("{} B", value.round() as i64);
    }
    format!(
        "{} {}",
        number(value / 1024_f64.powi(power as i32)),
        UNITS[power]
    )
}

/// With its sign.
pub fn change(value: f64) -> String {
    format!("{}{}", if value >= 0.0 { "+" } else { "" }, bytes(value))
}

/// With commas between the thousands.
pub fn grouped(value: u64) -> String {
    if value < 1000 {
        value.to_string()
    } else {
        format!("{},{:03}", grouped(value / 1000), value % 1000)
    }
}

pub fn rate(bytes_per_second: f64) -> String {
    format!("{}/s", bytes(bytes_per_second))
}

pub fn duration(seconds: Seconds) -> String {
    match seconds {
        ..120.0 => format!("{} s", number(seconds)),
        ..7200.0 => format!("{} min", number(seconds / 60.0)),
        ..172_800.0 => format!("{} h", number(seconds / 3600.0)),
        _ => format!("{} days", number(seconds / 86_400.0)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_people_type() {
        for (text, seconds) in [
            ("30", 30.0),
            ("2m", 120.0),
            ("1.5h", 5400.0),
            (" 20 s ", 20.0),
            ("1h 30m", 5400.0),
        ] {
            assert_eq!(parse_duration(text), Ok(seconds), "{text}");
        }
        for (text, seconds) in [
            ("2H", 7200.0),
            ("45 Min", 2700.0),
            ("7D", 604_800.0),
            ("1H30M", 5400.0),
        ] {
            assert_eq!(parse_duration(text), Ok(seconds), "{text}");
        }
        for (text, bytes) in [
            ("1.5 GiB", 3 << 29),
            ("8M", 8 << 20),
            ("8Mi", 8 << 20),
            ("2MB", 2_000_000),
            ("77", 77),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        assert_eq!(parse_percent("1 %"), Ok(0.01));
    }

    #[test]
    fn refuses_what_is_ambiguous_or_absurd() {
        assert!(
            ["", "0", "-3s", "2M", "1y 2M", "soon", "1e400"]
                .iter()
                .all(|text| parse_duration(text).is_err())
        );
        assert!(
            ["", "0", "1,5G", "8 parsecs"]
                .iter()
                .all(|text| parse_size(text).is_err())
        );
        assert!(
            ["5", "0%", "101%", "%"]
                .iter()
                .all(|text| parse_percent(text).is_err())
        );
    }

    #[test]
    fn prints_few_digits() {
        assert_eq!(rate(3_350_000.0), "3.2 MiB/s");
        assert_eq!(bytes(-512.0), "-512 B");
        assert_eq!(duration(7140.0), "119 min");
    }
}
