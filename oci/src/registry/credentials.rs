//! Finds a login where Docker, Podman and CI systems keep it.
//!
//! docker_credential is not used: it runs helpers with no time-out, puts their output in its errors, and reads the
//! files in another order than Docker and Podman do.

use std::path::PathBuf;
use std::process::Stdio;

use base64::prelude::*;
use serde_json::Value;
use tokio::io::AsyncWriteExt;

use super::Settings;
use crate::reference::{DOCKER_HUB, Repository};

const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";

/// Has no `Debug`, so that it cannot be printed by accident.
#[derive(Clone, PartialEq)]
pub(super) enum Credential {
    Password {
        user: String,
        password: String,
    },
    /// A refresh token, which the token service exchanges.
    Identity(String),
    /// Sent to the registry as it is.
    Token(String),
}

pub(super) struct Login {
    pub credential: Option<Credential>,
    /// Where the credential came from, or what went wrong while looking.
    pub origin: Option<String>,
}

impl Credential {
    pub(super) fn secret(&self) -> &str {
        match self {
            Self::Password { password: secret, .. } | Self::Identity(secret) | Self::Token(secret) => secret,
        }
    }
}

/// A broken file or helper is noted and skipped, since a public image needs no login at all.
pub(super) async fn find(settings: &Settings, repository: &Repository) -> Login {
    if settings.own_host.as_ref() == Some(&repository.host)
        && let Some(login) = from_variables(settings, "PODWRIGHT_REGISTRY_USERNAME", "PODWRIGHT_REGISTRY_PASSWORD")
    {
        return login;
    }
    let mut first_fault = None;
    for DockerConfig { origin, json } in docker_configs(settings) {
        let found = match json {
            Some(config) => from_config(settings, &config, repository).await,
            None => Err("it cannot be read as JSON".to_owned()),
        };
        match found {
            Ok(Some(credential)) => return Login { credential: Some(credential), origin: Some(origin) },
            Err(fault) if first_fault.is_none() => first_fault = Some(format!("{origin}: {fault}")),
            _ => {}
        }
    }
    if settings.variable("CI_REGISTRY") == Some(&repository.host)
        && let Some(login) = from_variables(settings, "CI_REGISTRY_USER", "CI_REGISTRY_PASSWORD")
    {
        return login;
    }
    Login { credential: None, origin: first_fault }
}

fn from_variables(settings: &Settings, user: &str, password: &str) -> Option<Login> {
    let credential = Credential::Password {
        user: settings.variable(user)?.to_owned(),
        password: settings.variable(password)?.to_owned(),
    };
    Some(Login { credential: Some(credential), origin: Some(password.to_owned()) })
}

struct DockerConfig {
    /// A path, or a variable's name.
    origin: String,
    /// `None` if it cannot be read.
    json: Option<Value>,
}

/// In the order in which they are tried.
fn docker_configs(settings: &Settings) -> Vec<DockerConfig> {
    let parse = |text: &str| serde_json::from_str(text.trim_start_matches('\u{feff}')).ok();
    let mut configs = Vec::new();
    if let Some(text) = settings.variable("DOCKER_AUTH_CONFIG") {
        configs.push(DockerConfig { origin: "DOCKER_AUTH_CONFIG".to_owned(), json: parse(text) });
    }
    let mut paths = vec![
        settings.variable("REGISTRY_AUTH_FILE").map(PathBuf::from),
        settings.path("DOCKER_CONFIG", "config.json"),
        settings.path("XDG_RUNTIME_DIR", "containers/auth.json"),
        settings.config_home("containers/auth.json"),
    ];
    if settings.variable("DOCKER_CONFIG").is_none() {
        paths.push(settings.path("HOME", ".docker/config.json"));
    }
    for path in paths.into_iter().flatten().filter(|path| path.exists()) {
        let json = std::fs::read_to_string(&path).ok().and_then(|text| parse(&text));
        configs.push(DockerConfig { origin: path.display().to_string(), json });
    }
    configs
}

async fn from_config(
    settings: &Settings,
    config: &Value,
    repository: &Repository,
) -> Result<Option<Credential>, String> {
    let helper = best_entry(&config["credHelpers"], repository).unwrap_or(&config["credsStore"]);
    let from_helper = match helper.as_str().filter(|helper| !helper.is_empty()) {
        Some(helper) => ask_helper(settings, helper, &repository.host).await,
        None => Ok(None),
    };
    match (from_helper, best_entry(&config["auths"], repository).and_then(from_entry)) {
        (Ok(None) | Err(_), Some(inline)) => Ok(Some(inline)),
        (from_helper, _) => from_helper,
    }
}

/// Docker's keys may be URLs. Podman's may hold a path, and the longest wins.
fn best_entry<'a>(map: &'a Value, repository: &Repository) -> Option<&'a Value> {
    let name = format!("{repository}/");
    let mut best = None;
    let mut best_length = 0;
    for (key, entry) in map.as_object()? {
        let key = match key.split_once("://") {
            Some((_, rest)) => rest.split('/').next().unwrap_or(rest),
            None => key,
        };
        let key = key.replacen("index.docker.io", DOCKER_HUB, 1).replacen("registry-1.docker.io", DOCKER_HUB, 1);
        if key.len() >= best_length && name.starts_with(&format!("{}/", key.trim_end_matches('/'))) {
            best = Some(entry);
            best_length = key.len();
        }
    }
    best
}

fn from_entry(entry: &Value) -> Option<Credential> {
    let text = |key: &str| entry[key].as_str().filter(|text| !text.is_empty()).map(str::to_owned);
    if let Some(token) = text("identitytoken") {
        return Some(Credential::Identity(token));
    }
    if let Some(token) = text("registrytoken") {
        return Some(Credential::Token(token));
    }
    if let Some(credential) = text("auth").and_then(|auth| decode_auth(&auth)) {
        return Some(credential);
    }
    Some(Credential::Password { user: text("username")?, password: text("password")? })
}

/// `user:password`, in Base64.
fn decode_auth(auth: &str) -> Option<Credential> {
    let pair = String::from_utf8(BASE64_STANDARD.decode(auth.trim()).ok()?).ok()?;
    let (user, password) = pair.split_once(':')?;
    Some(Credential::Password { user: user.to_owned(), password: password.to_owned() })
}

/// Nothing that the helper prints reaches a message.
async fn ask_helper(settings: &Settings, helper: &str, host: &str) -> Result<Option<Credential>, String> {
    let program = format!("docker-credential-{helper}");
    if helper.contains('/') {
        return Err(format!("{program:?} is not a program's name"));
    }
    let mut command = tokio::process::Command::new(&program);
    command.arg("get").envs(&settings.environment).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let ask = async {
        let mut child = command.kill_on_drop(true).spawn()?;
        if let Some(mut input) = child.stdin.take() {
            _ = input.write_all(if host == DOCKER_HUB { DOCKER_HUB_KEY } else { host }.as_bytes()).await;
        }
        child.wait_with_output().await
    };
    let output =
        tokio::time::timeout(settings.timeout, ask).await.map_err(|_| format!("{program} did not answer in time"))?;
    let output = output.map_err(|error| format!("cannot run {program}: {error}"))?;
    let reply: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    match (reply["Username"].as_str(), reply["Secret"].as_str()) {
        (Some("<token>"), Some(secret)) => Ok(Some(Credential::Identity(secret.to_owned()))),
        (Some(user), Some(secret)) if !secret.is_empty() => {
            Ok(Some(Credential::Password { user: user.into(), password: secret.into() }))
        }
        // The helpers' protocol has no other way to say that there is no login than this text.
        _ if output.status.success() || String::from_utf8_lossy(&output.stdout).contains("not found") => Ok(None),
        _ => Err(format!("{program} failed ({})", output.status)),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn docker_hubs_login_is_found_under_each_of_its_names_and_used_nowhere_else() {
        for key in [DOCKER_HUB_KEY, "docker.io", "index.docker.io", "registry-1.docker.io", "docker.io/acme"] {
            let is_found = |name: &str| best_entry(&json!({key: 1}), &name.parse().unwrap()).is_some();
            assert!(
                is_found("acme/app") && !is_found("docker.io.example/acme/app") && !is_found("example.org/acme/app"),
                "{key}"
            );
        }
    }
}
