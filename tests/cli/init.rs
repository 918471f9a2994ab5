//! `init` writes a workflow that runs as it stands.

use crate::harness::Project;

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
    for line in ["path: \"My Model\"", "exclude: [venv]", "    framework: torch", "python:3.10-slim", "flake: "] {
        assert!(project.read("podwright.yaml").contains(line), "no {line} in {}", project.read("podwright.yaml"));
    }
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
