//! `init` writes a workflow that runs as it stands.

use crate::harness::{Project, shell};

#[track_caller]
fn init_and_run(project: &Project, job: &str) -> Vec<String> {
    project.run("init").ok().says("next: podwright run");
    project.run("run").ok().log(&format!("{job}/worker-0")).into_iter().map(str::to_owned).collect()
}

#[test]
fn an_empty_folder_gets_a_greeting() {
    assert_eq!(init_and_run(&Project::empty(), "project"), ["rank 0 of 1"]);
}

#[test]
fn a_new_cargo_package_runs_its_program_and_is_left_as_it_was() {
    let project = Project::empty();
    project.write("Cargo.toml", "[package]\nname = \"my_tool\"\nversion = \"0.1.0\"\nedition = \"2021\"\n");
    project.write("src/main.rs", "fn main() { println!(\"from Rust\") }");
    assert_eq!(init_and_run(&project, "project"), ["from Rust"]);
    assert_eq!(project.root().read_dir().unwrap().count(), 3);
}

#[test]
fn each_folder_below_becomes_a_workspace() {
    let project = Project::empty();
    project.cargo_program("loader", "fn main() {}").write("tools/flake.nix", "{}");
    project.write("My Model/train.py", "dist.init_process_group()").write("My Model/requirements.txt", "");
    project.write("My Model/.python-version", "3.10.4\n").write("My Model/venv/pyvenv.cfg", "").run("init").ok();
    project.run("validate --backend local").ok().says("loader (1 rank), my-model (1 rank), tools (1 rank)");
    for line in ["path: \"My Model\"", "exclude: [venv]", "    framework: torch", "pytorch/pytorch:", "flake: "] {
        assert!(project.read("podwright.yaml").contains(line), "no {line} in {}", project.read("podwright.yaml"));
    }
}

/// Writes the files, and checks that `init` gives a valid workflow with these lines.
#[track_caller]
fn assert_init_writes(files: &[(&str, &str)], lines: &[&str]) -> String {
    let project = Project::empty();
    for (path, text) in files {
        project.write(path, text);
    }
    project.run("init").ok();
    project.run("validate").ok().never_says("warning");
    let workflow = project.read("podwright.yaml");
    for line in lines {
        assert!(workflow.contains(line), "no {line} in\n{workflow}");
    }
    workflow
}

const TORCH_2_5: &str = "image: pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime";
const BACKEND: &str = "[build-system]\nrequires = ['hatchling']\nbuild-backend = 'hatchling.build'\n";

#[test]
fn a_requirements_file_chooses_the_framework_and_its_base() {
    let base = "\u{feff}torch==2.5.1 \\\r\n  --hash=sha256:00\r\ntorchvision  # for the data\r\n-r ../requirements.txt";
    assert_init_writes(
        &[("requirements.txt", "-r lists/base.txt\nnumpy"), ("lists/base.txt", base), ("scripts/train.py", "")],
        &[TORCH_2_5, "provided: [torch, torchvision]", "    framework: torch", "[python3, scripts/train.py]"],
    );
    for (requirement, lines) in [
        ("tensorflow==2.18.0", ["    framework: tensorflow", "tensorflow/tensorflow:2.18.0-gpu", "[tensorflow]"]),
        ("torch==2.1.0", ["python:3.10-slim", "python: {}", "torch is installed too"]),
        ("jax[cuda12]", ["    framework: jax", "python:3.10-slim", "python: {}"]),
        ("mpi4py", ["    framework: mpi", "apt: [openssh-server", "[mpirun, python3, main.py]"]),
        ("numpy", ["# framework:", "python:3.10-slim", "[python3, main.py]"]),
    ] {
        assert_init_writes(
            &[("requirements.txt", requirement), (".python-version", "3.10.4"), ("main.py", "")],
            &lines,
        );
    }
}

#[test]
fn a_projects_console_script_is_the_command() {
    let project = "[project]\nname = 'm'\ndependencies = ['torch<2.6']\n\
        scripts = {m-eval = 'm.eval:main', m-train = 'm.train:main'}\n";
    let installed = format!("{project}{BACKEND}");
    assert_init_writes(&[("pyproject.toml", &installed), ("train.py", "")], &[TORCH_2_5, "command: [m-train]"]);
    assert_init_writes(&[("pyproject.toml", &installed), ("requirements.txt", "")], &["requirements: pyproject.toml"]);
    assert_init_writes(&[("pyproject.toml", project)], &["sys.exit(m.train.main())"]);
    assert_init_writes(&[("pyproject.toml", "[project]"), ("src/m/__main__.py", "")], &["[python3, -m, m]"]);
}

#[test]
fn poetrys_lock_and_scripts_are_read() {
    let project = "[tool.poetry]\nname = 'm'\nscripts = {fit = 'm:main'}\n\
        dependencies = {python = '^3.10', torch = {version = '^2.1', source = 'cpu'}}";
    let lock = "[[package]]\nname = 'torch'\nversion = '2.5.1+cpu'\ngroups = ['main']";
    assert_init_writes(&[("pyproject.toml", project), ("poetry.lock", lock)], &[TORCH_2_5, "command: [fit]"]);
}

#[test]
fn each_member_of_a_uv_workspace_that_has_a_program_gets_a_job_and_its_own_base() {
    let member = |name: &str| format!("[project]\nname = '{name}'\nscripts = {{{name} = 'a:b'}}\n{BACKEND}");
    let lock = "package = [
        {name = 'trainer', version = '1', dependencies = [{name = 'model'}]},
        {name = 'model', version = '1', dependencies = [{name = 'torch'}]},
        {name = 'report', version = '1', dev-dependencies = {dev = [{name = 'torch'}]}},
        {name = 'torch', version = '2.5.1'},
    ]";
    let workflow = assert_init_writes(
        &[
            ("pyproject.toml", "[tool.uv.workspace]\nmembers = ['packages/*']\nexclude = ['packages/old']"),
            ("uv.lock", lock),
            ("packages/model/pyproject.toml", "[project]\nname = 'model'"),
            ("packages/old/pyproject.toml", &member("old")),
            ("packages/report/pyproject.toml", &member("report")),
            ("packages/trainer/pyproject.toml", &member("trainer")),
        ],
        &["path: packages/trainer\n    python: {provided: [torch]}", "path: packages/report\n    python: {}"],
    );
    assert!(workflow.contains(&format!("{TORCH_2_5}\n        workspaces: [trainer]\n        command: [trainer]")));
    assert_eq!(workflow.matches("path:").count(), 2);
}

#[test]
fn a_training_script_is_found_under_its_other_usual_names() {
    let files = [("pyproject.toml", "[project]"), ("src/m/__init__.py", ""), ("src/m/train.py", "")];
    assert_init_writes(&files, &["[python3, -m, m.train]"]);
    assert_init_writes(&[("constraints.py", "__main__"), ("train_net.py", "")], &["[python3, train_net.py]"]);
}

#[test]
fn what_init_could_not_tell_is_said() {
    for (files, expected) in [
        (&["demo.py"][..], "its `command` is a guess: [python3, demo.py]"),
        (&["requirements.txt"], "no program was found"),
        (&["train.py", "environment.yml"], "environment.yml is not read"),
    ] {
        let project = Project::empty();
        for file in files {
            project.write(file, "");
        }
        project.run("init").ok().says(expected);
    }
    Project::empty().write("train.py", "").run("init").ok().never_says("warning");
}

#[test]
fn folders_that_give_one_name_each_get_a_job() {
    let files = ["a_b/train.py", "a-b/train.py", "a-b-2/train.py", "分类/train.py", "检测/train.py"].map(|it| (it, ""));
    let workflow = assert_init_writes(&files, &["[a-b]", "[a-b-2]", "[a-b-3]", "[main]", "[main-2]"]);
    assert_eq!(workflow.matches("path:").count(), 5);
}

#[test]
fn files_that_cannot_be_understood_still_give_a_valid_workflow() {
    assert_init_writes(&[("pyproject.toml", "[project"), ("train.py", "import torch")], &["pytorch/pytorch:"]);
    assert_init_writes(&[("setup.py", "setup(install_requires=['torch==2.5.1'])")], &[TORCH_2_5, "name your program"]);
    assert_init_writes(&[("environment.yml", ""), ("requirements.txt", "???")], &["requirements: requirements.txt"]);
    assert_init_writes(&[("environment.yml", ""), ("${{ odd }}.py", "")], &["python:3.12-slim"]);
}

#[test]
#[ignore = "needs git"]
fn gits_files_are_chosen_where_git_sees_any() {
    let project = Project::empty();
    project.write("model/train.py", "").write("ignored/train.py", "").write(".gitignore", "ignored/");
    shell(project.tool("git").args(["init", "-q"]));
    project.run("init").ok();
    project.run("validate").ok();
    let workflow = project.read("podwright.yaml");
    assert!(workflow.contains("path: model\n    files: git") && workflow.matches("files:").count() == 1, "{workflow}");
}

#[test]
fn a_cargo_package_that_cannot_be_used_is_named() {
    Project::empty().write("Cargo.toml", "[package").run("init").ok().says("./Cargo.toml is left out");
}

#[test]
fn nothing_is_overwritten() {
    for name in ["podwright.yaml", "podwright.yml"] {
        let project = Project::empty();
        project.write(name, "mine").run("init").exits(2).says(&format!("{name} exists already"));
        project.run("init -f second.yaml").ok().says("podwright run -f second.yaml");
        assert_eq!(project.read(name), "mine");
    }
}

#[test]
#[ignore = "needs python3 and uv"]
fn a_python_project_runs_its_script() {
    let pyproject = "[project]\nname = \"model\"\nversion = \"1\"\ndependencies = [\"six\"]\n";
    for (file, text) in [("requirements.txt", "six\n"), ("pyproject.toml", pyproject), ("six.py", "")] {
        let project = Project::empty();
        project.write(file, text).write("train.py", "import six\nprint('from Python')\n");
        assert_eq!(init_and_run(&project, "project"), ["from Python"]);
    }
}

#[test]
#[ignore = "needs nix"]
fn a_nix_package_runs_its_program() {
    let project = Project::empty();
    let script = "/bin/mkdir -p $out/bin; /bin/cp ${./hello} $out/bin/hello";
    let fields = "name = \"hello\"; system = builtins.currentSystem; builder = \"/bin/sh\";";
    project.write("default.nix", format!("derivation {{ {fields} args = [\"-c\" \"{script}\"]; }}"));
    project.write_program("hello", "#!/bin/sh\necho from Nix\n");
    assert_eq!(init_and_run(&project, "project"), ["from Nix"]);
}

#[test]
#[ignore = "needs python3 and uv"]
fn a_python_project_runs_its_console_script_whether_or_not_it_is_a_package() {
    let pyproject = "[project]\nname = 'model'\nversion = '1'\nscripts = {model-train = 'model:main'}\n";
    for backend in [BACKEND, ""] {
        let project = Project::empty();
        project.write("pyproject.toml", format!("{pyproject}{backend}"));
        project.write("src/model/__init__.py", "def main(): print('from the script')\n");
        assert_eq!(init_and_run(&project, "project"), ["from the script"]);
    }
}

#[test]
#[ignore = "needs python3 and uv"]
fn a_member_of_a_uv_workspace_runs_with_its_siblings_code() {
    let project = Project::empty();
    project.write("pyproject.toml", "[tool.uv.workspace]\nmembers = ['packages/*']\n");
    let trainer =
        "dependencies = ['model']\nscripts = {fit = 'trainer:main'}\n[tool.uv.sources]\nmodel.workspace = true\n";
    for (name, settings, code) in
        [("model", "", "NAME = 'sibling'"), ("trainer", trainer, "import model\ndef main(): print(model.NAME)")]
    {
        let manifest = format!("[project]\nname = '{name}'\nversion = '1'\n{settings}{BACKEND}");
        project.write(format!("packages/{name}/pyproject.toml"), manifest);
        project.write(format!("packages/{name}/src/{name}/__init__.py"), code);
    }
    shell(project.tool("uv").arg("lock"));
    assert_eq!(init_and_run(&project, "trainer"), ["sibling"]);
}
