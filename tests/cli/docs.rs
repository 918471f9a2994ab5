//! The manual agrees with the program.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

use crate::harness::manual::code_blocks;
use crate::harness::{Project, REPOSITORY};
use crate::reference::{command_names, schema_keys};

/// Each page's path, and its text.
fn pages() -> Vec<(PathBuf, String)> {
    let mut pages = Vec::new();
    for folder in ["", "docs", "docs/how-to"] {
        for entry in Path::new(REPOSITORY).join(folder).read_dir().unwrap() {
            let path = entry.unwrap().path();
            if path.extension().is_some_and(|extension| extension == "md") {
                pages.push((path.clone(), fs::read_to_string(path).unwrap()));
            }
        }
    }
    pages
}

/// Where the page's links and pictures lead, if that is in the repository.
fn links(markdown: &str) -> Vec<String> {
    let mut links = Vec::new();
    for event in Parser::new_ext(markdown, Options::ENABLE_TABLES) {
        if let Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) = event
            && !dest_url.contains("://")
        {
            links.push(dest_url.to_string());
        }
    }
    links
}

/// The headings, as GitHub names them after a `#`.
fn anchors(markdown: &str) -> Vec<String> {
    let mut anchors = Vec::new();
    let mut text = String::new();
    for event in Parser::new(markdown) {
        match event {
            Event::Start(Tag::Heading { .. }) => text.clear(),
            Event::Text(part) | Event::Code(part) => text += &part,
            Event::End(TagEnd::Heading(_)) => {
                text.retain(|c| c.is_alphanumeric() || " -_".contains(c));
                anchors.push(text.to_lowercase().replace(' ', "-"));
            }
            _ => {}
        }
    }
    anchors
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
        for block in code_blocks(&text).iter().filter(|block| block.text.starts_with("version: 1")) {
            validate(&path, &block.text);
            count += 1;
        }
    }
    assert!(count >= 5, "{count}");
}

#[test]
fn every_link_in_the_manual_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for (path, text) in pages() {
        for link in links(&text) {
            let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_anchor = |page: String| anchors(&page).iter().any(|heading| heading == anchor);
            if !target.exists() || !(anchor.is_empty() || fs::read_to_string(target).is_ok_and(has_anchor)) {
                broken.push(format!("{}: {link}", path.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readme_links_to_every_page() {
    let repository = Path::new(REPOSITORY);
    let readme = repository.join("README.md");
    let linked: Vec<PathBuf> =
        links(&fs::read_to_string(&readme).unwrap()).iter().map(|link| repository.join(link)).collect();
    let mut missing: Vec<PathBuf> = pages().into_iter().map(|(path, _)| path).collect();
    missing.retain(|path| path.starts_with(repository.join("docs")) && !linked.contains(path));
    assert!(missing.is_empty(), "{missing:?}");
}

#[test]
fn every_key_command_and_flag_is_in_the_manual() {
    let (file, commands) = (page("workflow-file.md"), page("commands.md"));
    let mut missing: Vec<String> = schema_keys().into_iter().map(|(key, _)| key).collect();
    missing.retain(|key| !file.contains(&format!("`{key}`")));
    // The first word of each piece of code, so that `--rank` is not found in a longer flag.
    let named: BTreeSet<&str> = commands.split('`').filter_map(|code| code.split(' ').next()).collect();
    for name in command_names() {
        let help = Project::empty().run(&format!("{name} --help")).ok().stdout;
        let options = help.lines().filter(|line| line.trim_start().starts_with('-'));
        let flags = options.filter_map(|line| line.split_whitespace().find(|word| word.starts_with("--")));
        missing.extend(flags.chain([name.as_str()]).filter(|word| !named.contains(word)).map(str::to_owned));
    }
    assert!(missing.is_empty(), "{missing:?}");
}
