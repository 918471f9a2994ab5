//! Installs a local project that is not asked for as editable, where an editable install would lack some of its files.

use std::collections::HashMap;
use std::path::Path;

use podwright_engine::{Entry, Failure, Selection, Tree};

use super::editable::{self, InstallMode, InstalledProject, NotInstalled};
use super::project_files::ProjectFiles;
use super::uv::Uv;

/// `None` if the project's wheel holds only copies of its source files, each under the same name.
pub(super) async fn install_if_it_adds_files(
    uv: &Uv<'_>,
    name: Option<&str>,
    files: &ProjectFiles,
    target: &Path,
) -> Result<Result<Option<InstalledProject>, NotInstalled>, Failure> {
    if let Err(reason) = editable::run_backend(uv, name, files, target, InstallMode::Wheel).await? {
        return Ok(Err(reason));
    }
    let unpacked = Tree::scan(&uv.build.context.store, &Selection::all(target))?;
    if !adds_files(&unpacked, &files.tree) {
        return Ok(Ok(None));
    }
    uv.count_every_file_as_read()?;
    Ok(editable::finish(uv, target)?.map(Some))
}

fn adds_files(unpacked: &Tree, sources: &Tree) -> bool {
    let mut sources_by_name: HashMap<_, Vec<&Entry>> = HashMap::new();
    for source in sources.entries() {
        sources_by_name.entry(source.path.file_name()).or_default().push(source);
    }
    for file in unpacked.entries().iter().filter(|entry| entry.is_file()) {
        let top = file.path.iter().next().unwrap_or_default().to_string_lossy();
        // An editable install has these too.
        if top == "bin" || top == ".lock" || top.ends_with(".dist-info") {
            continue;
        }
        let mut namesakes = sources_by_name.get(&file.path.file_name()).into_iter().flatten();
        if !namesakes.any(|source| source.path.ends_with(&file.path) && source.digest() == file.digest()) {
            return true;
        }
    }
    false
}
