//! Reads a role's `image`: a base's name, a base with steps, or a Dockerfile.

use std::path::Path;

use super::Scope;
use super::reader::{Fields, Reader, some_text};
use crate::base::{Base, Dockerfile, Steps};
use crate::schema;
use crate::values::{self, Fault};
use crate::yaml::{Node, Value};

const STEP_KEYS: [&str; 3] = ["from", "apt", "run"];
const DOCKERFILE_KEYS: [&str; 4] = ["dockerfile", "context", "target", "args"];

pub(super) fn read(reader: &mut Reader, node: &Node, scope: &Scope) -> Option<Base> {
    if !matches!(node.value, Value::Map(_)) {
        return reader.value(Some(node), |text| super::image(text, scope.options)).map(Base::Named);
    }
    let fields = reader.fields(node, schema::IMAGE, "`image`");
    if fields.get("dockerfile").is_some() {
        refuse_keys(reader, &fields, &STEP_KEYS, "dockerfile", "put that step in the Dockerfile");
        read_dockerfile(reader, &fields, scope.root).map(Base::Dockerfile)
    } else if fields.get("from").is_some() {
        refuse_keys(reader, &fields, &DOCKERFILE_KEYS, "from", "it is a setting of `dockerfile`");
        read_steps(reader, &fields, scope)
    } else {
        let hint = "an `image` replaces the one before it whole, so name its base again";
        reader.fault(node.span, "`image` needs `from` or `dockerfile`", hint);
        None
    }
}

fn refuse_keys(reader: &mut Reader, fields: &Fields, keys: &[&str], chosen: &str, hint: &str) {
    for key in keys {
        if let Some(entry) = fields.entry(key) {
            reader.fault(entry.key_span, format!("`{key}` does not go with `{chosen}`"), hint);
        }
    }
}

fn read_steps(reader: &mut Reader, fields: &Fields, scope: &Scope) -> Option<Base> {
    let from = reader.value(fields.get("from"), |text| super::image(text, scope.options));
    let apt = reader.values(fields.get("apt"), apt_packages).concat();
    let run = reader.values(fields.get("run"), some_text);
    if apt.is_empty() && run.is_empty() {
        return from.map(Base::Named);
    }
    Some(Base::Steps(Steps { from: from?, apt, run }))
}

/// One text may list several packages, as on apt's command line.
fn apt_packages(text: &str) -> Result<Vec<String>, Fault> {
    let mut packages = Vec::new();
    for package in text.split_whitespace() {
        let is_valid = package.starts_with(|c: char| c.is_ascii_alphanumeric())
            && package.chars().all(|c| c.is_ascii_alphanumeric() || "+-.:=~/*_".contains(c));
        if !is_valid {
            return Err(Fault::not(package, "a package", "write NAME or NAME=VERSION; other commands go in `run`"));
        }
        packages.push(package.to_owned());
    }
    Ok(packages)
}

fn read_dockerfile(reader: &mut Reader, fields: &Fields, root: &Path) -> Option<Dockerfile> {
    let file = reader.value(fields.get("dockerfile"), |text| {
        let path = values::existing_path(root, text)?;
        if path.is_file() {
            Ok((text.to_owned(), path))
        } else {
            Err(Fault::not(text, "a file", "name the Dockerfile"))
        }
    });
    let context = reader.value(fields.get("context"), |text| {
        let path = values::existing_path(root, text)?;
        if path.is_dir() { Ok(path) } else { Err(Fault::not(text, "a folder", "name the folder that COPY reads")) }
    });
    let target = reader.value(fields.get("target"), values::file_name);
    let args = reader.variables(fields.get("args"));
    let (name, path) = file?;
    let context = context.unwrap_or_else(|| path.parent().unwrap_or(root).to_owned());
    Some(Dockerfile { name, path, context, target, args })
}
