//! A project that runs on the test Slurm. The cluster's home is a folder of this machine, so tests read it directly.

use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Project, REPOSITORY, eventually, shell, suite_setting};

const USER_ID: u32 = 2345;
/// Waits until the test makes the file `go` in the run's output folder.
pub(crate) const WAIT_FOR_GO: &str = "until [ -e $PODWRIGHT_OUTPUT/go ]; do sleep 0.1; done";

pub(crate) struct OnSlurm {
    pub project: Project,
    /// The workflow's, which no other test has.
    pub name: String,
    /// Tests share one, so that the program is sent and each base converted only once.
    pub root: PathBuf,
}

pub(crate) fn home() -> PathBuf {
    Path::new(&suite_setting("SLURM")).join("home")
}

/// Runs `tests/cluster/slurm`, as with `stop-node 2`.
pub(crate) fn control(line: &str) {
    let mut tool = Command::new(format!("{REPOSITORY}/tests/cluster/slurm"));
    shell(tool.args(line.split(' ')).env("SLURM_STATE", suite_setting("SLURM")));
}

pub(crate) fn ssh() -> Command {
    let mut ssh = Command::new(format!("{}/bin/ssh", suite_setting("SLURM")));
    ssh.arg("login");
    ssh
}

/// As the user, on the login node.
#[track_caller]
pub(crate) fn login(line: &str) -> String {
    shell(ssh().arg(line))
}

/// A new folder in the user's home.
pub(crate) fn users_folder(name: &str) -> PathBuf {
    let folder = home().join(name);
    std::fs::create_dir(&folder).unwrap();
    chown(&folder, Some(USER_ID), Some(USER_ID)).unwrap();
    folder
}

/// One job, `job`, on busybox, whose one role is `rank`. `job` and `role` hold more of their keys.
pub(crate) fn script_job(mut job: Value, mut role: Value, script: &str) -> OnSlurm {
    role["name"] = json!("rank");
    job["defaults"] = json!({"image": "{bases}/busybox:1", "command": script});
    job["roles"] = json!([role]);
    OnSlurm::new(&json!({"version": 1, "name": "test", "jobs": {"job": job}}).to_string())
}

impl OnSlurm {
    pub(crate) fn new(workflow: &str) -> Self {
        Self::of(Project::new(workflow))
    }

    /// Renames the workflow and gives it a `slurm` section. `{bases}` becomes the test registry's folder of bases.
    pub(crate) fn of(mut project: Project) -> Self {
        let text = project.read("podwright.yaml").replace("{bases}", &format!("{}/base", suite_setting("REGISTRY")));
        let mut workflow: Value = serde_saphyr::from_str(&text).unwrap();
        let name = format!("t{:x}", fastrand::u32(..));
        workflow["name"] = json!(name);
        workflow["backend"] = json!("slurm");
        workflow["slurm"]["host"] = json!("login");
        project.write("podwright.yaml", workflow.to_string());
        let path = format!("{}/bin:{}", suite_setting("SLURM"), project.env["PATH"]);
        project.set("PATH", path);
        Self { project, name, root: home().join(".podwright") }
    }

    pub(crate) fn edit(&self, change: impl FnOnce(&mut Value)) -> &Self {
        let mut workflow: Value = serde_json::from_str(&self.read("podwright.yaml")).unwrap();
        change(&mut workflow);
        self.write("podwright.yaml", workflow.to_string());
        self
    }

    pub(crate) fn without_images(self) -> Self {
        self.edit(|workflow| workflow["slurm"]["runtime"] = json!("none"));
        self
    }

    /// `suffix` ends the folder's name.
    pub(crate) fn with_own_root(mut self, suffix: &str) -> Self {
        let folder = format!("{}{suffix}", self.name);
        self.edit(|workflow| workflow["slurm"]["root"] = json!(format!("~/{folder}")));
        self.root = home().join(folder);
        self
    }

    /// Puts a shell script in front of one of Slurm's commands on the login node. The real one is in /usr/bin.
    pub(crate) fn wrap(&mut self, command: &str, script: &str) -> PathBuf {
        let folder = home().join(format!("{}-bin", self.name));
        if !folder.exists() {
            users_folder(&format!("{}-bin", self.name));
            let real = format!("{}/bin/ssh", suite_setting("SLURM"));
            let ssh = format!(
                "#!/bin/bash\n[[ ${{!#}} == bash ]] || exec {real} \"$@\"\nexec {real} \"${{@:1:$#-1}}\" 'PATH={}:$PATH bash'\n",
                folder.display()
            );
            self.write_program("bin/ssh", ssh);
            let path = format!("{}:{}", self.path("bin").display(), self.env["PATH"]);
            self.project.set("PATH", path);
        }
        std::fs::write(folder.join(command), format!("#!/bin/sh\nhere={}\n{script}\n", folder.display())).unwrap();
        std::fs::set_permissions(folder.join(command), std::fs::Permissions::from_mode(0o755)).unwrap();
        folder
    }

    /// The entry of `job` in the summary of `status`.
    pub(crate) fn status(&self) -> Value {
        self.summary("status job").0["jobs"]["job"].clone()
    }

    pub(crate) fn output(&self) -> PathBuf {
        self.status()["output"].as_str().unwrap().into()
    }

    pub(crate) fn go(&self) {
        std::fs::write(self.output().join("go"), "").unwrap();
    }

    /// The ids of this workflow's Slurm jobs that are in these states, as squeue takes them.
    pub(crate) fn jobs(&self, states: &str) -> Vec<u64> {
        let listing = login(&format!("squeue -h -t {states} -o '%j %A'"));
        let own = listing.lines().filter(|line| line.starts_with(&format!("{}-", self.name)));
        own.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
    }

    /// The steps through which commands reach into this workflow's ranks.
    pub(crate) fn reaching_steps(&self) -> usize {
        let ids: Vec<String> = self.jobs("running").iter().map(u64::to_string).collect();
        login(&format!("squeue -h -s -j {} -o %j", ids.join(","))).lines().filter(|name| *name == "reach").count()
    }

    pub(crate) fn assert_no_job_is_left(&self) {
        assert_eq!(self.jobs("pending"), [0; 0]);
        eventually("the job's end", || self.jobs("pending,running,completing").is_empty().then_some(()));
    }
}

impl std::ops::Deref for OnSlurm {
    type Target = Project;

    fn deref(&self) -> &Project {
        &self.project
    }
}

/// A test that fails must not keep the nodes from the others.
impl Drop for OnSlurm {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = format!("tail -n 30 '{}'/runs/{}-*/job.log", self.root.display(), self.name);
            let cancel = format!("squeue -h -o '%j %A' | sed -n 's/^{}-.* //p' | xargs -r scancel", self.name);
            if let Ok(output) = ssh().arg(format!("{logs}; {cancel}")).output() {
                eprintln!("{}", String::from_utf8_lossy(&output.stdout));
            }
        }
    }
}
