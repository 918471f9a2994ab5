//! The stage that every builder runs in. It keys the builder's variables, caches its result, and shares the result
//! through the registry.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use podwright_engine::{
    Digest, Failure, Key, Lookup, Planned, Produced, Selection, Stage, StageKey, Store, Tree, blocking,
};
use podwright_spec::Workspace;
use serde::{Deserialize, Serialize};

use super::{Built, Destination, FileRead, NIX_STORE, OutputKind, Piece, Target, note_files_read, share};
use crate::context::Context;

const IN_REGISTRY: &str = "found in the registry";

/// One workspace, to be built for one target.
#[derive(Clone)]
pub(super) struct WorkspaceBuild {
    /// The stage's id, under which the builder's output is shown.
    pub id: String,
    pub context: Arc<Context>,
    pub workspace: Workspace,
    pub target: Target,
}

impl WorkspaceBuild {
    /// The workspace's `env`, and what `passEnv` takes from the caller.
    pub(super) fn variables(&self) -> BTreeMap<String, String> {
        let mut variables = BTreeMap::new();
        for name in &self.workspace.pass_env {
            if let Some(value) = self.context.request.environment.get(name) {
                variables.insert(name.clone(), value.clone());
            }
        }
        variables.extend(self.workspace.env.clone());
        variables
    }

    /// Adds what every builder's key holds.
    pub(super) fn add_to_key(&self, builder: &str, key: &mut Key) {
        key.add("the builder", builder);
        key.add("the workspace's name", &self.workspace.name);
        for (name, value) in self.variables() {
            key.add(format!("variable {name}"), value);
        }
    }

    /// Runs file work on a thread that may block.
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
pub(super) enum Cacheability {
    /// The builder read something that is not in the key, so the result is not cached.
    Never,
    /// Another machine, or another day, might give another result. It is cached, and shared only on request.
    ThisMachine,
    /// The key decides the result, so it is shared by default.
    Shared,
}

/// What a builder made.
pub(super) struct Product {
    pub parts: Vec<(OutputKind, Tree)>,
    pub cacheability: Cacheability,
    /// Source files outside the key that the builder turned out to read. A change to one is a cache miss.
    pub files_read: Vec<FileRead>,
}

impl Product {
    pub(super) fn new(parts: Vec<(OutputKind, Tree)>, cacheability: Cacheability) -> Self {
        Self { parts, cacheability, files_read: Vec::new() }
    }
}

pub(super) trait Builder: Send + Sync + 'static {
    type Facts: Send + Sync;
    const NAME: &'static str;

    fn observe(
        &self,
        build: &WorkspaceBuild,
        key: &mut Key,
    ) -> impl Future<Output = Result<Self::Facts, Failure>> + Send;

    /// Whether the result may turn out to be `Shared`, so that a shared copy is worth looking for.
    fn is_pinned(&self, facts: &Self::Facts) -> bool;

    /// Whether the result may have `files_read`. The registry holds a build under its key alone, so such a result is
    /// never shared.
    fn reads_unkeyed_sources(&self, _facts: &Self::Facts) -> bool {
        false
    }

    /// Whether a file of `files_read` is still as the builder found it.
    fn is_unchanged(&self, _build: &WorkspaceBuild, _facts: &Self::Facts, _file: &FileRead) -> bool {
        false
    }

    fn build(
        &self,
        build: &WorkspaceBuild,
        facts: &Self::Facts,
    ) -> impl Future<Output = Result<Product, Failure>> + Send;

    /// What to tell the user about a result, whether it is new, cached or shared.
    fn warnings(&self, _build: &WorkspaceBuild, _facts: &Self::Facts, _pieces: &[Piece]) -> Vec<String> {
        Vec::new()
    }

    /// Variables such as `PATH`, each with a folder to put first in it.
    fn search_paths(&self, workspace: &Workspace) -> Vec<(&'static str, String)>;
}

pub(super) struct Build<B> {
    pub build: WorkspaceBuild,
    pub builder: B,
}

pub(super) struct Facts<BuilderFacts> {
    of_builder: BuilderFacts,
    fingerprint: Digest,
    /// Set by a cache hit whose result belongs in the registry too.
    to_publish: Option<Vec<(OutputKind, Piece)>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    parts: Vec<RecordedPart>,
    cacheability: Cacheability,
    #[serde(default)]
    files_read: Vec<FileRead>,
}

#[derive(Serialize, Deserialize)]
struct RecordedPart {
    part: OutputKind,
    tree: Digest,
    /// The tree's top-level names, if it lies in the Nix store and not in Podwright's.
    nix_paths: Vec<String>,
}

impl Record {
    fn of(product: &Product) -> Self {
        let mut parts = Vec::new();
        for (part, tree) in &product.parts {
            let mut nix_paths = Vec::new();
            if tree.root() == Path::new(NIX_STORE) {
                let paths = tree.entries().iter().filter_map(|entry| entry.path.to_str());
                nix_paths = paths.filter(|path| !path.contains('/')).map(str::to_owned).collect();
            }
            parts.push(RecordedPart { part: *part, tree: tree.digest(), nix_paths });
        }
        Self { parts, cacheability: product.cacheability, files_read: product.files_read.clone() }
    }

    /// `None` if a tree is gone or has changed.
    fn open(self, store: &Store) -> Option<Product> {
        let mut parts = Vec::new();
        for recorded in self.parts {
            let tree = if recorded.nix_paths.is_empty() {
                store.get_tree(recorded.tree)?
            } else {
                Tree::scan(store, &Selection::only(Path::new(NIX_STORE), recorded.nix_paths)).ok()?
            };
            if tree.digest() != recorded.tree {
                return None;
            }
            parts.push((recorded.part, tree));
        }
        Some(Product { parts, cacheability: self.cacheability, files_read: self.files_read })
    }
}

impl<B: Builder> Build<B> {
    fn is_shared(&self, facts: &B::Facts, cacheability: Cacheability) -> bool {
        if self.build.context.uploader.is_none() || self.builder.reads_unkeyed_sources(facts) {
            return false;
        }
        cacheability != Cacheability::Never
            && self.build.workspace.share.unwrap_or(cacheability == Cacheability::Shared)
    }

    fn looks_in_registry(&self, facts: &B::Facts) -> bool {
        let expected = if self.builder.is_pinned(facts) { Cacheability::Shared } else { Cacheability::ThisMachine };
        self.is_shared(facts, expected)
            && !self.build.context.request.rebuild
            && !self.build.context.is_for_warm_ranks()
    }

    fn place(&self, parts: Vec<(OutputKind, Tree)>) -> Vec<(OutputKind, Piece)> {
        parts.into_iter().map(|(part, tree)| (part, part.piece(tree, &self.build.workspace))).collect()
    }

    fn output(&self, facts: &Facts<B::Facts>, parts: &[(OutputKind, Piece)], cacheability: Cacheability) -> Built {
        let pieces: Vec<Piece> = parts.iter().map(|(_, piece)| piece.clone()).collect();
        for warning in self.builder.warnings(&self.build, &facts.of_builder, &pieces) {
            self.build.context.warn(warning);
        }
        let search_paths = self.builder.search_paths(&self.build.workspace);
        // In these cases the key does not tell what the user wants to run, and only the result does.
        let has_unkeyed_inputs =
            cacheability == Cacheability::Never || self.builder.reads_unkeyed_sources(&facts.of_builder);
        if has_unkeyed_inputs || self.build.context.request.rebuild {
            return Built { search_paths, ..Built::of_files(pieces) };
        }
        let Destination { dest, owner: (user, group), .. } = Destination::of(&self.build.workspace);
        Built { pieces, search_paths, sources: vec![format!("{} at {dest} for {user}:{group}", facts.fingerprint)] }
    }

    /// A build that cannot be shared is still good, so a failure is only a warning.
    async fn publish(&self, key: StageKey, parts: &[(OutputKind, Piece)], replaces: bool) {
        let WorkspaceBuild { context, workspace, .. } = &self.build;
        if context.is_for_warm_ranks() {
            return;
        }
        if let Err(failure) = share::publish(context, key, parts, replaces).await {
            context.warn(format!("the build of workspace {:?} is not shared: {failure}", workspace.name));
        }
    }
}

impl<B: Builder> Stage for Build<B> {
    type Facts = Facts<B::Facts>;
    type Record = Record;
    type Output = Built;
    const KIND: &'static str = "build";
    const REVISION: u32 = 1;

    async fn observe(&self, key: &mut Key) -> Result<Self::Facts, Failure> {
        self.build.add_to_key(B::NAME, key);
        let of_builder = self.builder.observe(&self.build, key).await?;
        Ok(Facts { of_builder, fingerprint: key.fingerprint(), to_publish: None })
    }

    async fn lookup(
        &self,
        _: StageKey,
        facts: &mut Self::Facts,
        record: Option<Record>,
    ) -> Result<Lookup<Built>, Failure> {
        if self.build.context.request.rebuild {
            return Ok(Lookup::MissBecause("--rebuild".to_owned()));
        }
        let Some(record) = record else { return Ok(Lookup::Miss) };
        note_files_read(&self.build.context, &self.build.workspace, &record.files_read);
        for file in &record.files_read {
            if !self.builder.is_unchanged(&self.build, &facts.of_builder, file) {
                return Ok(Lookup::MissBecause(format!("{} changed", file.path.display())));
            }
        }
        let Some(product) = self.build.blocking(|_, store| Ok(record.open(store))).await? else {
            return Ok(Lookup::Miss);
        };
        let parts = self.place(product.parts);
        let output = self.output(facts, &parts, product.cacheability);
        if self.is_shared(&facts.of_builder, product.cacheability) {
            facts.to_publish = Some(parts);
        }
        Ok(Lookup::Hit(output))
    }

    async fn after_hit(&self, key: StageKey, facts: Self::Facts, _: &Built) -> Result<(), Failure> {
        if let Some(parts) = facts.to_publish {
            self.publish(key, &parts, false).await;
        }
        Ok(())
    }

    async fn run(&self, key: StageKey, facts: Self::Facts) -> Result<Produced<Built, Record>, Failure> {
        let WorkspaceBuild { context, workspace, .. } = &self.build;
        let mut replaces_shared_copy = context.request.rebuild;
        if self.looks_in_registry(&facts.of_builder) {
            match share::fetch(context, key).await {
                Ok(Some(parts)) => {
                    let product = Product::new(parts, Cacheability::Shared);
                    let record = Some(Record::of(&product));
                    let output = self.output(&facts, &self.place(product.parts), product.cacheability);
                    return Ok(Produced { output, record, found: Some(IN_REGISTRY.to_owned()) });
                }
                Ok(None) => {}
                Err(failure) => {
                    let name = &workspace.name;
                    context.warn(format!("the shared build of workspace {name:?} cannot be used: {failure}"));
                    replaces_shared_copy = true;
                }
            }
        }

        let product = self.builder.build(&self.build, &facts.of_builder).await?;
        note_files_read(context, workspace, &product.files_read);
        let record = if product.cacheability == Cacheability::Never { None } else { Some(Record::of(&product)) };
        let parts = self.place(product.parts);
        if self.is_shared(&facts.of_builder, product.cacheability) {
            self.publish(key, &parts, replaces_shared_copy).await;
        }
        Ok(Produced::new(self.output(&facts, &parts, product.cacheability), record))
    }

    async fn plan(&self, key: StageKey, facts: Self::Facts) -> Result<Planned<Built>, Failure> {
        let mut found = None;
        if self.looks_in_registry(&facts.of_builder) && share::find(&self.build.context, key).await?.is_some() {
            found = Some(IN_REGISTRY.to_owned());
        }
        Ok(Planned { output: None, found })
    }
}
