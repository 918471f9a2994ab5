//! Reads a workspace and its builder.

use std::path::Path;

use super::python;
use super::reader::{Fields, Reader, any_text, some_text, word};
use crate::model::{Builder, Cargo, FileSet, Nix, Script, Workspace};
use crate::schema;
use crate::values::{self, Fault};
use crate::yaml::{Entry, Node};

const BUILDERS: [&str; 4] = ["cargo", "nix", "python", "script"];

pub(super) fn read(reader: &mut Reader, entry: &Entry, root: &Path) -> Option<Workspace> {
    reader.check(entry.key_span, values::file_name(&entry.key));
    let fields = reader.fields(&entry.node, schema::WORKSPACE, "a workspace");
    let path = reader.value(fields.get("path"), |text| match values::existing_path(root, text)? {
        path if path.is_dir() => Ok(path),
        _ => Err(Fault::not(text, "a folder", "name the folder that holds the workspace's files")),
    });
    Some(Workspace {
        env: reader.variables(fields.get("env")),
        name: entry.key.clone(),
        files: reader.value(fields.get("files"), word(FileSet::WORDS, FileSet::from_word)),
        include: reader.values(fields.get("include"), some_text),
        exclude: reader.values(fields.get("exclude"), some_text),
        dest: reader.value(fields.get("dest"), values::absolute_path).unwrap_or_else(|| format!("/ws/{}", entry.key)),
        owner: reader.value(fields.get("owner"), values::owner),
        builder: builder(reader, &fields, path.as_deref()),
        pass_env: reader.values(fields.get("passEnv"), values::variable_name),
        inputs: reader.values(fields.get("inputs"), |text| values::existing_path(root, text)),
        share: reader.value(fields.get("share"), values::boolean),
        path: path?,
    })
}

fn builder(reader: &mut Reader, fields: &Fields, folder: Option<&Path>) -> Option<Builder> {
    let mut named = BUILDERS.into_iter().filter_map(|kind| Some((kind, fields.entry(kind)?)));
    let Some((kind, entry)) = named.next() else {
        for entry in ["env", "passEnv", "inputs", "share"].into_iter().filter_map(|key| fields.entry(key)) {
            let message = format!("`{}` is for a builder, and this workspace has none", entry.key);
            reader.fault(entry.key_span, message, "variables for the running program go in the role's `env`");
        }
        return None;
    };
    for (other, second) in named {
        let message = format!("a workspace has at most one builder, and this has `{kind}` and `{other}`");
        reader.fault(second.key_span, message, "make a workspace for each; a role may list several");
    }
    let (builder, file) = match kind {
        "cargo" => (Builder::Cargo(cargo(reader, &entry.node)), Some("Cargo.toml".to_owned())),
        "script" => (Builder::Script(script(reader, &entry.node)), None),
        "python" => {
            let python = python::read(reader, entry, folder);
            let file = Some(python.requirements.clone()).filter(|file| !python::is_conda_file(file));
            (Builder::Python(python), file)
        }
        _ => {
            let nix = nix(reader, &entry.node);
            let file = match &nix {
                Nix::File { file, .. } => file.clone(),
                Nix::Flake { folder, .. } => Path::new(folder).join("flake.nix").display().to_string(),
            };
            (Builder::Nix(nix), Some(file))
        }
    };
    if let (Some(folder), Some(file)) = (folder, file)
        && !folder.join(&file).exists()
    {
        let message = format!("there is no {file} in {}", folder.display());
        reader.fault(entry.key_span, message, "a builder's files are relative to the workspace's `path`");
    }
    Some(builder)
}

fn cargo(reader: &mut Reader, node: &Node) -> Cargo {
    let fields = reader.fields(node, schema::CARGO, "`cargo`");
    Cargo {
        bins: reader.values(fields.get("bins"), values::file_name),
        package: reader.value(fields.get("package"), values::file_name),
        features: reader.values(fields.get("features"), any_text).into_iter().filter(|name| !name.is_empty()).collect(),
        default_features: reader.value(fields.get("defaultFeatures"), values::boolean).unwrap_or(true),
        profile: reader.value(fields.get("profile"), values::file_name).unwrap_or_else(|| "release".to_owned()),
        link_statically: reader.value(fields.get("static"), values::boolean).unwrap_or(false),
        target: reader.value(fields.get("target"), values::file_name),
    }
}

fn nix(reader: &mut Reader, node: &Node) -> Nix {
    let fields = reader.fields(node, schema::NIX, "`nix`");
    let flake = reader.value(fields.get("flake"), |text| {
        let (folder, attr) = text.split_once('#').unwrap_or((text, "default"));
        if folder.contains(':') {
            return Err(Fault::not(text, "a flake in this workspace", "make it an input of a flake.nix here"));
        }
        Ok(Nix::Flake { folder: values::inner_path(folder)?, attr: some_text(attr)? })
    });
    if let Some(entry) = fields.entry("file").or(fields.entry("attr")).filter(|_| flake.is_some()) {
        let message = format!("`{}` does not go with `flake`", entry.key);
        reader.fault(entry.key_span, message, "name a flake's output after `#`");
    }
    flake.unwrap_or_else(|| Nix::File {
        file: reader.value(fields.get("file"), values::inner_path).unwrap_or_else(|| "default.nix".to_owned()),
        attr: reader.value(fields.get("attr"), some_text),
    })
}

fn script(reader: &mut Reader, node: &Node) -> Script {
    let fields = reader.fields(node, schema::SCRIPT, "`script`");
    let argument = |reader: &mut Reader, node: &Node| reader.value(Some(node), any_text);
    if let Some(outputs) = fields.get("outputs").filter(|node| node.text().is_none() && node.items().is_empty()) {
        reader.fault(outputs.span, "a script needs at least one output", "list the files or folders that it makes");
    }
    Script {
        command: fields.get("command").map(|node| reader.command(node, str::to_owned, argument)).unwrap_or_default(),
        outputs: reader.values(fields.get("outputs"), values::inner_path),
        tools: reader.values(fields.get("tools"), some_text),
    }
}
