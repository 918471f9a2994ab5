//! The keys that say what goes into an image.

use std::path::Path;

use podwright_spec::{Base, Builder, FileSet, Python, Source, Steps, Workflow, load};
use tempfile::TempDir;

use crate::{job, options, read, refused, shape, with_job};

const ONE_JOB: &str = "jobs: {j: {roles: [{name: x, image: i}]}}";

fn with_workspace(keys: &str) -> String {
    format!("version: 1\nname: w\nworkspaces: {{a: {{path: src, {keys}}}}}\n{ONE_JOB}\n")
}

fn with_image(image: &str) -> String {
    with_job(&format!("roles: [{{name: x, command: c, image: {image}}}]"))
}

fn base(image: &str) -> Base {
    read(with_image(image)).jobs[0].shapes[0].image.base.clone()
}

/// Reads the Python settings of a workspace that holds these files.
fn python(files: &[&str], settings: &str) -> Result<(Python, Workflow), String> {
    let folder = TempDir::new().unwrap();
    for file in files {
        std::fs::write(folder.path().join(file), "").unwrap();
    }
    let text = format!("version: 1\nname: w\nworkspaces: {{a: {{path: ., python: {settings}}}}}\n{ONE_JOB}\n");
    let source = Source::decode(&folder.path().join("podwright.yaml"), text.as_bytes()).unwrap();
    let workflow = load(source, &options(&[])).map_err(|problems| problems.to_string())?;
    let Some(Builder::Python(python)) = workflow.workspaces["a"].builder.clone() else { panic!("another builder") };
    Ok((python, workflow))
}

#[test]
fn files_and_include_are_optional() {
    let plain = &read(with_workspace("")).workspaces["a"];
    assert_eq!((plain.files, plain.include.len(), plain.owner), (None, 0, None));
    let chosen = &read(with_workspace("files: git, include: [gen/, '*.so']")).workspaces["a"];
    assert_eq!(chosen.files, Some(FileSet::Git));
    assert_eq!(chosen.include, ["gen/", "*.so"]);
    let single = &read(with_workspace("files: folder, include: gen/")).workspaces["a"];
    assert_eq!((single.files, single.include.len()), (Some(FileSet::Folder), 1));

    refused(with_workspace("files: Git"), "did you mean `git`?");
    refused(with_workspace("files: [a.py]"), "expected a single value");
    refused(with_workspace("include: ['']"), "this value is empty");
}

#[test]
fn an_owner_is_numeric() {
    assert_eq!(read(with_workspace("owner: '1000:2000'")).workspaces["a"].owner, Some((1000, 2000)));
    assert_eq!(read(with_workspace("owner: 1000")).workspaces["a"].owner, Some((1000, 1000)));
    for owner in ["app", "'1000:'", "-1"] {
        refused(with_workspace(&format!("owner: {owner}")), "is not a numeric owner");
    }
}

#[test]
fn extras_and_groups_choose_the_project_over_a_requirements_file() {
    let both = ["requirements.txt", "pyproject.toml"];
    assert_eq!(python(&both, "{}").unwrap().0.requirements, "requirements.txt");
    let (chosen, _) = python(&both, "{extras: [gpu, Dev_Tools], groups: train}").unwrap();
    assert_eq!(chosen.requirements, "pyproject.toml");
    assert_eq!(chosen.extras, ["gpu", "Dev_Tools"]);
    assert_eq!(chosen.groups, ["train"]);

    assert!(python(&["requirements.txt"], "{extras: gpu}").unwrap_err().contains("requirements.txt is a list"));
    assert!(python(&both, "{groups: ['--all']}").unwrap_err().contains("is not a valid name"));
}

#[test]
fn a_conda_environment_is_never_passed_over_in_silence() {
    assert!(python(&["environment.yml"], "{}").unwrap_err().contains("conda env update"));
    let (_, workflow) = python(&["environment.yml", "requirements.txt"], "{}").unwrap();
    assert!(workflow.warnings[0].message.contains("environment.yml is not read"));
}

#[test]
fn steps_keep_their_order_and_take_params() {
    let steps = Steps {
        from: "debian:12".to_owned(),
        apt: vec!["ffmpeg".to_owned(), "g++".to_owned(), "git=1:2.39*".to_owned()],
        run: vec!["pip install x==0.10".to_owned(), "echo $HOME".to_owned()],
    };
    let image =
        "{from: 'debian:12', apt: [ffmpeg g++, 'git=1:2.39*'], run: ['pip install x==${{ params.lr }}', echo $HOME]}";
    assert_eq!(base(image), Base::Steps(steps));
}

#[test]
fn a_base_with_no_steps_is_the_base_itself() {
    assert_eq!(base("{from: debian, apt: []}"), base("debian"));
}

#[test]
fn faulty_steps_are_refused() {
    refused(with_image("{apt: [git]}"), "`image` needs `from` or `dockerfile`");
    refused(with_image("{from: i, apt: ['git && rm']}"), "\"&&\" is not a package");
    refused(with_image("{from: i, apt: [--allow-unauthenticated]}"), "is not a package");
    refused(with_image("{from: i, run: ['echo ${{ rank }}']}"), "only `params` expressions work here");
    refused(with_image("{from: i, target: t}"), "`target` does not go with `from`");
    refused(with_image("{form: i}"), "did you mean `from`?");
}

#[test]
fn a_dockerfiles_context_is_its_folder_unless_one_is_named() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).canonicalize().unwrap();
    let Base::Dockerfile(plain) = base("{dockerfile: src/lib.rs}") else { panic!("not a Dockerfile") };
    assert_eq!((plain.path, plain.context, plain.target), (root.join("src/lib.rs"), root.join("src"), None));

    let image = "{dockerfile: src/lib.rs, context: ., target: train, args: {CUDA: 12.40, N: '${{ params.n }}'}}";
    let Base::Dockerfile(full) = base(image) else { panic!("not a Dockerfile") };
    assert_eq!((full.context, full.target.as_deref()), (root, Some("train")));
    assert_eq!([&full.args["CUDA"], &full.args["N"]], ["12.40", "2"]);
}

#[test]
fn a_faulty_dockerfile_setting_is_refused() {
    refused(with_image("{dockerfile: Missing}"), "cannot open \"Missing\"");
    refused(with_image("{dockerfile: src}"), "is not a file");
    refused(with_image("{dockerfile: src/lib.rs, context: Cargo.toml}"), "is not a folder");
    refused(with_image("{dockerfile: src/lib.rs, apt: git}"), "`apt` does not go with `dockerfile`");
    refused(with_image("{dockerfile: src/lib.rs, args: {1st: a}}"), "is not a valid variable name");
}

#[test]
fn an_image_replaces_the_default_one_whole() {
    let job = job("defaults: {image: {from: a, apt: git}}\nroles: [{name: x}, {name: y, image: {from: b, run: make}}]");
    let apt = |rank| match &shape(&job, rank).image.base {
        Base::Steps(steps) => steps.apt.len(),
        other => panic!("{other:?}"),
    };
    assert_eq!([apt(0), apt(1)], [1, 0]);
}

#[test]
fn the_entrypoint_is_kept_only_where_that_is_asked_for() {
    let overrides = "[{index: 1, entrypoint: command}, {index: 2, entrypoint: null}]";
    let kept = job(&format!(
        "defaults: {{image: i, entrypoint: image}}\nroles: [{{name: x, replicas: 3, overrides: {overrides}}}]"
    ));
    assert_eq!([0, 1, 2].map(|rank| shape(&kept, rank).settings.keeps_entrypoint), [true, false, false]);
    assert!(!job("roles: [{name: x, image: i}]").shapes[0].settings.keeps_entrypoint);
    refused(with_job("roles: [{name: x, image: i, entrypoint: /start.sh}]"), "the choices are command, image");
}
