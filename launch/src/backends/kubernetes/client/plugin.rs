//! Runs a kubeconfig's credential plugin. Its stdout is never shown; its stderr is the user's, as under kubectl.

use std::io::{self, IsTerminal};
use std::process::Stdio;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube::config::{ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::json;
use tokio::process::Command;

use super::LoginError;

/// Long enough to log in with a browser.
const TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Deserialize)]
struct ExecCredential {
    status: PluginCredential,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct PluginCredential {
    pub token: Option<String>,
    pub client_certificate_data: Option<String>,
    pub client_key_data: Option<String>,
    pub expiration_timestamp: Option<Timestamp>,
}

pub(super) async fn run(exec: &ExecConfig) -> Result<PluginCredential, LoginError> {
    let program = exec.command.as_deref().ok_or_else(|| LoginError("its login plugin has no `command`".to_owned()))?;
    let failed = |what: &str| LoginError(format!("its login plugin failed: {program} {what}"));
    let child = command(program, exec).spawn().map_err(|error| {
        let hint = exec.install_hint.as_ref().map(|hint| format!(". {}", hint.trim())).unwrap_or_default();
        failed(&format!("cannot be started: {error}{hint}"))
    })?;
    let output = match tokio::time::timeout(TIMEOUT, child.wait_with_output()).await {
        Ok(Ok(output)) if output.status.success() => output,
        Ok(Ok(output)) => return Err(failed(&format!("ended with {}", output.status))),
        Ok(Err(error)) => return Err(failed(&format!("cannot be read from: {error}"))),
        Err(_) => return Err(failed(&format!("did not end in {}", humantime::format_duration(TIMEOUT)))),
    };
    match serde_saphyr::from_slice(&output.stdout) {
        Ok(ExecCredential { status }) if status.token.is_some() || status.client_certificate_data.is_some() => {
            Ok(status)
        }
        _ => Err(failed("printed no ExecCredential with a token or a certificate")),
    }
}

fn command(program: &str, exec: &ExecConfig) -> Command {
    let is_interactive = exec.interactive_mode != Some(ExecInteractiveMode::Never) && io::stdin().is_terminal();
    let mut info = json!({"apiVersion": exec.api_version, "kind": "ExecCredential"});
    info["spec"]["interactive"] = json!(is_interactive);
    if let Some(cluster) = &exec.cluster {
        info["spec"]["cluster"] = json!(cluster);
    }
    let mut command = Command::new(program);
    command.args(exec.args.iter().flatten()).env("KUBERNETES_EXEC_INFO", info.to_string());
    for variable in exec.env.iter().flatten() {
        if let (Some(name), Some(value)) = (variable.get("name"), variable.get("value")) {
            command.env(name, value);
        }
    }
    command.stdin(if is_interactive { Stdio::inherit() } else { Stdio::null() });
    command.stdout(Stdio::piped()).kill_on_drop(true);
    command
}
