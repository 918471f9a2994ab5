//! A project with the workspace `code`, and a registry that takes its image.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use podwright_registry_mock::Registry;
use serde_json::Value;

use crate::harness::{Output, Project, shell};

pub(crate) struct Site {
    pub project: Project,
    pub registry: Registry,
}

impl std::ops::Deref for Site {
    type Target = Project;

    fn deref(&self) -> &Project {
        &self.project
    }
}

impl Site {
    /// `workspace` is more settings, in flow style.
    pub(crate) fn new(workspace: &str) -> Self {
        let mut site = Self { project: Project::empty(), registry: Registry::start() };
        site.project.set("PODWRIGHT_REGISTRY", format!("{}/app", site.registry.host()));
        site.write("code/train.py", "print('train')\n");
        site.describe(workspace);
        site
    }

    pub(crate) fn describe(&self, workspace: &str) -> &Self {
        self.describe_with_role(workspace, "image: scratch, platform: linux/amd64")
    }

    pub(crate) fn describe_with_role(&self, workspace: &str, role: &str) -> &Self {
        let workspaces = format!("workspaces: {{code: {{path: code, {workspace}}}}}");
        let role = format!("{{name: worker, workspaces: [code], command: [ls], {role}}}");
        self.write(
            "podwright.yaml",
            format!("version: 1\nname: demo\n{workspaces}\njobs: {{train: {{roles: [{role}]}}}}"),
        );
        self
    }

    /// Runs a script in the project's folder, where git can commit and clone.
    #[track_caller]
    pub(crate) fn sh(&self, script: &str) -> &Self {
        let settings = "[user]\nname = test\nemail = test@example.com\n[protocol \"file\"]\nallow = always\n";
        if !self.outside("home/.gitconfig").exists() {
            fs::write(self.outside("home/.gitconfig"), settings).unwrap();
        }
        shell(self.tool("sh").args(["-ec", script]));
        self
    }

    /// Builds twice, and checks that the cached build warns as the first did.
    #[track_caller]
    pub(crate) fn warnings(&self) -> Output {
        let [first, second] = [self.run("build --json").ok(), self.run("build --json").ok()];
        assert_eq!(second.summary().ran(), [""; 0]);
        let warnings = |output: &Output| -> BTreeSet<String> {
            output.stderr.lines().filter(|line| line.contains("warning")).map(str::to_owned).collect()
        };
        assert_eq!(warnings(&first), warnings(&second));
        second
    }

    /// Builds, unpacks each layer on its own to check that it is whole, and returns a folder with all of them.
    #[track_caller]
    pub(crate) fn unpacked(&self) -> PathBuf {
        let digest = self.summary("build").digests("train").remove(0);
        let manifest: Value = serde_json::from_slice(&self.registry.manifest("app", &digest).unwrap()).unwrap();
        let root = self.outside("unpacked");
        _ = fs::remove_dir_all(&root);
        for layer in manifest["layers"].as_array().unwrap() {
            let blob = self.registry.blob(layer["digest"].as_str().unwrap()).unwrap();
            for folder in [tempfile::tempdir().unwrap().path(), &root] {
                tar::Archive::new(flate2::read::GzDecoder::new(&blob[..])).unpack(folder).unwrap();
            }
        }
        root.join("ws/code")
    }

    /// The image's files, links and empty folders, sorted and joined by spaces.
    #[track_caller]
    pub(crate) fn shipped(&self) -> String {
        let mut find = self.tool("find");
        let found = shell(find.args([".", "!", "-type", "d", "-o", "-empty"]).current_dir(self.unpacked()));
        let names: BTreeSet<&str> = found.lines().map(|line| line.trim_start_matches("./")).collect();
        Vec::from_iter(names).join(" ")
    }
}
