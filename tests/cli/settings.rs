//! Where a setting comes from: a flag, then its variable, then the file.

use podwright_registry_mock::Registry;

use crate::running;

#[test]
fn a_param_comes_from_the_flag_then_the_variable_then_the_file() {
    let mut project = running("echo ${{ params.word }}");
    assert_eq!(project.run("run").ok().log("j/x-0"), ["file"]);
    project.set("PODWRIGHT_SET", "word=variable");
    assert_eq!(project.run("run").ok().log("j/x-0"), ["variable"]);
    assert_eq!(project.run("run --set word=early --set word=flag").ok().log("j/x-0"), ["flag"]);
}

#[test]
fn set_keeps_its_value_as_typed() {
    let project = running("echo '<${{ params.word }}>'");
    for (typed, value) in
        [("word=007", "007"), ("word=a=b, c", "a=b, c"), ("word=", ""), ("\u{feff}word=3.10\r", "3.10")]
    {
        let printed = crate::harness::shell(project.command("run -q --set").arg(typed));
        assert_eq!(printed, format!("[j/x-0] <{value}>"));
    }
}

#[test]
fn the_registry_comes_from_the_flag_then_the_variable_then_the_file() {
    let (registry, mut project) = (Registry::start(), running("true"));
    let host = registry.host();
    project.replace("podwright.yaml", "name: w\n", &format!("name: w\nregistry: {host}/file\n"));
    // CI systems set a variable that has no value to the empty text.
    project.set("PODWRIGHT_REGISTRY", "").run("build").ok().says(&format!("{host}/file@sha256:"));
    project.set("PODWRIGHT_REGISTRY", format!("{host}/variable")).run("build").ok().says("/variable@sha256:");
    project.run(&format!("build --registry {host}/flag")).ok().says("/flag@sha256:");
}

#[test]
fn the_backend_comes_from_the_flag_then_the_variable_then_the_file() {
    let mut project = running("echo ${{ output }}");
    project.replace("podwright.yaml", "name: w\n", "name: w\nbackend: kubernetes\n");
    project.run("validate").exits(2).says("needs `storage`");
    project.set("PODWRIGHT_BACKEND", "local").run("validate").ok();
    project.run("validate --backend kubernetes").exits(2).says("needs `storage`");
    project.set("PODWRIGHT_BACKEND", "locl").run("validate").exits(2).says("did you mean `local`?");
}

#[test]
fn the_cache_folder_comes_from_the_flag_then_the_variables() {
    let mut project = running("true");
    let [xdg, variable, flag] = ["xdg", "variable", "flag"].map(|name| project.outside(name));
    project.set("XDG_CACHE_HOME", xdg.display()).run("build").ok();
    project.set("PODWRIGHT_CACHE_DIR", variable.display()).run(&format!("build --cache-dir {}", flag.display())).ok();
    assert!(xdg.join("podwright").exists() && flag.exists() && !variable.exists() && !project.cache().exists());
    project.run("build").ok();
    assert!(variable.exists());
}

#[test]
fn the_file_is_found_under_its_other_names_and_its_paths_are_relative_to_it() {
    let mut project = running("cat note");
    std::fs::rename(project.path("podwright.yaml"), project.path("podwright.yml")).unwrap();
    project.run("validate").ok().says("podwright.yml is valid");
    project.write("sub/other.yaml", project.read("podwright.yml")).write("sub/code/note", "two\n");
    assert_eq!(project.set("PODWRIGHT_FILE", "sub/other.yaml").run("run").ok().log("j/x-0"), ["two"]);
    assert_eq!(project.run("run -f .").ok().log("j/x-0"), ["one"]);
}
