//! Rules about the source code itself.

mod imports;

use std::collections::BTreeMap;
use std::path::Path;

use petgraph::algo::tarjan_scc;
use petgraph::graph::DiGraph;

use crate::imports::{Crate, Import};

/// The groups of files that import each other, each as the list of its imports.
fn circles(imports: &[Import]) -> Vec<Vec<String>> {
    let mut graph = DiGraph::<&Path, ()>::new();
    let mut nodes = BTreeMap::new();
    for import in imports {
        let [from, to] =
            [&import.from, &import.to].map(|file| *nodes.entry(file).or_insert_with(|| graph.add_node(file)));
        graph.add_edge(from, to, ());
    }
    let mut circles = Vec::new();
    for group in tarjan_scc(&graph).into_iter().filter(|group| group.len() > 1) {
        let mut names: BTreeMap<String, Vec<&str>> = BTreeMap::new();
        for Import { from, to, name } in imports {
            if group.contains(&nodes[from]) && group.contains(&nodes[to]) {
                names.entry(format!("{} -> {}", from.display(), to.display())).or_default().push(name);
            }
        }
        circles.push(names.into_iter().map(|(files, names)| format!("{files} ({})", names.join(", "))).collect());
    }
    circles
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut roots = vec![Path::new("src/main.rs").to_owned()];
    for entry in repository.read_dir().unwrap() {
        let root = Path::new(&entry.unwrap().file_name()).join("src/lib.rs");
        if repository.join(&root).exists() {
            roots.push(root);
        }
    }
    assert!(roots.len() >= 7, "{roots:?}");

    let mut found = Vec::new();
    for root in roots {
        let imports = Crate::read(repository, &root).imports();
        assert!(!imports.is_empty(), "{}", root.display());
        found.extend(circles(&imports));
    }
    assert!(found.is_empty(), "move what these files share into a file of its own: {found:#?}");
}

fn circles_among(files: &[(&str, &str)]) -> Vec<Vec<String>> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    circles(&Crate::read(folder.path(), Path::new("lib.rs")).imports())
}

#[test]
fn a_circle_is_found_however_its_import_is_written() {
    for import in [
        "use crate::outer::b::B;",
        "use super::{outer::{Renamed as Other}};",
        "use crate::outer::b::*;",
        "use crate::Renamed;",
        "use crate::outer; fn f(_: outer::Renamed) {}",
        "fn f() { println!(\"{}\", crate::outer::b::B::NAME) }",
        "mod inner { use super::super::outer::b::B; }",
    ] {
        let circles = circles_among(&[
            ("lib.rs", "mod a; mod outer; pub use outer::*;"),
            ("a.rs", &format!("pub struct A; {import}")),
            ("outer/mod.rs", "pub mod b; pub use self::b::B as Renamed;"),
            ("outer/b.rs", "use crate::a::A; pub struct B;"),
        ]);
        assert_eq!(circles.len(), 1, "{import}");
        assert_eq!(circles[0][1], "outer/b.rs -> a.rs (A)");
    }
}

#[test]
fn a_module_and_its_children_and_unit_tests_make_no_circle() {
    let circles = circles_among(&[
        ("lib.rs", "mod a; mod b; use a::A; pub struct Root;"),
        ("a.rs", "use crate::{Root, b::B}; pub struct A;"),
        ("b.rs", "pub struct B; #[cfg(test)] mod tests { use crate::a::A; }"),
    ]);
    assert!(circles.is_empty(), "{circles:?}");
}
