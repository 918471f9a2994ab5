//! A registry client that expects the worst: every wait has a time-out, every retry a bound, every reply a limit, and
//! every download is checked against its digest.
//!
//! It speaks HTTP itself because oci-client cannot log in again after a 401, hides `Retry-After`, exchanges no
//! identity token, and reads manifests without a limit.

mod auth;
mod connection;
mod credentials;
mod dns;
mod pull;
mod push;
mod reply;
mod request;
mod retry;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

pub use self::pull::{BlobStream, checked_stream};
pub use self::push::{Uploaded, file_stream};
use crate::reference::Repository;

#[derive(Clone)]
pub struct Settings {
    /// The caller's variables, which say where logins and certificates are.
    pub environment: BTreeMap<String, String>,
    /// The one host that `PODWRIGHT_REGISTRY_USERNAME` and `PODWRIGHT_REGISTRY_PASSWORD` are sent to.
    pub own_host: Option<String>,
    /// Hosts besides loopback that may be reached without TLS.
    pub plain_http_hosts: Vec<String>,
    /// How long a request may go without progress.
    pub timeout: Duration,
    /// Hears of each request and retry.
    pub trace: Arc<dyn Fn(String) + Send + Sync>,
}

#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    settings: Settings,
    connections: connection::Connections,
    sessions: Mutex<HashMap<(Repository, bool), Arc<auth::Session>>>,
}

/// One repository of a registry.
#[derive(Clone)]
pub struct Remote {
    client: Arc<Inner>,
    session: Arc<auth::Session>,
}

impl Client {
    pub fn new(settings: Settings) -> Self {
        Self(Arc::new(Inner { settings, connections: Default::default(), sessions: Mutex::default() }))
    }

    pub fn for_pull(&self, repository: &Repository) -> Remote {
        self.remote(repository, false)
    }

    pub fn for_push(&self, repository: &Repository) -> Remote {
        self.remote(repository, true)
    }

    fn remote(&self, repository: &Repository, pushes: bool) -> Remote {
        let mut sessions = self.0.sessions.lock();
        let session = sessions
            .entry((repository.clone(), pushes))
            .or_insert_with(|| Arc::new(auth::Session::new(repository, pushes)));
        Remote { client: Arc::clone(&self.0), session: Arc::clone(session) }
    }
}

impl Remote {
    pub fn repository(&self) -> &Repository {
        &self.session.repository
    }
}
