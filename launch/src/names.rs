//! Generated names. All fit a DNS label, so none can be refused later.

use sha2::{Digest, Sha256};

const LONGEST_LABEL: usize = 63;

/// Keeps as much of the text as fits, with a hash in place of the rest.
pub(crate) fn shorten(text: &str, longest: usize) -> String {
    if text.len() <= longest {
        return text.to_owned();
    }
    let kept = text[..text.floor_char_boundary(longest - 7)].trim_end_matches('-');
    format!("{kept}-{}", &hex::encode(Sha256::digest(text))[..6])
}

pub(crate) fn with_suffix(stem: &str, suffix: &str) -> String {
    format!("{}-{suffix}", shorten(stem, LONGEST_LABEL - 1 - suffix.len()))
}

/// Whether the text is safe as a file's or an object's name.
pub(crate) fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
}

/// What the names of all of a job's runs begin with.
pub(crate) fn run_prefix(workflow: &str, job: &str) -> String {
    shorten(&format!("{workflow}-{job}"), LONGEST_LABEL - "-12345678-99999".len())
}

/// Stands for a cell's name where only a label's value fits.
pub(crate) fn cell_id(name: &str) -> String {
    hex::encode(&Sha256::digest(name)[..16])
}

pub(crate) fn run_name(workflow: &str, job: &str, key: &str, number: u32) -> String {
    format!("{}-{key:.8}-{number}", run_prefix(workflow, job))
}

/// A run's name ends in a plain number, so this is none.
pub(crate) fn submission_name(workflow: &str, key: &str, number: u32) -> String {
    format!("{}-{key:.8}-s{number}", shorten(workflow, LONGEST_LABEL - "-12345678-s99999".len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_fit_and_stay_distinct() {
        let long = "x".repeat(62);
        let [a, b] = ["a", "b"].map(|job| run_name(&long, &format!("{long}{job}"), "0123456789abcdef", 12));
        assert!(a != b && a.len() <= LONGEST_LABEL && a.ends_with("-01234567-12"), "{a}");
        assert_eq!(run_name("resnet", "train", "3fa9c1d2ffff", 1), "resnet-train-3fa9c1d2-1");
    }
}
