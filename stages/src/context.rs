//! What the stages of one pass over a workflow share. All that they remember ends with the pass.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use podwright_engine::{Digest, Store};
use podwright_launch::{Capabilities, Delivery, capabilities};
use podwright_oci::{BlobStream, Client};

use crate::dev_pass::{DevPass, Inputs};
use crate::image::{Exporter, Packer, Uploader, with_progress};
use crate::once::Once;
use crate::request::{Goal, Request};
use crate::session::Session;

pub(crate) struct Context {
    pub session: Arc<Session>,
    pub request: Request,
    /// The session's.
    pub store: Store,
    /// The session's.
    pub client: Client,
    /// Present where images are pushed.
    pub uploader: Option<Uploader>,
    pub exporter: Option<Exporter>,
    pub packer: Packer,
    /// To a backend that takes code without a registry.
    pub sent_bytes: Arc<AtomicU64>,
    /// By workspace, and by the folder in which git was asked.
    pub git_heads: Once<(String, PathBuf), Option<GitHead>>,
    pub dev: Option<DevPass>,
    warned: Mutex<HashSet<String>>,
}

/// Where a repository is, and a digest of what it has checked out.
#[derive(Clone)]
pub(crate) struct GitHead {
    pub top: PathBuf,
    pub state: Digest,
}

/// `None` if the images are for no backend.
fn backend_capabilities(request: &Request) -> Option<Capabilities> {
    match &request.goal {
        Goal::Launch(launching) | Goal::Submit(launching) => Some(capabilities(launching.kind).with(&request.workflow)),
        Goal::Render(kind) => Some(capabilities(*kind).with(&request.workflow)),
        Goal::Build => None,
    }
}

impl Context {
    pub(crate) fn new(session: &Arc<Session>, request: Request) -> Self {
        let client = session.client.clone();
        let repository = session.repository.clone();
        let pushes = backend_capabilities(&request).is_none_or(|backend| backend.delivery == Delivery::PushedImage);
        Self {
            session: Arc::clone(session),
            store: session.store.clone(),
            uploader: repository
                .filter(|_| pushes)
                .map(|repository| Uploader::new(client.for_push(&repository), Arc::clone(&request.reporter))),
            exporter: request.oci_layout.clone().filter(|_| !request.only_plan).map(Exporter::new),
            packer: Packer::default(),
            sent_bytes: Arc::default(),
            git_heads: Once::default(),
            dev: None,
            warned: Mutex::default(),
            client,
            request,
        }
    }

    pub(crate) fn for_dev(session: &Arc<Session>, request: Request, pass: DevPass) -> Self {
        Self { dev: Some(pass), ..Self::new(session, request) }
    }

    /// Whether the results go straight to ranks that run already. No registry is then waited for.
    pub(crate) fn is_for_warm_ranks(&self) -> bool {
        self.dev.as_ref().is_some_and(|dev| !dev.is_for_launch)
    }

    /// Tells `dev` what to watch. In any other pass, `note` is not called.
    pub(crate) fn note_input(&self, note: impl FnOnce(&mut Inputs)) {
        if let Some(dev) = &self.dev {
            note(&mut dev.inputs.lock());
        }
    }

    /// Tells this workflow's passes from those of others that share the cache.
    pub(crate) fn scope(&self) -> String {
        self.request.workflow.root.join(&self.request.workflow.name).display().to_string()
    }

    /// How the code reaches the ranks. `None` if the images are for no backend.
    pub(crate) fn delivery(&self) -> Option<Delivery> {
        backend_capabilities(&self.request).map(|backend| backend.delivery)
    }

    /// Whether the ranks run on this machine, so that its platform is the one to prefer.
    pub(crate) fn runs_on_this_machine(&self) -> bool {
        backend_capabilities(&self.request).is_some_and(|backend| !backend.is_cluster)
    }

    /// Whether the ranks pull their images from a registry.
    pub(crate) fn needs_pushed_images(&self) -> bool {
        self.delivery() == Some(Delivery::PushedImage)
    }

    pub(crate) fn makes_images(&self) -> bool {
        self.delivery() != Some(Delivery::Files) || self.request.oci_layout.is_some()
    }

    pub(crate) fn variable(&self, name: &str) -> Option<&str> {
        self.request.variable(name)
    }

    fn is_first_mention(&self, message: &str) -> bool {
        self.dev.as_ref().map_or(&self.warned, |dev| &dev.memory.said).lock().insert(message.to_owned())
    }

    /// Says each thing once.
    pub(crate) fn warn(&self, message: String) {
        if self.is_first_mention(&message) {
            self.request.reporter.warn(message);
        }
    }

    /// Says each thing once.
    pub(crate) fn note(&self, message: &str) {
        if self.is_first_mention(message) {
            self.request.reporter.note(message.to_owned());
        }
    }

    /// Shows the stream's progress.
    pub(crate) fn with_progress(&self, label: String, size: u64, stream: BlobStream) -> BlobStream {
        with_progress(&*self.request.reporter, label, size, stream)
    }
}
