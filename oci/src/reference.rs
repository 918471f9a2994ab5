//! The names of images and repositories.
//!
//! oci-client's parser is not called here. It compiles a large regular expression on first use, which costs each command
//! tens of milliseconds; it refuses IPv6 hosts; and it has one message for nearly all faults. A test keeps the two in step.

use std::path::PathBuf;
use std::{fmt, str::FromStr};

use crate::digest::Digest;

pub(crate) const DOCKER_HUB: &str = "docker.io";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Repository {
    pub host: String,
    pub path: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub repository: Repository,
    pub tag: String,
    /// Wins over the tag.
    pub digest: Option<Digest>,
}

/// What a role's `image` may be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BaseName {
    Scratch,
    Registry(Reference),
    Layout { folder: PathBuf, tag: Option<String> },
    Archive(PathBuf),
}

/// `name[:port]`, where the name may be an IPv6 address in brackets.
fn is_host(text: &str) -> bool {
    let (name, port) = match text.rsplit_once(':') {
        Some((name, port)) if !text.ends_with(']') => (name, port),
        _ => (text, "443"),
    };
    let is_label = |label: &str| !label.is_empty() && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    let is_name = match name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => name.split('.').all(is_label),
    };
    let is_port = !port.is_empty() && port.chars().all(|c| c.is_ascii_digit());
    is_name && is_port && url::Url::parse(&format!("https://{name}:{port}")).is_ok()
}

fn fault_in_repository(host: &str, path: &str) -> Option<&'static str> {
    if !is_host(host) {
        Some("its host is not a valid host name")
    } else if path.contains([':', '@']) {
        Some("a repository has no tag or digest")
    } else if path.contains(char::is_uppercase) {
        Some("repositories are written in lower case")
    } else if !path.split('/').all(is_path_part) {
        Some("use letters and digits, joined by `/`, `-`, `_` or `.`")
    } else if path.len() > 255 {
        Some("its path is longer than 255 characters")
    } else {
        None
    }
}

fn is_path_part(part: &str) -> bool {
    let is_letter = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_separator = |run: &str| matches!(run, "." | "_" | "__") || run.chars().all(|c| c == '-');
    part.starts_with(is_letter) && part.ends_with(is_letter) && part.split(is_letter).all(is_separator)
}

fn is_tag(text: &str) -> bool {
    let is_letter = |c: char| c.is_ascii_alphanumeric() || c == '_';
    text.len() <= 128 && text.starts_with(is_letter) && text.chars().all(|c| is_letter(c) || "-.".contains(c))
}

/// Keeps a password that was typed into a name out of the message.
fn refuse_login(text: &str) -> Result<(), String> {
    match text.rsplit_once('@') {
        Some((_, after)) if after.contains(['/', '.']) || !after.contains(':') => {
            Err("after `@` an image name takes only a digest; a login does not belong in it".to_owned())
        }
        _ if text.contains("://") => Err("an image name has no http:// or https://".to_owned()),
        _ => Ok(()),
    }
}

impl FromStr for Repository {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        refuse_login(text)?;
        let (host, path) = match text.split_once('/') {
            Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (host.to_lowercase(), path),
            None if text.contains(['.', ':']) && is_host(text) => {
                return Err(format!("{text:?} names a registry but no repository in it"));
            }
            _ => (DOCKER_HUB.to_owned(), text),
        };
        let host =
            if matches!(&*host, "index.docker.io" | "registry-1.docker.io") { DOCKER_HUB.to_owned() } else { host };
        let path = if host == DOCKER_HUB && !path.contains('/') { format!("library/{path}") } else { path.to_owned() };
        match fault_in_repository(&host, &path) {
            Some(fault) => Err(format!("{text:?} is not a valid repository: {fault}")),
            None => Ok(Self { host, path }),
        }
    }
}

impl FromStr for Reference {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        refuse_login(text)?;
        let (name, digest) = match text.rsplit_once('@') {
            Some((name, digest)) => (name, Some(digest.parse()?)),
            None => (text, None),
        };
        let (name, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
        if !is_tag(tag) {
            return Err(format!("{tag:?} is not a valid tag"));
        }
        let repository = if name.contains('/') { name.parse() } else { format!("{DOCKER_HUB}/{name}").parse() }?;
        Ok(Self { repository, tag: tag.to_owned(), digest })
    }
}

impl FromStr for BaseName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once(':') {
            None if text == "scratch" => Ok(Self::Scratch),
            Some((kind @ ("oci" | "docker-archive"), "")) => Err(format!("`{kind}:` needs a path")),
            Some(("docker-archive", file)) => Ok(Self::Archive(file.into())),
            Some(("oci", place)) => Ok(match place.split_once(':') {
                Some((folder, tag)) => Self::Layout { folder: folder.into(), tag: Some(tag.to_owned()) },
                None => Self::Layout { folder: place.into(), tag: None },
            }),
            _ => text.parse().map(Self::Registry),
        }
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.host, self.path)
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.digest {
            Some(digest) => write!(out, "{}@{digest}", self.repository),
            None => write!(out, "{}:{}", self.repository, self.tag),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn short_names_mean_what_they_do_to_docker() {
        for (short, full) in [
            ("python", "docker.io/library/python:latest"),
            ("node.js:3.11", "docker.io/library/node.js:3.11"),
            ("pytorch/pytorch:2", "docker.io/pytorch/pytorch:2"),
            ("index.docker.io/debian", "docker.io/library/debian:latest"),
            ("localhost:5000/a", "localhost:5000/a:latest"),
            ("[::1]:5000/a/b:c", "[::1]:5000/a/b:c"),
        ] {
            assert_eq!(short.parse::<Reference>().unwrap().to_string(), full);
        }
    }

    #[test]
    fn a_faulty_name_is_explained_without_its_password() {
        for (name, fault) in [
            ("ghcr.io/Acme/x", "lower case"),
            ("https://ghcr.io/a", "https://"),
            ("me:hunter2@ghcr.io/a", "login"),
            ("a/../b", "letters and digits"),
            ("a:", "tag"),
            ("a@sha256:12", "64"),
        ] {
            let message = name.parse::<Reference>().unwrap_err();
            assert!(message.contains(fault) && !message.contains("hunter2"), "{message}");
        }
        assert!("localhost:5000".parse::<Repository>().unwrap_err().contains("no repository"));
    }

    #[test]
    fn the_implied_library_counts_towards_the_length() {
        assert!("a".repeat(247).parse::<Reference>().is_ok());
        assert!("a".repeat(248).parse::<Reference>().unwrap_err().contains("255"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_full_name_reads_back_as_written(text in "[a-z]{1,5}\\.io(:[1-9][0-9]{0,3})?(/[a-z0-9]{1,4}([._-][a-z0-9]{1,4})?){1,3}(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,9}|@sha256:[0-9a-f]{64})") {
            prop_assert_eq!(text.parse::<Reference>().unwrap().to_string(), text);
        }

        #[test]
        fn oci_client_takes_the_same_names_and_reads_the_same_parts(
            text in "(localhost/|a\\.io(:5000)?/|index\\.docker\\.io/)?[ab1A]{1,3}([/_-]{1,2}[ab1]{0,2}|/a\\.{1,2}b){0,3}(:[a-cA_.-]{0,3})?(@sha256:[0-9a-f]{63,64})?"
        ) {
            let (ours, theirs) = (text.parse::<Reference>(), text.parse::<oci_client::Reference>());
            // oci-client takes an upper-case first part as a host, and then looks for it on Docker Hub.
            let theirs = theirs.ok().filter(|theirs| !theirs.repository().contains('A'));
            prop_assert_eq!(ours.is_ok(), theirs.is_some(), "{:?}", ours);
            if let (Ok(ours), Some(theirs)) = (ours, theirs) {
                prop_assert_eq!(ours.repository.to_string(), format!("{}/{}", theirs.registry(), theirs.repository()));
                prop_assert_eq!(ours.tag, theirs.tag().unwrap_or("latest"));
                prop_assert_eq!(ours.digest.map(String::from), theirs.digest().map(String::from));
            }
        }

        #[test]
        fn an_accepted_name_stays_inside_its_repository(text in "[ab./:@%?#_-]{0,12}") {
            if let Ok(Reference { repository: Repository { host, path }, tag, .. }) = text.parse() {
                let url = url::Url::parse(&format!("https://{host}/v2/{path}/manifests/{tag}")).unwrap();
                prop_assert_eq!(url.path(), format!("/v2/{path}/manifests/{tag}"));
            }
        }
    }
}
