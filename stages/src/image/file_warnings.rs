//! Warns of a workspace's own files that cannot work in an image. Packages are left to their builder.

use std::path::{Path, PathBuf};

use podwright_engine::EntryKind;
use podwright_oci::Image;
use serde_json::Value;

use super::links::{LinkEnd, ShippedTrees};
use super::placement::Placement;
use crate::builders::{NIX_STORE, Piece};
use crate::context::Context;
use crate::explain::path_text;
use crate::unusable_files::{DamagedFiles, ForeignFiles, virtualenvs, warning};

fn is_checked(piece: &Piece) -> bool {
    !piece.are_packages && piece.to.dest != NIX_STORE
}

/// The warnings that take reading files, and are stored with the image.
pub(super) fn from_contents(context: &Context, base: &Image, piece: &Piece) -> Vec<String> {
    if !is_checked(piece) {
        return Vec::new();
    }
    let (workspace, platform) = (&piece.to.workspace, base.platform());
    let foreign = ForeignFiles::find(&piece.tree, &platform.architecture, context.variable("HOME").map(Path::new));
    let mut warnings = foreign.warnings(workspace, &platform.to_string());
    // Files that ship with no builder were checked by their own stage, which also serves runs with no image.
    if piece.has_built_programs {
        warnings.extend(DamagedFiles::find(&piece.tree).warnings(workspace));
    }
    warnings
}

/// The warnings that depend on settings outside the image's key, and so are worked out each time.
pub(super) fn from_settings(context: &Context, base_name: &str, base: &Image, pieces: &[&Piece]) -> Vec<String> {
    let trees = ShippedTrees(pieces.iter().map(|piece| (root_in_image(piece), &*piece.tree)).collect());
    let base_user = user_of(base);
    let mut warnings = Vec::new();
    for piece in pieces.iter().filter(|piece| is_checked(piece)) {
        warnings.extend(link_warnings(context, &trees, piece));
        let name = &piece.to.workspace;
        let workspace = context.request.workflow.workspaces.get(name);
        if piece.has_built_programs || workspace.is_none_or(|workspace| workspace.owner.is_some()) {
            continue;
        }
        let shapes = context.request.jobs.iter().flat_map(|job| &job.shapes);
        for shape in shapes.filter(|shape| shape.image.workspaces.contains(name)) {
            let (subject, user) = match run_as_user(&shape.settings.pod) {
                Some(user) => ("a pod with `runAsUser`".to_owned(), user.to_string()),
                None => (format!("base {base_name}"), base_user.clone()),
            };
            if !is_root(&user) {
                warnings.push(format!(
                    "{subject} runs as the user {user}, who cannot write in the folder of workspace {name:?}; {}, or \
                     `owner: \"0:0\"` if nothing writes there",
                    owner_advice(&user)
                ));
            }
        }
    }
    warnings
}

fn root_in_image(piece: &Piece) -> PathBuf {
    Path::new("/").join(Placement::plain(&piece.to).root())
}

fn link_warnings(context: &Context, trees: &ShippedTrees, piece: &Piece) -> Vec<String> {
    let mut links = Vec::new();
    for entry in piece.tree.entries() {
        if let EntryKind::Link(target) = &entry.kind {
            links.push((&entry.path, target));
        }
    }
    if links.is_empty() {
        return Vec::new();
    }
    let (root, mounts, virtualenvs) = (root_in_image(piece), mount_paths(context), virtualenvs(&piece.tree));
    let (mut dangling, mut outward) = (Vec::new(), Vec::new());
    for (path, target) in links {
        // A virtualenv has a warning of its own.
        if virtualenvs.iter().any(|folder| path.starts_with(folder)) {
            continue;
        }
        let shown = format!("{} -> {}", path_text(path), path_text(target));
        match trees.follow(&root.join(path)) {
            LinkEnd::Shipped => {}
            LinkEnd::Missing => dangling.push(shown),
            LinkEnd::Outside(end) if mounts.iter().any(|mount| end.starts_with(mount)) => {}
            LinkEnd::Outside(_) => outward.push(shown),
        }
    }
    let workspace = &piece.to.workspace;
    let dangling = warning(
        workspace,
        "links whose targets do not ship",
        &dangling,
        "add an ignored target with `include`, or leave the link out with `exclude`",
    );
    let outward = warning(
        workspace,
        "links that lead outside it",
        &outward,
        "unless the base has their targets, mount those as `volumes` or ship them as a workspace",
    );
    dangling.into_iter().chain(outward).collect()
}

/// Where any rank of this execution mounts a volume.
fn mount_paths(context: &Context) -> Vec<&str> {
    let shapes = context.request.jobs.iter().flat_map(|job| &job.shapes);
    shapes.flat_map(|shape| &shape.settings.volumes).filter_map(|volume| volume["mountPath"].as_str()).collect()
}

/// The image's `USER`, which is empty if it has none.
fn user_of(image: &Image) -> String {
    let config: Value = serde_json::from_slice(image.config()).unwrap_or_default();
    config["config"]["User"].as_str().unwrap_or_default().to_owned()
}

pub(crate) fn runs_as_root(image: &Image) -> bool {
    is_root(&user_of(image))
}

/// The user that a role's `pod` settings put in place of the image's. A later fragment overrides an earlier one.
fn run_as_user(pod_fragments: &[Value]) -> Option<u64> {
    pod_fragments.iter().rev().find_map(|pod| pod["spec"]["securityContext"]["runAsUser"].as_u64())
}

fn is_root(user: &str) -> bool {
    matches!(user.split(':').next(), Some("" | "0" | "root"))
}

/// `user` is `USER` or `USER:GROUP`, as names or numbers.
fn owner_advice(user: &str) -> String {
    let (user, group) = user.split_once(':').unwrap_or((user, user));
    match (user.parse::<u32>(), group.parse::<u32>()) {
        (Ok(user), Ok(group)) => format!("set `owner: \"{user}:{group}\"`"),
        (Ok(user), Err(_)) => format!("set `owner: \"{user}:{user}\"`"),
        _ => "set `owner: \"UID:GID\"` to the numbers that `id` prints in that image".to_owned(),
    }
}
