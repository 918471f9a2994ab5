//! The params as a run's record shows them. One that only a builder reads may be a credential, which no record may hold.

use std::collections::BTreeMap;

const HIDDEN: &str = "(hidden)";
const LONGEST_VALUE: usize = 500;
/// How the name of a credential ends, without its separators.
const CREDENTIAL_ENDINGS: [&str; 9] =
    ["token", "secret", "password", "passwd", "credentials", "apikey", "accesskey", "secretkey", "privatekey"];

pub fn shown_params(params: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    params.iter().map(|(name, value)| (name.clone(), shown_value(name, value))).collect()
}

fn shown_value(name: &str, value: &str) -> String {
    let name = name.to_lowercase().replace(['_', '-', '.'], "");
    if CREDENTIAL_ENDINGS.iter().any(|ending| name.ends_with(ending)) {
        return HIDDEN.to_owned();
    }
    let value = without_logins(value);
    if value.len() > LONGEST_VALUE {
        format!("{}…", &value[..value.floor_char_boundary(LONGEST_VALUE)])
    } else {
        value
    }
}

/// Hides what comes before the host in each URL.
fn without_logins(text: &str) -> String {
    let mut pieces = Vec::new();
    for piece in text.split("://") {
        let authority = piece.split(['/', ' ']).next().unwrap_or_default();
        match authority.rfind('@').filter(|_| !pieces.is_empty()) {
            Some(at) => pieces.push(format!("{HIDDEN}{}", &piece[at..])),
            None => pieces.push(piece.to_owned()),
        }
    }
    pieces.join("://")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_credentials_are_hidden() {
        for (name, value) in [("lr", "1e-3"), ("max_tokens", "64"), ("tokenizer", "bpe"), ("base", "a/b@sha256:00")] {
            assert_eq!(shown_value(name, value), value);
        }
        for name in ["HF_TOKEN", "wandb-api-key", "dbPassword"] {
            assert_eq!(shown_value(name, "x"), HIDDEN);
        }
        assert_eq!(shown_value("index", "https://me:p@ss@host/a@b"), "https://(hidden)@host/a@b");
    }
}
