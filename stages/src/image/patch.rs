//! The stage that appends built workspaces to a base.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;

use podwright_engine::{Failure, Handle, Key, Lookup, Produced, Stage, StageKey, blocking};
use podwright_oci::{Additions, BlobStream, Contents, Descriptor, Image, MOST_LAYERS, Repository, file_stream};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use super::grouping::COARSEST;
use super::pack::Recipe;
use super::placement::{Placement, refuse_conflicts};
use super::{Blobs, checks, file_warnings};
use crate::base::Base;
use crate::blobs::LAYER_REVISION;
use crate::builders::{AGENT_WORKSPACE, Built, Piece, search_paths, warn_about_packages};
use crate::context::Context;
use crate::explain::Explain;

/// Begins the history line of each layer that Podwright adds.
pub(crate) const HISTORY_MARK: &str = "podwright: ";

pub(crate) struct Patch {
    pub context: Arc<Context>,
    pub base: Handle<Base>,
    pub builds: Vec<Handle<Built>>,
}

#[derive(Clone)]
pub(crate) struct PatchInputs {
    base: Arc<Base>,
    builds: Vec<Arc<Built>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct PatchRecord {
    image: Image,
    warnings: Vec<String>,
}

pub(crate) struct Patched {
    pub image: Image,
    context: Arc<Context>,
    inputs: PatchInputs,
    /// One for each added layer. Worked out only when someone needs a layer's bytes.
    recipes: OnceCell<Vec<Recipe>>,
}

pub(crate) struct Placed {
    /// One for each piece.
    pub placements: Vec<Arc<Placement>>,
    /// Present if a piece lands among the base's own files.
    pub base_contents: Option<Arc<Contents>>,
}

/// Where the pieces would land, with the checks of a patch, and without packing anything.
pub(crate) async fn place(context: &Context, base: &Arc<Base>, builds: &[Arc<Built>]) -> Result<Placed, Failure> {
    let inputs = PatchInputs { base: Arc::clone(base), builds: builds.to_vec() };
    let placed = inputs.placements(context).await?;
    for warning in inputs.check(context, &placed.placements).await?.warnings {
        context.warn(warning);
    }
    Ok(placed)
}

impl PatchInputs {
    fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.builds.iter().flat_map(|built| &built.pieces)
    }

    async fn placements(&self, context: &Context) -> Result<Placed, Failure> {
        let config = String::from_utf8_lossy(self.base.image.config());
        let mut placements = Vec::new();
        let mut base_contents = None;
        for piece in self.pieces() {
            if is_new_folder(&piece.to.dest, &config) {
                placements.push(Placement::plain(&piece.to));
            } else {
                placements.push(Placement::on_base(piece, base_contents.insert(self.base.contents(context).await?))?);
            }
        }
        Placement::keep_outer_owners(&mut placements);
        Ok(Placed { placements: placements.into_iter().map(Arc::new).collect(), base_contents })
    }

    /// Refuses pieces that cannot be in one image, or cannot run on the base.
    async fn check(&self, context: &Context, placements: &[Arc<Placement>]) -> Result<checks::Findings, Failure> {
        let placed: Vec<(&Piece, &Placement)> = self.pieces().zip(placements.iter().map(Arc::as_ref)).collect();
        refuse_conflicts(&placed)?;
        checks::check(context, &self.base, &placed).await
    }

    /// The finest split into layers that stays within the runtimes' limit.
    fn recipes(&self, placements: &[Arc<Placement>]) -> Result<Vec<Recipe>, Failure> {
        let base_layers = self.base.image.layers().len();
        for coarseness in 0..=COARSEST {
            let mut recipes = Vec::new();
            for (piece, placement) in self.pieces().zip(placements) {
                recipes.extend(Recipe::for_piece(piece, placement, coarseness));
            }
            if recipes.is_empty() || base_layers + recipes.len() <= MOST_LAYERS {
                recipes.sort_by_key(|recipe| recipe.bucket.tier);
                return Ok(recipes);
            }
        }
        let message = format!(
            "base {} has {base_layers} layers, so this image would have more than the {MOST_LAYERS} that runtimes allow",
            self.base.name
        );
        Err(Failure::new(message, "flatten the base, for example with `crane flatten`"))
    }

    /// The warnings that take reading the pieces' files.
    async fn content_warnings(&self, context: &Arc<Context>) -> Result<Vec<String>, Failure> {
        let (inputs, context) = (self.clone(), Arc::clone(context));
        blocking(move || {
            let check = |piece| file_warnings::from_contents(&context, &inputs.base.image, piece);
            Ok(inputs.pieces().flat_map(check).collect())
        })
        .await
    }
}

/// Whether `dest` is taken to be absent from a base with this configuration, which saves reading the base's layers.
/// Only Podwright makes /ws and /podwright, and only Nix makes /nix, so a base that has them shows signs of it.
fn is_new_folder(dest: &str, config: &str) -> bool {
    let was_patched = config.contains(&format!("\"{HISTORY_MARK}"));
    !was_patched
        && ["/ws", "/podwright", "/nix"]
            .into_iter()
            .any(|top| dest.starts_with(&format!("{top}/")) && !mentions(config, top))
}

/// Whether a configuration names the top-level folder: in its history, variables, volumes or working directory.
fn mentions(config: &str, folder: &str) -> bool {
    let is_in_name = |c: char| c.is_alphanumeric() || "._-".contains(c);
    config.match_indices(folder).any(|(start, _)| {
        let (before, after) = (&config[..start], &config[start + folder.len()..]);
        !before.ends_with(|c| is_in_name(c) || c == '/') && !after.starts_with(is_in_name)
    })
}

impl Patched {
    pub(crate) fn base(&self) -> &Base {
        &self.inputs.base
    }

    pub(crate) fn builds(&self) -> &[Arc<Built>] {
        &self.inputs.builds
    }

    /// Where the image can be pulled from as it is.
    pub(crate) fn published_in(&self) -> Option<&Repository> {
        self.base().published_in().filter(|_| self.image.digest() == self.base().image.digest())
    }

    /// `None` for a layer of the base.
    pub(crate) async fn recipe(&self, position: usize) -> Result<Option<&Recipe>, Failure> {
        let Some(own) = position.checked_sub(self.base().image.layers().len()) else { return Ok(None) };
        let recipes = self
            .recipes
            .get_or_try_init(async || self.inputs.recipes(&self.inputs.placements(&self.context).await?.placements));
        Ok(recipes.await?.get(own))
    }

    pub(crate) async fn layer_file(&self, position: usize) -> Result<Arc<File>, Failure> {
        let layer = &self.image.layers()[position];
        match self.recipe(position).await? {
            Some(recipe) => recipe.open(&self.context, layer.digest).await,
            None => self.base().download(&self.context, layer).await.map(Arc::new),
        }
    }
}

impl Blobs for Patched {
    fn mountable_from(&self, position: usize) -> Option<&Repository> {
        self.base().repository_of_layer(position)
    }

    async fn stream(&self, position: usize, layer: &Descriptor) -> Result<(String, BlobStream), Failure> {
        Ok(match self.recipe(position).await? {
            Some(recipe) => (recipe.workspace.clone(), file_stream(recipe.open(&self.context, layer.digest).await?)),
            None => (self.base().name.clone(), self.base().stream(&self.context, layer).await?),
        })
    }
}

impl Patch {
    /// `recipes` are given where they are known already.
    fn output(&self, inputs: PatchInputs, record: &PatchRecord, recipes: Option<Vec<Recipe>>) -> Patched {
        let (base, pieces) = (&inputs.base, inputs.pieces().collect::<Vec<_>>());
        let more = file_warnings::from_settings(&self.context, &base.name, &base.image, &pieces);
        for warning in record.warnings.iter().cloned().chain(more) {
            self.context.warn(warning);
        }
        let context = Arc::clone(&self.context);
        Patched { image: record.image.clone(), context, inputs, recipes: OnceCell::new_with(recipes) }
    }

    async fn export(&self, patched: &Patched) -> Result<(), Failure> {
        match &self.context.exporter {
            Some(exporter) => exporter.export(&self.context.request.workflow.name, &patched.image, patched).await,
            None => Ok(()),
        }
    }
}

impl Stage for Patch {
    type Facts = PatchInputs;
    type Record = PatchRecord;
    type Output = Patched;
    const KIND: &'static str = "patch";
    const REVISION: u32 = 1 + LAYER_REVISION;

    async fn observe(&self, key: &mut Key) -> Result<PatchInputs, Failure> {
        let builds = self.builds.iter().map(Handle::get).collect::<Result<_, _>>()?;
        let inputs = PatchInputs { base: self.base.get()?, builds };
        for piece in inputs.pieces().filter(|piece| piece.are_python_packages()) {
            warn_about_packages(&self.context, &inputs.base, piece).await?;
        }
        key.add("the base", inputs.base.image.digest().0);
        let mut by_workspace: BTreeMap<&str, Vec<String>> = BTreeMap::new();
        for piece in inputs.pieces() {
            by_workspace.entry(&piece.to.workspace).or_default().push(piece.identity());
        }
        for (name, pieces) in by_workspace {
            let label =
                if name == AGENT_WORKSPACE { "the agent of `dev`".to_owned() } else { format!("workspace {name}") };
            key.add_list(label, pieces);
        }
        key.add_list("the list of workspaces", inputs.pieces().map(|piece| &piece.to.workspace));
        for (variable, folders) in search_paths(&inputs.builds) {
            key.add_list(format!("the image's {variable}"), folders);
        }
        Ok(inputs)
    }

    async fn lookup(
        &self,
        _: StageKey,
        inputs: &mut PatchInputs,
        record: Option<PatchRecord>,
    ) -> Result<Lookup<Patched>, Failure> {
        Ok(record.map_or(Lookup::Miss, |record| Lookup::Hit(self.output(inputs.clone(), &record, None))))
    }

    async fn after_hit(&self, _: StageKey, inputs: PatchInputs, patched: &Patched) -> Result<(), Failure> {
        inputs.base.share_contents(&self.context).await;
        self.export(patched).await
    }

    async fn run(&self, _: StageKey, inputs: PatchInputs) -> Result<Produced<Patched, PatchRecord>, Failure> {
        let placements = inputs.placements(&self.context).await?.placements;
        let checks::Findings { mut warnings, is_complete } = inputs.check(&self.context, &placements).await?;
        inputs.base.share_contents(&self.context).await;
        let recipes = inputs.recipes(&placements)?;
        let packed = Recipe::pack(&self.context, &recipes).await?;
        // After packing, so that the new layers upload in the meantime.
        warnings.extend(inputs.content_warnings(&self.context).await?);

        let mut additions = Additions { search_paths: search_paths(&inputs.builds), ..Additions::default() };
        for (packed, recipe) in packed.into_iter().zip(&recipes) {
            additions.layers.push((packed.layer, format!("{HISTORY_MARK}{}", recipe.workspace)));
            warnings.extend(packed.warnings);
        }
        let record = PatchRecord { image: inputs.base.image.patch(&additions).explained()?, warnings };
        let patched = self.output(inputs, &record, Some(recipes));
        self.export(&patched).await?;
        // With a higher limit, the next run may be able to make the checks that this one could not.
        Ok(Produced::new(patched, is_complete.then_some(record)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_is_new_unless_the_base_shows_signs_of_it() {
        for (dest, config, expected) in [
            ("/ws/code", r#"{"WorkingDir":"/workspace"}"#, true),
            ("/ws/code", r#"{"Env":["A=/opt/ws","B=/wsgi"]}"#, true),
            ("/ws/code", r#"{"WorkingDir":"/ws"}"#, false),
            ("/ws/code", r#"{"history":[{"created_by":"podwright: code"}]}"#, false),
            ("/nix/store", r#"{"Env":["PATH=/nix/var/bin"]}"#, false),
            ("/opt/code", "{}", false),
        ] {
            assert_eq!(is_new_folder(dest, config), expected, "{dest} on {config}");
        }
    }
}
