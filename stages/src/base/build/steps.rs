//! Turns `apt` and `run` into a Dockerfile, and the layers that it makes into an image with the parent's configuration.

use podwright_oci::{Additions, Error, Image, Layer};
use podwright_spec::Steps;
use serde_json::json;

use crate::process::Secrets;

/// The packages are its arguments, so the shell never reads their names.
const APT_SCRIPT: &str = "command -v apt-get >/dev/null || { echo 'this base has no apt-get: install the packages with `run`'; exit 1; }; \
    apt-get update; \
    DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \"$@\"; \
    rm -rf /var/lib/apt/lists/*";

/// Each step is a JSON list on one line, in which the engine expands nothing and sees no further instruction.
pub(super) fn dockerfile(steps: &Steps, parent: &str) -> String {
    let mut text = format!("FROM {parent}\nUSER 0:0\n");
    if !steps.apt.is_empty() {
        let mut command = vec!["/bin/sh", "-ec", APT_SCRIPT, "apt"];
        command.extend(steps.apt.iter().map(String::as_str));
        text += &format!("RUN {}\n", json!(command));
    }
    for script in &steps.run {
        text += &format!("RUN {}\n", json!(["/bin/sh", "-ec", script]));
    }
    text
}

/// Only the layers are taken from the engine, so the user, the entrypoint and all else stay the parent's.
pub(super) fn image(steps: &Steps, parent: &Image, layers: &[Layer], secrets: &Secrets) -> Result<Image, Error> {
    let mut commands = Vec::new();
    if !steps.apt.is_empty() {
        commands.push(format!("RUN apt-get install {}", steps.apt.join(" ")));
    }
    for script in &steps.run {
        commands.push(format!("RUN {}", secrets.hide_in(script)));
    }
    // Some engines make no layer for a step that changes nothing. Which step made which layer is then unknown.
    if commands.len() != layers.len() {
        commands = vec![commands.join("\n"); layers.len()];
    }
    parent.patch(&Additions { layers: layers.iter().copied().zip(commands).collect(), ..Additions::default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_cannot_become_another_instruction() {
        let script = "echo \"$HOME\" \\\nUSER nobody\n# <<EOF";
        let text = dockerfile(&Steps { from: String::new(), apt: Vec::new(), run: vec![script.to_owned()] }, "parent");
        let [_, _, step] = text.lines().collect::<Vec<_>>()[..] else { panic!("{text}") };
        let command: Vec<String> = serde_json::from_str(step.strip_prefix("RUN ").unwrap()).unwrap();
        assert_eq!(command, ["/bin/sh", "-ec", script]);
    }
}
