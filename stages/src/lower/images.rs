//! Adds the stages that make what ranks run: bases, builds, patches and pushes. Each is added once.

use std::collections::HashMap;
use std::sync::Arc;

use podwright_engine::{Failure, Graph, Handle, StageIndex};
use podwright_oci::{BaseName, Platform};
use podwright_spec::{Base, Builder, Image};

use super::bases::BaseStages;
use crate::base::{Architecture, ProgramBase};
use crate::builders::{self, Built, ProgramUse, Target};
use crate::context::Context;
use crate::image::{Patch, Patched, Push};
use crate::launch::RankImage;

/// One of a workspace's builds.
struct BuildFor {
    /// `None` if it is the same on every base, or is for this machine.
    base: Option<StageIndex>,
    handle: Handle<Built>,
}

pub(super) struct ImageStages<'a> {
    context: &'a Arc<Context>,
    bases: BaseStages<'a>,
    /// By the first build's id. The ids of those for other bases begin with it.
    builds: HashMap<String, Vec<BuildFor>>,
    images: HashMap<Image, RankImage>,
    /// The base of the first ranks' image.
    first_base: Option<Handle<crate::base::Base>>,
}

impl<'a> ImageStages<'a> {
    pub(super) fn new(context: &'a Arc<Context>) -> Result<Self, Failure> {
        let bases = BaseStages::new(context)?;
        Ok(Self { context, bases, builds: HashMap::new(), images: HashMap::new(), first_base: None })
    }

    /// The builds of a rank that runs on this machine, with no image.
    pub(super) fn local_files(&mut self, graph: &mut Graph, image: &Image) -> Vec<Handle<Built>> {
        if !matches!(image.base, Base::Named(_)) {
            let note = "local run: the steps of `apt`, `run` and Dockerfiles are not applied; --backend container applies them";
            let on_cluster = "with `runtime: none`, the steps of `apt`, `run` and Dockerfiles are not applied";
            let note = if self.context.runs_on_this_machine() { note } else { on_cluster };
            self.context.note(note);
        }
        self.workspaces(graph, &image.workspaces, &Target::ThisMachine)
    }

    /// An image of Podwright's own program, for the nodes that run the first ranks' image.
    pub(super) fn own_program(&mut self, graph: &mut Graph) -> Result<RankImage, Failure> {
        let like = self
            .first_base
            .clone()
            .map_or(Architecture::Named(Platform::of_this_machine().architecture), Architecture::Of);
        self.own_program_for(graph, like)
    }

    pub(super) fn own_program_for(&mut self, graph: &mut Graph, wanted: Architecture) -> Result<RankImage, Failure> {
        let after = wanted.stage();
        let base = ProgramBase { context: Arc::clone(self.context), wanted };
        let base = graph.add("resolve:(supervisor)".to_owned(), after, base);
        let id = "build:(supervisor)".to_owned();
        let program = builders::add_own_program(graph, id, self.context, &base, ProgramUse::Alone);
        self.patch_and_push(graph, "(supervisor)", base, vec![program], false)
    }

    /// Podwright's own program, as `dev` adds it to images on this base.
    pub(super) fn agent(&mut self, graph: &mut Graph, base: &Handle<crate::base::Base>) -> Handle<Built> {
        let context = self.context;
        self.build(graph, "build:(agent)".to_owned(), Some(base.index()), |graph, id| {
            builders::add_own_program(graph, id, context, base, ProgramUse::Agent)
        })
    }

    pub(super) fn base_and_builds(
        &mut self,
        graph: &mut Graph,
        image: &Image,
    ) -> Result<(Handle<crate::base::Base>, Vec<Handle<Built>>), Failure> {
        let base = self.bases.add(graph, &image.base, image.platform.as_deref())?;
        self.first_base.get_or_insert_with(|| base.clone());
        let builds = self.workspaces(graph, &image.workspaces, &Target::Image(base.clone()));
        Ok((base, builds))
    }

    /// What keeps the stages' outputs alive.
    pub(super) fn into_results(self) -> impl Send + 'static {
        (self.builds, self.images)
    }

    /// A workspace is built for each base that it is used on. Where the keys come out equal, the engine merges those.
    fn workspaces(&mut self, graph: &mut Graph, names: &[String], target: &Target) -> Vec<Handle<Built>> {
        let context = self.context;
        let mut handles = Vec::new();
        for workspace in names.iter().filter_map(|name| context.request.workflow.workspaces.get(name)) {
            let first_id = format!("build:{}", workspace.name);
            let add_files = |graph: &mut Graph, id| builders::add_files(graph, id, context, workspace);
            let Some(builder) = &workspace.builder else {
                handles.push(self.build(graph, first_id, None, add_files));
                continue;
            };
            let add_builder =
                |graph: &mut Graph, id| builders::add_builder(graph, id, context, workspace, builder, target);
            let Builder::Python(python) = builder else {
                handles.push(self.build(graph, first_id, target.stage(), add_builder));
                continue;
            };

            let files = self.build(graph, first_id.clone(), None, add_files);
            let packages = self.build(graph, format!("{first_id}:packages"), target.stage(), add_builder);
            handles.extend([files.clone(), packages.clone()]);
            if builders::may_name_projects(workspace, python) {
                handles.push(self.build(graph, format!("{first_id}:projects"), target.stage(), |graph, id| {
                    let stages = builders::PythonStages { files, packages };
                    builders::add_python_projects(graph, id, context, workspace, python, target, stages)
                }));
            }
        }
        handles
    }

    /// Calls `add` with the stage's id, unless that build for that base is there.
    fn build(
        &mut self,
        graph: &mut Graph,
        first_id: String,
        base: Option<StageIndex>,
        add: impl FnOnce(&mut Graph, String) -> Handle<Built>,
    ) -> Handle<Built> {
        let known = self.builds.entry(first_id.clone()).or_default();
        if let Some(build) = known.iter().find(|build| build.base == base) {
            return build.handle.clone();
        }
        let id = match base.and_then(|base| self.bases.label_of(base)) {
            Some(label) if !known.is_empty() => format!("{first_id} for {label}"),
            _ => first_id,
        };
        let handle = add(graph, id);
        known.push(BuildFor { base, handle: handle.clone() });
        handle
    }

    /// The stages are named after the first rank that has this image.
    pub(super) fn image(&mut self, graph: &mut Graph, image: &Image, first_rank: &str) -> Result<RankImage, Failure> {
        if let Some(known) = self.images.get(image) {
            return Ok(known.clone());
        }
        let (base, mut builds) = self.base_and_builds(graph, image)?;
        if self.context.dev.is_some() {
            builds.push(self.agent(graph, &base));
        }
        // An image with nothing added is pulled from where it is.
        let is_in_a_registry =
            matches!(&image.base, Base::Named(name) if matches!(name.parse(), Ok(BaseName::Registry(_))));
        let is_published = builds.is_empty() && is_in_a_registry;
        let image_stages = self.patch_and_push(graph, first_rank, base, builds, is_published)?;
        self.images.insert(image.clone(), image_stages.clone());
        Ok(image_stages)
    }

    fn patch_and_push(
        &mut self,
        graph: &mut Graph,
        first_rank: &str,
        base: Handle<crate::base::Base>,
        builds: Vec<Handle<Built>>,
        is_published: bool,
    ) -> Result<RankImage, Failure> {
        let context = Arc::clone(self.context);
        let has_registry = context.uploader.is_some();
        if !is_published && !has_registry && context.needs_pushed_images() {
            let hint =
                "set `registry` in the workflow, or pass --registry: a repository that the cluster can pull from";
            return Err(Failure::misuse(
                format!("the image of {first_rank} must be pushed, and there is no registry"),
                hint,
            ));
        }
        let mut after: Vec<StageIndex> = builds.iter().map(Handle::index).collect();
        after.push(base.index());
        let patch = Patch { context: Arc::clone(&context), base, builds };
        let patched: Handle<Patched> = graph.add(format!("patch:{first_rank}"), after, patch);
        let mut pushed = None;
        if !is_published && has_registry {
            let push = Push::new(context, first_rank, patched.clone());
            pushed = Some(graph.add(format!("push:{first_rank}"), [patched.index()], push));
        }
        Ok(RankImage { patched, pushed })
    }
}
