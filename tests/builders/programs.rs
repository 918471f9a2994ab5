//! Which Podwright is sent to other machines. `run --detach` pushes it in the supervisor's image.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use podwright_registry_mock::{Fault, Registry};
use serde_json::json;

use crate::harness::{Output, PROGRAM, Project, Running, shell};
use crate::images::{Image, platforms, two_platform_base};
use crate::stand_in_program::stand_in_program;
use crate::workspace::{pushing_to, workflow};

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");
pub(crate) const IN_IMAGE: &str = "podwright/bin/podwright";

/// This machine's architecture, and another.
fn architectures() -> [&'static str; 2] {
    platforms().map(|platform| platform.trim_start_matches("linux/"))
}

/// A workflow for Kubernetes, whose one rank has this architecture. The registry also stands for the API server, which it
/// is not, so each launch fails once its images are pushed.
pub(crate) fn project_on(registry: &Registry, architecture: &str) -> Project {
    let text = workflow("", &format!("[x]\n        platform: linux/{architecture}"));
    let mut project = pushing_to(registry, Project::new(&text.replace("scratch", &two_platform_base(registry, &[]))));
    let kubeconfig = json!({
        "current-context": "none",
        "contexts": [{"name": "none", "context": {"cluster": "none"}}],
        "clusters": [{"name": "none", "cluster": {"server": format!("http://{}", registry.host())}}],
    });
    let kubeconfig = project.write("app/code", "").write("../kubeconfig", kubeconfig.to_string()).outside("kubeconfig");
    project.set("KUBECONFIG", kubeconfig.display()).set("PODWRIGHT_BACKEND", "kubernetes");
    project
}

/// `podwright` is a command that starts Podwright in a project of `project_on`.
pub(crate) fn supervisor_image(registry: &Registry, podwright: &mut Command) -> Image {
    registry.clear_log();
    let output = Running::start(podwright.args(["run", "--detach"])).finish().exits(1);
    for request in registry.requests() {
        if let Some((repository, reference)) = request.path.trim_start_matches("/v2/").split_once("/manifests/")
            && request.method == "PUT"
        {
            let image = Image::pull(registry, &format!("{}/{repository}@{reference}", registry.host()));
            if image.files.contains_key(IN_IMAGE) {
                return image;
            }
        }
    }
    panic!("no supervisor was pushed:\n{}", output.stderr);
}

/// Podwright in a folder of its own, started through a link, as `uv tool install` leaves it.
struct Installed {
    project: Project,
    registry: Registry,
    /// Holds `installed/` and `named/`.
    folder: tempfile::TempDir,
}

impl Installed {
    fn for_rank_on(architecture: &str) -> Self {
        let registry = Registry::start();
        let project = project_on(&registry, architecture);
        let folder = tempfile::tempdir().unwrap();
        let installed = Self { project, registry, folder };
        fs::create_dir(installed.path("installed")).unwrap();
        fs::create_dir(installed.path("named")).unwrap();
        // Another test's hard link would change the file's ctime while Podwright reads it. And a file that this process
        // writes cannot be started while another test's child has it open.
        shell(Command::new("cp").arg(PROGRAM).arg(installed.path("installed/podwright")));
        symlink(installed.path("installed/podwright"), installed.project.outside("podwright")).unwrap();
        installed
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.folder.path().canonicalize().unwrap().join(relative)
    }

    fn put(&self, folder: &str, architecture: &str, program: &[u8]) -> PathBuf {
        let path = self.path(&format!("{folder}/podwright-linux-{architecture}"));
        fs::write(&path, program).unwrap();
        path
    }

    fn name_folder(&mut self, folder: &str) {
        let folder = self.path(folder);
        self.project.set("PODWRIGHT_PROGRAMS", folder.display());
    }

    fn command(&self) -> Command {
        self.project.tool(self.project.outside("podwright").to_str().unwrap())
    }

    fn run(&self, line: &str) -> Output {
        Running::start(self.command().args(line.split(' '))).finish()
    }

    fn supervisor_image(&self) -> Image {
        supervisor_image(&self.registry, &mut self.command())
    }
}

#[test]
fn the_named_folder_comes_before_the_one_of_the_executable() {
    for architecture in architectures() {
        let mut installed = Installed::for_rank_on(architecture);
        let program = |note: &str| [stand_in_program(architecture, VERSION), note.into()].concat();
        let assert_sends = |installed: &Installed, note: &str| {
            let image = installed.supervisor_image();
            assert_eq!(image.config["architecture"], architecture);
            assert_eq!((image.files.len(), &image.files[IN_IMAGE]), (1, &program(note)));
        };
        installed.put("installed", architecture, &program("beside"));
        assert_sends(&installed, "beside");

        installed.name_folder("named");
        installed.put("installed", architecture, &program("upgraded"));
        assert_sends(&installed, "upgraded");
        installed.put("named", architecture, &program("named"));
        assert_sends(&installed, "named");
    }
}

#[test]
fn a_supervisor_is_for_this_machine_where_there_is_no_program_for_the_ranks() {
    let [own, other] = architectures();
    let installed = Installed::for_rank_on(other);
    installed.put("installed", own, &stand_in_program(own, VERSION));
    assert_eq!(installed.supervisor_image().config["architecture"], own);
}

#[test]
fn without_a_static_program_the_executable_goes_with_its_libraries() {
    let image = Installed::for_rank_on(architectures()[0]).supervisor_image();
    assert!(image.files[IN_IMAGE] == fs::read(PROGRAM).unwrap());
    assert!(image.files.contains_key("podwright/lib/libc.so.6"), "{:?}", image.files.keys());
}

#[test]
fn a_file_that_does_not_fit_is_named_with_its_fault() {
    // For the other architecture too, where a missing file would be passed over.
    let [own, other] = architectures();
    for (wanted, unwanted) in [(own, other), (other, own)] {
        let installed = Installed::for_rank_on(wanted);
        let whole = stand_in_program(wanted, VERSION);
        for (program, fault) in [
            (stand_in_program(unwanted, VERSION), format!("is a program for {unwanted}, not for linux/{wanted}")),
            (b"\xcf\xfa\xed\xfe\x0c".to_vec(), format!("is a program for macOS, not for linux/{wanted}")),
            (stand_in_program(wanted, "0.0.9"), format!("is Podwright 0.0.9, and this is {VERSION}")),
            (whole[..whole.len() - 1].to_vec(), "states no version of Podwright".to_owned()),
            (b"<html>Not Found</html>".to_vec(), "is not a Linux program".to_owned()),
            (Vec::new(), "is not a Linux program".to_owned()),
        ] {
            let path = installed.put("installed", wanted, &program);
            installed.run("run --detach").exits(2).says(&format!("{} {fault}", path.display())).says("or remove it");
        }
    }
}

/// The version is checked first, so this also shows that the real program states it.
#[test]
fn a_program_that_is_not_static_is_refused() {
    let own = architectures()[0];
    let installed = Installed::for_rank_on(own);
    let path = installed.path(&format!("installed/podwright-linux-{own}"));
    symlink(PROGRAM, &path).unwrap();
    installed.run("run --detach").exits(2).says(&format!("{} is not a static program: it needs /lib", path.display()));
}

#[test]
fn a_wrong_folder_or_a_broken_link_is_not_passed_over() {
    let own = architectures()[0];
    let mut installed = Installed::for_rank_on(own);
    installed.name_folder("nmaed");
    installed.run("run --detach").exits(2).says("PODWRIGHT_PROGRAMS is").says("nmaed\", which is not a folder");

    installed.name_folder("named");
    let path = installed.path(&format!("named/podwright-linux-{own}"));
    symlink("gone", &path).unwrap();
    installed.run("run --detach").exits(2).says(&format!("{} cannot be read", path.display()));
}

#[test]
fn a_missing_program_is_named_with_the_folders_that_were_searched() {
    let other = architectures()[1];
    let mut installed = Installed::for_rank_on(other);
    installed.name_folder("named");
    let folders = format!("{} or {}", installed.path("named").display(), installed.path("installed").display());
    // `dev` first looks for ranks that it has left.
    installed.registry.inject(
        "GET /configmaps",
        1,
        Fault::Reply(200, json!({"metadata": {}, "items": []}).to_string()),
    );
    installed.run("dev").exits(2).says(&format!("there is no podwright-linux-{other} in {folders}"));
}
