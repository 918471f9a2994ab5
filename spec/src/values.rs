//! The small grammars of single values: durations, quantities, index ranges, names and paths.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// What `gpu` stands for among a role's resources.
pub const GPU: &str = "nvidia.com/gpu";

/// What is wrong with a value, before its place is known.
#[derive(Debug)]
pub(crate) struct Fault {
    pub message: String,
    pub hint: String,
}

impl Fault {
    pub(crate) fn new(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { message: message.into(), hint: hint.into() }
    }

    pub(crate) fn not(text: &str, what: &str, hint: &str) -> Self {
        Self::new(format!("{text:?} is not {what}"), hint)
    }
}

/// `90s`, `1h30m` or `2d`, up to ten years.
pub fn parse_duration(text: &str) -> Option<Duration> {
    // To humantime `M` is a month, which no one who types `10M` means.
    humantime::parse_duration(&text.to_lowercase()).ok().filter(|duration| duration.as_secs() <= 10 * 366 * 86_400)
}

pub(crate) fn seconds(text: &str) -> Result<u64, Fault> {
    let hint = match parse_duration(text).map(|duration| duration.as_secs()) {
        Some(seconds @ 1..) => return Ok(seconds),
        Some(0) => "write 1s or more, or leave the key out",
        None => "give a unit, as in 90s, 10m, 1h30m or 2d",
    };
    Err(Fault::not(text, "a duration of 1s or more", hint))
}

/// A Kubernetes quantity, such as `500m`, `2`, `1e3` or `256Gi`.
pub fn parse_quantity(text: &str) -> Option<f64> {
    let (number, scale) = split_unit(text).unwrap_or((text, 1.0));
    // An exponent does not go with a unit.
    let other_characters = if number == text { ".eE+-" } else { "." };
    if !number.chars().all(|c| c.is_ascii_digit() || other_characters.contains(c)) {
        return None;
    }
    let value = number.parse::<f64>().ok()? * scale;
    if value.is_finite() && value.is_sign_positive() { Some(value) } else { None }
}

/// The number before a quantity's unit, and what the unit multiplies it by.
fn split_unit(text: &str) -> Option<(&str, f64)> {
    let series: [(f64, &[&str]); 3] = [
        (1024.0, &["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]),
        (1000.0, &["k", "M", "G", "T", "P", "E"]),
        (0.001, &["m", "u", "n"]),
    ];
    for (base, units) in series {
        for (unit, exponent) in units.iter().zip(1..) {
            if let Some(number) = text.strip_suffix(unit) {
                return Some((number, base.powi(exponent)));
            }
        }
    }
    None
}

pub(crate) fn count(text: &str) -> Result<u32, Fault> {
    text.trim().parse().map_err(|_| Fault::not(text, "a whole number", "write digits only, such as 4"))
}

pub(crate) fn exit_code(text: &str) -> Result<i32, Fault> {
    let code = text.trim().parse().ok().filter(|code| (1..=255).contains(code));
    code.ok_or_else(|| Fault::not(text, "the exit code of a failure", "write a number from 1 to 255"))
}

pub(crate) fn boolean(text: &str) -> Result<bool, Fault> {
    text.to_lowercase().parse().map_err(|_| Fault::not(text, "true or false", "write true or false"))
}

pub(crate) fn index_range(text: &str) -> Result<RangeInclusive<u32>, Fault> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (count(first), count(last)) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err(Fault::not(text, "an index or a rising range", "write 0, \"1-2\" or [0, 2]")),
    }
}

/// `edge` says which characters may stand anywhere, and `inner` lists those that may not be first or last.
fn is_word(text: &str, longest: usize, edge: fn(char) -> bool, inner: &str) -> bool {
    text.len() <= longest
        && text.starts_with(edge)
        && text.ends_with(edge)
        && text.chars().all(|c| edge(c) || inner.contains(c))
}

fn is_lower(c: char) -> bool {
    c.is_ascii_lowercase() || c.is_ascii_digit()
}

fn is_label_word(text: &str) -> bool {
    is_word(text, 63, |c| c.is_ascii_alphanumeric(), "-_.")
}

fn accept(text: &str, good: bool, what: &str, hint: &str) -> Result<String, Fault> {
    if good { Ok(text.to_owned()) } else { Err(Fault::not(text, what, hint)) }
}

/// Whether the text can be the key of a matrix, or the name of one of a run's values.
pub fn is_value_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "_-./@".contains(c))
}

pub(crate) fn matrix_key(text: &str) -> Result<String, Fault> {
    accept(text, is_value_name(text), "a key of a matrix", "use letters, digits and any of _ - . / @")
}

pub(crate) fn positive_count(text: &str) -> Result<u32, Fault> {
    let count = count(text).ok().filter(|count| *count > 0);
    count.ok_or_else(|| Fault::not(text, "a whole number of 1 or more", "write digits only, such as 4"))
}

/// The name of a workflow, job or role. These become parts of host names.
pub(crate) fn name(text: &str) -> Result<String, Fault> {
    let hint = "use up to 63 lower-case letters, digits and inner hyphens";
    accept(text, is_word(text, 63, is_lower, "-"), "a valid name", hint)
}

/// The nearest valid name, with room for a short suffix. `None` if nothing is left, or only YAML's `null`.
pub fn tidy_name(text: &str) -> Option<String> {
    let tidy = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
    let name: String = text.chars().take(60).map(tidy).collect();
    Some(name.trim_matches('-')).filter(|name| !matches!(*name, "" | "null")).map(str::to_owned)
}

/// The name of a workspace or a program. These become file names.
pub(crate) fn file_name(text: &str) -> Result<String, Fault> {
    accept(text, is_label_word(text), "a valid name", "use up to 63 letters, digits and inner `-`, `_` or `.`")
}

pub(crate) fn object_name(text: &str) -> Result<String, Fault> {
    let hint = "use lower-case letters, digits and inner `-` or `.`";
    accept(text, is_word(text, 253, is_lower, "-."), "the name of a Kubernetes object", hint)
}

pub(crate) fn label_key(text: &str) -> Result<String, Fault> {
    let (prefix, name) = text.split_once('/').unwrap_or(("a", text));
    let hint = "use up to 63 letters, digits and inner `-`, `_` or `.`, after an optional `domain/`";
    accept(text, object_name(prefix).is_ok() && is_label_word(name), "a valid Kubernetes key", hint)
}

pub(crate) fn label_value(text: &str) -> Result<String, Fault> {
    let hint = "use up to 63 letters, digits and inner `-`, `_` or `.`; annotations take any text";
    accept(text, text.is_empty() || is_label_word(text), "a valid label value", hint)
}

pub(crate) fn variable_name(text: &str) -> Result<String, Fault> {
    let good = text.starts_with(|c: char| !c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    accept(text, good, "a valid variable name", "use letters, digits and `_`, and do not begin with a digit")
}

/// `os/architecture[/variant]`, in the spelling that images use.
pub(crate) fn platform(text: &str) -> Result<String, Fault> {
    let spelt = text.replace("x86_64", "amd64").replace("aarch64", "arm64").replace("arm64/v8", "arm64");
    let parts: Vec<&str> = spelt.split('/').collect();
    let known = ["amd64", "arm64", "arm", "386", "ppc64le", "riscv64", "s390x", "loong64"];
    match parts[..] {
        ["linux", architecture] if known.contains(&architecture) => Ok(spelt),
        ["linux", architecture, variant] if known.contains(&architecture) && name(variant).is_ok() => Ok(spelt),
        _ => Err(Fault::not(text, "a Linux platform", "write linux/amd64, linux/arm64 or linux/arm/v7")),
    }
}

/// The path without `.` and empty parts, unless it holds `..` or a name that images use for a deleted file.
fn tidy(path: &str) -> Option<String> {
    let parts: Vec<&str> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    let is_forbidden = |part: &&str| *part == ".." || part.starts_with(".wh.");
    if parts.iter().any(is_forbidden) { None } else { Some(parts.join("/")) }
}

pub(crate) fn absolute_path(text: &str) -> Result<String, Fault> {
    let path = tidy(text).filter(|_| text.starts_with('/') && !text.contains(':'));
    let hint = "begin with `/`, and leave out `..`, `:` and names that begin with `.wh.`";
    path.map(|path| format!("/{path}")).ok_or_else(|| Fault::not(text, "a plain absolute path", hint))
}

pub(crate) fn inner_path(text: &str) -> Result<String, Fault> {
    let path = tidy(text).filter(|_| !text.starts_with('/') && !text.is_empty());
    path.ok_or_else(|| Fault::not(text, "a path inside the workspace", "give a relative path without `..`"))
}

/// The path below `root`, absolute and free of links.
pub(crate) fn existing_path(root: &Path, text: &str) -> Result<PathBuf, Fault> {
    if text.is_empty() {
        return Err(Fault::new("this value is empty", "fill it in, or leave the key out"));
    }
    root.join(text).canonicalize().map_err(|error| {
        Fault::new(format!("cannot open {text:?}: {error}"), "paths are relative to the workflow file, and use `/`")
    })
}

pub(crate) fn owner(text: &str) -> Result<(u32, u32), Fault> {
    let (user, group) = text.split_once(':').unwrap_or((text, text));
    let ids = count(user).ok().zip(count(group).ok());
    ids.ok_or_else(|| Fault::not(text, "a numeric owner", "write \"1000:1000\""))
}

pub(crate) fn python_version(text: &str) -> Result<String, Fault> {
    let minor = text.strip_prefix("3.").and_then(|rest| rest.split('.').next()?.parse::<u8>().ok());
    minor
        .map(|minor| format!("3.{minor}"))
        .ok_or_else(|| Fault::not(text, "a Python version", "write 3.11, for example"))
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    pub(crate) fn seeded() -> ProptestConfig {
        ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
    }

    #[test]
    fn what_is_not_a_quantity_is_refused() {
        for text in ["", "4GB", "1 Gi", "-1", "inf", "NaN", "Gi", "1e3Gi", "4gi", "1e999"] {
            assert_eq!(parse_quantity(text), None, "{text}");
        }
        assert_eq!([parse_quantity("500m"), parse_quantity("1e3")], [Some(0.5), Some(1000.0)]);
    }

    #[test]
    fn a_duration_needs_a_unit_and_m_is_minutes() {
        assert!(seconds("60").is_err() && seconds("0s").is_err() && seconds("99999y").is_err());
        assert_eq!(seconds("10M").unwrap(), 600);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn durations_add_up(hours in 0..1000u64, minutes in 0..600u64, rest in 1..600u64) {
            prop_assert_eq!(seconds(&format!("{hours}h{minutes}m{rest}s")).unwrap(), hours * 3600 + minutes * 60 + rest);
        }

        #[test]
        fn quantities_scale(number in 0..100_000u32, power in 0..3usize) {
            let (binary, decimal) = (["Ki", "Mi", "Gi"][power], ["k", "M", "G"][power]);
            let scaled = |base: f64| Some(f64::from(number) * base.powi(power as i32 + 1));
            prop_assert_eq!(parse_quantity(&format!("{number}{binary}")), scaled(1024.0));
            prop_assert_eq!(parse_quantity(&format!("{number}{decimal}")), scaled(1000.0));
        }

        #[test]
        fn only_rising_ranges_are_taken(first in 0..50u32, last in 0..50u32) {
            prop_assert_eq!(index_range(&format!("{first}-{last}")).ok(), (first <= last).then_some(first..=last));
        }

        #[test]
        fn no_accepted_path_leads_outside(text in "[./a]{0,12}") {
            for path in [absolute_path(&text), inner_path(&text)].into_iter().flatten() {
                prop_assert!(path.split('/').all(|part| part != ".."));
            }
        }
    }
}
