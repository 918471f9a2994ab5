//! What lives as long as the process: the store, and the clients with their logins. It remembers no failure.

use std::sync::Arc;
use std::time::Duration;

use podwright_engine::{Failure, Store};
use podwright_launch::ContainerEngine;
use podwright_oci::{Client, Repository, Settings};
use podwright_spec::parse_duration;

use crate::explain::Explain;
use crate::once::Once;
use crate::request::Request;

const DEFAULT_REGISTRY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Session {
    pub(crate) store: Store,
    pub(crate) client: Client,
    /// Where images are pushed.
    pub(crate) repository: Option<Repository>,
    named_engine: Option<String>,
    engine: Once<(), ContainerEngine>,
}

impl Session {
    /// Takes the cache, the registry and the variables of this request. They hold for every later pass too.
    pub fn open(request: &Request) -> Result<Arc<Self>, Failure> {
        let misuse = |fault: String| Failure::misuse(fault, "name one repository, as ghcr.io/acme/project");
        let repository: Option<Repository> = request.registry.as_deref().map(str::parse).transpose().map_err(misuse)?;
        let client = Client::new(registry_settings(request, repository.as_ref())?);
        let store =
            if request.only_plan { Store::read_only(&request.cache_dir) } else { Store::open(&request.cache_dir)? };
        let named_engine = request.variable("PODWRIGHT_ENGINE").map(str::to_owned);
        Ok(Arc::new(Self { store, client, repository, named_engine, engine: Once::default() }))
    }

    pub(crate) async fn container_engine(&self) -> Result<ContainerEngine, Failure> {
        self.engine.get((), async { ContainerEngine::find(self.named_engine.as_deref()).await.explained() }).await
    }
}

fn registry_settings(request: &Request, repository: Option<&Repository>) -> Result<Settings, Failure> {
    let timeout = match request.variable("PODWRIGHT_REGISTRY_TIMEOUT") {
        None => DEFAULT_REGISTRY_TIMEOUT,
        Some(text) => parse_duration(text)
            .ok_or_else(|| Failure::misuse("PODWRIGHT_REGISTRY_TIMEOUT is not a duration", "write 90s or 5m"))?,
    };
    let insecure_hosts = request.variable("PODWRIGHT_INSECURE_REGISTRIES").unwrap_or_default();
    let reporter = Arc::clone(&request.reporter);
    Ok(Settings {
        environment: request.environment.clone(),
        own_host: repository.map(|repository| repository.host.clone()),
        plain_http_hosts: insecure_hosts.split(',').map(|host| host.trim().to_owned()).collect(),
        timeout,
        trace: Arc::new(move |line| reporter.trace(line)),
    })
}
