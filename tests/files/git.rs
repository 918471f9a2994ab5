//! `files: git`, and the default's warning where git sees other files.

use crate::site::Site;

/// `pkg/data/loader.py` is committed under an ignored name, and `wandb/` is ignored at the repository's top.
fn repository(workspace: &str) -> Site {
    let site = Site::new(workspace);
    site.write(".gitignore", "wandb/\n").write("code/.gitignore", "data/\n");
    for path in ["pkg/data/loader.py", "data/big.bin", "wandb/run-1/log", "wandb/latest"] {
        site.write(format!("code/{path}"), path);
    }
    site.sh("git init -q; git add .; git add -f code/pkg/data/loader.py; git commit -qm first");
    site
}

/// Adds the submodule `code/lib`, which has the submodule `inner`.
fn add_submodules(site: &Site) {
    site.sh("cd ..; git init -q inner; cd inner; echo >deep.py; git add .; git commit -qm first");
    site.sh("cd ..; git init -q lib; cd lib; echo >lib.py; echo '*.o' >.gitignore; git submodule -q add ../inner");
    site.sh("cd ../lib; git add .; git commit -qm first");
    site.sh("git submodule -q add ../lib code/lib; git submodule -q update --init --recursive; git commit -qm lib");
}

#[test]
#[ignore = "needs git"]
fn tracked_and_new_files_ship_and_ignored_ones_do_not() {
    let site = repository("files: git");
    assert_eq!(site.shipped(), ".gitignore pkg/data/loader.py train.py");
    site.write("code/new file.py", "").write("code/private.txt", "").write(".git/info/exclude", "private.txt");
    site.sh("rm code/train.py; mkdir code/empty");
    assert_eq!(site.shipped(), ".gitignore new file.py pkg/data/loader.py");
    site.warnings().never_says("warning");
}

#[test]
#[ignore = "needs git"]
fn podwrights_own_rules_apply_on_top_of_gits() {
    let site = repository("files: git, exclude: [pkg/], include: [wandb/latest, data/]");
    site.write("code/.podwrightignore", ".*");
    assert_eq!(site.shipped(), "data/big.bin train.py wandb/latest");
}

#[test]
#[ignore = "needs git"]
fn submodules_and_cloned_repositories_ship_by_their_own_rules() {
    let site = repository("files: git, exclude: ['.*', pkg/]");
    add_submodules(&site);
    site.write("code/lib/built.o", "").write("code/lib/new.py", "");
    site.sh("git clone -q ../inner code/cloned");
    assert_eq!(site.shipped(), "cloned/deep.py lib/inner/deep.py lib/lib.py lib/new.py train.py");
}

#[test]
#[ignore = "needs git"]
fn an_unfetched_submodule_is_named_whichever_files_ship() {
    let site = repository("");
    add_submodules(&site);
    site.sh("git -C code/lib submodule -q deinit inner");
    for files in ["", "files: folder", "files: git"] {
        site.describe(files).warnings().says("not fetched: lib/inner; run `git submodule update");
    }
    site.describe("exclude: [inner]").warnings().never_says("not fetched");
    site.describe("").sh("git submodule -q update --init --recursive").warnings().never_says("not fetched");
    site.sh("git submodule -q deinit -f code/lib").replace("podwright.yaml", "path: code", "path: code/lib");
    site.warnings().says("not fetched: .;");
}

#[test]
#[ignore = "needs git"]
fn a_sparse_checkout_is_named() {
    let site = repository("files: git");
    site.sh("git sparse-checkout set code/other").warnings().says("lacks 1 of git's files");
}

#[test]
#[ignore = "needs git"]
fn the_default_ships_as_it_did_and_one_warning_names_the_difference() {
    let site = repository("");
    let warning = "leaves out files that git sees (pkg/data/loader.py) and takes files that git ignores (wandb/)";
    assert_eq!(site.warnings().says(warning).stderr.matches("warning").count(), 1);
    assert_eq!(site.shipped(), ".gitignore pkg train.py wandb/latest wandb/run-1/log");
    site.run("plan").ok().says(warning);
    site.run("run").ok().says(warning);
    site.describe("files: folder").warnings().never_says("warning");
    site.describe("exclude: [wandb/], include: [pkg/data/]").warnings().never_says("warning");
    site.describe("exclude: [loader.py], include: [wandb/]").warnings().never_says("warning");
}

#[test]
#[ignore = "needs git"]
fn the_warning_follows_each_change_and_git_runs_only_then() {
    let mut site = repository("");
    site.warnings().says("(wandb/)");
    site.write(".gitignore", "*.ckpt\n");
    site.warnings().never_says("wandb");
    site.write("code/last.ckpt", "");
    site.warnings().says("ignores (last.ckpt)");
    site.sh("git add -f code/data/big.bin").warnings().says("sees (data/big.bin, pkg/data/loader.py)");
    site.write("../home/.config/git/ignore", "latest\n");
    site.warnings().says("ignores (last.ckpt, wandb/latest)");

    site.project.set("GIT_TRACE", site.project.outside("trace").display());
    site.write("code/train.py", "edited").run("build").ok().says("last.ckpt");
    assert!(!site.outside("trace").exists());
    site.write("code/new.py", "").run("build").ok();
    assert!(site.outside("trace").exists());
}

#[test]
#[ignore = "needs git"]
fn a_folder_that_git_ignores_whole_ships_quietly_by_default_and_not_with_git() {
    let site = Site::new("");
    site.write(".gitignore", "code/");
    site.sh("git init -q").warnings().never_says("warning");
    site.describe("files: git").warnings().says("has no file that git sees");
}

#[test]
#[ignore = "needs git"]
fn a_builder_reads_gits_files() {
    let site = repository("files: git, script: {command: 'find . -type f >found', outputs: [found]}");
    let found = std::fs::read_to_string(site.unpacked().join("found")).unwrap();
    assert!(found.contains("pkg/data/loader.py") && !found.contains("wandb"), "{found}");
}

#[test]
#[ignore = "needs git"]
fn the_variables_of_a_git_hook_choose_no_other_repository() {
    let mut site = repository("files: git");
    site.project.set("GIT_DIR", ".git").set("GIT_INDEX_FILE", ".git/index");
    assert_eq!(site.shipped(), ".gitignore pkg/data/loader.py train.py");
}

#[test]
#[ignore = "needs git"]
fn outside_a_repository_files_git_is_an_error() {
    Site::new("files: git").run("build").exits(1).says("not a git repository").says("files: folder");
}

#[test]
fn only_files_git_needs_git_to_be_installed() {
    let mut site = Site::new("");
    site.write(".git/HEAD", "");
    site.project.set("PATH", site.project.outside("home").display());
    site.warnings().never_says("warning");
    site.describe("files: git").run("build").exits(1).says("cannot run git").says("install git");
}
