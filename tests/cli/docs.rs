//! The manual agrees with the program.

use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::{Project, REPOSITORY};
use crate::reference::{command_names, schema_keys};

fn pages() -> Vec<(PathBuf, String)> {
    let docs = Path::new(REPOSITORY).join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let paths = docs.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    let read = |path: PathBuf| (path.clone(), fs::read_to_string(path).unwrap());
    paths.chain([Path::new(REPOSITORY).join("README.md")]).map(read).collect()
}

fn page(name: &str) -> String {
    fs::read_to_string(Path::new(REPOSITORY).join("docs").join(name)).unwrap()
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> Option<&'a str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}

/// Makes the folders and builder files that the workflow names, as `validate` asks for them.
fn validate(page: &Path, workflow: &str) {
    let project = Project::new(workflow);
    let mut last = String::new();
    while let Some(error) = project.run("validate --json").summary().0["error"].as_str() {
        assert_ne!(error, last, "in {}:\n{workflow}", page.display());
        for line in error.lines() {
            if let Some(folder) = between(line, "cannot open \"", "\"") {
                fs::create_dir_all(project.path(folder)).unwrap();
            } else if let Some((file, folder)) =
                between(line, "there is no ", " (a builder's").and_then(|text| text.split_once(" in "))
            {
                project.write(Path::new(folder).join(file), "");
            }
        }
        error.clone_into(&mut last);
    }
}

#[test]
fn every_workflow_in_the_manual_is_valid() {
    let mut count = 0;
    for (path, text) in pages() {
        let blocks = text.split("```yaml\n").skip(1).filter_map(|rest| rest.split("```").next());
        for workflow in blocks.filter(|block| block.starts_with("version: 1")) {
            validate(&path, workflow);
            count += 1;
        }
    }
    assert!(count >= 5, "{count}");
}

#[test]
fn every_link_in_the_manual_leads_to_a_file() {
    let mut broken = Vec::new();
    for (path, text) in pages() {
        let targets = text.split("](").skip(1).filter_map(|rest| rest.split([')', '#']).next());
        let is_broken = |target: &&str| !target.contains("://") && !path.with_file_name(target).exists();
        broken.extend(targets.filter(is_broken).map(|target| format!("{}: {target}", path.display())));
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn every_key_command_and_flag_is_in_the_manual() {
    let (file, commands) = (page("workflow-file.md"), page("commands.md"));
    let mut missing: Vec<String> = schema_keys().into_iter().map(|(key, _)| key).collect();
    missing.retain(|key| !file.contains(&format!("`{key}`")));
    for name in command_names() {
        let help = Project::empty().run(&format!("{name} --help")).ok().stdout;
        let options = help.lines().filter(|line| line.trim_start().starts_with('-'));
        let flags = options.filter_map(|line| line.split_whitespace().find(|word| word.starts_with("--")));
        let words = flags.map(str::to_owned).chain([format!("`{name}")]);
        missing.extend(words.filter(|word| !commands.contains(word)));
    }
    assert!(missing.is_empty(), "{missing:?}");
}
