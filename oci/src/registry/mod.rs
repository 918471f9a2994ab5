//! The registry client. Every wait has a time-out, every retry a bound and every reply a limit, and every download is
//! checked against its digest.
//!
//! It speaks HTTP itself because oci-client cannot log in again after a 401, hides `Retry-After`, exchanges no
//! identity token, and reads manifests without a limit.

mod auth;
mod connection;
mod credentials;
mod dns;
mod exchange;
mod pull;
mod push;
mod reply;
mod retry;
mod send;
mod session;
mod stream;
mod urls;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

pub use self::push::Uploaded;
use self::session::{Access, Session};
pub use self::stream::{BlobStream, checked_stream, file_stream};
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
    /// Is told of each request and retry.
    pub trace: Arc<dyn Fn(String) + Send + Sync>,
}

#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    settings: Settings,
    connections: connection::Connections,
    sessions: Mutex<HashMap<(Repository, Access), Arc<Session>>>,
}

/// One repository of a registry.
#[derive(Clone)]
pub struct Remote {
    client: Arc<Inner>,
    session: Arc<Session>,
}

impl Client {
    pub fn new(settings: Settings) -> Self {
        Self(Arc::new(Inner { settings, connections: Default::default(), sessions: Mutex::default() }))
    }

    pub fn for_pull(&self, repository: &Repository) -> Remote {
        self.remote(repository, Access::Pull)
    }

    pub fn for_push(&self, repository: &Repository) -> Remote {
        self.remote(repository, Access::Push)
    }

    fn remote(&self, repository: &Repository, access: Access) -> Remote {
        let mut sessions = self.0.sessions.lock();
        let session =
            sessions.entry((repository.clone(), access)).or_insert_with(|| Arc::new(Session::new(repository, access)));
        Remote { client: Arc::clone(&self.0), session: Arc::clone(session) }
    }
}

impl Remote {
    pub fn repository(&self) -> &Repository {
        &self.session.repository
    }
}
