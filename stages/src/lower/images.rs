//! Adds the stages that make what ranks run: bases, builds, patches and pushes. Each is added once.

use std::collections::HashMap;
use std::sync::Arc;

use podwright_engine::{Failure, Graph, Handle, StageIndex};
use podwright_oci::{BaseName, Platform};
use podwright_spec::{Builder, Image};

use crate::base::{Base, Resolve};
use crate::builders::{self, Built, Target};
use crate::context::Context;
use crate::explain::some_of;
use crate::image::{Patch, Patched, Push};
use crate::launch::RankImage;
use crate::lock_file::LockFile;

/// A build, with the base that it is for.
type BuildFor = (Option<StageIndex>, Handle<Built>);

pub(super) struct ImageStages<'a> {
    context: &'a Arc<Context>,
    lock: Option<LockFile>,
    /// By name and platform, as they are shown.
    bases: HashMap<String, Handle<Base>>,
    /// By id stem.
    builds: HashMap<String, Vec<BuildFor>>,
    images: HashMap<Image, RankImage>,
}

impl<'a> ImageStages<'a> {
    pub(super) fn new(context: &'a Arc<Context>) -> Result<Self, Failure> {
        let lock = if context.makes_images() { Some(LockFile::read(&context.request.workflow)?) } else { None };
        let stages = Self { context, lock, bases: HashMap::new(), builds: HashMap::new(), images: HashMap::new() };
        stages.check_pins()?;
        Ok(stages)
    }

    /// The builds of a rank that runs on this machine, with no image.
    pub(super) fn local_files(&mut self, graph: &mut Graph, image: &Image) -> Vec<Handle<Built>> {
        self.workspaces(graph, &image.workspaces, &Target::ThisMachine)
    }

    /// An image of Podwright's own executable.
    pub(super) fn own_program(&mut self, graph: &mut Graph) -> Result<RankImage, Failure> {
        let base = self.base(graph, "scratch", Some(&Platform::of_this_machine().to_string()))?;
        let program = builders::add_own_program(graph, "build:(supervisor)".to_owned(), self.context)?;
        self.patch_and_push(graph, "(supervisor)", base, vec![program], false)
    }

    /// What keeps the stages' outputs alive.
    pub(super) fn into_results(self) -> impl Send + 'static {
        (self.builds, self.images)
    }

    fn check_pins(&self) -> Result<(), Failure> {
        let request = &self.context.request;
        if !request.locked {
            return Ok(());
        }
        let lock = LockFile::read(&request.workflow)?;
        let is_unpinned = |base: &String| matches!(base.parse(), Ok(BaseName::Registry(reference)) if lock.pinned(&reference).is_none());
        let mut unpinned: Vec<String> = request
            .jobs
            .iter()
            .flat_map(|job| &job.shapes)
            .map(|shape| shape.image.base.to_string())
            .filter(is_unpinned)
            .collect();
        unpinned.sort();
        unpinned.dedup();
        match unpinned[..] {
            [] => Ok(()),
            _ => Err(Failure::misuse(
                format!("--locked, but podwright.lock does not pin {}", some_of(&unpinned)),
                "run `podwright lock`",
            )),
        }
    }

    fn base(&mut self, graph: &mut Graph, text: &str, platform: Option<&String>) -> Result<Handle<Base>, Failure> {
        let identity = platform.map_or_else(|| text.to_owned(), |platform| format!("{text} ({platform})"));
        if let Some(known) = self.bases.get(&identity) {
            return Ok(known.clone());
        }
        let mut name: BaseName =
            text.parse().map_err(|fault: String| Failure::misuse(fault, "check the role's `image`"))?;
        if let (BaseName::Registry(reference), Some(lock)) = (&mut name, &self.lock) {
            reference.digest = lock.pinned(reference);
        }
        let runs_here = self.context.runs_on_this_machine();
        let stage = Resolve {
            context: Arc::clone(self.context),
            text: text.to_owned(),
            name,
            wanted: platform.map(|platform| Platform::parse(platform)),
            preferred: if runs_here { Platform::of_this_machine() } else { Platform::parse("linux/amd64") },
        };
        let id = format!("resolve:{identity}");
        Ok(self.bases.entry(identity).or_insert(graph.add(id, [], stage)).clone())
    }

    /// A workspace is built for each base that it is used on. Where the keys come out equal, the engine merges those.
    fn workspaces(&mut self, graph: &mut Graph, names: &[String], target: &Target) -> Vec<Handle<Built>> {
        let context = self.context;
        let mut handles = Vec::new();
        for workspace in names.iter().filter_map(|name| context.request.workflow.workspaces.get(name)) {
            let stem = format!("build:{}", workspace.name);
            let add_files = |graph: &mut Graph, id| builders::add_files(graph, id, context, workspace);
            let Some(builder) = &workspace.builder else {
                handles.push(self.build(graph, stem, None, add_files));
                continue;
            };
            let add_builder =
                |graph: &mut Graph, id| builders::add_builder(graph, id, context, workspace, builder, target);
            let Builder::Python(python) = builder else {
                handles.push(self.build(graph, stem, target.stage(), add_builder));
                continue;
            };

            let files = self.build(graph, stem.clone(), None, add_files);
            let packages = self.build(graph, format!("{stem}:packages"), target.stage(), add_builder);
            handles.extend([files.clone(), packages.clone()]);
            if builders::may_name_projects(workspace, python) {
                handles.push(self.build(graph, format!("{stem}:projects"), target.stage(), |graph, id| {
                    let stages = builders::PythonStages { files, packages };
                    builders::add_python_projects(graph, id, context, workspace, python, target, stages)
                }));
            }
        }
        handles
    }

    fn build(
        &mut self,
        graph: &mut Graph,
        stem: String,
        base: Option<StageIndex>,
        add: impl FnOnce(&mut Graph, String) -> Handle<Built>,
    ) -> Handle<Built> {
        let known = self.builds.entry(stem.clone()).or_default();
        if let Some((_, handle)) = known.iter().find(|(other, _)| *other == base) {
            return handle.clone();
        }
        let named = self.bases.iter().find(|(_, handle)| Some(handle.index()) == base).filter(|_| !known.is_empty());
        let id = named.map_or_else(|| stem.clone(), |(name, _)| format!("{stem} for {name}"));
        let handle = add(graph, id);
        known.push((base, handle.clone()));
        handle
    }

    pub(super) fn image(&mut self, graph: &mut Graph, image: &Image, user: &str) -> Result<RankImage, Failure> {
        if let Some(known) = self.images.get(image) {
            return Ok(known.clone());
        }
        let base = self.base(graph, &image.base.to_string(), image.platform.as_ref())?;
        let builds = self.workspaces(graph, &image.workspaces, &Target::Image(base.clone()));
        // An image with nothing added is pulled from where it is.
        let is_published = builds.is_empty() && matches!(image.base.to_string().parse(), Ok(BaseName::Registry(_)));
        let image_stages = self.patch_and_push(graph, user, base, builds, is_published)?;
        Ok(self.images.entry(image.clone()).or_insert(image_stages).clone())
    }

    fn patch_and_push(
        &mut self,
        graph: &mut Graph,
        user: &str,
        base: Handle<Base>,
        builds: Vec<Handle<Built>>,
        is_published: bool,
    ) -> Result<RankImage, Failure> {
        let context = Arc::clone(self.context);
        let needs_push = !is_published && self.context.needs_pushed_images();
        if needs_push && context.uploader.is_none() {
            let hint =
                "set `registry` in the workflow, or pass --registry: a repository that the cluster can pull from";
            return Err(Failure::misuse(format!("the image of {user} must be pushed, and there is no registry"), hint));
        }
        let after: Vec<StageIndex> = builds.iter().map(Handle::index).chain([base.index()]).collect();
        let patched: Handle<Patched> =
            graph.add(format!("patch:{user}"), after, Patch { context: Arc::clone(&context), base, builds });
        let pushed = (context.uploader.is_some() && !is_published)
            .then(|| graph.add(format!("push:{user}"), [patched.index()], Push::new(context, user, patched.clone())));
        Ok(RankImage { patched, pushed })
    }
}
