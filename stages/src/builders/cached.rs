//! What every builder's stage does alike: keys its variables, keeps its result, and shares it through the registry.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use podwright_engine::{
    Digest, Failure, Key, Lookup, Planned, Produced, Selection, Stage, StageKey, Store, Tree, blocking,
};
use podwright_spec::Workspace;
use serde::{Deserialize, Serialize};

use super::{Built, NIX_STORE, Part, Target, share};
use crate::context::Context;

/// One workspace, to be built for one target.
#[derive(Clone)]
pub(super) struct WorkspaceBuild {
    pub id: String,
    pub context: Arc<Context>,
    pub workspace: Workspace,
    pub target: Target,
}

impl WorkspaceBuild {
    /// The workspace's `env`, and what `passEnv` takes from the caller.
    pub(super) fn variables(&self) -> BTreeMap<String, String> {
        let passed = self
            .workspace
            .pass_env
            .iter()
            .filter_map(|name| Some((name.clone(), self.context.request.environment.get(name)?.clone())));
        passed.chain(self.workspace.env.clone()).collect()
    }

    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&WorkspaceBuild, &Store) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let build = self.clone();
        blocking(move || work(&build, &build.context.store)).await
    }
}

/// How far a result follows from its key.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Certainty {
    /// The builder read something that is not in the key, so the result is not kept.
    Unkeyed,
    /// Another machine, or another day, might give something else.
    Local,
    Determined,
}

pub(super) struct Product {
    pub parts: Vec<(Part, Tree)>,
    pub certainty: Certainty,
}

pub(super) trait Builder: Send + Sync + 'static {
    type Facts: Send + Sync;
    const NAME: &'static str;

    fn observe(
        &self,
        build: &WorkspaceBuild,
        key: &mut Key,
    ) -> impl Future<Output = Result<Self::Facts, Failure>> + Send;
    /// Whether the result may turn out to be determined.
    fn is_pinned(&self, facts: &Self::Facts) -> bool;
    fn build(
        &self,
        build: &WorkspaceBuild,
        facts: Self::Facts,
    ) -> impl Future<Output = Result<Product, Failure>> + Send;
    fn search_paths(&self, workspace: &Workspace) -> Vec<(&'static str, String)>;
}

pub(super) struct Build<B> {
    pub build: WorkspaceBuild,
    pub builder: B,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    /// Each tree's digest, and its paths in the Nix store if it lies there.
    parts: Vec<(Part, Digest, Vec<String>)>,
    certainty: Certainty,
}

impl Record {
    fn of(product: &Product) -> Self {
        let store_paths = |tree: &Tree| {
            let tops = tree.entries().iter().filter_map(|entry| entry.path.to_str()).filter(|path| !path.contains('/'));
            tops.filter(|_| tree.root() == Path::new(NIX_STORE)).map(str::to_owned).collect()
        };
        Self {
            parts: product.parts.iter().map(|(part, tree)| (*part, tree.digest(), store_paths(tree))).collect(),
            certainty: product.certainty,
        }
    }

    fn open(self, store: &Store) -> Option<Product> {
        let open = |(part, digest, paths): (Part, Digest, Vec<String>)| match paths.is_empty() {
            true => Some((part, store.get_tree(digest)?)),
            false => Some((
                part,
                Tree::scan(store, &Selection::only(Path::new(NIX_STORE), paths))
                    .ok()
                    .filter(|tree| tree.digest() == digest)?,
            )),
        };
        Some(Product { parts: self.parts.into_iter().map(open).collect::<Option<_>>()?, certainty: self.certainty })
    }
}

/// What is known of the registry's copy of a build.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SharedCopy {
    Unknown,
    Good,
    /// Damaged, or set aside by `--rebuild`.
    Bad,
}

impl<B: Builder> Build<B> {
    fn shares(&self, is_determined: bool) -> bool {
        self.build.context.uploader.is_some() && self.build.workspace.share.unwrap_or(is_determined)
    }

    fn looks_in_registry(&self, facts: &B::Facts) -> bool {
        self.shares(self.builder.is_pinned(facts)) && !self.build.context.request.rebuild
    }

    async fn finish(&self, key: StageKey, product: Product, copy: SharedCopy) -> Built {
        let WorkspaceBuild { context, workspace, .. } = &self.build;
        let parts: Vec<(Part, _)> =
            product.parts.into_iter().map(|(part, tree)| (part, part.piece(tree, workspace))).collect();
        let publishes =
            copy != SharedCopy::Good && !context.request.only_plan && product.certainty != Certainty::Unkeyed;
        if publishes
            && self.shares(product.certainty == Certainty::Determined)
            && let Err(failure) = share::publish(context, key, &parts, copy == SharedCopy::Bad).await
        {
            context.warn(format!("the build of workspace {:?} is not shared: {failure}", workspace.name));
        }
        Built {
            pieces: parts.into_iter().map(|(_, piece)| piece).collect(),
            search_paths: self.builder.search_paths(workspace),
        }
    }
}

const IN_REGISTRY: &str = "found in the registry";

impl<B: Builder> Stage for Build<B> {
    type Facts = B::Facts;
    type Record = Record;
    type Output = Built;
    const KIND: &'static str = "build";
    const REVISION: u32 = 1;

    async fn observe(&self, key: &mut Key) -> Result<B::Facts, Failure> {
        key.add("the builder", B::NAME);
        key.add("the workspace's name", &self.build.workspace.name);
        self.build.variables().into_iter().for_each(|(name, value)| key.add(format!("variable {name}"), value));
        self.builder.observe(&self.build, key).await
    }

    async fn lookup(&self, key: StageKey, _: &mut B::Facts, record: Option<Record>) -> Result<Lookup<Built>, Failure> {
        if self.build.context.request.rebuild {
            return Ok(Lookup::MissBecause("--rebuild".to_owned()));
        }
        Ok(match self.build.blocking(|_, store| Ok(record.and_then(|record| record.open(store)))).await? {
            Some(product) => Lookup::Hit(self.finish(key, product, SharedCopy::Unknown).await),
            None => Lookup::Miss,
        })
    }

    async fn run(&self, key: StageKey, facts: B::Facts) -> Result<Produced<Built, Record>, Failure> {
        let context = &self.build.context;
        let fetched = if self.looks_in_registry(&facts) { share::fetch(context, key).await } else { Ok(None) };
        let copy = match &fetched {
            Ok(Some(_)) => SharedCopy::Good,
            Ok(None) if !context.request.rebuild => SharedCopy::Unknown,
            _ => SharedCopy::Bad,
        };
        let fetched = fetched.unwrap_or_else(|failure| {
            context.warn(format!(
                "the shared build of workspace {:?} cannot be used: {failure}",
                self.build.workspace.name
            ));
            None
        });
        let found = fetched.is_some().then(|| IN_REGISTRY.to_owned());
        let product = match fetched {
            Some(parts) => Product { parts, certainty: Certainty::Determined },
            None => self.builder.build(&self.build, facts).await?,
        };
        let record = (product.certainty != Certainty::Unkeyed).then(|| Record::of(&product));
        Ok(Produced { output: self.finish(key, product, copy).await, record, found })
    }

    async fn plan(&self, key: StageKey, facts: B::Facts) -> Result<Planned<Built>, Failure> {
        let is_shared = self.looks_in_registry(&facts) && share::find(&self.build.context, key).await?.is_some();
        Ok(Planned { output: None, found: is_shared.then(|| IN_REGISTRY.to_owned()) })
    }
}
