//! Turns a workflow into a graph of stages, runs it, and gathers the results.

use std::collections::HashMap;
use std::sync::Arc;

use podwright_engine::{Execution, Failure, Graph, Handle, StageIndex};
use podwright_oci::{BaseName, Platform};
use podwright_spec::{Backend, Builder, Image, Job};

use crate::build::{self, Built, Target};
use crate::context::Context;
use crate::explain::some_of;
use crate::image::{Base, Patch, Patched, Push, Resolve};
use crate::launch::{self, Launch, Launched, RankImage, Supervisor, Wiring};
use crate::lock_file::LockFile;
use crate::request::{Goal, JobResult, Outcome, Request};

/// Builders use all cores themselves, and most other stages wait for the network.
const STAGES_AT_ONCE: usize = 8;

pub async fn execute(request: Request) -> Result<Outcome, Failure> {
    let context = Arc::new(Context::new(request)?);
    let request = &context.request;
    let mut lowering = Lowering {
        lock: if context.makes_images() { Some(LockFile::read(&request.workflow)?) } else { None },
        context: &context,
        graph: Graph::default(),
        bases: HashMap::new(),
        builds: HashMap::new(),
        images: HashMap::new(),
        launches: HashMap::new(),
        supervisor: None,
    };
    lowering.check_pins()?;
    let wirings: Vec<Arc<Wiring>> =
        request.jobs.iter().map(|job| lowering.job(job).map(Arc::new)).collect::<Result<_, _>>()?;
    if context.launching().is_some() {
        let git = launch::ask_git(&context);
        wirings.iter().try_for_each(|wiring| lowering.launch(wiring, git.clone()))?;
    }
    if context.runs_on(Backend::Local) {
        request
            .reporter
            .note("local run: ranks are processes on this machine, and base images are not used".to_owned());
    }

    let execution = Execution {
        store: context.store.clone(),
        scope: context.scope(),
        parallelism: STAGES_AT_ONCE,
        progress: Arc::clone(&request.reporter) as _,
        cancel: request.cancel.clone(),
    };
    let stages = execution.run(lowering.graph).await?;
    let is_whole = stages.iter().all(|stage| stage.failure.is_none()) && !request.cancel.is_cancelled();
    let objects =
        if matches!(request.goal, Goal::Render) && is_whole { launch::render(&context, &wirings)? } else { Vec::new() };
    let jobs = wirings.iter().map(|wiring| JobResult {
        job: wiring.job.clone(),
        images: wiring.images.iter().map(|image| image.as_ref()?.name(&context).ok()).collect(),
        record: context.records.lock().remove(&wiring.job.name),
    });
    let uploaded_bytes = context.uploader.as_ref().map_or(0, |uploader| uploader.uploaded_bytes());
    let outcome = Outcome { jobs: jobs.collect(), stages, uploaded_bytes, objects };
    // Freeing a large workspace's entries takes a while, and the caller need not wait for it.
    let results = (wirings, lowering.builds, lowering.images);
    tokio::spawn(async move { drop(results) });
    Ok(outcome)
}

/// A build, with the base that it is for.
type BuildFor = (Option<StageIndex>, Handle<Built>);

struct Lowering<'a> {
    context: &'a Arc<Context>,
    lock: Option<LockFile>,
    graph: Graph,
    /// By name and platform, as they are shown.
    bases: HashMap<String, Handle<Base>>,
    /// By id stem.
    builds: HashMap<String, Vec<BuildFor>>,
    images: HashMap<Image, RankImage>,
    launches: HashMap<String, Handle<Launched>>,
    supervisor: Option<Supervisor>,
}

impl Lowering<'_> {
    fn check_pins(&self) -> Result<(), Failure> {
        let request = &self.context.request;
        if !request.locked {
            return Ok(());
        }
        let lock = LockFile::read(&request.workflow)?;
        let is_unpinned = |base: &&String| matches!(base.parse(), Ok(BaseName::Registry(reference)) if lock.pinned(&reference).is_none());
        let mut unpinned: Vec<&String> = request
            .jobs
            .iter()
            .flat_map(|job| &job.shapes)
            .map(|shape| &shape.image.base)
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

    fn job(&mut self, job: &Job) -> Result<Wiring, Failure> {
        let mut wiring = Wiring { job: job.clone(), images: Vec::new(), files: Vec::new() };
        for (position, shape) in job.shapes.iter().enumerate() {
            // An image is known by the first rank that has it.
            let user = job.ranks.iter().find(|rank| rank.shape == position).map_or_else(String::new, |rank| match rank
                .index
            {
                0 => format!("{}/{}", job.name, rank.role),
                index => format!("{}/{}[{index}]", job.name, rank.role),
            });
            let is_local = self.context.runs_on(Backend::Local);
            wiring.files.push(if is_local {
                self.workspaces(&shape.image.workspaces, &Target::ThisMachine)
            } else {
                Vec::new()
            });
            wiring.images.push(if self.context.makes_images() { Some(self.image(&shape.image, &user)?) } else { None });
        }
        Ok(wiring)
    }

    fn base(&mut self, text: &str, platform: Option<&String>) -> Result<Handle<Base>, Failure> {
        let identity = platform.map_or_else(|| text.to_owned(), |platform| format!("{text} ({platform})"));
        if let Some(known) = self.bases.get(&identity) {
            return Ok(known.clone());
        }
        let mut name: BaseName =
            text.parse().map_err(|fault: String| Failure::misuse(fault, "check the role's `image`"))?;
        if let (BaseName::Registry(reference), Some(lock)) = (&mut name, &self.lock) {
            reference.digest = lock.pinned(reference);
        }
        let runs_here = self.context.runs_on(Backend::Local) || self.context.runs_on(Backend::Container);
        let stage = Resolve {
            context: Arc::clone(self.context),
            text: text.to_owned(),
            name,
            wanted: platform.map(|platform| Platform::parse(platform)),
            preferred: if runs_here { Platform::of_this_machine() } else { Platform::parse("linux/amd64") },
        };
        let id = format!("resolve:{identity}");
        Ok(self.bases.entry(identity).or_insert(self.graph.add(id, [], stage)).clone())
    }

    /// A workspace is built for each base that it is used on. Where the keys come out equal, the engine merges those.
    fn workspaces(&mut self, names: &[String], target: &Target) -> Vec<Handle<Built>> {
        let context = self.context;
        let mut handles = Vec::new();
        for workspace in names.iter().filter_map(|name| context.request.workflow.workspaces.get(name)) {
            let stem = format!("build:{}", workspace.name);
            if let None | Some(Builder::Python(_)) = workspace.builder {
                handles
                    .push(self.build(stem.clone(), None, |graph, id| build::add_files(graph, id, context, workspace)));
            }
            if let Some(builder) = &workspace.builder {
                let stem = if matches!(builder, Builder::Python(_)) { stem + ":packages" } else { stem };
                handles.push(self.build(stem, target.stage(), |graph, id| {
                    build::add_builder(graph, id, context, workspace, builder, target)
                }));
            }
        }
        handles
    }

    fn build(
        &mut self,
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
        let handle = add(&mut self.graph, id);
        known.push((base, handle.clone()));
        handle
    }

    fn image(&mut self, image: &Image, user: &str) -> Result<RankImage, Failure> {
        if let Some(known) = self.images.get(image) {
            return Ok(known.clone());
        }
        let base = self.base(&image.base, image.platform.as_ref())?;
        let builds = self.workspaces(&image.workspaces, &Target::Image(base.clone()));
        // An image with nothing added is pulled from where it is.
        let is_published = builds.is_empty() && matches!(image.base.parse(), Ok(BaseName::Registry(_)));
        let image_stages = self.patch_and_push(user, base, builds, is_published)?;
        Ok(self.images.entry(image.clone()).or_insert(image_stages).clone())
    }

    fn patch_and_push(
        &mut self,
        user: &str,
        base: Handle<Base>,
        builds: Vec<Handle<Built>>,
        is_published: bool,
    ) -> Result<RankImage, Failure> {
        let context = Arc::clone(self.context);
        let needs_push = !is_published
            && (self.context.runs_on(Backend::Kubernetes) || matches!(context.request.goal, Goal::Render));
        if needs_push && context.uploader.is_none() {
            let hint =
                "set `registry` in the workflow, or pass --registry: a repository that the cluster can pull from";
            return Err(Failure::misuse(format!("the image of {user} must be pushed, and there is no registry"), hint));
        }
        let after: Vec<StageIndex> = builds.iter().map(Handle::index).chain([base.index()]).collect();
        let patched: Handle<Patched> =
            self.graph.add(format!("patch:{user}"), after, Patch { context: Arc::clone(&context), base, builds });
        let pushed = (context.uploader.is_some() && !is_published).then(|| {
            self.graph.add(format!("push:{user}"), [patched.index()], Push::new(context, user, patched.clone()))
        });
        Ok(RankImage { patched, pushed })
    }

    fn supervisor(&mut self) -> Result<Supervisor, Failure> {
        if let Some(image) = &self.context.request.workflow.kubernetes.supervisor_image {
            return Ok(Supervisor::Named(image.clone()));
        }
        if let Some(known) = &self.supervisor {
            return Ok(known.clone());
        }
        let base = self.base("scratch", Some(&Platform::of_this_machine().to_string()))?;
        let program = build::add_own_program(&mut self.graph, "build:(supervisor)".to_owned(), self.context)?;
        let image = self.patch_and_push("(supervisor)", base, vec![program], false)?;
        Ok(self.supervisor.insert(Supervisor::Own(image)).clone())
    }

    fn launch(&mut self, wiring: &Arc<Wiring>, git: launch::GitAnswer) -> Result<(), Failure> {
        let (context, job) = (Arc::clone(self.context), &wiring.job);
        let is_last = !context.request.jobs.iter().any(|other| other.needs.contains(&job.name));
        let detach = is_last && context.launching().is_some_and(|launching| launching.detach);
        let supervisor = if detach && context.runs_on(Backend::Kubernetes) { Some(self.supervisor()?) } else { None };
        let needs: Vec<Handle<Launched>> =
            job.needs.iter().filter_map(|need| self.launches.get(need).cloned()).collect();
        let own_image = supervisor
            .iter()
            .filter_map(|supervisor| if let Supervisor::Own(image) = supervisor { Some(image) } else { None });
        let images = wiring.images.iter().flatten().chain(own_image).map(RankImage::last_stage);
        let after: Vec<StageIndex> = images
            .chain(wiring.files.iter().flatten().map(Handle::index))
            .chain(needs.iter().map(Handle::index))
            .collect();
        let stage = Launch { context, wiring: Arc::clone(wiring), needs, detach, supervisor, git };
        self.launches.insert(job.name.clone(), self.graph.add(format!("launch:{}", job.name), after, stage));
        Ok(())
    }
}
