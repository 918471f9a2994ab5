//! Joins a job's settings with what was built for it, into the job's plan.

use std::sync::Arc;

use podwright_engine::{Digest, Failure, Handle, Hasher, StageIndex};
use podwright_launch::{Delivery, Gang, JobPlan, Payload, Shape, SlurmSetup, capabilities};
use podwright_spec::{Backend as BackendKind, Job};

use super::key;
use super::local_files::LocalFiles;
use super::params::shown_params;
use crate::base::Base;
use crate::builders::Built;
use crate::context::Context;
use crate::image::{Patched, content_tag};

/// The stages that make one image.
#[derive(Clone)]
pub(crate) struct RankImage {
    pub patched: Handle<Patched>,
    pub pushed: Option<Handle<String>>,
}

impl RankImage {
    pub(crate) fn last_stage(&self) -> StageIndex {
        self.pushed.as_ref().map_or(self.patched.index(), Handle::index)
    }

    pub(crate) fn name(&self, context: &Context) -> Result<String, Failure> {
        if let Some(pushed) = &self.pushed {
            return Ok(String::clone(&*pushed.get()?));
        }
        let patched = self.patched.get()?;
        let local_repository = format!("localhost/podwright/{}", context.request.workflow.name);
        if context.delivery() == Some(Delivery::LoadedImage) {
            // An engine knows an image that it has loaded only by a tag.
            return Ok(format!("{local_repository}:{}", content_tag(&patched.image)));
        }
        let repository = patched.published_in().map_or(local_repository, ToString::to_string);
        Ok(format!("{repository}@{}", patched.image.digest()))
    }

    pub(super) fn architecture(&self) -> Result<String, Failure> {
        Ok(self.patched.get()?.image.platform().architecture)
    }
}

/// The stages that make what the ranks of one shape run.
pub(crate) enum ShapeBuild {
    Image(RankImage),
    /// For ranks that run already, and get no new image.
    OnlyBase(Handle<Base>),
    Files {
        builds: Vec<Handle<Built>>,
        /// Made for `--oci-layout`, and not run.
        exported_image: Option<RankImage>,
    },
}

impl ShapeBuild {
    pub(crate) fn image(&self) -> Option<&RankImage> {
        match self {
            Self::Image(image) => Some(image),
            Self::OnlyBase(_) => None,
            Self::Files { exported_image, .. } => exported_image.as_ref(),
        }
    }
}

pub(crate) struct JobBuilds {
    pub job: Job,
    /// For each of the job's shapes.
    pub shapes: Vec<ShapeBuild>,
}

pub(super) fn outputs(builds: &[Handle<Built>]) -> Result<Vec<Arc<Built>>, Failure> {
    builds.iter().map(Handle::get).collect()
}

impl JobBuilds {
    /// The stages that must end before `plan` is called.
    pub(crate) fn last_stages(&self) -> Vec<StageIndex> {
        let mut stages = Vec::new();
        for shape in &self.shapes {
            stages.extend(shape.image().map(RankImage::last_stage));
            if let ShapeBuild::Files { builds, .. } = shape {
                stages.extend(builds.iter().map(Handle::index));
            }
        }
        stages
    }

    /// The caller adds what depends on the command and the machine: dependents, the engine and the supervisor's image.
    pub(crate) fn plan(&self, context: &Context, backend: BackendKind) -> Result<JobPlan, Failure> {
        let workflow = &context.request.workflow;
        let mut gang = Gang {
            backend,
            policy: self.job.policy.clone(),
            ranks: self.job.ranks.clone(),
            shapes: Vec::new(),
            storage: None,
            service_account: None,
            image_pull_secrets: Vec::new(),
            engine: None,
            slurm: None,
            dev: None,
        };
        let capabilities = capabilities(backend);
        if capabilities.has_batch_jobs {
            gang.slurm = Some(SlurmSetup { runtime: workflow.slurm.runtime, lines: workflow.slurm.setup.clone() });
            // A job holds nothing while it queues, and may do so for days.
            if !self.job.has_own_start_timeout {
                gang.policy.start_timeout_seconds = None;
            }
        }
        if capabilities.has_pods {
            gang.storage = workflow.storage.clone();
            gang.service_account = workflow.kubernetes.service_account.clone();
            gang.image_pull_secrets = workflow.kubernetes.image_pull_secrets.clone();
        }
        let mut sources = Vec::new();
        for (shape, build) in self.job.shapes.iter().zip(&self.shapes) {
            let mut image_command = Vec::new();
            let payload = match build {
                ShapeBuild::Image(image) => {
                    let patched = image.patched.get()?;
                    image_command = patched.image.command();
                    sources.push(sources_digest(&patched.base().image.digest().to_string(), patched.builds()));
                    Payload::Image { name: image.name(context)?, architecture: image.architecture()? }
                }
                ShapeBuild::OnlyBase(base) => {
                    let image = &base.get()?.image;
                    image_command = image.command();
                    sources.push(sources_digest(&image.digest().to_string(), &[]));
                    Payload::Image { name: image.digest().to_string(), architecture: image.platform().architecture }
                }
                ShapeBuild::Files { builds, .. } => {
                    let builds = outputs(builds)?;
                    sources.push(sources_digest("", &builds));
                    Payload::Files(LocalFiles::new(&builds).describe())
                }
            };
            let mut settings = shape
                .settings_on(&image_command)
                .map_err(|fault| Failure::misuse(format!("job {}: {}", self.job.name, fault.message), fault.hint))?;
            if !capabilities.has_batch_jobs {
                settings.slurm.clear();
            }
            gang.shapes.push(Shape { settings, payload });
        }
        Ok(JobPlan {
            workflow: workflow.name.clone(),
            job: self.job.name.clone(),
            cell: self.job.cell.clone(),
            needs: self.job.needs.clone(),
            has_dependents: false,
            cache: self.job.cache,
            fingerprint: Some(key::fingerprint(&gang, &sources)),
            gang,
            params: shown_params(&workflow.params),
            supervisor_image: None,
        })
    }
}

/// A digest of a base and of what the files on it were made from. It does not depend on how they are built or packed.
fn sources_digest(base_digest: &str, builds: &[Arc<Built>]) -> Digest {
    let mut hasher = Hasher::default();
    hasher.field(base_digest);
    for source in builds.iter().flat_map(|built| &built.sources) {
        hasher.field(source);
    }
    hasher.finish()
}
