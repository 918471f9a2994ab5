//! A workflow of one workspace and one rank, and the table of changes that each builder is put through.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use podwright_registry_mock::Registry;

use crate::harness::{Project, shell};

/// The workspace is `app`, in the folder `app`; the rank is `job/main-0`. Its base is the param `base`.
pub(crate) fn workflow(settings: &str, command: &str) -> String {
    format!(
        "version: 1\nname: test\nparams: {{base: scratch}}\nworkspaces:\n  app: {{path: app, {settings}}}\n\
         jobs:\n  job:\n    roles:\n      - name: main\n        image: ${{{{ params.base }}}}\n        \
         workspaces: [app]\n        command: {command}\n"
    )
}

pub(crate) fn pushing_to(registry: &Registry, mut project: Project) -> Project {
    project.set("PODWRIGHT_REGISTRY", format!("{}/team", registry.host()));
    project
}

/// What the rank prints in a new local run.
#[track_caller]
pub(crate) fn printed(project: &Project) -> String {
    project.run("run --rerun").ok().log("job/main-0").join("\n")
}

/// Puts a shell script first on PATH under a tool's name. In it, `$real` is the tool that it hides.
pub(crate) fn stand_in(project: &mut Project, tool: &str, script: &str) {
    let folder = project.outside("tools");
    let rest = project.env["PATH"].trim_start_matches(&format!("{}:", folder.display())).to_owned();
    let real = shell(project.tool("sh").env("PATH", &rest).args(["-c", &format!("command -v {tool} || true")]));
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join(tool), format!("#!/bin/sh\nreal='{real}'\n{script}\n")).unwrap();
    fs::set_permissions(folder.join(tool), fs::Permissions::from_mode(0o755)).unwrap();
    project.set("PATH", format!("{}:{rest}", folder.display()));
}

/// Makes a tool report another version.
pub(crate) fn upgrade(project: &mut Project, tool: &str, flag: &str) {
    stand_in(
        project,
        tool,
        &format!("[ \"$1\" = {flag} ] || exec \"$real\" \"$@\"\n\"$real\" {flag} | sed '1s/ / 9/'"),
    );
}

pub(crate) fn touch(project: &Project, file: &str) {
    shell(project.tool("touch").args(["-t", "200102030405", file]));
}

/// A name, the change, and a part of the reason for the rebuild, or `None` if there must be none.
pub(crate) type Change = (&'static str, fn(&mut Project), Option<&'static str>);

/// Makes the changes one after another, with a build after each.
#[track_caller]
pub(crate) fn check_changes(project: &mut Project, line: &str, stage: &str, changes: &[Change]) {
    assert!(project.summary(line).ran().contains(&stage));
    for (name, change, reason) in changes {
        change(project);
        let summary = project.summary(line);
        assert_eq!(summary.ran().contains(&stage), reason.is_some(), "{name}: {summary:?}");
        assert!(reason.is_none_or(|reason| summary.reason(stage).contains(reason)), "{name}: {summary:?}");
    }
}
