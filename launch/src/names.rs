//! Generated names. All fit a DNS label, so none can be refused later.

use sha2::{Digest, Sha256};

use crate::record::Run;

const LABEL: usize = 63;

/// Keeps as much of the text as fits, with a hash in place of the rest.
fn shorten(text: &str, longest: usize) -> String {
    if text.len() <= longest {
        return text.to_owned();
    }
    let kept = text[..text.floor_char_boundary(longest - 7)].trim_end_matches('-');
    format!("{kept}-{}", &hex::encode(Sha256::digest(text))[..6])
}

fn with_suffix(stem: &str, suffix: &str) -> String {
    format!("{}-{suffix}", shorten(stem, LABEL - 1 - suffix.len()))
}

/// Whether the text is safe as a file's or an object's name.
pub(crate) fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
}

/// What the names of all of a job's runs begin with.
pub(crate) fn run_stem(workflow: &str, job: &str) -> String {
    shorten(&format!("{workflow}-{job}"), LABEL - "-12345678-99999".len())
}

pub(crate) fn run(workflow: &str, job: &str, key: &str, number: u32) -> String {
    format!("{}-{key:.8}-{number}", run_stem(workflow, job))
}

impl Run {
    /// The name of something that one attempt has. It has never been looked up before, so no DNS cache holds it, and
    /// no rank of another attempt knows it.
    pub(crate) fn object_name(&self, attempt: u32, part: &str) -> String {
        // A Service's name must begin with a letter.
        let letter = if self.name.starts_with(|c: char| c.is_ascii_digit()) { "r" } else { "" };
        with_suffix(&format!("{letter}{}", self.name), &format!("{}-a{attempt}-{}", shorten(part, 28), self.id))
    }

    pub(crate) fn rank_name(&self, attempt: u32, rank: usize) -> String {
        self.object_name(attempt, &self.host_name(rank))
    }

    pub(crate) fn host_name(&self, rank: usize) -> String {
        with_suffix(&self.gang.ranks[rank].role, &self.gang.ranks[rank].index.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_fit_and_stay_distinct() {
        let long = "x".repeat(62);
        let [a, b] = ["a", "b"].map(|job| run(&long, &format!("{long}{job}"), "0123456789abcdef", 12));
        assert!(a != b && a.len() <= LABEL && a.ends_with("-01234567-12"), "{a}");
        assert_eq!(run("resnet", "train", "3fa9c1d2ffff", 1), "resnet-train-3fa9c1d2-1");
    }
}
