//! The stage that appends built workspaces to a base.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;

use podwright_engine::{Failure, Handle, Key, Lookup, Produced, Stage, StageKey};
use podwright_oci::{Additions, BlobStream, Descriptor, Image, MOST_LAYERS, Repository, file_stream};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use super::grouping::COARSEST;
use super::pack::Recipe;
use super::placement::{Placement, refuse_conflicts};
use super::{Blobs, checks, layer};
use crate::base::Base;
use crate::builders::{Built, Piece, search_paths};
use crate::context::Context;
use crate::explain::Explain;

const HISTORY_MARK: &str = "podwright: ";

pub(crate) struct Patch {
    pub context: Arc<Context>,
    pub base: Handle<Base>,
    pub builds: Vec<Handle<Built>>,
}

#[derive(Clone)]
pub(crate) struct Ingredients {
    base: Arc<Base>,
    builds: Vec<Arc<Built>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    image: Image,
    warnings: Vec<String>,
}

pub(crate) struct Patched {
    pub image: Image,
    context: Arc<Context>,
    ingredients: Ingredients,
    /// One for each added layer. Worked out only when someone needs a layer's bytes.
    recipes: OnceCell<Vec<Recipe>>,
}

impl Ingredients {
    fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.builds.iter().flat_map(|built| &built.pieces)
    }

    async fn placements(&self, context: &Context) -> Result<Vec<Arc<Placement>>, Failure> {
        // Folders that only Podwright and Nix make are taken to be new, unless the base shows signs of them.
        let config = String::from_utf8_lossy(self.base.image.config().1);
        let is_new = |piece: &Piece| {
            let is_unknown = |top: &str| !mentions(&config, top) && !config.contains(&format!("\"{HISTORY_MARK}"));
            ["/ws", "/nix"].into_iter().any(|top| piece.to.dest.starts_with(&format!("{top}/")) && is_unknown(top))
        };
        let mut placements = Vec::new();
        for piece in self.pieces() {
            let contents = if is_new(piece) { None } else { Some(self.base.contents(context).await?) };
            placements.push(
                contents
                    .map_or_else(|| Ok(Placement::plain(&piece.to)), |contents| Placement::on_base(piece, &contents))?,
            );
        }
        let homes: Vec<_> = placements.iter().map(|placement| (placement.home().to_owned(), placement.owner)).collect();
        placements
            .iter_mut()
            .for_each(|placement| homes.iter().for_each(|(home, owner)| placement.nest_in(home, *owner)));
        Ok(placements.into_iter().map(Arc::new).collect())
    }

    /// The finest split that a runtime can still run.
    fn recipes(&self, placements: &[Arc<Placement>]) -> Result<Vec<Recipe>, Failure> {
        let used = self.base.image.layers().len();
        let split = |coarseness| {
            self.pieces()
                .zip(placements)
                .flat_map(|(piece, placement)| Recipe::for_piece(piece, placement, coarseness))
                .collect::<Vec<_>>()
        };
        let mut recipes = (0..=COARSEST)
            .map(split)
            .find(|recipes| recipes.is_empty() || used + recipes.len() <= MOST_LAYERS)
            .ok_or_else(|| {
                let message = format!(
                    "base {} has {used} layers, so this image would pass the {MOST_LAYERS} that runtimes take",
                    self.base.name
                );
                Failure::new(message, "flatten the base, for example with `crane flatten`")
            })?;
        recipes.sort_by_key(|recipe| recipe.bucket.0);
        Ok(recipes)
    }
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
        &self.ingredients.base
    }

    /// Where the image can be pulled from as it is.
    pub(crate) fn published_in(&self) -> Option<&Repository> {
        self.base().published_in().filter(|_| self.image.digest() == self.base().image.digest())
    }

    async fn recipe(&self, position: usize) -> Result<Option<&Recipe>, Failure> {
        let Some(own) = position.checked_sub(self.base().image.layers().len()) else { return Ok(None) };
        let recipes = self
            .recipes
            .get_or_try_init(async || self.ingredients.recipes(&self.ingredients.placements(&self.context).await?));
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
    async fn finish(
        &self,
        ingredients: Ingredients,
        record: &Record,
        recipes: Option<Vec<Recipe>>,
    ) -> Result<Patched, Failure> {
        record.warnings.iter().for_each(|warning| self.context.warn(warning.clone()));
        let patched = Patched {
            image: record.image.clone(),
            context: Arc::clone(&self.context),
            ingredients,
            recipes: OnceCell::new_with(recipes),
        };
        if let Some(exporter) = &self.context.exporter {
            exporter.export(&self.context.request.workflow.name, &patched.image, &patched).await?;
        }
        Ok(patched)
    }
}

impl Stage for Patch {
    type Facts = Ingredients;
    type Record = Record;
    type Output = Patched;
    const KIND: &'static str = "patch";
    const REVISION: u32 = 1 + layer::REVISION;

    async fn observe(&self, key: &mut Key) -> Result<Ingredients, Failure> {
        let ingredients = Ingredients {
            base: self.base.get()?,
            builds: self.builds.iter().map(Handle::get).collect::<Result<_, _>>()?,
        };
        key.add("the base", ingredients.base.image.digest().0);
        let mut by_workspace: BTreeMap<&str, Vec<String>> = BTreeMap::new();
        ingredients
            .pieces()
            .for_each(|piece| by_workspace.entry(&piece.to.workspace).or_default().push(piece.identity()));
        by_workspace.into_iter().for_each(|(name, pieces)| key.add_list(format!("workspace {name}"), pieces));
        key.add_list("the list of workspaces", ingredients.pieces().map(|piece| &piece.to.workspace));
        key.add("the search paths", format!("{:?}", search_paths(&ingredients.builds)));
        Ok(ingredients)
    }

    async fn lookup(
        &self,
        _: StageKey,
        ingredients: &mut Ingredients,
        record: Option<Record>,
    ) -> Result<Lookup<Patched>, Failure> {
        match record {
            Some(record) => self.finish(ingredients.clone(), &record, None).await.map(Lookup::Hit),
            None => Ok(Lookup::Miss),
        }
    }

    async fn after_hit(&self, _: StageKey, ingredients: Ingredients, _: &Patched) -> Result<(), Failure> {
        ingredients.base.share_contents(&self.context).await;
        Ok(())
    }

    async fn run(&self, _: StageKey, ingredients: Ingredients) -> Result<Produced<Patched, Record>, Failure> {
        let placements = ingredients.placements(&self.context).await?;
        let placed: Vec<(&Piece, &Placement)> = ingredients.pieces().zip(placements.iter().map(Arc::as_ref)).collect();
        refuse_conflicts(&placed)?;
        let checks::Findings { mut warnings, is_complete: is_checked } =
            checks::check(&self.context, &ingredients.base, &placed).await?;
        ingredients.base.share_contents(&self.context).await;
        let recipes = ingredients.recipes(&placements)?;
        let packed = Recipe::pack(&self.context, &recipes).await?;
        warnings.extend(packed.iter().flat_map(|packed| packed.warnings.clone()));
        let additions = Additions {
            layers: packed
                .iter()
                .zip(&recipes)
                .map(|(packed, recipe)| (packed.layer, format!("{HISTORY_MARK}{}", recipe.workspace)))
                .collect(),
            search_paths: search_paths(&ingredients.builds),
            ..Additions::default()
        };
        let record = Record { image: ingredients.base.image.patch(&additions).explained()?, warnings };
        let patched = self.finish(ingredients, &record, Some(recipes)).await?;
        // With a higher limit, the next run may be able to make the checks that this one could not.
        Ok(Produced::new(patched, is_checked.then_some(record)))
    }
}
