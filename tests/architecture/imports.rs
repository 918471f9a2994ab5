//! Finds which file of a crate names an item of which other file. A re-export counts as the file that defines the item.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Item, UseTree};

/// The names between `::`.
type Names = Vec<String>;

/// Ends the search through re-exports that lead back to each other.
const MOST_STEPS: usize = 8;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Import {
    pub from: PathBuf,
    pub to: PathBuf,
    pub name: String,
}

#[derive(Default)]
struct Module {
    file: PathBuf,
    /// The types, traits, functions and constants that it defines.
    items: BTreeSet<String>,
    /// What each name that a `use` brings in stands for.
    aliases: BTreeMap<String, Names>,
    globs: Vec<Names>,
    /// Every path in its code.
    paths: Vec<Names>,
}

/// Where a path leads.
struct Target {
    module: Names,
    item: Option<String>,
}

pub(crate) struct Crate {
    modules: BTreeMap<Names, Module>,
}

impl Crate {
    /// Files are named relative to `folder`. Modules that exist only in tests are left out.
    pub(crate) fn read(folder: &Path, root: &Path) -> Self {
        let mut this = Self { modules: BTreeMap::new() };
        this.read_module(folder, root.parent().unwrap(), Vec::new(), root, &parse(&folder.join(root)));
        this
    }

    fn read_module(&mut self, folder: &Path, children: &Path, name: Names, file: &Path, items: &[Item]) {
        let mut module = Module { file: file.to_owned(), ..Module::default() };
        for item in items {
            let Item::Mod(child) = item else {
                module.items.extend(defined_name(item));
                module.visit_item(item);
                continue;
            };
            if child.attrs.iter().any(is_cfg_test) {
                continue;
            }
            let child_name = [name.clone(), vec![child.ident.to_string()]].concat();
            let child_folder = children.join(child.ident.to_string());
            if let Some((_, items)) = &child.content {
                self.read_module(folder, &child_folder, child_name, file, items);
            } else {
                let flat = child_folder.with_extension("rs");
                let file = if folder.join(&flat).exists() { flat } else { child_folder.join("mod.rs") };
                self.read_module(folder, &child_folder, child_name, &file, &parse(&folder.join(&file)));
            }
        }
        self.modules.insert(name, module);
    }

    /// Without those between a module and its own children.
    pub(crate) fn imports(&self) -> Vec<Import> {
        let mut imports = BTreeSet::new();
        for (name, module) in &self.modules {
            for path in &module.paths {
                let Some(target) = self.resolve(name, path, 0) else { continue };
                let to = self.modules[&target.module].file.clone();
                let is_family = name.starts_with(&target.module) || target.module.starts_with(name);
                if let Some(item) = target.item
                    && !is_family
                    && to != module.file
                {
                    imports.insert(Import { from: module.file.clone(), to, name: item });
                }
            }
        }
        imports.into_iter().collect()
    }

    /// `None` for a path that leaves the crate, or names a local variable.
    fn resolve(&self, from: &Names, path: &[String], steps: usize) -> Option<Target> {
        let Some((first, rest)) = path.split_first() else { return Some(Target { module: from.clone(), item: None }) };
        if steps > MOST_STEPS {
            return None;
        }
        let module = &self.modules[from];
        let child = [from.clone(), vec![first.clone()]].concat();
        match first.as_str() {
            "crate" => return self.resolve(&Vec::new(), rest, steps),
            "self" => return self.resolve(from, rest, steps),
            "super" => return self.resolve(&from.split_last()?.1.to_vec(), rest, steps),
            _ => {}
        }
        // A module and a function may have the same name. Only a module has more after it.
        if !rest.is_empty() && self.modules.contains_key(&child) {
            return self.resolve(&child, rest, steps);
        }
        if first == "*" || module.items.contains(first) {
            return Some(Target { module: from.clone(), item: Some(first.clone()) });
        }
        if let Some(alias) = module.aliases.get(first) {
            return self.resolve(from, &[alias, rest].concat(), steps + 1);
        }
        if self.modules.contains_key(&child) {
            return Some(Target { module: child, item: None });
        }
        let mut globs = module.globs.iter().filter(|glob| glob.first() != Some(first));
        globs.find_map(|glob| self.resolve(from, &[glob, path].concat(), steps + 1))
    }
}

fn parse(file: &Path) -> Vec<Item> {
    let text = std::fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
    syn::parse_file(&text).unwrap_or_else(|error| panic!("{}: {error}", file.display())).items
}

fn is_cfg_test(attribute: &syn::Attribute) -> bool {
    attribute.path().is_ident("cfg") && attribute.parse_args::<syn::Ident>().is_ok_and(|name| name == "test")
}

fn defined_name(item: &Item) -> Option<String> {
    let name = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        // A macro that defines a type takes its name first.
        Item::Macro(item) => return Some(item.mac.tokens.clone().into_iter().next()?.to_string()),
        _ => return None,
    };
    Some(name.to_string())
}

impl Module {
    fn add_use(&mut self, mut path: Names, tree: &UseTree) {
        let (name, alias) = match tree {
            UseTree::Name(leaf) => (&leaf.ident, &leaf.ident),
            UseTree::Rename(leaf) => (&leaf.ident, &leaf.rename),
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_use(path, &step.tree);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use(path.clone(), tree);
                }
                return;
            }
            UseTree::Glob(_) => {
                self.globs.push(path.clone());
                path.push("*".to_owned());
                return self.paths.push(path);
            }
        };
        if name != "self" {
            path.push(name.to_string());
        }
        let alias = if alias == "self" { path[path.len() - 1].clone() } else { alias.to_string() };
        self.aliases.insert(alias, path.clone());
        self.paths.push(path);
    }

    /// A macro's arguments are not parsed, so their paths are found by the `::` between names.
    fn add_paths_in_tokens(&mut self, tokens: TokenStream) {
        let mut path = Names::new();
        let mut colons = 0;
        for token in tokens {
            if matches!(&token, TokenTree::Punct(mark) if mark.as_char() == ':') {
                colons += 1;
                continue;
            }
            if colons != 2 {
                self.add_path(std::mem::take(&mut path));
            }
            colons = 0;
            match token {
                TokenTree::Ident(name) => path.push(name.to_string()),
                TokenTree::Group(group) => self.add_paths_in_tokens(group.stream()),
                _ => {}
            }
        }
        self.add_path(path);
    }

    /// A single name is a local one, or is counted where it is imported.
    fn add_path(&mut self, path: Names) {
        if path.len() > 1 {
            self.paths.push(path);
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use(Vec::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.add_path(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.add_paths_in_tokens(call.tokens.clone());
    }
}
