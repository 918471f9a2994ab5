//! What the stages of one execution share.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use podwright_engine::{Failure, Store};
use podwright_launch::Record;
use podwright_oci::{BlobStream, Client, Repository, Settings};
use podwright_spec::{Backend, parse_duration};

use crate::image::{Exporter, Packer, Uploader, with_progress};
use crate::request::{Goal, Launching, Request};

pub(crate) struct Context {
    pub request: Request,
    pub store: Store,
    pub client: Client,
    /// Present where images are pushed.
    pub uploader: Option<Uploader>,
    pub exporter: Option<Exporter>,
    pub packer: Packer,
    /// Each job's run, as last seen.
    pub records: Mutex<HashMap<String, Record>>,
    warned: Mutex<HashSet<String>>,
}

impl Context {
    pub(crate) fn new(request: Request) -> Result<Self, Failure> {
        let misuse = |fault: String| Failure::misuse(fault, "name one repository, as ghcr.io/acme/project");
        let repository: Option<Repository> = request.registry.as_deref().map(str::parse).transpose().map_err(misuse)?;
        let client = Client::new(registry_settings(&request, repository.as_ref())?);
        let pushes = !matches!(&request.goal, Goal::Launch(launching) if launching.kind != Backend::Kubernetes);
        Ok(Self {
            store: if request.only_plan {
                Store::read_only(&request.cache_dir)
            } else {
                Store::open(&request.cache_dir)?
            },
            uploader: repository
                .filter(|_| pushes)
                .map(|repository| Uploader::new(client.for_push(&repository), Arc::clone(&request.reporter))),
            exporter: request.oci_layout.clone().filter(|_| !request.only_plan).map(Exporter::new),
            packer: Packer::default(),
            records: Mutex::default(),
            warned: Mutex::default(),
            client,
            request,
        })
    }

    /// Tells this workflow's executions from those of others that share the cache.
    pub(crate) fn scope(&self) -> String {
        self.request.workflow.root.join(&self.request.workflow.name).display().to_string()
    }

    pub(crate) fn launching(&self) -> Option<&Launching> {
        if let Goal::Launch(launching) = &self.request.goal { Some(launching) } else { None }
    }

    pub(crate) fn runs_on(&self, backend: Backend) -> bool {
        self.launching().is_some_and(|launching| launching.kind == backend)
    }

    /// Whether the ranks run on this machine, so that its platform is the one to prefer.
    #[allow(dead_code)]
    pub(crate) fn runs_on_this_machine(&self) -> bool {
        self.runs_on(Backend::Local) || self.runs_on(Backend::Container)
    }

    /// Whether the ranks pull their images from a registry.
    #[allow(dead_code)]
    pub(crate) fn needs_pushed_images(&self) -> bool {
        self.runs_on(Backend::Kubernetes) || matches!(self.request.goal, Goal::Render)
    }

    pub(crate) fn makes_images(&self) -> bool {
        !self.runs_on(Backend::Local) || self.request.oci_layout.is_some()
    }

    pub(crate) fn variable(&self, name: &str) -> Option<&str> {
        self.request.environment.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Says each thing once.
    pub(crate) fn warn(&self, message: String) {
        if self.warned.lock().insert(message.clone()) {
            self.request.reporter.warn(message);
        }
    }

    /// Shows the stream's progress.
    pub(crate) fn shown(&self, label: String, size: u64, stream: BlobStream) -> BlobStream {
        with_progress(&*self.request.reporter, label, size, stream)
    }
}

fn registry_settings(request: &Request, repository: Option<&Repository>) -> Result<Settings, Failure> {
    let variable = |name: &str| request.environment.get(name).map_or("", String::as_str);
    let timeout = match variable("PODWRIGHT_REGISTRY_TIMEOUT") {
        "" => Duration::from_secs(60),
        text => parse_duration(text)
            .ok_or_else(|| Failure::misuse("PODWRIGHT_REGISTRY_TIMEOUT is not a duration", "write 90s or 5m"))?,
    };
    let reporter = Arc::clone(&request.reporter);
    Ok(Settings {
        environment: request.environment.clone(),
        own_host: repository.map(|repository| repository.host.clone()),
        plain_http_hosts: variable("PODWRIGHT_INSECURE_REGISTRIES")
            .split(',')
            .map(|host| host.trim().to_owned())
            .collect(),
        timeout,
        trace: Arc::new(move |line| reporter.trace(line)),
    })
}
