//! Reads the values of flags.

use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use podwright_spec::{Backend, parse_duration, parse_quantity};

#[derive(Clone, Copy)]
pub(crate) struct Ports {
    pub local: u16,
    pub remote: u16,
}

#[derive(Clone)]
pub(crate) struct Param {
    pub name: String,
    pub value: String,
}

/// A limit past which `gc` removes things.
#[derive(Clone)]
pub(crate) struct Limit<T> {
    pub value: T,
    /// Says how the text was read, if it may have been meant otherwise.
    pub warning: Option<String>,
}

pub(super) fn backend() -> impl TypedValueParser<Value = Backend> {
    PossibleValuesParser::new(Backend::WORDS).try_map(|word| Backend::from_word(&word).ok_or("unknown"))
}

pub(super) fn ports(text: &str) -> Result<Ports, &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    match (local.parse(), remote.parse()) {
        (Ok(local), Ok(remote @ 1..)) => Ok(Ports { local, remote }),
        _ => Err("write a port from 1 to 65535, as 6006 or 9000:6006"),
    }
}

pub(super) fn param(text: &str) -> Result<Param, &'static str> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE, such as lr=0.1")?;
    Ok(Param { name: name.trim().to_owned(), value: value.to_owned() })
}

pub(super) fn age(text: &str) -> Result<Limit<Duration>, &'static str> {
    const MINUTES_IN_A_MONTH: u32 = 31 * 24 * 60;
    let value = parse_duration(text).ok_or("write a duration such as 12h or 7d")?;
    // Elsewhere `6M` is minutes. Here it may well be months, and that reading loses nothing.
    if let Some(number) = text.trim().strip_suffix('M').filter(|number| number.trim().parse::<f64>().is_ok()) {
        let warning = format!("--older-than takes {text} as months; for minutes, write {number}m");
        return Ok(Limit { value: value * MINUTES_IN_A_MONTH, warning: Some(warning) });
    }
    Ok(Limit { value, warning: None })
}

pub(super) fn idle_time(text: &str) -> Result<Duration, &'static str> {
    let sensible = Duration::from_secs(1)..=Duration::from_secs(365 * 86_400);
    parse_duration(text).filter(|idle| sensible.contains(idle)).ok_or("write a duration from 1s to 365d, such as 30m")
}

pub(super) fn size(text: &str) -> Result<Limit<u64>, &'static str> {
    // To Kubernetes `500m` is half a byte, which no one means.
    let quantity = text.trim_end_matches('B').replace('m', "M");
    let value = parse_quantity(&quantity).ok_or("write a size such as 500Mi or 20Gi")? as u64;
    let mut warning = None;
    if matches!(text.parse(), Ok(1..1_000_000)) {
        warning = Some(format!("with no unit, --max-size is {text} bytes; for more, write {text}Mi or {text}Gi"));
    }
    Ok(Limit { value, warning })
}
