//! Passes a flake's `nixConfig` to the build, which gets only derivations and so would not see it.
//!
//! A substituter can supply any program, so the settings apply only where the user has told Nix to trust them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use podwright_engine::Failure;
use serde_json::{Map, Value};

use super::{FLAKE_FEATURES, INSTALL};
use crate::builders::cached::WorkspaceBuild;
use crate::builders::tool::{Tool, without_logins};

/// The answers that the user asked Nix to remember: for each setting and value, whether to trust it.
type SavedAnswers = BTreeMap<String, BTreeMap<String, bool>>;

#[derive(Debug, Default, PartialEq)]
struct Decision {
    /// Arguments for `nix-store`.
    options: Vec<String>,
    /// Settings, as the warning shows them.
    untrusted: Vec<String>,
}

/// Returns arguments for `nix-store`, and warns of the settings that are not among them.
pub(super) async fn build_options(build: &WorkspaceBuild, flake_folder: &Path) -> Result<Vec<String>, Failure> {
    let ask = async |arguments: &[&str]| {
        let printed = Tool::new(build, "nix", flake_folder, INSTALL).args(FLAKE_FEATURES).args(arguments).ask().await?;
        Ok::<Map<String, Value>, Failure>(serde_json::from_str(&printed).unwrap_or_default())
    };
    let wanted = ask(&["eval", "--json", "--impure", "--expr", "(import ./flake.nix).nixConfig or { }"]).await?;
    if wanted.is_empty() {
        return Ok(Vec::new());
    }
    let decision = decide(&wanted, &ask(&["show-config", "--json"]).await?, &saved_answers(build).unwrap_or_default());
    if !decision.untrusted.is_empty() {
        build.context.warn(format!(
            "workspace {:?} is built without settings of its flake's `nixConfig` that Nix does not trust: {}; add them \
             to nix.conf, or set `accept-flake-config = true` there",
            build.workspace.name,
            without_logins(&decision.untrusted.join(", "))
        ));
    }
    Ok(decision.options)
}

fn saved_answers(build: &WorkspaceBuild) -> Option<SavedAnswers> {
    let data = match build.context.variable("XDG_DATA_HOME") {
        Some(folder) => PathBuf::from(folder),
        None => Path::new(build.context.variable("HOME")?).join(".local/share"),
    };
    serde_json::from_slice(&std::fs::read(data.join("nix/trusted-settings.json")).ok()?).ok()
}

/// `config` is what `nix show-config --json` prints.
fn decide(wanted: &Map<String, Value>, config: &Map<String, Value>, answers: &SavedAnswers) -> Decision {
    let in_force = |name: &str| config.get(name).map(|setting| as_text(&setting["value"])).unwrap_or_default();
    let accepts_all = in_force("accept-flake-config") == "true";
    let mut decision = Decision::default();
    // The prompt is for `nix develop`.
    for (name, value) in wanted.iter().filter(|(name, _)| !name.starts_with("bash-prompt")) {
        let value = as_text(value);
        if accepts_all || answers.get(name).and_then(|values| values.get(&value)) == Some(&true) {
            decision.options.extend(["--option".to_owned(), name.clone(), value]);
        } else if !has_all_words(&in_force(name.trim_start_matches("extra-")), &value) {
            // Keys are long, and say nothing to a reader.
            let shown = if name.ends_with("substituters") { format!("{name} = {value}") } else { name.clone() };
            decision.untrusted.push(shown);
        }
    }
    decision
}

/// A value as nix.conf has it.
fn as_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(as_text).collect::<Vec<_>>().join(" "),
        other => other.to_string(),
    }
}

/// A slash at the end of a URL makes no difference.
fn has_all_words(text: &str, words: &str) -> bool {
    let present: Vec<&str> = text.split_whitespace().map(|word| word.trim_end_matches('/')).collect();
    words.split_whitespace().all(|word| present.contains(&word.trim_end_matches('/')))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn decided(config: Value, answers: Value) -> Decision {
        let wanted = json!({"extra-substituters": ["https://a.test", "https://b.test"], "bash-prompt": "> "});
        decide(&from_value(wanted).unwrap(), &from_value(config).unwrap(), &from_value(answers).unwrap())
    }

    #[test]
    fn a_setting_is_passed_if_trusted_and_named_unless_it_is_in_force() {
        let urls = "https://a.test https://b.test";
        let passed =
            Decision { options: ["--option", "extra-substituters", urls].map(str::to_owned).into(), untrusted: vec![] };
        let named = Decision { options: vec![], untrusted: vec![format!("extra-substituters = {urls}")] };
        assert_eq!(decided(json!({"accept-flake-config": {"value": true}}), json!({})), passed);
        assert_eq!(decided(json!({}), json!({"extra-substituters": {urls: true}})), passed);
        assert_eq!(decided(json!({}), json!({"extra-substituters": {urls: false, "https://a.test": true}})), named);
        assert_eq!(decided(json!({"substituters": {"value": ["https://a.test"]}}), json!({})), named);
        let both = json!({"substituters": {"value": ["https://b.test/", "https://a.test"]}});
        assert_eq!(decided(both, json!({})), Decision::default());
    }
}
