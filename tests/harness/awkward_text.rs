//! One job that every backend must run with its text intact.

use super::Output;

/// Text that a shell, Kubernetes or Podwright itself might take for something else.
pub const AWKWARD_TEXT_JOB: &str = r#"
version: 1
name: text
jobs:
  job:
    roles:
      - name: rank
        image: "{bases}/busybox:1"
        env: {HOME: /nowhere, TEXT: "$$ $(HOME) $(PODWRIGHT_RANK) 'a' \"b\" $${{ rank }}\nsecond line", NUMBER: 007}
        command: [sh, -c, 'printf "%s\n" "$TEXT" "$NUMBER" "$@"', sh, "$$", "$(HOME)", "$$(HOME) $HOME", "it's \"x\"\ny", ""]
"#;

#[track_caller]
pub fn assert_awkward_text_arrived(output: &Output) {
    let variables = ["$$ $(HOME) $(PODWRIGHT_RANK) 'a' \"b\" ${{ rank }}", "second line", "007"];
    let arguments = ["$$", "$(HOME)", "$$(HOME) $HOME", "it's \"x\"", "y", ""];
    assert_eq!(output.log("job/rank-0"), [&variables[..], &arguments].concat());
}
