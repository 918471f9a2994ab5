//! What the stages of one pass over a workflow share. All that they remember ends with the pass.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use podwright_engine::{Digest, Store};
use podwright_launch::{Capabilities, Delivery, capabilities};
use podwright_oci::{BlobStream, Client};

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
    /// By workspace, and by the folder in which git was asked.
    pub git_heads: Once<(String, PathBuf), Option<GitHead>>,
    warned: Mutex<HashSet<String>>,
}

/// Where a repository is, and a digest of what it has checked out.
#[derive(Clone)]
pub(crate) struct GitHead {
    pub top: PathBuf,
    pub state: Digest,
}

/// `None` if nothing is launched.
fn backend_capabilities(request: &Request) -> Option<Capabilities> {
    match &request.goal {
        Goal::Launch(launching) | Goal::Submit(launching) => Some(capabilities(launching.kind)),
        Goal::Build | Goal::Render => None,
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
            git_heads: Once::default(),
            warned: Mutex::default(),
            client,
            request,
        }
    }

    /// Tells this workflow's passes from those of others that share the cache.
    pub(crate) fn scope(&self) -> String {
        self.request.workflow.root.join(&self.request.workflow.name).display().to_string()
    }

    /// How the code reaches the ranks. `None` if nothing is launched.
    pub(crate) fn delivery(&self) -> Option<Delivery> {
        backend_capabilities(&self.request).map(|backend| backend.delivery)
    }

    /// Whether the ranks run on this machine, so that its platform is the one to prefer.
    pub(crate) fn runs_on_this_machine(&self) -> bool {
        backend_capabilities(&self.request).is_some_and(|backend| !backend.is_cluster)
    }

    /// Whether the ranks pull their images from a registry.
    pub(crate) fn needs_pushed_images(&self) -> bool {
        self.delivery() == Some(Delivery::PushedImage) || matches!(self.request.goal, Goal::Render)
    }

    pub(crate) fn makes_images(&self) -> bool {
        self.delivery() != Some(Delivery::Files) || self.request.oci_layout.is_some()
    }

    pub(crate) fn variable(&self, name: &str) -> Option<&str> {
        self.request.variable(name)
    }

    /// Says each thing once.
    pub(crate) fn warn(&self, message: String) {
        if self.warned.lock().insert(message.clone()) {
            self.request.reporter.warn(message);
        }
    }

    /// Shows the stream's progress.
    pub(crate) fn with_progress(&self, label: String, size: u64, stream: BlobStream) -> BlobStream {
        with_progress(&*self.request.reporter, label, size, stream)
    }
}
